"""Read and write preregistrations, and share them between sibling studies that share runs."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import read_json, write_json
from cnli_study.base.locks import acquire_lock
from cnli_study.domain.preregistration import Preregistration
from cnli_study.store.layout import list_attempts

_PREREGISTRATIONS_FILE = Path("store", "plans.json")


def read_preregistrations(study_directory: Path) -> list[Preregistration]:
    """Return the study's preregistrations, oldest first.

    Raises:
        DamagedFileError: If plans.json exists but is invalid.
    """
    path = study_directory / _PREREGISTRATIONS_FILE
    stored = read_json(path) if path.exists() else {"plans": []}
    try:
        return list(map(Preregistration.from_json, stored["plans"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(path) from error


def merge_preregistrations(preregistrations: Iterable[Preregistration]) -> list[Preregistration]:
    """Merge preregistrations with equal run keys into the first of them."""
    unique: list[Preregistration] = []
    for preregistration in preregistrations:
        match_index = next(
            (
                index
                for index, entry in enumerate(unique)
                if entry.run_keys == preregistration.run_keys
            ),
            None,
        )
        if match_index is None:
            unique.append(preregistration)
        else:
            unique[match_index] = unique[match_index].merge(preregistration)
    return unique


def save_preregistrations(
    study_directory: Path, preregistrations: Iterable[Preregistration]
) -> None:
    """Merge `preregistrations` into the study's plans.json, under that file's lock."""
    if not (preregistrations := list(preregistrations)):
        return
    with acquire_lock(study_directory / _PREREGISTRATIONS_FILE.with_name(".plans.lock")):
        stored = read_preregistrations(study_directory)
        if (updated := merge_preregistrations([*stored, *preregistrations])) != stored:
            write_json(
                study_directory / _PREREGISTRATIONS_FILE,
                {"plans": [preregistration.to_json() for preregistration in updated]},
            )


def _list_siblings(study_directory: Path) -> list[Path]:
    """Return the other study directories whose runs `Store` may reuse."""
    stores = sorted(study_directory.parent.glob("*/store"))
    return [store.parent for store in stores if store.parent != study_directory]


def _list_run_keys(study_directory: Path) -> set[str]:
    return {attempt.parent.name for attempt in list_attempts(study_directory)}


def collect_preregistrations(
    study_directory: Path, run_keys: Iterable[str]
) -> list[Preregistration]:
    """Return the study's preregistrations, then its siblings' that cover any of `run_keys`.

    Raises:
        StudyError: If plans.json is unreadable in the study, or in a sibling that stores one of
            `run_keys`.
    """
    preregistrations, run_keys = read_preregistrations(study_directory), {*run_keys}
    for sibling in _list_siblings(study_directory):
        try:
            entries = read_preregistrations(sibling)
        except StudyError:
            if run_keys & _list_run_keys(sibling):
                raise
        else:
            preregistrations += [entry for entry in entries if entry.covers_any(run_keys)]
    return merge_preregistrations(preregistrations)


def share_preregistrations(study_directory: Path, preregistrations: list[Preregistration]) -> None:
    """Save `preregistrations` in the study, and in each sibling that stores one of their runs.

    The record then outlives the deletion of any one directory. A sibling that is not writable is
    skipped, and `collect_preregistrations` still finds the study's copy.
    """
    save_preregistrations(study_directory, preregistrations)
    for sibling in _list_siblings(study_directory):
        run_keys = _list_run_keys(sibling)
        with suppress(OSError, StudyError):
            save_preregistrations(
                sibling, [entry for entry in preregistrations if entry.covers_any(run_keys)]
            )
