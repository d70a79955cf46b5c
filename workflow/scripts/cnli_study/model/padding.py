"""The stock forward pass on padded rows, and a check that padding does not change the logits."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.tasks import NLI
from cnli_study.model.batches import Batch, DeviceTokens, compute_exact_shape
from cnli_study.model.tokens import Tokens, encode_examples

_PROBE_EXAMPLES = {
    "premise": [
        "A man sings.",
        "The dog is in the park.",
        "No.",
        "A woman reads in the garden. " * 3,
    ],
    "hypothesis": [
        "He is quiet.",
        "It is outside.",
        "A girl waits.",
        "The woman is in the kitchen.",
    ],
}
# The error that padding may cause, relative to the largest logit. Rounding error is far smaller.
PADDING_TOLERANCE = 1e-3


class _Float32Mode(TorchFunctionMode):
    """Upcasts each bf16 tensor as it is used, because bf16 rounding would mask a padding error."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def to_float32(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
                return value.float()
            return torch.float32 if value is torch.bfloat16 else value

        kwargs = {key: to_float32(value) for key, value in (kwargs or {}).items()}
        # A lookup does no arithmetic, so it is enough to upcast its result.
        is_lookup = function.__name__ in ("embedding", "__get__")
        return to_float32(function(*(args if is_lookup else map(to_float32, args)), **kwargs))


def compute_padded_logits(
    model: Any, batch: Batch, metadata: ModelSource, pads_left: bool
) -> Tensor:
    """Pad `batch`, and return the [rows, labels] logits of the model's own forward pass.

    `metadata` is the content of the model's source.json.
    """
    token_grid, mask = batch.token_grid, batch.mask
    if pads_left:
        mask = mask.flip(1)
        token_grid = batch.row_starts[:, None] + (mask.cumsum(1) - 1).clamp(min=0)
    inputs = {
        "input_ids": batch.input_ids[token_grid].masked_fill(~mask, metadata["pad_id"]),
        "attention_mask": mask.long(),
    }
    if metadata["uses_type_ids"]:
        inputs["token_type_ids"] = batch.type_ids[token_grid] * mask
    logits: Tensor = model(**inputs).logits
    return logits


def choose_padding_side(
    model: Any, metadata: ModelSource, model_directory: Path
) -> tuple[bool, float]:
    """Return whether to pad on the left, and the relative logit error with that padding side.

    The error compares a padded batch of probe examples with each example on its own. A tokenizer's
    `padding_side` is intended for generation, and is often wrong for a classifier.
    """
    examples = pd.DataFrame(_PROBE_EXAMPLES).assign(id="", label=NLI.labels[0])
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    tokens = Tokens.from_table(
        encode_examples(examples, tokenizer, min(48, metadata["max_length"]), NLI)[0], NLI
    )
    device = next(model.parameters()).device
    device_tokens = DeviceTokens(tokens, device)

    def compute_logits(rows: list[int], pads_left: bool) -> Tensor:
        batch = device_tokens.build_batch(
            torch.tensor(rows, device=device), compute_exact_shape(tokens.lengths[rows])
        )
        with torch.no_grad(), _Float32Mode():
            return compute_padded_logits(model, batch, metadata, pads_left).float()

    all_rows = list(range(len(tokens)))
    expected = torch.cat([compute_logits([row], False) for row in all_rows])

    def measure_error(pads_left: bool) -> float:
        error = (compute_logits(all_rows, pads_left) - expected).abs().max() / expected.abs().max()
        return float(np.nan_to_num(error.item()))

    if (right_error := measure_error(False)) <= PADDING_TOLERANCE:
        return False, right_error
    left_error = measure_error(True)
    return (True, left_error) if left_error < right_error else (False, right_error)
