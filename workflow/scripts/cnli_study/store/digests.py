"""A cache of the content digests of tables, token files and models, keyed by their declared names.

The digest kinds are stored in contents.json, so their names are fixed:

- `rows`: a token file's inputs and labels.
- `examples`: a token file's inputs, labels and ids.
- `count`: a table's row count, as a string.
- `weights`: a model's fingerprint.
"""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

from cnli_study.base.files import compute_digest, read_json, write_json
from cnli_study.base.locks import acquire_lock
from cnli_study.domain.model_files import compute_model_fingerprint
from cnli_study.migration.legacy_text import LEGACY_DIGEST_COLUMNS, LEGACY_DIGEST_KIND

# This file maps KIND/NAME to a digest. Its entries outlive the files, and are copied into bundles.
_CACHE_FILE = Path("store", "contents.json")


def compute_column_digest(path: Path, *columns: str) -> str:
    """Return a digest of the values in `columns` of a Parquet file, as 24 hex digits."""
    import pyarrow as pa  # Imported lazily, so that a new study's dry run does not load it.

    from cnli_study.base.table_files import read_table

    hasher = hashlib.sha256()
    for column in read_table(path, list(columns)).columns:
        values = column.combine_chunks()
        if pa.types.is_list(values.type):
            for array in (values.value_lengths(), values.flatten()):
                hasher.update(array.to_numpy().astype("<i4").tobytes())
        else:
            hasher.update(compute_digest(values.to_pylist()).encode())
    return hasher.hexdigest()[:24]


def _read_row_count(table_path: Path) -> str:
    from cnli_study.data.metadata import read_examples_metadata

    return str(read_examples_metadata(table_path)["rows"])


def _compute_row_digest(path: Path, *extra_columns: str) -> str:
    """Return a digest of the learner's input columns, tokens or text, then `extra_columns`."""
    from cnli_study.base.table_files import read_column_names

    input_columns = [name for name in read_column_names(path) if name not in ("id", "label")]
    return compute_column_digest(path, *input_columns, *extra_columns)


_TOKEN_DIGEST_FUNCTIONS: dict[str, Callable[[Path], str]] = {
    # Training never reads ids, so `rows` excludes them. Predictions store them, so `examples`
    # includes them.
    "rows": lambda path: _compute_row_digest(path, "label"),
    "examples": lambda path: _compute_row_digest(path, "label", "id"),
    LEGACY_DIGEST_KIND: lambda path: compute_column_digest(path, *LEGACY_DIGEST_COLUMNS),
}
_DIGEST_FUNCTIONS = {
    **_TOKEN_DIGEST_FUNCTIONS,
    "count": _read_row_count,
    "weights": compute_model_fingerprint,
}


def _read_cache(study_directory: Path) -> dict[str, str]:
    path = study_directory / _CACHE_FILE
    return dict(read_json(path)["contents"]) if path.exists() else {}


def _update_cache(study_directory: Path, entries: Mapping[str, str], *, overwrite: bool) -> None:
    """Add `entries` to the cache file under its lock, replacing existing keys if `overwrite`."""
    with acquire_lock(study_directory / _CACHE_FILE.with_name(".contents.lock")):
        stored = _read_cache(study_directory)
        updated = {**stored, **entries} if overwrite else {**entries, **stored}
        if updated != stored:
            write_json(study_directory / _CACHE_FILE, {"contents": dict(sorted(updated.items()))})


def recompute_digests(study_directory: Path, path: Path) -> None:
    """Compute the digests of a newly written model, table or token file, and overwrite the cache.

    An unpinned model or dataset can change while its declared name stays the same.
    """
    non_token_kinds = ["weights" if path.is_dir() else "count"]
    kinds = _TOKEN_DIGEST_FUNCTIONS if path.parent.name == "tokens" else non_token_kinds
    entries = {f"{kind}/{path.stem}": _DIGEST_FUNCTIONS[kind](path) for kind in kinds}
    _update_cache(study_directory, entries, overwrite=True)


class DigestCache:
    """The content digests of one study's files, read from contents.json or computed on demand.

    Files under data/ and model/ are named by a digest of their declaration, so a missing file's
    digest can be computed from a sibling study's file of the same name.
    """

    def __init__(self, study_directory: Path, hints: Mapping[str, str] | None = None) -> None:
        """Load the study's cache. `hints` is another machine's cache, used for missing files."""
        self.study_directory, self.hints = study_directory, dict(hints or {})
        # Every digest that was requested and could be determined, by KIND/NAME.
        self.resolved_digests: dict[str, str] = {}
        self._unresolved_keys: set[str] = set()
        self._stored_digests = _read_cache(study_directory)

    def get_digest(self, kind: str, path: str | Path) -> str | None:
        """Return the digest of this `kind` for `path`, or None if it cannot be determined yet."""
        key = f"{kind}/{str(path).rpartition('/')[2].partition('.')[0]}"
        if key not in self.resolved_digests and key not in self._unresolved_keys:
            if value := self._stored_digests.get(key) or self._compute_digest(
                kind, Path(path), key
            ):
                self.resolved_digests[key] = value
            else:
                self._unresolved_keys.add(key)
        return self.resolved_digests.get(key)

    def _compute_digest(self, kind: str, path: Path, key: str) -> str | None:
        """Compute a digest from any available copy of `path`, or else return the hint for `key`."""
        existing_path = self.locate(path)
        return _DIGEST_FUNCTIONS[kind](existing_path) if existing_path else self.hints.get(key)

    def locate(self, path: Path) -> Path | None:
        """Return `path` if it exists, otherwise a sibling study's copy of it, otherwise None."""
        if path.exists():
            return path
        subdirectory = "model" if path.parent.name == "model" else f"data/{path.parent.name}"
        return min(self.study_directory.parent.glob(f"*/{subdirectory}/{path.name}"), default=None)

    def refresh(self) -> None:
        """Reload contents.json, to get the digests that jobs have written since it was read."""
        self._stored_digests = _read_cache(self.study_directory)
        self._unresolved_keys -= self._stored_digests.keys()
        self.resolved_digests |= {
            key: self._stored_digests[key]
            for key in self.resolved_digests.keys() & self._stored_digests.keys()
        }

    @property
    def is_saved(self) -> bool:
        """Whether contents.json, as last read, has an entry for every resolved digest."""
        return self.resolved_digests.keys() <= self._stored_digests.keys()

    def save(self) -> None:
        """Add the resolved digests to contents.json, without overwriting existing entries."""
        _update_cache(self.study_directory, self.resolved_digests, overwrite=False)
        self.refresh()


class DeclaredDigestCache(DigestCache):
    """A digest cache for analysis, which creates no files and reads no sibling study.

    A digest that cannot be computed is replaced with a digest of the file's declared name.
    """

    @property
    def content_digests(self) -> dict[str, str]:
        """The resolved digests that come from file contents instead of declared names."""
        return {
            key: value
            for key, value in self.resolved_digests.items()
            if value != compute_digest(key)
        }

    def locate(self, path: Path) -> Path | None:
        """Return `path` if it exists, otherwise None."""
        return path if path.exists() else None

    def _compute_digest(self, kind: str, path: Path, key: str) -> str | None:
        return super()._compute_digest(kind, path, key) or compute_digest(key)
