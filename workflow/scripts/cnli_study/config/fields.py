"""Field types and validators that the models of the study schema share.

Every validator in this package states the offending value in its own `ValueError`, without a
final period. `describe_errors` adds the file, the key and the period.
"""

from collections.abc import Collection
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
)

from cnli_study.domain.placebos import PLACEBO_KINDS
from cnli_study.domain.selections import SELECTIONS
from cnli_study.domain.tasks import (
    JSON_FIELDS_COLUMN,
    MAX_LABELS,
    TASKS,
    Task,
    normalize_label_spelling,
)
from cnli_study.stats.metrics import METRICS

T = TypeVar("T")
UNLABELLED = "unlabelled"
_RESERVED_COLUMNS = (
    "id",
    "label",
    "group",
    "role",
    "edited_side",
    "edit_size",
    "pair",
    "finding",
    JSON_FIELDS_COLUMN,
)
_MAX_INPUTS = 1_000


def ensure_list(value: object) -> list[object]:
    """Return `value` if it is a list, and otherwise a list that holds only `value`."""
    return value if isinstance(value, list) else [value]


def _check_unique[Item](values: list[Item]) -> list[Item]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"values must be unique; {value} is listed twice")
    return values


def _check_choice(value: str, choices: Collection[str]) -> str:
    if value not in choices:
        *leading, last = (f"'{choice}'" for choice in choices)
        raise ValueError(f"must be {', '.join(leading)} or {last}; got {value!r}")
    return value


def _parse_names(value: object, key: str, min_count: int, max_count: int) -> tuple[str, ...]:
    """Return the stripped names under the task's `key`, which must differ after normalization."""
    items = ensure_list(value)
    for item in items:
        if not (isinstance(item, str | int | float) and str(item).strip()):
            raise ValueError(
                f"`{key}` must be a list of non-empty names; got the item {item!r}. Quote a name "
                "that YAML would otherwise interpret, such as null"
            )
    if not min_count <= len(items) <= max_count:
        expected = "1 name" if max_count == 1 else f"{min_count} to {max_count:,} names"
        raise ValueError(f"`{key}` must have {expected}; got {len(items):,}")
    names = tuple(str(item).strip() for item in items)
    _check_unique([normalize_label_spelling(name) for name in names])
    return names


def validate_task(value: object) -> Task:
    """Convert the value of the `task` key to a `Task`.

    Args:
        value: A `Task`, the name of a built-in task, or a mapping with `inputs` and either
            `labels` or `target`.

    Raises:
        ValueError: If `value` has none of these forms, or has an invalid or reserved name.
    """
    if isinstance(value, Task):
        return value
    if isinstance(value, str) and normalize_label_spelling(value) in TASKS:
        return TASKS[normalize_label_spelling(value)]
    if not isinstance(value, dict) or value.keys() not in (
        {"inputs", "labels"},
        {"inputs", "target"},
    ):
        raise ValueError(
            f"invalid task {value!r}; expected {', '.join(TASKS)}, "
            "{inputs: [COLUMNS], labels: [NAMES]} or {inputs: [COLUMNS], target: COLUMN}"
        )
    if "target" in value:
        (target,) = _parse_names(value["target"], "target", 1, 1)
        task = Task(_parse_names(value["inputs"], "inputs", 1, _MAX_INPUTS), (), target)
        _check_unique([normalize_label_spelling(column) for column in (*task.inputs, target)])
    else:
        inputs = _parse_names(value["inputs"], "inputs", 1, 2)
        task = Task(inputs, _parse_names(value["labels"], "labels", 2, MAX_LABELS))
    columns = [*task.inputs, *filter(None, {task.target} - {"label"})]
    reserved_columns = (column for column in columns if column.lower() in _RESERVED_COLUMNS)
    for name in (*reserved_columns, *{UNLABELLED} & {*task.labels}):
        raise ValueError(
            f"the name `{name}` is reserved. Use another name, and map it with `columns` or "
            "`labels` in each corpus"
        )
    return task


def _check_selection_metric(name: str) -> str:
    """Require a metric that a run can compute from its logits and the gold labels alone."""
    choices = [
        choice
        for choice, metric in METRICS.items()
        if not (metric.is_group_level or metric.is_prior_matched)
    ]
    return _check_choice(name, choices)


# A list, which a study file may abbreviate to its single item.
OneOrMany = Annotated[list[T], BeforeValidator(ensure_list)]
# The same, but non-empty and without duplicates.
UniqueList = Annotated[OneOrMany[T], Field(min_length=1), AfterValidator(_check_unique)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Proportion = Annotated[float, Field(gt=0, le=1)]
SelectionMetricName = Annotated[str, AfterValidator(_check_selection_metric)]
SelectionName = Annotated[str, AfterValidator(lambda name: _check_choice(name, SELECTIONS))]
PlaceboName = Annotated[str, AfterValidator(lambda name: _check_choice(name, PLACEBO_KINDS))]
TaskField = Annotated[Task, PlainValidator(validate_task), PlainSerializer(Task.to_json)]


class StrictModel(BaseModel):
    """Base class of the schema's models, which rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
