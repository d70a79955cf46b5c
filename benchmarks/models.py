"""Compare speed and memory with `Trainer`, for models that use the stock forward pass."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import save_results
from benchmarks.contenders import BenchmarkCase, train_with_train_step, train_with_trainer
from benchmarks.interleave import rotate_largest_first, run_interleaved, summarize_timings
from benchmarks.workload import Workload, load_workload
from cnli_study.base import machine
from cnli_study.base.files import Json
from cnli_study.domain.runs import Execution
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.runtime import Runtime

# The models to measure, by Hub id. A rank of 0 means full fine-tuning.
LORA_RANKS = {
    "distilbert/distilbert-base-uncased@12040accade4e8a0f71eabdb258fecc2e7e948be": 0,
    "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac": 8,
}


def _build_case(
    workload: Workload,
    execution: Execution,
    round_count: int,
    steps_per_round: int,
    batch_size: int,
) -> BenchmarkCase:
    """Return a training case with one warm-up round and `round_count` timed rounds."""
    schedule = build_batch_schedule(
        len(workload.train_tokens), batch_size, (round_count + 1) * steps_per_round, 0
    )
    rounds = rotate_largest_first(
        schedule.reshape(-1, steps_per_round, batch_size), workload.train_tokens
    )
    return BenchmarkCase(workload.model_directory, execution, workload.train_tokens, rounds)


def _compare_with_trainer(case: BenchmarkCase, precisions: list[str]) -> Json:
    """Compare `TrainStep` in the first of `precisions` with `Trainer` in the fastest of them.

    The speed ratio is a ratio of total times, because rounds differ in their amount of padding.
    """
    baselines = {
        f"trainer_{precision}": [(train_with_trainer, replace(case, precision=precision))]
        for precision in precisions
    }
    timings = run_interleaved(
        {"ours": [(train_with_train_step, replace(case, precision=precisions[0]))], **baselines}
    )
    project_timing = timings["ours"]
    baseline_timing = min(
        (timings[name] for name in baselines), key=lambda timing: sum(timing.seconds)
    )
    return {
        "precision": precisions[0],
        "rows": case.batch_size,
        "speed_vs_trainer": round(
            float(np.sum(baseline_timing.seconds) / np.sum(project_timing.seconds)), 2
        ),
        "memory_vs_trainer": round(project_timing.peak_bytes / baseline_timing.peak_bytes, 2),
        **summarize_timings(timings, case.rounds.shape[1]),
    }


def main() -> None:
    """Measure every model in `LORA_RANKS`, on the GPU if there is one, and save the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=10, help="number of timed rounds, after one warm-up round"
    )
    round_count, has_gpu = parser.parse_args().rounds, torch.cuda.is_available()
    execution = Execution("cuda" if has_gpu else "cpu", threads=min(machine.count_cores(), 8))
    environment, results = Runtime(execution, "auto").describe(), {}
    auto_precision = environment["precision"]
    for model_id, rank in LORA_RANKS.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            workload = load_workload(Path(temporary_directory), model_id)
            title = workload.weights_description + (f", LoRA rank {rank}" if rank else "")
            case = replace(
                _build_case(workload, execution, round_count, 20 if has_gpu else 1, 32),
                lora_rank=rank,
            )
            results[title] = _compare_with_trainer(
                case, list(dict.fromkeys([auto_precision, "fp32"]))
            )
            # Emulated bf16 is so slow that only its memory use is informative.
            if rank and auto_precision != "bf16":
                small_case = replace(_build_case(workload, execution, 1, 1, 4), lora_rank=rank)
                results[f"{title}, emulated bf16"] = _compare_with_trainer(small_case, ["bf16"])
    for title, result in results.items():
        print(title, result["speed_vs_trainer"], result["memory_vs_trainer"])
    save_results(
        f"models-{execution.device}",
        {"data": workload.data_description, **environment, "models": results},
    )


if __name__ == "__main__":
    main()
