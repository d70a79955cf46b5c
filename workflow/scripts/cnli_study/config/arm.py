"""The schema of an arm, which is one kind of training data."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    model_validator,
)

from cnli_study.config.corpus import Condition, Corpus
from cnli_study.config.fields import (
    Name,
    OneOrMany,
    PlaceboName,
    Proportion,
    Seed,
    StrictModel,
)

# The keys that control how a pool is subsampled.
POOL_KEYS = ("draws", "unit", "exclude", "max_words", "max_characters")


def _check_subsample_count(value: object) -> object:
    if value != "per_trial" and not (str(value).isdecimal() and 1 <= int(str(value)) <= 1000):
        raise ValueError(f"must be an integer from 1 to 1000, or per_trial; got {value!r}")
    return value


class RelativeSize(StrictModel):
    """A training set size of `times` the row count of another arm, excluding that arm's base."""

    arm: Name
    times: Annotated[float, Field(gt=0, le=1_000)] = 1


def _parse_size(value: object) -> object:
    return RelativeSize.model_validate(value) if isinstance(value, dict) else value


class Placebo(StrictModel):
    """The transformation (`kind`) that derives a placebo arm from the real arm `of`."""

    kind: PlaceboName
    of: Name


class Arm(StrictModel):
    """One entry of `arms`: fixed training corpora, or subsamples of a pool."""

    name: Name
    title: str | None = None
    base: list[Corpus] = []
    train: list[Corpus] = []
    pool: Corpus | None = None
    size: Annotated[
        PositiveInt | Name | RelativeSize | None,
        Field(union_mode="left_to_right"),
        BeforeValidator(_parse_size),
    ] = None
    draws: Annotated[int | Literal["per_trial"], BeforeValidator(_check_subsample_count)] = 5
    unit: Literal["group", "row"] = "group"
    exclude: list[Corpus] = []
    control_pool: Corpus | None = None
    validation: Corpus | None = None
    validation_rows: PositiveInt | None = None
    holdout: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    # One of `all`, `seeds` (original examples only), or INPUT_edits for an input of the task.
    subset: str = "all"
    # Maps a column to the condition that an edit must satisfy to be kept.
    edits: dict[str, Condition] = {}
    # Each item adds an arm that has `placebo` set.
    placebos: OneOrMany[PlaceboName] = []
    placebo: Placebo | None = None
    drop: OneOrMany[Literal["same_as_seed", "conflicting_labels", "duplicates"]] = []
    max_words: PositiveInt | None = None
    max_characters: PositiveInt | None = None
    seeds_like: Name | None = None
    fraction: Proportion = 1.0
    # Either `pair`, or the name of the only input that the model receives.
    input: str = "pair"
    steps_like: Name | None = None
    seed_offset: Seed = 0

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        """Require exactly one data source, and reject keys that do not apply to it."""
        if bool(self.train) == bool(self.pool):
            raise ValueError(
                f"arm `{self.name}` must set exactly one of `train` and `pool`; got "
                f"{'both' if self.pool else 'neither'}"
            )
        if self.pool and not self.size:
            raise ValueError(
                f"`pool` requires `size` (a row count or an arm's name); arm `{self.name}` has none"
            )
        if self.pool and self.seeds_like:
            raise ValueError(
                f"`seeds_like: {self.seeds_like}` requires `train`; arm `{self.name}` has `pool`"
            )
        if self.control_pool and len(self.train) != 1:
            raise ValueError(
                f"`control_pool` requires exactly one `train` corpus; arm `{self.name}` has "
                f"{len(self.train)}"
            )
        if not (self.pool or self.control_pool or self.placebo):
            for key in POOL_KEYS:
                if getattr(self, key) != Arm.model_fields[key].default:
                    raise ValueError(
                        f"`{key}` has no effect without `pool` or `control_pool`; arm "
                        f"`{self.name}` has neither. Remove `{key}`"
                    )
        if self.subset == "seeds" and (self.edits or self.placebos):
            raise ValueError(
                f"`{'edits' if self.edits else 'placebos'}` requires edits; arm `{self.name}` has "
                "`subset: seeds`, which keeps only original examples"
            )
        return self

    @property
    def relative_size(self) -> RelativeSize | None:
        """The arm and factor that determine `size`, or None if `size` is a row count or unset."""
        size = RelativeSize(arm=self.size) if isinstance(self.size, str) else self.size
        return size if isinstance(size, RelativeSize) else None

    @property
    def is_subset(self) -> bool:
        """Whether `subset` or `edits` filters the arm's rows."""
        return self.subset != "all" or bool(self.edits)

    def is_subset_of(self, full_arm: "Arm") -> bool:
        """Return whether this arm filters the same corpora that `full_arm` uses unfiltered.

        Examples are an arm of only the original examples, and an arm with only some of the edits.
        """
        corpus_settings, full_corpus_settings = (
            [
                corpus and corpus.dump_settings({"extra"})
                for corpus in (*arm.train, arm.pool, *arm.base)
            ]
            for arm in (self, full_arm)
        )
        return self.is_subset and not full_arm.is_subset and corpus_settings == full_corpus_settings

    @property
    def corpora(self) -> list[Corpus]:
        """The corpora in `base`, `train`, `pool` and `validation`."""
        return [
            corpus for corpus in (*self.base, *self.train, self.pool, self.validation) if corpus
        ]
