"""Store what a learner returns: its outputs, its training history and the run's record."""

import time
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from cnli_study.base.files import compute_sha256, write_text
from cnli_study.base.table_files import write_tsv
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.domain.learner import Learner
from cnli_study.domain.outputs import ExampleOutputs, PredictionMetadata, write_outputs
from cnli_study.domain.record import HISTORY_FILE, Checkpoint, RunRecord, RunStartRecord
from cnli_study.domain.runs import Execution, RunSpec
from cnli_study.store.dependencies import DependencyMonitor
from cnli_study.store.digests import DigestCache
from cnli_study.store.heartbeat import report_progress
from cnli_study.store.layout import get_predictions_path
from cnli_study.store.lookup import compute_prediction_file_digest


def save_outputs(
    outputs: ExampleOutputs,
    run: RunSpec,
    suite: str,
    attempt_directory: Path,
    step: int,
    digest_cache: DigestCache,
) -> None:
    """Write the outputs of the checkpoint at `step` on `suite` to the run's attempt."""
    content_digest = str(digest_cache.get_digest("examples", run.suites[suite]))
    suite_digest = compute_prediction_file_digest(run, suite, content_digest)
    path = get_predictions_path(attempt_directory, step, suite_digest)
    metadata: PredictionMetadata = {"step": step, "examples": suite_digest}
    write_outputs(path, outputs, Path(run.suites[suite]), run.task, metadata)


def train_and_record(
    learner: Learner,
    run: RunSpec,
    execution: Execution,
    attempt_directory: Path,
    start_record: RunStartRecord,
    digest_cache: DigestCache,
) -> RunRecord:
    """Train `run` in `attempt_directory`, store the result, and return the run's record.

    The record is written last, because it marks the run as finished.

    Raises:
        StudyError: If one of the learner's dependencies changed after the study was started.
    """
    dependency_monitor = DependencyMonitor(run)
    row_count = read_examples_metadata(Path(run.step_count_table))["rows"]
    planned_step_count, start_time = run.recipe.count_steps(row_count), time.monotonic()
    result = learner.train(attempt_directory, start_record, planned_step_count, report_progress)
    seconds = time.monotonic() - start_time if result.seconds is None else result.seconds
    dependencies = dependency_monitor.build_record()
    step_count = result.step_count or planned_step_count
    for suite, outputs in result.outputs.items():
        save_outputs(outputs, run, suite, attempt_directory, step_count, digest_cache)
    if result.history:
        write_tsv(attempt_directory / HISTORY_FILE, pd.DataFrame(result.history))
    else:
        write_text(attempt_directory / HISTORY_FILE, "step\tloss\n")
    final_checkpoints = {
        rule: Checkpoint(**vars(validation), step=step_count, score=None)
        for rule, validation in start_record.rules.items()
    }
    record = RunRecord(
        input_digests=start_record.input_digests,
        recipe=run.recipe,
        model=result.source or {"model": run.learner.kind, "revision": run.learner.fingerprint},
        inputs={
            role: {"sha256": compute_sha256(Path(path)), **read_examples_metadata(Path(path))}
            for role, path in {"train": run.train, **run.rules}.items()
            if path
        },
        checkpoints=result.checkpoints or final_checkpoints,
        step_count=step_count,
        diverged=result.diverged,
        forward=result.forward or run.learner.kind,
        execution=execution.to_json(),
        device=result.device_name or start_record.device,
        precision=start_record.precision,
        threads=result.thread_count or execution.threads,
        versions=result.versions,
        seconds=round(seconds, 1),
        resumed_at=result.resume_steps,
        # This tells apart two trainings of one run that finish within a second.
        finish_time=datetime.now(UTC).isoformat(timespec="microseconds"),
        dependencies=dependencies,
    )
    record.write(attempt_directory)
    dependency_monitor.reconcile_records(dependencies)
    return record
