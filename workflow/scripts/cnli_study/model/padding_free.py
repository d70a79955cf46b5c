"""A padding-free forward pass for BERT and RoBERTa classifiers, using the model's own modules.

Linear layers process only real tokens. The last layer is computed only for each row's first token,
because the head reads nothing else.
"""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import Tensor, nn

from cnli_study.model.attention import build_attention, compute_first_token_attention
from cnli_study.model.batches import Batch
from cnli_study.model.dropout import apply_dropout
from cnli_study.model.linear import apply_linear

_SUPPORTED_CLASSES = {
    "BertForSequenceClassification",
    "RobertaForSequenceClassification",
    "XLMRobertaForSequenceClassification",
}


def supports_model(model: Any) -> bool:
    """Return whether `compute_packed_logits` implements the architecture of `model`."""
    # Remote code can reuse a stock class name for another architecture.
    is_stock = type(model).__module__.startswith("transformers.models.")
    return is_stock and type(model).__name__ in _SUPPORTED_CLASSES and not model.config.is_decoder


def _apply_fused_linear(values: Tensor, *layers: nn.Linear) -> Tensor:
    """Return the outputs of `layers`, joined on the last dimension, from one multiplication."""
    if values.is_cpu:
        return apply_linear(values, *layers)
    weight, bias = (
        torch.cat([getattr(layer, name) for layer in layers]) for name in ("weight", "bias")
    )
    return F.linear(values, weight, bias)


def _add_and_normalize(module: Any, values: Tensor, residual: Tensor) -> Tensor:
    """Apply an output module: its dense layer, dropout, the residual connection and LayerNorm."""
    normalized: Tensor = module.LayerNorm(
        apply_dropout(module.dense(values), module.dropout, residual=residual)
    )
    return normalized


def _finish_layer(layer: Any, context: Tensor, hidden_states: Tensor, activation: str) -> Tensor:
    """Apply an encoder layer's attention output and feed-forward block to attention's `context`."""
    hidden_states = _add_and_normalize(layer.attention.output, context, hidden_states)
    if activation == "gelu" and hidden_states.is_cpu:
        intermediate = apply_linear(hidden_states, layer.intermediate.dense, gelu=True)
    else:
        intermediate = layer.intermediate(hidden_states)
    return _add_and_normalize(layer.output, intermediate, hidden_states)


def compute_packed_logits(model: Any, batch: Batch, uses_type_ids: bool) -> Tensor:
    """Return the [rows, labels] logits of `batch`, in the model's own label order."""
    backbone = model.base_model
    is_bert = model.config.model_type == "bert"
    embeddings = backbone.embeddings
    position_offset = 0 if is_bert else embeddings.padding_idx + 1
    type_ids = batch.type_ids if uses_type_ids else torch.zeros_like(batch.type_ids)
    embedding_sum = (
        embeddings.word_embeddings(batch.input_ids)
        + embeddings.token_type_embeddings(type_ids)
        + embeddings.position_embeddings(batch.positions + position_offset)
    )
    hidden_states = apply_dropout(embeddings.LayerNorm(embedding_sum), embeddings.dropout)

    compute_attention = build_attention(batch, model.config.num_attention_heads)
    activation = model.config.hidden_act
    *layers, last_layer = backbone.encoder.layer
    for layer in layers:
        module = layer.attention.self
        context = compute_attention(
            module, _apply_fused_linear(hidden_states, module.query, module.key, module.value)
        )
        hidden_states = _finish_layer(layer, context, hidden_states, activation)
    padded_states = hidden_states.index_select(0, batch.token_grid.flatten()).unflatten(
        0, batch.token_grid.shape
    )
    context = compute_first_token_attention(last_layer.attention.self, padded_states, batch.mask)
    first_tokens = _finish_layer(last_layer, context, padded_states[:, 0], activation).unsqueeze(1)

    features = model.dropout(backbone.pooler(first_tokens)) if is_bert else first_tokens
    logits: Tensor = model.classifier(features)
    return logits
