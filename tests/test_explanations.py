"""A study with a placebo, an ablation and a suite average, from its directory and its bundle."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cnli_study import StudyError, compare, load
from cnli_study.analysis.evidence import excuse_expected_collapses
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.analysis.suite_overlap import compute_shared_groups
from cnli_study.base.table_files import write_parquet
from cnli_study.config.load import load_study
from cnli_study.domain.outcomes import Outcomes, RunId
from cnli_study.stats.endpoint_evaluator import EndpointEvaluator
from cnli_study.stats.metrics import get_metric
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    REPORT_TARGETS,
    TEST,
    build_plan,
    load_table,
    run_cli,
    run_study,
    skip_figures_in_analyse,
    write_project,
)

pytestmark = pytest.mark.xdist_group("explanations")
PAIR = {"arm": "aug", "baseline": "plain"}
SETTINGS = {
    "arms": [
        {**AUGMENTED, "placebos": ["word_noise"]},
        CONTROL,
        {"name": "every_edit", "like": "aug", "edits": {"edit_size": {"min": 0}}},
    ],
    "suites": [
        {**TEST, "slices": ["label"], "metrics": ["accuracy", "levelled_accuracy"]},
        OTHER,
        {"name": "duplicate", "data": "test.tsv"},
    ],
    "primary": {**PAIR, "suite": ["test", "other"]},
    "selection": ["in_domain"],
    "estimator": "mean",
    "trials": 3,
    "epochs": 6,
    "learning_rates": [1e-2],
    "validate_every": 27,
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory, tiny_model):
    with chdir(write_project(tmp_path_factory.mktemp("explanations") / "project", tiny_model)):
        plan = run_study(REPORT_TARGETS, **SETTINGS)
        run_cli("export", "study.yaml", "-o", "runs.zip")
        yield plan


def test_ablation_with_every_edit_reuses_runs(plan):
    assert (len(plan.runs), len({run.spec.link.resolve() for run in plan.runs})) == (12, 9)


def test_primary_average_is_computed_within_each_run(plan):
    scores = filter_rows(load_table(plan, "scores"), slice="all", metric="accuracy")
    run_scores = scores.pivot(index=["arm", "run"], columns="suite", values="value")
    assert run_scores["average"].tolist() == pytest.approx(
        ((run_scores["test"] + run_scores["other"]) / 2).tolist()
    )
    (row,) = filter_rows(load_table(plan, "contrasts"), **PAIR, suite="average").itertuples()
    assert row.difference == pytest.approx(
        run_scores["average"]["aug"].mean() - run_scores["average"]["plain"].mean()
    )
    assert row.low == row.low_adjusted
    assert (
        "test and other, averaged"
        in (plan.output_directory / "answer.txt").read_text().splitlines()[0]
    )


def test_failed_runs_defer_placebo_conclusion(plan):
    """Most runs of `aug` collapse in this study, so its contrasts have no verdict."""
    statuses = filter_rows(load_table(plan, "runs"), arm="aug")["status"]
    assert sorted(statuses) == ["collapsed", "collapsed", "ok"]
    paragraphs = (plan.output_directory / "answer.txt").read_text().splitlines()
    assert [paragraph for paragraph in paragraphs if "the placebo" in paragraph] == [
        "Whether a gain of aug survives the placebo arms cannot be judged yet."
    ]


def test_bundle_without_logits_gives_identical_tables(plan):
    directory_results, bundle_results = load(plan.study_directory), load("runs.zip")
    for name in ("scores", "contrasts", "claims", "label_shares", "ngrams", "table1", "histories"):
        pd.testing.assert_frame_equal(
            getattr(bundle_results, name), getattr(directory_results, name)
        )
    assert bundle_results.contrasts["levelled_difference"].notna().all()


def test_imported_runs_keep_prior_matched_predictions(plan, tmp_path):
    bundle, expected = Path("runs.zip").absolute(), load_table(plan, "contrasts")
    with chdir(write_project(tmp_path / "other_project", Path("model"))):
        build_plan(**SETTINGS)
        run_cli("import", "study.yaml", bundle)
        run_cli("export", "study.yaml", "-o", "reexported.zip")
        pd.testing.assert_frame_equal(load("reexported.zip").contrasts, expected)


def test_compare_matches_study_prior_matching(plan):
    comparison = compare(load("runs.zip").predictions("test"), **PAIR)
    endpoint_key = {"suite": "test", "slice": "all"}
    accuracy_row, prior_matched_row = filter_rows(
        load_table(plan, "contrasts"), **PAIR, **endpoint_key
    ).itertuples()
    assert [comparison["levelled_difference"], prior_matched_row.difference] == pytest.approx(
        [accuracy_row.levelled_difference] * 2
    )


def test_different_average_is_exploratory(plan, monkeypatch, tmp_path):
    skip_figures_in_analyse(monkeypatch)
    override = "primary={arm: aug, baseline: plain, suite: [test, duplicate]}"
    run_cli("analyse", "runs.zip", "--out", tmp_path, "--config", override)
    rows = filter_rows(load(tmp_path).contrasts, **PAIR, slice="all", metric="accuracy").set_index(
        "suite"
    )
    original_row = filter_rows(load_table(plan, "contrasts"), **PAIR, suite="average").iloc[0]
    assert (rows["role"]["average"], rows["low"]["average"]) == ("primary", original_row["low"])
    assert rows["role"]["other_average"] == "exploratory"
    assert rows["difference"]["other_average"] == pytest.approx(rows["difference"]["test"])


def test_results_expose_histories_and_training_rows(plan):
    results, run = load(plan.study_directory), plan.runs[-1]
    history = filter_rows(results.histories, train_set=run.name.train_set, run=run.name.trial.name)
    assert (
        history["loss"].tolist()
        == pd.read_csv(run.spec.link / "history.tsv", sep="\t")["loss"].tolist()
    )
    rows = results.training_rows("aug_word_noise", run.name.trial.name)
    assert rows.equals(pd.read_parquet(plan.get_table_path(run.train_set.table)))
    with pytest.raises(StudyError, match="several training sets"):
        results.training_rows("aug_word_noise")
    with pytest.raises(StudyError, match="no training rows"):
        load("runs.zip").training_rows("aug")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"primary": {**PAIR, "suite": ["test", "tset"]}}, "`primary`: there is no suite `tset`"),
        ({"primary": {**PAIR, "suite": ["test", "test"]}}, "used twice"),
        ({"primary": {**PAIR, "suite": ["test", "other"], "slice": "x"}}, "has no `slice`"),
        ({"average": ["test", "duplicate"]}, "averages other suites"),
        ({"suites": [TEST, {**OTHER, "metrics": "r3"}]}, "no metric in common"),
        ({"suites": [TEST, OTHER, {**OTHER, "name": "average"}]}, "rename the suite"),
    ],
)
def test_invalid_average_is_rejected(project, changes, message):
    with pytest.raises(StudyError, match=message):
        build_plan(**SETTINGS | changes)


def test_only_independent_suite_narrows_average_interval():
    rng, row_count = np.random.default_rng(0), 400
    is_correct = np.repeat(rng.random((2, row_count)) < 0.6, 4, axis=0).astype(float)
    runs = [RunId(arm, str(trial), str(trial)) for arm in "ab" for trial in range(4)]
    group_codes = np.arange(row_count)
    suite = Outcomes(runs, np.zeros(row_count), is_correct, group_codes, {})

    def compute_standard_error(*codes_by_suite):
        suites = [suite, replace(suite)][: len(codes_by_suite)]
        evaluator = EndpointEvaluator(
            get_metric("score"), suites, shared_groups=codes_by_suite, resample_count=2000
        )
        return evaluator.compare_arms("a", "b", "mean", 0.01).estimate.standard_error

    single_suite_error = (is_correct[0] - is_correct[4]).std() / np.sqrt(row_count)
    duplicate_error = compute_standard_error(group_codes, group_codes)
    independent_error = compute_standard_error(group_codes, group_codes + row_count)
    assert [duplicate_error, independent_error] == pytest.approx(
        [single_suite_error, single_suite_error / 2**0.5], rel=0.06
    )


def match_groups(tmp_path, study, **tables):
    """Return, for each group of the second suite, the indices of its matches in the first."""
    for name, rows in tables.items():
        write_parquet(tmp_path / name, pd.DataFrame(rows), {})
    codes_by_suite = compute_shared_groups(study, {name: tmp_path / name for name in tables})
    first_codes, second_codes = codes_by_suite.values()
    return [
        [index for index, first_code in enumerate(first_codes) if first_code == second_code]
        for second_code in second_codes
    ]


def test_suites_share_groups_with_matching_text(tmp_path):
    first_suite = {
        "group": [*"012"],
        "premise": ["A cat.", "A dog.", "A cow."],
        "hypothesis": ["Yes.", "Yes.", "It moos."],
    }
    second_suite = {
        "group": [*"012"],
        "premise": ["a DOG", "A hen.", "A cow, and so on."],
        "hypothesis": ["No.", "Yes.", "It moos."],
    }
    assert match_groups(tmp_path, load_study(), mnli=first_suite, hans=second_suite) == [
        [1],
        [],
        [2],
    ]


def test_rebuilt_stress_groups_match_originals_without_text(tmp_path):
    stress = {"group": ["0", "mnli-1", "mnli-0"]}
    assert match_groups(tmp_path, load_study(), mnli={"group": [*"01"]}, stress_rebuilt=stress) == [
        [],
        [1],
        [0],
    ]


def test_single_text_matches_near_duplicate(tmp_path):
    first_suite = {
        "group": [*"01"],
        "text": ["What a fine and moving film this is.", "I slept through all of the second half."],
    }
    second_suite = {
        "group": [*"01"],
        "text": ["I slept thruogh all of the second half.", "Nothing like the others at all."],
    }
    study = load_study(overrides={"extends": "sentiment"})
    assert match_groups(tmp_path, study, amazon=first_suite, yelp=second_suite) == [[1], []]


def test_shuffled_label_collapse_is_not_a_failure(project):
    study = build_plan(arms=[{**AUGMENTED, "placebos": ["word_noise", "shuffled_labels"]}])[0].study
    names = [arm.name for arm in study.arms]
    statuses = excuse_expected_collapses(study, names, ["collapsed"] * 3)
    assert dict(zip(names, statuses, strict=True)) == {
        "aug": "collapsed",
        "aug_word_noise": "collapsed",
        "aug_shuffled_labels": "ok",
    }
    assert excuse_expected_collapses(study, names, ["diverged"] * 3) == ["diverged"] * 3
