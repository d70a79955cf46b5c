"""Set aside incorrectly computed predictions whose weights remain, so that they become pending."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, read_json
from cnli_study.config.schema import Study
from cnli_study.domain.record import RunRecord, get_checkpoint_directory
from cnli_study.domain.scoring_faults import (
    BATCH_DEPENDENT_KEY,
    find_scoring_fault,
    has_batch_dependent_logits,
    has_unchecked_padding,
    is_from_faulty_release,
)
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import DryRunDigestCache
from cnli_study.store.layout import acquire_run_lock, list_attempts
from cnli_study.store.lookup import Store, StoredRun

logger = logging.getLogger(__name__)

# No lookup finds a file with this suffix, and `clean` still deletes it with its run.
_FAULTY_SUFFIX = ".faulty.parquet"


def _read_model_config(attempt_directory: Path, record: RunRecord) -> Json:
    """Return config.json from the run's pretrained model or a checkpoint, or {} without either."""
    directories = [
        path.parent
        for path in attempt_directory.parents[2].glob("model/*/source.json")
        if read_json(path).get("revision") == record.model["revision"]
    ]
    directories += [
        get_checkpoint_directory(attempt_directory, checkpoint.step)
        for checkpoint in record.checkpoints.values()
    ]
    config_paths = (directory / "config.json" for directory in directories)
    return next(map(read_json, filter(Path.exists, config_paths)), {})


def _iterate_faulty_files(attempt_directory: Path) -> Iterator[Path]:
    """Yield an attempt's faulty prediction files, and add any missing `BATCH_DEPENDENT_KEY`."""
    record = RunRecord.read(attempt_directory)
    if not (record.recipe.lora or has_unchecked_padding(record)):
        return
    # Imported lazily, because the module loads pandas.
    from cnli_study.base.table_files import read_table, write_parquet
    from cnli_study.domain.outputs import read_prediction_metadata

    config = _read_model_config(attempt_directory, record) if has_unchecked_padding(record) else {}
    for path in sorted(attempt_directory.glob("scored/*.parquet")):
        if path.name.endswith(_FAULTY_SUFFIX):
            continue
        metadata = read_prediction_metadata(path)
        if config and is_from_faulty_release(metadata) and BATCH_DEPENDENT_KEY not in metadata:
            metadata[BATCH_DEPENDENT_KEY] = has_batch_dependent_logits(record, config)
            write_parquet(path, read_table(path), metadata)
        if find_scoring_fault(record, metadata):
            yield path


def _set_aside_files(stored_run: StoredRun, faulty_paths: set[Path]) -> int:
    """Rename the run's `faulty_paths` that its weights can replace, and return their count."""
    paths = faulty_paths & {
        path
        for target in stored_run.predictions
        if stored_run.find_weights(target.rule)
        for path in stored_run.iterate_prediction_paths(target)
    }
    for path in paths:
        with acquire_run_lock(path.parents[4], stored_run.record.key, 0):
            path.replace(path.with_suffix(_FAULTY_SUFFIX))
    faulty_paths -= paths
    return len(paths)


def set_aside_faulty_predictions(plan: Plan, study: Study) -> None:
    """Make the faulty predictions of the study's runs pending, wherever their weights remain.

    A file that stays in use, because it has no weights or cannot be renamed, gives no verdict.
    """
    faulty_paths: set[Path] = set()
    study_directories = sorted(plan.study_directory.parent.glob("*/"))
    for attempt_directory in chain.from_iterable(map(list_attempts, study_directories)):
        # The lookup reports a damaged run, and an unfinished one has no record.
        with suppress(StudyError, OSError):
            faulty_paths.update(_iterate_faulty_files(attempt_directory))
    if not faulty_paths:
        return
    store, file_count = Store(DryRunDigestCache(plan, study)), 0
    for stored_run in filter(None, (store.lookup(run.spec) for run in plan.runs)):
        with suppress(OSError):
            file_count += _set_aside_files(stored_run, faulty_paths)
    if file_count:
        logger.warning(
            "Warning: an earlier release computed %d prediction files incorrectly. Running the "
            "study computes them again from the stored weights.",
            file_count,
        )
