"""Expand an entry of `models` that has a `command`, and compute its fingerprint."""

from contextlib import suppress
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_digest, compute_sha256
from cnli_study.config.fields import ensure_list
from cnli_study.config.schema import derive_model_name
from cnli_study.config.shorthand import resolve_local_file, resolve_path
from cnli_study.learners.external.discovery import discover_dependencies

_COMMAND_PREFIX = "command:"
_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".jl")


def _build_dependency_entries(argv: list[str], directory: Path, files: list[Json]) -> list[Json]:
    """Return the `dependencies` of a command that runs in `directory` and declares `files`."""
    declared_paths = [Path(str(file.get("path"))) for file in files]
    entries: dict[str, Json] = {}
    for path, is_source in discover_dependencies(argv, directory, declared_paths).items():
        # Names are shared in records, so they omit any directory outside the working directory.
        is_inside = path.is_relative_to(directory)
        name = path.relative_to(directory).as_posix() if is_inside else f".../{path.name}"
        while name in entries:
            name = f".../{name}"
        entries[name] = {"path": str(path), "sha256": compute_sha256(path), "is_source": is_source}
    return [{"name": name, **entries[name]} for name in sorted(entries)]


def expand_command_entry(entry: Json, directory: Path) -> Json:
    """Resolve a command's files, and set `model` to a fingerprint of its arguments and files.

    A script that appears among the arguments is added to `files` automatically. The other files
    that the command names or imports become its `dependencies`, which are not in the fingerprint.
    """
    argv = entry.get("command")
    if not (
        isinstance(argv, list)
        and argv
        and all(isinstance(argument, str | int | float) for argument in argv)
    ):
        raise StudyError(
            f"`command` must be a non-empty list of arguments; got {argv!r}. It does not run in a "
            "shell, so write it as in [python, train.py]."
        )
    if not str(entry.get("model", _COMMAND_PREFIX)).startswith(_COMMAND_PREFIX):
        raise StudyError(
            f"an entry must set either `model` or `command`; got both (`model: {entry['model']}`)."
        )
    argv, declared_files = list(map(str, argv)), ensure_list(entry.get("files") or [])
    scripts = [
        argument
        for argument in argv
        if argument.lower().endswith(_SCRIPT_SUFFIXES)
        and resolve_path(argument, directory).is_file()
    ]
    file_entries = [
        file if isinstance(file, dict) else {"name": str(file), "path": str(file)}
        for file in [*declared_files, *scripts]
    ]
    files = {
        Path(str(file.get("name"))): resolve_local_file(file, directory)
        for file in reversed(file_entries)
    }
    located_files = {}
    for file in ensure_list(entry.get("dependencies") or []):
        with suppress(StudyError):
            if isinstance(file, dict):
                located_files[Path(str(file.get("name")))] = resolve_local_file(file, directory)
    for name, file in (located_files | files).items():
        # A resolved study locates its files by checksum. Removing a file's relative name from its
        # path then gives the command's working directory.
        path, depth = Path(str(file.get("path"))), len(name.parts)
        if not name.is_absolute() and depth and path.parts[-depth:] == name.parts:
            directory = path.parents[depth - 1]
    fingerprint = compute_digest(argv, sorted(str(file.get("sha256")) for file in files.values()))
    directory = resolve_path(str(entry.get("folder", "")), directory)
    return {
        "name": derive_model_name(Path(next(iter(scripts), argv[0])).stem),
        **entry,
        "model": _COMMAND_PREFIX + fingerprint,
        "command": argv,
        "files": [files[name] for name in sorted(files)],
        "dependencies": _build_dependency_entries(argv, directory, list(files.values())),
        "folder": str(directory),
    }
