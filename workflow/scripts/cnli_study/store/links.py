"""Copy runs into a study's store, prune their checkpoints, and maintain the symlinks to them.

The symlinks give users readable names for runs and predictions. Lookups never require them.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import (
    remove_empty_directories,
    remove_path,
    update_symlink,
    write_atomically,
)
from cnli_study.domain.record import RECORD_FILE, START_FILE, get_checkpoint_directory
from cnli_study.domain.runs import RunSpec
from cnli_study.domain.selections import get_primary_selection
from cnli_study.store.layout import generate_attempt_path, remove_broken_symlinks
from cnli_study.store.lookup import StoredRun


def _read_link_target(link: Path) -> Path | None:
    """Return the normalized path that `link` points to, or None if it is not a symlink."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else None


def read_run_links(study_directory: Path) -> dict[Path, Path]:
    """Map each symlink in runs/ that points into the study's store to its attempt directory."""
    targets = {link: _read_link_target(link) for link in sorted(study_directory.glob("runs/*/*"))}
    return {
        link: target
        for link, target in targets.items()
        if target and target.is_relative_to(study_directory / "store")
    }


def _update_managed_symlink(link: Path, target: Path) -> None:
    """Point `link` to `target`. Raise `StudyError` instead of replacing a file or directory."""
    if link.exists() and not link.is_symlink():
        raise StudyError(
            f"{link} exists and is not a symlink, but the study needs that path for one. Move it."
        )
    update_symlink(link, target)


def link_attempt(run: RunSpec, attempt_directory: Path) -> None:
    """Point the run's symlink in runs/ to `attempt_directory`.

    Raises:
        StudyError: If a file or directory exists at the symlink's path.
    """
    _update_managed_symlink(run.link, attempt_directory)


def _get_expected_prediction_links(stored_run: StoredRun) -> dict[Path, Path]:
    """Map predictions/SELECTION/SUITE.parquet to its file, for each stored prediction."""
    predictions_directory = stored_run.directory / "predictions"
    return {
        predictions_directory / target.selection / f"{target.suite}.parquet": path
        for target, path in stored_run.predictions.items()
    }


def is_linked(stored_run: StoredRun) -> bool:
    """Return whether the study's store has the run and its predictions, with current symlinks."""
    actual_links = {
        link: target
        for link in stored_run.directory.glob("predictions/*/*")
        if (target := _read_link_target(link))
    }
    is_self_contained = all(
        path.parents[1] == stored_run.directory for path in stored_run.predictions.values()
    )
    is_in_study = stored_run.directory.is_relative_to(stored_run.run.study_directory)
    has_run_link = _read_link_target(stored_run.run.link) == stored_run.directory
    has_all_links = has_run_link and actual_links == _get_expected_prediction_links(stored_run)
    return is_in_study and is_self_contained and has_all_links


def link_or_copy_file(source: str | Path, target: str | Path) -> None:
    """Hard-link weights and resume state where possible, and copy any other file.

    Those files are large and never modified in place, so two runs can safely share one.
    """
    if str(source).endswith((".safetensors", ".pt")):
        with suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
    return None


def _copy_atomically(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        if source.is_dir():
            shutil.copytree(source, temporary_path, symlinks=True, copy_function=link_or_copy_file)
        else:
            link_or_copy_file(source, temporary_path)


def prune_checkpoints(stored_run: StoredRun, keep: str) -> None:
    """Delete the weights that the `keep` setting does not retain, and the symlinks to them.

    `keep` is `all`, `none` or `in_domain`. `in_domain` retains the checkpoints of two primary
    selections: the current study's, and the one that the run was trained for.
    """
    if keep == "all":
        return
    tracked_checkpoints = stored_run.record.checkpoints
    checkpoints_directory = stored_run.directory / "checkpoints"
    checkpoints_by_primary_rule = {
        stored_run.run.primary_selection: stored_run.checkpoints,
        get_primary_selection(tracked_checkpoints): tracked_checkpoints,
    }
    retained_steps = (
        {}
        if keep == "none"
        else {
            rule: checkpoints[rule].step
            for rule, checkpoints in checkpoints_by_primary_rule.items()
        }
    )
    tracked_steps = {checkpoint.step for checkpoint in tracked_checkpoints.values()}
    for step in tracked_steps - {*retained_steps.values()}:
        if (weights_path := get_checkpoint_directory(stored_run.directory, step)).exists():
            # Rename it first, so that a partly deleted checkpoint is never treated as complete.
            remove_path(
                weights_path.rename(checkpoints_directory / f".{weights_path.name}.partial")
            )
    for rule in tracked_checkpoints.keys() - retained_steps.keys():
        if (checkpoints_directory / rule).is_symlink():
            (checkpoints_directory / rule).unlink()
    remove_broken_symlinks(checkpoints_directory, "*")


def materialize_run(stored_run: StoredRun, keep: str) -> StoredRun:
    """Give the study a self-contained copy of a run with current symlinks, and return that copy.

    A run in another study's store is copied, and the copy is pruned according to `keep` if no
    prediction is pending. Any resume state is deleted. The caller must hold the run's lock.

    Raises:
        StudyError: If a copy fails, or a file or directory exists at a symlink's path.
    """
    study_directory = Path(stored_run.run.study_directory)
    is_from_other_study = not stored_run.directory.is_relative_to(study_directory)
    attempt_directory = (
        generate_attempt_path(study_directory, stored_run.record.key)
        if is_from_other_study
        else stored_run.directory
    )
    if is_from_other_study:
        _copy_atomically(stored_run.directory, attempt_directory)
    for path in {
        *stored_run.predictions.values(),
        *(stored_run.find_weights(target.rule) for target in stored_run.pending_targets),
    }:
        if path and path.parents[1] not in (attempt_directory, stored_run.directory):
            _copy_atomically(path, attempt_directory / path.parent.name / path.name)
    stored_run = replace(stored_run, copies=[attempt_directory])
    expected_links = _get_expected_prediction_links(stored_run)
    for link in {*attempt_directory.glob("predictions/*/*")} - expected_links.keys():
        if link.is_symlink():
            link.unlink()
    for link, path in expected_links.items():
        _update_managed_symlink(link, path)
    if weights_path := stored_run.find_weights(stored_run.run.primary_selection):
        _update_managed_symlink(
            attempt_directory / "checkpoints" / stored_run.run.primary_selection, weights_path
        )
    link_attempt(stored_run.run, attempt_directory)
    for path in [*attempt_directory.glob("resume.*.pt"), attempt_directory / START_FILE]:
        path.unlink(missing_ok=True)
    if is_from_other_study and not stored_run.pending_targets:
        prune_checkpoints(stored_run, keep)
    return stored_run


def find_stale_links(study_directory: Path, keys_by_link: dict[Path, str | None]) -> list[Path]:
    """Return the symlinks in runs/ that belong to no finished or in-progress run of the study.

    `keys_by_link` has the symlink path of every planned run. Its value is the run key if the run
    still needs training, and None if the run is trained.
    """

    def is_current(link: Path, attempt_directory: Path) -> bool:
        is_in_progress = (
            attempt_directory.parent.name == keys_by_link.get(link)
            and not (attempt_directory / RECORD_FILE).exists()
        )
        return link in keys_by_link and (keys_by_link[link] is None or is_in_progress)

    return [
        link
        for link, attempt_directory in read_run_links(study_directory).items()
        if not is_current(link, attempt_directory)
    ]


def unlink_runs(study_directory: Path, links: list[Path]) -> None:
    """Delete the symlinks `links` and any empty directories in runs/. The store is unchanged."""
    for link in links:
        link.unlink()
    remove_empty_directories(study_directory / "runs")
