"""Detect a `max_length` that truncates edits before the words that were changed."""

from bisect import bisect_left
from pathlib import Path

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_frame
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.data.model_inputs import mask_inputs
from cnli_study.domain.model_source import read_model_source
from cnli_study.plan.plan import Plan, Run

# An edit is hidden if truncation makes its tokens equal to those of an original example.
_MAX_HIDDEN_FRACTION = 0.02


def _flag_edits(table: pd.DataFrame, run: Run) -> pd.Series:
    """Return a mask of the edits in the run's training table.

    If no row is marked as an edit, all rows that `train` adds to a `base` count as edits, because
    they may be unmarked edits of the base.
    """
    is_edit, arm = table["role"] == "edit", run.train_set.arm
    if arm.base and arm.train and not is_edit.any():
        return ~table["id"].str.startswith("base")
    return is_edit


def check_edit_truncation(plan: Plan, run: Run) -> None:
    """Check that the model can distinguish the run's edits from originals after truncation.

    The run's training set must already be tokenized. Placebo arms are not checked.

    Raises:
        StudyError: Truncation hides more than `_MAX_HIDDEN_FRACTION` of the edits. The message
            suggests a sufficient `max_length` if the model supports one.
    """
    if (
        not read_examples_metadata(tokens_path := Path(run.spec.train))["truncated"]
        or run.train_set.arm.placebo
    ):
        return
    from tokenizers import Tokenizer

    from cnli_study.model.tokens import encode_examples

    task, model_directory, max_length = plan.study.task, Path(run.spec.model), plan.study.max_length
    table = read_frame(plan.tokenizations[tokens_path.stem]["table"])
    is_edit, table = _flag_edits(table, run), mask_inputs(table, run.train_set.arm.input, task)
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))

    def flag_edits_equal_to_originals(length: int) -> pd.Series:
        rows = (
            encode_examples(table, tokenizer, length, task)[0]["input_ids"].to_pandas().map(bytes)
        )
        return rows[is_edit].isin(rows[~is_edit])

    if not is_edit.any():
        return
    is_equal_untruncated = flag_edits_equal_to_originals(2**31)

    def compute_hidden_fraction(length: int) -> float:
        return float((flag_edits_equal_to_originals(length) & ~is_equal_untruncated).mean())

    if (hidden_fraction := compute_hidden_fraction(max_length)) <= _MAX_HIDDEN_FRACTION:
        return
    model_max_length = read_model_source(model_directory)["max_length"]
    lengths = range(max_length, min(model_max_length, 2**16) + 1)
    if not lengths or (min_fraction := compute_hidden_fraction(lengths[-1])) > _MAX_HIDDEN_FRACTION:
        hint = (
            f"The model accepts at most {model_max_length} tokens, so shorten the texts or choose "
            "another `model`."
        )
    else:
        # Find the smallest length that hides no more edits than the model's maximum length does.
        sufficient_length = lengths[
            bisect_left(
                lengths, True, key=lambda length: compute_hidden_fraction(length) <= min_fraction
            )
        ]
        hint = f"Set `max_length: {sufficient_length}`."
    raise StudyError(
        f"`max_length`: after truncation to {max_length} tokens, {hidden_fraction:.0%} of the "
        f"edits of {run.name.arm} are the same as their originals, so the model would never see "
        f"what was changed. {hint}"
    )
