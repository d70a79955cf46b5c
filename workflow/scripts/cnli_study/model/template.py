"""Adapt a decoder's tokenizer for classification, with a padding token and an input separator."""

from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast


def _has_pair_separator(tokenizer: Any) -> bool:
    """Return False only if the tokenizer is seen to join two inputs without a special token."""
    sequence_ids = tokenizer.backend_tokenizer.encode("a", "b").sequence_ids
    return (
        not {0, 1} <= {*sequence_ids}
        or None in sequence_ids[sequence_ids.index(0) : sequence_ids.index(1)]
    )


def adapt_tokenizer(tokenizer: Any) -> Any:
    """Return a tokenizer that has a padding token and separates two inputs, where possible.

    Only existing tokens are used, so the model's embeddings need no resizing. `tokenizer` is
    modified too.
    """
    separator = tokenizer.sep_token or tokenizer.eos_token or tokenizer.pad_token
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if separator is None or _has_pair_separator(tokenizer):
        return tokenizer
    # A start token ensures that no row is empty.
    start_token, backend = tokenizer.bos_token or separator, tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing(
        single="start $A",
        pair="start $A mark $B",
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(token)], "tokens": [token]}
            for name, token in (("start", start_token), ("mark", separator))
        ],
    )
    # The model's own tokenizer class would rebuild its original template when it is loaded.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.model_max_length,
        model_input_names=["input_ids", "attention_mask"],
        **tokenizer.special_tokens_map,
    )
