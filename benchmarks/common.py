"""Save benchmark results, and measure the time and memory of a subprocess."""

import os
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

from cnli_study.base import machine
from cnli_study.base.files import Json, write_json
from cnli_study.base.package import ROOT

JOB_COMMAND = [sys.executable, "-S", str(ROOT / "workflow" / "scripts" / "job.py")]
_INSTRUCTION_SETS = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def save_results(name: str, results: Json) -> None:
    """Write `results`, with the date and the hardware, to results/benchmarks/NAME.json."""
    flags = [flag for flag in _INSTRUCTION_SETS if flag in machine.get_cpu_flags()]
    hardware = {
        "cpu": machine.get_cpu_name(),
        "instructions": flags,
        "cores": machine.count_cores(),
    }
    path = Path("results", "benchmarks", f"{name}.json")
    write_json(path, {"date": date.today().isoformat(), **hardware, **results})
    print(f"Wrote {path}")


def convert_max_rss_to_bytes(max_rss: int) -> int:
    """Return `ru_maxrss` in bytes. It is reported in bytes on macOS, and in KiB on Linux."""
    return max_rss if sys.platform == "darwin" else max_rss * 1024


def measure_command(command: list[str], working_directory: Path) -> Json:
    """Run `command`, and return its wall time as `seconds`, its CPU time and its peak RSS.

    Raises:
        subprocess.CalledProcessError: If the command fails.
    """
    start_time = time.perf_counter()
    process = subprocess.Popen(command, cwd=working_directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command[:3])
    seconds = round(time.perf_counter() - start_time, 1)
    return {
        "seconds": seconds,
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(convert_max_rss_to_bytes(usage.ru_maxrss) / 1e9, 2),
    }
