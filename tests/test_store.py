"""No finished run is lost or trained twice. The tests count the training steps to check that."""

import os
import shutil
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
import pytest

from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.base.serialization import StoredAs
from cnli_study.config.load import load_study
from cnli_study.domain.runs import Recipe
from cnli_study.plan.plan import Plan
from dag import run_dag
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    count_pending_jobs,
    interrupt_first_run,
    load_reuse_plan,
    load_table,
    read_file_contents,
    run_study,
    write_project,
    write_study,
)

pytestmark = pytest.mark.xdist_group("store")
STEPS_PER_RUN = 18


@pytest.fixture(scope="module")
def template_project(tmp_path_factory, tiny_model):
    """A project whose study has finished."""
    with chdir(write_project(tmp_path_factory.mktemp("store") / "project", tiny_model)):
        run_study()
        return Path.cwd()


@pytest.fixture
def initial_scores(template_project, tmp_path, monkeypatch):
    """Change the working directory to a copy of `template_project`, and return its scores."""
    monkeypatch.chdir(shutil.copytree(template_project, tmp_path / "project", symlinks=True))
    return read_scores(Plan(load_study([Path("study.yaml")])))


def read_scores(plan):
    return load_table(plan, "scores")["value"].tolist()


def summarize_reuse(**changes):
    """Write the study with `changes`, and return its reuse summary and number of runs to train."""
    write_study(**changes)
    contents_before, reuse_plan = read_file_contents(), load_reuse_plan()
    summary = " ".join(reuse_plan.describe_reuse())
    assert read_file_contents() == contents_before
    return summary, len(reuse_plan.runs_to_train)


def read_all_weights():
    return {path.read_bytes() for path in Path("results").rglob("step-*/model.safetensors")}


def truncate_file(pattern):
    """Truncate the first file that matches `pattern` to half its size, and return its real path."""
    path = sorted(Path().glob(pattern))[0].resolve().relative_to(Path.cwd())
    os.truncate(path, path.stat().st_size // 2)
    return path


def test_changed_setting_is_reported_and_reversible(initial_scores, take_step_count):
    initial_weights = read_all_weights()
    summary, pending_count = summarize_reuse(epochs=1)
    assert "0 reused, 2 superseded" in summary
    assert "`epochs` was 2 and is now 1" in summary
    assert pending_count == 2
    plan = run_study(epochs=1)
    assert (take_step_count(), initial_weights < read_all_weights()) == (STEPS_PER_RUN, True)
    assert {read_json(run.spec.link / "record.json")["steps"] for run in plan.runs} == {9}
    assert summarize_reuse()[1] == 0
    plan = run_study(suites=[TEST, OTHER])
    assert take_step_count() == 0
    assert filter_rows(load_table(plan, "scores"), suite="test")["value"].tolist() == initial_scores
    run_study(epochs=1)
    assert take_step_count() == 0


@pytest.mark.parametrize("names", [("a/study.yaml", "b/study.yaml"), ("研究.yaml", "实验.yaml")])
@pytest.mark.slow
def test_studies_sharing_a_directory_preserve_all_runs(initial_scores, take_step_count, names):
    """Both files lack a `study` name and get the same default, and so the same directory."""
    for name, epochs in zip(names, (2, 1), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"extends: {Path('study.yaml').absolute()}\nepochs: {epochs}")
    run_study(study="study", epochs=1)
    assert take_step_count() == STEPS_PER_RUN
    write_study()
    for index, name in enumerate((*names, names[0])):
        reuse_plan = load_reuse_plan(name)
        assert (reuse_plan.plan.study.study, reuse_plan.runs_to_train) == ("study", [])
        output = run_dag(*RUN_TARGETS, "--configfile", name)
        assert index == 0 or "was last used by" in output
        assert all(
            (run.spec.link / "checkpoints/in_domain").exists() for run in reuse_plan.plan.runs
        )


def test_restored_suite_reuses_last_checkpoint_predictions(initial_scores, take_step_count):
    text = Path("test.tsv").read_text()
    Path("test.tsv").write_text(text.replace("park", "market", 1))
    assert len(read_scores(run_study())) < len(initial_scores)
    Path("test.tsv").write_text(text)
    assert (read_scores(run_study()), take_step_count()) == (initial_scores, 0)


def make_tsv_rewriter(transform):
    """Return a setup function that applies `transform` to the bytes of every TSV file."""

    def rewrite_files():
        for path in Path().glob("*.tsv"):
            path.write_bytes(transform(path.read_bytes()))
        return {}

    return rewrite_files


def add_unrelated_model_files():
    Path("model/README.md").write_text("Notes.")
    Path("model/trainer_state.json").write_text("{}")
    return {}


def convert_to_jsonl():
    pd.read_csv("augmented.tsv", sep="\t").to_json("augmented.jsonl", orient="records", lines=True)
    return {"arms": [{**AUGMENTED, "train": "augmented.jsonl"}, CONTROL]}


# Each setup function may edit the project's files, and returns the changes to the study.
EQUIVALENT_STUDIES = {
    "a renamed arm": lambda: {"arms": [{**AUGMENTED, "name": "b"}, {**CONTROL, "size": "b"}]},
    "swapped names": lambda: {"arms": [{**AUGMENTED, "name": "plain-0"}, {**CONTROL, "name": "x", "size": "plain-0"}]},
    "a renamed suite": lambda: {"suites": [{**TEST, "name": "renamed"}]},
    "another study": lambda: {"study": "second"},
    "CRLF": make_tsv_rewriter(lambda content: content.replace(b"\n", b"\r\n")),
    "a trailing blank line": make_tsv_rewriter(lambda content: content + b"\n"),
    "another format": convert_to_jsonl,
    "a README": add_unrelated_model_files,
    "any precision": lambda: {"precision": "auto"},
    "explicit columns": lambda: {"arms": [{**AUGMENTED, "train": {"path": "augmented.tsv", "columns": {"label": "label"}}}, CONTROL]},
}  # fmt: skip


@pytest.mark.parametrize("case", EQUIVALENT_STUDIES)
def test_equivalent_study_trains_nothing(initial_scores, take_step_count, case):
    changes = EQUIVALENT_STUDIES[case]()
    assert summarize_reuse(**changes) == ("Finished runs: 2 reused, 0 superseded. To train: 0.", 0)
    plan = run_study(**changes)
    assert (read_scores(plan), take_step_count()) == (initial_scores, 0)
    assert set(plan.study_directory.glob("runs/*/[!.]*")) == {run.spec.link for run in plan.runs}
    assert all((run.spec.link / "checkpoints" / "in_domain").exists() for run in plan.runs)


def test_changed_rows_weights_or_precision_require_training(initial_scores):
    assert "`precision` was" in summarize_reuse(precision="fp16")[0]
    Path("pool.tsv").write_text(Path("pool.tsv").read_text().replace("park", "market"))
    assert ("training rows" in summarize_reuse()[0], summarize_reuse()[1]) == (True, 1)
    Path("model/config.json").write_text(
        Path("model/config.json").read_text().replace("gelu", "relu")
    )
    assert ("`model` has different weights" in summarize_reuse()[0], summarize_reuse()[1]) == (
        True,
        2,
    )


def test_removed_trials_are_counted_and_later_reused(initial_scores, take_step_count):
    summary, _ = summarize_reuse(learning_rates=[1e-2])
    assert "2 superseded because `learning_rates` was [0.003] and is now [0.01]" in summary
    run_study(learning_rates=[1e-2])
    assert take_step_count() == 2 * STEPS_PER_RUN
    assert (read_scores(run_study()), take_step_count()) == (initial_scores, 0)


def test_new_recipe_field_trains_nothing(initial_scores, take_step_count, monkeypatch):
    @dataclass(frozen=True)
    class ExtendedRecipe(Recipe):
        smoothing: Annotated[float, StoredAs("smoothing")] = 0.0

    # Plans, job specs and stored records all build their recipes through these two methods.
    monkeypatch.setattr(Recipe, "from_json", ExtendedRecipe.from_json)
    monkeypatch.setattr(Recipe, "get_stored_fields", ExtendedRecipe.get_stored_fields)
    plan = run_study(suites=[TEST, OTHER])
    assert (plan.runs[0].spec.recipe.smoothing, take_step_count()) == (0.0, 0)


def test_primary_selection_without_weights_retrains_once(initial_scores, take_step_count):
    run_study(suites=[TEST, OTHER])
    summary, pending_count = summarize_reuse(suites=[TEST, OTHER], selection=["last"])
    assert ("no last weights to score other" in summary, pending_count > 0) == (True, True)
    for expected_steps in (pending_count * STEPS_PER_RUN, 0):
        plan = run_study(suites=[TEST, OTHER], selection=["last"])
        assert (set(load_table(plan, "medians")["suite"]), take_step_count()) == (
            {"test", "other"},
            expected_steps,
        )


def test_damaged_prediction_is_recomputed_from_weights(initial_scores, take_step_count):
    truncate_file("results/tiny/runs/aug/*/predictions/in_domain/*")
    assert (read_scores(run_study()), take_step_count()) == (initial_scores, 0)


@pytest.mark.parametrize(
    "pattern",
    [
        "runs/aug/*/predictions/last/*",
        "runs/aug/*/checkpoints/step-*/model.safetensors",
        "runs/aug/*/record.json",
        "runs/aug/*/history.tsv",
        "data/corpora/*",
    ],
)
def test_unrecoverable_damage_error_names_the_file(initial_scores, take_step_count, pattern):
    path = truncate_file(f"results/tiny/{pattern}")
    if "corpora" in pattern:
        shutil.rmtree("results/tiny/data/derived")
    with pytest.raises(StudyError, match=f"{path} is damaged"):
        run_study(REPORT_TARGETS, suites=[TEST, OTHER])
    assert take_step_count() == 0


def test_unfinished_run_resumes_after_setting_is_reverted(project, take_step_count, monkeypatch):
    """It resumes even under a new arm name, and a damaged resume file is reported by its path."""
    interrupt_first_run(monkeypatch, arms=[AUGMENTED])
    run_study(arms=[AUGMENTED], epochs=1)
    take_step_count()
    run_study(arms=[{**AUGMENTED, "name": "renamed"}])
    assert take_step_count() == STEPS_PER_RUN - 5
    interrupt_first_run(monkeypatch, arms=[AUGMENTED], seed=1)
    path = truncate_file("results/tiny/runs/aug/*/resume.*")
    with pytest.raises(StudyError, match=f"{path} is damaged"):
        run_study(arms=[AUGMENTED], seed=1)


def test_keep_prunes_only_the_current_study(initial_scores):
    initial_weights = read_all_weights()
    plan = run_study(study="no_weights", keep="none", suites=[TEST, OTHER])
    assert (list(plan.study_directory.rglob("step-*")), read_all_weights()) == ([], initial_weights)


def test_resolved_study_distinguishes_same_named_files(initial_scores, take_step_count):
    for directory, name in (("a", "augmented.tsv"), ("b", "pool.tsv"), ("c", "test.tsv")):
        Path(directory).mkdir()
        shutil.copy(name, f"{directory}/train.tsv")
    arms = [{**AUGMENTED, "train": "a/train.tsv"}, {**CONTROL, "pool": "b/train.tsv"}]
    plan = run_study(REPORT_TARGETS, arms=arms, suites=[{**TEST, "data": "c/train.tsv"}])
    resolved_path = plan.study_directory / "config.resolved.yaml"
    assert str(Path.cwd()) not in resolved_path.read_text()
    resolved_plan = Plan(load_study([resolved_path]))
    assert ([run.spec for run in resolved_plan.runs], take_step_count()) == (
        [run.spec for run in plan.runs],
        0,
    )


def test_added_learning_rate_reports_superseded_trials(project, take_step_count):
    """Trials are sampled from the grid, as in the paper, so a larger grid changes which are used."""
    grid = {"arms": [AUGMENTED], "trials": 8, "epochs": 1, "batch_sizes": [32, 64]}
    trials_before = {
        run.name.trial for run in run_study(**grid, learning_rates=[1e-5, 2e-5, 3e-5]).runs
    }
    take_step_count()
    summary, pending_count = summarize_reuse(**grid, learning_rates=[1e-5, 2e-5, 3e-5, 5e-5])
    trials_after = {run.name.trial for run in Plan(load_study([Path("study.yaml")])).runs}
    assert f"{len(trials_before - trials_after)} superseded because `learning_rates`" in summary
    assert (pending_count, take_step_count()) == (len(trials_after - trials_before), 0)


def test_runs_are_relative_symlinks_and_never_move(initial_scores):
    def list_records():
        return set(Path("results/tiny/store").glob("*/*/record.json"))

    records_before = list_records()
    plan = run_study(RUN_TARGETS, epochs=1)
    assert records_before < list_records()
    assert {run.spec.link.readlink().parts[:3] for run in plan.runs} == {("..", "..", "store")}


def test_primary_selection_weights_are_kept_for_last(project, take_step_count):
    run_study(arms=[AUGMENTED], selection=["last"])
    take_step_count()
    plan = run_study(arms=[AUGMENTED], selection=["last"], suites=[TEST, OTHER])
    assert take_step_count() == 0
    assert set(load_table(plan, "medians")["suite"]) == {"test", "other"}


def test_arms_with_identical_data_share_one_training(project, take_step_count):
    plan = run_study(arms=[AUGMENTED, {**AUGMENTED, "name": "duplicate"}])
    assert take_step_count() == STEPS_PER_RUN
    assert len(load_table(plan, "runs")) == 2


def test_retrained_run_invalidates_result_tables(initial_scores):
    shutil.rmtree(next(Path().glob("results/tiny/runs/aug/*")).resolve())
    run_study(RUN_TARGETS)
    assert "aggregate" in count_pending_jobs("--configfile", "study.yaml")


@pytest.mark.parametrize("key", ["suites", "model"])
def test_resolved_study_finds_files_outside_project(initial_scores, tmp_path, take_step_count, key):
    (external_directory := tmp_path / "outside project").mkdir()
    changes = {
        "suites": [
            {
                **TEST,
                "data": shutil.move("test.tsv", external_directory)
                if key == "suites"
                else "test.tsv",
            }
        ],
        "model": shutil.move("model", external_directory) if key == "model" else "./model",
    }
    resolved_path = run_study(REPORT_TARGETS, **changes).study_directory / "config.resolved.yaml"
    assert "outside project" not in resolved_path.read_text()
    run_dag("aggregate", "--configfile", resolved_path)
    assert take_step_count() == 0
