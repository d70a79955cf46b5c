"""Assign rows to batches, and build a batch on the device without synchronising with the host."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cnli_study.model.tokens import Tokens

_STATIC_SHAPE_QUANTILE = 0.999


def build_batch_schedule(
    row_count: int, batch_size: int, step_count: int, seed: int
) -> NDArray[np.int64]:
    """Return the [step_count, batch_size] row indices of a training run.

    Each epoch is a new permutation of the rows. The epochs are concatenated, so a batch can span
    two of them.
    """
    # RandomState's stream is frozen across numpy versions; Generator's is not.
    rng = np.random.RandomState(seed)
    epoch_count = -(-step_count * batch_size // row_count)
    row_indices = np.concatenate([rng.permutation(row_count) for _ in range(epoch_count)])
    return row_indices[: step_count * batch_size].reshape(step_count, batch_size)


@dataclass(frozen=True)
class BatchShape:
    """The capacity of a batch: its total token count, and the width of its longest row."""

    token_count: int
    width: int
    # The length of each row. It is empty in a static shape, which can include filler tokens.
    lengths: tuple[int, ...] = ()

    def can_contain(self, other: "BatchShape") -> bool:
        """Return whether a batch of shape `other` fits into this shape."""
        return self.token_count >= other.token_count and self.width >= other.width


def compute_exact_shape(lengths: NDArray[np.int64]) -> BatchShape:
    """Return the shape of a batch with these row lengths and no filler tokens."""
    return BatchShape(int(lengths.sum()), int(lengths.max()), tuple(lengths.tolist()))


def compute_static_shape(lengths: NDArray[np.int64]) -> BatchShape:
    """Return one shape that fits nearly every batch of the [steps, batch size] row `lengths`.

    Both dimensions are rounded up to multiples that suit tensor cores.
    """

    def round_up_quantile(sizes: NDArray[np.int64], multiple: int) -> int:
        quantile = int(np.quantile(sizes, _STATIC_SHAPE_QUANTILE, method="higher"))
        return -(-quantile // multiple) * multiple

    return BatchShape(
        round_up_quantile(lengths.sum(axis=1), 64), round_up_quantile(lengths.max(axis=1), 8)
    )


@dataclass(frozen=True)
class Batch:
    """B rows packed into T tokens, with the indices that convert to and from a padded [B, W] grid.

    Tokens after the last row are filler. No real token attends to them, so they change no output.
    """

    input_ids: Tensor  # [T]
    type_ids: Tensor  # [T]
    positions: Tensor  # [T], the position of each token in its row
    row_indices: Tensor  # [T], the row of each token
    row_starts: Tensor  # [B], the index of each row's first token
    token_grid: Tensor  # [B, W], token indices; valid but arbitrary where `mask` is false
    mask: Tensor  # [B, W], false at padding
    labels: Tensor  # [B]
    lengths: tuple[int, ...]  # A copy of `BatchShape.lengths`


class DeviceTokens:
    """A token table in device memory."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self.host_lengths = tokens.lengths
        self._input_ids = torch.as_tensor(tokens.input_ids, device=device)
        self._type_ids = torch.as_tensor(tokens.type_ids, device=device)
        self._offsets = torch.as_tensor(tokens.offsets, device=device)
        self._lengths = torch.as_tensor(self.host_lengths, device=device)
        self._labels = torch.as_tensor(tokens.labels, device=device)

    def build_batch(self, table_rows: Tensor, shape: BatchShape) -> Batch:
        """Pack the rows at the [B] indices `table_rows` into `shape`, which must fit them."""
        lengths = self._lengths[table_rows]
        row_ends = lengths.cumsum(0)
        row_starts = row_ends - lengths
        token_indices = torch.arange(shape.token_count, device=table_rows.device)
        row_indices = torch.searchsorted(row_ends, token_indices, right=True).clamp_(
            max=len(table_rows) - 1
        )
        positions = (token_indices - row_starts[row_indices]) * (token_indices < row_ends[-1:])
        source_indices = self._offsets[table_rows][row_indices] + positions
        column_indices = torch.arange(shape.width, device=table_rows.device)
        mask = column_indices < lengths[:, None]
        return Batch(
            input_ids=self._input_ids[source_indices],
            type_ids=self._type_ids[source_indices],
            positions=positions,
            row_indices=row_indices,
            row_starts=row_starts,
            token_grid=row_starts[:, None] + column_indices * mask,
            mask=mask,
            labels=self._labels[table_rows],
            lengths=shape.lengths,
        )
