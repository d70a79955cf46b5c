"""The schema of a resolved study. config.yaml documents the top-level keys and their defaults."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cnli_study.base.files import Json
from cnli_study.config.arm import Arm
from cnli_study.config.corpus import Corpus
from cnli_study.config.fields import (
    Name,
    OneOrMany,
    Seed,
    SelectionMetricName,
    SelectionName,
    Sha256,
    StrictModel,
    TaskField,
    UniqueList,
)
from cnli_study.config.metric_entries import MetricEntry
from cnli_study.domain.outcomes import AVERAGE_SUITE
from cnli_study.domain.selections import get_primary_selection
from cnli_study.domain.tasks import NLI
from cnli_study.learners.kind import LearnerKind
from cnli_study.learners.registry import DEFAULT_KIND, get_learner_kind, infer_kind_name
from cnli_study.stats.metrics import Metric, MetricInput, get_metric

Tracker = Literal[
    "tensorboard", "wandb", "mlflow", "comet_ml", "aim", "clearml", "dvclive", "swanlab", "trackio"
]


def _check_increasing(values: list[int]) -> list[int]:
    if values != sorted(set(values)):
        raise ValueError(f"must be strictly increasing; got {values}")
    return values


def _inject_task(entry: Any, task: object) -> Any:
    """Return a copy of the nested value `entry` with `task` set in every corpus."""
    if isinstance(entry, list):
        return [_inject_task(item, task) for item in entry]
    if not isinstance(entry, dict):
        return entry
    if entry.keys() & {"files", "synthetic"}:
        return {**entry, "task": task, "seeds": _inject_task(entry.get("seeds"), task)}
    return {key: _inject_task(value, task) for key, value in entry.items()}


def derive_model_name(model: str) -> str:
    """Return the last component of a Hub id or path, sanitized for use as a directory name."""
    base_name = (model.rpartition("@")[0] or model).rstrip("/").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]", "_", base_name).lstrip("_.-")[:64] or "model"


class CommandFile(StrictModel):
    """A file that an external command depends on, and whose checksum is in its fingerprint."""

    # The path as written in the study file.
    name: str
    path: str
    sha256: Sha256


class DiscoveredFile(CommandFile):
    """A file that a command names or imports, and that is not in its fingerprint."""

    is_source: bool


class ModelEntry(StrictModel):
    """One entry of `models`. An unset hyperparameter defaults to the study's top-level value."""

    name: Name
    kind: str = DEFAULT_KIND
    # A pretrained model, or else KIND:FINGERPRINT.
    model: Annotated[str, Field(min_length=1)]
    # The settings of a kind that a plug-in provides.
    options: Json = {}
    lora: NonNegativeInt | None = None
    learning_rates: UniqueList[PositiveFloat] | None = None
    batch_sizes: UniqueList[PositiveInt] | None = None
    # The argv of an external program that trains and predicts.
    command: list[str] = []
    files: list[CommandFile] = []
    # Loading a study computes these, and replaces any value that the study file gives.
    dependencies: list[DiscoveredFile] = []
    # The command's working directory. It is machine-specific, so it is never serialized.
    folder: str = Field(default="", exclude=True)
    gpu: bool = False
    memory_mb: PositiveInt | None = None
    minutes: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, entry: Any) -> Any:
        return {**entry, "kind": infer_kind_name(entry)} if isinstance(entry, dict) else entry

    @model_validator(mode="after")
    def _check_applicable_keys(self) -> Self:
        """Reject the keys that only other kinds of learner use."""
        for key in ("options", "lora", "command", "files", "gpu", "memory_mb", "minutes"):
            if getattr(self, key) and key not in self.learner_kind.entry_keys:
                raise ValueError(
                    f"`{key}` has no effect with `kind: {self.kind}`; model `{self.name}` sets it. "
                    f"Remove `{key}`"
                )
        return self

    @property
    def learner_kind(self) -> LearnerKind:
        """The registered kind that `kind` names."""
        return get_learner_kind(self.kind)


class Suite(StrictModel):
    """One entry of `suites`: a test set, with its metrics and slices."""

    model_config = ConfigDict(serialize_by_alias=True)

    name: Name
    title: str | None = None
    data: Corpus
    # The corpus from which the four perturbed stress test categories are generated.
    perturb: Corpus | None = None
    metric_entries: UniqueList[MetricEntry] = Field([MetricEntry(name="accuracy")], alias="metrics")
    # The label that `auroc`, `recall` and `false_positive_rate` are about.
    positive: str | None = None
    # Columns whose values define slices. `a+b` slices by the combinations of two columns.
    slices: OneOrMany[str] = []
    overall: bool = True
    sample: PositiveInt | None = None
    sample_per: str | None = None
    figure: Name | None = None

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        """Require something to score, and metrics and slices that are valid for the task."""
        if not (self.overall or self.slices):
            raise ValueError(f"`overall: false` requires `slices`; suite `{self.name}` has none")
        if self.perturb and self.perturb.task.inputs != NLI.inputs:
            raise ValueError(
                f"`perturb` generates NLI stress tests and requires the inputs {list(NLI.inputs)}; "
                f"got a `task` with the inputs {list(self.perturb.task.inputs)}"
            )
        self._check_metrics()
        if input_columns := {*self.data.task.inputs} & {*self.slice_columns}:
            raise ValueError(
                f"`slices` must not name an input column of the task; got `{input_columns.pop()}`"
            )
        return self

    def _check_metrics(self) -> None:
        task = self.data.task
        if len(self.metrics) < len(self.metric_entries):
            raise ValueError(f"`metrics` of suite `{self.name}` lists a metric twice")
        if self.positive is not None:
            if not (task.labels and (label := task.parse_label(self.positive))):
                raise ValueError(f"`positive` must be a label of the task; got `{self.positive}`")
            self.positive = label
        for name, metric in self.metrics.items():
            if task.target and metric.input is not MetricInput.SCORES:
                raise ValueError(
                    f"`metrics` must name scores in a task with a `target`; got the built-in "
                    f"metric `{name}`, which needs labels. Give the score another name"
                )
            if metric.scored_class is not None and self.positive is None:
                raise ValueError(f"`{name}` requires `positive`, the label that it is about")
            if metric.uses_slices and not self.slices:
                raise ValueError(f"`{name}` requires `slices`; suite `{self.name}` has none")

    @property
    def metrics(self) -> dict[str, Metric]:
        """The suite's metrics by name, in order."""
        return {entry.name: entry.metric for entry in self.metric_entries}

    def list_metrics(self, metric_input: MetricInput) -> list[str]:
        """Return the names of the metrics that read `metric_input`."""
        return [name for name, metric in self.metrics.items() if metric.input is metric_input]

    @property
    def uses_example_scores(self) -> bool:
        """Whether the suite is evaluated only on per-example scores, and on no predicted label."""
        return self.list_metrics(MetricInput.SCORES) == list(self.metrics)

    @property
    def needs_logits(self) -> bool:
        """Whether one of the metrics is computed from logits."""
        return any(metric.needs_logits for metric in self.metrics.values())

    @property
    def positive_code(self) -> int | None:
        """The index of `positive` in the task's `all_labels`, or None if it is not set."""
        return self.data.task.all_labels.index(self.positive) if self.positive else None

    @property
    def slice_columns(self) -> list[str]:
        """The columns that `slices` names, with each `a+b` split into its two columns."""
        return [column for spec in self.slices for column in spec.split("+")]


def get_common_metrics(suites: Sequence[Suite]) -> list[str]:
    """Return the metrics that all `suites` have, in the first suite's order."""
    return [name for name in suites[0].metrics if all(name in suite.metrics for suite in suites)]


class Contrast(StrictModel):
    """A comparison of `arm` with `baseline`."""

    arm: Name
    baseline: Name


class Endpoint(Contrast):
    """A contrast on one slice of one suite."""

    suite: Name
    slice: str = "all"


class Sweep(Contrast):
    """A contrast that is repeated at several fractions of the training data."""

    fractions: UniqueList[Annotated[float, Field(ge=0.001, lt=1)]]

    def get_arm_name(self, name: str, fraction: float) -> str:
        """Return the name of the arm that trains on `fraction` of the data of the arm `name`."""
        return name if fraction == 1 else f"{name}_{fraction * 100:g}pct"


class Ratio(Contrast):
    """The claimed range of the ratio of two arms' distinct n-gram counts, for each order in `n`."""

    n: UniqueList[Annotated[int, Field(ge=1, le=4)]]
    low: PositiveFloat
    high: PositiveFloat


class Claim(StrictModel):
    """One entry of `claims`: a statement, and the test that checks it against the results."""

    text: str
    test: Literal["no_better", "better", "worse", "mostly_alike", "below", "ngram_ratios"]
    arm: Name | None = None
    baselines: OneOrMany[Name] = []
    # The slices that the claim is tested on, each written `suite/slice`.
    on: OneOrMany[Annotated[str, Field(pattern=r"^[^/]+/.+$")]] = []
    threshold: float | None = None
    ratios: list[Ratio] = []

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        keys_by_test = {"below": ["on", "threshold"], "ngram_ratios": ["ratios"]}
        required_keys = keys_by_test.get(self.test, ["arm", "baselines", "on"])
        if missing_keys := [key for key in required_keys if getattr(self, key) in (None, [])]:
            raise ValueError(f"`test: {self.test}` requires `{missing_keys[0]}`, which is not set")
        return self

    @property
    def contrasts(self) -> list[Contrast]:
        """The contrasts of `arm` with each of `baselines`."""
        return [Contrast(arm=self.arm, baseline=name) for name in self.baselines if self.arm]

    @property
    def arms(self) -> set[str]:
        """The names of the arms in the claim's contrasts and ratios."""
        pairs = [*self.contrasts, *self.ratios]
        return {name for pair in pairs for name in (pair.arm, pair.baseline)}


class Experiment(StrictModel):
    """The settings that results depend on.

    A field has a default here only if a stored study may lack it.
    """

    format_version: Annotated[int, Field(ge=1, le=1)]
    study: Name
    task: TaskField = NLI
    model: Annotated[str, Field(min_length=1)]
    models: list[ModelEntry] = []
    lora: NonNegativeInt = 0
    trust_remote_code: bool
    allow_pickle: bool
    arms: Annotated[list[Arm], Field(min_length=1)]
    suites: Annotated[list[Suite], Field(min_length=1)]
    data_seed: Seed
    allow_leakage: bool

    search: Literal["random", "grid"]
    trials: Annotated[int, Field(ge=1, le=10_000)]
    seed: Seed
    grid_seeds: UniqueList[Seed]
    learning_rates: UniqueList[PositiveFloat]
    batch_sizes: UniqueList[PositiveInt]
    epochs: PositiveInt
    warmup: Annotated[float, Field(ge=0, le=1)]
    weight_decay: Annotated[float, Field(ge=0)]
    clip_norm: PositiveFloat
    max_length: Annotated[int, Field(ge=8)]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    validate_every: PositiveInt
    patience: PositiveInt
    selection: UniqueList[SelectionName]
    selection_metric: SelectionMetricName = "accuracy"
    select_on: OneOrMany[Name]
    selection_rows: PositiveInt

    contrasts: list[Contrast]
    primary: Endpoint | None
    average: OneOrMany[Name] = []
    margin: PositiveFloat
    margin_r3: Annotated[float, Field(gt=0, lt=1)]
    resamples: Annotated[int, Field(ge=100, le=20_000)]
    claims: list[Claim]
    sweep: Sweep | None
    quote_examples: bool
    partial: bool
    estimator: Literal["median", "mean"] = "median"
    looks: Annotated[
        OneOrMany[Annotated[int, Field(ge=3, le=10_000)]], AfterValidator(_check_increasing)
    ] = []
    # The lines of the Matplotlib style file, inlined so that the settings are self-contained.
    figure_style: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _propagate_task(cls, settings: Any) -> Any:
        """Copy the study's task into every corpus, whose validators depend on it."""
        sections = {key: settings[key] for key in ("arms", "suites") if key in settings}
        return {**settings, **_inject_task(sections, settings.get("task", NLI))}

    @model_validator(mode="before")
    @classmethod
    def _expand_primary_suites(cls, settings: Any) -> Any:
        """Expand a list in `primary.suite` to `average`, or unwrap it if it has one suite."""
        primary = settings.get("primary")
        if not (isinstance(primary, dict) and isinstance(suites := primary.get("suite"), list)):
            return settings
        if len(suites) < 2:
            return {**settings, "primary": primary | {"suite": next(iter(suites), None)}}
        return {**settings, "average": suites, "primary": primary | {"suite": AVERAGE_SUITE}}

    @property
    def primary_selection(self) -> str:
        """The checkpoint selection that the primary hypothesis and the main results use."""
        return get_primary_selection(self.selection)

    def with_model(self, entry: ModelEntry) -> Self:
        """Return a single-model copy of the study, with the model and overrides of `entry`."""
        overrides = entry.model_dump(include=set(Experiment.model_fields), exclude_none=True)
        if not entry.learner_kind.saves_checkpoints:
            overrides["selection"] = ["in_domain"]
        if "lora" not in entry.learner_kind.entry_keys:
            overrides["lora"] = 0
        return self.model_copy(update={**overrides, "models": []})

    @property
    def model_entries(self) -> dict[str, ModelEntry]:
        """The entries of `models` by name, or else one entry for the top-level `model`."""
        entries = self.models or [ModelEntry(name=derive_model_name(self.model), model=self.model)]
        return {entry.name: entry for entry in entries}

    @property
    def studies_by_model(self) -> dict[str, Self]:
        """A mapping from each model's name to the single-model study for that model."""
        studies = {entry.name: self.with_model(entry) for entry in self.models}
        return studies or {derive_model_name(self.model): self}

    @property
    def corpora(self) -> list[Corpus]:
        """Every corpus that the study reads, including each one's corpus of original examples."""
        corpora = [corpus for arm in self.arms for corpus in (*arm.corpora, *arm.exclude)]
        corpora += [
            corpus for suite in self.suites for corpus in (suite.data, suite.perturb) if corpus
        ]
        return [corpus for parent in corpora for corpus in (parent, parent.seeds) if corpus]

    def dump_settings(self) -> Json:
        """Return the non-default experiment settings, excluding execution settings."""
        return self.model_dump(include=set(Experiment.model_fields), exclude_defaults=True)

    @property
    def uses_example_scores(self) -> bool:
        """Whether every suite is evaluated on per-example scores instead of predicted labels."""
        return all(suite.uses_example_scores for suite in self.suites)

    @property
    def is_synthetic(self) -> bool:
        """Whether any corpus is synthetic."""
        return any(corpus.synthetic for corpus in self.corpora)

    @property
    def arm_titles(self) -> dict[str, str]:
        """A mapping from each arm's name to its display title, which defaults to the name."""
        return {arm.name: arm.title or arm.name for arm in self.arms}

    @property
    def suite_names(self) -> list[str]:
        """The values of the result tables' `suite` column, including the average if it is set."""
        return [suite.name for suite in self.suites] + ([AVERAGE_SUITE] if self.average else [])

    def get_suite(self, name: str) -> Suite:
        """Return the suite called `name`, which must exist."""
        return next(suite for suite in self.suites if suite.name == name)

    def get_member_suites(self, name: str) -> list[Suite]:
        """Return the averaged suites if `name` is the average, and otherwise just that suite."""
        return list(
            map(self.get_suite, self.average if name == AVERAGE_SUITE and self.average else [name])
        )

    def get_metric(self, name: str) -> Metric:
        """Return the metric `name`, which has the same direction in every suite."""
        entries = (entry for suite in self.suites for entry in suite.metric_entries)
        return next((entry.metric for entry in entries if entry.name == name), get_metric(name))

    def get_margin(self, metric: str, suite_name: str) -> float:
        """Return the equivalence margin of `metric` on a suite or an average, in its units.

        It is that of the first entry in `metrics` that sets one, or else the study's.
        """
        suites = self.get_member_suites(suite_name) if suite_name in self.suite_names else []
        entries = (entry for suite in suites for entry in suite.metric_entries)
        margins = (entry.margin for entry in entries if entry.name == metric and entry.margin)
        return next(margins, None) or float(getattr(self, get_metric(metric).margin_key))

    @property
    def selection_positive(self) -> str | None:
        """The positive label for `selection_metric`: that of the suites, if the metric uses one."""
        labels = (suite.positive for suite in self.suites if suite.positive)
        return next(labels, None) if get_metric(self.selection_metric).uses_positive else None


class TrialShard(StrictModel):
    """The value K/N of the `part` key: every Nth trial, starting at the Kth (1-based)."""

    number: int
    of: int

    @model_validator(mode="before")
    @classmethod
    def _parse_string(cls, value: object) -> object:
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(value))
        if not (match and 1 <= int(match[1]) <= int(match[2])):
            raise ValueError(f"must be K/N with K from 1 to N, as in 2/3; got {value!r}")
        return {"number": match[1], "of": match[2]}


class Study(Experiment):
    """An experiment, plus the execution settings for this machine."""

    mirror: str | None
    offline: bool
    cache: str
    keep: Literal["in_domain", "all", "none"]
    part: TrialShard | None = None
    retrain: bool = False
    device: Literal["auto", "cpu", "cuda"]
    jobs_per_gpu: PositiveInt | Literal["auto"]
    threads_per_job: NonNegativeInt
    forward: Literal["auto", "stock", "graph"]
    micro_batch: PositiveInt | None
    gradient_checkpointing: bool | None = None
    prediction_tokens: PositiveInt | None
    save_every_seconds: Annotated[float, Field(ge=0)]
    trackers: OneOrMany[Tracker] = []
