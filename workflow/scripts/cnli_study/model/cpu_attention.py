"""Self-attention over packed tokens on a CPU, where both padding and extra calls cost time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnli_study.model.dropout import sample_dropout_mask, uses_cpu_dropout

# Maps a self-attention module and its [T, 3 * hidden] queries, keys and values to [T, hidden].
AttentionFunction = Callable[[Any, Tensor], Tensor]

# Every row in a bucket is at least this fraction as long as the bucket's longest row.
_MIN_LENGTH_RATIO = 0.75
# The limit on a bucket's number of attention weights, so that they fit in the CPU cache.
_MAX_ATTENTION_WEIGHTS = 400_000


class _GatherRows(torch.autograd.Function):
    """An `index_select` whose backward pass is also an `index_select`.

    Only padding repeats an input row, and padding has no gradient, so nothing needs to be summed.
    """

    @staticmethod
    def forward(
        context: Any,
        values: Tensor,
        indices: Tensor,
        inverse_indices: Tensor,
        padding_indices: Tensor,
    ) -> Tensor:
        """Return `values[indices]`. `padding_indices` are the input rows with zero gradient."""
        context.save_for_backward(inverse_indices, padding_indices)
        return values.index_select(0, indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        """Return the gradient of `values`, and None for the index tensors."""
        inverse_indices, padding_indices = context.saved_tensors
        input_gradient = gradient.index_select(0, inverse_indices)
        return input_gradient.index_fill_(0, padding_indices, 0), None, None, None


def _assign_buckets(lengths: np.ndarray, head_count: int) -> list[list[int]]:
    """Group the row indices into buckets of similar length, in descending order of length."""
    buckets: list[list[int]] = []
    for row_index in np.argsort(-lengths, kind="stable").tolist():
        width = lengths[buckets[-1][0]] if buckets else np.inf
        if (
            lengths[row_index] < _MIN_LENGTH_RATIO * width
            or (len(buckets[-1]) + 1) * head_count * width**2 > _MAX_ATTENTION_WEIGHTS
        ):
            buckets.append([])
        buckets[-1].append(row_index)
    return buckets


def build_bucketed_attention(row_lengths: tuple[int, ...], head_count: int) -> AttentionFunction:
    """Return an attention function that pads rows of similar length together.

    Each bucket is processed as one tensor of shape [rows * heads, width, head size].
    """
    lengths = np.array(row_lengths)
    row_starts = lengths.cumsum() - lengths
    bucket_tokens, bucket_validity, bucket_shapes, bucket_masks = [], [], [], []
    for rows in _assign_buckets(lengths, head_count):
        columns = np.arange(lengths[rows[0]])
        is_in_row = (columns < lengths[rows, None]).repeat(head_count, axis=0)
        bucket_tokens.append(
            (row_starts[rows, None].repeat(head_count, axis=0) + columns * is_in_row).ravel()
        )
        bucket_validity.append(is_in_row.ravel())
        bucket_shapes.append(is_in_row.shape)
        bucket_masks.append(
            None if is_in_row.all() else torch.tensor(np.where(is_in_row, 0, -np.inf))[:, None]
        )
    # These arrays have one element per head vector of the padded buckets.
    head_indices = np.concatenate(
        [np.arange(height).repeat(width) % head_count for height, width in bucket_shapes]
    )
    token_indices, is_valid = np.concatenate(bucket_tokens), np.concatenate(bucket_validity)
    pad_indices = torch.from_numpy(token_indices * head_count + head_indices)
    unpad_indices = torch.from_numpy(
        np.flatnonzero(is_valid)[np.argsort(pad_indices.numpy()[is_valid])]
    )
    # The padded layout has all queries first, then all keys, then all values.
    qkv_indices = torch.arange(3)[:, None]
    qkv_pad_indices = (
        torch.from_numpy(token_indices * 3 * head_count + head_indices) + qkv_indices * head_count
    ).flatten()
    qkv_unpad_indices = (
        unpad_indices.view(-1, 1, head_count) + qkv_indices * len(token_indices)
    ).flatten()
    padding_indices, no_indices = torch.from_numpy(np.flatnonzero(~is_valid)), torch.arange(0)
    bucket_sizes = [height * width for height, width in bucket_shapes]

    def compute_attention(module: Any, qkv: Tensor) -> Tensor:
        # baddbmm requires a tensor to add, even where `beta=0` makes it ignore that tensor.
        head_size, ignored_input = module.attention_head_size, qkv.new_zeros(())
        padded = _GatherRows.apply(
            qkv.view(-1, head_size), qkv_pad_indices, qkv_unpad_indices, no_indices
        )
        chunks, contexts = padded.split(bucket_sizes * 3), []
        for bucket_index, (shape, mask) in enumerate(zip(bucket_shapes, bucket_masks, strict=True)):
            query, key, value = (
                chunk.view(*shape, head_size)
                for chunk in chunks[bucket_index :: len(bucket_shapes)]
            )
            scores = torch.baddbmm(
                ignored_input if mask is None else mask.to(query.dtype),
                query,
                key.mT,
                beta=int(mask is not None),
                alpha=head_size**-0.5,
            )
            weights, scale = scores.softmax(-1), 1.0
            if uses_cpu_dropout(weights, module.dropout):
                dropout_mask, scale = sample_dropout_mask(weights, module.dropout.p)
                weights = weights * dropout_mask
            contexts.append(
                torch.baddbmm(ignored_input, weights, value, beta=0, alpha=scale).flatten(0, 1)
            )
        context: Tensor = _GatherRows.apply(
            torch.cat(contexts), unpad_indices, pad_indices, padding_indices
        )
        return context.view(-1, head_count * head_size)

    return compute_attention
