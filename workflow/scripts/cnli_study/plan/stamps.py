"""Paths of stamps: copies of the study that are named by a digest of its settings and the code.

Tables and figures have fixed names. Each has a stamp as an input, so it is rebuilt when the stamp's
name changes, whether or not Snakemake's metadata in `.snakemake/` exists.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from cnli_study.base.files import compute_digest, compute_sha256
from cnli_study.config.portable import make_portable
from cnli_study.plan.plan import Plan, Run

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The settings that the audit and the n-gram counts do not depend on.
_RESULTS_ONLY_KEYS = (
    "margin", "margin_r3", "resamples", "estimator", "claims", "quote_examples", "figure_style",
    "average",
)  # fmt: skip


@cache
def _compute_code_digest() -> str:
    """Return a digest of the subpackages' files, so that a code change reruns the analysis.

    Training runs do not depend on this digest.
    """
    files = [*_PACKAGE_DIRECTORY.glob("[!_]*/*.*"), *_PACKAGE_DIRECTORY.glob("[!_]*/*/*.py")]
    # `bundle` is the copy of the workflow that only an installed wheel has.
    source_files = (
        file for file in files if not file.is_relative_to(_PACKAGE_DIRECTORY / "bundle")
    )
    return compute_digest([compute_sha256(file) for file in sorted(source_files)])


def get_audit_stamp_path(plan: Plan) -> Path:
    """Return the path of the stamp that the audit and the n-gram counts depend on."""
    settings = {
        key: value
        for key, value in plan.study.dump_settings().items()
        if key not in _RESULTS_ONLY_KEYS
    }
    return (
        plan.output_directory
        / "stamps"
        / f"audit.{compute_digest(make_portable(settings), _compute_code_digest())}.json"
    )


def get_audit_passed_path(plan: Plan) -> Path:
    """Return the path of the marker that exists once the current data has passed the audit."""
    return (
        plan.study_directory / "stamps" / get_audit_stamp_path(plan).name.replace("audit", "passed")
    )


def _compute_results_digest(plan: Plan, **overrides: object) -> str:
    return compute_digest(
        make_portable(plan.study.dump_settings() | overrides), _compute_code_digest()
    )


def get_results_stamp_path(plan: Plan, finished_runs: Iterable[Run] = ()) -> Path:
    """Return the path of the stamp that the tables, the figures and the report depend on.

    For partial results, the digest also covers the names of `finished_runs`.
    """
    overrides = {"runs": [run.spec.name for run in finished_runs]} if plan.study.partial else {}
    return (
        plan.output_directory
        / "stamps"
        / f"results.{_compute_results_digest(plan, **overrides)}.json"
    )


def get_interim_verdict_paths(plan: Plan) -> dict[int, Path]:
    """Map the trial count of each interim analysis to the path of its verdict file.

    The paths do not depend on `partial`, so partial results use the full study's verdicts.
    """
    results_digest = _compute_results_digest(plan, partial=False) if plan.study.looks else ""
    return {
        trial_count: plan.study_directory / "stamps" / f"look-{trial_count}.{results_digest}.json"
        for trial_count in plan.study.looks
    }


def is_up_to_date(output: Path, *inputs: Path) -> bool:
    """Return whether `output` and all `inputs` exist, and no input is newer than `output`.

    With a stamp among `inputs`, this indicates that `output` was built from the current settings.
    """
    if not all(map(Path.exists, (output, *inputs))):
        return False
    return all(output.stat().st_mtime >= path.stat().st_mtime for path in inputs)
