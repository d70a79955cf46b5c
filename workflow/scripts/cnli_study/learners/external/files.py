"""Write an external command's input files and read its prediction files, both in JSON Lines."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.limits import check_file_size
from cnli_study.domain.outputs import DEFAULT_SCORE, ExampleOutputs
from cnli_study.domain.tasks import JSON_FIELDS_COLUMN, Task, strip_label_markup

# A larger number is read as infinite, because a sum of such numbers could overflow.
_MAX_MAGNITUDE = 1e300
_SCORES_KEY, _MAX_SCORE_COUNT = "scores", 100


def write_rows(rows: pa.Table, task: Task, path: Path) -> None:
    """Write `rows` as JSON Lines, decoding JSON fields and renaming `label` to any task target."""
    with path.open("w", encoding="utf-8") as file:
        for row in rows.to_pylist():
            json_fields = row.pop(JSON_FIELDS_COLUMN, "")
            for field_name in json.loads(json_fields) if json_fields else ():
                # An edit may have plain text in a field where its original example has a number.
                with suppress(ValueError):
                    row[field_name] = json.loads(row[field_name])
            row[task.target or "label"] = row.pop("label")
            file.write(json.dumps(row) + "\n")


def _parse_lines(path: Path) -> Iterator[tuple[str, Json]]:
    """Yield the location, for use in error messages, and the JSON object of each non-blank line."""
    if not path.is_file():
        raise StudyError(f"it wrote no {path.name} in its `out` directory")
    check_file_size(path)
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            location = f"{path.name}, line {line_number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise StudyError(
                    f"{location} is not valid JSON; expected one complete object per line"
                ) from error
            if not isinstance(row, dict) or "id" not in row:
                raise StudyError(f"{location} must be a JSON object with the key `id`")
            yield location, row


def _get_number(row: Json, key: str, location: str) -> float:
    """Return `row[key]`, which may be non-finite or quoted. Strict encoders write NaN as null."""
    if key in row and row[key] is None:
        return math.nan
    if isinstance(value := row.get(key), str):
        with suppress(ValueError):
            value = float(value)
    if not isinstance(value, int | float):
        raise StudyError(f"{location}: `{key}` must be a number; got {str(value)[:40]}")
    if abs(value) > _MAX_MAGNITUDE:
        return math.inf if value > 0 else -math.inf
    return float(value)


def _read_named_scores(lines: list[tuple[str, Json]]) -> dict[str, NDArray[np.floating]]:
    """Return the values of each name under `scores`, which every line must have."""
    for location, row in lines:
        if not isinstance(row.get(_SCORES_KEY), dict):
            raise StudyError(f"{location}: `{_SCORES_KEY}` must map names to numbers")
    names = dict.fromkeys(name for _, row in lines for name in row[_SCORES_KEY])
    if len(names) > _MAX_SCORE_COUNT:
        raise StudyError(f"it wrote {len(names):,} score names; the limit is {_MAX_SCORE_COUNT}")
    return {
        name: np.array([_get_number(row[_SCORES_KEY], name, location) for location, row in lines])
        for name in names
    }


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _read_lines_in_order(path: Path, suite_ids: list[str]) -> list[tuple[str, Json]]:
    """Return each line's location and object, ordered as `suite_ids`. Each id must occur once."""
    lines_by_id: dict[str, tuple[str, Json]] = {}
    expected_ids = set(suite_ids)
    for location, row in _parse_lines(path):
        if (row_id := str(row["id"])) in lines_by_id or row_id not in expected_ids:
            problem = (
                "a duplicate id" if row_id in lines_by_id else "an id that is not in the suite"
            )
            raise StudyError(f"{location} has {problem}: `{row_id[:60]}`")
        lines_by_id[row_id] = location, row
    if missing_ids := [row_id for row_id in suite_ids if row_id not in lines_by_id]:
        raise StudyError(
            f"{path.name} is missing {len(missing_ids):,} of the suite's {len(suite_ids):,} ids, "
            f"such as `{missing_ids[0]}`"
        )
    return [lines_by_id[row_id] for row_id in suite_ids]


def _parse_predicted_labels(
    lines: list[tuple[str, Json]], gold_labels: set[str], task: Task, *, is_finite: bool
) -> list[str | None]:
    """Return each line's predicted label, or None if its prediction is not a label.

    On a two-way suite, a three-way prediction is converted to the coarse label that merges it.
    Most predictions must be labels, unless the run diverged, so that `is_finite` is false.
    """
    coarse_labels, labels = task.map_to_coarse_labels(gold_labels), []
    for _, row in lines:
        prediction = row.get("prediction")
        text = "" if prediction is None or _is_non_finite(prediction) else str(prediction)
        labels.append(task.parse_label(text) or task.parse_label(strip_label_markup(text)))
    if is_finite and 2 * labels.count(None) > len(labels):
        location, row = lines[labels.index(None)]
        raise StudyError(
            f"most predictions are not {task.format_labels()}: {location} has "
            f"`{str(row.get('prediction'))[:60]}`"
        )
    return [label and coarse_labels.get(label, label) for label in labels]


def read_command_outputs(path: Path, suite: pd.DataFrame, task: Task) -> ExampleOutputs:
    """Return a command's outputs for `suite`, a table with the columns `id` and `label`.

    Raises:
        StudyError: If the file is missing or invalid. The message is a clause that completes the
            sentence "The command failed: ...".
    """
    lines = _read_lines_in_order(path, suite["id"].tolist())
    keys = {key for _, row in lines for key in row}
    numbers = {
        key: np.array([_get_number(row, key, location) for location, row in lines])
        for key in (DEFAULT_SCORE, *task.logit_columns)
        if key in keys
    }
    scores = _read_named_scores(lines) if _SCORES_KEY in keys else {}
    scores |= {DEFAULT_SCORE: numbers[DEFAULT_SCORE]} if DEFAULT_SCORE in keys else {}
    is_finite = all(
        np.isfinite(values).all() for values in (numbers | scores).values()
    ) and not any(_is_non_finite(row.get("prediction")) for _, row in lines)
    predictions, logits = None, None
    if "prediction" in keys and task.labels:
        codes = {label: code for code, label in enumerate([*task.all_labels, None])}
        labels = _parse_predicted_labels(lines, set(suite["label"]), task, is_finite=is_finite)
        predictions = np.array([codes[label] for label in labels])
    elif not scores:
        missing_keys = "no `prediction` and no `score`" if task.labels else "no `score`"
        raise StudyError(f"{path.name} has {missing_keys}")
    if task.labels and keys >= {*task.logit_columns}:
        logits = np.column_stack([numbers[key] for key in task.logit_columns])
    return ExampleOutputs(predictions, logits, scores, metadata={"finite": is_finite})
