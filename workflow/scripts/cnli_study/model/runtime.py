"""Configure the device, precision and threads of one job."""

import ctypes
import platform
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from cnli_study.base import machine
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.base.package import __version__
from cnli_study.domain.outputs import PredictionMetadata
from cnli_study.domain.runs import Execution
from cnli_study.model import set_environment_defaults
from cnli_study.model.gpu_compatibility import check_gpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# These are the `mallopt` parameter numbers in glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _reuse_freed_memory() -> None:
    """Stop glibc from returning large freed tensors to the kernel, which costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _may_overflow_fp16(model_directory: Path) -> bool:
    """Return whether the model was pretrained in bf16, so that fp16 activations can become NaN."""
    config = read_json(model_directory / "config.json")
    is_bf16 = "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))
    return is_bf16 or any(family in config.get("model_type", "") for family in ("t5", "gemma"))


def choose_precision(device: str, model_directory: Path | None = None) -> str:
    """Return the precision that `precision: auto` selects on `device`.

    That is bf16 if the device supports it natively. Otherwise it is fp32 on a CPU, and fp16 on a
    GPU unless the model in `model_directory` can overflow in fp16.

    Raises:
        StudyError: If `device` is a GPU that torch cannot use.
    """
    if device == "cpu":
        return "bf16" if machine.has_native_bf16() else "fp32"
    check_gpu()
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp32" if model_directory and _may_overflow_fp16(model_directory) else "fp16"


def list_usable_precisions(device: str, requested: str, model_directory: Path) -> list[str]:
    """Return the precisions in which a stored run can resume on `device`. New runs use the first.

    `requested` is the `precision` setting. Any value but "auto" is the only usable precision.
    """
    if requested != "auto":
        return [requested]
    fp16 = ["fp16"] if device == "cuda" and not _may_overflow_fp16(model_directory) else []
    return list(dict.fromkeys([choose_precision(device, model_directory), "fp32", *fp16]))


class Runtime:
    """The device, precision and fp16 gradient scaler of a job."""

    def __init__(self, execution: Execution, precision: str) -> None:
        """Resolve `precision`, and configure threads, allocator and logging for the process.

        Raises:
            StudyError: If torch cannot use the GPU, or fp16 is requested on a CPU.
        """
        is_cpu = execution.device == "cpu"
        if not is_cpu:
            check_gpu()
        if is_cpu and precision == "fp16":
            raise StudyError("`precision: fp16` needs a GPU. On a CPU use auto, fp32 or bf16.")
        set_environment_defaults()
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        torch.set_num_threads(min(execution.threads, machine.count_cores()))
        if is_cpu:
            _reuse_freed_memory()
        else:
            # cuDNN builds a new execution plan for every shape, and the batches have many shapes.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.execution = execution
        self.precision = choose_precision(execution.device) if precision == "auto" else precision
        self.device = torch.device(execution.device)
        self.scaler = torch.amp.GradScaler(execution.device) if self.precision == "fp16" else None

    def use_autocast(self) -> AbstractContextManager[Any]:
        """Return the mixed-precision context for a forward pass, which is a no-op in fp32."""
        if self.precision == "fp32":
            return nullcontext()
        # The cache is disabled because cached casts would outlive the capture of a CUDA graph.
        return torch.autocast(self.device.type, DTYPES[self.precision], cache_enabled=False)

    def describe(self) -> PredictionMetadata:
        """Return the device name, precision, thread count and library versions, for the record."""
        is_cuda = self.device.type == "cuda"
        libraries = ("torch", "transformers", "accelerate", "tokenizers", "numpy")
        return {
            "device": torch.cuda.get_device_name() if is_cuda else "cpu",
            "precision": self.precision,
            "threads": torch.get_num_threads(),
            "versions": {
                "cnli-study": __version__,
                "python": platform.python_version(),
                **{library: version(library) for library in libraries},
            },
        }
