"""Remove absolute paths and secrets from settings that are shared, and restore them locally."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, read_json
from cnli_study.base.redaction import (
    DIRECTORY_PLACEHOLDER,
    SECRET_PLACEHOLDER,
    has_placeholder,
    redact_secrets,
    redact_value,
)
from cnli_study.config.schema import Experiment

# This file is written next to a resolved study. It maps each checksum in the study to an absolute
# path, and each redacted value to its original. It is never shared.
LOCAL_FILES_INDEX = ".local-files.json"


def _map_paths(settings: Any, transform: Callable[[Path], str]) -> Any:
    """Return a copy of `settings` with `transform` applied to each absolute `path` or `model`."""
    if isinstance(settings, list):
        return [_map_paths(item, transform) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: transform(Path(value))
        if key in ("path", "model") and isinstance(value, str) and Path(value).is_absolute()
        else _map_paths(value, transform)
        for key, value in settings.items()
    }


def make_portable(settings: Any, base_directory: Path | None = None) -> Any:
    """Return a copy of `settings` in which each absolute path is replaced by a short relative one.

    A path under `base_directory` becomes relative to it. Any other path keeps the fewest trailing
    components that distinguish all the paths. The checksums still identify the files.
    """
    paths: set[Path] = set()

    def collect_path(path: Path) -> str:
        paths.add(path)
        return str(path)

    _map_paths(settings, collect_path)
    depth = next(
        length for length in count(1) if len({path.parts[-length:] for path in paths}) == len(paths)
    )

    def shorten_path(path: Path) -> str:
        if base_directory and path.is_relative_to(base_directory):
            return str(path.relative_to(base_directory))
        return str(Path(*path.parts[1:][-depth:]))

    return _map_paths(settings, shorten_path)


def _map_leaves(value: Any, location: str, transform: Callable[[str, Any], Any]) -> Any:
    """Return a copy of `value` with each scalar replaced by `transform(its location, scalar)`."""
    if isinstance(value, dict):
        return {
            key: _map_leaves(item, f"{location}.{key}", transform) for key, item in value.items()
        }
    if isinstance(value, list):
        return [
            _map_leaves(item, f"{location}[{index}]", transform) for index, item in enumerate(value)
        ]
    return transform(location, value)


def _redact_model_entry(entry: Json) -> Json:
    """Redact an entry of `models`, except for the paths that checksums can locate."""
    redacted_entry = {**redact_value(entry), "model": entry["model"]}
    if "files" in entry:
        redacted_entry["files"] = [
            {**file, "name": redact_value(file["name"])} for file in entry["files"]
        ]
    if "dependencies" in entry:  # Their names are never absolute.
        redacted_entry["dependencies"] = entry["dependencies"]
    return redacted_entry


def _redact_setting(key: str, value: Any) -> Any:
    """Return the value of the top-level `key` with its learners and download URLs redacted."""
    if key == "models":
        return list(map(_redact_model_entry, value))
    return _map_leaves(
        value,
        key,
        lambda location, leaf: redact_secrets(leaf) if leaf and location.endswith(".url") else leaf,
    )


def dump_shared_settings(study: Experiment, base_directory: Path | None = None) -> Json:
    """Return the settings for a bundle or a resolved study, without secrets or absolute paths.

    Each entry of `models` keeps its fingerprint, so the run keys do not change. A file under
    `base_directory` gets a path relative to it.
    """
    settings = {key: _redact_setting(key, value) for key, value in study.dump_settings().items()}
    shared_settings: Json = make_portable({**settings, "partial": False}, base_directory)
    return shared_settings


def restore_redacted_values(key: str, value: Any, base_directory: Path) -> Any:
    """Return the value of the top-level `key` with the original of each redacted value.

    Raises:
        StudyError: If the `LOCAL_FILES_INDEX` in `base_directory` lacks an original.
    """
    index_path, missing_values = base_directory / LOCAL_FILES_INDEX, []

    def restore_leaf(location: str, leaf: Any) -> Any:
        is_learner_setting = key == "models" and ".dependencies[" not in location
        if not (has_placeholder(leaf) and (is_learner_setting or location.endswith(".url"))):
            return leaf
        originals = read_json(index_path) if index_path.exists() else {}
        if (index_key := f"{location}={leaf}") not in originals:
            missing_values.append(f"`{location}` is `{leaf}`")
        return originals.get(index_key)

    restored_value = _map_leaves(value, key, restore_leaf)
    if missing_values:
        raise StudyError(
            f"values were redacted for sharing: {'; '.join(missing_values)}. Replace each "
            f"`{SECRET_PLACEHOLDER}` with the secret, and each `{DIRECTORY_PLACEHOLDER}` with the "
            "absolute directory. A learner's runs are reused only with its original values."
        )
    return restored_value


def _list_redacted_values(study: Experiment) -> Iterator[tuple[str, Any]]:
    """Yield LOCATION=REDACTED_VALUE and the original, for each value that sharing redacts."""
    for key, value in study.dump_settings().items():
        originals: Json = {}
        redacted_leaves: Json = {}
        _map_leaves(value, key, originals.setdefault)
        _map_leaves(_redact_setting(key, value), key, redacted_leaves.setdefault)
        for location, leaf in redacted_leaves.items():
            if has_placeholder(leaf):
                yield f"{location}={leaf}", originals[location]


def build_local_files_index(study: Experiment) -> Json:
    """Map local files' checksums to absolute paths, and redacted values to their originals."""
    files = [(file.sha256, file.path) for corpus in study.corpora for file in corpus.files]
    files += [
        (file.sha256, file.path)
        for entry in study.models
        for file in (*entry.files, *entry.dependencies)
    ]
    # A local model is written PATH@CHECKSUM, and the slice gives (CHECKSUM, PATH).
    files += [
        model_study.model.rpartition("@")[::-2] for model_study in study.studies_by_model.values()
    ]
    paths = {str(checksum): path for checksum, path in files if path and Path(path).is_absolute()}
    return paths | dict(_list_redacted_values(study))
