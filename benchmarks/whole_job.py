"""Time the `finetune` and `evaluate` jobs end to end, and extrapolate to the paper's study."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.common import JOB_COMMAND, measure_command
from benchmarks.contenders import build_paper_recipe
from benchmarks.workload import Workload, select_rows
from cnli_study.base.files import Json, read_json
from cnli_study.base.table_files import read_table_metadata, write_parquet
from cnli_study.domain.runs import Execution, LearnerSpec, RunSpec
from cnli_study.domain.tasks import NLI
from cnli_study.model.tokens import Tokens

# The (training, in-domain validation) row counts of the paper's seven training sets.
_TRAIN_SET_SIZES = [(8_330, 1_000)] * 6 + [(1_666, 200)]
_TRIAL_COUNT, _EPOCH_COUNT, _ON_SUITE_ROW_COUNT = 20, 20, 3 * 500
# The selections `in_domain` and `last` predict all five suites, and `on_suite` the paper's three.
_EVALUATED_ROW_COUNT = 2 * 142_234 + 110_234


def _write_token_sample(path: Path, tokens: Tokens, row_count: int) -> str:
    """Write `row_count` random rows of `tokens` as a token table, and return its path."""
    tokens = select_rows(tokens, np.random.default_rng(0).permutation(len(tokens))[:row_count])
    offsets = tokens.offsets.astype(np.int32)
    columns = {
        "id": [str(row) for row in range(len(tokens))],
        "label": [NLI.all_labels[label_index] for label_index in tokens.labels],
        "input_ids": pa.ListArray.from_arrays(offsets, tokens.input_ids),
        "type_ids": pa.ListArray.from_arrays(offsets, tokens.type_ids),
    }
    write_parquet(path, pa.table(columns), {"rows": len(tokens), "truncated": 0})
    return str(path)


def measure_job(workload: Workload, execution: Execution, working_directory: Path) -> Json:
    """Return the time and memory of both jobs, the step count, and the overhead in seconds.

    The overhead is all time outside training and prediction. A GPU runs the full fine-tune, and a
    CPU only two steps, which is enough to measure the overhead.
    """
    is_full_run = execution.device == "cuda"
    train_path = _write_token_sample(
        working_directory / "train.parquet", workload.train_tokens, 8_330 if is_full_run else 64
    )
    validation_path = _write_token_sample(
        working_directory / "valid.parquet", workload.train_tokens, 2_500 if is_full_run else 16
    )
    suite_path = _write_token_sample(
        working_directory / "suite.parquet", workload.test_tokens, 19_647 if is_full_run else 16
    )
    recipe = build_paper_recipe(32, _EPOCH_COUNT if is_full_run else 1)
    rules = {"in_domain": validation_path, "last": None}
    run = RunSpec(
        str(working_directory / "results/study"),
        "cnli/run",
        NLI,
        str(workload.model_directory),
        recipe,
        train_path,
        train_path,
        rules,
        {"mnli": suite_path},
        LearnerSpec("finetune"),
    )
    spec = {
        "run": run.to_json(),
        "execution": execution.to_json(),
        "keep": "none",
        "retrain": False,
    }
    jobs = {
        rule: measure_command([*JOB_COMMAND, rule, json.dumps(spec)], working_directory)
        for rule in ("finetune", "evaluate")
    }
    run_directory = run.link
    record = read_json(run_directory / "record.json")
    # Rules that select the same step share one prediction pass, which must be counted once.
    distinct_rules = {
        checkpoint["step"]: rule for rule, checkpoint in record["checkpoints"].items()
    }.values()
    prediction_seconds = sum(
        read_table_metadata(run_directory / f"predictions/{rule}/mnli.parquet")["seconds"]
        for rule in distinct_rules
    )
    overhead = sum(job["seconds"] for job in jobs.values()) - record["seconds"] - prediction_seconds
    return {**jobs, "steps": record["steps"], "overhead_seconds": round(overhead, 1)}


def estimate_paper_hours(
    job_result: Json, step_seconds: dict[int, float], predictions_per_second: float
) -> float:
    """Return the hours that the paper's study takes with one job at a time.

    `job_result` comes from `measure_job`. `step_seconds` maps each batch size to the duration of a
    step, and the trials are divided equally among those batch sizes.
    """
    total_seconds = 0.0
    for train_row_count, validation_row_count in _TRAIN_SET_SIZES:
        for batch_size, seconds_per_step in step_seconds.items():
            step_count = train_row_count * _EPOCH_COUNT // batch_size
            prediction_count = (
                -(-step_count // 100) * (validation_row_count + _ON_SUITE_ROW_COUNT)
                + _EVALUATED_ROW_COUNT
            )
            run_seconds = (
                step_count * seconds_per_step
                + prediction_count / predictions_per_second
                + job_result["overhead_seconds"]
            )
            total_seconds += run_seconds * _TRIAL_COUNT / len(step_seconds)
    return round(total_seconds / 3600, 2)
