"""Run AdamW on only the word embedding rows that the training set uses, about an eighth of all.

The other rows never have a gradient, so their moments stay 0 and AdamW only decays them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def supports_compact_embedding(model: Any) -> bool:
    """Return whether the input embedding is trained, and is indexed only by the input tokens."""
    embedding = model.get_input_embeddings()
    named_parameters = model.named_parameters(remove_duplicate=False)
    is_stock = type(model).__module__.startswith("transformers.models.")
    return (
        is_stock
        and not model.config.is_encoder_decoder
        and isinstance(embedding, nn.Embedding)
        and sum(parameter is embedding.weight for _, parameter in named_parameters) == 1
    )


class CompactEmbedding:
    """A trainable copy of the embedding rows that occur in `input_ids`.

    The forward pass reads `full_weight`, and the optimiser updates `compact_weight` instead.
    """

    def __init__(self, embedding: nn.Embedding, input_ids: NDArray[np.int64]) -> None:
        self._embedding = embedding
        self.full_weight = embedding.weight
        self._token_ids = torch.from_numpy(np.unique(input_ids))
        self.compact_weight = nn.Parameter(self.full_weight.detach()[self._token_ids])

    @contextmanager
    def collect_gradient(self) -> Iterator[None]:
        """Add the embedding gradient of the enclosed pass to `compact_weight.grad`.

        The block must contain both the forward and the backward pass.
        """
        self._embedding.sparse = True
        try:
            yield
        finally:
            self._embedding.sparse = False
        sparse_gradient, self.full_weight.grad = self.full_weight.grad, None
        assert sparse_gradient is not None
        if self.compact_weight.grad is None:
            self.compact_weight.grad = torch.zeros_like(self.compact_weight)
        # The padding token has no compact row. Its gradient is 0, so any index is harmless.
        indices = torch.searchsorted(self._token_ids, sparse_gradient._indices()[0]).clamp_(
            max=len(self._token_ids) - 1
        )
        self.compact_weight.grad.index_add_(0, indices, sparse_gradient._values())

    def update_full_weight(self, decay_factor: float) -> None:
        """Copy the compact rows into `full_weight`, and multiply the others by `decay_factor`."""
        self.full_weight.detach().mul_(decay_factor).index_copy_(
            0, self._token_ids, self.compact_weight.detach()
        )

    def expand_rows(self, compact_tensor: Tensor) -> Tensor:
        """Return `compact_tensor` in the shape of `full_weight`, with zeros in the unused rows."""
        return torch.zeros_like(self.full_weight).index_copy_(0, self._token_ids, compact_tensor)

    def select_rows(self, full_tensor: Tensor) -> Tensor:
        """Return a copy of the used rows of `full_tensor`, which has the shape of `full_weight`."""
        return full_tensor.detach()[self._token_ids]
