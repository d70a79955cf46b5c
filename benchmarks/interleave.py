"""Time implementations in alternating rounds.

Each runs in a separate process, so it has its own allocator and peak memory.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.common import convert_max_rss_to_bytes
from benchmarks.contenders import BenchmarkCase, PauseCallback
from cnli_study.base.files import Json
from cnli_study.model.tokens import Tokens

Implementation = Callable[[BenchmarkCase, PauseCallback], None]


@dataclass
class Timing:
    """The duration of each round after the warm-up round, and the peak memory of all workers."""

    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0


def _run_worker(implementation: Implementation, case: BenchmarkCase, pipe: Connection) -> None:
    """Run `implementation`. At each pause, send its time and peak memory, and wait for a reply."""
    is_cuda = case.execution.device == "cuda"
    start_time = time.perf_counter()

    def pause_timer() -> None:
        nonlocal start_time
        if is_cuda:
            torch.cuda.synchronize()
        elapsed_seconds = time.perf_counter() - start_time
        host_peak = convert_max_rss_to_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        pipe.send((elapsed_seconds, torch.cuda.max_memory_reserved() if is_cuda else host_peak))
        pipe.recv()
        start_time = time.perf_counter()

    implementation(case, pause_timer)


def run_interleaved(
    entries: dict[str, list[tuple[Implementation, BenchmarkCase]]],
) -> dict[str, Timing]:
    """Run one round of each entry in turn until all finish, and return the timings by name.

    The workers of one entry run concurrently, and the slowest determines the round's duration.
    """
    # The fork server imports torch once, and initialises no GPU or thread pool before it forks.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.interleave"])
    pipes: dict[str, list[Connection]] = {name: [] for name in entries}
    processes = []
    for name, workers in entries.items():
        for implementation, case in workers:
            parent_pipe, child_pipe = context.Pipe()
            processes.append(
                context.Process(
                    target=_run_worker, args=(implementation, case, child_pipe), daemon=True
                )
            )
            processes[-1].start()
            child_pipe.close()
            parent_pipe.recv()
            pipes[name].append(parent_pipe)
    timings = {name: Timing() for name in entries}
    round_counts = {name: len(workers[0][1].rounds) for name, workers in entries.items()}
    for round_index in range(max(round_counts.values())):
        for name in (name for name in entries if round_index < round_counts[name]):
            for pipe in pipes[name]:
                pipe.send(None)
            seconds, peaks = zip(*(pipe.recv() for pipe in pipes[name]), strict=True)
            timings[name].seconds += [max(seconds)] if round_index else []
            timings[name].peak_bytes = sum(peaks)
    for pipe in (pipe for entry_pipes in pipes.values() for pipe in entry_pipes):
        pipe.send(None)
    for process in processes:
        process.join()
    return timings


def summarize_values(values: Any) -> Json:
    """Return the median, minimum and maximum of `values`, to four significant digits."""
    minimum, median, maximum = (float(f"{value:.4g}") for value in np.quantile(values, [0, 0.5, 1]))
    return {"median": median, "min": minimum, "max": maximum}


def summarize_timings(timings: dict[str, Timing], items_per_round: int) -> Json:
    """Return each entry's seconds per item, time relative to the entry "ours", and peak memory.

    An item is a training step or a predicted row. Ratios are taken within the same round.
    """
    reference_seconds = np.array(timings["ours"].seconds)
    return {
        name: {
            "seconds": summarize_values(np.array(timing.seconds) / items_per_round),
            "times_ours": summarize_values(
                timing.seconds / reference_seconds[: len(timing.seconds)]
            ),
            "peak_gb": round(timing.peak_bytes / 1e9, 2),
        }
        for name, timing in timings.items()
    }


def rotate_largest_first(rounds: NDArray[np.int64], tokens: Tokens) -> NDArray[np.int64]:
    """Return `rounds`, rotated so that the round with the most tokens is the warm-up round.

    Memory then reaches the size that it has in a long run before any round is timed.
    """
    largest_index = tokens.lengths[rounds].sum(axis=(1, 2)).argmax()
    return np.roll(rounds, -largest_index, axis=0)
