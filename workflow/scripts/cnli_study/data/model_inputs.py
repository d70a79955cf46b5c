"""Restrict a table to the inputs that a learner receives."""

from pathlib import Path

import pandas as pd

from cnli_study.base.table_files import read_frame, write_parquet
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.domain.job_specs import TokenizeSpec
from cnli_study.domain.table_metadata import TableMetadata
from cnli_study.domain.tasks import JSON_FIELDS_COLUMN, Task


def mask_inputs(table: pd.DataFrame, visible_input: str, task: Task) -> pd.DataFrame:
    """Return a copy of `table` in which every input column except `visible_input` is blank.

    If `visible_input` is "pair", all inputs are kept.
    """
    return table.assign(**{name: "" for name in task.inputs if visible_input not in ("pair", name)})


def run_model_inputs_job(spec: TokenizeSpec) -> None:
    """Write the rows that an external learner receives instead of tokens to `spec["output"]`.

    Groups, roles and slice columns are omitted, so that the learner cannot use them.
    """
    task, table_path = Task.from_json(spec["task"]), Path(spec["table"])
    rows = read_frame(
        table_path, ["id", "label", *task.inputs, *([JSON_FIELDS_COLUMN] if task.target else [])]
    )
    metadata: TableMetadata = {**read_examples_metadata(table_path), "truncated": 0}
    write_parquet(Path(spec["output"]), mask_inputs(rows, spec["input"], task), metadata)
