"""Projects that earlier releases stored open with no loss and no training.

Each archive in stored/ is a project that a release ran, on generated data and a tiny random model.
`study.yaml` is finished, and `unfinished.yaml` stopped at step 7.

- format-1 is of 028e918, with superseded runs of one epoch.
- format-1-content-keys is of 704b4c2. Its second trial was imported, it has superseded runs of one
  epoch and unused predictions, a superseded unfinished run of three epochs, and its bundle.
- format-1-both-releases was made by the first and then run by the second, with its bundle.
- format-2 is of 1ff3657, with superseded runs of one epoch and its bundle. `command.yaml` is a
  finished study with a command learner, and command.zip is its bundle.
"""

import re
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import yaml

import cnli_study
import tiny
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json, write_json
from cnli_study.base.locks import acquire_lock
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_table_metadata, read_tsv, write_parquet
from dag import run_dag
from tiny import (
    OTHER,
    REPORT_TARGETS,
    RUN_TARGETS,
    count_pending_jobs,
    load_reuse_plan,
    load_table,
    read_file_contents,
    read_record,
    run_cli,
    run_study,
    run_workflow,
    skip_figures_in_analyse,
)

FORMAT_1, CONTENT_KEYS, BOTH_RELEASES = (
    "format-1",
    "format-1-content-keys",
    "format-1-both-releases",
)
FORMAT_2 = "format-2"


def with_archives(*archives):
    return pytest.mark.parametrize("stored", archives, indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """Unpack a stored project into the working directory, and return its study's settings."""
    with tarfile.open(Path(__file__).parent / f"stored/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path / "project", filter="data")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("tiny.STUDY", {**tiny.STUDY, "precision": "auto"})
    monkeypatch.setattr("cnli_study.base.machine.has_native_bf16", lambda: True)
    return yaml.safe_load(Path("study.yaml").read_text())


def read_scores(directory="results/tiny", **conditions):
    table = read_tsv(Path(directory, "tables/scores.tsv"))
    return (filter_rows(table, **conditions) if conditions else table)["value"].tolist()


@with_archives(FORMAT_1, CONTENT_KEYS, BOTH_RELEASES, FORMAT_2)
def test_workflow_reuses_all_runs_with_same_scores(stored, request):
    conditions = {"suite": "test"} if request.node.callspec.id == FORMAT_1 else {}
    before, output = read_scores(**conditions), run_workflow()
    assert "4 reused, 0 superseded" in output
    assert "rule finetune" not in output
    assert read_scores(**conditions) == before
    assert count_pending_jobs("--configfile", "study.yaml") == {}


@with_archives(FORMAT_1, CONTENT_KEYS)
def test_documented_paths_open_after_migration(stored):
    paths = [*Path().glob("results/tiny/runs/*/*/predictions/*/*")]
    before = [pd.read_parquet(path) for path in paths]
    load_reuse_plan()
    assert all(
        pd.read_parquet(path).equals(table) for path, table in zip(paths, before, strict=True)
    )
    assert not Path("results/tiny/superseded").exists()


@with_archives(FORMAT_1)
def test_legacy_stress_scores_are_replaced_or_marked(stored, take_step_count):
    before = read_scores(suite="stress", selection="last")
    plan = run_study(REPORT_TARGETS, **stored)
    is_legacy = filter_rows(load_table(plan, "scores"), suite="stress").groupby("selection")[
        "earlier_text"
    ]
    assert is_legacy.all().to_dict() == {"in_domain": False, "last": True, "on_suite": True}
    assert read_scores(suite="stress", selection="last") == before
    assert (
        "end of training, the scores on stress were computed or selected on its legacy text"
        in (plan.study_directory / "report.html").read_text()
    )
    assert take_step_count() == 0


@with_archives(FORMAT_1)
def test_added_trials_never_mix_stress_texts(stored, take_step_count):
    plan = run_study(REPORT_TARGETS, **{**stored, "trials": 3})
    assert take_step_count() == 2 * 36
    assert load_table(plan, "runs")["precision"].tolist() == ["fp32", "fp32", "bf16"] * 2
    checks = filter_rows(load_table(plan, "checks"), check="same_learner")
    assert not checks["detail"].str.contains("precision").any()
    assert set(filter_rows(load_table(plan, "medians"), suite="stress")["selection"]) == {
        "in_domain"
    }


@with_archives(FORMAT_1)
def test_legacy_stress_text_without_weights_trains_nothing(stored, take_step_count):
    for directory in Path().glob("results/tiny/runs/*/*/checkpoints"):
        shutil.rmtree(directory)
    medians = load_table(run_study(**stored), "medians")
    assert medians["earlier_text"].tolist() == (medians["suite"] == "stress").tolist()
    assert take_step_count() == 0


@with_archives(FORMAT_1)
def test_misread_table_is_read_again(stored):
    for path in Path().glob("results/tiny/data/corpora/*"):
        write_parquet(path, pd.read_parquet(path).assign(group="0"), read_table_metadata(path))
    plan = run_study(RUN_TARGETS, **stored)
    assert pd.read_parquet(plan.suite_paths["test"])["group"].nunique() > 1


@with_archives(FORMAT_1, CONTENT_KEYS, FORMAT_2)
def test_runs_are_reused_after_files_are_resaved(stored, take_step_count):
    before = read_scores(suite="test")
    Path("model/README.md").write_text("Reworded.")
    for path in Path().glob("*.tsv"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    run_study(**{**stored, "study": "second"})
    assert read_scores("results/second", suite="test") == before
    assert take_step_count() == 0


@with_archives(FORMAT_1, CONTENT_KEYS, FORMAT_2)
def test_runs_are_reused_without_data_and_model(stored, take_step_count):
    for name in ("data", "model"):
        shutil.rmtree(f"results/tiny/{name}")
    run_study(RUN_TARGETS, **stored)
    assert take_step_count() == 0


@with_archives(FORMAT_1, CONTENT_KEYS, FORMAT_2)
def test_superseded_runs_are_reused(stored, take_step_count):
    load_reuse_plan()
    plan = run_study(**{**stored, "epochs": 1, "trials": 1})
    assert load_table(plan, "runs")["steps"].tolist() == [9, 9]
    assert take_step_count() == 0


@with_archives(CONTENT_KEYS)
def test_unused_predictions_are_reused(stored):
    plan = run_study(**{**stored, "trials": 1, "suites": [*stored["suites"], OTHER]})
    assert set(filter_rows(load_table(plan, "scores"), suite="other")["selection"]) == {
        "in_domain",
        "last",
    }


@with_archives(CONTENT_KEYS)
def test_imported_runs_are_not_retrained_by_default(stored):
    with pytest.raises(StudyError, match="was imported"):
        run_study(**{**stored, "suites": [*stored["suites"], OTHER]})


@pytest.mark.parametrize(("stored", "epochs"), [(FORMAT_1, 2), (CONTENT_KEYS, 2), (CONTENT_KEYS, 3), (FORMAT_2, 2)], indirect=["stored"])  # fmt: skip
def test_unfinished_runs_resume_in_stored_precision(stored, epochs):
    load_reuse_plan()  # Another study is opened first.
    (run,) = run_study(
        **yaml.safe_load(Path("unfinished.yaml").read_text()) | {"epochs": epochs}
    ).runs
    assert read_record(run)["resumed_at"] == [7]
    assert read_record(run)["precision"] == "fp32"


@with_archives(FORMAT_1, CONTENT_KEYS, BOTH_RELEASES, FORMAT_2)
def test_source_directory_is_read_without_changes(stored, monkeypatch):
    skip_figures_in_analyse(monkeypatch)
    before = read_file_contents(Path("results").rename("theirs"))
    run_cli("analyse", "theirs/tiny", "--out", "out")
    assert read_scores("out") == read_scores("theirs/tiny")
    assert cnli_study.load("theirs/tiny").scores["value"].tolist() == read_scores("out")
    assert "has 4 of its 4" in run_cli("import", "study.yaml", "theirs/tiny")
    assert read_file_contents("theirs") == before


@with_archives(CONTENT_KEYS, BOTH_RELEASES, FORMAT_2)
def test_bundle_is_analysed_and_imported(stored, monkeypatch, take_step_count):
    skip_figures_in_analyse(monkeypatch)
    before = read_scores()
    run_cli("analyse", "runs.zip", "--out", "out")
    assert read_scores("out") == before
    shutil.rmtree("results")
    run_cli("import", "study.yaml", "runs.zip")
    run_study(**stored)
    assert read_scores() == before
    assert take_step_count() == 0


@with_archives(FORMAT_2)
@pytest.mark.parametrize("source", ["results directory", "bundle"])
def test_command_runs_are_reused_with_same_tables(stored, source):
    def read_tables():
        tables = Path("results/command/tables")
        return [read_tsv(tables / f"{name}.tsv") for name in ("scores", "medians", "runs")]

    expected = read_tables()
    shutil.rmtree("results" if source == "bundle" else "results/command/tables")
    if source == "bundle":
        run_cli("import", "command.yaml", "command.zip")
    output = run_dag("explain", "--configfile", "command.yaml")
    assert "24 reused, 0 superseded. To train: 0." in output
    for actual_table, expected_table in zip(read_tables(), expected, strict=True):
        pd.testing.assert_frame_equal(actual_table[expected_table.columns], expected_table)


@with_archives(FORMAT_1)
def test_migrated_study_exports_all_scores(stored, monkeypatch):
    skip_figures_in_analyse(monkeypatch)
    run_study(**stored)
    run_cli("export", "study.yaml", "-o", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out")
    assert (
        Path("out/tables/scores.tsv").read_text()
        == Path("results/tiny/tables/scores.tsv").read_text()
    )


def test_published_bundle_supplies_all_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("import", "short", ROOT / "results/reference/short/runs.zip")
    output = run_dag("-n", "--configfile", ROOT / "studies/short.yaml")
    assert "24 reused, 0 superseded. To train: 0." in output
    assert "finetune" not in output


def test_published_next_step_trains_stated_run_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("runs.zip", "config.resolved.yaml"):
        shutil.copy(ROOT / "results/reference/short" / name, tmp_path)
    answer = (ROOT / "results/reference/short/answer.txt").read_text()
    first, (_, file, *settings) = map(
        str.split, re.findall(r"^  cnli-study (.*)", answer, re.MULTILINE)
    )
    run_cli(*first)
    added_run_count = re.search(r"(\d+) further runs", answer)[1]
    output = run_dag("-n", "--quiet", "rules", "--configfile", file, *settings)
    assert f"24 reused, 0 superseded. To train: {added_run_count}." in output


@with_archives(CONTENT_KEYS)
def test_migration_rejects_directory_in_use(stored):
    lock = next(Path().glob("results/tiny/runs/*/.*.lock"))
    with acquire_lock(lock), pytest.raises(StudyError, match="An earlier cnli-study is running"):
        load_reuse_plan()
    assert Path("results/tiny/superseded").exists()


@with_archives(FORMAT_1, CONTENT_KEYS)
def test_killed_migration_loses_nothing(stored, kill_before_every_change):
    # One run of each kind shows every step, and each kill costs a whole migration.
    for pattern in ("*/plain-0", "runs/aug/lr*seed1927*"):
        for directory in Path("results/tiny").glob(pattern):
            shutil.rmtree(directory)

    def list_stored_files():
        files = ("record.json", "scored/*.parquet", "resume.*", "checkpoints/step-*")
        return sorted(
            (path.parts[3], path.name)
            for pattern in files
            for path in Path().glob(f"results/*/store/*/*/{pattern}")
        )

    outcomes = []
    for _ in kill_before_every_change(lambda: run_cli("status", "study.yaml"), every=5):
        assert len(load_reuse_plan().stored_runs) == 1
        outcomes.append(list_stored_files())
    assert all(outcome == outcomes[-1] for outcome in outcomes)


def extract_archive(name, directory):
    with tarfile.open(Path(__file__).parent / f"stored/{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


@with_archives(FORMAT_2)
def test_command_study_opens_beside_format_1(stored, tmp_path):
    extract_archive(FORMAT_1, tmp_path / "old")
    (tmp_path / "old/results/unfinished").rename("results/old")
    assert "24 reused, 0 superseded" in run_dag("-n", "--configfile", "command.yaml")


@with_archives(FORMAT_2)
def test_studies_open_after_symlinks_become_copies(stored, tmp_path):
    def list_paths():
        paths = [*Path().glob("results/*/runs/*/*"), *Path().glob("results/*/store/*/0*/**/*")]
        return {path: path.is_symlink() and path.readlink() for path in paths}

    expected = list_paths()
    shutil.copytree(Path("results").rename(tmp_path / "original"), "results")
    assert len(cnli_study.load("results/command").runs) == 24
    run_cli("status", "command.yaml")
    assert list_paths() == expected
    assert "24 reused, 0 superseded" in run_dag("explain", "--configfile", "command.yaml")
    run_cli("export", "command.yaml", "--output", "again.zip")


@with_archives(FORMAT_2)
def test_faulty_predictions_are_rescored_or_give_no_verdict(stored, take_step_count):
    for path in Path().glob("results/tiny/store/*/*/record.json"):
        record = read_json(path)
        write_json(
            path, record | {"forward": "stock", "model": record["model"] | {"pad_left": True}}
        )
    for path in Path().glob("results/tiny/store/*/*/scored/*"):
        metadata = read_table_metadata(path)
        del metadata["merged_adapters"]
        write_parquet(path, pd.read_parquet(path), metadata)
    plan = run_study(**stored)
    contrasts = load_table(plan, "contrasts")
    is_faulty = contrasts["reason"].str.contains("logits that may depend on the batch")
    assert set(contrasts["selection"][~is_faulty]) == {"in_domain"}
    assert not is_faulty[contrasts["selection"] == "in_domain"].any()
    assert take_step_count() == 0
    assert not any(run.pending_targets for run in load_reuse_plan().stored_runs.values())
