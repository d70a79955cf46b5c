"""A sequence classifier whose logits are always in the order of its task's labels."""

import shutil
import warnings
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_atomically
from cnli_study.domain.model_source import read_model_source
from cnli_study.domain.tasks import Task
from cnli_study.model import lora, padding_free
from cnli_study.model.batches import Batch
from cnli_study.model.dropout import use_cpu_dropout
from cnli_study.model.linear import use_cpu_linears
from cnli_study.model.loading import check_model_files, get_head_labels, load_model
from cnli_study.model.memory import is_gpu_shared
from cnli_study.model.padding import PADDING_TOLERANCE, choose_padding_side, compute_padded_logits
from cnli_study.model.runtime import Runtime

_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.py",
)


def get_trainable_state(model: torch.nn.Module) -> dict[str, Tensor]:
    """Return the model's `state_dict` without its frozen parameters."""
    # A tied weight has several names, and all of them must be excluded.
    named_parameters = model.named_parameters(remove_duplicate=False)
    frozen_names = {name for name, parameter in named_parameters if not parameter.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen_names}


def _choose_base_dtype(lora_rank: int, precision: str) -> torch.dtype:
    """Return the dtype of the base weights. LoRA freezes them, so they need no fp32 copy."""
    return torch.bfloat16 if lora_rank and precision == "bf16" else torch.float32


class Classifier:
    """A transformers model on its device, with the forward pass that suits it."""

    def __init__(self, model: Any, model_directory: Path, runtime: Runtime, task: Task) -> None:
        """Wrap `model`, whose tokenizer and source.json are in `model_directory`."""
        self.model, self.runtime = model.to(runtime.device).eval(), runtime
        self.metadata = read_model_source(model_directory)
        if runtime.device.type == "cpu":
            use_cpu_linears(model)
        execution = runtime.execution
        allows_packing = execution.forward != "stock" and not execution.gradient_checkpointing
        self.is_padding_free = allows_packing and padding_free.supports_model(model)
        self._has_adapters = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        head_labels = get_head_labels(model.config, task) or task.labels
        self._logit_indices = torch.tensor(
            list(map(head_labels.index, task.labels)), device=runtime.device
        )
        self.is_checkpointing, self._pads_left, self._is_batch_invariant = False, False, True
        if not self.is_padding_free:
            use_cpu_dropout(model)
            self._pads_left, padding_error = choose_padding_side(
                model, self.metadata, model_directory
            )
            self._is_batch_invariant = padding_error <= PADDING_TOLERANCE

    @classmethod
    def from_pretrained(
        cls, model_directory: Path, runtime: Runtime, task: Task, lora_rank: int = 0
    ) -> Self:
        """Load a pretrained model for fine-tuning.

        If `lora_rank` is not 0, only LoRA adapters, the head and any pooler are trainable.

        Raises:
            StudyError: If the model cannot be loaded, or a row's logits depend on its batch.
        """
        trust_remote_code = runtime.execution.trust_remote_code
        dtype = _choose_base_dtype(lora_rank, runtime.precision)
        model = load_model(model_directory, task, trust_remote_code, dtype)
        classifier = cls(
            lora.add_adapters(model, lora_rank) if lora_rank else model,
            model_directory,
            runtime,
            task,
        )
        if not classifier._is_batch_invariant:
            raise StudyError(
                f"`model`: {classifier.metadata['model']} ({type(model).__name__}) returns "
                "different logits for a row in a padded batch than for the row alone (relative "
                f"error above {PADDING_TOLERANCE} with padding on either side), so its scores "
                "would be unreliable. Choose another model, or train this one with a `command`."
            )
        return classifier

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Path,
        runtime: Runtime,
        task: Task,
        pretrained_directory: Path,
        training_precision: str = "fp32",
    ) -> Self:
        """Load a fine-tuned checkpoint with exactly the weights that were validated.

        A LoRA checkpoint contains no base weights. They are read from `pretrained_directory`, and
        rounded as they were in `training_precision`.
        """
        trust_remote_code = runtime.execution.trust_remote_code
        if not lora.has_adapters(checkpoint):
            return cls(load_model(checkpoint, task, trust_remote_code), checkpoint, runtime, task)
        check_model_files(checkpoint)
        base_model = load_model(
            pretrained_directory, task, trust_remote_code, _choose_base_dtype(1, training_precision)
        )
        base_model = base_model if runtime.precision == "bf16" else base_model.float()
        return cls(lora.load_adapters(base_model, checkpoint), checkpoint, runtime, task)

    def enable_gradient_checkpointing(self) -> bool:
        """Recompute each layer in the backward pass, to save memory.

        Return False if gradient checkpointing is already enabled or unsupported, or if the GPU is
        shared and the study does not request it: other jobs must not change this job's computation.
        """
        if is_gpu_shared(self.runtime) and not self.runtime.execution.gradient_checkpointing:
            return False
        model = self.model.get_base_model() if self._has_adapters else self.model
        if self.is_checkpointing or not model.supports_gradient_checkpointing:
            return False
        # The method is deprecated, but its replacement does not exist in transformers 5.17.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.is_checkpointing, self.is_padding_free = True, False
        return True

    def save_checkpoint(
        self, checkpoint: Path, weights: dict[str, Tensor], pretrained_directory: Path
    ) -> None:
        """Write `weights` and the tokenizer as a directory that transformers or peft can load.

        Raises:
            StudyError: If the directory cannot be written.
        """
        save_options = {}
        if self._has_adapters:
            lora.set_base_model_reference(self.model, self.metadata, pretrained_directory)
            save_options = {"save_embedding_layers": False}
        with write_atomically(checkpoint) as temporary_directory:
            try:
                self.model.save_pretrained(
                    str(temporary_directory), state_dict=dict(weights), **save_options
                )
            except SafetensorError as error:
                raise OSError(error) from error
            for pattern in (*_TOKENIZER_FILES, "source.json"):
                for path in pretrained_directory.glob(pattern):
                    shutil.copyfile(path, temporary_directory / path.name)

    def compute_logits(self, batch: Batch) -> Tensor:
        """Return the float32 logits of `batch`, of shape [rows, labels]."""
        with self.runtime.use_autocast():
            if self.is_padding_free:
                logits = padding_free.compute_packed_logits(
                    self.model, batch, self.metadata["uses_type_ids"]
                )
            else:
                logits = compute_padded_logits(self.model, batch, self.metadata, self._pads_left)
        return logits.float().index_select(1, self._logit_indices)
