"""Pin every name, digest and random stream on which users' stored runs depend.

stored/golden.json is what release 1ff3657 gives. A difference means that stored runs would be
orphaned or that a documented output changed: fix the code, or add a migration. Later releases may
add fields and columns. The tests use only the workflow and its files, so that no rename in the
package changes them.
"""

import hashlib
import json
import re
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cnli_study import load
from dag import run_dag

STORED_DIRECTORY = Path(__file__).parent / "stored"
STUDIES_DIRECTORY = Path(__file__).parents[1] / "studies"
BUILTIN_STUDIES = ["controls", "placebos", "sentiment", "short"]
PROJECT_STUDIES = {"command": "command.yaml", "tiny": "study.yaml"}
JSON_PATTERNS = [
    "audit.json", "model/*/source.json", "store/plans.json", "store/study.json",
    "store/*/*/record.json", "store/*/*/command/*.json",
]  # fmt: skip
pytestmark = pytest.mark.xdist_group("golden")


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value, with list indexes left out."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {path for key in value for path in list_key_paths(value[key], f"{prefix}.{key}")}


def read_run_keys(study_directory):
    links = sorted(study_directory.glob("runs/*/*"))
    return {f"{link.parent.name}/{link.name}": link.resolve().parent.name for link in links}


def read_table_digests(study_directory):
    """Return a hash of each data table's rows, by its file name, which is its declared digest."""
    return {
        f"{path.parent.name}/{path.stem}": hash_text(json.dumps(pq.read_table(path).to_pydict()))
        for path in sorted(study_directory.glob("data/*/*.parquet"))
    }


def read_content_digests(study_directory):
    return json.loads((study_directory / "store/contents.json").read_text())["contents"]


def read_field_names(study_directory):
    """Return the keys of each kind of JSON file, and the columns and metadata of predictions."""
    field_names = set()
    for pattern in JSON_PATTERNS:
        for path in study_directory.glob(pattern):
            field_names |= list_key_paths(json.loads(path.read_text()), f"{path.name}:")
    for path in study_directory.glob("store/*/*/scored/*.parquet"):
        schema = pq.read_schema(path)
        field_names |= {f"scored:{name}" for name in schema.names}
        field_names |= list_key_paths(json.loads(schema.metadata[b"cnli_study"]), "scored:")
    return sorted({re.sub(r"(train_sets|suites)\.[^.]+", r"\1.*", name) for name in field_names})


def read_table_columns(study_directory):
    paths = sorted(study_directory.glob("tables/*.tsv"))
    return {path.name: path.read_text().partition("\n")[0].split("\t") for path in paths}


def read_intervals(bundle_path):
    """Return the ends of every 95% interval, which depend on the bootstrap's random streams."""
    contrasts = load(bundle_path).contrasts
    return {
        f"{row.arm}/{row.baseline}/{row.suite}/{row.slice}": [row.low, row.high]
        for row in contrasts.itertuples()
    }


def list_planned_files(study_name):
    """Return the runs and the digest-named files that a dry run of a built-in study lists."""
    output = run_dag("-n", "--configfile", STUDIES_DIRECTORY / f"{study_name}.yaml")
    runs = sorted(set(re.findall(r"([\w.-]+/lr[\w.-]+)\.trained", output)))
    files = sorted(set(re.findall(r"(?:data/\w+|model|resources)/[0-9a-f]{12}", output)))
    return {"run_count": len(runs), "runs": hash_text(" ".join(runs)), "files": files}


@pytest.fixture(scope="module")
def golden():
    return json.loads((STORED_DIRECTORY / "golden.json").read_text())


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    """Rerun both studies of the format-2 project from its input files alone."""
    project_directory = tmp_path_factory.mktemp("golden")
    with tarfile.open(STORED_DIRECTORY / "format-2.tar.xz") as archive:
        archive.extractall(project_directory, filter="data")
    shutil.rmtree(project_directory / "results")
    with chdir(project_directory), pytest.MonkeyPatch.context() as monkeypatch:
        # The reader version is part of the tables' file names, but not of their rows or run keys.
        monkeypatch.setattr("cnli_study.config.shorthand.READER_VERSION", 3)
        for study_file in PROJECT_STUDIES.values():
            run_dag("explain", "table1", "--configfile", study_file)
    return project_directory / "results"


@pytest.mark.parametrize("study_name", PROJECT_STUDIES)
class TestProjectStudy:
    def test_run_keys_are_unchanged(self, golden, results_directory, study_name):
        assert read_run_keys(results_directory / study_name) == golden[study_name]["run_keys"]

    def test_table_digests_and_rows_are_unchanged(self, golden, results_directory, study_name):
        actual = read_table_digests(results_directory / study_name)
        assert actual == golden[study_name]["table_digests"]

    def test_content_digests_are_unchanged(self, golden, results_directory, study_name):
        actual = read_content_digests(results_directory / study_name)
        assert actual == golden[study_name]["content_digests"]

    def test_stored_field_names_remain(self, golden, results_directory, study_name):
        actual = read_field_names(results_directory / study_name)
        assert {*golden[study_name]["field_names"]} - {*actual} == set()

    def test_table_columns_remain_in_order(self, golden, results_directory, study_name):
        actual = read_table_columns(results_directory / study_name)
        for name, expected in golden[study_name]["table_columns"].items():
            assert [column for column in actual[name] if column in expected] == expected


def test_bootstrap_streams_are_unchanged(golden, results_directory):
    actual = read_intervals(results_directory.parent / "command.zip")
    assert actual == {key: pytest.approx(ends) for key, ends in golden["intervals"].items()}


@pytest.mark.parametrize("study_name", BUILTIN_STUDIES)
def test_builtin_study_file_names_are_unchanged(golden, study_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list_planned_files(study_name) == golden["builtin"][study_name]
