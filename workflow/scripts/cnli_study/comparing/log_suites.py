"""Choose the tasks and groups to compare, and validate their logs."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from cnli_study.base.errors import StudyError
from cnli_study.comparing.alignment import AlignedOutcomes
from cnli_study.comparing.evaluation_log import EvaluationLog
from cnli_study.comparing.harness_log import unify_shuffled_documents
from cnli_study.comparing.log_groups import SliceStructure, build_slice_structure
from cnli_study.comparing.log_scores import (
    check_missing_summaries,
    check_requested_scores,
    describe_non_mean_scores,
    has_mean_score,
    select_score_name,
    verify_task_score,
)
from cnli_study.comparing.log_settings import check_prompts, check_settings

# The runs of one task or group.
LogsByArm = dict[str, list[EvaluationLog]]

_NO_SUMMARY_NOTICE = (
    "The logs have no `results_*.json`, so each task is a separate suite, and its score is the "
    "mean over its examples."
)


@dataclass(frozen=True)
class LogSuite:
    """The validated logs of one task or group, with the score that is compared."""

    name: str
    logs_by_arm: LogsByArm
    score_name: str
    # None if the logs do not declare the direction.
    higher_is_better: bool | None
    slice_structure: SliceStructure

    def annotate_outcomes(self, aligned: AlignedOutcomes) -> AlignedOutcomes:
        """Return `aligned` with the subgroups, weights and model names that the logs declare."""
        apply_structure, imputed = self.slice_structure.apply_to, aligned.imputed_outcomes
        model_counts = {
            arm: Counter(log.model for log in logs if log.model)
            for arm, logs in self.logs_by_arm.items()
        }
        distinct_arms = frozenset(
            arm for arm, logs in self.logs_by_arm.items() if len(model_counts[arm]) == len(logs)
        )
        return replace(
            aligned,
            outcomes=replace(
                apply_structure(aligned.outcomes), arms_with_distinct_models=distinct_arms
            ),
            imputed_outcomes=imputed and (apply_structure(imputed[0]), apply_structure(imputed[1])),
            shared_models={
                arm: model
                for arm, counts in model_counts.items()
                for model, count in counts.most_common(1)
                if count > 1
            },
        )


def resolve_suite_name(request: str, names: Collection[str]) -> str:
    """Return the name that equals `request`, or the only one that does without its `PACKAGE/`."""
    matches = [name for name in names if name == request] or [
        name for name in names if name.endswith(f"/{request}")
    ]
    if len(matches) != 1:
        choices = ", ".join(sorted(names)) or "none, because there is no `suite` column"
        raise StudyError(f"--suite: `{request}` is not one of the suites, which are {choices}.")
    return matches[0]


def _flatten_logs(logs_by_arm: LogsByArm) -> list[EvaluationLog]:
    return [log for logs in logs_by_arm.values() for log in logs]


def _check_runs(name: str, logs_by_task: Mapping[str, LogsByArm]) -> None:
    """Raise StudyError unless both arms have the task or group, and each run all of its members."""
    for arm, logs in logs_by_task[name].items():
        if not logs:
            raise StudyError(
                f"The arm {arm} has no log of {name}. Evaluate both arms on the same tasks, or "
                "choose tasks with --suite."
            )
        for log in logs:
            if log.missing_members and log.scores:
                raise StudyError(
                    f"{log.path} lists {log.missing_members[0]} in the group {name}, but there is "
                    "no samples file for it. Restore that file, or choose subtasks with --suite."
                )
        member_paths = {part.path for log in logs for part in log.iterate_descendants()}
        for member in logs[0].iterate_descendants() if logs[0].scores else ():
            for log in logs_by_task[member.task][arm]:
                if log.path not in member_paths:
                    raise StudyError(
                        f"{log.path} was not evaluated as part of {name}, unlike {member.path}. "
                        "Evaluate every run on the same group, or choose subtasks with --suite."
                    )


def _build_suite(
    name: str, logs_by_arm: LogsByArm, requested_scores: Sequence[str], lower_is_better: bool
) -> LogSuite:
    """Select the score of a task or group, and validate its logs and those of its members."""
    logs = _flatten_logs(logs_by_arm)
    score_name = select_score_name(logs, requested_scores)
    check_missing_summaries(logs, score_name, lower_is_better)
    parts: dict[str, LogsByArm] = defaultdict(lambda: defaultdict(list))
    for arm, arm_logs in logs_by_arm.items():
        for part in (part for log in arm_logs for part in log.iterate_descendants()):
            if part.members or score_name in part.scores:
                parts[part.task][arm].append(part)
    directions = {}
    for part_logs_by_arm in parts.values():
        check_settings(part_logs_by_arm, score_name)
        if (part_logs := _flatten_logs(part_logs_by_arm))[0].members:
            continue
        for log in part_logs:
            verify_task_score(log, score_name)
        unify_shuffled_documents(part_logs)
        # If the examples differ, their prompts do too, and alignment gives the more specific error.
        if len({min(log.samples)._replace(epoch="") for log in part_logs}) == 1:
            check_prompts(part_logs_by_arm)
        if (direction := part_logs[0].scores[score_name].higher_is_better) is not None:
            directions[bool(direction)] = part_logs[0].task
    if len(directions) > 1:
        raise StudyError(
            f"In the group {name}, a higher `{score_name}` is better for {directions[True]} and "
            f"worse for {directions[False]}. Choose subtasks with --suite."
        )
    structure = build_slice_structure(logs, score_name)
    return LogSuite(name, logs_by_arm, score_name, next(iter(directions), None), structure)


def _find_uncovered_members(log: EvaluationLog, score_name: str) -> list[str]:
    """Return the names of a group's tasks that lack the score, and so do not contribute to it."""
    return sorted(
        part.task
        for part in log.iterate_descendants()
        if part.samples and score_name not in part.scores
    )


def select_suites(
    logs_by_task: Mapping[str, LogsByArm],
    requested_suites: Sequence[str],
    requested_scores: Sequence[str],
    lower_is_better: bool,
) -> tuple[list[LogSuite], list[str]]:
    """Return the suites to compare, with the primary one first, and notices about the others.

    By default, the suites are the tasks and groups that are in no group, sorted by name. A group
    without a score is replaced by its members. A task without a per-example mean is skipped.

    Raises:
        StudyError: A request matches nothing, the primary suite cannot be compared, the runs were
            not evaluated alike, or a log does not reproduce its summary.
    """
    all_logs = [log for logs_by_arm in logs_by_task.values() for log in _flatten_logs(logs_by_arm)]
    check_requested_scores(all_logs, requested_scores)
    pending_names = deque(
        [resolve_suite_name(request, logs_by_task) for request in requested_suites]
        or sorted(logs_by_task.keys() - {member.task for log in all_logs for member in log.members})
    )
    suites: list[LogSuite] = []
    notices, skip_reasons, visited_names = [], [], set()
    while pending_names:
        if (name := pending_names.popleft()) in visited_names or name not in logs_by_task:
            continue
        visited_names.add(name)
        logs = _flatten_logs(logs_by_task[name])
        if logs[0].members and not has_mean_score(logs):
            notices.append(
                f"The group {name} has no score that is a mean over examples, so its members are "
                "separate suites."
            )
            member_names = {member.task for log in logs for member in log.members}
            pending_names.extendleft(sorted(member_names, reverse=True))
        elif not has_mean_score(logs):
            skip_reasons.append(describe_non_mean_scores(logs[0], list(logs[0].scores)))
            if name in requested_suites[:1]:
                break
            notices.append(f"{name} is skipped: {skip_reasons[-1]}.")
        else:
            _check_runs(name, logs_by_task)
            suites.append(_build_suite(name, logs_by_task[name], requested_scores, lower_is_better))
            pending_names += _find_uncovered_members(logs[0], suites[-1].score_name)
            notices += [] if logs[0].has_summary else [_NO_SUMMARY_NOTICE]
    if not suites:
        raise StudyError(f"{skip_reasons[0]}. Choose another task with --suite.")
    return suites, notices
