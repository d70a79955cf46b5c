"""Recognise the prediction files that an earlier release computed incorrectly."""

from typing import TYPE_CHECKING, Final

from cnli_study.base.files import Json
from cnli_study.domain.record import RunRecord

if TYPE_CHECKING:
    from cnli_study.domain.outputs import PredictionMetadata

# The key of a prediction file's metadata that caches `has_batch_dependent_logits`, so that the
# result is known where the model's config.json is not, as in a bundle.
BATCH_DEPENDENT_KEY: Final = "batch_dependent"
# Only the releases with correct scoring write this key to a prediction file's metadata.
_MERGED_ADAPTERS_KEY: Final = "merged_adapters"


def has_unchecked_padding(record: RunRecord) -> bool:
    """Return whether the run padded its batches before releases checked the effect of padding."""
    return record.forward == "stock" and "pad_left" in record.model


def has_batch_dependent_logits(record: RunRecord, model_config: Json) -> bool:
    """Return whether unchecked padding could change the logits of the run's model.

    That holds for T5Gemma, for a `text_config` with a different padding id, and for left padding
    except in a decoder with rotary positions. `model_config` is config.json, or {} if unavailable.
    """
    model_type = model_config.get("model_type") or str(record.model.get("model"))
    text_config, pad_id = model_config.get("text_config") or {}, record.model.get("pad_id")
    is_rotary_decoder = any(key.startswith("rope_") for key in model_config | text_config) and any(
        name.endswith("ForCausalLM") for name in model_config.get("architectures") or []
    )
    return has_unchecked_padding(record) and (
        "t5gemma" in model_type.lower()
        or (bool(text_config) and text_config.get("pad_token_id") != pad_id)
        or (bool(record.model.get("pad_left")) and not is_rotary_decoder)
    )


def is_from_faulty_release(metadata: "PredictionMetadata") -> bool:
    """Return whether a prediction file with this `metadata` may predate the scoring fixes."""
    return bool(metadata.get(_MERGED_ADAPTERS_KEY, True))


def find_scoring_fault(record: RunRecord, metadata: "PredictionMetadata") -> str | None:
    """Return a phrase that names the fault of a run's prediction file, or None if it has none."""
    if not is_from_faulty_release(metadata):
        return None
    if record.recipe.lora and metadata.get("precision") == "bf16":
        return "LoRA adapters merged in bf16"
    if metadata.get(BATCH_DEPENDENT_KEY, has_batch_dependent_logits(record, {})):
        return "logits that may depend on the batch"
    return None
