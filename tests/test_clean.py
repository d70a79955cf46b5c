"""`clean` deletes only listed files that cnli-study wrote and that the study does not use."""

import shutil
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest

from cnli_study.base.errors import StudyError
from cnli_study.store.layout import acquire_run_lock, acquire_study_lock, list_attempts
from tiny import (
    OTHER,
    RUN_TARGETS,
    TEST,
    interrupt_first_run,
    load_reuse_plan,
    read_file_contents,
    run_cli,
    run_study,
    write_project,
    write_study,
)

pytestmark = pytest.mark.xdist_group("clean")
STUDY_DIRECTORY = Path("results/tiny")


@pytest.fixture(scope="module")
def template_project(tmp_path_factory, tiny_model):
    """Return a project with two current runs and two superseded runs."""
    with chdir(write_project(tmp_path_factory.mktemp("clean") / "project", tiny_model)):
        run_study(RUN_TARGETS, epochs=1, suites=[OTHER])
        run_study(RUN_TARGETS)
        return Path.cwd()


@pytest.fixture(autouse=True)
def project_with_superseded_runs(template_project, tmp_path, monkeypatch):
    """Make a copy of the template project the working directory."""
    monkeypatch.chdir(shutil.copytree(template_project, tmp_path / "project", symlinks=True))


def count_finished_runs():
    return len(list(STUDY_DIRECTORY.glob("store/*/*/record.json")))


def run_clean(*options):
    return run_cli("clean", "study.yaml", "--yes", *options)


@pytest.mark.parametrize("response", ["n\n", ""])
def test_clean_requires_confirmation(response):
    files_before = read_file_contents()
    assert "with 2 finished runs" in run_cli("clean", "study.yaml", stdin=response)
    files_after = {
        path: content for path, content in read_file_contents().items() if "lock" not in str(path)
    }
    assert files_after.items() <= files_before.items()
    assert count_finished_runs() == 4


def test_clean_keeps_files_in_use(take_step_count):
    run_clean()
    assert count_finished_runs() == 2
    assert "contains nothing that the study does not use" in run_cli("clean", "study.yaml")
    run_study(RUN_TARGETS, suites=[TEST, OTHER])
    assert take_step_count() == 0


def test_clean_keeps_resumable_run(monkeypatch):
    interrupt_first_run(monkeypatch, seed=1)
    run_clean()
    assert len(list(STUDY_DIRECTORY.glob("store/*/*/resume.*"))) == 1
    run_clean("--config", "seed=2")
    assert list_attempts(STUDY_DIRECTORY) == []


def test_clean_fails_while_study_is_locked():
    with (
        acquire_study_lock(STUDY_DIRECTORY),
        pytest.raises(StudyError, match="Another process holds"),
    ):
        run_clean()
    assert count_finished_runs() == 4


def test_clean_fails_while_run_is_locked():
    """A job can outlive its study's process, and then holds only the lock of its run."""
    run_key = list_attempts(STUDY_DIRECTORY)[0].parent.name
    with acquire_run_lock(STUDY_DIRECTORY, run_key), pytest.raises(StudyError, match="holds"):
        run_clean()


def test_clean_keeps_run_finished_during_confirmation(monkeypatch):
    monkeypatch.setattr(
        "cnli_study.cli._ask_confirmation", lambda _: run_study(RUN_TARGETS, trials=2)
    )
    run_cli("clean", "study.yaml")
    assert count_finished_runs() == 4
    assert load_reuse_plan().runs_to_evaluate == []


def test_clean_keeps_user_files():
    directories = [
        *list_attempts(STUDY_DIRECTORY),
        STUDY_DIRECTORY / "data/corpora",
        STUDY_DIRECTORY / "model",
    ]
    user_files = [directory / "notes.txt" for directory in directories]
    for path in user_files:
        path.write_text("User content.")
    run_clean()
    assert count_finished_runs() == 2
    assert all(map(Path.exists, user_files))


def test_clean_lists_no_runs_until_model_is_fetched():
    """The runs in use cannot be identified until the model is fetched."""
    write_study(model="someone/unfetched")
    assert "No run is listed" in run_clean()
    assert count_finished_runs() == 4


@pytest.mark.slow
def test_killed_clean_keeps_runs_and_is_repeatable(kill_before_every_change):
    for _ in kill_before_every_change(run_clean):
        stored_runs = load_reuse_plan().finished_runs.values()
        assert [bool(stored_run.find_weights("in_domain")) for stored_run in stored_runs] == [
            True,
            True,
        ]
        run_clean()
        assert len(list(STUDY_DIRECTORY.glob("store/*/*/checkpoints/step-*"))) == 2


def test_clean_refuses_other_file_with_same_study_name():
    original_text = Path("study.yaml").read_text()
    write_study(seed=2).rename("other.yaml")
    Path("study.yaml").write_text(original_text)
    with pytest.raises(StudyError, match=r"last run from study\.yaml, not .*other\.yaml"):
        run_cli("clean", "other.yaml", "--yes")
    assert count_finished_runs() == 4


def test_clean_after_unzip_keeps_only_runs_in_use(take_step_count):
    with zipfile.ZipFile("results.zip", "w") as archive:
        # `zip -r` follows symlinks too.
        for directory, _, names in Path("results").walk(follow_symlinks=True):
            for name in names:
                archive.write(directory / name)
    run_clean()
    expected = read_file_contents(STUDY_DIRECTORY / "store")
    shutil.rmtree("results")
    shutil.unpack_archive("results.zip")
    assert not any(path.is_symlink() for path in STUDY_DIRECTORY.rglob("*"))
    assert "with 2 finished runs" in run_clean()
    assert read_file_contents(STUDY_DIRECTORY / "store").keys() - expected.keys() <= {
        STUDY_DIRECTORY / "store/.migration.lock"
    }
    assert expected.items() <= read_file_contents(STUDY_DIRECTORY / "store").items()
    assert len(load_reuse_plan().finished_runs) == count_finished_runs() == 2
    run_study(RUN_TARGETS, suites=[TEST, OTHER])
    assert take_step_count() == 0
