"""Tokenise each corpus once. This module uses only `tokenizers`, so it does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_frame, read_table, write_parquet
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.data.model_inputs import mask_inputs
from cnli_study.domain.job_specs import TokenizeSpec
from cnli_study.domain.model_source import read_model_source
from cnli_study.domain.table_metadata import TableMetadata
from cnli_study.domain.tasks import Task

_ROWS_PER_CALL = 10_000


@dataclass(frozen=True)
class Tokens:
    """Tokenised rows, concatenated so that row `i` is `input_ids[offsets[i] : offsets[i + 1]]`."""

    input_ids: NDArray[np.int64]
    type_ids: NDArray[np.int64]
    offsets: NDArray[np.int64]
    # Each row's gold label, as an index into `task.all_labels`.
    labels: NDArray[np.int64]
    task: Task

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each row."""
        return np.diff(self.offsets)

    @classmethod
    def from_table(cls, table: pa.Table, task: Task) -> Self:
        """Convert a token table that `encode_examples` returned."""
        label_indices = {label: index for index, label in enumerate(task.all_labels)}
        input_ids = table["input_ids"].combine_chunks()
        return cls(
            input_ids=input_ids.flatten().to_numpy().astype(np.int64),
            type_ids=table["type_ids"].combine_chunks().flatten().to_numpy().astype(np.int64),
            offsets=input_ids.offsets.to_numpy().astype(np.int64),
            labels=np.array([label_indices[label] for label in table["label"].to_pylist()]),
            task=task,
        )

    @classmethod
    def load(cls, path: str | Path, task: Task) -> Self:
        """Read a token table from a Parquet file."""
        return cls.from_table(read_table(path), task)


def _escape_special_tokens(sentences: pd.Series, tokenizer: Tokenizer) -> pd.Series:
    """Insert a space into each special token in `sentences` that would still be encoded as one.

    For example, T5's vocabulary also contains `</s>` as an ordinary subword.
    """
    for token_id, token in tokenizer.get_added_tokens_decoder().items():
        text = token.content
        is_present = token.special and text[1:] and sentences.str.contains(text, regex=False).any()
        if is_present and token_id in tokenizer.encode(text, add_special_tokens=False).ids:
            sentences = sentences.str.replace(text, f"{text[0]} {text[1:]}", regex=False)
    return sentences


def encode_examples(
    examples: pd.DataFrame, tokenizer: Tokenizer, max_length: int, task: Task
) -> tuple[pa.Table, int]:
    """Return the token table of `examples`, and the number of rows truncated to `max_length`.

    `examples` needs the columns `id`, `label` and `task.inputs`. The table has the columns `id`,
    `label`, `input_ids` and `type_ids`. Padding and truncation are left disabled in `tokenizer`.
    """
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, strategy="longest_first")
    # A literal <pad> or [SEP] in a sentence is encoded as ordinary text.
    tokenizer.encode_special_tokens = True
    first_column, *other_columns = (
        _escape_special_tokens(examples[name], tokenizer).tolist() for name in task.inputs
    )
    texts = list(zip(first_column, *other_columns, strict=True)) if other_columns else first_column
    input_ids, type_ids, max_length_texts = [], [], []
    for start in range(0, len(texts), _ROWS_PER_CALL):
        encodings = tokenizer.encode_batch_fast(texts[start : start + _ROWS_PER_CALL])
        input_ids.append(pa.array([encoding.ids for encoding in encodings], pa.list_(pa.int32())))
        type_ids.append(
            pa.array([encoding.type_ids for encoding in encodings], pa.list_(pa.int8()))
        )
        max_length_texts += [
            texts[index]
            for index, encoding in enumerate(encodings, start)
            if len(encoding) >= max_length
        ]
    tokenizer.no_truncation()
    truncated_count = sum(
        len(encoding) > max_length for encoding in tokenizer.encode_batch_fast(max_length_texts)
    )
    columns = {
        "id": pa.array(examples["id"], pa.string()),
        "label": pa.array(examples["label"], pa.string()),
        "input_ids": pa.chunked_array(input_ids),
        "type_ids": pa.chunked_array(type_ids),
    }
    return pa.table(columns), truncated_count


def run_tokenize_job(spec: TokenizeSpec) -> None:
    """Tokenise the table `spec["table"]`, and write the token table to `spec["output"]`.

    Raises:
        StudyError: If a row is still longer than the model's limit after truncation.
    """
    task = Task.from_json(spec["task"])
    examples = mask_inputs(
        read_frame(spec["table"], ["id", *task.inputs, "label"]), spec["input"], task
    )
    model_directory = Path(spec["model"])
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    table, truncated_count = encode_examples(examples, tokenizer, spec["max_length"], task)
    max_row_length = int(Tokens.from_table(table, task).lengths.max())
    model_max_length = read_model_source(model_directory)["max_length"]
    if max_row_length > model_max_length:
        raise StudyError(
            f"{spec['table']} has a row of {max_row_length} tokens, but the model accepts at most "
            f"{model_max_length}. Set `max_length: {model_max_length}`."
        )
    metadata: TableMetadata = {
        **read_examples_metadata(Path(spec["table"])),
        "truncated": truncated_count,
    }
    write_parquet(Path(spec["output"]), table, metadata)
