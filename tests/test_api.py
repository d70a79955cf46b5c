"""The Python API that docs/python.md documents."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import cnli_study
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.package import ROOT
from tiny import RUN_TARGETS, read_file_contents, run_cli, run_study


def test_documented_examples_run(project, capsys):
    run_study(RUN_TARGETS, study="my_study", trials=3, estimator="mean")
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(code, namespace)
    assert "Report: results/my_study/report.html" in capsys.readouterr().out
    assert namespace["verdict"]["difference"] == pytest.approx(namespace["first"]["difference"])
    assert "1 text occurs under more than one label" in namespace["audit_result"]["findings"]
    scores = filter_rows(namespace["results"].scores, selection="in_domain", slice="all")
    run_columns = [namespace["predictions"][column] for column in ("arm", "run")]
    expected = namespace["is_correct"].groupby(run_columns).mean().to_dict()
    assert scores.set_index(["arm", "run"])["value"].to_dict() == pytest.approx(expected)
    assert {"group", "category", "premise"} <= set(namespace["predictions"])


def test_load_matches_for_bundle_and_directory(project):
    """Loading gives the same tables from both, and modifies nothing under results/."""
    run_study(trials=2)
    run_cli("export", "study.yaml", "-o", "runs.zip")
    files_before = read_file_contents()
    directory_results = cnli_study.load("results/tiny")
    bundle_results = cnli_study.load(Path("runs.zip"))
    for name in ("scores", "medians", "contrasts", "runs"):
        pd.testing.assert_frame_equal(
            getattr(directory_results, name), getattr(bundle_results, name)
        )
    bundle_predictions = bundle_results.predictions("test", "last")
    assert "premise" not in bundle_predictions
    pd.testing.assert_frame_equal(
        directory_results.predictions("test", "last")[list(bundle_predictions)], bundle_predictions
    )
    assert read_file_contents() == files_before
    with pytest.raises(cnli_study.StudyError, match="no suite `tset`, only test"):
        bundle_results.predictions("tset")
    with pytest.raises(cnli_study.StudyError, match="absent"):
        cnli_study.load("absent")


def test_missing_runs_warn_and_set_partial_column(project):
    run_study(RUN_TARGETS, trials=2, part="1/2")
    with pytest.warns(UserWarning, match="2 of 4 runs are missing"):
        assert cnli_study.load("results/tiny").medians["partial"].all()


def test_audit_of_frame_matches_cli(project):
    frame = pd.read_csv("augmented.tsv", sep="\t")
    assert cnli_study.audit(frame) == json.loads(run_cli("audit", "augmented.tsv", "--json"))
    assert cnli_study.audit(frame, against={"itself": frame})["against"]["itself"]["same_data"]
    with pytest.raises(cnli_study.StudyError, match=r"`frame`.*label"):
        cnli_study.audit(frame.drop(columns="label"))


def test_import_loads_neither_torch_nor_snakemake():
    code = "import sys; from cnli_study import *; print({'torch', 'snakemake'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
