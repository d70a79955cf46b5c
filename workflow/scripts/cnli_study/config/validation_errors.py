"""Format pydantic validation errors in terms of a study file's keys and values."""

import difflib
import typing
from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.config.schema import Study

_MAX_REPORTED_ERRORS = 3
_NAME_RULE = "must be up to 64 letters, digits, `_`, `.` or `-`, and start with a letter or digit"


def _find_model_class(annotation: object) -> type[BaseModel] | None:
    """Return the first pydantic model in a possibly nested type annotation, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model_class, typing.get_args(annotation))), None)


def _list_valid_keys(location: tuple[int | str, ...], model: type[BaseModel]) -> list[str]:
    """Return the valid keys of the mapping that holds the last key of the path `location`."""
    for key in location[:-1]:
        if isinstance(key, str) and key in model.model_fields:
            model = _find_model_class(model.model_fields[key].annotation) or model
    # A corpus with one file may set that file's keys directly.
    return [*model.model_fields, *(CorpusFile.model_fields if model is Corpus else [])]


def _describe_value(value: object) -> str:
    """Return the repr of a scalar, or the type and size of a container, which may be large."""
    if isinstance(value, dict):
        return "a mapping"
    return f"a list of length {len(value)}" if isinstance(value, list) else repr(value)


def describe_errors(
    error: ValidationError,
    origins: Mapping[str, str],
    default_origin: str,
    root_model: type[BaseModel] = Study,
) -> str:
    """Return one line, "ORIGIN: `KEY`: PROBLEM", for each of the first few validation errors.

    Args:
        error: The error that validating `root_model` raised.
        origins: Maps each top-level key to the file or option that set it.
        default_origin: The origin to report for a key that is not in `origins`.
        root_model: The model that was validated, from which valid keys are suggested.
    """
    lines = []
    # Unknown keys come first, because a misspelt key also causes errors about missing keys.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    for detail in details[:_MAX_REPORTED_ERRORS]:
        location = detail["loc"]
        key = "".join(
            f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in location
        ).lstrip(".")
        actual = _describe_value(detail["input"])
        if detail["type"] == "extra_forbidden":
            valid_keys = _list_valid_keys(location, root_model)
            if matches := difflib.get_close_matches(str(location[-1]).lower(), valid_keys, n=1):
                problem = f"unknown key. Did you mean `{matches[0]}`?"
            else:
                problem = f"unknown key. The valid keys are {', '.join(valid_keys)}."
        elif detail["type"] == "missing":
            problem = "is required, but is not set."
        elif key == "format_version":
            problem = f"must be 1; got {actual}. A later format requires a newer cnli-study."
        elif detail["type"] == "value_error":
            # This package's validators state the offending value themselves.
            problem = detail["msg"].removeprefix("Value error, ") + "."
        elif detail["type"] == "too_short":
            problem = f"must not be empty; got {actual}."
        else:
            expected = detail["msg"].removeprefix("Input ").replace("should", "must", 1)
            problem = f"{_NAME_RULE if 'A-Za-z0-9' in expected else expected}; got {actual}."
        origin = origins.get(str(location[0]), default_origin) if location else default_origin
        lines.append(f"{origin}: `{key}`: {problem}")
    return "\n".join(lines)
