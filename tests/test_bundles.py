"""Bundles: `export`, `import`, `analyse`, and studies that run in parts."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_tsv
from cnli_study.bundles import bundle
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    RUN_TARGETS,
    TEST,
    load_reuse_plan,
    read_file_contents,
    run_cli,
    run_study,
    skip_figures_in_analyse,
    write_project,
    write_study,
)

pytestmark = pytest.mark.xdist_group("bundles")
STUDY = {"trials": 3, "learning_rates": [1e-2], "epochs": 4, "validate_every": 18}


@pytest.fixture(scope="module")
def export_root(tmp_path_factory, tiny_model):
    """Return a directory with projects and bundles of a `complete` study and its two parts."""
    root = tmp_path_factory.mktemp("exports")
    for name, part in (("complete", None), ("one", "1/2"), ("two", "2/2")):
        with chdir(write_project(root / name, tiny_model)):
            if name == "two":  # Simulate resaved files, with the same rows but different bytes.
                Path("test.tsv").write_text(Path("test.tsv").read_text() + "\n")
                Path("pool.tsv").write_text(Path("pool.tsv").read_text() + "\n")
            run_study(**STUDY, part=part, **({"targets": RUN_TARGETS} if part else {}))
            run_cli("export", "study.yaml", "-o", root / f"{name}.zip")
    return root


@pytest.fixture
def study_file(project):
    """Return the path of the same study in a project without runs."""
    return write_study(**STUDY)


def assert_tables_match_complete_study(directory, export_root, *names):
    for name in names or ("scores", "contrasts", "ngrams"):
        actual_path = Path(directory, f"tables/{name}.tsv")
        expected_path = export_root / f"complete/results/tiny/tables/{name}.tsv"
        assert actual_path.read_text() == expected_path.read_text()


def test_imported_parts_match_complete_study(export_root, study_file, take_step_count):
    """Importing the same runs again is idempotent."""
    output = run_cli("import", study_file, export_root / "one.zip", export_root / "two.zip")
    assert all(text in output for text in ("added 4 of 4", "added 2 of 2", "has 6 of its 6"))
    files_before = read_file_contents()
    output = run_cli("import", study_file, export_root / "one.zip", export_root / "complete.zip")
    assert "6 already present" in output
    # The parts produced no verdict, so only the complete study has a preregistration.
    changed_names = {path.name for path, _ in read_file_contents().items() ^ files_before.items()}
    assert changed_names - {".plans.lock"} == {"plans.json"}
    plan = run_study(**STUDY)
    assert take_step_count() == 0
    assert_tables_match_complete_study(plan.study_directory, export_root)
    path = plan.runs[0].spec.link / "predictions/last/test.parquet"
    actual = pd.read_parquet(path)
    assert list(actual) == ["id", "label", "prediction", "levelled"]
    assert actual.iloc[:, :3].equals(pd.read_parquet(export_root / "complete" / path).iloc[:, :3])


def test_imported_runs_retrain_only_on_request(export_root, study_file, take_step_count):
    run_cli("import", study_file, export_root / "complete.zip")
    with pytest.raises(StudyError, match=r"was imported.*score other.*retrain=true"):
        run_study(**STUDY, suites=[TEST, OTHER])
    assert take_step_count() == 0
    run_study(**{**STUDY, "trials": 1}, suites=[TEST, OTHER], retrain=True)
    assert take_step_count() == 2 * 36


def test_import_stores_additional_trials(export_root, study_file):
    output = run_cli(
        "import", study_file, export_root / "complete.zip", "--config", "trials=1", "margin=0.1"
    )
    assert "4 of them are unused" in output
    assert load_reuse_plan().runs_to_evaluate == []


def test_analyse_needs_only_bundles(export_root, tmp_path):
    """The subprocess has no network access, and prints at exit whether it imported torch."""
    code = "import atexit, socket, sys; socket.socket.connect = None; "
    code += "atexit.register(lambda: print('torch' in sys.modules)); import cnli_study.__main__"
    bundles = [shutil.copy(export_root / f"{name}.zip", tmp_path) for name in ("two", "one", "one")]
    command = [sys.executable, "-c", code, "analyse", *bundles, "--out", "out"]
    process = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=False)
    assert ("4 already present" in process.stdout, process.stdout.split()[-1]) == (True, "False")
    assert process.returncode == 0, process.stderr
    assert_tables_match_complete_study(tmp_path / "out", export_root)
    # Only a source that has the text can quote examples.
    assert 'id="examples"' not in (tmp_path / "out/report.html").read_text()


def test_analyse_accepts_overrides_parts_and_directories(export_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_figures_in_analyse(monkeypatch)
    overrides = ["contrasts=[{arm: plain, baseline: aug}]", "selection=last"]
    assert "2 of 6 runs are missing" in run_cli(
        "analyse", export_root / "one.zip", "--out", "a", "--config", *overrides
    )
    contrasts = read_tsv(Path("a/tables/contrasts.tsv"))
    assert set(map(tuple, contrasts[["arm", "selection", "partial"]].to_numpy())) == {
        ("plain", "last", True)
    }
    with pytest.raises(StudyError, match="cannot change `epochs`"):
        run_cli("analyse", export_root / "one.zip", "--out", "b", "--config", "epochs=1")
    files_before = read_file_contents(
        shutil.copytree(export_root / "complete/results", "copied results", symlinks=True)
    )
    run_cli("analyse", "copied results", "--out", "c")
    assert_tables_match_complete_study("c", export_root)
    assert read_file_contents("copied results") == files_before


def read_members(bundle_path):
    with zipfile.ZipFile(bundle_path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def decode_members(members):
    return " ".join(
        pd.read_parquet(io.BytesIO(content)).to_csv()
        if name.endswith("parquet")
        else content.decode()
        for name, content in members.items()
    )


def test_bundle_has_text_and_logits_only_on_request(export_root, tmp_path):
    """It is also deterministic, and never contains a local path."""
    with chdir(export_root / "complete"):
        run_cli("export", "study.yaml", "-o", tmp_path / "full.zip", "--text", "--logits")
        run_cli("export", "study.yaml", "-o", tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == (export_root / "complete.zip").read_bytes()
    default_members = read_members(export_root / "complete.zip")
    full_members = read_members(tmp_path / "full.zip")
    assert {Path(name).suffix for name in full_members} == {".json", ".tsv", ".parquet"}
    for word in ("kitchen", "logit_neutral"):
        assert word not in decode_members(default_members)
        assert word in decode_members(full_members)
    assert str(export_root).encode() not in b"".join(full_members.values())


def build_rewriter(modify_members):
    """Return a function that copies a bundle, applying `modify_members` to its members."""

    def rewrite_bundle(source, target):
        members = read_members(source)
        modify_members(members)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return rewrite_bundle


def set_future_version(members):
    members["bundle.json"] = json.dumps(
        {**json.loads(members["bundle.json"]), "bundle_version": 99}
    )


# Each function writes an invalid copy of a bundle. Its key is the expected error message.
CORRUPTIONS = {
    "is damaged": lambda source, target: target.write_bytes(source.read_bytes()[:-4000]),
    "audit.json is missing or has changed": build_rewriter(lambda members: members.update({"audit.json": b"{}"})),
    "test.parquet is missing": build_rewriter(lambda members: members.pop("suites/test.parquet")),
    "'../out.json' is outside": build_rewriter(lambda members: members.update({"../out.json": b""})),
    "'runs/../../record.json' is outside": build_rewriter(lambda members: members.update({"runs/../../record.json": b""})),
    "the limit": build_rewriter(lambda members: members.update({"audit.json": bytes(2_000_000)})),
    "a newer cnli-study": build_rewriter(set_future_version),
    "has no bundle.json": build_rewriter(lambda members: members.pop("bundle.json")),
}  # fmt: skip


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_invalid_bundle_aborts_entire_import(export_root, study_file, monkeypatch, message):
    monkeypatch.setattr(bundle, "MAX_UNPACKED_BYTES", 1_000_000)
    CORRUPTIONS[message](export_root / "two.zip", Path("bad.zip"))
    with pytest.raises(StudyError, match=f"bad.zip was rejected.*{message}"):
        run_cli("import", study_file, export_root / "one.zip", "bad.zip")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("epochs=3", "`epochs` was 4 and is now 3"),
        ("seed=5", "none of its runs"),
        ("data_seed=1", "training rows"),
        ("suites=[{name: other, data: other.tsv}]", "score other"),
    ],
)
def test_bundle_with_different_settings_is_rejected(export_root, study_file, setting, cause):
    with pytest.raises(StudyError, match=f"its settings differ.*{cause}"):
        run_cli("import", study_file, export_root / "one.zip", "--config", setting)
    assert not Path("results").exists()


@pytest.mark.slow
def test_killed_import_loses_nothing_and_is_repeatable(
    export_root, project, kill_before_every_change
):
    shutil.copytree(export_root / "one/results", "results", symlinks=True)
    run_study(**STUDY, part="1/2", targets=RUN_TARGETS)

    def import_bundle():
        run_cli("import", "study.yaml", export_root / "complete.zip")

    for _ in kill_before_every_change(import_bundle):
        assert len(load_reuse_plan().runs_to_evaluate) <= 2
        import_bundle()
        assert load_reuse_plan().runs_to_evaluate == []


@pytest.mark.slow
def test_analyse_pools_bundles_with_different_arms(project, monkeypatch):
    originals_arm = {**AUGMENTED, "name": "s", "subset": "seeds"}
    for name, baseline in (("one", CONTROL), ("two", originals_arm)):
        run_study(RUN_TARGETS, arms=[AUGMENTED, baseline])
        run_cli("export", "study.yaml", "-o", f"{name}.zip")
    run_cli("analyse", "one.zip", "two.zip", "--out", "out")
    assert set(read_tsv(Path("out/tables/contrasts.tsv"))["baseline"]) == {"plain", "s"}
    assert set(read_tsv(Path("out/tables/ngrams.tsv"))["arm"]) == {"aug", "plain", "s"}
    run_study(RUN_TARGETS, epochs=1)
    run_cli("export", "study.yaml", "-o", "shorter.zip")
    with pytest.raises(StudyError, match="`epochs` was 1 and is now 2"):
        run_cli("analyse", "one.zip", "shorter.zip", "--out", "rejected")


def test_import_accepts_study_directory(export_root, study_file):
    assert "has 6 of its 6" in run_cli("import", study_file, export_root / "complete/results/tiny")
