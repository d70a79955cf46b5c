"""Interpret the values of a `role` column as `seed` (original example) or `edit`."""

import re
from collections.abc import Mapping

from cnli_study.data.cells import CellError, normalize_label
from cnli_study.data.columns import normalize_column_name

_BOOLEAN_BY_TEXT = {
    **dict.fromkeys(["true", "yes", "1"], True),
    **dict.fromkeys(["false", "no", "0"], False),
}
_ROLE_BY_ALIAS = {
    **dict.fromkeys(["seed", "original", "orig", "source"], "seed"),
    **dict.fromkeys([
        "edit", "edited", "revised", "revision", "rewrite", "rewritten", "modified", "cf",
        "counterfactual", "contrast", "augmented", "augmentation", "perturbed", "perturbation",
    ], "edit"),
}  # fmt: skip
_NAME_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def _infer_flagged_role(column: str) -> str | None:
    """Return the role that true denotes in a column such as `original` or `is_seed_question`."""
    name = column.rpartition(".")[2]
    if role := _ROLE_BY_ALIAS.get(normalize_column_name(name).removeprefix("is")):
        return role
    words = [word.lower() for word in _NAME_WORD_PATTERN.findall(name)]
    roles = {_ROLE_BY_ALIAS[word] for word in words if word in _ROLE_BY_ALIAS}
    # The role must directly follow `is`, which excludes `is_not_seed` and `is_from_seed`.
    predicate = words[words.index("is") + 1] if "is" in words[:-1] else ""
    return _ROLE_BY_ALIAS.get(predicate) if len(roles) == 1 else None


def _normalize_role_value(value: str) -> str | bool:
    key = normalize_label(value)
    return _BOOLEAN_BY_TEXT.get(key, key)


def parse_role(raw_role: str, column: str, role_mapping: Mapping[str, str]) -> str:
    """Return "seed" or "edit" by `role_mapping`, by an alias, or for a Boolean by `column`'s name.

    Raises:
        CellError: `raw_role` denotes no role.
    """
    key = _normalize_role_value(raw_role)
    for value, role in role_mapping.items():
        if _normalize_role_value(value) == key:
            return role
    if isinstance(key, bool) and (flagged_role := _infer_flagged_role(column)):
        return "seed" if key == (flagged_role == "seed") else "edit"
    if isinstance(key, str) and key in _ROLE_BY_ALIAS:
        return _ROLE_BY_ALIAS[key]
    raise CellError(
        "the role must be `seed` or `edit`, or true or false in a column named like `is_seed`; got "
        f"`{raw_role[:60]}`. Map it with `roles: {{VALUE: seed, VALUE: edit}}`. If `{column}` "
        "means something else, set `columns: {role: null}`"
    )
