"""The interface through which jobs train and predict.

A learner is independent of studies, of the store and of run reuse. It returns its results, and the
job records them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.record import Checkpoint, RunRecord, RunStartRecord

if TYPE_CHECKING:
    from cnli_study.domain.outputs import ExampleOutputs

# The arguments are the current step, the total step count and the elapsed training seconds.
ProgressCallback = Callable[[int, int, float], None]


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What a learner reports about a finished training. The job supplies any field that is None."""

    # The outputs on each suite, from a learner that saves no checkpoints.
    outputs: dict[str, "ExampleOutputs"] = field(default_factory=dict)
    # The checkpoint that each selection rule chose, from a learner that saves them.
    checkpoints: dict[str, Checkpoint] | None = None
    # One row per validation, with `step`, `loss` and the score of each selection rule.
    history: list[dict[str, float]] = field(default_factory=list)
    # The learner's name and version as `model` and `revision`, and any properties of its model.
    source: ModelSource | None = None
    step_count: int | None = None
    diverged: bool = False
    # The implementation of the forward pass, which defaults to the name of the kind.
    forward: str | None = None
    device_name: str | None = None
    thread_count: int | None = None
    # The version of each library that affects the result.
    versions: dict[str, str] = field(default_factory=dict)
    # The training time over all attempts.
    seconds: float | None = None
    resume_steps: list[int] = field(default_factory=list)


class Learner(ABC):
    """The trainer of one run."""

    def list_precisions(self) -> list[str]:
        """Return the precisions that this device can resume in. New runs use the first.

        The default is a placeholder, which means that the learner chooses its precision itself.
        """
        return ["own"]

    @abstractmethod
    def train(
        self,
        run_directory: Path,
        start_record: RunStartRecord,
        step_count: int,
        on_progress: ProgressCallback,
    ) -> TrainingResult:
        """Train for `step_count` steps, resuming from any state in `run_directory`.

        `step_count` is 0 if the data does not fill one batch.
        """


@runtime_checkable
class CheckpointPredictor(Protocol):
    """A learner that can score a saved checkpoint on any suite, in a later job."""

    def predict(
        self, checkpoint_directory: Path, record: RunRecord, suites: Sequence[str]
    ) -> Iterator["ExampleOutputs"]:
        """Yield the checkpoint's outputs on each of the named `suites`, in order."""
