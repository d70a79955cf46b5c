"""Problems with labels, groups, controls and failed runs that could silently distort a result."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cnli_study
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.contamination import find_seen_corpora, read_card_datasets
from cnli_study.jobs.results import build_study_results
from cnli_study.report import fonts
from cnli_study.report.box_plots import build_box_figure
from test_reading import INPUTS
from test_tables import build_study_tables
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
    run_workflow,
)


def run_compare(path, *options):
    return json.loads(
        run_cli("compare", path, "--arm", "mine", "--baseline", "control", "--json", *options)
    )


def write_predictions(tmp_path, gold, predicted, **extra_columns):
    """Write a CSV with three identical runs for each of two arms, and return its path."""
    run_tables = [
        pd.DataFrame(
            {
                "arm": arm,
                "run": run,
                "id": range(len(gold)),
                "label": gold,
                "prediction": predicted,
                **extra_columns,
            }
        )
        for arm in ("mine", "control")
        for run in range(3)
    ]
    pd.concat(run_tables).to_csv(tmp_path / "p.csv", index=False)
    return tmp_path / "p.csv"


def test_compare_handles_label_synonyms_and_two_way_suites():
    def get_medians(result):
        return result["median"], result["baseline_median"]

    assert get_medians(run_compare(INPUTS / "compare_names.csv")) == (0.75, 0.5)
    (warning, *_) = run_compare(INPUTS / "two_way_neutral.csv")["notices"]
    assert "`contradiction` is predicted but never gold" in warning
    assert "neutral=non_entailment" in warning
    result = run_compare(INPUTS / "two_way_neutral.csv", "--labels", "neutral=non_entailment")
    assert get_medians(result) == (1.0, 0.75)


@pytest.mark.parametrize("gold", [[1, 2, 3], [0, 1, 1]])
def test_compare_rejects_mismatched_numeric_labels(tmp_path, gold):
    with pytest.raises(StudyError, match="may use different encodings"):
        run_compare(write_predictions(tmp_path, gold, [0, 1, 2]))


def test_permuted_labels_block_verdict(tmp_path):
    result = run_compare(write_predictions(tmp_path, [0, 1, 2] * 9, [2, 1, 0] * 9))
    assert "same_evaluation" in result["blocked_by"]
    assert "from 33% to 100%" in result["reason"]


def test_compare_rejects_arm_names_differing_in_case():
    """Otherwise the runs under the other spelling would be silently excluded."""
    arms = ["mine", "Mine", "base"]
    table = pd.DataFrame({"arm": arms, "run": [1, 2, 1], "id": 0, "label": "a", "prediction": "a"})
    with pytest.raises(StudyError, match="The arms `mine` and `Mine`"):
        cnli_study.compare(table, "mine", "base")


def test_compare_consistency_requires_groups(tmp_path):
    path = write_predictions(tmp_path, [0, 1, 0, 1], [0, 1, 0, 0], pair_id=[*"aabb"])
    with pytest.raises(StudyError, match="--columns group="):
        run_compare(path, "--metric", "consistency")
    result = run_compare(path, "--metric", "consistency", "--columns", "group=pair_id")
    assert result["median"] == 0.5


def test_collapsed_runs_are_inconclusive(tmp_path, project):
    result = run_compare(write_predictions(tmp_path, [0, 1, 2] * 20, [0] * 60))
    assert result["verdict"] == "inconclusive"
    assert "runs of control failed" in result["reason"]
    claim = {"text": "Low.", "test": "below", "threshold": 0.9, "on": ["test/all"]}
    plan = run_study(trials=3, learning_rates=[3.0], selection=["last"], claims=[claim])
    contrasts = load_table(plan, "contrasts")
    assert (
        set(contrasts["verdict"]) == set(load_table(plan, "claims")["status"]) == {"inconclusive"}
    )
    assert contrasts["reason"].str.contains("of the 3 runs of aug failed").all()


def build_suite(**suite_settings):
    """Return the plan of a study with this one suite, and the suite's table."""
    plan, load_built_table = build_study_tables(suites=[{"name": "custom", **suite_settings}])
    return plan, load_built_table(plan.suite_tables["custom"])


def write_grouped_file(file_name, **column_changes):
    """Write the rows of other.tsv as a CSV with three groups, and return `file_name`."""
    pd.read_csv("other.tsv", sep="\t").assign(
        group=[f"G{index // 10}" for index in range(30)], **column_changes
    ).to_csv(file_name)
    return file_name


def test_consistency_sampling_keeps_groups_complete(project):
    _, table = build_suite(
        data="augmented.tsv", metrics=["consistency"], sample=4, sample_per="role"
    )
    assert set(table["group"].value_counts()) == {5}


def test_consistency_suite_without_groups_is_rejected(project):
    pd.read_csv("other.tsv", sep="\t").drop_duplicates("premise").to_csv("single.csv")
    with pytest.raises(StudyError, match="consistency would equal its accuracy"):
        build_suite(data="single.csv", metrics=["consistency"])
        run_workflow("audit")


def test_group_ids_are_per_file_unless_shared(project):
    """Files share group ids if that is declared, or if the groups have texts in common."""
    unrelated_texts = {
        "premise": lambda table: table["premise"] + "!",
        "hypothesis": lambda table: table["hypothesis"] + "!",
    }
    files = [write_grouped_file("a.csv"), write_grouped_file("b.csv", **unrelated_texts)]
    assert build_suite(data={"files": files})[1]["group"].nunique() == 6
    assert build_suite(data={"files": files, "groups": "shared"})[1]["group"].nunique() == 3
    edited_file = write_grouped_file("c.csv", hypothesis="Another.")
    assert build_suite(data={"files": ["a.csv", edited_file]})[1]["group"].nunique() == 3
    ambiguous_file = write_grouped_file(
        "d.csv",
        hypothesis="Another.",
        premise=lambda table: table["premise"].where(table.index < 10, "Else."),
    )
    with pytest.raises(StudyError, match="`groups: per_file`"):
        build_suite(data={"files": ["a.csv", ambiguous_file]})


def test_group_slices_use_original_group_names(project):
    plan, table = build_suite(data=write_grouped_file("a.csv"), slices=["group"])
    assert list(compute_slice_masks(table, plan.study.suites[0])) == ["all", "g0", "g1", "g2"]


def test_dropped_rows_and_na_never_merge_groups(project):
    Path("a.csv").write_text(
        "premise,hypothesis,label\na,b,-\nc,d,neutral\ne,f,neutral\ng,h,neutral\n"
    )
    assert build_suite(data={"path": "a.csv", "rows_per_group": 2})[1]["group"].tolist() == [*"011"]
    Path("b.csv").write_text("premise,hypothesis,label,group\na,b,neutral,NA\nc,d,neutral,NA\n")
    assert build_suite(data="b.csv")[1]["group"].tolist() == [*"01"]


def collect_audit_warnings(**overrides):
    """Run the `audit` rule, and return its warnings as one string."""
    plan, _ = build_plan(**overrides)
    run_workflow("audit")
    return " ".join(read_json(plan.study_directory / "audit.json")["warnings"])


def test_audit_warns_about_missing_suite_label(project):
    pd.read_csv("other.tsv", sep="\t").query("label != 'contradiction'").to_csv("two.csv")
    warnings = collect_audit_warnings(suites=[{"name": "two", "data": "two.csv"}])
    assert "labels: {neutral: non_entailment}" in warnings


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"arms": [AUGMENTED, {**CONTROL, "size": 32}]}, "2.8 times its rows"),
        ({"arms": [{**AUGMENTED, "train": ["augmented.tsv", "other.tsv"]}, CONTROL]}, "65% of its rows"),
        ({"arms": [AUGMENTED, {**CONTROL, "steps_like": "big"}, {**CONTROL, "name": "big", "size": 200}]}, "45% of its training steps"),
        ({"arms": [AUGMENTED, {**CONTROL, "size": 200}], "sweep": {"arm": "aug", "baseline": "plain", "fractions": [0.5]}}, "45% of its rows"),
    ],
)  # fmt: skip
def test_plan_and_audit_report_unmatched_control(project, overrides, expected):
    assert f"will get a qualified verdict: with {expected}" in collect_audit_warnings(**overrides)
    assert expected in run_cli("plan", "study.yaml", "--no-measure")


def test_control_pool_arms_inherit_step_count(project):
    """Neither the derived control nor the arm of original examples is reported as unmatched."""
    augmented_arm = {**AUGMENTED, "control_pool": "pool.tsv", "draws": 1, "steps_like": "long"}
    arms = [
        augmented_arm,
        {**AUGMENTED, "name": "long", "steps_like": "big"},
        {**CONTROL, "name": "big", "size": 200},
    ]
    contrasts = [{"arm": "aug", "baseline": name} for name in ("aug_control", "aug_seed")]
    assert " its " not in collect_audit_warnings(arms=arms, contrasts=contrasts)
    assert len({run.step_count_table.digest for run in build_plan(arms=arms)[0].runs}) == 1
    unmatched_contrasts = [{"arm": "aug", "baseline": "big"}]
    assert "45% of its rows" in collect_audit_warnings(arms=arms, contrasts=unmatched_contrasts)


@pytest.mark.parametrize(
    ("model", "model_card", "expected"),
    [
        ("sentence-transformers/all-mpnet-base-v2", "", ["SNLI", "MNLI"]),
        ("sentence-transformers/all-MiniLM-L12-v2", "", ["SNLI", "MNLI"]),
        ("facebook/bart-large-mnli", "", ["MNLI"]),
        ("own/model", "---\ndatasets:\n- nyu-mll/multi_nli\n- facebook/anli\n- own/Suite\n---\n", ["MNLI", "ANLI", "own/suite"]),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "---\ndatasets: [sentence-transformers/msmarco]\n---\nMNLI", []),
    ],
)  # fmt: skip
def test_contamination_is_detected_from_name_and_card(tmp_path, model, model_card, expected):
    (tmp_path / "README.md").write_text(model_card)
    model_metadata = {"model": model, "datasets": read_card_datasets(tmp_path)}
    corpus_names = ["cnli_test", "mnli_dev", "anli_dev"]
    assert find_seen_corpora(model_metadata, corpus_names, ["own/suite@v1"]) == expected
    assert find_seen_corpora(model_metadata, [], ["other/suite", "own/medical-nli"]) == []


def test_figures_preserve_names_and_track_suites(project):
    """A renamed suite's figure is replaced, user files stay, and slice names are not altered."""
    suite_table = pd.read_csv("test.tsv", sep="\t")
    categories = np.where(suite_table.index % 2, "n/a", "\U00017000")
    suite_table.assign(category=categories).to_csv("test.tsv", sep="\t")
    Path("results/tiny/figures").mkdir(parents=True)
    for file_name in ("suite_user.png", "user.png"):
        Path("results/tiny/figures", file_name).touch()
    run_study(REPORT_TARGETS, arms=[AUGMENTED], suites=[TEST, OTHER])
    plan = run_study(REPORT_TARGETS, arms=[AUGMENTED], suites=[TEST, {**OTHER, "name": "renamed"}])
    assert {path.stem for path in plan.study_directory.glob("figures/*.png")} == {
        "user",
        "suite_user",
        "figure1",
        "suite_test",
        "suite_renamed",
        "learning_curves",
    }
    figure = build_box_figure(
        build_study_results(plan, {}), load_table(plan, "scores"), "median", ""
    )
    assert "n/a" in [axes.get_title() for axes in figure.axes]
    is_glyph_missing = bool(fonts.find_fonts("\U00017000")[1])
    report_html = (plan.study_directory / "report.html").read_text()
    assert ("No installed font has" in report_html) == is_glyph_missing


def test_font_fallback_covers_chinese():
    families, missing_characters = fonts.find_fonts("Arm 增强")
    if missing_characters:
        pytest.skip("No Chinese font is installed")
    assert (families[0], len(families)) == ("DejaVu Sans", 2)
