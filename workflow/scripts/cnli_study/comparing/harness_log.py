"""Read the `samples_TASK_TIME.jsonl` files that lm-evaluation-harness writes with --log_samples."""

import codecs
import gzip
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

from pydantic_core import from_json

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.limits import check_file_size
from cnli_study.comparing.evaluation_log import (
    EvaluationLog,
    LogScore,
    Sample,
    compute_nanmean,
    parse_number,
)
from cnli_study.comparing.harness_summary import TIMESTAMP_PATTERN, HarnessSummary, find_summary
from cnli_study.comparing.shuffled_choices import is_shuffled_copy

_FILE_NAME_PATTERN = re.compile(
    rf"samples_(?P<task>.+?)(?:_(?P<time>{TIMESTAMP_PATTERN}))?\.jsonl(?:\.gz)?"
)


def is_harness_log(path: Path) -> bool:
    """Return whether `path` has the name of an lm-evaluation-harness samples file."""
    return bool(_FILE_NAME_PATTERN.fullmatch(path.name))


def find_summarized_logs(path: Path) -> list[Path]:
    """Return the adjacent samples files of which `path` is the summary, if it is one."""
    if path.suffix != ".json":
        return []
    paths_by_timestamp = defaultdict(list)
    for sibling in sorted(path.parent.iterdir()):
        if match := _FILE_NAME_PATTERN.fullmatch(sibling.name):
            paths_by_timestamp[match["time"]].append(sibling)
    return [
        sibling
        for timestamp, siblings in paths_by_timestamp.items()
        if find_summary(path.parent, timestamp).path == path
        for sibling in siblings
    ]


def _read_lines(path: Path) -> Iterator[bytes]:
    """Yield the undecoded lines of a samples file, whose few-shot prompts can total gigabytes."""
    check_file_size(path)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb", 2**20) as file:
            yield from file
    except (OSError, EOFError) as error:
        raise StudyError(f"Cannot read {path}: {error}. Check that it is complete.") from error


def _read_records(path: Path) -> Iterator[tuple[int, Json]]:
    """Yield the number and the object of each line. Raise StudyError if one is malformed."""
    for line_number, line in enumerate(_read_lines(path), 1):
        if line.isspace():
            continue
        try:
            record = from_json(line.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
        except ValueError as error:
            raise StudyError(
                f"{path}, line {line_number}: not valid UTF-8 JSON. Check that it is complete."
            ) from error
        if not (
            isinstance(record, dict)
            and record.get("doc_id") is not None
            and isinstance(record.get("metrics"), list)
        ):
            raise StudyError(
                f"{path}, line {line_number}: expected the keys `doc_id` and `metrics`, which "
                "lm-evaluation-harness writes with --log_samples. If an old version wrote this "
                "file, rerun the evaluation."
            )
        yield line_number, record


def _get_prompt(record: Json) -> str:
    """Return the context of a record's first request, or its hash if there is no text."""
    try:
        return str(record["arguments"]["gen_args_0"]["arg_0"])
    except KeyError, TypeError:
        return str(record.get("prompt_hash", ""))


def _build_score(
    log: EvaluationLog, summary: HarnessSummary, score_name: str, raw_values: dict[str, object]
) -> LogScore:
    """Return a score of `log`, given its `raw_values` by document id."""
    score = summary.create_score(log.task, score_name)
    numbers = {
        sample_id: number
        for sample_id, value in raw_values.items()
        if (number := parse_number(value)) is not None
    }
    aggregation = summary.get_aggregation(log.task, score_name.rpartition(",")[0])
    if len(numbers) < len(raw_values):
        score.is_mean = False
        return score
    score.values = [numbers.get(sample.id, math.nan) for sample in log.samples]
    score.omitted_ids = {sample.id for sample in log.samples} - numbers.keys()
    if aggregation in ("mean", None):
        score.recomputed = sum(numbers.values()) / len(numbers)
    else:
        score.recomputed = compute_nanmean(score.values)
        score.omitted_ids |= {key for key, number in numbers.items() if math.isnan(number)}
    return score


def _read_task_log(path: Path, task: str, summary: HarnessSummary) -> EvaluationLog:
    """Read a samples file, naming each score `METRIC,FILTER` as the harness's results do."""
    samples: dict[str, Sample] = {}
    raw_values: dict[str, dict[str, object]] = defaultdict(dict)
    first_id, first_prompt = None, ""
    for line_number, record in _read_records(path):
        if (sample_id := str(record["doc_id"])) not in samples:
            document = record.get("doc_hash") or record.get("doc") or sample_id
            content = f"{document} {record.get('target_hash')}".encode()
            content_digest = blake2b(content, digest_size=6).hexdigest()
            samples[sample_id] = Sample(sample_id, "", content_digest)
            if first_id is None or sample_id < first_id:
                first_id, first_prompt = sample_id, _get_prompt(record)
        for metric in map(str, record["metrics"]):
            values = raw_values[f"{metric},{record.get('filter', 'none')}"]
            if sample_id in values:
                raise StudyError(
                    f"{path}, line {line_number}: duplicate `doc_id` {sample_id}. Store each "
                    "evaluation in a separate file."
                )
            values[sample_id] = record.get(metric)
    if not raw_values:
        raise StudyError(f"{path} has no scored samples. Rerun the evaluation.")
    log = EvaluationLog(
        path,
        task,
        summary.model,
        list(samples.values()),
        reported_sample_count=summary.get_entry("n-samples", task).get("effective"),
        has_summary=bool(summary.content),
        settings=summary.get_settings(task),
        prompts={"prompt of the first example": first_prompt},
        prompt_seeds=summary.get_prompt_seeds(task),
    )
    if summary.content.get("results") and task not in summary.content["results"]:
        raise StudyError(
            f"{summary.path} has no results for `{task}`, the task in the name of {path}. Keep the "
            "file names that lm-evaluation-harness wrote."
        )
    log.scores = {
        name: _build_score(log, summary, name, values) for name, values in raw_values.items()
    }
    return log


def read_harness_logs(paths: Sequence[Path], with_groups: bool) -> list[EvaluationLog]:
    """Return a log for each samples file, and if `with_groups`, for each group of their tasks.

    Raises:
        StudyError: A file is malformed, or a document is listed twice.
    """
    tasks_by_invocation: dict[tuple[Path, str | None], dict[Path, str]] = defaultdict(dict)
    for path in paths:
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        task, timestamp = (match["task"], match["time"]) if match else (path.stem, None)
        tasks_by_invocation[path.parent, timestamp][path] = task
    logs: list[EvaluationLog] = []
    for (directory, timestamp), tasks in tasks_by_invocation.items():
        summary = find_summary(directory, timestamp)
        try:
            task_logs = {task: _read_task_log(path, task, summary) for path, task in tasks.items()}
            logs += task_logs.values()
            logs += summary.build_group_logs(task_logs) if with_groups else []
        except (AttributeError, TypeError) as error:
            raise StudyError(
                f"{summary.path} does not have the structure that lm-evaluation-harness writes: "
                f"{error}."
            ) from error
    return logs


def unify_shuffled_documents(logs: Sequence[EvaluationLog]) -> None:
    """Give one `content_digest` to documents that differ only in the order of their choices.

    `logs` are the runs of one task. Their files are read again only if some digests differ.
    """

    def read_documents(log: EvaluationLog) -> dict[str, Json]:
        return {str(record["doc_id"]): record for _, record in _read_records(log.path)}

    reference, *other_logs = logs
    digests = {sample.id: sample.content_digest for sample in reference.samples}
    reference_records = None
    for log in other_logs:
        changed_samples = {
            index: sample
            for index, sample in enumerate(log.samples)
            if digests.get(sample.id, sample.content_digest) != sample.content_digest
        }
        if not (changed_samples and is_harness_log(log.path) and is_harness_log(reference.path)):
            continue
        reference_records = reference_records or read_documents(reference)
        records = read_documents(log)
        for index, sample in changed_samples.items():
            if is_shuffled_copy(reference_records[sample.id], records[sample.id]):
                log.samples[index] = sample._replace(content_digest=digests[sample.id])
