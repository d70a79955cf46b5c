"""Detect the GPUs available to this process, using nvidia-smi instead of torch where possible."""

import gc
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_DRIVER_DEVICE_FILES = ("/dev/kfd", "/dev/nvidiactl")
_TORCH_DEVICE_COUNT_ARGV = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
# A profile such as 3g.20gb. One such as 1c.3g.20gb shares its memory, and does not match.
_MIG_PROFILE_PATTERN = re.compile(r"MIG \d+g\.(\d+)gb.*UUID: (MIG-[^)\s]+)")


def _capture_stdout(*argv: str) -> str | None:
    """Run `argv` and return its standard output, or None if it is not installed or fails."""
    if shutil.which(argv[0]) is None:
        return None
    process = subprocess.run(argv, capture_output=True, text=True, check=False)
    return None if process.returncode else process.stdout


def get_visibility_variable() -> str:
    """Return the name of the environment variable that restricts a process to certain GPUs.

    ROCm also reads CUDA_VISIBLE_DEVICES, unless HIP_VISIBLE_DEVICES is set.
    """
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def parse_visible_devices() -> list[str] | None:
    """Return the device ids in the GPU visibility variable, or None if it is not set."""
    value = os.environ.get(get_visibility_variable())
    return None if value is None else [entry.strip() for entry in value.split(",") if entry.strip()]


def _query_gpu_indexes() -> list[str] | None:
    """Return the GPU indexes that nvidia-smi lists, or None if it is absent or lists none."""
    output = _capture_stdout("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")
    return output.split() if output else None


def _query_mig_instances() -> dict[str, list[str]]:
    """Return the UUIDs of each GPU's MIG instances, by GPU index. A process can use only one."""
    parts = re.split(r"^GPU (\d+):", _capture_stdout("nvidia-smi", "-L") or "", flags=re.MULTILINE)
    return {
        gpu_index: re.findall(r"UUID: (MIG-[^)\s]+)", description)
        for gpu_index, description in zip(parts[1::2], parts[2::2], strict=True)
    }


def is_driver_failing() -> bool:
    """Return whether nvidia-smi is installed but fails or lists no GPU."""
    return bool(shutil.which("nvidia-smi")) and _query_gpu_indexes() is None


def list_visible_gpus(*, is_required: bool = False) -> list[str]:
    """Return an id for each usable GPU or MIG instance, valid in the GPU visibility variable.

    If nvidia-smi lists no GPU, torch counts the devices in a subprocess. That is slow, so it is
    done only if a driver appears to be installed or `is_required` says that a GPU was requested.
    """
    if (requested_ids := parse_visible_devices()) in ([], ["-1"]):
        return []
    if (installed_ids := _query_gpu_indexes()) is None:
        may_have_gpu = (
            is_required
            or is_driver_failing()
            or any(Path(device_file).exists() for device_file in _DRIVER_DEVICE_FILES)
        )
        output_tokens = (
            (_capture_stdout(*_TORCH_DEVICE_COUNT_ARGV) or "").split() if may_have_gpu else []
        )
        gpu_count = int(output_tokens[-1]) if output_tokens else 0
        return (requested_ids or list(map(str, range(gpu_count))))[:gpu_count]
    visible_ids, mig_instances = [], _query_mig_instances()
    for device_id in installed_ids if requested_ids is None else requested_ids:
        # CUDA ignores the first invalid id and all that follow it.
        if device_id not in installed_ids and not device_id.startswith(("GPU-", "MIG-")):
            break
        visible_ids += mig_instances.get(device_id) or [device_id]
    return visible_ids


def query_shareable_bytes(gpu_ids: list[str]) -> list[float]:
    """Return the memory that concurrent processes can allocate on each of `gpu_ids`.

    That is the free memory of a GPU, and the nominal size of a MIG instance. It is 0 if nvidia-smi
    does not report it, or if the GPU's compute mode does not admit several processes.
    """
    query = "--query-gpu=index,uuid,memory.free,compute_mode"
    output = _capture_stdout("nvidia-smi", query, "--format=csv,noheader,nounits") or ""
    listing, mig_instances = _capture_stdout("nvidia-smi", "-L") or "", _query_mig_instances()
    mig_bytes = {uuid: int(size) * 1e9 for size, uuid in _MIG_PROFILE_PATTERN.findall(listing)}
    bytes_by_id: dict[str, float] = {}
    for index, uuid, free_mib in re.findall(r"^(\d+), (\S+), (.+), Default$", output, re.MULTILINE):
        if instance_ids := mig_instances.get(index):
            bytes_by_id |= {mig_id: mig_bytes.get(mig_id, 0) for mig_id in instance_ids}
        elif free_mib.isdecimal():
            bytes_by_id |= dict.fromkeys((index, uuid), int(free_mib) * 2**20)
    return [bytes_by_id.get(gpu_id, 0) for gpu_id in gpu_ids]


def release_gpu_memory() -> None:
    """Return the memory of this process's unreachable tensors to the driver.

    The CUDA context remains allocated until the process exits.
    """
    gc.collect()
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # The failed allocation may have been the context itself.
            torch.cuda.empty_cache()
