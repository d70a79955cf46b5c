"""The `cnli-study clean` command: list and delete stored files that a study no longer uses."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import remove_atomically, remove_empty_directories, remove_path
from cnli_study.base.formatting import format_count
from cnli_study.config.schema import Experiment, Study
from cnli_study.domain.record import RECORD_FILE, START_FILE
from cnli_study.migration.directories import open_study
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import DryRunDigestCache
from cnli_study.plan.reuse import filter_user_study_files
from cnli_study.store.layout import (
    acquire_study_lock,
    clear_attempt,
    list_attempts,
    read_last_settings,
    remove_broken_symlinks,
)
from cnli_study.store.lookup import Store
from cnli_study.store.unfinished import find_unfinished_attempts

_DIGEST_GLOB = "[0-9a-f]" * 12
# The kinds of entry whose path is an attempt directory.
_ATTEMPT_KINDS = ("finished run", "unfinished run", "orphaned files")


@dataclass(frozen=True)
class UnusedEntry:
    """A file or directory that the study does not use."""

    kind: str
    path: Path
    size_bytes: int


def _measure_entry(kind: str, path: Path) -> UnusedEntry:
    """Return the entry for `path`, with the total size of the files in it."""
    file_paths = [
        Path(directory, name) for directory, _, names in os.walk(path) for name in names
    ] or [path]
    return UnusedEntry(kind, path, sum(file_path.lstat().st_size for file_path in file_paths))


class CleanupPlan:
    """The entries that a study does not use at the time of construction.

    Nothing that the study would reuse or resume on its next start is included. The constructor
    raises StudyError if the study or one of its jobs is running.
    """

    def __init__(self, study: Study) -> None:
        self._study, self._plan = study, open_study(study)
        # The number of runs whose key cannot be computed until their inputs are fetched.
        self._unidentified_run_count = 0
        with (
            acquire_study_lock(self._plan.study_directory, check_run_locks=True)
            if self._has_study_directory
            else nullcontext()
        ):
            self.unused_entries = self._find_unused_entries()

    @property
    def _has_study_directory(self) -> bool:
        return self._plan.study_directory.is_dir()

    def _find_unused_runs(self) -> Iterator[UnusedEntry]:
        """Yield unused attempts and predictions, or nothing if any run is unidentified."""
        plan = self._plan
        # Only this study's store is searched. Another study's copy of a run can be deleted at any
        # time, so it must not make this study's copy unused.
        store = Store(DryRunDigestCache(plan, self._study), [plan.study_directory])
        self._unidentified_run_count = sum(not store.has_all_digests(run.spec) for run in plan.runs)
        required_paths: set[Path] = set()
        for run_spec in (run.spec for run in plan.runs):
            if stored_run := store.lookup(run_spec):
                required_paths |= {*stored_run.copies, *stored_run.predictions.values()}
            else:
                required_paths |= {*find_unfinished_attempts(store, run_spec)}
        for attempt in [] if self._unidentified_run_count else list_attempts(plan.study_directory):
            if attempt in required_paths:
                unused_paths = sorted({*attempt.glob("scored/*.parquet")} - required_paths)
                yield from (_measure_entry("predictions", path) for path in unused_paths)
            elif (attempt / RECORD_FILE).exists():
                yield _measure_entry("finished run", attempt)
            elif (attempt / START_FILE).exists() or any(attempt.glob("resume.*.pt")):
                yield _measure_entry("unfinished run", attempt)
            elif any(attempt.glob("scored/*")) or any(attempt.glob("checkpoints/step-*")):
                yield _measure_entry("orphaned files", attempt)

    def _find_unused_entries(self) -> list[UnusedEntry]:
        """Return the unused runs, tables and models, and the remains of interrupted writes."""
        study_directory = self._plan.study_directory
        last_settings = read_last_settings(self._plan.study_directory).get("settings")
        # The existing results need the tables of the last settings, to be loaded or analysed.
        plans = [
            self._plan,
            *([Plan(Experiment.model_validate(last_settings))] if last_settings else []),
        ]
        required_digests = {name for plan in plans for name in (*plan.tables, *plan.tokenizations)}
        required_digests |= {model.directory.name for plan in plans for model in plan.models}
        input_paths = sorted(
            [
                *study_directory.glob(f"data/*/{_DIGEST_GLOB}.parquet"),
                *study_directory.glob(f"model/{_DIGEST_GLOB}"),
            ]
        )
        return [
            *self._find_unused_runs(),
            *(
                _measure_entry("data or model", path)
                for path in input_paths
                if path.stem not in required_digests
            ),
            *(
                _measure_entry("partial write", path)
                for pattern in ("store/*/.*.partial", "model/.*.partial")
                for path in sorted(study_directory.glob(pattern))
            ),
        ]

    def _check_directory_owner(self, study_files: list[str]) -> None:
        """Raise `StudyError` if the study directory was last run from other `study_files`."""
        study_directory = self._plan.study_directory
        last_invocation = read_last_settings(study_directory)
        last_files = last_invocation.get("study_files", [])
        if not last_invocation or last_files == filter_user_study_files(study_files):
            return
        # If no file was recorded, only equal settings show that this is the same study.
        if not last_files and last_invocation.get("settings") == self._study.dump_settings():
            return
        raise StudyError(
            f"{study_directory} was last run from {', '.join(last_files) or 'another study file'}, "
            f"not {', '.join(study_files)}, so nothing was deleted. If these are two studies, give "
            f"each its own `study` name; both have `{self._study.study}`. If the file replaces the "
            "other, run it once before `clean`."
        )

    def format_listing(self, study_files: list[str]) -> Iterator[str]:
        """Yield a line for each unused entry, then the total size.

        Raises:
            StudyError: The directory was last run from files other than `study_files`, whose runs
                would be listed as unused.
        """
        self._check_directory_owner(study_files)
        study_directory = self._plan.study_directory
        if self._unidentified_run_count and list_attempts(study_directory):
            yield (
                "No run is listed, because "
                f"{format_count(self._unidentified_run_count, 'run')} of the "
                "study cannot be identified until its data and model are fetched. `run STUDY "
                "fetch` does that."
            )
        elif not self.unused_entries:
            yield f"{study_directory} contains nothing that the study does not use."
        if not self.unused_entries:
            return
        for entry in self.unused_entries:
            yield f"{entry.size_bytes / 1e6:10,.1f} MB  {entry.kind:<14}  {entry.path}"
        total_bytes = sum(entry.size_bytes for entry in self.unused_entries)
        finished_count = sum(entry.kind == "finished run" for entry in self.unused_entries)
        yield f"{total_bytes / 1e6:10,.1f} MB  in total, with {finished_count} finished runs"

    def delete_entries(self) -> None:
        """Delete the listed entries that are still unused and have the same kind and size.

        Raises:
            StudyError: The study or one of its jobs is running.
        """
        study_directory = self._plan.study_directory
        with acquire_study_lock(study_directory, check_run_locks=True):
            for entry in (
                entry for entry in self._find_unused_entries() if entry in self.unused_entries
            ):
                if entry.kind in _ATTEMPT_KINDS:
                    clear_attempt(entry.path)
                elif entry.kind == "data or model":
                    remove_atomically(entry.path)
                else:
                    remove_path(entry.path)
            for pattern in ("runs/*/*", "store/*/*/predictions/*/*"):
                remove_broken_symlinks(study_directory, pattern)
            for name in ("store", "runs"):
                remove_empty_directories(study_directory / name)
