"""The outputs for a paper: results.tex, methods.md, figures and config.resolved.yaml."""

import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_tsv
from cnli_study.config.load import load_study
from cnli_study.plan.plan import Plan
from tiny import (
    AUGMENTED,
    CONTROL,
    REPORT_TARGETS,
    TEST,
    build_plan,
    count_pending_jobs,
    load_table,
    run_study,
    write_project,
)

pytestmark = pytest.mark.xdist_group("paper")
TITLE = r"[R&D] 50% x_1 $# {\end} long_name_in_parts"
SETTINGS = {
    "arms": [
        {**AUGMENTED, "title": TITLE, "train": {"path": "augmented.tsv", "credit": "Our lab"}},
        CONTROL,
    ],
    "suites": [{**TEST, "title": "*Q&A_2"}],
    "trials": 3,
    "figure_style": "house.mplstyle",
    "trackers": ["tensorboard"],
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory, tiny_model, real_figures):
    with chdir(write_project(tmp_path_factory.mktemp("paper") / "project", tiny_model)):
        Path("house.mplstyle").write_text("figure.facecolor: ffeedd  # cream\nfont.size: 7\n")
        with real_figures():
            plan = run_study(REPORT_TARGETS, **SETTINGS)
        yield plan


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.parametrize("name", ["results", "main"])
def test_results_tex_compiles_standalone_and_as_input(plan, tmp_path, name):
    shutil.copy(plan.output_directory / "paper/results.tex", tmp_path)
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\input{results}The end.\end{document}"
    )
    log = subprocess.check_output(["pdflatex", "-halt-on-error", name], cwd=tmp_path, text=True)
    text = subprocess.check_output(["pdftotext", "-layout", tmp_path / f"{name}.pdf", "-"]).decode()
    row = filter_rows(load_table(plan, "contrasts"), selection="in_domain", slice="all").iloc[0]
    line = next(line for line in text.splitlines() if "*Q&A" in line)
    assert f"{abs(row['difference']) * 100:.1f}" in line
    assert row["verdict"] in line
    assert ("[R&D] 50%" in text, "The end." in text) == (True, name == "main")
    assert "Overfull" not in log


def compile_two_column_paper(directory, body):
    """Compile `body` with ACL's page dimensions, and return the log.

    ACL's font is narrower than the default one, so a table that fits here also fits there.
    """
    (directory / "acl.tex").write_text(
        r"\documentclass[11pt,a4paper,twocolumn]{article}\usepackage[margin=2.5cm]{geometry}"
        rf"\usepackage{{booktabs}}\setlength{{\columnsep}}{{0.6cm}}\begin{{document}}{body}\end{{document}}"
    )
    return subprocess.check_output(["pdflatex", "-halt-on-error", "acl"], cwd=directory, text=True)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.parametrize("study", ["tiny", "short", "replication", "long", "sentiment", "placebos"])
def test_tables_fit_two_column_layout(plan, tmp_path, study):
    """Also check that every verdict is present, and that every table has a unique label."""
    output_directory = (
        plan.output_directory if study == "tiny" else ROOT / "results/reference" / study
    )
    for name in ("paper/results.tex", "tables/table1.tex", "paper/references.bib"):
        shutil.copy(output_directory / name, tmp_path)
    bibliography = r"\nocite{*}\bibliographystyle{plain}\bibliography{references}"
    log = compile_two_column_paper(tmp_path, r"Text.\input{results}\input{table1}" + bibliography)
    assert not re.search("Overfull|too large", log)
    tex = (tmp_path / "results.tex").read_text()
    rows = filter_rows(read_tsv(output_directory / "tables/contrasts.tsv"), selection="in_domain")
    verdicts_by_pair = rows.groupby(["arm", "baseline"], sort=False)["verdict"]
    assert re.findall(r"\\relax (\w+)", tex.replace("Verdict", "")) == [
        verdict for _, verdicts in verdicts_by_pair for verdict in verdicts
    ]
    assert len({*re.findall(r"\\label\{(.*)\}", tex)}) == tex.count(r"\caption")
    assert "Warning" not in subprocess.check_output(["bibtex", "acl"], cwd=tmp_path, text=True)
    assert "Benjamini" in (tmp_path / "acl.bbl").read_text()


def test_methods_describe_training(plan):
    text = (plan.output_directory / "paper/methods.md").read_text()
    for phrase in (
        "in 6 training runs",
        "Runs took 18 steps",
        "batch size 10, peak learning rate 0.003",
        "in 32-bit precision on a CPU",
        "Our lab",
        r"\[R\&D\] 50% x\_1",
    ):
        assert phrase in text


def test_figures_use_custom_style_at_300_dpi(plan):
    with Image.open(plan.output_directory / "figures/figure1.png") as image:
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.1)
        assert image.getpixel((0, 0))[:3] == (0xFF, 0xEE, 0xDD)
    assert "#ffeedd" in (plan.output_directory / "figures/contrasts.svg").read_text()


def test_resolved_settings_reproduce_study(plan, tmp_path):
    other_project = write_project(tmp_path / "other_project", Path("model"))
    shutil.copy(plan.output_directory / "config.resolved.yaml", other_project)
    with chdir(other_project):
        reproduced_plan = Plan(load_study([Path("config.resolved.yaml")]))
        assert [run.spec for run in reproduced_plan.runs] == [run.spec for run in plan.runs]
        assert reproduced_plan.study.figure_style == plan.study.figure_style
        assert count_pending_jobs("--configfile", "config.resolved.yaml")["finetune"] == 6


def test_tensorboard_receives_run_history(plan):
    run = plan.runs[0]
    (log_directory,) = plan.study_directory.glob(
        f"trackers/{run.train_set.name}.{run.name.trial.name}.*"
    )
    events, history = (
        EventAccumulator(str(log_directory)).Reload(),
        read_tsv(run.spec.link / "history.tsv"),
    )
    for name in ("loss", "in_domain"):
        assert [event.step for event in events.Scalars(name)] == history["step"].tolist()
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(history[name]))


def test_invalid_style_or_tracker_is_rejected(plan):
    Path("bad.mplstyle").write_text("font.size: huge\n")
    with pytest.raises(StudyError, match=r"figure_style.*font\.size"):
        run_study(REPORT_TARGETS, **{**SETTINGS, "figure_style": "bad.mplstyle"})
    with pytest.raises(StudyError, match="figure_style"):
        build_plan(figure_style="absent.mplstyle")
    with pytest.raises(StudyError, match="trackers"):
        build_plan(trackers=["tensorbored"])
