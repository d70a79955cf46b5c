"""Convert dataclasses to and from JSON under stored names that are independent of Python names.

Stored names are hashed into run keys, written to users' files, and matched with the keys of a
study file. Each is therefore a literal in the field's annotation, which renaming the field leaves
unchanged.
"""

from dataclasses import dataclass, fields
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, Self, get_args, get_origin, get_type_hints

from cnli_study.base.files import Json


@dataclass(frozen=True)
class StoredAs:
    """The stored name of a field, declared as `row_count: Annotated[int, StoredAs("rows")]`."""

    key: str


class StoredField(NamedTuple):
    """The Python name, type and default (or `dataclasses.MISSING`) of a stored field."""

    attribute: str
    annotation: Any
    default: Any


class Serializable:
    """Base class of a dataclass in which every field has a `StoredAs` annotation."""

    @classmethod
    def get_stored_fields(cls) -> dict[str, StoredField]:
        """Return the fields by stored name, in declaration order.

        Raises:
            TypeError: If a field has no `StoredAs` annotation.
        """
        return _collect_stored_fields(cls)  # type: ignore[arg-type]  # A class is hashable.

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Build an instance from values by stored name, ignoring `format_version`.

        Raises:
            TypeError: If `stored` has an unknown key, or lacks a field that has no default.
        """
        stored_fields, arguments = cls.get_stored_fields(), {}
        for key, value in stored.items():
            if field := stored_fields.get(key):
                arguments[field.attribute] = _decode_value(value, field.annotation)
            elif key != "format_version":
                raise TypeError(f"{cls.__name__} has no field that is stored as {key!r}.")
        return cls(**arguments)

    def to_json(self) -> Json:
        """Return the values by stored name, with nested objects converted too."""
        return {
            key: _encode_value(getattr(self, field.attribute))
            for key, field in self.get_stored_fields().items()
        }


@cache
def _collect_stored_fields(cls: Any) -> dict[str, StoredField]:
    hints, stored_fields = get_type_hints(cls, include_extras=True), {}
    for field in fields(cls):
        match get_args(hints[field.name]):
            case (annotation, StoredAs(key)):
                stored_fields[key] = StoredField(field.name, annotation, field.default)
            case _:
                raise TypeError(f"{cls.__name__}.{field.name} has no StoredAs annotation.")
    return stored_fields


def _encode_value(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    return [_encode_value(item) for item in value] if isinstance(value, list) else value


def _decode_value(value: Any, annotation: Any) -> Any:
    """Restore the types that JSON lacks. A union must have the form `X | None`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return None if value is None else _decode_value(value, arguments[0])
    if origin is dict:
        return {key: _decode_value(item, arguments[1]) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(_decode_value(item, arguments[0]) for item in value)
    if hasattr(annotation, "from_json"):
        return annotation.from_json(value)
    # A named tuple is stored as a list.
    return annotation._make(value) if hasattr(annotation, "_make") else value
