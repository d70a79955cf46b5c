"""Expand a study file's shorthand: built-in corpus names, bare paths and relative paths.

A value of the wrong type is returned unchanged, so that schema validation rejects it.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_sha256, read_json
from cnli_study.base.limits import check_file_size
from cnli_study.config.corpus import CorpusFile
from cnli_study.config.fields import ensure_list
from cnli_study.config.portable import LOCAL_FILES_INDEX
from cnli_study.config.yaml_file import read_packaged_yaml
from cnli_study.domain.tasks import TASKS, Task

# Increment this when a change to the readers gives different rows for some file. Users' files are
# then read again, and the runs whose rows are unchanged are reused. It does not apply to built-in
# corpora, whose files are pinned and whose rows are checked by tests.
READER_VERSION = 4


@cache
def load_catalogue() -> Json:
    """Return the built-in `arms`, `suites` and `corpora`. Do not mutate the cached result."""
    return read_packaged_yaml(Path(__file__).with_name("catalogue.yaml"))


def resolve_path(path: str, base_directory: Path) -> Path:
    """Return `path` as a normalized absolute path, with `~` expanded and symlinks unresolved."""
    return Path(os.path.normpath(base_directory.absolute() / os.path.expanduser(path)))  # noqa: PTH111


def _locate_file(path: str, base_directory: Path, checksum: object) -> Path:
    """Resolve `path`, preferring another location whose content matches `checksum`.

    The other locations are relative to the working directory, and the path that `LOCAL_FILES_INDEX`
    records. This lets a resolved study find its files where they originally were.
    """
    default_path = resolve_path(path, base_directory)
    if not checksum:
        return default_path
    index_path = base_directory / LOCAL_FILES_INDEX
    paths_by_checksum = read_json(index_path) if index_path.exists() else {}
    candidates = dict.fromkeys(
        [resolve_path(path, Path()), Path(paths_by_checksum.get(str(checksum), default_path))]
    )
    matches = (
        candidate
        for candidate in candidates
        if candidate != default_path
        and candidate.exists()
        and compute_sha256(candidate) == checksum
    )
    return next(matches, default_path)


def resolve_local_file(entry: Any, base_directory: Path) -> Any:
    """Return a file entry with an absolute `path` and its `sha256`. A remote file is unchanged.

    Raises:
        StudyError: If the file is missing, is too large or does not match a declared `sha256`.
    """
    if isinstance(entry, str):
        entry = {"path": entry}
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
        return entry
    path = _locate_file(entry["path"], base_directory, entry.get("sha256"))
    if not path.exists() and entry["path"] in load_catalogue()["corpora"]:
        raise StudyError(
            f"`path` must be a file; got the built-in corpus `{entry['path']}`. Write its name "
            "without `path:`."
        )
    if not path.exists():
        raise StudyError(
            f"there is no file {path}. A path is relative to the study file, a Hub dataset is "
            f"written {{hub: ID, split: NAME}}, and the built-in corpora are "
            f"{', '.join(load_catalogue()['corpora'])}."
        )
    check_file_size(path)
    actual_checksum = compute_sha256(path)
    if entry.get("sha256") not in (None, actual_checksum):
        raise StudyError(
            f"{path} has the checksum {actual_checksum}; expected {entry['sha256']}. Restore the "
            "file, or correct or remove `sha256`."
        )
    return {**entry, "path": str(path), "sha256": actual_checksum}


def _expand_file_entry(entry: Any) -> list[Any]:
    """Return the files of the built-in corpus that an item of `files` names, or else the item."""
    built_in_corpus = load_catalogue()["corpora"].get(entry) if isinstance(entry, str) else None
    return list(built_in_corpus["files"]) if built_in_corpus else [entry]


def _get_built_in_corpus(name: str, task: Task) -> Json:
    """Return a catalogue entry, or raise `StudyError` if its inputs differ from `task`'s."""
    entry = {"name": name, **load_catalogue()["corpora"][name]}
    corpus_task = entry.get("task", "nli")
    if TASKS[corpus_task].inputs != task.inputs:
        raise StudyError(
            f"`{name}` is a corpus for the task {corpus_task}, which has the inputs "
            f"[{', '.join(TASKS[corpus_task].inputs)}]; got a task with the inputs "
            f"[{', '.join(task.inputs)}]. Set `task: {corpus_task}`, or use another corpus."
        )
    return entry


def expand_corpus(entry: Any, base_directory: Path, task: Task) -> Any:
    """Return a corpus entry in the full form that `Corpus` validates.

    Args:
        entry: A built-in corpus's name, a path, or a mapping. A mapping may extend a built-in
            corpus with `like`, and may set the keys of a single file directly.
        base_directory: The directory that relative paths are resolved against.
        task: The study's task, which is copied into the result.

    Raises:
        StudyError: If the entry sets `task`, names an unknown or incompatible built-in corpus, or
            has a local file that `resolve_local_file` rejects.
    """
    if isinstance(entry, str):
        is_built_in = entry in load_catalogue()["corpora"]
        entry = _get_built_in_corpus(entry, task) if is_built_in else {"path": entry}
    elif isinstance(entry, dict) and "task" in entry:
        raise StudyError(
            f"`task` must be a top-level key; got `task: {entry['task']}` in a corpus. Set it once "
            "for the study."
        )
    if not isinstance(entry, dict):
        return entry
    if "like" in entry:
        if (parent_name := str(entry["like"])) not in load_catalogue()["corpora"]:
            raise StudyError(
                f"a corpus's `like` must name a built-in corpus; `{parent_name}` is not built in. "
                f"Choose from {', '.join(load_catalogue()['corpora'])}."
            )
        overrides = {key: value for key, value in entry.items() if key != "like"}
        # A modified corpus gets another name, because the paper's claims do not apply to it.
        name = f"{parent_name}_part" if overrides else parent_name
        entry = _get_built_in_corpus(parent_name, task) | {"name": name} | overrides
    settings = {key: value for key, value in entry.items() if key not in CorpusFile.model_fields}
    if len(settings) < len(entry):
        if "files" in entry:
            return entry
        settings["files"] = [{key: value for key, value in entry.items() if key not in settings}]
    files = [
        file for item in ensure_list(settings.get("files", [])) for file in _expand_file_entry(item)
    ]
    settings["files"] = [resolve_local_file(file, base_directory) for file in files]
    originals = settings.get("seeds")
    if isinstance(originals, str) and originals not in load_catalogue()["corpora"]:
        inherited = {key: settings[key] for key in ("labels", "columns") if key in settings}
        originals = {"path": originals, **inherited}
    if settings.get("delimiter") in ("tab", r"\t"):
        settings["delimiter"] = "\t"
    is_local = any(isinstance(file, dict) and file.get("path") for file in settings["files"])
    is_user_corpus = is_local or (
        settings["files"] and str(settings.get("name")) not in load_catalogue()["corpora"]
    )
    settings["edition"] = {"reader": READER_VERSION} if is_user_corpus else {}
    # Stored study files may have `reread`, which `edition` makes redundant.
    settings.pop("reread", None)
    return {**settings, "seeds": expand_corpus(originals, base_directory, task), "task": task}


def resolve_model(entry: Any, base_directory: Path) -> Any:
    """Return a local model directory as `PATH@CHECKSUM`, and a Hub id unchanged.

    The checksum of the directory's content serves as the model's revision.

    Raises:
        StudyError: If a local directory does not exist, or does not match the checksum after `@`.
    """
    if not isinstance(entry, str) or not entry:
        return entry
    for location in (entry, entry.rpartition("@")[0]):
        path = _locate_file(location, base_directory, location and entry[len(location) + 1 :])
        if location and path.is_dir():
            actual_checksum, expected_checksum = compute_sha256(path), entry.rpartition("@")[2]
            if location != entry and expected_checksum != actual_checksum:
                raise StudyError(
                    f"{path} has changed: its checksum is {actual_checksum}; expected "
                    f"{expected_checksum}. Restore the directory, or remove the `@` suffix."
                )
            return f"{path}@{actual_checksum}"
    if entry.startswith((".", "/", "~")):
        raise StudyError(
            f"there is no directory {resolve_path(entry, base_directory)}; expected a model "
            "directory or a Hub id."
        )
    return entry


def read_figure_style(entry: Any, base_directory: Path) -> Any:
    """Return the lines of the Matplotlib style file at `entry`, without blanks and comments.

    A list of lines is returned unchanged, and None gives an empty list.

    Raises:
        StudyError: If the file cannot be read as UTF-8.
    """
    if not isinstance(entry, str):
        return entry or []
    try:
        lines = resolve_path(entry, base_directory).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise StudyError(f"cannot read the style file {entry}: {error}.") from error
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]
