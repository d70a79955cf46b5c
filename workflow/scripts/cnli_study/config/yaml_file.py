"""Parse YAML with every scalar but null as a string, so that only the schema determines types.

Standard YAML typing would read `2e-5` as a string, the label `no` as false and the name `1.10` as
the number 1.1.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json


def _get_child_nodes(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


_MAX_DEPTH, _MAX_VALUES = 40, 200_000
_LIMIT_MESSAGE = f"exceeds the limit of {_MAX_DEPTH} nesting levels or {_MAX_VALUES:,} values"


class _StringLoader(yaml.SafeLoader):
    """A safe loader that keeps scalars as strings, limits size and rejects duplicate keys."""

    def get_single_node(self) -> yaml.Node | None:
        """Return the root node, or raise `StudyError` if the document is too deep or too large.

        An alias is counted once per use, because later code traverses every use.
        """
        try:
            root = super().get_single_node()
        except RecursionError:
            raise StudyError(_LIMIT_MESSAGE) from None
        nodes, node_count = [root] if root else [], 0
        for _ in range(_MAX_DEPTH):
            nodes = list(islice(chain.from_iterable(map(_get_child_nodes, nodes)), _MAX_VALUES))
            node_count += len(nodes)
        if nodes or node_count >= _MAX_VALUES:
            raise StudyError(_LIMIT_MESSAGE)
        return root

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Return the node as a dict, or raise `yaml.MarkedYAMLError` if a key is repeated."""
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` is set twice", key.start_mark
                )
            seen_keys.append(key.value)
        return super().construct_mapping(node, deep)


_StringLoader.yaml_implicit_resolvers = {
    prefix: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for prefix, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


class _PackagedFileLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads like `_StringLoader`, ten times faster. It has no limits, so it needs trusted input."""

    yaml_implicit_resolvers = _StringLoader.yaml_implicit_resolvers


def parse_overrides(entries: Sequence[str]) -> Json:
    """Parse `KEY=VALUE` arguments, in the format of Snakemake's --config, into a dict.

    Raises:
        StudyError: If an entry has no `=`, or if its value is invalid or oversized YAML.
    """
    overrides = {}
    for entry in entries:
        key, separator, value = entry.partition("=")
        if not separator:
            raise StudyError(f"--config arguments must be KEY=VALUE; got `{entry}`.")
        try:
            overrides[key] = yaml.load(value, _StringLoader)
        except yaml.YAMLError as error:
            raise StudyError(f"--config: the value of `{key}` is not valid YAML.") from error
        except StudyError as error:
            raise StudyError(f"--config: the value of `{key}` {error}.") from None
    return overrides


def read_packaged_yaml(path: Path) -> Json:
    """Return the top-level mapping of a YAML file that is part of this package."""
    content: Json = yaml.load(path.read_bytes(), _PackagedFileLoader)
    return content


def read_yaml(path: Path) -> Json:
    """Return the top-level mapping of a YAML file.

    Raises:
        StudyError: If the file is unreadable, invalid, oversized or not a mapping.
    """
    try:
        content = yaml.load(path.read_bytes(), _StringLoader)
    except StudyError as error:
        raise StudyError(f"{path} {error}.") from None
    except OSError as error:
        raise StudyError(f"Cannot read the study file {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StudyError(
            f"{path}{line}: {error.problem}. Write one `key: value` per line, indent with ASCII "
            "spaces, and quote strings that contain a colon."
        ) from error
    except yaml.YAMLError as error:
        raise StudyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not isinstance(content, dict):
        actual = "an empty document" if content is None else f"a {type(content).__name__}"
        raise StudyError(
            f"{path} must be a mapping of `key: value` lines, such as `study: my_study`; got "
            f"{actual}."
        )
    return content
