"""Test the built wheel, the declared dependencies, and the imports that jobs need on a GPU image."""

import ast
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cnli_study.base.package import ROOT
from tiny import AUGMENTED, prepare_study


def read_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["inspect"]
    return {canonicalize_name(item.name): item for item in map(Requirement, lines)}


def list_imported_modules():
    for path in (ROOT / "workflow/scripts").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module
    for path in [ROOT / "Snakefile", *ROOT.glob("workflow/rules/*.smk")]:
        yield from re.findall(
            r"^ *(?:from|import) ([\w.]+)(?: import | as |$)", path.read_text(), re.M
        )


def test_imported_modules_are_declared():
    modules = {name.partition(".")[0] for name in list_imported_modules()}
    modules -= {*sys.stdlib_module_names, "cnli_study"}
    assert {"torch", "snakemake", "yaml"} <= modules
    distributions, declared_names = packages_distributions(), read_requirements().keys()
    undeclared_modules = {
        module
        for module in modules
        if declared_names.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    }
    assert undeclared_modules == set()


@pytest.mark.parametrize(
    "name",
    "accelerate huggingface-hub peft pooch snakemake snakemake-executor-plugin-slurm torch transformers typer".split(),
)
def test_libraries_with_used_internals_have_upper_bounds(name):
    specifiers = read_requirements()[name].specifier
    assert "<" in {specifier.operator for specifier in specifiers}
    assert version(name) in specifiers


@pytest.mark.slow
def test_wheel_runs_study_outside_checkout(project, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    build_command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build_command, check=True, capture_output=True)
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install_command = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install_command, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    # This .pth file exposes the current environment's dependencies. It does not expose the editable
    # install, because Python does not process nested .pth files.
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    prepare_study(arms=[AUGMENTED])
    command = [tmp_path / "env/bin/cnli-study", "run", "study.yaml"]
    process = subprocess.run(command, text=True, capture_output=True, check=False)
    assert process.returncode == 0, process.stderr[-5000:]
    log = Path("results/tiny/logs/snakemake.log").read_text()
    assert ("bundle/workflow" in log, f"{ROOT}/workflow" in log) == (True, False)
    assert "Table 1" in Path("results/tiny/report.html").read_text()
    assert (site_packages / "cnli_study/bundle/profiles/slurm/config.yaml").exists()


def test_jobs_and_benchmarks_import_with_minimal_dependencies():
    """GPU images often lack these packages."""
    unavailable_modules = [
        "snakemake",
        "pydantic",
        "datasets",
        "pooch",
        "rapidfuzz",
        "openpyxl",
    ]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({unavailable_modules}))
import benchmarks.speed, benchmarks.parity
import cnli_study.jobs.dispatch, cnli_study.jobs.runs, cnli_study.model.finetuner
"""
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
