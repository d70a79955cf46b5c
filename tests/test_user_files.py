"""No command deletes or replaces a file that it did not write."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from cnli_study.base.errors import StudyError
from cnli_study.base.outputs import copy_outputs
from cnli_study.base.table_files import read_tsv
from tiny import REPORT_TARGETS, RUN_TARGETS, read_file_contents, run_cli, run_study, write_project

pytestmark = pytest.mark.xdist_group("user files")

USER_TEXT = "Written by the user."


@pytest.fixture(scope="module")
def template_project(tmp_path_factory, tiny_model):
    """A project with finished runs, which are also exported to runs.zip."""
    with chdir(write_project(tmp_path_factory.mktemp("user_files") / "project", tiny_model)):
        run_study(RUN_TARGETS)
        run_cli("export", "study.yaml", "-o", "runs.zip")
        return Path.cwd()


@pytest.fixture
def finished_project(template_project, tmp_path, monkeypatch):
    """Change the working directory to a copy of `template_project`."""
    monkeypatch.chdir(shutil.copytree(template_project, tmp_path / "project", symlinks=True))


def write_file(path, text=USER_TEXT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_analyse_preserves_user_files(finished_project):
    """A conflict is rejected before anything is written, and other user files are left as is."""
    figure_path, tex_path = write_file("ms/figures/sweep.pdf"), write_file("ms/paper/results.tex")
    contents_before = read_file_contents("ms")
    with pytest.raises(StudyError, match=r"results\.tex is not an unmodified cnli-study output"):
        run_cli("analyse", "runs.zip", "--out", "ms")
    assert read_file_contents("ms") == contents_before
    tex_path.unlink()
    run_cli("analyse", "runs.zip", "--out", "ms")
    assert figure_path.read_text() == USER_TEXT
    assert "tabular" in tex_path.read_text()


def test_copy_outputs_replaces_only_previous_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first/a", "first/b", "first/c", "second/a"):
        write_file(name, name)
    copy_outputs(Path("first"), Path("out"))
    write_file("out/c")
    copy_outputs(Path("second"), Path("out"))
    actual = {path.name: path.read_text() for path in Path("out").glob("[!.]*")}
    assert actual == {"a": "second/a", "c": USER_TEXT}
    write_file("out/a")
    with pytest.raises(StudyError, match="out/a is not an unmodified cnli-study output"):
        copy_outputs(Path("second"), Path("out"))


@pytest.mark.parametrize("target", ["augmented.tsv", "model", "user.zip"])
def test_export_replaces_only_a_bundle(finished_project, target):
    shutil.make_archive("user", "zip", "model")
    contents_before = read_file_contents(".")
    with pytest.raises(StudyError, match="is not a bundle"):
        run_cli("export", "study.yaml", "-o", target)
    assert read_file_contents(".") == contents_before
    assert "Wrote 2" in run_cli("export", "study.yaml", "-o", "runs.zip")


def test_audit_replaces_only_its_findings_file(finished_project):
    findings_path = Path("rows.tsv")
    run_cli("audit", "augmented.tsv", "--against", "pool.tsv", "--rows", findings_path)
    expected_columns = ["finding", "id", "premise", "hypothesis", "label", "group", "role"]
    assert list(read_tsv(findings_path).columns) == expected_columns
    # Auditing a file against its copy flags every row, so the second write changes the contents.
    shutil.copy("augmented.tsv", "copy.tsv")
    run_cli("audit", "augmented.tsv", "--against", "copy.tsv", "--rows", findings_path)
    copy_finding_count = (read_tsv(findings_path)["finding"] == "also in copy.tsv").sum()
    assert copy_finding_count == len(read_tsv(Path("augmented.tsv")))
    expected_pool = Path("pool.tsv").read_bytes()
    with pytest.raises(StudyError, match="did not write it"):
        run_cli("audit", "augmented.tsv", "--rows", "pool.tsv")
    assert Path("pool.tsv").read_bytes() == expected_pool


def test_first_run_preserves_file_at_output_path(project):
    user_path = write_file("results/tiny/paper/results.tex")
    with pytest.raises(StudyError, match=r"results\.tex was not written by this study"):
        run_study(REPORT_TARGETS)
    assert user_path.read_text() == USER_TEXT


def test_user_files_in_runs_and_checkpoints_persist(finished_project):
    run_link = next(Path().glob("results/tiny/runs/aug/*"))
    user_paths = [
        write_file("results/tiny/runs/aug/notes.txt"),
        write_file(run_link.resolve() / "checkpoints/best/x"),
    ]
    run_study(RUN_TARGETS, epochs=1, keep="none")
    run_study(RUN_TARGETS, keep="none", suites=[{"name": "other", "data": "other.tsv"}])
    assert all(map(Path.exists, user_paths))
