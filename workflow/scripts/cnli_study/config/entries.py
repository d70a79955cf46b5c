"""Expand the entries of `arms` and `suites`: resolve their `like` references and their corpora.

A value of the wrong type is returned unchanged, so that schema validation rejects it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.config.arm import POOL_KEYS
from cnli_study.config.fields import ensure_list
from cnli_study.config.shorthand import expand_corpus, load_catalogue
from cnli_study.domain.tasks import Task, normalize_label_spelling

_CORE_COLUMNS = ("label", "role", "edited_side")


def _normalize_entry(entry: Any, built_in_entries: Json) -> Any:
    """Add the implied `like` to a bare name, or to a mapping with a built-in name and no data."""
    if not isinstance(entry, dict):
        return {"like": entry} if isinstance(entry, str) else entry
    has_source = entry.keys() & {"like", "train", "pool", "data"}
    is_built_in = not has_source and str(entry.get("name")) in built_in_entries
    return entry | ({"like": entry["name"]} if is_built_in else {})


def _merge_entries(parent: Json, entry: Json) -> Json:
    """Overlay `entry` on `parent`, without the parent's keys that depend on an overridden value."""
    dropped_keys = {"like", "placebos", "control_pool"}
    if entry.get("name", parent["name"]) != parent["name"] or entry.keys() & {"train", "data"}:
        dropped_keys |= {"title"}
    if "train" in entry:
        dropped_keys |= {"pool", "size"}
    if "train" in entry if "pool" in parent else not entry.keys() & {"pool", "control_pool"}:
        dropped_keys |= {*POOL_KEYS}
    if "pool" in entry:
        dropped_keys |= {"train"}
    if "validation" in entry:
        dropped_keys |= {"validation_rows"}
    inherited = {key: value for key, value in parent.items() if key not in dropped_keys}
    return inherited | {key: value for key, value in entry.items() if key != "like"}


def _apply_ablation_defaults(parent: Json, entry: Json) -> Json:
    """Default an arm that filters `parent`'s edits to the same originals and step count."""
    defaults = {"steps_like": parent.get("steps_like") or parent["name"]}
    if parent.get("size") and "train" in parent and not entry.keys() & {"size", "train"}:
        defaults |= {"size": None, "fraction": 1.0, "seeds_like": parent["name"]}
    return defaults | entry


def _resolve_like_references(entries: list[Any], section: str) -> list[Any]:
    """Return `entries` with each one merged over the entry that its `like` names.

    A built-in name always refers to the built-in entry, and any other name to one of `entries`.
    """
    built_in_entries = load_catalogue()[section]
    entries = [_normalize_entry(entry, built_in_entries) for entry in entries]
    mappings = [entry for entry in entries if isinstance(entry, dict)]
    entries_by_name = {str(entry["name"]): entry for entry in mappings if "name" in entry}
    listed_names = {
        *entries_by_name,
        *(str(entry.get("like")) for entry in mappings if "name" not in entry),
    }

    def resolve_entry(entry: Any, visited: tuple[str, ...] = ()) -> Any:
        if not (isinstance(entry, dict) and "like" in entry):
            return entry
        if (parent_name := str(entry["like"])) in built_in_entries:
            parent = {"name": parent_name, **built_in_entries[parent_name]}
        elif parent_name in visited and "name" in entry:
            cycle = " -> ".join([*visited[visited.index(parent_name) :], parent_name])
            raise StudyError(f"`like` references must not form a cycle; got {cycle}.")
        elif parent_name not in entries_by_name:
            valid_names = dict.fromkeys([*entries_by_name, *built_in_entries])
            raise StudyError(
                f"`{parent_name}` is not built in, nor defined in `{section}`. Choose from "
                f"{', '.join(valid_names)}."
            )
        elif "name" not in entry:
            raise StudyError(f"an entry with `like: {parent_name}` requires a `name`; got none.")
        else:
            parent = resolve_entry(entries_by_name[parent_name], (*visited, parent_name))
        is_ablation = (
            entry.get("edits")
            and parent_name in listed_names
            and entry.get("name", parent_name) != parent_name
        )
        return _merge_entries(
            parent, _apply_ablation_defaults(parent, entry) if is_ablation else entry
        )

    return list(map(resolve_entry, entries))


def _add_extra_columns(corpus_entry: Any, columns: Iterable[str]) -> None:
    """Add to the corpus's `extra`, in place, each of `columns` that it does not already provide."""
    if isinstance(corpus_entry, dict) and not corpus_entry.get("synthetic"):
        mappings = [corpus_entry.get("extra"), corpus_entry.get("flags")]
        mappings += [
            file.get("constants") for file in corpus_entry["files"] if isinstance(file, dict)
        ]
        available = {*_CORE_COLUMNS, *(key for mapping in mappings if mapping for key in mapping)}
        extra = corpus_entry.get("extra", {})
        if (missing := sorted({*columns} - available)) and isinstance(extra, dict):
            corpus_entry["extra"] = {**extra, **{column: column for column in missing}}


def _expand_arm(entry: Json, base_directory: Path, task: Task) -> Json:
    """Expand an arm's corpora, and make them keep the columns that its `edits` filters on."""
    entry = dict(entry)
    for key in entry.keys() & {"pool", "control_pool", "validation"}:
        entry[key] = expand_corpus(entry[key], base_directory, task)
    for key in entry.keys() & {"base", "train", "exclude"}:
        entry[key] = [
            expand_corpus(item, base_directory, task) for item in ensure_list(entry[key] or [])
        ]
    if isinstance(entry.get("edits"), dict):
        standard_columns = {
            normalize_label_spelling(column): column
            for column in (*_CORE_COLUMNS, "edit_size", *task.inputs)
        }
        entry["edits"] = {
            standard_columns.get(normalize_label_spelling(str(column)), str(column)): condition
            for column, condition in entry["edits"].items()
        }
        for corpus_entry in [*entry.get("train", []), entry.get("pool")]:
            _add_extra_columns(corpus_entry, entry["edits"].keys() - standard_columns.values())
    return entry


def _expand_suite(entry: Json, base_directory: Path, task: Task) -> Json:
    """Expand a suite's corpora, and make `data` keep the columns that slice or stratify it."""
    entry = ({"metrics": ["score"]} if task.target else {}) | entry
    for key in entry.keys() & {"data", "perturb"}:
        entry[key] = expand_corpus(entry[key], base_directory, task)
    if isinstance(entry.get("perturb"), dict):
        entry["perturb"]["verbatim"] = True
    slice_specs = [
        *ensure_list(entry.get("slices") or []),
        *ensure_list(entry.get("sample_per") or []),
    ]
    _add_extra_columns(
        entry.get("data"), (column for spec in slice_specs for column in str(spec).split("+"))
    )
    return entry


def expand_entries(entries: object, section: str, base_directory: Path, task: Task) -> list[Any]:
    """Return the entries of `arms` or `suites` in the full form that the schema validates.

    Args:
        entries: The raw value from the study file: a list, or a single entry.
        section: Either "arms" or "suites".
        base_directory: The directory that relative paths are resolved against.
        task: The study's task.

    Raises:
        StudyError: If a `like` reference or a corpus cannot be resolved.
    """
    expand_entry = _expand_arm if section == "arms" else _expand_suite
    resolved_entries = _resolve_like_references(ensure_list(entries), section)
    return [
        expand_entry(entry, base_directory, task) if isinstance(entry, dict) else entry
        for entry in resolved_entries
    ]
