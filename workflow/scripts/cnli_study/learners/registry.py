"""Look up a kind of learner by the name that an entry of `models` gives as its `kind`."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name

from cnli_study.base.errors import StudyError
from cnli_study.learners.kind import LearnerKind

ENTRY_POINT_GROUP = "cnli_study.learners"
DEFAULT_KIND = "finetune"
_BUILTIN_KINDS = {
    "finetune": "cnli_study.learners.finetune:FinetuneKind",
    "command": "cnli_study.learners.external.kind:CommandKind",
}


def _list_installed_kinds() -> dict[str, str]:
    """Return the built-in kinds and those of other packages' entry points, as MODULE:CLASS."""
    from importlib.metadata import entry_points  # Only a study with a plug-in pays for the scan.

    plugins = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return plugins | _BUILTIN_KINDS


@cache
def get_learner_kind(name: str) -> LearnerKind:
    """Return the kind called `name`, or raise `StudyError` if no installed package provides it."""
    kinds = _BUILTIN_KINDS if name in _BUILTIN_KINDS else _list_installed_kinds()
    if name not in kinds:
        raise StudyError(
            f"`kind` must be one of {', '.join(sorted(kinds))}; got {name!r}. Install the package "
            "that provides it."
        )
    kind: LearnerKind = resolve_name(kinds[name])(name)
    return kind


def infer_kind_name(entry: Mapping[str, object]) -> str:
    """Return the `kind` of a `models` entry. A key named after a built-in kind implies it."""
    implied_name = next((name for name in _BUILTIN_KINDS if name in entry), DEFAULT_KIND)
    return str(entry.get("kind", implied_name))
