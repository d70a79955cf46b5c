"""Check that the installed torch build can use the GPU, and name a compatible build if not."""

import re
from typing import NamedTuple

import torch

from cnli_study.base.errors import StudyError

_MAX_CAPABILITY_OF_CUDA_12_6 = (9, 0)


class _TorchBuild(NamedTuple):
    """A torch build, with the versions that may be installed and the effect of doing so."""

    backend: str
    requirement: str
    effect: str


_CURRENT_BUILD = _TorchBuild("cu132", "torch==2.16.*", "installs torch 2.16 for CUDA 13.2")
_LEGACY_BUILD = _TorchBuild(
    "cu126",
    "torch>=2.11,<2.16",
    "downgrades torch below the tested 2.16, which has no CUDA 12 build, and fails if no older "
    "release supports this Python version",
)


def _build_gpu_error(problem: str, build: _TorchBuild) -> StudyError:
    """Return an error that states `problem`, the command that installs `build`, and its effect."""
    return StudyError(
        f"This job was given a GPU, but torch {torch.__version__} {problem}. In the project's "
        f"environment, run `pip install uv && uv pip install --reinstall-package torch "
        f"--torch-backend {build.backend} '{build.requirement}'`. This {build.effect}. "
        "To train on the CPU, set `device: cpu`."
    )


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether code built for `architectures` runs on a GPU of this compute capability.

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all
    later GPUs. A build that lists no recognised architecture is assumed to be compatible.
    """
    matches = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in architectures]
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    return not targets or any(
        target <= capability and (prefix == "compute" or target[0] == capability[0])
        for prefix, target in targets
    )


def check_gpu() -> None:
    """Raise `StudyError` if torch detects no GPU, or has no kernels for the GPU."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            raise _build_gpu_error("was built without CUDA", _CURRENT_BUILD)
        raise _build_gpu_error(
            "detects none. If `nvidia-smi` lists one on this node, the driver is too old for CUDA "
            f"{torch.version.cuda} (CUDA 13 needs driver 580), and updating it is the best fix",
            _LEGACY_BUILD,
        )
    capability = torch.cuda.get_device_capability()
    if not _has_kernels(capability, torch.cuda.get_arch_list()):
        build = _LEGACY_BUILD if capability <= _MAX_CAPABILITY_OF_CUDA_12_6 else _CURRENT_BUILD
        raise _build_gpu_error(f"has no kernels for the {torch.cuda.get_device_name()}", build)
