"""The Python API. `cnli_study` exports these functions, and docs/python.md documents them."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from cnli_study.auditing.file import audit_file, parse_task
from cnli_study.base.errors import StudyError
from cnli_study.bundles.results import Results
from cnli_study.comparing.request import ComparisonRequest, run_comparison
from cnli_study.config.load import find_study
from cnli_study.console.launch import build_snakemake_command, extract_config_overrides
from cnli_study.console.run import run_with_progress
from cnli_study.domain.audit import FileAudit
from cnli_study.domain.contrasts import ComparisonResult
from cnli_study.domain.tasks import Task

type StrPath = str | os.PathLike[str]
type FrameOrPath = pd.DataFrame | StrPath
type TaskSpec = str | Mapping[str, Sequence[object]]


def load(source: StrPath, *additional_sources: StrPath) -> Results:
    """Load the results in a study directory, in one or more bundles, or in a directory of bundles.

    Raises:
        StudyError: A source is missing or invalid.
    """
    return Results([Path(path).absolute() for path in (source, *additional_sources)])


def run(
    study: StrPath, cores: int | None = None, config: Mapping[str, object] | None = None
) -> Results:
    """Run a study into ./results, display its progress, and return its results.

    Args:
        study: The path of a study file, or the name of a built-in study.
        cores: The number of CPU cores to use. The default is all available cores.
        config: Settings that override those of the study.

    Raises:
        StudyError: The study is invalid, a job failed, or the run was interrupted.
    """
    settings = [
        f"{key}={json.dumps(value, default=os.fspath)}" for key, value in (config or {}).items()
    ]
    arguments = ["--cores", str(cores)] if cores else []
    if settings:
        arguments += ["--config", *settings]
    command = build_snakemake_command(os.fspath(study), arguments)
    plan = run_with_progress(
        find_study(os.fspath(study)), extract_config_overrides(command), command
    )
    return load(plan.study_directory)


def _write_frame(frame: pd.DataFrame, path_stem: Path) -> str:
    """Write `frame` to `path_stem` plus a suffix, and return the path.

    The index is written too if it has a named level that is not already a column.
    """
    frame = frame.reset_index(drop=not set(frame.index.names) - {None, *frame}).rename(columns=str)
    if frame.columns.has_duplicates:
        raise StudyError(f"`{path_stem.name}` has duplicate column names. Rename or drop one.")
    # Parquet is faster, but cannot store the mixed types that an object column may have.
    if any(map(pd.api.types.is_object_dtype, frame.dtypes)):
        json_options = {
            "lines": True,
            "double_precision": 15,
            "date_format": "iso",
            "default_handler": str,
        }
        frame.to_json(path := f"{path_stem}.jsonl", orient="records", **json_options)
    else:
        frame.to_parquet(path := f"{path_stem}.parquet")
    return path


@contextmanager
def _materialize_sources(**sources: FrameOrPath | None) -> Iterator[dict[str, str]]:
    """Yield a path for each source that is not None, writing frames to temporary files.

    Frames thus go through the same readers as files, and give the same results. In the message of
    a StudyError, each temporary path is replaced with the keyword of its source.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = {}
        for name, source in sources.items():
            if isinstance(source, pd.DataFrame):
                paths[name] = _write_frame(source, Path(temporary_directory, name))
            elif source is not None:
                paths[name] = os.fspath(source)
        try:
            yield paths
        except StudyError as error:
            message = str(error)
            for name, path in paths.items():
                message = (
                    message.replace(path, f"`{name}`")
                    if path.startswith(temporary_directory)
                    else message
                )
            raise StudyError(message) from None


def _parse_task_spec(task: TaskSpec) -> Task:
    return parse_task(task if isinstance(task, str) else json.dumps(dict(task)))


def _to_string_mapping(mapping: Mapping[Any, str] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (mapping or {}).items()}


def compare(
    frame: FrameOrPath | Mapping[str, StrPath],
    arm: str,
    baseline: str,
    *,
    metric: str = "accuracy",
    positive: str | int | None = None,
    margin: float | None = None,
    estimator: Literal["median", "mean"] = "mean",
    columns: Mapping[str, str | None] | None = None,
    labels: Mapping[Any, str] | None = None,
    task: TaskSpec = "nli",
    trust_labels: bool = False,
    score: str | Sequence[str] | None = (),
    suite: str | Sequence[str] | None = (),
    lower_is_better: bool = False,
    out: StrPath | None = None,
) -> ComparisonResult:
    """Compare `arm` with `baseline`, and return what `cnli-study compare --json` prints.

    Args:
        frame: A DataFrame or file with the columns arm, run, id, and either score or label and
            prediction. Alternatively, a mapping from each arm to the path of its evaluation logs.
        arm: The arm to judge.
        baseline: The arm to judge it against.
        metric: The metric to compute from predictions.
        positive: The label that `auroc`, `recall` and `false_positive_rate` are about.
        margin: The equivalence margin, in the units of the metric or score. It is required for
            scores outside the range 0 to 1.
        estimator: How the scores of an arm's runs are aggregated.
        columns: Maps fields to column names, as in `{"group": "pair_id"}`.
        labels: Maps the values of both label columns to labels.
        task: A built-in task, a study file, or a mapping with `inputs` and `labels`.
        trust_labels: Skip the check for permuted labels.
        score: The score column of a table, or scores in logs. Each task uses the first that it has.
        suite: The suites, tasks or groups to compare, of which the first is primary. The default
            is all of them.
        lower_is_better: Whether a lower score is better, as for a loss.
        out: A directory to which tables and a report are written.

    Raises:
        StudyError: An argument or the input is invalid.
    """
    request = ComparisonRequest(
        arm=arm,
        baseline=baseline,
        metric=metric,
        positive=None if positive is None else str(positive),
        margin=margin,
        estimator=estimator,
        column_mapping=dict(columns or {}),
        label_mapping=_to_string_mapping(labels),
        task=_parse_task_spec(task),
        trust_labels=trust_labels,
        score_names=[score] if isinstance(score, str) else score or (),
        suite_names=[suite] if isinstance(suite, str) else suite or (),
        lower_is_better=lower_is_better,
    )
    output_directory = None if out is None else Path(out)
    if isinstance(frame, Mapping):
        return run_comparison(
            {name: Path(log_path) for name, log_path in frame.items()}, request, output_directory
        )
    with _materialize_sources(frame=frame) as paths:
        return run_comparison(Path(paths["frame"]), request, output_directory)


def audit(
    frame: FrameOrPath,
    *,
    seeds: FrameOrPath | None = None,
    against: Mapping[str, FrameOrPath] | None = None,
    link: Literal["aligned", "first_in_group"] | None = None,
    columns: Mapping[str, str | None] | None = None,
    labels: Mapping[Any, str] | None = None,
    task: TaskSpec = "nli",
    where: Mapping[str, object] | None = None,
    roles: Mapping[Any, str] | None = None,
) -> FileAudit:
    """Audit a data set, and return what `cnli-study audit --json` prints.

    Args:
        frame: The DataFrame or file to audit.
        seeds: The original examples, if they are stored separately.
        against: Other data sets to check for overlap, by name.
        link: How edited examples are linked to their original examples.
        columns: Maps fields to column names, as in `{"premise": "text_a"}`.
        labels: Maps the values of the label column to labels.
        task: A built-in task, a study file, or a mapping with `inputs` and `labels`.
        where: Keep only the rows that have these values, by column.
        roles: Maps the values of the role column to "seed" or "edit".

    Raises:
        StudyError: An argument or the input is invalid.
    """
    source_keys = {name: f"against{index}" for index, name in enumerate(against or {})}
    reference_sources = {source_keys[name]: source for name, source in (against or {}).items()}
    with _materialize_sources(frame=frame, seeds=seeds, **reference_sources) as paths:
        options = {
            "columns": dict(columns or {}),
            "labels": _to_string_mapping(labels),
            "roles": _to_string_mapping(roles),
            "link": link,
            "where": dict(where or {}),
        }
        reference_paths = {name: paths[key] for name, key in source_keys.items()}
        audit_result = audit_file(
            paths["frame"],
            {**options, "seeds": paths.get("seeds")},
            reference_paths,
            _parse_task_spec(task),
        )
    # The round trip through JSON gives the same types as parsing the command's output.
    json_result: FileAudit = json.loads(json.dumps(audit_result))
    return json_result
