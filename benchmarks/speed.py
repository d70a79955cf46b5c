"""Compare roberta-base's training and prediction speed with the baselines (`make bench`)."""

import argparse
import os
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig

from benchmarks import contenders
from benchmarks.common import save_results
from benchmarks.contenders import BenchmarkCase
from benchmarks.interleave import (
    Implementation,
    rotate_largest_first,
    run_interleaved,
    summarize_timings,
    summarize_values,
)
from benchmarks.whole_job import estimate_paper_hours, measure_job
from benchmarks.workload import Workload, load_workload
from cnli_study.base import machine
from cnli_study.base.files import Json
from cnli_study.domain.runs import Execution
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.runtime import DTYPES, Runtime

Entries = dict[str, list[tuple[Implementation, BenchmarkCase]]]

# Steps and batches are per round. Two concurrent CPU jobs run `concurrent_rounds` rounds, of which
# the first is the warm-up.
_SIZES_BY_DEVICE = {
    "cpu": {
        "concurrent_rounds": 3,
        "steps": 1,
        "eval_batch_size": 32,
        "unsorted_batches": 2,
        "sorted_batches": 5,
    },
    "cuda": {
        "concurrent_rounds": 6,
        "steps": 50,
        "eval_batch_size": 256,
        "unsorted_batches": 76,
        "sorted_batches": 76,
    },
}
_JOBS_PER_GPU, _BYTES_PER_JOB = (2, 4), 4e9
# The (M, K, N) shapes of the reference matrix multiplications, and their FLOPs per round.
_GEMM_SETTINGS = {
    "cpu": ([(896, 3072, 768), (896, 768, 768), (2048, 2048, 2048)], 1e11),
    "cuda": ([(4096, 4096, 4096), (8192, 8192, 8192)], 2e14),
}


def count_training_flops(config: Any, lengths: NDArray[np.int64], device: str) -> float:
    """Return the matrix multiplication FLOPs of one training step on rows of these `lengths`.

    The count covers the forward and backward pass. On a CPU it excludes the padding of the
    attention buckets, which is not useful work.
    """
    hidden_size, intermediate_size = config.hidden_size, config.intermediate_size
    row_count, token_count, width = len(lengths), int(lengths.sum()), int(lengths.max())
    token_pair_count = int((lengths**2).sum()) if device == "cpu" else row_count * width**2
    weights_per_layer = 4 * hidden_size**2 + 2 * hidden_size * intermediate_size
    full_layer_macs = (config.num_hidden_layers - 1) * (
        token_count * weights_per_layer + 2 * token_pair_count * hidden_size
    )
    last_layer_macs = row_count * (
        weights_per_layer + 2 * config.num_attention_heads * width * hidden_size
    )
    # A multiply-accumulate (MAC) is 2 FLOPs, and the backward pass costs two forward passes.
    return 6.0 * float(
        full_layer_macs + last_layer_macs + row_count * hidden_size * (hidden_size + 3)
    )


def _build_gemm_candidates(case: BenchmarkCase) -> dict[str, tuple[Implementation, int]]:
    """Return the candidates for the fastest matrix multiplication, with their FLOPs per round."""
    shapes, flops_per_round = _GEMM_SETTINGS[case.execution.device]
    candidates: dict[str, tuple[Implementation, int]] = {}
    for library, shape in product(contenders.list_gemm_libraries(case), shapes):
        repeat_count = int(flops_per_round / (2 * prod(shape)))
        multiply = partial(
            contenders.multiply_matrices, library=library, shape=shape, repeat_count=repeat_count
        )
        candidates[f"{library} at {shape}"] = (multiply, 2 * prod(shape) * repeat_count)
    return candidates


def _estimate_max_gpu_jobs() -> int:
    """Return the largest number of concurrent jobs that can be benchmarked on this GPU.

    All entries keep their memory at the same time, and each job needs a core to launch kernels.
    """
    memory_limit = (torch.cuda.mem_get_info()[1] / _BYTES_PER_JOB - 6) / 3
    return min(machine.count_cores(), int(memory_limit))


def _compute_gpu_throughput(training_results: Json) -> dict[str, float]:
    """Return the GPU's total steps per second for each `forward` and `jobs_per_gpu` setting."""
    return {
        name: round(
            int(name.split("_")[-2] if name.endswith("jobs") else 1) / result["seconds"]["median"],
            1,
        )
        for name, result in training_results.items()
        if name.startswith("ours")
    }


def _build_baselines(name: str, implementation: Implementation, case: BenchmarkCase) -> Entries:
    """Return entries for `implementation` in its default of fp32 and in the case's precision."""
    precisions = dict.fromkeys(["fp32", case.precision])
    return {
        f"{name}_{precision}": [(implementation, replace(case, precision=precision))]
        for precision in precisions
    }


def _measure_training(
    workload: Workload, execution: Execution, precision: str, batch_size: int, round_count: int
) -> Json:
    """Time training against `Trainer` and the fastest matrix multiplication.

    `round_count` includes the warm-up round.
    """
    sizes = _SIZES_BY_DEVICE[execution.device]
    schedule = build_batch_schedule(
        len(workload.train_tokens), batch_size, round_count * sizes["steps"], 0
    )
    rounds = schedule.reshape(round_count, -1, batch_size)
    rounds = rotate_largest_first(rounds, workload.train_tokens)
    case = BenchmarkCase(
        workload.model_directory, execution, workload.train_tokens, rounds, precision
    )
    short_case = replace(case, rounds=rounds[: sizes["concurrent_rounds"]])
    gemm_candidates = _build_gemm_candidates(case)
    entries: Entries = {
        **{name: [(multiply, case)] for name, (multiply, _) in gemm_candidates.items()},
        "ours": [(contenders.train_with_train_step, case)],
        **_build_baselines("trainer", contenders.train_with_trainer, case),
    }
    if execution.device == "cuda":
        graph_case = replace(case, execution=replace(execution, forward="graph"))
        entries["ours_graph"] = [(contenders.train_with_train_step, graph_case)]
        for (name, job_case), job_count in product(
            {"ours": case, "ours_graph": graph_case}.items(), _JOBS_PER_GPU
        ):
            if batch_size == 32 and job_count <= _estimate_max_gpu_jobs():
                worker = (contenders.train_with_train_step, job_case)
                entries[f"{name}_{job_count}_jobs"] = [worker] * job_count
    elif batch_size == 32 and execution.threads == 2:
        single_thread_case = replace(short_case, execution=replace(execution, threads=1))
        worker = (contenders.train_with_train_step, single_thread_case)
        entries["two_jobs_on_one_thread_each"] = [worker] * 2

    timings = run_interleaved(entries)
    gemm_rates = {
        name: flops / np.array(timings.pop(name).seconds)
        for name, (_, flops) in gemm_candidates.items()
    }
    fastest_gemm = max(gemm_rates, key=lambda name: float(np.median(gemm_rates[name])))
    peak_rates = gemm_rates[fastest_gemm]
    config = AutoConfig.from_pretrained(workload.model_directory)
    lengths = workload.train_tokens.lengths[rounds[1:]]
    step_flops = [
        [
            count_training_flops(config, batch_lengths, execution.device)
            for batch_lengths in round_lengths
        ]
        for round_lengths in lengths
    ]
    return {
        **summarize_timings(timings, sizes["steps"]),
        "gemm": fastest_gemm,
        "gemm_gflops": round(float(np.median(peak_rates)) / 1e9, 1),
        "share_of_gemm": summarize_values(
            np.sum(step_flops, axis=1) / timings["ours"].seconds / peak_rates
        ),
    }


def _measure_unsorted_prediction(
    workload: Workload, execution: Execution, precision: str, round_count: int
) -> Json:
    """Time prediction against `Trainer`, on test rows in random order."""
    sizes = _SIZES_BY_DEVICE[execution.device]
    shape = (round_count, sizes["unsorted_batches"], sizes["eval_batch_size"])
    rng = np.random.default_rng(0)
    samples = [
        rng.permutation(len(workload.test_tokens))[: prod(shape[1:])] for _ in range(shape[0])
    ]
    case = BenchmarkCase(
        workload.model_directory,
        execution,
        workload.test_tokens,
        rotate_largest_first(np.reshape(samples, shape), workload.test_tokens),
        precision,
    )
    timings = run_interleaved(
        {
            "ours": [(contenders.predict_with_predictor, case)],
            **_build_baselines("trainer", contenders.predict_with_trainer, case),
        }
    )
    return summarize_timings(timings, prod(shape[1:]))


def _measure_sorted_prediction(
    workload: Workload, execution: Execution, precision: str, round_count: int
) -> Json:
    """Time prediction against the stock model, on batches that need almost no padding.

    The batches are evenly spaced through the test rows, sorted by length.
    """
    sizes = _SIZES_BY_DEVICE[execution.device]
    batch_size, batch_count = sizes["eval_batch_size"], sizes["sorted_batches"]
    sorted_rows = np.argsort(workload.test_tokens.lengths, kind="stable")
    starts = (
        (np.arange(batch_count) + 0.5) / batch_count * len(sorted_rows) - batch_size / 2
    ).astype(int)
    batches = np.array([sorted_rows[start : start + batch_size] for start in starts])
    case = BenchmarkCase(
        workload.model_directory,
        execution,
        workload.test_tokens,
        np.array([batches] * round_count),
        precision,
    )
    timings = run_interleaved(
        {
            "ours": [(contenders.predict_with_predictor, case)],
            **_build_baselines("sorted", contenders.predict_sorted_batches, case),
        }
    )
    return summarize_timings(timings, batch_size * batch_count)


def main() -> None:
    """Run every measurement, on the GPU if there is one, then print and save the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=5, help="number of timed rounds, after one warm-up round"
    )
    parser.add_argument("--precision", choices=["auto", *DTYPES], default="auto")
    arguments = parser.parse_args()
    round_count = max(1, arguments.rounds) + 1
    os.environ.pop("OPENBLAS_CORETYPE", None)  # It can force numpy to use slower kernels.
    has_gpu = torch.cuda.is_available()
    execution = Execution("cuda" if has_gpu else "cpu", threads=min(machine.count_cores(), 8))
    environment = Runtime(execution, arguments.precision).describe()
    precision = environment["precision"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(Path(temporary_directory))
        print(
            f"Weights: {workload.weights_description}. Data: {workload.data_description}.",
            flush=True,
        )
        training_results = {
            batch_size: _measure_training(workload, execution, precision, batch_size, round_count)
            for batch_size in (32, 64)
        }
        unsorted_result = _measure_unsorted_prediction(workload, execution, precision, round_count)
        sorted_result = _measure_sorted_prediction(workload, execution, precision, round_count)
        job_result = measure_job(workload, execution, Path(temporary_directory))
    step_seconds = {
        batch_size: result["ours"]["seconds"]["median"]
        for batch_size, result in training_results.items()
    }

    def get_speedup(result: Json, baseline: str) -> float:
        return float(result[baseline]["times_ours"]["median"])

    summary = {
        # Each training value is the minimum over the two batch sizes.
        "train_vs_trainer": min(
            get_speedup(result, "trainer_fp32") for result in training_results.values()
        ),
        "train_vs_trainer_in_precision": min(
            get_speedup(result, f"trainer_{precision}") for result in training_results.values()
        ),
        "train_share_of_gemm": min(
            result["share_of_gemm"]["median"] for result in training_results.values()
        ),
        "predict_vs_trainer": get_speedup(unsorted_result, "trainer_fp32"),
        "predict_vs_sorted": min(
            get_speedup(sorted_result, f"sorted_{baseline_precision}")
            for baseline_precision in ("fp32", precision)
        ),
        "paper_study_hours": estimate_paper_hours(
            job_result, step_seconds, 1 / sorted_result["ours"]["seconds"]["median"]
        ),
    }
    gpu_summary = (
        {"steps_per_second_of_the_card": _compute_gpu_throughput(training_results[32])}
        if has_gpu
        else {}
    )
    print(*(f"{name}: {value}" for name, value in (summary | gpu_summary).items()), sep="\n")
    details = {
        "train": training_results,
        "predict": unsorted_result,
        "predict_sorted": sorted_result,
        "job": job_result,
    }
    metadata = {
        "weights": workload.weights_description,
        "data": workload.data_description,
        **environment,
    }
    save_results(execution.device, {**summary, **gpu_summary, **metadata, **details})


if __name__ == "__main__":
    main()
