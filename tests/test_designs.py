"""Per-trial subsamples, the paired mean estimator, interim analyses and power analysis."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.power import TTestPower

from benchmarks.coverage import PAIRED_SCENARIOS, simulate_coverage
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.base.table_files import read_tsv
from cnli_study.config.load import load_study
from cnli_study.stats.alpha_spending import compute_interim_alphas
from cnli_study.stats.estimates import ArmScores, Estimate, estimate_difference
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.power import compute_required_trials, describe_sample_size
from cnli_study.stats.variance import Variance
from cnli_study.stats.verdicts import Comparison
from tiny import (
    AUGMENTED,
    CONTROL,
    REPORT_TARGETS,
    RUN_TARGETS,
    build_plan,
    count_pending_jobs,
    load_table,
    run_cli,
    run_study,
    run_workflow,
    skip_figures_in_analyse,
    write_study,
)

PAIRED = {"arms": [AUGMENTED, {**CONTROL, "draws": "per_trial"}], "estimator": "mean"}
CONVERGING_SETTINGS = {
    "epochs": 12,
    "learning_rates": [1e-2],
    "validate_every": 200,
    "selection": ["last"],
}
RNG = np.random.default_rng(0)
ZERO_VARIANCE = Variance(0.0, 0.0)


def build_arm_scores(scores, train_sets=None, prefix="t"):
    """Wrap [training sets, trials] `scores`, with no variance from resampling the test set."""
    scores = np.atleast_2d(scores)
    rows, columns = np.indices(scores.shape).reshape(2, -1)
    names = [f"{prefix}{column}" for column in columns]
    return ArmScores(
        train_sets or list(map(str, rows)), names, scores.ravel(), np.tile(scores.ravel(), (50, 1))
    )


def test_intervals_match_scipy_t_tests():
    """The intervals equal the paired and Welch t intervals if only the runs vary."""
    arm_scores, baseline_scores = RNG.normal(0.6, 0.02, (2, 7))
    per_trial_baseline = build_arm_scores(baseline_scores, train_sets=[*"abcdefg"])
    paired = estimate_difference(
        build_arm_scores(arm_scores), per_trial_baseline, 10**6, RNG, "mean"
    ).compute_interval(0.05, (0, 1))
    assert paired == pytest.approx(
        tuple(stats.ttest_rel(arm_scores, baseline_scores).confidence_interval())
    )
    unpaired = estimate_difference(
        build_arm_scores(arm_scores),
        build_arm_scores(baseline_scores[:5], prefix="u"),
        10**6,
        RNG,
        "mean",
    )
    welch = stats.ttest_ind(arm_scores, baseline_scores[:5], equal_var=False).confidence_interval()
    assert unpaired.compute_interval(0.05, None) == pytest.approx(tuple(welch))


def test_crossed_design_variance_matches_two_way_anova():
    scores = RNG.normal(0.6, 0.01, (4, 6)) + RNG.normal(0, 0.03, (4, 1)) + RNG.normal(0, 0.02, 6)
    subsample, trial = np.indices(scores.shape).reshape(2, -1)
    table = pd.DataFrame({"score": scores.ravel(), "subsample": subsample, "trial": trial})
    subsample_ms, trial_ms, residual_ms = anova_lm(
        ols("score ~ C(subsample) + C(trial)", table).fit()
    )["mean_sq"]
    estimate = estimate_difference(
        build_arm_scores(np.zeros(6)), build_arm_scores(scores), 100, RNG, "mean"
    )
    assert estimate.standard_error**2 == pytest.approx((subsample_ms + trial_ms - residual_ms) / 24)


def test_test_set_variance_is_counted_once(tmp_path):
    is_correct = (
        RNG.random((2, 5, 400))
        < np.stack([RNG.beta(0.5, 0.3, 400), RNG.beta(0.5, 0.5, 400)])[:, None]
    )
    names, run, row = np.indices(is_correct.shape).reshape(3, -1)
    predictions = {"label": row % 2, "prediction": (row + ~is_correct.ravel()) % 2}
    pd.DataFrame({"arm": names, "run": run, "id": row, **predictions}).to_csv(tmp_path / "p.csv")
    output = json.loads(
        run_cli(
            "compare",
            tmp_path / "p.csv",
            "--arm",
            0,
            "--baseline",
            1,
            "--estimator",
            "mean",
            "--json",
        )
    )
    differences = is_correct[0].astype(float) - is_correct[1]
    residual = (
        differences - differences.mean(0) - differences.mean(1, keepdims=True) + differences.mean()
    )
    variance = (
        differences.mean(1).var(ddof=1) / 5
        + differences.mean(0).var(ddof=1) / 400
        - (residual**2).sum() / (4 * 399 * 2000)
    )
    assert (output["difference"], output["mean"]) == pytest.approx(
        (differences.mean(), is_correct[0].mean())
    )
    assert (output["high"] - output["low"]) / 2 == pytest.approx(
        stats.t.ppf(0.975, 16) * math.sqrt(variance), rel=0.1
    )


@pytest.mark.parametrize("name", ["near 3%", "R3", "consistency", "one run in ten collapsed"])
def test_paired_intervals_have_nominal_coverage(name):
    assert (
        simulate_coverage(PAIRED_SCENARIOS[name], 4, None, study_count=150)["mean"]["coverage"]
        >= 0.9
    )


@pytest.mark.parametrize("estimator", ["mean", "median"])
def test_intervals_respect_score_bounds(estimator):
    def compute_interval(arm_scores, baseline_scores, group_count=1000):
        estimate = estimate_difference(
            build_arm_scores(arm_scores),
            build_arm_scores(baseline_scores),
            group_count,
            RNG,
            estimator,
        )
        return estimate.compute_interval(0.005, (0, 1))

    assert compute_interval([0.9, 0.1, 0.5], [0.1, 0.9, 0.4]) == (-1, 1)
    assert compute_interval([0.0] * 3, [0.0] * 3, group_count=50)[1] > 0.05


def test_alpha_spending_matches_published_bounds():
    # The published Lan-DeMets bounds with Pocock-type spending, for five equally spaced analyses.
    bounds = stats.norm.isf(np.array(compute_interim_alphas((4, 8, 12, 16, 20))) / 2)
    assert bounds == pytest.approx([2.438, 2.427, 2.410, 2.397, 2.386], abs=0.002)
    trial_counts = np.array([5, 10, 20])
    bounds = stats.norm.isf(np.array(compute_interim_alphas((5, 10, 20))) / 2)
    correlation = np.sqrt(
        np.minimum.outer(trial_counts, trial_counts) / np.maximum.outer(trial_counts, trial_counts)
    )
    coverage = stats.multivariate_normal(cov=correlation, seed=0).cdf(bounds, lower_limit=-bounds)
    assert (coverage, compute_interim_alphas((7,))) == (
        pytest.approx(0.95, abs=1e-3),
        [pytest.approx(0.05)],
    )


def test_required_trials_match_power_analysis():
    estimate = Estimate.from_components(
        0, 10, 10**6, Variance.from_dof(0.02**2 / 10, 9), ZERO_VARIANCE, ZERO_VARIANCE
    )
    expected = TTestPower().solve_power(effect_size=0.5, alpha=0.05, power=0.8)
    assert compute_required_trials(estimate, 0.01, 0.05, "detect") == math.ceil(expected)
    assert compute_required_trials(estimate, 0.01, 0.05, "equivalence") > math.ceil(expected)
    small_suite = Estimate.from_components(
        0, 10, 50, estimate.trial_variance, ZERO_VARIANCE, Variance.from_dof(0.01**2, 49)
    )
    assert "no number of trials would" in describe_sample_size(small_suite, 0.01, 0.05)
    assert "the test set is too small" in describe_sample_size(small_suite, 0.01, 0.05)


def test_per_trial_subsamples_are_prefix_stable(project):
    def get_control_runs(**overrides):
        runs = build_plan(**overrides)[0].runs
        return [
            (run.train_set.name, run.spec.train, run.spec.recipe)
            for run in runs
            if run.train_set.arm.pool
        ]

    three_trials, five_trials = (
        get_control_runs(**PAIRED, trials=3),
        get_control_runs(**PAIRED, trials=5),
    )
    assert ([name for name, *_ in three_trials], five_trials[:3]) == (
        ["plain-0", "plain-1", "plain-2"],
        three_trials,
    )
    assert set(three_trials) < set(
        get_control_runs(arms=[AUGMENTED, {**CONTROL, "draws": 3}], trials=3)
    )


@pytest.mark.slow
def test_paired_study_runs_end_to_end(project):
    output = run_cli("plan", write_study(**PAIRED, trials=7), "--no-measure")
    assert all(
        phrase in output
        for phrase in (
            "14 (2 training sets x 7",
            "Assuming",
            "test set is too small",
            "with plain subsampled from a small pool",
        )
    )
    plan = run_study(REPORT_TARGETS, **PAIRED, **CONVERGING_SETTINGS, trials=7)
    scores = filter_rows(load_table(plan, "scores"), slice="all").pivot(
        index="run", columns="arm", values="value"
    )
    (row,) = filter_rows(load_table(plan, "contrasts"), slice="all").itertuples()
    assert (row.difference, row.estimator) == (
        pytest.approx((scores["aug"] - scores["plain"]).mean()),
        "mean",
    )
    assert filter_rows(load_table(plan, "medians"), slice="all")[
        "median"
    ].tolist() == pytest.approx(scores.median().tolist())
    page = (plan.study_directory / "report.html").read_text()
    assert ("Mean accuracy" in page, "first subsample represents its others" in page) == (
        True,
        True,
    )
    assert bool(re.search(r"\d further runs", page)) == (row.verdict == "inconclusive")
    assert "Based on its 7 finished trials" in run_cli("plan", "study.yaml", "--no-measure")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"looks": [5, 4]}, r"`looks`: must be strictly increasing; got \[5, 4\]"), ({"looks": [2]}, "greater than or equal to 3"), ({"looks": [3], "search": "grid"}, "search: random")],
)  # fmt: skip
def test_invalid_interim_analyses_are_rejected(overrides, message):
    with pytest.raises(StudyError, match=message):
        load_study(overrides=overrides)


def test_interim_analyses_stop_at_conclusive_verdict(project, monkeypatch):
    # Identical arms tie in every trial, so only the margin determines whether the first interim
    # analysis is conclusive.
    identical_arms = {
        **CONVERGING_SETTINGS,
        "arms": [AUGMENTED, {**AUGMENTED, "name": "twin"}],
        "estimator": "mean",
    }
    options = ("--configfile", "study.yaml")
    write_study(**identical_arms, looks=[3, 4, 6], margin=0.5)
    output = run_workflow("-n")
    assert "analysis 1 of 3, at 3 trials (6 runs). The maximum is 6 trials (12 runs)." in output
    assert count_pending_jobs(*options, "--config", "part=2/2")["finetune"] == 2
    run_study(RUN_TARGETS, **identical_arms, trials=3)

    write_study(**identical_arms, looks=[3, 4, 6], margin=0.5)
    assert "rule finetune" not in run_workflow("contrast")
    (row,) = filter_rows(
        read_tsv(Path("results/tiny/tables/contrasts.tsv")), slice="all"
    ).itertuples()
    assert (row.verdict, 1 - row.level) == (
        "equivalent",
        pytest.approx(compute_interim_alphas((3, 4, 6))[0]),
    )
    assert len(read_tsv(Path("results/tiny/tables/runs.tsv"))) == 6

    # Delete the preregistration, so that what follows counts as a new study.
    Path("results/tiny/store/plans.json").unlink()
    write_study(**identical_arms, looks=[3, 4], margin=0.001)
    run_workflow()
    verdicts = [read_json(path) for path in Path().glob("results/tiny/stamps/look-4.*")]
    assert [record["verdict"] for record in verdicts] == ["inconclusive"]
    assert len(read_tsv(Path("results/tiny/tables/runs.tsv"))) == 8
    assert (
        "This is the interim analysis at 4 trials" in Path("results/tiny/report.html").read_text()
    )
    assert count_pending_jobs(*options) == {}

    skip_figures_in_analyse(monkeypatch)
    run_cli("export", "study.yaml", "-o", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out", "--config", "margin=0.5")
    assert len(read_tsv(Path("out/tables/runs.tsv"))) == 8


def test_detectable_difference_respects_interval_floor():
    """A difference that the interval would not exclude is not reported as detectable."""
    contrast_result = Comparison(
        Estimate(0.0, 0.0, 9.0, 10, 50), METRICS["accuracy"], 0.01
    ).compute_result(0.05)
    assert contrast_result.detectable == contrast_result.high == pytest.approx(3 / 50, rel=0.01)


def test_pilot_based_trial_count_achieves_target_power():
    rng, powers = np.random.default_rng(0), []
    for variance in rng.chisquare(9, 150) / 9 * 0.02**2:
        zero = Variance(0, 0)
        pilot = Estimate.from_components(
            0, 10, 10**6, Variance.from_dof(variance / 10, 9), zero, zero, estimator="mean"
        )
        trial_count = compute_required_trials(pilot, 0.01, 0.05, "detect", is_pilot=True)
        powers.append(TTestPower().power(0.01 / 0.02, trial_count, 0.05))
    assert np.mean(powers) == pytest.approx(0.8, abs=0.03)
