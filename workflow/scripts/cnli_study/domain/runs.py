"""The name and specification of a run.

These are plain dataclasses, because GPU images often lack pydantic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from cnli_study.base.files import Json
from cnli_study.base.serialization import Serializable, StoredAs
from cnli_study.domain.selections import get_primary_selection
from cnli_study.domain.tasks import Task

# Increment this when the same settings and data would produce different weights, other than
# through rounding or random streams. Every run is then retrained.
RECIPE_VERSION = 1
# The number of hexadecimal digits in the checksum of a `Dependency`.
CHECKSUM_LENGTH = 16


@dataclass(frozen=True)
class Trial:
    """A learning rate, batch size and random seed, which all arms share so that runs are paired."""

    lr: float
    batch_size: int
    seed: int

    @property
    def name(self) -> str:
        """The trial's directory name, such as `lr2e-05_bs32_seed1`."""
        return f"lr{self.lr!r}_bs{self.batch_size}_seed{self.seed}".replace("+", "")


@dataclass(frozen=True)
class RunName:
    """The model, arm, training set and trial of a run in a study. None affects the run key."""

    model: str
    arm: str
    train_set: str
    trial: Trial
    # The zero-based index of `trial` among the model's trials.
    trial_index: int


@dataclass(frozen=True)
class Recipe(Serializable):
    """The settings that determine a run's weights.

    A stored run that lacks a setting was trained with the default given here. A default must
    therefore never change, and a new setting's default must reproduce the previous behaviour.
    """

    lr: Annotated[float, StoredAs("lr")]
    batch_size: Annotated[int, StoredAs("batch_size")]
    seed: Annotated[int, StoredAs("seed")]
    labels: Annotated[tuple[str, ...], StoredAs("labels")]
    epochs: Annotated[int, StoredAs("epochs")] = 20
    warmup: Annotated[float, StoredAs("warmup")] = 0.1
    weight_decay: Annotated[float, StoredAs("weight_decay")] = 0.01
    clip_norm: Annotated[float, StoredAs("clip_norm")] = 1.0
    validate_every: Annotated[int, StoredAs("validate_every")] = 100
    patience: Annotated[int, StoredAs("patience")] = 100
    precision: Annotated[str, StoredAs("precision")] = "auto"
    version: Annotated[int, StoredAs("version")] = 1
    # The rank of the LoRA adapters. At 0, all of the model's parameters are trained.
    lora: Annotated[int, StoredAs("lora")] = 0
    selection_metric: Annotated[str, StoredAs("selection_metric")] = "accuracy"
    # The positive label of `selection_metric`, if it uses one.
    selection_positive: Annotated[str | None, StoredAs("selection_positive")] = None

    @property
    def identity(self) -> Json:
        """The non-default settings, which are hashed into the run key.

        `precision` is excluded, because `auto` accepts a run that was trained in any precision.
        """
        stored_fields = self.get_stored_fields()
        return {
            key: value
            for key, value in self.to_json().items()
            if key != "precision" and stored_fields[key].default != value
        }

    def count_steps(self, row_count: int) -> int:
        """Return the number of optimizer steps in `epochs` passes over `row_count` rows."""
        return row_count * self.epochs // self.batch_size


@dataclass(frozen=True)
class Execution(Serializable):
    """The settings that control how a job uses the machine. None affects the run key."""

    device: Annotated[str, StoredAs("device")] = "cpu"
    threads: Annotated[int, StoredAs("threads")] = 1
    forward: Annotated[str, StoredAs("forward")] = "auto"
    micro_batch: Annotated[int | None, StoredAs("micro_batch")] = None
    # None enables gradient checkpointing only if it is needed to fit in memory.
    gradient_checkpointing: Annotated[bool | None, StoredAs("gradient_checkpointing")] = None
    prediction_tokens: Annotated[int | None, StoredAs("prediction_tokens")] = None
    save_every_seconds: Annotated[float, StoredAs("save_every_seconds")] = 600
    jobs_per_gpu: Annotated[int, StoredAs("jobs_per_gpu")] = 1
    trust_remote_code: Annotated[bool, StoredAs("trust_remote_code")] = False
    trackers: Annotated[Sequence[str], StoredAs("trackers")] = ()


class PredictionTarget(NamedTuple):
    """One prediction file that a study requires of a run: a rule's checkpoint on a suite."""

    rule: str
    selection: str
    suite: str


class Dependency(NamedTuple):
    """A file that a learner uses, but that its fingerprint does not cover."""

    # The name is the same on every machine, unlike the path.
    name: str
    path: str
    checksum: str
    # Whether it is source code. Any other file may be one that the learner writes.
    is_source: bool


@dataclass(frozen=True)
class LearnerSpec(Serializable):
    """The kind of learner that trains a run, and the kind's own settings."""

    kind: Annotated[str, StoredAs("kind")]
    # A digest of the learner's code and options. It is None if a pretrained model identifies it.
    fingerprint: Annotated[str | None, StoredAs("fingerprint")] = None
    options: Annotated[Json, StoredAs("options")] = field(default_factory=dict)
    dependencies: Annotated[tuple[Dependency, ...], StoredAs("dependencies")] = ()
    # Whether its outputs can differ between two suites that differ only in name.
    sees_suite_names: Annotated[bool, StoredAs("sees_suite_names")] = False


@dataclass(frozen=True)
class RunSpec(Serializable):
    """The input paths and settings that a job needs to train and evaluate one run."""

    # The path results/STUDY, and the run's path TRAIN_SET/TRIAL relative to runs/.
    study_directory: Annotated[str, StoredAs("study")]
    name: Annotated[str, StoredAs("name")]
    task: Annotated[Task, StoredAs("task")]
    # The directory of the fetched model, if the learner uses one.
    model: Annotated[str, StoredAs("model")]
    recipe: Annotated[Recipe, StoredAs("recipe")]
    # A token file has the inputs as the learner reads them, which may be untokenized rows. These
    # are the token file to train on, and the table whose row count determines the step count.
    train: Annotated[str, StoredAs("train")]
    step_count_table: Annotated[str, StoredAs("paced_by")]
    # The validation token file of each selection rule. It is None for `last`.
    rules: Annotated[dict[str, str | None], StoredAs("rules")]
    # The token file of each suite.
    suites: Annotated[dict[str, str], StoredAs("suites")]
    learner: Annotated[LearnerSpec, StoredAs("learner")]

    @property
    def link(self) -> Path:
        """The path of the symlink under runs/ through which users access the run."""
        return Path(self.study_directory, "runs", self.name)

    @property
    def primary_selection(self) -> str:
        """The key in `rules` whose checkpoint gives the study's primary result."""
        return get_primary_selection(self.rules)

    @property
    def inputs(self) -> list[str]:
        """The paths of the model directory, if any, and of every file that the run reads."""
        validation_files = filter(None, self.rules.values())
        model_paths = [] if self.learner.fingerprint else [self.model]
        return [
            *model_paths,
            self.train,
            self.step_count_table,
            *validation_files,
            *self.suites.values(),
        ]

    @property
    def targets(self) -> list[PredictionTarget]:
        """Every required pair of rule and suite. A rule that validates on a suite has only that."""
        return [
            PredictionTarget(rule, selection, suite)
            for rule in self.rules
            for selection, _, validation_suite in [rule.partition("-")]
            for suite in ([validation_suite] if validation_suite else self.suites)
        ]
