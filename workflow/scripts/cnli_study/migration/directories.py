"""Convert a study directory or an unpacked bundle to the current format.

The conversion is idempotent, and safe to interrupt. Each run is converted in place and then moved
into the store by an atomic rename. A run whose key cannot be determined yet is moved to
store/unidentified/, and is retried whenever a study is opened.
"""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import (
    is_complete_file,
    read_json,
    remove_empty_directories,
    remove_path,
    update_symlink,
)
from cnli_study.base.locks import acquire_lock
from cnli_study.config.hypothesis import build_preregistration
from cnli_study.config.schema import Experiment, Study
from cnli_study.domain.preregistration import SuiteDigests
from cnli_study.domain.record import RECORD_FILE
from cnli_study.migration.predictions import set_aside_faulty_predictions
from cnli_study.migration.settings import LegacyNameResolver, upgrade_settings
from cnli_study.migration.symlinks import restore_attempt_symlinks, restore_run_symlink
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import DryRunDigestCache
from cnli_study.store.digests import DeclaredDigestCache, DigestCache
from cnli_study.store.layout import (
    generate_attempt_path,
    list_attempts,
    read_last_settings,
    write_last_settings,
)
from cnli_study.store.lookup import Store
from cnli_study.store.preregistrations import read_preregistrations, save_preregistrations

logger = logging.getLogger(__name__)

_UNIDENTIFIED_KEY = "unidentified"
# The kinds that contain settings come first, starting with the most likely to be up to date.
_LEGACY_STAMP_KINDS = ("runs", "report", "data", "scores", "contrasts", "audited")


def _list_legacy_stamps(study_directory: Path) -> list[Path]:
    return [
        path
        for kind in _LEGACY_STAMP_KINDS
        for path in study_directory.glob(f"stamps/{kind}.*.json")
    ]


def _list_legacy_runs(study_directory: Path) -> list[Path]:
    """Return the run directories of format 1, and any copies that replaced symlinks in runs/."""
    path_lists = (
        sorted(study_directory.glob(f"{subdirectory}/*/lr*_bs*_seed*"))
        for subdirectory in ("runs", "superseded")
    )
    return [
        path for paths in path_lists for path in paths if path.is_dir() and not path.is_symlink()
    ]


def needs_migration(study_directory: Path) -> bool:
    """Return whether the directory has stamps or runs of format 1, or unidentified runs."""
    return bool(
        _list_legacy_stamps(study_directory)
        or _list_legacy_runs(study_directory)
        or list_attempts(study_directory, _UNIDENTIFIED_KEY)
    )


def _migrate_settings(study_directory: Path) -> None:
    """Copy the settings in a legacy stamp to store/study.json, unless that file exists."""
    stamp_paths = [
        path
        for path in _list_legacy_stamps(study_directory)
        if is_complete_file(path) and "audited" not in path.name
    ]
    if stamp_paths and not read_last_settings(study_directory):
        stamp = read_json(stamp_paths[0])
        study = upgrade_settings(
            stamp.get("settings", stamp), is_text_corrected="settings" in stamp
        )
        write_last_settings(study_directory, study.dump_settings(), stamp.get("study_files", []))


def _convert_runs(resolver: LegacyNameResolver) -> None:
    """Convert every legacy or unidentified run of the resolver's study, and move it to the store.

    A damaged run in runs/ raises `DamagedFileError`. Any other is stored as unidentified.
    """
    # Imported lazily, because the module loads pandas.
    from cnli_study.migration.runs import convert_run, extract_digest_hints

    digest_cache, study_directory = resolver.digest_cache, resolver.digest_cache.study_directory
    run_directories = [
        *_list_legacy_runs(study_directory),
        *list_attempts(study_directory, _UNIDENTIFIED_KEY),
    ]
    for run_directory in (path for path in run_directories if is_complete_file(path / RECORD_FILE)):
        digest_cache.hints = extract_digest_hints(run_directory, resolver) | digest_cache.hints
    # Conversion removes the file names from the records, so their digests are cached first.
    for spec in resolver.run_specs:
        Store(digest_cache, []).has_all_digests(spec)
    digest_cache.save()
    for run_directory in run_directories:
        is_current = run_directory.parents[1].name == "runs"
        try:
            key = convert_run(run_directory, resolver)
        except DamagedFileError:
            if is_current:
                raise
            key = None
        if key or run_directory.parent.name != _UNIDENTIFIED_KEY:
            attempt_directory = generate_attempt_path(study_directory, key or _UNIDENTIFIED_KEY)
            attempt_directory.parent.mkdir(parents=True, exist_ok=True)
            run_directory.rename(attempt_directory)
            if is_current:
                update_symlink(run_directory, attempt_directory)


def _backfill_preregistration(digest_cache: DigestCache, study: Experiment) -> None:
    """Save a legacy study's settings as its preregistration, if it has none and gave verdicts.

    It gave verdicts if its first analysis has enough trials and all of their runs are finished.
    """
    # Imported lazily, so that a dry run does not load scipy.
    from cnli_study.data.suite_digests import read_suite_digests
    from cnli_study.stats.estimates import MIN_TRIALS

    store, plan = (
        Store(digest_cache, [digest_cache.study_directory]),
        Plan(study, digest_cache.study_directory),
    )
    run_keys = {
        run.name: stored_run.record.key if (stored_run := store.lookup(run.spec)) else None
        for run in plan.runs
    }
    trial_count = min(study.looks, default=len(plan.trials))
    has_all_runs = all(key for name, key in run_keys.items() if name.trial_index < trial_count)
    if (
        has_all_runs
        and trial_count >= MIN_TRIALS
        and not read_preregistrations(digest_cache.study_directory)
        and (preregistration := build_preregistration(study, run_keys))
    ):
        suite_digests = [
            read_suite_digests(
                plan.suite_paths[name],
                study.get_suite(name),
                study.task,
                preregistration.hypothesis.slice,
            )
            or SuiteDigests()
            for name in preregistration.hypothesis.suites
        ]
        save_preregistrations(
            digest_cache.study_directory, [preregistration.with_suite_digests(suite_digests)]
        )


def _check_not_running(study_directory: Path) -> None:
    """Raise `StudyError` if an earlier release holds a lock on the study or on one of its runs."""
    study_lock_path = Path(".snakemake", "cnli-study", f"{study_directory.name}.holders")
    lock_paths = [study_lock_path, *study_directory.glob("runs/*/.*.lock")]
    for lock_path in filter(Path.exists, lock_paths):
        try:
            with acquire_lock(lock_path, 0):
                pass
        except TimeoutError:
            raise StudyError(
                f"An earlier cnli-study is running in {study_directory}. Wait for it to finish, or "
                "stop it. The directory is then converted to the current format."
            ) from None


def _migrate_study(digest_cache: DigestCache, opened_study: Experiment | None) -> None:
    """Convert the cache's study directory, and delete its legacy stamps, locks and temporary files.

    Runs are identified from the directory's stored settings and from those of `opened_study`.
    """
    study_directory = digest_cache.study_directory
    for run_directory in _list_legacy_runs(study_directory):
        restore_run_symlink(run_directory)
    _migrate_settings(study_directory)
    resolver = LegacyNameResolver(digest_cache)
    stored_settings = read_last_settings(study_directory).get("settings")
    stored_study = stored_settings and Experiment.model_validate(stored_settings)
    for study in filter(None, [stored_study, opened_study]):
        resolver.add_study(study)
    _convert_runs(resolver)
    if (
        stored_settings
        and _list_legacy_stamps(study_directory)
        and (study_directory / "tables/contrasts.tsv").exists()
    ):
        _backfill_preregistration(digest_cache, Experiment.model_validate(stored_settings))
    for pattern in ("*.lock", "*.lease", "*.beat", "*.partial"):
        for path in [
            *study_directory.glob(f"runs/*/.{pattern}"),
            *study_directory.glob(f"superseded/*/.{pattern}"),
        ]:
            remove_path(path)
    remove_empty_directories(study_directory / "superseded")
    for path in _list_legacy_stamps(study_directory):
        path.unlink()


def open_study(study: Study) -> Plan:
    """Convert the study's directory and its siblings to the current format, and return its plan.

    A sibling that cannot be converted causes only a warning. Symlinks that became copies are
    restored, and predictions that an earlier release computed incorrectly become pending.

    Raises:
        StudyError: If the study's own directory cannot be converted.
    """
    plan = Plan(study)
    for directory in filter(needs_migration, sorted(plan.study_directory.parent.glob("*/"))):
        is_opened_study = directory == plan.study_directory
        try:
            with acquire_lock(directory / "store" / ".migration.lock"):
                _check_not_running(directory)
                _migrate_study(
                    DryRunDigestCache(plan, study) if is_opened_study else DigestCache(directory),
                    study,
                )
        except (StudyError, OSError, ValidationError) as error:
            if is_opened_study:
                raise StudyError(
                    f"Cannot convert {directory} to the current format: {error}"
                ) from error
            logger.warning("Warning: the runs in %s cannot be reused: %s", directory, error)
    # A lookup never needs the symlinks, so a read-only sibling can keep its copies.
    for directory in plan.study_directory.parent.glob("*/"):
        with suppress(OSError):
            restore_attempt_symlinks(directory)
    set_aside_faulty_predictions(plan, study)
    return plan


def convert_bundle(
    bundle_directory: Path, study: Experiment, hints: dict[str, str]
) -> dict[str, str]:
    """Convert an unpacked bundle of version 1 in place.

    Return `hints`, the bundle's digests by KIND/NAME, extended with those that its runs record.
    """
    resolver = LegacyNameResolver(DeclaredDigestCache(bundle_directory, hints))
    resolver.add_study(study)
    _convert_runs(resolver)
    _backfill_preregistration(resolver.digest_cache, study)
    return resolver.digest_cache.hints


def _create_absolute_symlink(target: str, link: str) -> None:
    Path(link).symlink_to(Path(target).absolute())


def prepare_readable_directory(study_directory: Path, temporary_directory: Path) -> Path:
    """Return a directory that has the study in the current format, without modifying the original.

    That is `study_directory` itself if it needs no migration. Otherwise it is a converted copy in
    `temporary_directory`, built from symlinks to the original's files.
    """
    if not needs_migration(study_directory):
        return study_directory
    ignore = shutil.ignore_patterns("logs", "figures", "checkpoints", "*.lock", "*.pt")
    copy_directory = shutil.copytree(
        study_directory,
        temporary_directory / study_directory.name,
        symlinks=True,
        ignore=ignore,
        copy_function=_create_absolute_symlink,
    )
    # `copytree` preserves permissions, and the original may be read-only.
    for directory, _, _ in os.walk(copy_directory):
        Path(directory).chmod(0o700)
    _migrate_study(DeclaredDigestCache(copy_directory), None)
    return copy_directory
