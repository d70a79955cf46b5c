"""The result tables, the report's warnings, and the escaping of user-provided text."""

import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, matthews_corrcoef

from cnli_study.analysis.aggregate import write_scores
from cnli_study.analysis.contrasts import write_contrasts
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.table_files import read_table_metadata, read_tsv, write_parquet, write_tsv
from cnli_study.config.load import find_study, load_study
from cnli_study.jobs.results import build_study_results
from cnli_study.report.next_step import recommend_next_step
from cnli_study.report.titles import to_report_text
from cnli_study.report.warnings import build_figure_note, summarize_limitations
from tiny import (
    AUGMENTED,
    CONTROL,
    REPORT_TARGETS,
    TEST,
    load_reuse_plan,
    load_table,
    run_study,
    write_project,
)

pytestmark = pytest.mark.xdist_group("report")
MARKUP = "<script>document.title='broken'</script>"
SETTINGS = {
    "arms": [{**AUGMENTED, "title": r"50% $x_1$ <b>|\input"}, {**CONTROL, "draws": 2}],
    "suites": [{**TEST, "metrics": ["accuracy", "r3"], "sample": 110}],
    "selection": ["in_domain", "on_suite", "last"],
    "select_on": ["test"],
    "trials": 3,
    # Enough epochs for the tiny model to learn, so that no interval has zero width.
    "epochs": 12,
    "learning_rates": [1e-2],
    "validate_every": 36,
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory, tiny_model):
    with chdir(write_project(tmp_path_factory.mktemp("report") / "project", tiny_model)):
        suite = pd.read_csv("test.tsv", sep="\t").replace({"negation": "=1+1", "word_overlap": "1"})
        suite.assign(premise=suite["premise"] + MARKUP).to_csv("test.tsv", sep="\t", index=False)
        yield run_study(REPORT_TARGETS, **SETTINGS)


def load_stored_runs():
    """Return the stored runs of the study in the working directory, by run name."""
    return {run.name: stored_run for run, stored_run in load_reuse_plan().stored_runs.items()}


def test_tables_have_documented_columns(plan):
    expected = {
        "scores": "arm train_set run lr batch_size seed selection suite slice metric value n model",
        "medians": "arm selection suite slice metric median q1 q3 runs model",
        "contrasts": "arm baseline selection suite slice metric difference low high low_adjusted "
        "high_adjusted detectable verdict reason estimator levelled_difference levelled_low "
        "levelled_high levelled_low_adjusted levelled_high_adjusted judged_on survives_levelling "
        "lean_label lean_shift blocked_by qualifiers model",
        "ngrams": "arm train_set n types",
    }
    assert {name: " ".join(load_table(plan, name)) for name in expected} == expected


def test_scores_match_stored_predictions(plan):
    suite = pd.read_parquet(plan.get_table_path(plan.suite_tables["test"]))
    scores = load_table(plan, "scores")
    assert len(scores) == 9 * 3 * 4 * 2
    for row in scores.itertuples():
        run_directory = plan.study_directory / "runs" / row.train_set / row.run
        predictions = pd.read_parquet(run_directory / f"predictions/{row.selection}/test.parquet")
        if row.slice != "all":
            predictions = predictions[suite["category"] == row.slice]
        oracle = accuracy_score if row.metric == "accuracy" else matthews_corrcoef
        assert (row.value, row.n) == pytest.approx(
            (oracle(predictions["label"], predictions["prediction"]), len(predictions))
        )


def test_contrasts_are_differences_of_medians(plan):
    """Also check that only the primary contrast has an unadjusted interval."""
    endpoint_columns = ["selection", "suite", "slice", "metric"]
    medians = load_table(plan, "medians").pivot(
        index=endpoint_columns, columns="arm", values="median"
    )
    contrasts = load_table(plan, "contrasts").set_index(endpoint_columns).loc[medians.index]
    assert contrasts["difference"].tolist() == pytest.approx(
        (medians["aug"] - medians["plain"]).tolist()
    )
    unadjusted = contrasts[contrasts["low_adjusted"] >= contrasts["low"]]
    assert unadjusted.index.tolist() == [("in_domain", "test", "all", "accuracy")]
    assert set(filter_rows(load_table(plan, "medians"), arm="plain")["runs"]) == {6}


def test_user_text_is_escaped(plan):
    page = (plan.output_directory / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>", page)
    assert (
        r"50\% \$x\_1\$ \textless{}b\textgreater{}\textbar{}\textbackslash{}input"
        in (plan.output_directory / "tables/table1.tex").read_text()
    )
    assert (
        r"50% \$x\_1\$ \<b\>\|\\input" in (plan.output_directory / "tables/table1.md").read_text()
    )
    assert "\t'=1+1\t" in (plan.output_directory / "tables/medians.tsv").read_text()


def test_reserved_word_is_not_replaced_by_arm_title(plan):
    results = build_study_results(plan, {})
    titles = {"pool": "Crowd", "edited": "Revised"}
    arms = [
        plan.study.arms[0].model_copy(update={"name": name, "title": title})
        for name, title in titles.items()
    ]
    results = replace(results, study=plan.study.model_copy(update={"arms": arms}), planned_runs=[])
    actual = to_report_text(results, "The pool of edited is small. Set `draws`.")
    assert actual == "The pool of Revised is small. Set \u201cdraws\u201d."


def test_outlier_run_does_not_inflate_remaining_time(plan):
    """A run's recorded time includes any period in which its machine was suspended."""
    results = build_study_results(plan, load_stored_runs())
    timed_runs = [
        replace(run, record=replace(run.record, seconds=3600 * (2 if index else 1000)))
        for index, run in enumerate(results.runs[:-3])
    ]
    next_step = recommend_next_step([replace(results, runs=timed_runs)])
    assert "3 further runs, about 6.0 hours" in next_step.advice


def test_formula_escaping_round_trips(tmp_path):
    table = pd.DataFrame({"slice": ["=1", "'=1", "-", "@a", "N/A", "1"], "value": -0.5})
    write_tsv(tmp_path / "a.tsv", table)
    assert read_tsv(tmp_path / "a.tsv").equals(table)
    assert not re.search(r"^[=@-]", (tmp_path / "a.tsv").read_text(), re.MULTILINE)


def test_page_is_self_contained_and_states_limitations(plan):
    page = (plan.output_directory / "report.html").read_text()
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page)
    )
    assert all(phrase in page for phrase in ("are sampled", "not the paper&#39;s size"))
    assert str(Path.cwd()) not in page


def test_partial_report_is_marked_and_omits_examples(plan):
    for run in plan.runs[2:4]:
        (run.spec.link / "record.json").unlink()
    partial_plan = run_study(REPORT_TARGETS, **SETTINGS, partial=True, quote_examples=False)
    medians = read_tsv(Path("results/tiny/partial/tables/medians.tsv"))
    assert set(zip(medians["arm"], medians["runs"], medians["partial"], strict=True)) == {
        ("aug", 2, True),
        ("plain", 5, True),
    }
    assert set(load_table(partial_plan, "contrasts")["verdict"]) == {"inconclusive"}
    page = (partial_plan.output_directory / "report.html").read_text()
    assert "provisionally, after 7 of 9 runs" in page
    assert "from unpaired trials, 2 against 3" in page
    assert "Let the study finish" in page
    assert "document.title" not in page
    assert len(load_table(plan, "runs")) == 9


def test_limitations_pluralize_note_reference(plan):
    per_model_results = [build_study_results(plan, load_stored_runs())]
    without_notes, with_one_note, with_two_notes = (
        summarize_limitations(per_model_results, warning_count) for warning_count in range(3)
    )
    assert "See also" not in without_notes
    assert with_one_note == f"{without_notes} See also the note below."
    assert with_two_notes == f"{without_notes} See also the notes below."


@pytest.mark.parametrize(
    ("suites", "expected"),
    [
        (["mnli"], ""),
        (["hans"], "Scored on a sample of the test data."),
        (["mnli", "hans"], "Some of these test sets are sampled."),
    ],
)
def test_figure_note_distinguishes_sampled_suites(suites, expected):
    assert build_figure_note(load_study([find_study("short")]), suites) == expected


def test_adapters_merged_in_bf16_block_verdict(plan, tmp_path):
    results = build_study_results(plan, load_stored_runs())
    run = results.runs[0]
    record = replace(run.record, recipe=replace(run.record.recipe, lora=8))

    def get_finding(**metadata):
        predictions = {}
        for index, (target, path) in enumerate(run.predictions.items()):
            predictions[target] = tmp_path / f"{index}.parquet"
            write_parquet(
                predictions[target], pd.read_parquet(path), read_table_metadata(path) | metadata
            )
        runs = [replace(run, record=record, predictions=predictions), *results.runs[1:]]
        changed_results = replace(results, runs=runs, output_directory=tmp_path)
        write_scores(changed_results)
        write_contrasts(changed_results)
        checks = read_tsv(tmp_path / "tables/checks.tsv")
        return checks[checks["check"] == "same_evaluation"].iloc[0]

    assert get_finding(precision="bf16")["outcome"] == "passed"
    finding = get_finding(precision="bf16", merged_adapters=True)
    assert finding["outcome"] == "blocker"
    assert "LoRA adapters merged in bf16" in finding["detail"]
