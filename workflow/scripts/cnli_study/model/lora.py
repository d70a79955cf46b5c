"""Low-rank adapters (LoRA) through peft, which is imported only by runs that use them."""

from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cnli_study.domain.model_source import ModelSource


def _apply_lora_layer(layer: Any, values: Tensor) -> Tensor:
    """Compute peft's forward pass, saving its fp32 copy of the input and two memory passes."""
    output = layer.base_layer(values)
    down_weight, up_weight = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    low_rank = F.linear(values, down_weight).flatten(0, -2) * layer.scaling["default"]
    # A contiguous transpose makes the matrix multiplication for its gradient much faster.
    return torch.addmm(output.flatten(0, -2), low_rank, up_weight.T.contiguous()).view_as(output)


def _prepare_peft_model(model: Any) -> Any:
    """Return `model` with its fully trained modules in fp32 and the faster forward pass."""
    from peft.tuners.lora import Linear

    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data = parameter.data.float()
    for layer in (module for module in model.modules() if type(module) is Linear):
        layer.forward = MethodType(_apply_lora_layer, layer)
    return model


def add_adapters(model: Any, rank: int) -> Any:
    """Return a peft model with adapters of `rank` on every linear layer of the backbone.

    The head and any pooler get no adapters, and are trained in full.
    """
    from peft import LoraConfig, get_peft_model

    backbone = model.base_model
    modules_to_save = [
        name
        for name, child in model.named_children()
        if child is not backbone and list(child.parameters())
    ]
    if getattr(backbone, "pooler", None):
        modules_to_save.append("pooler")
    target_layers = {
        name: layer
        for name, layer in backbone.named_modules(prefix=model.base_model_prefix)
        if isinstance(layer, nn.Linear | Conv1D) and "pooler" not in name
    }
    config = LoraConfig(
        task_type="SEQ_CLS",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(target_layers),
        modules_to_save=modules_to_save,
        fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in target_layers.values()),
    )
    return _prepare_peft_model(get_peft_model(model, config))


def set_base_model_reference(model: Any, metadata: ModelSource, pretrained_directory: Path) -> None:
    """Record the base model in the adapter config, so that peft can load a checkpoint by itself."""
    config = model.peft_config["default"]
    # A local model's revision is a SHA-256 digest, and a Hub model's is a shorter commit hash.
    is_local = len(metadata["revision"] or "") == 64
    config.base_model_name_or_path = (
        str(pretrained_directory.resolve()) if is_local else metadata["model"]
    )
    config.revision = None if is_local else metadata["revision"]


def has_adapters(checkpoint: Path) -> bool:
    """Return whether the `checkpoint` directory contains adapters instead of a full model."""
    return (checkpoint / "adapter_config.json").exists()


def load_adapters(base_model: Any, checkpoint: Path) -> Any:
    """Return a peft model of `base_model` with the adapters in `checkpoint`.

    The adapters are not merged, because bf16 would round away most of a small update.
    """
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    config = PeftConfig.from_pretrained(str(checkpoint))
    config.base_model_name_or_path = None  # The base model was loaded from a different path.
    model = _prepare_peft_model(get_peft_model(base_model, config))
    set_peft_model_state_dict(model, load_file(checkpoint / "adapter_model.safetensors"))
    return model
