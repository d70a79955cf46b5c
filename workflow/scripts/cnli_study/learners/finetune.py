"""The default kind of learner, which fine-tunes a pretrained transformer with `model/`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, override

from cnli_study.base import machine
from cnli_study.base.files import Json
from cnli_study.base.formatting import format_count, join_words
from cnli_study.domain.job_specs import TokenizeSpec
from cnli_study.domain.learner import Learner
from cnli_study.domain.model_files import ROBERTA_BASE_PARAMETERS
from cnli_study.domain.runs import Execution, LearnerSpec, Recipe, RunSpec
from cnli_study.learners.gpu_memory import GpuMemoryEstimator
from cnli_study.learners.kind import DiskUsage, LearnerKind, TrainingSummary, Workload

if TYPE_CHECKING:
    from cnli_study.config.schema import ModelEntry

# Time limits assume a slow GPU. A job that still times out resumes with a longer limit.
_SLOW_GPU_ROWS_PER_SECOND = 200
# Unit: multiples of roberta-base's parameter count.
_SLOW_GPU_MAX_MODEL_SIZE = 3
_STARTUP_MINUTES = 10
_BASE_MEMORY_BYTES = 4e9
# The peak memory while a model loads, as a multiple of the size of its weights.
_LOADING_MEMORY_FACTOR = 1.25
_EVALUATION_COPY_COUNT = 3
# The CUDA context and the workspaces of its libraries.
_GPU_CONTEXT_BYTES = 1e9
# The activations of a prediction batch with the default `prediction_tokens`.
_GPU_PREDICTION_BYTES = 2e9
# The weights, the gradients and two optimizer moments.
_GPU_COPY_COUNT = 4
# The activations that a token saves for the backward pass, per parameter and unit of 1 / width.
_ACTIVATION_FACTOR = 2.25
_PRECISION_DESCRIPTIONS = {
    "fp32": "32-bit precision",
    "bf16": "bfloat16 mixed precision",
    "fp16": "float16 mixed precision",
}


def _estimate_width(parameter_count: int) -> float:
    """Return the hidden size of a typical transformer with `parameter_count` parameters."""
    return math.cbrt(8 * parameter_count)


def _estimate_trainable_bytes(workload: Workload) -> float:
    """Return the size of one fp32 copy of the trainable parameters.

    For LoRA, this is a high estimate of the adapters and the head of a typical transformer.
    """
    parameter_count, lora_rank = workload.parameter_count, workload.run.recipe.lora
    if not lora_rank:
        return 4 * parameter_count
    width = _estimate_width(parameter_count)
    return 4 * min(parameter_count, 3.0 * lora_rank * parameter_count / width + 2 * width**2)


def _count_state_copies(run: RunSpec) -> int:
    """Return the number of copies of the trainable parameters to budget for a training job.

    They cover the weights, the gradients, two optimizer moments, a snapshot per selection rule,
    and the resume state, which duplicates what it saves.
    """
    return 2 * (3 + len(run.rules))


class FinetuneKind(LearnerKind, GpuMemoryEstimator):
    """Fine-tuning of a Hub model or a local model directory, as a sequence classifier."""

    entry_keys = ("lora",)
    recipe_keys = frozenset(Recipe.get_stored_fields()) - {"seed"}
    uses_pretrained_model = True
    saves_checkpoints = True
    supports_scores = False
    preload_modules = ("cnli_study.model.preload",)

    @override
    def create_learner(self, run: RunSpec, execution: Execution) -> Learner:
        from cnli_study.model.finetuner import Finetuner

        return Finetuner(run, execution)

    @override
    def expand_entry(self, entry: Json, base_directory: Path) -> Json:
        """Resolve a local model to PATH@CHECKSUM. The fetched weights are the fingerprint."""
        from cnli_study.config.schema import derive_model_name
        from cnli_study.config.shorthand import resolve_model

        if not isinstance(entry.get("model"), str):
            return entry
        resolved_model = resolve_model(entry["model"], base_directory)
        return {"name": derive_model_name(resolved_model), **entry, "model": resolved_model}

    @override
    def build_spec(self, entry: "ModelEntry") -> LearnerSpec:
        return LearnerSpec(self.name)

    @override
    def prepare_inputs(self, spec: TokenizeSpec) -> None:
        from cnli_study.model.tokens import run_tokenize_job

        run_tokenize_job(spec)

    @override
    def uses_gpu(self, entry: "ModelEntry") -> bool:
        return True

    @override
    def estimate_minutes(self, workload: Workload, row_equivalents: float) -> float:
        relative_size = max(0.25, workload.parameter_count / ROBERTA_BASE_PARAMETERS)
        # Time grows sublinearly for large models: they only fit on faster GPUs, which they also
        # utilize better.
        relative_size = min(relative_size, math.sqrt(relative_size * _SLOW_GPU_MAX_MODEL_SIZE))
        return _STARTUP_MINUTES + row_equivalents * relative_size / _SLOW_GPU_ROWS_PER_SECOND / 60

    @override
    def estimate_memory_mb(self, workload: Workload) -> float:
        recipe, frozen_bytes = workload.run.recipe, 0.0
        if recipe.lora:
            is_half_precision = recipe.precision == "bf16" or (
                recipe.precision == "auto" and (workload.uses_gpu or machine.has_native_bf16())
            )
            bytes_per_parameter = 2 if is_half_precision else 4
            frozen_bytes = _LOADING_MEMORY_FACTOR * bytes_per_parameter * workload.parameter_count
        copy_count = (
            _count_state_copies(workload.run) if workload.is_training else _EVALUATION_COPY_COUNT
        )
        trainable_bytes = copy_count * _estimate_trainable_bytes(workload)
        return (_BASE_MEMORY_BYTES + frozen_bytes + trainable_bytes) / 1e6

    @override
    def estimate_gpu_bytes(self, workload: Workload, tokens_per_row: int) -> float:
        recipe, parameter_count = workload.run.recipe, workload.parameter_count
        bytes_per_value = 4 if recipe.precision == "fp32" else 2
        values_per_token = _ACTIVATION_FACTOR * parameter_count / _estimate_width(parameter_count)
        activation_bytes = bytes_per_value * values_per_token * recipe.batch_size * tokens_per_row
        # Frozen weights are in fp32 on a GPU without bf16.
        frozen_bytes = 4 * parameter_count if recipe.lora else 0
        return (
            _GPU_CONTEXT_BYTES
            + frozen_bytes
            + _GPU_COPY_COUNT * _estimate_trainable_bytes(workload)
            + max(activation_bytes, _GPU_PREDICTION_BYTES)
        )

    @override
    def estimate_disk_usage(self, workload: Workload) -> DiskUsage:
        checkpoint_bytes = _estimate_trainable_bytes(workload)
        return DiskUsage(checkpoint_bytes, _count_state_copies(workload.run) * checkpoint_bytes)

    @override
    def describe_training(self, summary: TrainingSummary) -> list[str]:
        study, source = summary.study, summary.records[0].model
        adapters = f" with LoRA adapters of rank {study.lora}" if study.lora else ""
        precisions = dict.fromkeys(record.precision for record in summary.records)
        precision_text = join_words(_PRECISION_DESCRIPTIONS.get(name, name) for name in precisions)
        devices = dict.fromkeys(record.device for record in summary.records)
        device_text = join_words("a CPU" if device == "cpu" else device for device in devices)
        return [
            f"We fine-tuned {source['model']} (revision {str(source['revision'])[:12]}){adapters} "
            f"{summary.task}, in {summary.run_counts}",
            f"Runs took {summary.step_counts} steps of AdamW, on a schedule of "
            f"{format_count(study.epochs, 'epoch')}, with batch size {summary.batch_sizes}, peak "
            f"learning rate {summary.learning_rates}, {study.warmup * 100:g}% linear warm-up and "
            f"then linear decay, weight decay {study.weight_decay:g}, gradients clipped at "
            f"{study.clip_norm:g} and at most {study.max_length} tokens, in {precision_text} on "
            f"{device_text}.",
        ]
