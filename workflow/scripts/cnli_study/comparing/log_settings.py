"""Check that all runs of a task were evaluated alike."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from cnli_study.base.errors import StudyError
from cnli_study.comparing.evaluation_log import EvaluationLog, Settings

# The harness logs some functions by their `repr`, and some chat templates insert the current date.
_VOLATILE_TEXT_PATTERN = re.compile(
    r" at 0x[0-9a-fA-F]+|(?<=[Dd]ate: )(\d\d? \w+ \d{4}|\d{4}-\d\d-\d\d)"
)
_MAX_VALUE_LENGTH = 160
_MAX_LISTED_SETTINGS = 4


def _serialize_value(value: object) -> str:
    """Return a text that is equal for equivalent values of a setting."""
    if value in (None, "", [], {}):
        return "none"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
    return _VOLATILE_TEXT_PATTERN.sub("", text)


def _describe_difference(title: str, first_text: str, second_text: str) -> str:
    """Return a clause with both values. Long ones are shortened around their first difference."""
    start = 0
    if max(len(first_text), len(second_text)) > _MAX_VALUE_LENGTH:
        character_pairs = enumerate(zip_longest(first_text, second_text))
        start = max(0, next(index for index, pair in character_pairs if pair[0] != pair[1]) - 40)
    end = start + _MAX_VALUE_LENGTH
    first_excerpt, second_excerpt = (
        "..." * (start > 0) + text[start:end] + "..." * (len(text) > end)
        for text in (first_text, second_text)
    )
    return f"the {title} is {first_excerpt} against {second_excerpt}"


def _build_error(first: EvaluationLog, second: EvaluationLog, clauses: Sequence[str]) -> StudyError:
    return StudyError(
        f"The runs of {first.task} were not evaluated alike: "
        f"{'; '.join(clauses[:_MAX_LISTED_SETTINGS])}. The logs are {first.path} and "
        f"{second.path}. Evaluate every run of both arms with the same settings."
    )


def _get_settings(log: EvaluationLog, score_name: str) -> Settings:
    if (score := log.scores.get(score_name)) is None:
        return log.settings
    return log.settings | score.settings | {"setting `higher_is_better`": score.higher_is_better}


def _check_prompt(title: str, logs_by_arm: Mapping[str, Sequence[EvaluationLog]]) -> None:
    """Raise StudyError if the prompt `title` differs, other than by sampling few-shot examples.

    Runs with equal seeds must have equal prompts. If the seeds differ, the arms must have the same
    prompts, or each run its own, so that their effect is part of the variance between runs.
    """
    # The order of the characters is ignored, because a prompt may list shuffled choices.
    arm_entries = [
        [
            (log, "".join(sorted(_serialize_value(log.prompts[title]))))
            for log in logs
            if title in log.prompts
        ]
        for logs in logs_by_arm.values()
    ]
    counts = [Counter(prompt for _, prompt in entries) for entries in arm_entries if entries]
    is_balanced = all(count == counts[0] for count in counts) or all(
        len(count) == count.total() > 1 for count in counts
    )
    references: dict[str, tuple[EvaluationLog, str]] = {}
    for log, prompt in (entry for entries in arm_entries for entry in entries):
        reference, reference_prompt = references.setdefault(
            log.prompt_seeds if is_balanced else "", (log, prompt)
        )
        if prompt != reference_prompt:
            texts = (_serialize_value(entry.prompts[title]) for entry in (reference, log))
            raise _build_error(reference, log, [_describe_difference(title, *texts)])


def check_settings(logs_by_arm: Mapping[str, Sequence[EvaluationLog]], score_name: str) -> None:
    """Raise StudyError, with both values, if a setting differs between any two logs of one task."""
    reference, *other_logs = (log for logs in logs_by_arm.values() for log in logs)
    reference_settings = _get_settings(reference, score_name)
    for log in other_logs:
        settings = _get_settings(log, score_name)
        if settings == reference_settings:
            continue
        texts = {
            title: [_serialize_value(entry.get(title)) for entry in (reference_settings, settings)]
            for title in reference_settings | settings
        }
        if clauses := [
            _describe_difference(title, *pair) for title, pair in texts.items() if len({*pair}) > 1
        ]:
            raise _build_error(reference, log, clauses)


def check_prompts(logs_by_arm: Mapping[str, Sequence[EvaluationLog]]) -> None:
    """Raise StudyError, with both texts, if the logs of one task have different prompts."""
    logs = [log for arm_logs in logs_by_arm.values() for log in arm_logs]
    for title in {title: None for log in logs for title in log.prompts}:
        _check_prompt(title, logs_by_arm)
