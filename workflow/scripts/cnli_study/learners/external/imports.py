"""Find the local files that a Python or JavaScript source imports, without running it."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

JAVASCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".jsx", ".tsx")
_RELATIVE_SPECIFIER = re.compile(r"""\b(?:require|import|from)\s*\(?\s*["'`](\.\.?/[^"'`\n]*)""")


def find_module_files(module: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the files that importing the dotted name `module` executes, under each of `roots`."""
    for directory in roots:
        for part in module.split("."):
            candidates = (directory / part / "__init__.py", directory / f"{part}.py")
            if file := next(filter(Path.is_file, candidates), None):
                yield file
            directory /= part


def _parse_python(source: bytes) -> list[ast.AST]:
    """Return the nodes of `source`, or those of its import lines if it has a syntax error."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError):
            # The command may use another version of Python.
            lines = re.findall(rb"(?m)^[ \t]*((?:import|from) [^(\n]*(?:\([^)]*\))?)", source)
            return [node for line in lines if line != source for node in _parse_python(line)]


def _list_strings(node: ast.AST) -> list[str]:
    constants = (child for child in ast.walk(node) if isinstance(child, ast.Constant))
    ordered = sorted(constants, key=lambda child: (child.lineno, child.col_offset))
    return [child.value for child in ordered if isinstance(child.value, str)]


def find_python_imports(source: bytes, directory: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the files under `roots` that `source`, a module in `directory`, imports.

    The directories that `source` adds to `sys.path` are appended to `roots`.
    """
    nodes = _parse_python(source)
    calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    modules = []
    for function, call in calls:
        if function in ("sys.path.insert", "sys.path.append"):
            suffix = Path(*(text.lstrip("/") for text in _list_strings(call)))
            candidates = [base / suffix for base in (roots[0], directory, directory.parent)]
            roots.extend([path for path in candidates if path not in roots and path.is_dir()])
        elif function.endswith(("import_module", "__import__")):
            modules += _list_strings(call)[:1]
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            if not node.level:
                modules += names
                continue
            package = directory.joinpath(*[".."] * (node.level - 1))
            for name in ["__init__", *names]:
                yield from find_module_files(name, [package])
    for module in modules:
        if module.partition(".")[0] not in sys.builtin_module_names:
            yield from find_module_files(module, roots)


def find_javascript_imports(source: str, directory: Path) -> Iterator[Path]:
    """Yield the files that `source`, a module in `directory`, imports by a relative specifier."""
    for specifier in _RELATIVE_SPECIFIER.findall(source):
        stems = (specifier, f"{specifier}/index", specifier.removesuffix(".js"))
        candidates = (
            directory / (stem + suffix)
            for stem in stems
            for suffix in ("", *JAVASCRIPT_SUFFIXES, ".json")
        )
        if file := next(filter(Path.is_file, candidates), None):
            yield file
