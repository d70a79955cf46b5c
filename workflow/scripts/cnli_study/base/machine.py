"""Detect this machine's CPU and memory without importing torch."""

import os
import platform
import re
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path


def count_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _read_cpuinfo_field(*keys: str) -> str:
    """Return the first value in /proc/cpuinfo under any of `keys`, or "" if there is none."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    match = re.search(rf"^(?:{'|'.join(keys)})\s*: (.*)", text, re.MULTILINE)
    return match[1] if match else ""


def get_cpu_name() -> str:
    """Return the CPU's model name, or its architecture if the name is unavailable."""
    return _read_cpuinfo_field("model name") or platform.machine()


@cache
def get_cpu_flags() -> frozenset[str]:
    """Return the CPU's feature flags, such as `avx2`. The set is empty without /proc/cpuinfo."""
    return frozenset(_read_cpuinfo_field("flags", "Features").split())


def is_intel() -> bool:
    """Return whether the CPU's vendor is Intel."""
    return _read_cpuinfo_field("vendor_id") == "GenuineIntel"


def has_native_bf16() -> bool:
    """Return whether the CPU has AVX-512 or AMX instructions for bfloat16."""
    return any(flag in get_cpu_flags() for flag in ("avx512_bf16", "amx_bf16"))


def get_memory_limit_bytes() -> int:
    """Return the minimum of physical memory, the cgroup limit and the SLURM limit, in bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20 or limits[0])
    return min(limits)


def get_peak_resident_bytes() -> int:
    """Return the peak resident set size of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
