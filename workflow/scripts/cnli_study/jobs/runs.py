"""The `finetune` and `evaluate` jobs, which look a run up and compute whatever is not stored."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from cnli_study.base.errors import StudyError, is_gpu_out_of_memory
from cnli_study.base.files import Json
from cnli_study.base.gpus import release_gpu_memory
from cnli_study.base.locks import claim_gpu
from cnli_study.domain.learner import CheckpointPredictor, Learner
from cnli_study.domain.record import get_checkpoint_directory
from cnli_study.domain.runs import Execution, RunSpec
from cnli_study.jobs.recording import save_outputs, train_and_record
from cnli_study.learners.registry import get_learner_kind
from cnli_study.store.digests import DigestCache
from cnli_study.store.heartbeat import run_heartbeat
from cnli_study.store.layout import acquire_run_lock
from cnli_study.store.links import link_attempt, materialize_run, prune_checkpoints
from cnli_study.store.lookup import Store, StoredRun
from cnli_study.store.unfinished import prepare_attempt

logger = logging.getLogger(__name__)


def create_learner(run: RunSpec, execution: Execution) -> Learner:
    """Return the run's learner. Claim any GPU first: CUDA reads the visible devices only once."""
    return get_learner_kind(run.learner.kind).create_learner(run, execution)


def _execute_job(
    compute: Callable[[Store, RunSpec, Execution], None],
    run: RunSpec,
    execution: Execution,
    rule: str,
    log_path: Path | None,
) -> None:
    """Call `compute` while holding the run's lock and any GPU slot, and writing its heartbeat.

    If a shared GPU runs out of memory, `compute` is called again with the GPU to itself, and
    continues from what the first call stored.
    """
    store = Store(DigestCache(Path(run.study_directory)))
    if not (key := store.compute_run_key(run)):
        raise StudyError(f"The data or model of {run.name} is missing. Run the study again.")
    gpu_claim = claim_gpu(execution.jobs_per_gpu) if execution.device == "cuda" else nullcontext()
    with (
        acquire_run_lock(Path(run.study_directory), key),
        gpu_claim as claim,
        run_heartbeat(run, rule, log_path),
    ):
        if claim and execution.jobs_per_gpu > 1:
            try:
                return compute(store, run, execution)
            except Exception as error:
                if not is_gpu_out_of_memory(error):
                    raise
            # This must follow the `except` block, whose traceback references the tensors.
            release_gpu_memory()
            logger.info(
                "%s: out of GPU memory with `jobs_per_gpu: %d`; waiting for exclusive GPU access",
                run.name,
                execution.jobs_per_gpu,
            )
            claim.acquire_all_slots()
            execution = replace(execution, jobs_per_gpu=1)
        return compute(store, run, execution)


def _train_unless_stored(
    store: Store, spec: RunSpec, execution: Execution, *, keep: str, retrain: bool
) -> None:
    stored_run = store.lookup(spec, raise_on_damage=True, retrain=retrain)
    if stored_run is None:
        learner = create_learner(spec, execution)
        attempt_directory, start = prepare_attempt(
            store, spec, learner.list_precisions(), execution.device
        )
        link_attempt(spec, attempt_directory)
        record = train_and_record(
            learner, spec, execution, attempt_directory, start, store.digest_cache
        )
        stored_run = StoredRun(spec, record, [attempt_directory], store.digest_cache)
    materialize_run(stored_run, keep)


def _predict_pending_targets(
    store: Store, spec: RunSpec, execution: Execution, *, keep: str, retrain: bool
) -> None:
    stored_run = store.lookup(spec, raise_on_damage=True, retrain=retrain)
    if stored_run is None:
        raise StudyError(
            f"{spec.link} has no stored training that can be evaluated. Run the study again."
        )
    stored_run = materialize_run(stored_run, keep)
    for target in stored_run.unrecoverable_targets:
        logger.info("%s is not scored for %s: its weights were not kept", target.suite, target.rule)
    for step, pending_suites in stored_run.pending_suites_by_step.items():
        # Suites with identical content share one prediction pass.
        suites_by_digest = {
            str(store.digest_cache.get_digest("examples", spec.suites[suite])): suite
            for suite in pending_suites
        }
        checkpoint_directory = get_checkpoint_directory(stored_run.directory, step)
        learner = create_learner(spec, execution)
        assert isinstance(learner, CheckpointPredictor)
        suite_outputs = learner.predict(
            checkpoint_directory, stored_run.record, list(suites_by_digest.values())
        )
        for suite, outputs in zip(suites_by_digest.values(), suite_outputs, strict=True):
            save_outputs(outputs, spec, suite, stored_run.directory, step, store.digest_cache)
            logger.info("%s: scored %s at step %d", spec.name, suite, step)
    # `replace` drops the cached properties, so that the new prediction files are linked.
    prune_checkpoints(materialize_run(replace(stored_run), keep), keep)


def train_run(run: Json, execution: Json, keep: str, retrain: bool, log_path: Path | None) -> None:
    """Train or resume a run unless a usable one is stored, and link it into the study.

    Args:
        run: A serialized `RunSpec`.
        execution: A serialized `Execution`.
        keep: The study's `keep` setting, which determines the checkpoints that are retained.
        retrain: Whether to retrain an imported run that lacks required predictions.
        log_path: The job's log file, which the heartbeat reports.
    """
    compute = partial(_train_unless_stored, keep=keep, retrain=retrain)
    _execute_job(
        compute, RunSpec.from_json(run), Execution.from_json(execution), "finetune", log_path
    )


def evaluate_run(
    run: Json, execution: Json, keep: str, retrain: bool, log_path: Path | None
) -> None:
    """Compute the missing predictions whose weights still exist, and then prune the checkpoints.

    The arguments are those of `train_run`.

    Raises:
        StudyError: If the store has no usable training of the run.
    """
    compute = partial(_predict_pending_targets, keep=keep, retrain=retrain)
    _execute_job(
        compute, RunSpec.from_json(run), Execution.from_json(execution), "evaluate", log_path
    )
