"""Metrics, intervals, verdicts and claims, checked against reference implementations."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, ttest_rel
from sklearn.metrics import accuracy_score, matthews_corrcoef
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportions_ztest

from benchmarks.coverage import SCENARIOS, simulate_coverage, simulate_median_coverage
from benchmarks.false_verdicts import simulate_extensions
from cnli_study.analysis.aggregate import summarize_scores
from cnli_study.analysis.breakdowns import compute_inflation
from cnli_study.analysis.claims import ClaimInputs, evaluate_claims
from cnli_study.analysis.contrasts import CHECK_COLUMNS
from cnli_study.analysis.cost import compute_break_even_prices
from cnli_study.analysis.lexical import ANY_NEGATION, compute_word_scores
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.config.load import load_study
from cnli_study.domain.tasks import NLI
from cnli_study.stats.estimates import ArmScores, Estimate, estimate_difference
from cnli_study.stats.metric_counts import MetricCounts
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.verdicts import Comparison, compute_family_alphas

UNBOUNDED_METRIC = replace(METRICS["accuracy"], bounds=None)
ORACLES = {"accuracy": accuracy_score, "r3": matthews_corrcoef}


@pytest.mark.filterwarnings("ignore:A single label")
@pytest.mark.parametrize("metric", ORACLES)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, st.integers(0, 5)), min_size=1, max_size=40))
def test_metrics_match_scikit_learn(metric, rows):
    gold, predicted, group = np.array(rows).T
    (score,) = MetricCounts(METRICS[metric], gold, predicted[None], group).compute_scores()
    assert score == pytest.approx(ORACLES[metric](gold, predicted))


@pytest.mark.parametrize("metric", ORACLES)
def test_bootstrap_resamples_same_groups_for_all_runs(metric):
    rng = np.random.default_rng(0)
    gold, predicted = rng.integers(3, size=60), rng.integers(3, size=(2, 60))
    group = np.sort(np.r_[np.arange(12), rng.integers(12, size=48)])
    scores = MetricCounts(METRICS[metric], gold, predicted, group).compute_resampled_scores(
        5, np.random.default_rng(1)
    )
    resamples = np.random.default_rng(1).integers(12, size=(5, 12))
    for group_ids, actual in zip(resamples, scores, strict=True):
        rows = np.concatenate([np.flatnonzero(group == group_id) for group_id in group_ids])
        expected = [ORACLES[metric](gold[rows], run[rows]) for run in predicted]
        assert actual == pytest.approx(expected)


def test_consistency_is_fraction_of_fully_correct_groups():
    gold, group = np.zeros(6, int), np.array([7, 7, 8, 8, 9, 9])
    predicted = np.array([[0, 0, 0, 1, 1, 1]])
    assert MetricCounts(METRICS["consistency"], gold, predicted, group).compute_scores() == [1 / 3]


def judge_estimate(estimate, margin, metric, comparison_count=1):
    """Return the contrast result with a Bonferroni adjustment for `comparison_count` tests."""
    return Comparison(estimate, metric, margin).compute_result(0.05, 0.05 / comparison_count)


def build_score_table(**columns):
    default_columns = {
        "arm": "a",
        "selection": "in_domain",
        "suite": "s",
        "slice": "all",
        "metric": "accuracy",
    }
    return pd.DataFrame({**default_columns, **columns})


def test_medians_pool_subsamples():
    """A median of the subsamples' medians would be 0.4."""
    values = [0.1, 0.2, 0.9, 0.3, 0.4, 0.9, 0.8, 0.9, 0.9]
    (row,) = summarize_scores(
        build_score_table(train_set=[*"xxxyyyzzz"], value=values)
    ).itertuples()
    assert (row.median, row.q1, row.q3, row.runs) == (0.8, 0.3, 0.9, 9)


def test_inflation_is_on_suite_minus_primary_selection():
    scores = build_score_table(selection=["in_domain", "on_suite"] * 2, value=[0.5, 0.6, 0.7, 0.7])
    actual = compute_inflation(scores, "in_domain", "median")["inflation"].tolist()
    assert actual == pytest.approx([0.05])


@pytest.mark.parametrize("trial_count", [3, 5, 20])
@pytest.mark.parametrize("subsample_count", [1, 2, 5])
def test_intervals_have_coverage_without_excess_width(trial_count, subsample_count):
    result = simulate_median_coverage(
        SCENARIOS["mixed"], trial_count, subsample_count, study_count=150
    )
    assert result["coverage"] >= 0.92
    assert trial_count < 20 or subsample_count == 2 or result["width"] <= 1.5


def test_trial_effects_cancel_only_when_paired():
    def build_arm_scores(scores, trial_prefix):
        trial_names = [f"{trial_prefix}{index}" for index in range(len(scores))]
        return ArmScores(["x"] * len(scores), trial_names, scores, np.tile(scores, (500, 1)))

    scores, rng = np.linspace(0.4, 0.8, 9), np.random.default_rng(0)
    arm = build_arm_scores(scores + 0.02, "t")
    paired = estimate_difference(arm, build_arm_scores(scores, "t"), 100, rng, "median")
    unpaired = estimate_difference(arm, build_arm_scores(scores, "u"), 100, rng, "median")
    assert paired.compute_interval(0.05, None) == pytest.approx((0.02, 0.02))
    assert unpaired.compute_interval(0.05, None)[0] < -0.1


@pytest.mark.parametrize(
    ("difference", "standard_error", "trial_count", "comparison_count", "expected"),
    [
        (0.005, 0.001, 3, 1, "equivalent"),
        (0.02, 0.009, 3, 1, "better"),
        (-0.02, 0.009, 3, 1, "worse"),
        (0.02, 0.009, 3, 6, "inconclusive"),
        (0.0, 0.009, 3, 1, "inconclusive"),
        (0.5, math.nan, 1, 1, "inconclusive"),
    ],
)
def test_verdicts(difference, standard_error, trial_count, comparison_count, expected):
    estimate = Estimate(difference, standard_error, 1e9, trial_count, 100)
    contrast_result = judge_estimate(estimate, 0.01, UNBOUNDED_METRIC, comparison_count)
    assert contrast_result.verdict == expected


def test_lower_is_better_reverses_verdict():
    loss = replace(UNBOUNDED_METRIC, higher_is_better=False)
    assert judge_estimate(Estimate(-3, 1, 1e9, 20, 100), 0.01, loss).verdict == "better"


def test_intervals_and_power_match_normal_quantiles():
    result = judge_estimate(
        Estimate(0, 1, 1e9, 20, 100), 0.01, UNBOUNDED_METRIC, comparison_count=5
    )
    actual = [result.to_json()[column] for column in ("high", "high_adjusted", "detectable")]
    assert actual == pytest.approx([1.960, 2.576, 2.576 + 0.842], abs=1e-3)


def evaluate_paper_claims(
    verdicts=None,
    default_verdict="inconclusive",
    upper_bound=0.05,
    hans_score=0.01,
    cnli_type_count=42,
    blocked_by="",
):
    """Return the initial of each claim's status. The keys of `verdicts` are (baseline, slice)."""
    study = load_study()
    endpoint_names = {name for claim in study.claims for name in claim.on}
    contrasts = pd.DataFrame(
        {
            "arm": "cnli",
            "baseline": baseline,
            "selection": "in_domain",
            **dict(zip(("suite", "slice"), name.split("/"), strict=True)),
            "metric": "accuracy",
            "difference": 0.0,
            "high_adjusted": upper_bound,
            "verdict": (verdicts or {}).get((baseline, name.split("/")[1]), default_verdict),
            "reason": "",
            "blocked_by": blocked_by,
            "qualifiers": "",
            "judged_on": "answers",
            "survives_levelling": "",
        }
        for name in endpoint_names
        for baseline in ("snli", "cnli_seed")
    )
    arms = ["snli", "cnli", "cnli_seed"]
    scores = build_score_table(
        arm=arms, suite="hans", slice="non_entailment", median=[0.01, hans_score, 0.01]
    )
    type_counts = {"snli": 60, "cnli": cnli_type_count, "cnli_seed": 21}
    ngrams = pd.DataFrame(
        {"arm": arm, "n": order, "types": type_counts[arm]} for arm in arms for order in (2, 3, 4)
    )
    checks = pd.DataFrame(columns=CHECK_COLUMNS, dtype=str)
    statuses = evaluate_claims(ClaimInputs(study, contrasts, scores, ngrams, checks))["status"]
    return "".join(status[0] for status in statuses)


def test_paper_claim_statuses():
    published = {("cnli_seed", "all"): "better"}
    published |= {(baseline, "negation"): "worse" for baseline in ("snli", "cnli_seed")}
    assert evaluate_paper_claims(published, "equivalent", upper_bound=0.009) == "ssssss"
    assert evaluate_paper_claims() == "iiiiss"
    assert evaluate_paper_claims(upper_bound=-0.1, blocked_by="trial_count") == "iiiiss"
    contradicting = {("cnli_seed", "all"): "equivalent"}
    assert (
        evaluate_paper_claims(contradicting, "better", hans_score=0.03, cnli_type_count=55)
        == "cccccc"
    )
    assert evaluate_paper_claims({("snli", "negation"): "worse"})[2] == "i"
    four_equivalent = {
        ("snli", name): "equivalent" for name in ("antonym", "logic", "knowledge", "word_overlap")
    }
    assert evaluate_paper_claims(four_equivalent)[3] == "i"
    five_equivalent = four_equivalent | {("snli", "spelling_error"): "equivalent"}
    assert evaluate_paper_claims(five_equivalent)[3] == "s"


def test_word_scores_match_one_sample_z_test():
    rows = [("It isn't, it isn't.", "contradiction")] * 24 + [("It isn't.", "neutral")] * 6
    rows += [("It is.", "entailment")] * 40 + [("It is.", "contradiction")] * 10
    scores = compute_word_scores(
        pd.DataFrame(rows, columns=["hypothesis", "label"]), "hypothesis", NLI.labels
    )
    expected, _ = proportions_ztest(24, 30, 34 / 80, prop_var=34 / 80)
    for word in ("isnt", ANY_NEGATION):
        assert filter_rows(scores, word=word, label="contradiction")["z"].item() == round(
            expected, 3
        )


def test_break_even_prices():
    columns = ["arm", "seeds", "edits", "median"]
    baseline = pd.DataFrame([["a", 100, 0, 0.5], ["b", 1600, 0, 0.7]], columns=columns)
    points = [["x", 200, 800, median] for median in (0.6, 0.8, 0.4, 0.51)]
    prices = compute_break_even_prices(pd.DataFrame(points, columns=columns), baseline, "median")
    # 0.6 is halfway in log rows, so 400 baseline rows = 200 originals + 0.25 * 800 edits.
    assert prices["price"][0] == pytest.approx(0.25)
    assert prices["price"][1:].isna().all()
    assert prices["outcome"][1:].str.startswith("none in range").all()


@given(st.lists(st.floats(-6, 6), min_size=1, max_size=40))
def test_adjusted_verdicts_match_benjamini_hochberg(z_scores):
    family = [
        Comparison(Estimate(z_score, 1, 1e9, 8, 100), UNBOUNDED_METRIC, 1e-9)
        for z_score in z_scores
    ]
    adjusted_alpha, _ = compute_family_alphas(family, 0.05)
    actual = [
        comparison.compute_result(0.05, adjusted_alpha).verdict in ("better", "worse")
        for comparison in family
    ]
    assert actual == multipletests(2 * norm.sf(np.abs(z_scores)), 0.05, "fdr_bh")[0].tolist()


@given(st.integers(0, 1000), st.integers(3, 8))
def test_interval_contains_paired_t_interval(seed, trial_count):
    rng = np.random.default_rng(seed)
    scores, resample_noise = rng.beta(0.5, 20, (2, trial_count)), rng.normal(0, 0.01, (2, 50, 1))
    train_sets_and_trials = ["x"] * trial_count, list(map(str, range(trial_count)))
    arms = [
        ArmScores(*train_sets_and_trials, observed, observed + noise)
        for observed, noise in zip(scores, resample_noise, strict=True)
    ]
    low, high = estimate_difference(*arms, 500, rng, "mean").compute_interval(0.05, (0, 1))
    paired = ttest_rel(*scores).confidence_interval()
    assert low <= paired.low + 1e-12
    assert high >= paired.high - 1e-12


def test_coverage_with_two_heterogeneous_subsamples():
    result = simulate_coverage(SCENARIOS["unlike subsamples"], 10, 2, study_count=200)
    assert result["mean"]["coverage"] >= 0.92


def test_extension_levels_limit_false_positive_rate():
    rates = simulate_extensions(replace(SCENARIOS["noisy runs"], group_count=100), study_count=300)
    assert rates["as_extended"] <= 0.075 < rates["always_at_95"]
