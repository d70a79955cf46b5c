"""Measure the CPU time that a study spends outside learning, side by side with another checkout.

A study whose command does no learning runs at two sizes, which gives the cost of one more run and
the fixed cost, both with and without the command's own CPU time. With `--demo`, the demo gives the
share of CPU time in training and prediction.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import save_results
from cnli_study.base.files import Json, compute_sha256, read_json
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_table_metadata

_ARM_COUNT, _TRIAL_COUNTS = 2, (3, 13)
_STUDY = """
study: overhead
models: [{command: [PYTHON, -S, guess.py]}]
arms:
  - {name: a, train: {synthetic: {kind: plain, rows: 600, seed: 0}}}
  - {name: b, train: {synthetic: {kind: plain, rows: 600, seed: 1}}}
suites: [{name: test, data: {synthetic: {kind: stress, rows: 1500, seed: 2}}}]
allow_leakage: true
"""
_COMMAND_SOURCE = """
import json, random, sys, time
job = json.load(open(sys.argv[-1]))
random.seed(str(job["seed"]) + open(job["train"]).readline())
rows = [json.loads(line) for line in open(job["suites"]["test"])]
with open(job["out"] + "/test.jsonl", "w") as output:
    for row in rows:
        label = (row if random.random() < 0.6 else random.choice(rows))["label"]
        print(json.dumps({"id": row["id"], "prediction": label}), file=output)
print(time.process_time())
"""


def _measure_study(checkout: Path, directory: Path, *arguments: str) -> tuple[float, float]:
    """Run `cnli-study run` of `checkout`, and return its process tree's CPU and wall seconds."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "workflow" / "scripts")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "cnli_study", "run", *arguments]
    start_time = time.perf_counter()
    with (log_path := directory / "output.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
        _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise RuntimeError(log_path.read_text())
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start_time


def _measure_command_study(checkout: Path, trial_count: int) -> tuple[float, float]:
    """Return the CPU seconds of the whole study, and the part that its command's calls used."""
    with tempfile.TemporaryDirectory() as directory:
        study_text = _STUDY.replace("PYTHON", sys.executable) + f"trials: {trial_count}\n"
        Path(directory, "study.yaml").write_text(study_text)
        Path(directory, "guess.py").write_text(_COMMAND_SOURCE)
        cpu_seconds, _ = _measure_study(checkout, Path(directory), "study.yaml")
        log_paths = list(Path(directory).rglob("log.txt"))
        assert len(log_paths) == _ARM_COUNT * trial_count
        return cpu_seconds, sum(float(path.read_text()) for path in log_paths)


def _fit_costs(cpu_seconds: list[list[float]]) -> Json:
    """Return the slope and intercept of the line through each size's median CPU time."""
    small, large = map(median, cpu_seconds)
    small_count, large_count = (_ARM_COUNT * trial_count for trial_count in _TRIAL_COUNTS)
    per_run = (large - small) / (large_count - small_count)
    return {"per_run": round(per_run, 3), "fixed": round(small - small_count * per_run, 1)}


def _measure_demo(checkout: Path) -> Json:
    """Return the demo's times in seconds, and a checksum of its scores.

    Learning time is the wall time of the training loops and prediction passes, multiplied by their
    thread count. It equals their CPU time on an otherwise idle machine.
    """
    with tempfile.TemporaryDirectory() as directory:
        cpu_seconds, wall_seconds = _measure_study(checkout, Path(directory), "demo")
        study_directory = Path(directory, "results", "demo")
        timings = [
            *map(read_json, study_directory.glob("store/*/*/record.json")),
            *map(read_table_metadata, study_directory.glob("store/*/*/scored/*.parquet")),
        ]
        learning_seconds = sum(timing["seconds"] * timing["threads"] for timing in timings)
        return {
            "cpu": round(cpu_seconds),
            "wall": round(wall_seconds),
            "learning": round(learning_seconds),
            "learning_share": round(learning_seconds / cpu_seconds, 3),
            "scores_sha256": compute_sha256(study_directory / "tables" / "scores.tsv"),
        }


def main() -> None:
    """Measure this checkout and any baseline in alternation, and save the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout to measure")
    parser.add_argument("--demo", action="store_true", help="also run the demo")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = {"current": ROOT}
    if arguments.baseline:
        checkouts["baseline"] = arguments.baseline.absolute()
    timings: dict[str, list[list[tuple[float, float]]]] = {name: [[], []] for name in checkouts}
    for _ in range(arguments.repeats):
        for name, checkout in checkouts.items():
            for samples, trial_count in zip(timings[name], _TRIAL_COUNTS, strict=True):
                samples.append(_measure_command_study(checkout, trial_count))
    results = {}
    for name, checkout in checkouts.items():
        results[name] = {
            "command": _fit_costs([[total for total, _ in samples] for samples in timings[name]]),
            "without_command": _fit_costs(
                [[total - command for total, command in samples] for samples in timings[name]]
            ),
        }
        if arguments.demo:
            results[name]["demo"] = _measure_demo(checkout)
        print(name, results[name], flush=True)
    save_results("overhead", {"repeats": arguments.repeats, **results})


if __name__ == "__main__":
    main()
