"""A learner's per-example outputs on one suite, and the Parquet file that stores them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import (
    read_column_names,
    read_table,
    read_table_metadata,
    write_parquet,
)
from cnli_study.domain.tasks import Task

# The name of a score that the learner did not name.
DEFAULT_SCORE = "score"
_SCORE_PREFIX, _TEXT_COLUMN = "score_", "generated_text"


class PredictionMetadata(TypedDict, total=False):
    """The metadata of a prediction file, by stored name."""

    # The checkpoint's step and the suite's digest, which also name the file.
    step: int
    examples: str
    # The output columns that a bundle always carries.
    columns: list[str]
    finite: bool
    # The numbers of predictions that are no label, and of inputs that were truncated.
    non_answers: int
    truncated: int
    # The built-in trainer adds these.
    seconds: float
    device: str
    precision: str
    threads: int
    versions: dict[str, str]
    merged_adapters: bool
    # Migration adds these to the files of earlier releases.
    batch_dependent: bool
    earlier_text: bool


@dataclass(frozen=True)
class ExampleOutputs:
    """The outputs of one run on each example of one suite, in the suite's row order."""

    # Indexes into `task.all_labels`, with shape [rows]. An output that is no label has the index
    # `len(task.all_labels)`, and counts as wrong.
    predictions: NDArray[np.integer] | None = None
    # Shape [rows, labels], in the order of `task.labels`.
    logits: NDArray[np.floating] | None = None
    # An array of shape [rows] for each score name.
    scores: Mapping[str, NDArray[np.floating]] = field(default_factory=dict)
    generated_texts: list[str] | None = None
    # Facts about how the outputs were computed, which are stored with them.
    metadata: PredictionMetadata = field(default_factory=PredictionMetadata)

    @property
    def is_finite(self) -> bool:
        """Whether every logit and score is finite, and `metadata` does not set `finite` to false.

        That key covers the values that are not stored, such as a prediction of NaN.
        """
        arrays = [self.logits, *self.scores.values()]
        return self.metadata.get("finite", True) and all(
            np.isfinite(array).all() for array in arrays if array is not None
        )


def is_score_column(name: str) -> bool:
    """Return whether the column `name` of a prediction file holds per-example scores."""
    return name == DEFAULT_SCORE or name.startswith(_SCORE_PREFIX)


def get_score_column(name: str) -> str:
    """Return the column of a prediction file that holds the score `name`."""
    return name if name == DEFAULT_SCORE else _SCORE_PREFIX + name


def encode_labels(labels: pa.ChunkedArray, task: Task) -> NDArray[np.integer]:
    """Return each label's index in `task.all_labels`, with shape [rows].

    A null or unknown label gets the code `len(task.all_labels)`.
    """
    indices = pc.index_in(labels, pa.array(task.all_labels)).fill_null(len(task.all_labels))
    codes: NDArray[np.integer] = indices.to_numpy().astype(np.int16)
    return codes


def write_outputs(
    path: Path, outputs: ExampleOutputs, suite_path: Path, task: Task, metadata: PredictionMetadata
) -> None:
    """Write `outputs` to `path`, beside the ids and labels of the input file `suite_path`.

    Raises:
        StudyError: If an output does not have one value for each row of the suite, or a
            prediction is out of range.
    """
    table, invalid_count = read_table(suite_path, ["id", "label"]), 0
    columns: dict[str, pa.Array] = {}
    if outputs.predictions is not None:
        if not np.isin(outputs.predictions, range(len(task.all_labels) + 1)).all():
            raise StudyError(
                "The learner returned `predictions` that are not label indexes; expected 0 to "
                f"{len(task.all_labels) - 1}, or {len(task.all_labels)} for no label."
            )
        columns["prediction"] = pa.array([*task.all_labels, None]).take(outputs.predictions)
        invalid_count = columns["prediction"].null_count
    for name, scores in outputs.scores.items():
        columns[get_score_column(name)] = pa.array(scores)
    # A bundle always carries the columns so far. It carries logits if a metric needs them.
    summary: PredictionMetadata = {
        "columns": list(columns),
        "finite": outputs.is_finite,
        "non_answers": invalid_count,
        "truncated": read_table_metadata(suite_path)["truncated"],
    }
    if outputs.logits is not None:
        columns |= dict(zip(task.logit_columns, map(pa.array, outputs.logits.T), strict=True))
    if outputs.generated_texts is not None:
        columns[_TEXT_COLUMN] = pa.array(outputs.generated_texts, pa.string())
    for name, values in columns.items():
        if len(values) != len(table):
            raise StudyError(
                f"The learner returned {len(values):,} values of `{name}`; expected "
                f"{len(table):,}, one for each row of the suite."
            )
        table = table.append_column(name, values)
    write_parquet(path, table, summary | outputs.metadata | metadata)


def read_prediction_metadata(path: Path) -> PredictionMetadata:
    """Return a prediction file's metadata. Raise `StudyError` if it is missing or damaged."""
    return cast(PredictionMetadata, read_table_metadata(path))


def read_outputs(path: Path, task: Task, *, with_logits: bool = True) -> ExampleOutputs:
    """Return the outputs that `path` holds. Raise `StudyError` if it is missing or damaged."""
    skipped_names = {"id", "label", *(() if with_logits else task.logit_columns)}
    table = read_table(
        path, [name for name in read_column_names(path) if name not in skipped_names]
    )
    names = set(table.column_names)
    has_logits = task.labels and names >= {*task.logit_columns}
    return ExampleOutputs(
        predictions=encode_labels(table["prediction"], task) if "prediction" in names else None,
        logits=np.array(table.select(task.logit_columns).columns).T if has_logits else None,
        scores={
            name.removeprefix(_SCORE_PREFIX): table[name].to_numpy()
            for name in table.column_names
            if is_score_column(name)
        },
        generated_texts=table[_TEXT_COLUMN].to_pylist() if _TEXT_COLUMN in names else None,
        metadata=read_prediction_metadata(path),
    )
