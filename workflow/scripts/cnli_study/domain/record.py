"""A run's stored metadata: start.json during training, and record.json once training ends."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from cnli_study.base.errors import DamagedFileError
from cnli_study.base.files import Json, compute_digest, read_json, write_json
from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.runs import Recipe
from cnli_study.domain.table_metadata import RunInputMetadata

START_FILE, RECORD_FILE, HISTORY_FILE = "start.json", "record.json", "history.tsv"
# The subdirectory of an attempt in which a learner may keep working files.
WORK_DIRECTORY = "command"


@dataclass(frozen=True)
class InputDigests(Serializable):
    """Digests of the contents of a run's inputs, independent of how a study declares them."""

    # The digest of the training rows, and the fingerprint of the model or learner.
    train_digest: Annotated[str, StoredAs("rows")]
    model_fingerprint: Annotated[str, StoredAs("weights")]
    # The row count that determines the step count, as a decimal string.
    row_count: Annotated[str, StoredAs("count")]

    def compute_run_key(self, recipe: Recipe) -> str:
        """Return the digest that identifies a run and names its directory in the store."""
        return compute_digest(self.to_json(), recipe.identity)


@dataclass(frozen=True)
class ValidationSet(Serializable):
    """The identity of the validation rows on which a selection rule compares checkpoints."""

    # The digest of the rows. It is None for a rule that selects the last step.
    row_digest: Annotated[str | None, StoredAs("rows")]
    # Whether the rows had the legacy stress text. If so, the digest covers only ids and labels.
    has_legacy_text: Annotated[bool, StoredAs("earlier_text")] = False


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ValidationSet):
    """The training step that a selection rule chose, and its validation score if it has one."""

    step: Annotated[int, StoredAs("step")]
    score: Annotated[float | None, StoredAs("score")]


@dataclass(frozen=True)
class DependencyRecord(Serializable):
    """The checksums, by name, of the files that a run used besides those in its fingerprint."""

    inputs: Annotated[dict[str, str], StoredAs("inputs")] = field(default_factory=dict)
    # The files that changed while the run trained. They do not affect whether it is reused.
    presumed_outputs: Annotated[dict[str, str], StoredAs("outputs")] = field(default_factory=dict)
    # The inputs that were modified after the run finished and before their checksum was recorded.
    unverified_names: Annotated[list[str], StoredAs("unverified")] = field(default_factory=list)


@dataclass(frozen=True)
class RunStartRecord(Serializable):
    """The inputs and settings with which a run started. A resumed run must use the same."""

    input_digests: Annotated[InputDigests, StoredAs("content")]
    recipe: Annotated[Recipe, StoredAs("settings")]
    rules: Annotated[dict[str, ValidationSet], StoredAs("rules")]
    precision: Annotated[str, StoredAs("precision")]
    device: Annotated[str, StoredAs("device")]

    @classmethod
    def read(cls, attempt_directory: Path) -> Self:
        """Read start.json from `attempt_directory`."""
        return cls.from_json(read_json(attempt_directory / START_FILE))

    def write(self, attempt_directory: Path) -> None:
        """Write start.json to `attempt_directory` atomically."""
        write_json(attempt_directory / START_FILE, self.to_json())

    @property
    def state_file(self) -> str:
        """The name of the file that stores the run's resume state."""
        return f"resume.{self.precision}.pt"


@dataclass(frozen=True)
class RunRecord(Serializable):
    """The inputs, settings, selected checkpoints and environment of a finished run."""

    input_digests: Annotated[InputDigests, StoredAs("content")]
    recipe: Annotated[Recipe, StoredAs("settings")]
    # The contents of the model's source.json.
    model: Annotated[ModelSource, StoredAs("model")]
    # The checksum and metadata of the token file, for `train` and for each rule that validates.
    inputs: Annotated[dict[str, RunInputMetadata], StoredAs("inputs")]
    checkpoints: Annotated[dict[str, Checkpoint], StoredAs("checkpoints")]
    step_count: Annotated[int, StoredAs("steps")]
    diverged: Annotated[bool, StoredAs("diverged")]
    # The implementation of the forward pass, or the name of a kind that has only one.
    forward: Annotated[str, StoredAs("forward")]
    execution: Annotated[Json, StoredAs("execution")]
    device: Annotated[str, StoredAs("device")]
    precision: Annotated[str, StoredAs("precision")]
    threads: Annotated[int, StoredAs("threads")]
    versions: Annotated[dict[str, str], StoredAs("versions")]
    seconds: Annotated[float, StoredAs("seconds")]
    # The steps at which training was resumed.
    resumed_at: Annotated[list[int], StoredAs("resumed_at")]
    # The time at which training ended, in ISO 8601 format.
    finish_time: Annotated[str, StoredAs("finished")]
    imported: Annotated[bool, StoredAs("imported")] = False
    # It is None if the run's dependencies were not recorded.
    dependencies: Annotated[DependencyRecord | None, StoredAs("dependencies")] = None

    @classmethod
    def read(cls, attempt_directory: Path) -> Self:
        """Read record.json from `attempt_directory`. Raise `DamagedFileError` if it is invalid."""
        try:
            return cls.from_json(read_json(attempt_directory / RECORD_FILE))
        except (KeyError, TypeError, AttributeError) as error:
            raise DamagedFileError(attempt_directory / RECORD_FILE) from error

    def write(self, attempt_directory: Path) -> None:
        """Write record.json to `attempt_directory` atomically, which marks the run as finished."""
        write_json(attempt_directory / RECORD_FILE, self.to_json())

    @property
    def key(self) -> str:
        """The digest that identifies the run and names its directory in the store."""
        return self.input_digests.compute_run_key(self.recipe)

    @property
    def training_id(self) -> tuple[object, ...]:
        """A value shared only by copies of one training, whose weights and predictions agree."""
        steps_and_scores = sorted(
            (checkpoint.step, str(checkpoint.score)) for checkpoint in self.checkpoints.values()
        )
        return self.key, self.finish_time, self.seconds, *steps_and_scores


def get_checkpoint_directory(attempt_directory: Path, step: int) -> Path:
    """Return the directory for the weights at `step`. It may not exist."""
    return attempt_directory / "checkpoints" / f"step-{step:d}"
