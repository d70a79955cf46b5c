"""Load a model directory as a sequence classifier with the task's labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import read_json
from cnli_study.domain.model_files import find_missing_shards, list_external_references
from cnli_study.domain.model_source import read_model_source
from cnli_study.domain.tasks import Task


def get_head_labels(config: Any, task: Task) -> list[str] | None:
    """Return the task's labels in the model's output order, or None if it has other labels."""
    labels = [str(task.parse_label(str(name))) for _, name in sorted(config.id2label.items())]
    return labels if sorted(labels) == sorted(task.labels) else None


def _reset_head(model: Any) -> None:
    """Reinitialise the head. transformers keeps another task's head if its size matches."""
    backbone_modules = set(model.base_model.modules())
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in backbone_modules:
            nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def check_model_files(model_directory: Path) -> None:
    """Raise `DamagedFileError` if a config or safetensors file is unreadable or a shard is missing.

    The errors that transformers raises do not name the file.
    """
    for path in model_directory.glob("*config.json"):
        read_json(path)
    for name in find_missing_shards(model_directory):
        raise DamagedFileError(model_directory, f"It lacks {name}.")
    for path in model_directory.glob("*.safetensors"):
        try:
            safe_open(path, "pt")
        except SafetensorError as error:
            raise DamagedFileError(
                path, f"If you delete it, delete all of {model_directory}."
            ) from error


@contextmanager
def _explain_unfetched_code(model_directory: Path) -> Iterator[None]:
    """Convert an `OSError` into a `StudyError` if `auto_map` still names another repository."""
    try:
        yield
    except OSError as error:
        if not (references := list_external_references(model_directory)):
            raise
        raise StudyError(
            f"`model`: cannot load {model_directory}, whose `auto_map` names code in "
            f"{references[0].repository} that was not fetched. Delete that directory and run "
            "again with `trust_remote_code: true`."
        ) from error


def load_model(
    model_directory: Path, task: Task, trust_remote_code: bool, dtype: torch.dtype = torch.float32
) -> Any:
    """Return the model in `model_directory`, with a classification head for `task`.

    A head with the task's labels keeps its weights and label order. Any other is reinitialised.

    Raises:
        StudyError: If a file is damaged, or the backbone's weights do not match config.json.
    """
    check_model_files(model_directory)
    metadata = read_model_source(model_directory)
    with _explain_unfetched_code(model_directory):
        config = AutoConfig.from_pretrained(model_directory, trust_remote_code=trust_remote_code)
    has_head = any("ForSequenceClassification" in name for name in config.architectures or [])
    head_labels = get_head_labels(config, task)
    labels = head_labels or task.labels
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    with _explain_unfetched_code(model_directory):
        model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            model_directory,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    unloaded_keys = {
        *loading_info["missing_keys"],
        *(key for key, *_ in loading_info["mismatched_keys"]),
    }
    backbone_prefix = f"{model.base_model_prefix}."
    if unloaded_backbone_keys := sorted(
        key for key in unloaded_keys if key.startswith(backbone_prefix) and "pooler" not in key
    ):
        raise StudyError(
            f"`model`: the weights of {metadata['model']} do not match its config.json, so "
            f"{len(unloaded_backbone_keys)} tensors, such as {unloaded_backbone_keys[0]}, would be "
            "randomly initialised. Save the model again with `save_pretrained`."
        )
    if has_head and not head_labels:
        _reset_head(model)
    # A decoder's head reads the last token that is not padding, and it can take the padding id
    # from either the top-level config or the text config.
    pad_setting = {"pad_token_id": metadata["pad_id"]} if hasattr(model, "score") else {}
    for model_config in (model.config, model.config.get_text_config()):
        model_config.update(pad_setting | {"use_cache": False})
    return model
