"""The tool-independent representation of an evaluation log."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Evaluation settings, by their names in error messages. A missing entry equals None.
Settings = dict[str, object]

_BOOLEAN_SCORES = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


class Sample(NamedTuple):
    """One sample in a log. The field names become columns of the comparison table."""

    id: str
    epoch: str
    # A digest of the sample's input and target.
    content_digest: str
    # The cluster and the subset that the log declares for the sample.
    group: str = ""
    slice: str = ""


@dataclass(kw_only=True)
class LogScore:
    """One score of one log, as the tool reported it and for each sample."""

    # One value for each of the log's samples, with NaN for a missing score. It is empty for a group
    # of tasks.
    values: list[float] = field(default_factory=list)
    # The value in the tool's summary, or None if there is none.
    reported: float | None = None
    # The mean of `values`, aggregated as the log declares, or None if they are not numbers.
    recomputed: float | None = None
    # False for a score that is known not to be a mean of per-sample numbers, such as BLEU.
    is_mean: bool = True
    # None if the tool does not declare the direction.
    higher_is_better: bool | None = None
    # Whether the score is the unweighted mean of the slices' means.
    averages_slices: bool = False
    # The ids that the score leaves out by design, as with `nanmean`, and not because of an error.
    omitted_ids: set[str] = field(default_factory=set)
    settings: Settings = field(default_factory=dict)


@dataclass
class EvaluationLog:
    """The scores of one run on one task, or on one group of tasks."""

    path: Path
    task: str
    model: str
    # This includes the samples without a score.
    samples: list[Sample] = field(default_factory=list)
    scores: dict[str, LogScore] = field(default_factory=dict)
    # The number of samples according to the tool's summary, or None if there is no summary.
    reported_sample_count: int | None = None
    has_summary: bool = True
    # The settings that must be equal in all runs.
    settings: Settings = field(default_factory=dict)
    # Prompt texts, which may differ between runs whose `prompt_seeds` differ.
    prompts: dict[str, str] = field(default_factory=dict)
    prompt_seeds: str = ""
    # For a group: the logs of its tasks and subgroups, and the names of its tasks without a log.
    members: list[EvaluationLog] = field(default_factory=list)
    missing_members: list[str] = field(default_factory=list)

    def iterate_descendants(self) -> Iterator[EvaluationLog]:
        """Yield this log, and those of its members at every depth."""
        yield self
        for member in self.members:
            yield from member.iterate_descendants()

    def find_task_logs(self, score_name: str) -> list[EvaluationLog]:
        """Return the logs with samples from which the score is computed, sorted by task."""
        logs = {
            log.task: log
            for log in self.iterate_descendants()
            if log.samples and score_name in log.scores
        }
        return [logs[task] for task in sorted(logs)]


def parse_number(value: object) -> float | None:
    """Return a score as a number, NaN if it is None, or None if it is not numeric."""
    if isinstance(value, str):
        value = _BOOLEAN_SCORES.get(value.lower(), value)
    try:
        return math.nan if value is None else float(value)  # type: ignore[arg-type]
    except ValueError, TypeError, OverflowError:
        return None


def compute_nanmean(values: Iterable[float]) -> float:
    """Return the mean of the `values` that are not NaN, or NaN if there are none."""
    numbers = [value for value in values if not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else math.nan


def matches_reported(recomputed: float, reported: float) -> bool:
    """Return whether two scores are equal up to float32 rounding, or are both NaN."""
    return math.isclose(recomputed, reported, rel_tol=1e-5, abs_tol=1e-7) or (
        math.isnan(recomputed) and math.isnan(reported)
    )
