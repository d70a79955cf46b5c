"""Read Inspect's `.eval` and `.json` logs with the `inspect_ai` package."""

import json
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_digest
from cnli_study.base.limits import check_file_size
from cnli_study.comparing.evaluation_log import EvaluationLog, Sample, Settings
from cnli_study.comparing.inspect_scores import build_inspect_scores, find_parameter_values
from cnli_study.comparing.shuffled_choices import resolve_choice

# Inspect names a log `TIME_TASK_ID`.
_LOG_NAME_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT[\d+-]+_.+_[A-Za-z0-9]{22}\.json")
_EXCLUDED_FIELDS = {"messages", "events", "store", "attachments"}
_GENERATION_KEYS = (
    "system_message",
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "stop_seqs",
    "best_of",
    "reasoning_effort",
    "reasoning_tokens",
)
_LIMIT_KEYS = ("message_limit", "token_limit", "turn_limit", "time_limit", "working_limit")
# Arguments that identify a run or randomise it, and are therefore expected to differ.
_RUN_ARGUMENT_PATTERN = re.compile(r"seed|shuffle|^(arm|run|checkpoint|adapter)$")
# A solver's other arguments are not compared, because they may select the model.
_SOLVER_SETTING_PATTERN = re.compile(r"shot|attempts|^cot$|^max_tokens$|^multiple_correct$")
_SOLVER_PROMPT_PATTERN = re.compile(r"prompt|template|system|instruction|message")


def is_inspect_log(path: Path) -> bool:
    """Return whether `path` is an `.eval` file, or a `.json` file with a log's name or keys."""
    if path.suffix != ".json":
        return path.suffix == ".eval"
    with path.open("rb") as file:
        header = b"".join(file.read(200).split())
    if _LOG_NAME_PATTERN.match(path.name) or (
        header.startswith(b'{"version":') and b'"eval":' in header
    ):
        return True
    try:
        content = json.loads(path.read_bytes())
    except ValueError, RecursionError:
        return False
    return isinstance(content, dict) and content.keys() >= {"eval", "plan"}


def _get_solver_arguments(inspect_log: Any, name_pattern: re.Pattern[str]) -> Json:
    """Return the solvers' arguments whose names match, by their names in error messages."""
    return {
        f"argument `{name}` of step {number} ({step.solver})": value
        for number, step in enumerate(inspect_log.plan.steps, 1)
        for name, value in step.params.items()
        if name_pattern.search(name) and value not in (None, False)
    }


def _get_settings(inspect_log: Any) -> Settings:
    """Return the settings with which the task was evaluated."""
    spec = inspect_log.eval
    arguments = {f"task argument `{name}`": (name, value) for name, value in spec.task_args.items()}
    generate_config = spec.model_generate_config.merge(inspect_log.plan.config)
    return {
        "task version": spec.task_version,
        **{
            title: value
            for title, (name, value) in arguments.items()
            if not _RUN_ARGUMENT_PATTERN.search(name)
        },
        "list of solvers": [step.solver for step in inspect_log.plan.steps],
        **{
            title: value
            for title, value in _get_solver_arguments(inspect_log, _SOLVER_SETTING_PATTERN).items()
            if not _RUN_ARGUMENT_PATTERN.search(title)
        },
        **{
            f"generation setting `{key}`": getattr(generate_config, key) for key in _GENERATION_KEYS
        },
        **{f"setting `{key}`": getattr(spec.config, key) for key in _LIMIT_KEYS},
        **{
            f"model of the role `{role}`": getattr(config, "model", None)
            for role, config in (spec.model_roles or {}).items()
        },
    }


def _read_prompts(path: Path, inspect_log: Any) -> dict[str, str]:
    """Return the solvers' templates, and the messages before the first example's first answer."""
    from inspect_ai.log import read_eval_log_sample

    templates = _get_solver_arguments(inspect_log, _SOLVER_PROMPT_PATTERN)
    prompts = {title: str(template) for title, template in templates.items()}
    first_id = min((sample.id for sample in inspect_log.samples), key=str)
    epochs = [
        sample.epoch for sample in inspect_log.samples if sample.id == first_id and not sample.error
    ]
    # The solvers of a sample that errored may not have completed its prompt.
    if epochs:
        sample = read_eval_log_sample(
            str(path.absolute()), first_id, epochs[0], resolve_attachments=True
        )
        messages = takewhile(
            lambda message: (message.role, message.source) != ("assistant", "generate"),
            sample.messages,
        )
        prompts["prompt of the first example"] = "\n".join(
            f"{message.role}: {message.text}" for message in messages
        )
    return prompts


def _compute_content_digest(sample: Any) -> str:
    """Return a digest of a sample's input and target that ignores the order of its choices."""
    prompt = sample.input
    if not isinstance(prompt, str):
        prompt = [
            [message.text, *(getattr(part, part.type, None) for part in message.content_list)]
            for message in prompt
        ]
    choices = sample.choices or []
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    answers = [
        str(resolve_choice(target, choices) if target.isalpha() else target) for target in targets
    ]
    return compute_digest(str(prompt), sorted(choices), sorted(answers))


def _build_samples(inspect_log: Any) -> list[Sample]:
    """Return the samples, with the clusters of `stderr(cluster=)` and the slices of `grouped`."""

    def get_metadata_values(key: str) -> list[str]:
        return [str((sample.metadata or {}).get(key, "")) for sample in inspect_log.samples]

    # Of several clusterings, the coarsest gives the most conservative interval.
    clusters = min(
        map(get_metadata_values, find_parameter_values(inspect_log, "cluster") or [""]),
        key=lambda values: len(set(values)),
    )
    slices = get_metadata_values(next(iter(find_parameter_values(inspect_log, "group_key")), ""))
    return [
        Sample(str(sample.id), str(sample.epoch), _compute_content_digest(sample), cluster, subset)
        for sample, cluster, subset in zip(inspect_log.samples, clusters, slices, strict=True)
    ]


def read_inspect_log(path: Path) -> EvaluationLog:
    """Read one log file.

    Raises:
        StudyError: Inspect is not installed, or the log is unreadable, unsuccessful or empty.
    """
    check_file_size(path)
    try:
        from inspect_ai.log import read_eval_log
    except ImportError as error:
        raise StudyError(f"To read {path}, install Inspect: pip install inspect-ai") from error
    try:
        inspect_log = read_eval_log(str(path.absolute()), exclude_fields=_EXCLUDED_FIELDS)
        prompts = _read_prompts(path, inspect_log) if inspect_log.samples else {}
    except Exception as error:
        raise StudyError(f"Cannot read {path} as an Inspect log: {str(error)[:300]}") from error
    if inspect_log.status != "success" or not inspect_log.samples:
        problem = (
            "has no samples"
            if inspect_log.status == "success"
            else f"has the status `{inspect_log.status}`; expected `success`"
        )
        raise StudyError(
            f"{path} {problem}. Rerun the evaluation, and move this log out of the directory."
        )
    samples = _build_samples(inspect_log)
    argument_sets = [inspect_log.eval.task_args, *(step.params for step in inspect_log.plan.steps)]
    return EvaluationLog(
        path,
        inspect_log.eval.task,
        inspect_log.eval.model,
        samples,
        build_inspect_scores(inspect_log, samples),
        reported_sample_count=getattr(inspect_log.results, "completed_samples", None),
        settings=_get_settings(inspect_log)
        | {"cluster key": sorted(find_parameter_values(inspect_log, "cluster"))},
        prompts=prompts,
        prompt_seeds=str(
            [value for entry in argument_sets for name, value in entry.items() if "seed" in name]
        ),
    )
