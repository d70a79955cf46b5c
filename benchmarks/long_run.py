"""Measure whether memory and speed stay constant over three CNLI epochs of roberta-base."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import save_results
from benchmarks.contenders import build_paper_recipe
from benchmarks.speed import count_training_flops
from benchmarks.workload import load_workload, select_rows
from cnli_study.base import machine
from cnli_study.domain.runs import Execution
from cnli_study.domain.tasks import NLI
from cnli_study.model.batches import build_batch_schedule
from cnli_study.model.classifier import Classifier
from cnli_study.model.predict import Predictor
from cnli_study.model.runtime import DTYPES, Runtime
from cnli_study.model.step import TrainStep

_STEP_COUNT, _STEPS_PER_INTERVAL = 780, 100


def _measure_resident_gb() -> float:
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return round(page_count * os.sysconf("SC_PAGE_SIZE") / 1e9, 2)


def main() -> None:
    """Train on the CPU, and save the resident memory and FLOP utilisation of each interval."""
    runtime = Runtime(Execution(threads=min(machine.count_cores(), 8)), "auto")
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(Path(temporary_directory))
        classifier = Classifier.from_pretrained(workload.model_directory, runtime, NLI)
        schedule = build_batch_schedule(len(workload.train_tokens), 32, _STEP_COUNT, seed=0)
        train_step = TrainStep(classifier, workload.train_tokens, schedule, build_paper_recipe(32))
        validator = Predictor(select_rows(workload.train_tokens, np.arange(200)), classifier)
        matrix = torch.randn(1024, 1024, dtype=DTYPES[runtime.precision])
        intervals, utilizations = [], []
        for step, rows in enumerate(schedule, 1):
            # A shared machine's speed drifts, so each step is compared with a matrix
            # multiplication that is timed directly after it.
            start_time = time.process_time()
            train_step.run(step - 1)
            end_time = time.process_time()
            for _ in range(4):
                matrix @ matrix.T
            gemm_rate = 4 * 2 * len(matrix) ** 3 / (time.process_time() - end_time)
            flops = count_training_flops(
                classifier.model.config, workload.train_tokens.lengths[rows], "cpu"
            )
            utilizations.append(flops / (end_time - start_time) / gemm_rate)
            if step % _STEPS_PER_INTERVAL == 0 or step == _STEP_COUNT:
                validator.compute_logits()
                utilization = round(float(np.median(utilizations)), 3)
                intervals.append(
                    {"step": step, "resident_gb": _measure_resident_gb(), "share": utilization}
                )
                print(intervals[-1], flush=True)
                utilizations.clear()
    save_results(
        "long_run",
        {"weights": workload.weights_description, **runtime.describe(), "stretches": intervals},
    )


if __name__ == "__main__":
    main()
