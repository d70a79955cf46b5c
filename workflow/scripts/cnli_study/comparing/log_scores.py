"""Select the score of a task, and verify it against the summary that the tool reported."""

import math
import re
from collections.abc import Sequence

from cnli_study.base.errors import StudyError
from cnli_study.comparing.evaluation_log import EvaluationLog, matches_reported

# The harness's usual metrics. Each is a mean for which higher is better.
_STANDARD_METRIC_PATTERN = re.compile(r"acc(_\w+)?|accuracy|exact_match|em|f1|pass(@|_at_)\d+")


def _matches_request(score_name: str, request: str) -> bool:
    return {*request.split(",")} <= {*score_name.split(",")}


def has_mean_score(logs: Sequence[EvaluationLog]) -> bool:
    """Return whether any of `logs` has a score that is a mean of per-example numbers."""
    return any(score.is_mean for log in logs for score in log.scores.values())


def describe_non_mean_scores(log: EvaluationLog, score_names: Sequence[str]) -> str:
    """Return a sentence, without a period, that says why the scores cannot be compared."""
    descriptions = []
    for name in score_names:
        score = log.scores[name]
        values = (
            ""
            if score.reported is None or score.recomputed is None
            else f" (reported as {score.reported:.4f}, with a mean of {score.recomputed:.4f})"
        )
        descriptions.append(f"`{name}`{values}")
    return (
        f"{' or '.join(descriptions) or 'The score'} of {log.task} is not a mean of one number for "
        "each example, so it cannot be compared example by example"
    )


def select_score_name(logs: Sequence[EvaluationLog], requested_scores: Sequence[str]) -> str:
    """Return the first of `requested_scores` that is a per-example mean in all `logs` of a task.

    A request matches a full name, or else any of its comma-separated components. If it matches
    several scores, later requests choose among them. Without a request, there must be one score.

    Raises:
        StudyError: The requests do not select exactly one score.
    """
    task, shared_names = logs[0].task, sorted(set.intersection(*({*log.scores} for log in logs)))
    if not shared_names:
        other_log = next((log for log in logs if {*log.scores} != {*logs[0].scores}), logs[-1])
        first_names, other_names = ("; ".join(log.scores) or "none" for log in (logs[0], other_log))
        raise StudyError(
            f"The logs of {task} have no score in common: {logs[0].path} has `{first_names}`, and "
            f"{other_log.path} has `{other_names}`. Evaluate every run with the same settings."
        )
    names = [name for name in shared_names if all(log.scores[name].is_mean for log in logs)]
    is_matched = not requested_scores
    for request in requested_scores:
        if matches := [name for name in names if name == request] or [
            name for name in names if _matches_request(name, request)
        ]:
            names, is_matched = matches, True
    if is_matched and len(names) == 1:
        return names[0]
    for name in () if is_matched and names else shared_names:
        if not requested_scores or any(_matches_request(name, entry) for entry in requested_scores):
            log = next(log for log in logs if not log.scores[name].is_mean)
            raise StudyError(
                f"{log.path}: {describe_non_mean_scores(log, [name])}. Choose another score with "
                "--score."
            )
    choices = "; ".join(f"`{name}`" for name in shared_names)
    raise StudyError(f"Choose one score for {task} with --score. It has {choices}.")


def check_requested_scores(logs: Sequence[EvaluationLog], requested_scores: Sequence[str]) -> None:
    """Raise StudyError if a request is probably misspelled: no log has it, and it is not usual."""
    names = sorted({name for log in logs for name in log.scores})
    for request in requested_scores:
        if not _STANDARD_METRIC_PATTERN.fullmatch(request) and not any(
            _matches_request(name, request) for name in names
        ):
            raise StudyError(f"--score: no task has `{request}`. They have {'; '.join(names)}.")


def verify_task_score(log: EvaluationLog, score_name: str) -> None:
    """Raise StudyError, with both values, unless a task's samples reproduce the tool's summary."""
    score, sample_count = log.scores[score_name], len(log.samples)
    recomputed = math.nan if score.recomputed is None else score.recomputed
    is_trimmed = sample_count < (log.reported_sample_count or 0)
    if not is_trimmed and (score.reported is None or matches_reported(recomputed, score.reported)):
        return
    cause = (
        f"The summary counts {log.reported_sample_count:,} samples, so the log is incomplete. Use "
        "the complete log"
        if is_trimmed
        else "Either the log was edited, or its aggregation is not a mean. Use the original log, "
        "or choose another --score or --suite"
    )
    decimals = 8 if 0 < abs(recomputed - (score.reported or 0)) < 1e-4 else 4
    reported = "no value" if score.reported is None else f"{score.reported:.{decimals}f}"
    raise StudyError(
        f"{log.path}: the tool reported {reported} for `{score_name}` of "
        f"{log.task}, but the {sample_count:,} samples give {recomputed:.{decimals}f}. {cause}."
    )


def check_missing_summaries(
    logs: Sequence[EvaluationLog], score_name: str, lower_is_better: bool
) -> None:
    """Raise StudyError if a log has no summary, unless none has and the direction is known."""
    is_direction_known = lower_is_better or _STANDARD_METRIC_PATTERN.fullmatch(
        score_name.partition(",")[0]
    )
    for log in logs:
        if not log.has_summary and (
            not is_direction_known or any(other.has_summary for other in logs)
        ):
            raise StudyError(
                f"{log.path} has no summary, which declares the direction of `{score_name}` and "
                "the evaluation settings. Put the `results_*.json` of that evaluation next to it."
            )
