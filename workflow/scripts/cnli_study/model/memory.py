"""Estimate the memory that training needs, and explain out-of-memory errors."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from cnli_study.base import machine
from cnli_study.base.errors import StudyError
from cnli_study.model.runtime import DTYPES, Runtime

_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can(not|'t) allocate memory|ALLOC_FAILED", re.IGNORECASE
)
# The activations saved for the backward pass, per input or output feature of a linear layer.
_ACTIVATIONS_PER_FEATURE = 1.5
_USABLE_MEMORY_FRACTION = 0.7
# Maps whether GPU memory ran out to the device's name and a hint about other processes.
_CONCURRENCY_HINTS = {
    True: ("GPU", "free memory on the GPU, where this job ran alone regardless of `jobs_per_gpu`"),
    False: (
        "machine",
        "raise `threads_per_job` so that fewer jobs run at once (or request more memory in SLURM)",
    ),
}


def estimate_activation_bytes(model: Any, token_count: int, runtime: Runtime) -> float:
    """Estimate the activation memory of `token_count` tokens without gradient checkpointing."""
    modules = (module for name, module in model.named_modules() if "lora_" not in name)
    weights = (
        module._parameters.get("weight")
        for module in modules
        if not isinstance(module, torch.nn.Embedding)
    )
    feature_count = sum(
        sum(weight.shape) for weight in weights if weight is not None and weight.ndim == 2
    )
    return float(
        _ACTIVATIONS_PER_FEATURE * feature_count * token_count * DTYPES[runtime.precision].itemsize
    )


def _measure_free_bytes(runtime: Runtime) -> float:
    """Return this job's share of the device's memory, minus the memory that it already uses."""
    if runtime.device.type == "cpu":
        return (
            machine.get_memory_limit_bytes() * torch.get_num_threads() / machine.count_cores()
            - machine.get_peak_resident_bytes()
        )
    return float(torch.cuda.mem_get_info()[0])


def is_gpu_shared(runtime: Runtime) -> bool:
    """Return whether other jobs may use this job's GPU."""
    return runtime.device.type == "cuda" and runtime.execution.jobs_per_gpu > 1


def needs_checkpointing(model: Any, token_count: int, runtime: Runtime) -> bool:
    """Return whether a micro-batch of `token_count` tokens needs gradient checkpointing.

    An explicit `gradient_checkpointing` setting takes precedence. Checkpointing changes no result,
    so the decision can depend on the memory that is currently free. A shared GPU never enables it.
    """
    if (setting := runtime.execution.gradient_checkpointing) is not None:
        return setting
    if is_gpu_shared(runtime):
        return False
    # Each trainable parameter has a gradient and two Adam moments, of 4 bytes each.
    optimizer_bytes = 12 * sum(
        parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    activation_bytes = estimate_activation_bytes(model, token_count, runtime)
    available_bytes = _measure_free_bytes(runtime) - optimizer_bytes
    return activation_bytes > _USABLE_MEMORY_FRACTION * available_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the type or message of `error` indicates a failed memory allocation."""
    has_memory_error_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return has_memory_error_type or (
        isinstance(error, RuntimeError | OSError)
        and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


@contextmanager
def explain_out_of_memory(activity: str, hint: str) -> Iterator[None]:
    """Convert an out-of-memory error in the block into a `StudyError`.

    Args:
        activity: The operation in progress, such as "training".
        hint: A sentence, without its full stop, that names the setting to change.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        is_gpu = isinstance(error, torch.OutOfMemoryError) or "CU" in str(error)
        device_name, concurrency_hint = _CONCURRENCY_HINTS[is_gpu]
        message = (
            f"The {device_name} ran out of memory while {activity}. {hint}, or {concurrency_hint}."
        )
        raise StudyError(message) from error


def explain_model_out_of_memory(precision: str, lora_rank: int) -> AbstractContextManager[None]:
    """Return an `explain_out_of_memory` context whose hint reduces the memory of the weights."""
    settings = "`precision: bf16`" if lora_rank else "`lora: 8` with `precision: bf16`"
    is_minimal = lora_rank and precision == "bf16"
    hint = (
        "Choose a smaller `model`"
        if is_minimal
        else f"Set {settings}, which halves the memory of the weights"
    )
    return explain_out_of_memory("allocating the model", hint)
