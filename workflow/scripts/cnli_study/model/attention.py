"""BERT's self-attention over packed tokens, using the weights of the stock module.

Shapes use B for rows, T for tokens, W for the padded row width and D for the head size.
"""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor

from cnli_study.model.batches import Batch
from cnli_study.model.cpu_attention import AttentionFunction, build_bucketed_attention
from cnli_study.model.dropout import apply_dropout


def _build_padded_attention(batch: Batch, head_count: int) -> AttentionFunction:
    """Return an attention function that makes one fused call on a padded [B, heads, W, D] grid."""
    row_count, width = batch.token_grid.shape
    head_indices = torch.arange(head_count, device=batch.token_grid.device)
    qkv_indices = torch.arange(3, device=batch.token_grid.device).view(3, 1, 1, 1)
    pad_indices = (
        (batch.token_grid[:, None, :] * 3 + qkv_indices) * head_count + head_indices[:, None]
    ).flatten()
    unpad_indices = (
        (batch.row_indices[:, None] * head_count + head_indices) * width + batch.positions[:, None]
    ).flatten()
    # Rows of equal length need no mask, and without one a GPU can use its fastest kernel.
    mask = None if len(set(batch.lengths)) == 1 else batch.mask[:, None, None, :]

    def compute_attention(module: Any, qkv: Tensor) -> Tensor:
        head_size = module.attention_head_size
        padded = qkv.view(-1, head_size).index_select(0, pad_indices)
        query, key, value = padded.view(3, row_count, head_count, width, head_size)
        dropout_rate = module.dropout.p if module.training else 0.0
        padded = F.scaled_dot_product_attention(query, key, value, mask, dropout_p=dropout_rate)
        context = padded.reshape(-1, head_size).index_select(0, unpad_indices)
        return context.view(-1, head_count * head_size)

    return compute_attention


def build_attention(batch: Batch, head_count: int) -> AttentionFunction:
    """Return the attention function that is fastest for `batch` on its device.

    Arithmetic dominates on a CPU, so rows are bucketed by length to minimise padding. Kernel
    launches dominate on a GPU, so all rows are padded for one call, as they are in a static shape.
    """
    if batch.lengths and batch.token_grid.is_cpu:
        return build_bucketed_attention(batch.lengths, head_count)
    return _build_padded_attention(batch, head_count)


def compute_first_token_attention(module: Any, hidden_states: Tensor, mask: Tensor) -> Tensor:
    """Return the [B, hidden] attention output of each row's first token.

    With one query per row, it is cheaper to apply the key weights to that query, and the value
    weights to the weighted sum, than to apply both to every token.

    Args:
        module: The stock self-attention module.
        hidden_states: Padded rows of shape [B, W, hidden].
        mask: A [B, W] tensor that is false at padding.
    """
    head_shape = (module.num_attention_heads, module.attention_head_size)
    query = module.query(hidden_states[:, 0]).unflatten(1, head_shape)  # [B, heads, D]
    projected_query = torch.einsum(
        "bhd,hdn->bhn", query, module.key.weight.unflatten(0, head_shape)
    )
    key_bias_term = (query * module.key.bias.view(head_shape)).sum(-1, keepdim=True)
    # The scores have shape [B, heads, W].
    scores = (projected_query @ hidden_states.mT + key_bias_term) * module.attention_head_size**-0.5
    weights = apply_dropout(
        scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1), module.dropout
    )
    context = torch.einsum(
        "bhn,hdn->bhd", weights @ hidden_states, module.value.weight.unflatten(0, head_shape)
    )
    # After dropout the weights do not sum to 1, so the value bias is scaled by their sum.
    value_bias_term: Tensor = weights.sum(-1, keepdim=True) * module.value.bias.view(head_shape)
    return (context + value_bias_term).flatten(1)
