"""The workflow as users run it, through Snakemake."""

import os
import re
import shutil
import subprocess
from itertools import pairwise, product
from pathlib import Path

import pytest

from cnli_study.base.files import compute_sha256
from cnli_study.base.package import ROOT
from cnli_study.config.load import load_study
from cnli_study.plan import stamps
from cnli_study.plan.plan import Plan
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    TEST,
    build_snakemake_command,
    count_pending_jobs,
    prepare_study,
    run_snakemake,
    run_study,
    run_workflow,
    write_model,
    write_project,
    write_study,
)

STUDY = ("--configfile", "study.yaml")
uses_finished_study = pytest.mark.xdist_group("finished")


def test_paper_dag_needs_no_torch_or_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, sys\nsys.modules['torch'] = None\nsocket.socket.connect = None\n"
    )
    jobs = count_pending_jobs(cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert [jobs[rule] for rule in ("subsample", "finetune", "evaluate", "aggregate")] == [
        5,
        140,
        140,
        1,
    ]


@pytest.mark.parametrize(("name", "runs"), [("small", 24), ("controls", 780)])
def test_builtin_studies_ignore_reference_results(tmp_path, name, runs):
    shutil.copytree(ROOT / "results/reference", tmp_path / "results/reference")
    assert (
        count_pending_jobs("--configfile", str(ROOT / f"studies/{name}.yaml"), cwd=tmp_path)[
            "finetune"
        ]
        == runs
    )


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_rule_graph_matches_manual(tmp_path):
    graph = subprocess.check_output(build_snakemake_command("--rulegraph"), cwd=tmp_path, text=True)
    assert ">finetune<" in subprocess.check_output(["dot", "-Tsvg"], input=graph, text=True)
    rules = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    actual = {
        (rules[source], rules[target]) for source, target in re.findall(r"(\d+) -> (\d+)", graph)
    }
    chains = re.findall(r"^  (.*-->.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    documented = {
        edge
        for chain in chains
        for before, after in pairwise(chain.split(" --> "))
        for edge in product(before.split(" & "), after.split(" & "))
    }
    assert documented - actual == set()
    assert {rule for edge in documented for rule in edge} == {*rules.values()} - {"all", "stamp"}


SIGTERM_DURING_SELECTION = """
import signal
from snakemake.cli import main
from snakemake.scheduling.greedy import Scheduler

select_jobs = Scheduler.select_jobs
Scheduler.select_jobs = lambda *arguments: signal.raise_signal(signal.SIGTERM) or select_jobs(*arguments)
main()
"""


def test_sigterm_stops_snakemake_during_job_selection(project):
    python, _, _, *arguments = build_snakemake_command(
        *STUDY, "--cores", "1", "--scheduler", "greedy"
    )
    command = [python, "-c", SIGTERM_DURING_SELECTION, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "Will exit after finishing currently running jobs" in process.stderr
    assert list(project.glob(".snakemake/locks/*")) == []


def test_missing_tokens_do_not_delay_run(project):
    plan, _ = prepare_study()
    Path(plan.get_shard_runs(None)[0].spec.train).unlink()
    output = run_workflow("--until", "finetune")
    assert re.findall(r"rule (tokenize|finetune):", output) == ["tokenize", "finetune", "finetune"]


def test_run_priorities_are_unique_and_follow_trials(project):
    write_study(trials=3)
    jobs = re.findall(
        r"wildcards: .*train_set=(\S+), run=(\S+)\n +priority: (\d+)",
        run_snakemake("-n", *STUDY, "--until", "finetune"),
    )
    assert len({priority for *_, priority in jobs}) == 6
    trials = [trial for _, trial, _ in sorted(jobs, key=lambda job: int(job[2]))]
    assert trials[::2] == trials[1::2]


def test_unknown_key_stops_with_one_message(tmp_path):
    output = run_snakemake("-n", "--config", "trails=3", cwd=tmp_path, succeeds=False)
    assert output.count("Did you mean `trials`?") == 1
    assert "Traceback" not in output


def test_missing_corpora_stop_with_one_message(project):
    write_study(arms=["cnli"], suites=["mnli"])
    output = run_snakemake("--cores", "8", *STUDY, "--until", "download", succeeds=False)
    assert output.count("Error: Could not fetch") == 1


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory, tiny_model):
    directory = write_project(tmp_path_factory.mktemp("finished") / "a project", tiny_model)
    run_snakemake("--cores", "8", *STUDY, cwd=directory)
    return directory


@uses_finished_study
def test_workflow_is_idempotent_and_reproducible(finished_project, project):
    assert "Nothing to be done" in run_snakemake("--cores", "8", *STUDY, cwd=finished_project)
    run_study()
    for name in ("scores", "contrasts"):
        path = f"results/tiny/tables/{name}.tsv"
        assert (finished_project / path).read_bytes() == (project / path).read_bytes()


@uses_finished_study
def test_snakemake_report_has_captions(finished_project, tmp_path):
    run_snakemake(*STUDY, "--report", str(tmp_path / "report.html"), cwd=finished_project)
    assert "adjusted across the whole study" in (tmp_path / "report.html").read_text()


def change_settings(**changes):
    return lambda: write_study(**changes) and None


def delete_first_matches(*patterns):
    def delete_paths():
        for pattern in patterns:
            path = sorted(Path().glob(pattern))[0]
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return delete_paths


def edit_corpus(name):
    return lambda: Path(name).write_text(Path(name).read_text().replace("park", "yard")) and None


def touch_everything():
    for path in [
        *Path().glob("*.tsv"),
        *Path().glob("model/*"),
        *Path().glob("results/*/data/*/*"),
    ]:
        path.touch()


def rewrite_model():
    write_model(Path("model"), hidden_dropout_prob=0.2)


def reinstall_package(file=None, old="", new=""):
    def copy_checkout():
        root = Path("installed").absolute()
        for name in ("workflow", "envs", "profiles", "studies"):
            shutil.copytree(ROOT / name, root / name, copy_function=shutil.copy)
        for name in ("Snakefile", "config.yaml"):
            shutil.copy(ROOT / name, root)
        if file:
            (path,) = root.rglob(file)
            assert old in path.read_text()
            path.write_text(path.read_text().replace(old, new, 1))
        return root

    return copy_checkout


# Each case is a change, the expected numbers of fine-tunes and evaluations, and whether `aggregate` runs.
RERUNS = {
    "a moved directory": (change_settings(), 0, 0, False),
    "a resaved file": (lambda: Path("pool.tsv").write_text(Path("pool.tsv").read_text() + "\n") and None, 0, 0, True),
    "a renamed arm": (change_settings(arms=[AUGMENTED, {**CONTROL, "name": "renamed"}]), 0, 0, True),
    "a part": (change_settings(trials=3, part="2/2"), 2, 2, False),
    "touched files": (touch_everything, 0, 0, False),
    "a reinstall": (reinstall_package(), 0, 0, False),
    "a reworded command": (reinstall_package("training.smk", "} finetune", "}  finetune"), 0, 0, False),
    "a new figure": (reinstall_package("figure_names.py", '  "figure1",', '  "new", "figure1",'), 0, 0, True),
    "machine settings": (change_settings(micro_batch=2, threads_per_job=2, keep="all"), 0, 0, False),
    "another margin": (change_settings(margin=0.05), 0, 0, True),
    "more trials": (change_settings(trials=2), 2, 2, True),
    "more draws": (change_settings(arms=[AUGMENTED, {**CONTROL, "draws": 2}]), 1, 1, True),
    "another arm": (change_settings(arms=[AUGMENTED, CONTROL, {**AUGMENTED, "name": "s", "subset": "seeds"}]), 1, 1, True),
    "an arm fewer": (change_settings(arms=[AUGMENTED]), 0, 0, True),
    "another suite": (change_settings(suites=[TEST, OTHER]), 0, 2, True),
    "a selection rule fewer": (change_settings(selection=["in_domain"]), 0, 0, True),
    "a new selection rule": (change_settings(selection=["in_domain", "on_suite"], select_on=["test"]), 2, 2, True),
    "a changed setting": (change_settings(epochs=3), 2, 2, True),
    "two settings swapped": (change_settings(warmup=0.01, weight_decay=0.1), 2, 2, True),
    "a changed pool": (edit_corpus("pool.tsv"), 1, 1, True),
    "a changed suite": (edit_corpus("test.tsv"), 0, 2, True),
    "a changed model": (rewrite_model, 2, 2, True),
    "a new recipe": (reinstall_package("domain/runs.py", "RECIPE_VERSION = ", "RECIPE_VERSION = 1 + "), 2, 2, True),
    "lost links": (delete_first_matches("results/*/runs"), 0, 0, True),
    "lost predictions": (delete_first_matches("results/*/runs/aug/*/scored"), 0, 1, True),
    "lost weights": (delete_first_matches("results/*/runs/aug/*/checkpoints"), 0, 0, False),
    "lost data and one lost run": (delete_first_matches("results/*/data", "results/*/model", "results/*/runs/aug/*/record.json"), 1, 1, True),
}  # fmt: skip


@uses_finished_study
@pytest.mark.parametrize(
    ("case", "keeps_records"),
    [(case, False) for case in RERUNS]
    + [(case, True) for case in ("a reworded command", "machine settings", "a changed setting")],
)
def test_change_reruns_only_affected_jobs(
    finished_project, tmp_path, monkeypatch, case, keeps_records
):
    change, *expected = RERUNS[case]
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "moved", symlinks=True))
    if not keeps_records:
        shutil.rmtree(".snakemake")
    jobs = count_pending_jobs(*STUDY, **({"root": root} if (root := change()) else {}))
    assert [jobs.get("finetune", 0), jobs.get("evaluate", 0), "aggregate" in jobs] == expected
    assert "audit" not in jobs or case != "another margin"
    assert "figures" in jobs or case != "a new figure"


@uses_finished_study
def test_tables_follow_changed_and_reverted_settings(finished_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "moved", symlinks=True))
    medians = Path("results/tiny/tables/medians.tsv")
    before = medians.read_text()
    for arms, target in (([AUGMENTED], str(medians)), ([AUGMENTED, CONTROL], "aggregate")):
        shutil.rmtree(".snakemake")
        write_study(arms=arms)
        assert "rule finetune" not in run_workflow(target)
        assert (medians.read_text() == before) == (CONTROL in arms)
    jobs = count_pending_jobs(*STUDY, "--config", "trials=2", "partial=true")
    assert ("finetune" in jobs, "report" in jobs) == (False, True)


@pytest.mark.parametrize(
    "use",
    [
        'module study:\n    snakefile: "{}"\n    config: config["cnli_study"]\nuse rule * from study as study_*',
        'include: "{}"',
    ],
    ids=["module", "include"],
)
def test_outer_workflow_passes_its_config(project, use):
    Path("own.yaml").write_text(
        "samples: 3\ncnli_study: {extends: study.yaml, trials: 3, study: inner}"
    )
    Path("Snakefile").write_text(f'configfile: "own.yaml"\n{use.format(ROOT / "Snakefile")}\n')
    prefix = "study_" * ("module" in use)
    assert count_pending_jobs(f"{prefix}all", root=project)[f"{prefix}finetune"] == 6
    if prefix:
        run_snakemake("study_audit", "--cores", "2", root=project)
        assert Path("results/inner/audit.json").exists()


def test_results_stamp_depends_on_package_files(monkeypatch):
    plan = Plan(load_study())
    before = stamps.get_results_stamp_path(plan)
    for name in ("words.py", "page.html", "delimited.py"):
        monkeypatch.setattr(
            stamps,
            "compute_sha256",
            lambda file, name=name: compute_sha256(file) + "x" * (file.name == name),
        )
        stamps._compute_code_digest.cache_clear()
        assert stamps.get_results_stamp_path(plan) != before
    stamps._compute_code_digest.cache_clear()
