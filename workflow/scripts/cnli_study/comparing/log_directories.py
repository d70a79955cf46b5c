"""Read each arm's evaluation logs into one table, in which a log is a run and its task a suite."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.comparing.evaluation_log import EvaluationLog, Sample
from cnli_study.comparing.harness_log import find_summarized_logs, is_harness_log, read_harness_logs
from cnli_study.comparing.inspect_log import is_inspect_log, read_inspect_log
from cnli_study.comparing.log_groups import to_slice_name
from cnli_study.comparing.log_suites import LogsByArm, LogSuite, select_suites
from cnli_study.comparing.table import KEY_COLUMNS


@dataclass(frozen=True)
class ComparisonInput:
    """The rows to compare, with the metadata that evaluation logs provide."""

    # The suites are in the order in which they are compared.
    table: pd.DataFrame
    # By suite name. It is empty for a table.
    log_suites: dict[str, LogSuite] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def _read_arm_logs(root: Path) -> list[EvaluationLog]:
    """Read the log or harness summary `root`, or all logs under it. There must be one."""
    if not root.exists():
        raise StudyError(f"There is no file or directory {root}.")
    # Hidden files include the `._NAME` metadata that macOS adds to archives.
    paths = sorted(filter(Path.is_file, root.rglob("[!.]*"))) if root.is_dir() else [root]
    summarized_paths = [] if root.is_dir() or is_inspect_log(root) else find_summarized_logs(root)
    harness_paths = summarized_paths or [
        path for path in paths if is_harness_log(path) or (path == root and path.suffix == ".jsonl")
    ]
    logs = [
        *read_harness_logs(harness_paths, with_groups=root.is_dir() or bool(summarized_paths)),
        *map(read_inspect_log, filter(is_inspect_log, paths)),
    ]
    if not logs:
        raise StudyError(
            f"{root} contains no Inspect log, and no samples_*.jsonl from lm-evaluation-harness, "
            "which writes those files only with --log_samples."
        )
    return logs


def _infer_run_names(paths_by_arm: Mapping[str, list[Path]]) -> dict[str, list[str]]:
    """Return a run name for each log of one task, given its path relative to its arm's root.

    Runs with equal names are paired. The names come from the outermost directory level that is
    unique within each arm and has a name in common across arms. Other levels do not qualify, such
    as the one that evaluation tools name after the model. Without such a level, runs are unpaired.
    """
    if all(len(paths) == 1 for paths in paths_by_arm.values()):
        return {arm: ["1"] for arm in paths_by_arm}
    depth = min(len(path.parts) for paths in paths_by_arm.values() for path in paths) - 1
    for level in range(depth):
        names_by_arm = {
            arm: [path.parts[level] for path in paths] for arm, paths in paths_by_arm.items()
        }
        are_unique = all(len(set(names)) == len(names) for names in names_by_arm.values())
        if are_unique and set.intersection(*map(set, names_by_arm.values())):
            return names_by_arm
    return {arm: [f"{arm}:{path}" for path in paths] for arm, paths in paths_by_arm.items()}


def _build_run_table(log: EvaluationLog, score_name: str) -> pd.DataFrame:
    """Return the samples of one run on a task or group, with `score` and `is_omitted`."""
    rows, scores, is_omitted = [], [], []
    for task_log in log.find_task_logs(score_name):
        score, task_slice = task_log.scores[score_name], to_slice_name(task_log.task)
        rows += [
            (f"{task_log.task}/{sample_id}", epoch, content_digest, group, task_slice)
            if log.members
            else (sample_id, epoch, content_digest, group, to_slice_name(subset))
            for sample_id, epoch, content_digest, group, subset in task_log.samples
        ]
        scores += score.values
        is_omitted += [sample.id in score.omitted_ids for sample in task_log.samples]
    return pd.DataFrame(rows, columns=Sample._fields).assign(
        score=np.where(np.isfinite(scores), scores, np.nan), is_omitted=is_omitted
    )


def _build_suite_table(suite: LogSuite, arm_roots: Mapping[str, Path]) -> pd.DataFrame:
    """Return the rows of all runs on a suite, without the examples that every run omits."""
    run_names = _infer_run_names(
        {
            arm: [log.path.relative_to(arm_roots[arm], walk_up=True) for log in logs]
            for arm, logs in suite.logs_by_arm.items()
        }
    )
    table = pd.concat(
        _build_run_table(log, suite.score_name).assign(arm=arm, run=run, suite=suite.name)
        for arm, logs in suite.logs_by_arm.items()
        for run, log in zip(run_names[arm], logs, strict=True)
    ).reset_index(drop=True)
    table = table[~table.groupby("id")["is_omitted"].transform("all")].drop(columns="is_omitted")
    if table.empty:
        raise StudyError(f"No example of {suite.name} has the score `{suite.score_name}`.")
    return table.assign(**{column: "" for column in KEY_COLUMNS if column not in table})


def read_logs(
    arm_roots: Mapping[str, Path],
    requested_suites: Sequence[str],
    requested_scores: Sequence[str],
    lower_is_better: bool,
) -> ComparisonInput:
    """Read the logs under each arm's path into a table with one row for each run and sample.

    The table has `KEY_COLUMNS`, `content_digest` and `score`. A missing or infinite score is NaN.

    Raises:
        StudyError: A log is unreadable, or `select_suites` rejects the logs or the request.
    """
    logs_by_task: dict[str, LogsByArm] = defaultdict(lambda: {arm: [] for arm in arm_roots})
    for arm, root in arm_roots.items():
        for log in _read_arm_logs(root):
            logs_by_task[log.task][arm].append(log)
    suites, notices = select_suites(
        dict(logs_by_task), requested_suites, requested_scores, lower_is_better
    )
    table = pd.concat([_build_suite_table(suite, arm_roots) for suite in suites], ignore_index=True)
    return ComparisonInput(
        table.astype(dict.fromkeys([*KEY_COLUMNS, "content_digest"], "category")),
        {suite.name: suite for suite in suites},
        list(dict.fromkeys(notices)),
    )
