"""Tiny random models of current architectures, each with a tokenizer in its family's style."""

import re
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from cnli_study.data.synthetic import generate_synthetic_table
from tiny import DATA

SPECIAL_TOKENS = ["<pad>", "</s>", "<unk>", "<s>"]
BASE_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
DECODER_CONFIG = BASE_CONFIG | {"num_key_value_heads": 1, "head_dim": 8}
HYBRID_CONFIG = DECODER_CONFIG | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 16,
}
PAIR_TEMPLATE = "<s> $A </s> $B </s>"
# The config and the tokenizer's pair template of each model type. The padding id in gemma3's nested
# config deliberately differs from the tokenizer's.
ARCHITECTURES = {
    "modernbert": (BASE_CONFIG | {"cls_token_id": 3, "sep_token_id": 1, "local_attention": 8}, PAIR_TEMPLATE),
    "deberta-v2": (BASE_CONFIG | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False, "position_buckets": 8}, PAIR_TEMPLATE),
    "electra": (BASE_CONFIG | {"embedding_size": 8}, PAIR_TEMPLATE),
    "xlnet": ({"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "d_head": 8}, "$A </s> $B </s> <s>"),
    "t5": ({"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}, "$A </s> $B </s>"),
    "bart": ({"d_model": 16, "init_std": 0.2, "decoder_start_token_id": 1, **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()}}, PAIR_TEMPLATE),
    "llama": (DECODER_CONFIG, None),
    "qwen3": (DECODER_CONFIG, None),
    "qwen3_5": ({"text_config": HYBRID_CONFIG, "vision_config": VISION_CONFIG}, None),
    "gemma3_text": (DECODER_CONFIG | {"sliding_window": 8}, None),
    "gemma3": ({"text_config": DECODER_CONFIG | {"pad_token_id": 7}, "vision_config": BASE_CONFIG | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}, None),
    "t5gemma": ({"encoder": DECODER_CONFIG, "decoder": DECODER_CONFIG | {"cross_attention_hidden_size": 16}}, None),
}  # fmt: skip


@cache
def list_corpus_words():
    """Return the distinct lower-case words of the synthetic corpora, sorted."""
    text = " ".join(
        generate_synthetic_table(settings).to_csv() for settings in DATA.values()
    ).lower()
    return sorted(set(re.findall("[a-z]+", text)))


def build_tokenizer(pair_template):
    """Return a left-padding tokenizer whose special tokens are also ordinary subwords, as in T5."""
    subwords = [*SPECIAL_TOKENS, "▁", *",.</>s", *(f"▁{word}" for word in list_corpus_words())]
    backend = Tokenizer(models.Unigram([(subword, -1.0) for subword in subwords], 2))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    if pair_template:
        single_template, token_ids = (
            pair_template.replace(" $B </s>", ""),
            [("<s>", 3), ("</s>", 1)],
        )
        backend.post_processor = processors.TemplateProcessing(
            single_template, pair_template, token_ids
        )
    special_tokens = dict(
        zip(["pad_token", "eos_token", "unk_token", "bos_token"], SPECIAL_TOKENS, strict=True)
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        **special_tokens,
    )


def write_architecture(model_directory, model_type):
    """Save a random classifier of `model_type` with its tokenizer, and return the directory."""
    settings, pair_template = ARCHITECTURES[model_type]
    tokenizer = build_tokenizer(pair_template)
    shared_settings = {
        "vocab_size": len(tokenizer),
        "initializer_range": 0.2,
        "bos_token_id": 3,
        "eos_token_id": 1,
    }
    nested_configs = {
        key: shared_settings | settings[key]
        for key in settings.keys() & {"text_config", "encoder", "decoder"}
    }
    top_level_settings = (
        {} if "text_config" in nested_configs else shared_settings | {"pad_token_id": 0}
    )
    config = transformers.AutoConfig.for_model(
        model_type, **top_level_settings | settings | nested_configs
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(
        model_directory
    )
    tokenizer.save_pretrained(model_directory)
    return model_directory
