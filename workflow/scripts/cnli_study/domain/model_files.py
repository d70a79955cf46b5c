"""Inspect the files of a pretrained model without loading them."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cnli_study.base.files import compute_digest, compute_sha256, read_json

ROBERTA_BASE_PARAMETERS = 125_000_000
WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_MAX_HEADER_BYTES = 100_000_000
# These keys of config.json do not affect the model, so the fingerprint excludes them.
_IGNORED_CONFIG_KEYS = ("transformers_version", "_name_or_path")
AUTO_MAP_FILES = ("config.json", "tokenizer_config.json")
# The file names of modules that were copied from another repository start with this prefix.
EXTERNAL_CODE_PREFIX = "auto_map_code_"
_EXTERNAL_REFERENCE = re.compile(r"(?P<repository>.+)--(?P<module>[^.]+)\.(?P<class_name>\w+)")


class ExternalModule(NamedTuple):
    """A module that `auto_map` names in another repository, as `REPOSITORY--MODULE.CLASS`."""

    repository: str
    module: str


def replace_external_references(auto_map: Any, rename: Callable[[ExternalModule], str]) -> Any:
    """Return `auto_map` with each `REPOSITORY--MODULE` replaced by the result of `rename`."""
    if isinstance(auto_map, dict):
        return {key: replace_external_references(value, rename) for key, value in auto_map.items()}
    if isinstance(auto_map, list):  # A tokenizer's entry lists its slow and fast classes.
        return [replace_external_references(value, rename) for value in auto_map]
    if isinstance(auto_map, str) and (match := _EXTERNAL_REFERENCE.fullmatch(auto_map)):
        module_name = rename(ExternalModule(match["repository"], match["module"]))
        return f"{module_name}.{match['class_name']}"
    return auto_map


def list_external_references(model_directory: Path) -> list[ExternalModule]:
    """Return the modules in other repositories that the model's or tokenizer's `auto_map` names."""
    references: set[ExternalModule] = set()

    def collect_reference(reference: ExternalModule) -> str:
        references.add(reference)
        return reference.module

    for path in (model_directory / name for name in AUTO_MAP_FILES):
        if path.exists():
            replace_external_references(read_json(path).get("auto_map"), collect_reference)
    return sorted(references)


def list_weight_files(model_directory: Path) -> list[Path]:
    """Return a model's sorted safetensors files or, if it has none, its pickled weight files."""
    matches = (sorted(model_directory.glob(pattern)) for pattern in WEIGHT_FILE_PATTERNS)
    return next(filter(None, matches), [])


def find_missing_shards(model_directory: Path) -> list[str]:
    """Return the names of the shards that a sharded model's index lists but that do not exist.

    If the index itself is missing, return its name. An unsharded model gives an empty list.
    """
    first_file = next(iter(list_weight_files(model_directory)), None)
    if not (first_file and "-of-" in first_file.name):
        return []
    prefix = first_file.name.partition("-")[0].partition(".")[0]
    index_path = model_directory / f"{prefix}{first_file.suffix}.index.json"
    if not index_path.exists():
        return [index_path.name]
    shard_names = {*read_json(index_path)["weight_map"].values()}
    return sorted(name for name in shard_names if not (model_directory / name).exists())


def count_parameters(model_directory: Path) -> int:
    """Return a model's parameter count, read from its safetensors headers.

    For pickled weights the count is estimated from the file size, assuming fp32.
    """
    parameter_count = 0
    for path in list_weight_files(model_directory):
        if path.suffix != ".safetensors":
            parameter_count += path.stat().st_size // 4
            continue
        # A damaged file is skipped here, and reported when the model is loaded.
        with path.open("rb") as file, suppress(ValueError):
            header_bytes = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            tensors = json.loads(file.read(header_bytes)).items()
            parameter_count += sum(
                math.prod(tensor["shape"]) for name, tensor in tensors if name != "__metadata__"
            )
    return parameter_count


def compute_model_fingerprint(model_directory: Path) -> str:
    """Return a digest of a model's weights, configuration and any custom code.

    The tokenizer is excluded, because the digests of the token files already reflect it. Code
    that was copied from another repository is always included.
    """
    config = read_json(model_directory / "config.json")
    code_pattern = "*.py" if "auto_map" in config else f"{EXTERNAL_CODE_PREFIX}*.py"
    code_files = sorted(model_directory.glob(code_pattern))
    settings = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}
    return compute_digest(
        settings, [compute_sha256(file) for file in list_weight_files(model_directory) + code_files]
    )
