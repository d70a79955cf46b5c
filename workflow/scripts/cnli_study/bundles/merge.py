"""`cnli-study import`: add the runs of bundles, or of another study directory, to a study."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnli_study.analysis.preregistration import (
    apply_preregistration,
    build_pending_preregistrations,
)
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import write_atomically
from cnli_study.base.table_files import read_table, read_table_metadata, write_parquet
from cnli_study.bundles.bundle import open_sources
from cnli_study.bundles.sources import (
    Source,
    describe_duplicates,
    map_run_specs,
    match_runs,
    merge_digest_hints,
)
from cnli_study.config.schema import Study
from cnli_study.domain.preregistration import Preregistration
from cnli_study.domain.record import HISTORY_FILE, RECORD_FILE, RunRecord
from cnli_study.domain.runs import RunSpec
from cnli_study.jobs.results import collect_finished_runs
from cnli_study.migration.directories import open_study
from cnli_study.plan.preparation import DryRunDigestCache
from cnli_study.store.layout import acquire_run_lock, generate_attempt_path, list_attempts
from cnli_study.store.links import is_linked, materialize_run
from cnli_study.store.lookup import Store, StoredRun
from cnli_study.store.preregistrations import read_preregistrations, save_preregistrations


def _copy_run_to_store(source_run: StoredRun, source: Source, study_directory: Path) -> None:
    """Atomically copy a run, without its weights, to a new attempt in the study's store."""
    with write_atomically(
        generate_attempt_path(study_directory, source_run.record.key)
    ) as attempt_directory:
        replace(source_run.record, imported=True).write(attempt_directory)
        shutil.copyfile(source_run.directory / HISTORY_FILE, attempt_directory / HISTORY_FILE)
        for target, path in source_run.predictions.items():
            table = read_table(source.suite_paths[target.suite], ["id", "label"])
            predictions = read_table(path)
            for column in predictions.schema.names:
                if column not in ("id", "label"):
                    table = table.append_column(column, predictions[column])
            write_parquet(
                attempt_directory / "scored" / path.name, table, read_table_metadata(path)
            )


def _should_import(source_run: StoredRun, matching_specs: list[RunSpec], store: Store) -> bool:
    """Return whether `source_run` adds anything to `store`.

    It does if one of `matching_specs` has no stored run, or one with more unrecoverable targets.
    Without `matching_specs`, it does unless the same training is already stored.
    """
    finished_attempts = (
        directory
        for directory in list_attempts(store.digest_cache.study_directory, source_run.record.key)
        if (directory / RECORD_FILE).exists()
    )
    if not matching_specs:
        return all(
            RunRecord.read(directory).training_id != source_run.record.training_id
            for directory in finished_attempts
        )
    return any(
        not (stored_run := store.lookup(spec))
        or len(stored_run.unrecoverable_targets)
        > len(replace(source_run, run=spec, digest_cache=store.digest_cache).unrecoverable_targets)
        for spec in matching_specs
    )


def _collect_source_preregistrations(source: Source) -> list[Preregistration]:
    """Return the source's preregistrations. As in `analyse`, a complete source always has one."""
    preregistrations = read_preregistrations(source.directory)
    run_names = [run.name for run in source.plan.runs]
    # With `looks`, the analysis at which the study stopped is unknown until it is computed.
    if len(source.runs) < len(run_names) or (preregistrations and source.study.looks):
        return preregistrations
    runs = collect_finished_runs(dict(zip(run_names, source.runs.values(), strict=True)))
    results = StudyResults(source.study, run_names, runs, source.suite_paths, {}, source.directory)
    results = apply_preregistration(results, preregistrations)
    return [*preregistrations, *build_pending_preregistrations(results)]


def import_runs(study: Study, source_paths: Sequence[Path]) -> Iterator[str]:
    """Copy the sources' new runs and preregistrations to the study, and yield messages to print.

    The work happens during iteration. All sources are validated before any run is copied.

    Raises:
        StudyError: If a source is invalid, or if its runs have different settings.
    """
    plan = open_study(study)
    required_specs = map_run_specs(plan)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sources = open_sources(source_paths, Path(temporary_directory))
        store = Store(DryRunDigestCache(plan, study, merge_digest_hints(sources)))
        common_specs = [
            required_specs[run_id]
            for source in sources
            for run_id in source.runs
            if run_id in required_specs
        ]
        if any(not store.compute_run_key(spec) for spec in common_specs) and any(
            table.has_user_data for table in plan.used_tables
        ):
            # The user's files are declared differently from the sources', so only their tokens can
            # show that they are equal. Tokenizing them may require downloading the model.
            store = Store(
                DryRunDigestCache(plan, study, merge_digest_hints(sources), may_fetch=True)
            )
        source_matches = [
            match_runs(source, required_specs, store.digest_cache, study.study)
            for source in sources
        ]
        store.digest_cache.save()
        for source, matches in zip(sources, source_matches, strict=True):
            save_preregistrations(plan.study_directory, _collect_source_preregistrations(source))
            added_ids = []
            for run_id, matching_specs in matches.items():
                if _should_import(source.runs[run_id], matching_specs, store):
                    _copy_run_to_store(source.runs[run_id], source, plan.study_directory)
                    added_ids.append(run_id)
            message = f"{source.origin}: added {len(added_ids)} of {len(matches)} runs."
            if unused_count := sum(not matches[run_id] for run_id in added_ids):
                message += f" {unused_count} of them are unused until a study requires them."
            yield message
            if duplicate_ids := [run_id for run_id in matches if run_id not in added_ids]:
                yield describe_duplicates(source, duplicate_ids)
        stored_runs = list(filter(None, map(store.lookup, required_specs.values())))
        for stored_run in stored_runs:
            if is_linked(stored_run):
                continue
            # If a job is training this run, both copies remain, and that job creates the link.
            with (
                suppress(TimeoutError),
                acquire_run_lock(plan.study_directory, stored_run.record.key, 0),
            ):
                materialize_run(stored_run, study.keep)
    finished_count = sum(not stored_run.pending_targets for stored_run in stored_runs)
    yield f"{study.study} has {finished_count} of its {len(plan.runs)} runs."
