"""Map fields, such as `premise` and `label`, to the columns of a file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cnli_study.base.errors import StudyError
from cnli_study.config.corpus import Dialect

# These normalized column names are recognized for each field without a `columns` setting.
_ALIASES = {
    "premise": (
        "premise", "prem", "sentence1", "sent1", "s1", "text1", "sentencea", "texta", "context",
    ),
    "hypothesis": (
        "hypothesis", "hyp", "hypo", "sentence2", "sent2", "s2", "text2", "sentenceb", "textb",
    ),
    "text": ("text", "review", "sentence", "document", "content", "tweet", "reviewtext"),
    "label": (
        "goldlabel", "gold", "truelabel", "label", "labels", "entailmentlabel",
        "entailmentjudgment", "ytrue", "sentiment", "polarity",
    ),
    "group": ("group", "groupid", "seedid"),
    "id": ("id", "exampleid", "pairid", "docid", "idx", "uid", "guid"),
    "prediction": (
        "prediction", "predictions", "predicted", "pred", "predictedlabel", "predlabel", "ypred",
    ),
}  # fmt: skip
# These aliases match only if the file has no other alias of the same field.
_FALLBACK_ALIASES = {
    "prem", "s1", "hyp", "hypo", "s2", "entailmentlabel", "entailmentjudgment", "predictions",
    "sentiment", "polarity", "review", "sentence", "document", "content", "tweet", "reviewtext",
    "exampleid", "pairid", "docid", "idx", "uid", "guid",
}  # fmt: skip
# A prefix or suffix such as `orig_` or `_new` marks another version of a field's column.
ORIGINAL_AFFIXES = ("original", "orig", "seed", "old")
_VERSION_AFFIXES = (
    "new", "edit", "edited", "revised", "rewritten", "counterfactual", "cf", "augmented", "aug",
    "perturbed", "contrast", "modified", "flipped", *ORIGINAL_AFFIXES,
)  # fmt: skip
# A column with one of these names may hold either sentence of a pair.
_GENERIC_TEXT_NAMES = ("text", "sentence")


class ColumnError(StudyError):
    """A file's columns do not match the `columns` setting. Another setting may read the file."""


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded and with only its letters and digits."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class ColumnMapping:
    """The column index of each field that a file has, and notes on how columns were selected."""

    indexes: dict[str, int]
    notes: tuple[str, ...]

    @property
    def min_width(self) -> int:
        """The number of cells that a row needs in order to contain every mapped column."""
        return max(self.indexes.values()) + 1


def get_aliases(field: str) -> Sequence[str]:
    """Return the normalized column names that are recognized as `field`."""
    return _ALIASES.get(field, [normalize_column_name(field)])


def _find_matching_columns(field: str, names: Sequence[str], dialect: Dialect) -> list[int]:
    """Return the indexes of the columns that could hold `field`, in the order of its aliases.

    A name that `dialect` declares replaces the aliases, and an exact match of it takes precedence
    over a normalized match.
    """
    declared_name = dialect.declared_columns.get(field)
    if declared_name in names:
        return [index for index, name in enumerate(names) if name == declared_name]
    declared_name = declared_name or (dialect.task.target if field == "label" else None)
    aliases = [normalize_column_name(declared_name)] if declared_name else get_aliases(field)
    ignored_names = (
        [] if declared_name else list(map(normalize_column_name, dialect.ignored_columns))
    )
    return [
        index
        for alias in ([] if normalize_column_name(field) in ignored_names else aliases)
        for index, name in enumerate(names)
        if normalize_column_name(name) == alias and alias not in ignored_names
    ]


def is_header(cells: Sequence[str], dialect: Dialect) -> bool:
    """Return whether `cells` name at least two of the required fields."""
    return (
        sum(
            bool(_find_matching_columns(field, cells, dialect))
            for field in dialect.required_columns
        )
        >= 2
    )


def is_standard_header(cells: Sequence[str], dialect: Dialect) -> bool:
    """Return whether `cells` are a header by the built-in aliases, ignoring `dialect.columns`."""
    return is_header(cells, dialect.model_copy(update={"columns": {}}))


def build_numbered_names(column_count: int, dialect: Dialect) -> tuple[str, ...] | None:
    """Return column numbers as names, or None unless every required field is mapped to a number.

    The numbering starts at 0 if `dialect` refers to column 0, and otherwise at 1.
    """
    declared_names = [dialect.declared_columns.get(field, "") for field in dialect.required_columns]
    if not all(name.isdecimal() for name in declared_names):
        return None
    start = 0 if "0" in dialect.declared_columns.values() else 1
    return tuple(str(number) for number in range(start, start + column_count))


def _check_unmapped_edit_columns(
    names: Sequence[str], used_indexes: set[int], inputs: tuple[str, ...], location: str
) -> list[str]:
    """Check for unmapped columns such as `new_premise`, and return notes on the harmless ones.

    Raises:
        ColumnError: The names suggest that each row holds an original example and its edit. Without
            this check, only one of the two would be read.
    """
    edit_columns, affixes = {}, set()
    for field in (*inputs, "label"):
        aliases = (*get_aliases(field), *(_GENERIC_TEXT_NAMES if field == inputs[-1] else ()))
        affix_by_name = {
            affixed_name: affix
            for affix in _VERSION_AFFIXES
            for alias in aliases
            for affixed_name in (affix + alias, alias + affix)
        }
        for index, name in enumerate(names):
            if index not in used_indexes and normalize_column_name(name) in affix_by_name:
                edit_columns[field] = name
                affixes.add(affix_by_name[normalize_column_name(name)])
    if not edit_columns.keys() - {"label"}:
        return []
    column_list = "`, `".join(edit_columns.values())
    # Some corpora, such as SICK, record each sentence's source. Without a label, the source is
    # provenance and not an example.
    if "label" not in edit_columns and affixes <= set(ORIGINAL_AFFIXES):
        return [f"`{column_list}` is not read as original examples, because it has no label"]
    null_mapping = ", ".join(f"{name}: null" for name in edit_columns.values())
    edit_mapping = ", ".join(f"edit_{field}: {name}" for field, name in edit_columns.items())
    raise ColumnError(
        f"{location}: `{column_list}` suggest that each row holds an original example and its "
        f"edit. If they are the edit, set `columns: {{{edit_mapping}}}`, naming the input that was "
        f"edited. If they are the original, map them to {', '.join(inputs)} and label, and map the "
        f"others to edit_{inputs[0]} and so on. To ignore them, set `columns: {{{null_mapping}}}`."
    )


def find_columns(names: Sequence[str], dialect: Dialect, location: str) -> ColumnMapping:
    """Return the index in `names` of each field's column.

    Optional and declared fields may be absent, because JSON rows need not share their keys.
    `location` starts each error message, as in "train.csv, line 1".

    Raises:
        ColumnError: A required field has no column or shares one, a field matches several columns,
            or an unmapped column appears to hold edits.
    """
    column_indexes, notes = {}, []
    inputs = dialect.task.inputs
    for field in dict.fromkeys(
        [*dialect.required_columns, *dialect.optional_columns, *dialect.declared_columns]
    ):
        matches = _find_matching_columns(field, names, dialect)
        aliases = [normalize_column_name(names[index]) for index in matches]
        if (
            any(alias not in _FALLBACK_ALIASES for alias in aliases)
            and field not in dialect.declared_columns
        ):
            matches = [
                index
                for index, alias in zip(matches, aliases, strict=True)
                if alias not in _FALLBACK_ALIASES
            ]
            aliases = [normalize_column_name(names[index]) for index in matches]
        if field == "label" and aliases == ["goldlabel", "label"]:
            notes.append(f"labels come from `{names[matches[0]]}`, not `{names[matches[1]]}`")
        elif len(matches) > 1:
            raise ColumnError(
                f"{location}: `{names[matches[0]]}` and `{names[matches[1]]}` both match the field "
                f"{field}. Rename one, or select one with "
                f"`columns: {{{field}: {names[matches[0]]}}}`."
            )
        if matches:
            column_indexes[field] = matches[0]
        elif field in dialect.required_columns:
            column_list = ", ".join(f"`{name[:40]}`" for name in names[:20]) or "nothing"
            display_names = {name: name for name in dialect.required_columns}
            display_names |= {"label": dialect.task.target} if dialect.task.target else {}
            raise ColumnError(
                f"{location}: no {display_names[field]} column among {column_list}. Add a header "
                f"row that names {', '.join(display_names.values())}, or set "
                f"`columns: {{{display_names[field]}: YOUR_COLUMN}}`. YOUR_COLUMN may be a dotted "
                "name in nested JSON, or a number if the file has no header."
            )
    if len({column_indexes[field] for field in dialect.required_columns}) < len(
        dialect.required_columns
    ):
        raise ColumnError(
            f"{location}: {', '.join(dialect.required_columns)} need a separate column each. "
            "Correct "
            "`columns`."
        )
    if inputs[0] in dialect.required_columns and inputs[0] not in dialect.columns:
        ignored_names = set(map(normalize_column_name, dialect.ignored_columns))
        used_indexes = {
            *column_indexes.values(),
            *(
                index
                for index, name in enumerate(names)
                if normalize_column_name(name) in ignored_names
            ),
        }
        notes += _check_unmapped_edit_columns(names, used_indexes, inputs, location)
    return ColumnMapping(column_indexes, tuple(notes))
