"""Find the shards of one dataset split in a directory."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import join_words
from cnli_study.data.formats.archive import is_data_file

# `datasets` and TensorFlow name a shard SPLIT-00000-of-00002, and may append a hash.
_COUNTED_SHARD_PATTERN = re.compile(r"[-_.]?(?P<index>\d+)[-_]of[-_](?P<count>\d+)(-[0-9a-f]+)?")
# Other tools end the name with a number. Spark and Arrow also put a UUID in it.
_SHARD_NUMBER_PATTERN = re.compile(
    r"-?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(-c\d+)?|[-_.]?\d+(?=\.|-[0-9a-f]{8}-|$)"
)
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "state.json", "manifest.json")


class ShardSet(NamedTuple):
    """The files of one split, in numerical order."""

    paths: list[Path]
    # Whether the requested split was found in the paths. If not, it must be a column's value.
    is_split_selected: bool


def get_shard_count(path: Path) -> int | None:
    """Return N if `path` is named like `train-00000-of-N.parquet`, and otherwise None."""
    match = _COUNTED_SHARD_PATTERN.search(path.name)
    return int(match["count"]) if match else None


def _remove_shard_number(path: Path) -> str:
    """Return the relative `path` without its shard number, which is equal within a split."""
    pattern = _COUNTED_SHARD_PATTERN if get_shard_count(path) else _SHARD_NUMBER_PATTERN
    return (path.parent / pattern.sub("", path.name)).as_posix()


def _select_by_split(set_names: Collection[str], split: str) -> list[str]:
    """Return the names that have `split` as complete path components, or else as complete words."""
    escaped_split = re.escape(split)
    for pattern in (rf"(^|[/=]){escaped_split}($|[/.])", rf"(^|[\W_]){escaped_split}($|[\W_])"):
        if matches := [name for name in set_names if re.search(pattern, name, re.IGNORECASE)]:
            return matches
    return []


def find_shards(directory: Path, split: str | None, suffixes: Collection[str]) -> ShardSet:
    """Return the data files under `directory` whose paths differ only in a shard number.

    If there are several such sets, `split` must be part of the paths of exactly one.

    Raises:
        StudyError: Not exactly one set matches, or a shard that the names declare is missing.
    """
    paths_by_set: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory)
        # The directory's checksum omits caches, so they must not be read.
        is_cache = any(part.startswith(("cache-", "_")) for part in name.parts)
        is_metadata = name.name in _METADATA_FILES
        if is_data_file(name.as_posix(), suffixes) and not (is_cache or is_metadata):
            paths_by_set[_remove_shard_number(name)] += [path] if path.is_file() else []
    set_names = [name for name, paths in paths_by_set.items() if paths]
    if not set_names:
        raise StudyError(
            f"{directory} has no data file ({', '.join(suffixes)}), and was not written by "
            "`save_to_disk`. Specify a file."
        )
    matching_names = _select_by_split(set_names, split) if split else []
    if len(candidates := matching_names or set_names) > 1:
        raise StudyError(
            f"{directory} has {len(candidates)} splits or datasets: {join_words(candidates[:10])}. "
            "Choose one with `split`, specify a file or a subdirectory, or list several in `files`."
        )
    paths = sorted(
        paths_by_set[candidates[0]],
        key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)],
    )
    for shard_count in {*map(get_shard_count, paths)} - {None, len(paths)}:
        raise StudyError(
            f"{directory} has {len(paths)} shards of {candidates[0]}, but their names declare "
            f"{shard_count}. Restore the complete set, or list the shards to read in `files`."
        )
    return ShardSet(paths, bool(matching_names))
