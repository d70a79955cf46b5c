"""Load a study by layering study files and overrides over config.yaml.

A later layer replaces the entire value of a top-level key. Nested values are not merged.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.package import ROOT
from cnli_study.config import shorthand
from cnli_study.config.derived import apply_paired_defaults, complete_study
from cnli_study.config.entries import expand_entries
from cnli_study.config.fields import ensure_list, validate_task
from cnli_study.config.portable import restore_redacted_values
from cnli_study.config.schema import Experiment, Study
from cnli_study.config.validation_errors import describe_errors
from cnli_study.config.yaml_file import read_yaml
from cnli_study.domain.tasks import Task
from cnli_study.learners.registry import get_learner_kind, infer_kind_name

DEFAULTS_PATH = ROOT / "config.yaml"
MIRROR_VARIABLE = "CNLI_STUDY_MIRROR"


@dataclass(frozen=True)
class _Layer:
    """The raw settings from one study file or from --config."""

    # The file or option that error messages name.
    origin: str
    # The directory that the layer's relative paths are resolved against.
    base_directory: Path
    settings: Json


def _expand_model_entry(entry: Any, base_directory: Path) -> Any:
    """Return an entry of `models` as its kind expands it. Validation rejects any other type."""
    entry = {"model": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        return entry
    return get_learner_kind(infer_kind_name(entry)).expand_entry(entry, base_directory)


def list_built_in_studies() -> dict[str, Path]:
    """Map the name of each built-in study to its file."""
    study_files = sorted(ROOT.glob("studies/*.yaml"))
    return {"paper": DEFAULTS_PATH, **{path.stem: path for path in study_files}}


def find_study(name: str, base_directory: Path = Path()) -> Path:
    """Return the study file at the path `name`, or else the file of that built-in study.

    Raises:
        StudyError: If `name` is neither.
    """
    path = shorthand.resolve_path(name, base_directory)
    if path.is_file():
        return path
    if name not in list_built_in_studies():
        valid_names = ", ".join(list_built_in_studies())
        raise StudyError(f"`{name}` is neither a study file nor a built-in study ({valid_names}).")
    return list_built_in_studies()[name]


def _read_layers(path: Path, visited: tuple[Path, ...] = ()) -> list[_Layer]:
    """Return the layers of a study file and of the files that it `extends`, ancestors first."""
    if path.resolve() in visited:
        cycle = [*visited[visited.index(path.resolve()) :], path]
        raise StudyError(
            f"{path}: `extends` must not form a cycle; got "
            f"{' -> '.join(file.name for file in cycle)}. Remove one `extends`."
        )
    settings = read_yaml(path)
    parent_layers = []
    if parent := settings.pop("extends", None):
        parent_layers = _read_layers(
            find_study(str(parent), path.parent), (*visited, path.resolve())
        )
    # The name defaults to the file's stem, so that an unnamed study does not inherit a name and
    # write to that study's directory.
    if not settings.get("study"):
        stem = "".join(
            char if (char.isascii() and char.isalnum()) or char in ".-" else "_"
            for char in path.stem
        )
        stem = stem.strip("_.-")[:50] or "study"
        settings["study"] = f"own_{stem}" if stem.lower() in list_built_in_studies() else stem
    return [*parent_layers, _Layer(str(path), path.parent, settings)]


def _expand_setting(key: str, value: object, base_directory: Path, task: Task) -> object:
    """Return the value of a top-level key with its shorthand expanded and its paths resolved."""
    value = restore_redacted_values(key, value, base_directory)
    if key in ("arms", "suites"):
        return expand_entries(value, key, base_directory, task)
    if key == "models":
        return [_expand_model_entry(entry, base_directory) for entry in ensure_list(value or [])]
    if key == "model":
        return shorthand.resolve_model(value, base_directory)
    if key == "figure_style":
        return shorthand.read_figure_style(value, base_directory)
    if key == "mirror" and isinstance(value, str):
        return str(shorthand.resolve_path(value, base_directory))
    return value


def load_study(files: Sequence[Path] = (), overrides: Mapping[str, object] | None = None) -> Study:
    """Return the resolved study for config.yaml, then `files`, then `overrides`.

    In the result, shorthand is expanded, paths are absolute, local files have checksums, and the
    derived arms and contrasts are listed.

    Raises:
        StudyError: If a file is unreadable or a setting is invalid. The message names the key and
            the layer that set it.
    """
    layers = _read_layers(DEFAULTS_PATH)
    for path in files:
        layers += _read_layers(Path(path))
    override_settings = dict(overrides or {})
    if parent := override_settings.pop("extends", None):
        layers += _read_layers(find_study(str(parent)))
    layers.append(_Layer("--config", Path(), override_settings))
    # Maps each key to the index of the last layer that sets it.
    precedence = {key: index for index, layer in enumerate(layers) for key in layer.settings}
    origins = {key: layers[index].origin for key, index in precedence.items()}

    def describe_key(key: str) -> str:
        return f"{origins[key]}: `{key}`"

    try:
        task = validate_task(layers[precedence["task"]].settings["task"])
    except ValueError as error:
        raise StudyError(f"{describe_key('task')}: {error}.") from error
    # Whichever of `model` and `models` a later layer sets overrides the other.
    if precedence["model"] > precedence["models"]:
        del precedence["models"]
    settings = {}
    for key, index in precedence.items():
        layer = layers[index]
        try:
            settings[key] = _expand_setting(key, layer.settings[key], layer.base_directory, task)
        except StudyError as error:
            raise StudyError(f"{describe_key(key)}: {error}") from error
    if not settings.get("mirror"):
        settings["mirror"] = _expand_setting(
            "mirror", os.environ.get(MIRROR_VARIABLE) or None, Path(), task
        )
    try:
        study = Study.model_validate(settings)
    except ValidationError as error:
        raise StudyError(describe_errors(error, origins, str(DEFAULTS_PATH))) from error
    if study.models:
        if precedence["model"] == precedence["models"] and study.model != study.models[0].model:
            raise StudyError(
                f"{describe_key('models')}: set either `model` or `models`; got both, and `model` "
                f"({study.model}) differs from the first of `models` ({study.models[0].model})."
            )
        study.model = study.models[0].model
    if (
        study.looks
        and precedence["trials"] > precedence["looks"]
        and study.trials != study.looks[-1]
    ):
        raise StudyError(
            f"{describe_key('trials')} has no effect with `looks: {study.looks}`, which sets it to "
            f"{study.looks[-1]}; got {study.trials}. Change `looks`, or set `looks: []`."
        )
    primary = settings["primary"]
    if isinstance(primary, dict) and isinstance(primary.get("suite"), list):
        if precedence["average"] >= precedence["primary"] and (
            {*ensure_list(settings["average"])} - {*study.average}
        ):
            raise StudyError(
                f"{describe_key('average')}: got {settings['average']}, but `primary` averages "
                f"other suites, {study.average}. Keep only one of the two lists."
            )
        precedence["average"] = precedence["primary"]
    # A layer that sets every required key, such as config.yaml or a resolved study, specifies its
    # design completely, so the paired defaults do not apply to its arms.
    required_keys = {key for key, field in Experiment.model_fields.items() if field.is_required()}
    if not required_keys <= layers[precedence["arms"]].settings.keys():
        apply_paired_defaults(
            study, {key for key, origin in origins.items() if origin == str(DEFAULTS_PATH)}
        )
    inherited_keys = {
        key for key in precedence if precedence[key] < max(precedence["arms"], precedence["suites"])
    }
    complete_study(study, inherited_keys, describe_key)
    return study
