"""The base class that declares everything the workflow needs to know about a kind of learner.

Planning and training jobs both load a kind, so its module imports heavy libraries and the
configuration schema only inside the methods that use them.
"""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_digest, compute_sha256
from cnli_study.domain.job_specs import TokenizeSpec
from cnli_study.domain.learner import Learner
from cnli_study.domain.record import RunRecord
from cnli_study.domain.runs import Execution, LearnerSpec, RunSpec

if TYPE_CHECKING:
    from cnli_study.config.schema import Experiment, ModelEntry

_DEFAULT_MINUTES, _DEFAULT_MEMORY_MB = 240, 8_000


class Workload(NamedTuple):
    """One job of a run, as the input of a resource estimate."""

    entry: "ModelEntry"
    run: RunSpec
    # The size of the pretrained model, if the kind uses one.
    parameter_count: int
    # False for the run's `evaluate` job.
    is_training: bool
    uses_gpu: bool


class DiskUsage(NamedTuple):
    """The size of one checkpoint, and of the resume state of a running job."""

    checkpoint_bytes: float = 0
    state_bytes: float = 0


class TrainingSummary(NamedTuple):
    """One model's finished runs, with the phrases that every methods text needs."""

    study: "Experiment"
    records: list[RunRecord]
    # The phrases complete "We trained models {task}, in {run_counts}".
    task: str
    run_counts: str
    # Each lists the distinct values among the runs, as in "32 or 64".
    step_counts: str
    batch_sizes: str
    learning_rates: str


@dataclass(frozen=True)
class LearnerKind(ABC):
    """A kind of learner. A subclass must define `create_learner`, and may override the rest.

    The defaults describe a learner that receives untokenized rows, selects its checkpoint itself,
    and returns its outputs on every suite from `train`.
    """

    name: str

    # What sentences of the report call the learner.
    noun: ClassVar[str] = "learner"
    # The keys of a `models` entry that apply to this kind, besides those that all kinds have.
    entry_keys: ClassVar[tuple[str, ...]] = ("options", "gpu", "memory_mb", "minutes")
    # The type that pydantic validates `options` as. A study file's untyped values are strings.
    options_type: ClassVar[Any] = Json
    # The study's settings that the learner reads from its recipe, besides the trial's.
    recipe_keys: ClassVar[frozenset[str]] = frozenset({"epochs"})
    # Whether `model` names a pretrained model, which is then fetched and identifies the learner.
    uses_pretrained_model: ClassVar[bool] = False
    # Whether the learner tracks the study's selection rules and is a `CheckpointPredictor`.
    # Otherwise its outputs count as `in_domain`, and a new suite trains it again.
    saves_checkpoints: ClassVar[bool] = False
    # Whether it can learn a free `target` and give per-example scores.
    supports_scores: ClassVar[bool] = True
    # The modules that its jobs import, which the fork server loads once for all of them.
    preload_modules: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def create_learner(self, run: RunSpec, execution: Execution) -> Learner:
        """Return the learner of one run. Any GPU has been claimed before this call."""

    def expand_entry(self, entry: Json, base_directory: Path) -> Json:
        """Return an entry of `models` with its `name`, and with `model` set to KIND:FINGERPRINT.

        The fingerprint is part of the run key. By default it covers `options` and the source file
        of this class, so a kind whose results depend on other files overrides this method.
        Relative paths are resolved against `base_directory`.
        """
        source_checksum = compute_sha256(Path(inspect.getfile(type(self))))
        options = self._parse_options(entry.get("options", {}))
        model = f"{self.name}:{compute_digest(self.name, options, source_checksum)}"
        return {"name": self.name, **entry, "options": options, "model": model}

    def _parse_options(self, options: object) -> object:
        """Return `options` as JSON values of `options_type`, or raise `StudyError`."""
        from pydantic import TypeAdapter, ValidationError

        adapter = TypeAdapter(self.options_type)
        try:
            return adapter.dump_python(adapter.validate_python(options), mode="json")
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, ("options", *problem["loc"])))
            raise StudyError(f"`{key}`: {problem['msg']}; got {problem['input']!r}.") from error

    def build_spec(self, entry: "ModelEntry") -> LearnerSpec:
        """Return what a job needs to identify and create the learner of an expanded entry."""
        return LearnerSpec(self.name, entry.model.partition(":")[2], entry.options)

    def check_environment(self, learner: LearnerSpec) -> None:  # noqa: B027
        """Raise `StudyError` if `learner` cannot start on this machine, before any job runs."""

    def prepare_inputs(self, spec: TokenizeSpec) -> None:
        """Write the file that the learner reads in place of the table `spec["table"]`."""
        from cnli_study.data.model_inputs import run_model_inputs_job

        run_model_inputs_job(spec)

    def uses_gpu(self, entry: "ModelEntry") -> bool:
        """Return whether the entry's jobs get a GPU where one is available."""
        return entry.gpu

    def estimate_minutes(self, workload: Workload, row_equivalents: float) -> float:
        """Return the first time limit for as much work as training on `row_equivalents` rows."""
        return workload.entry.minutes or _DEFAULT_MINUTES

    def estimate_memory_mb(self, workload: Workload) -> float:
        """Return a first attempt's request for host memory."""
        return workload.entry.memory_mb or _DEFAULT_MEMORY_MB

    def estimate_disk_usage(self, workload: Workload) -> DiskUsage:
        """Return the disk space that a run takes besides its outputs."""
        return DiskUsage()

    def describe_training(self, summary: TrainingSummary) -> list[str]:
        """Return the sentences of methods.md that say how the runs were trained."""
        source = summary.records[0].model
        return [
            f"We trained models with the {self.noun} {source['model']} (fingerprint "
            f"{source['revision']}) {summary.task}, in {summary.run_counts} It received a random "
            f"seed, {summary.step_counts} steps, batch size {summary.batch_sizes} and learning "
            f"rate {summary.learning_rates}; how it used them is not recorded."
        ]
