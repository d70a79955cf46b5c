"""Find the files that a command depends on besides its `files`, without running it."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from cnli_study.config.shorthand import resolve_path
from cnli_study.learners.external.imports import (
    JAVASCRIPT_SUFFIXES,
    find_javascript_imports,
    find_module_files,
    find_python_imports,
)

_LANGUAGE_BY_SUFFIX = {
    ".py": "python",
    **dict.fromkeys((".sh", ".bash", ".zsh"), "shell"),
    **dict.fromkeys(JAVASCRIPT_SUFFIXES, "javascript"),
    **dict.fromkeys((".r", ".jl", ".rb", ".pl", ".lua"), "other"),
}
_INTERPRETER_PATTERNS = {
    "python": r"python[\d.]*",
    "shell": r"(ba|da|k|z)?sh|source|\.",
    "javascript": r"node|deno|bun",
}
# The word after such an option or shell operator names a file that the command writes.
_OUTPUT_MARKER = re.compile(
    r"-o|tee|&?>[>&|]?|-*(\w+[-_.])*(log|out|output|save|cache)([-_]?(file|path|to))?"
)
_SCRIPT_DIRECTORY = re.compile(r"\$\(dirname [^)]*\)|\$\{0%/\*\}")
_SYSTEM_DIRECTORIES = ("/bin", "/dev", "/etc", "/proc", "/sbin", "/sys", "/usr")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


def _get_interpreter_language(word: str) -> str | None:
    name = word.rpartition("/")[2]
    return next(
        (key for key, pattern in _INTERPRETER_PATTERNS.items() if re.fullmatch(pattern, name)), None
    )


def _detect_language(path: Path) -> str | None:
    """Return the language that the suffix or the shebang of `path` implies, or None for data."""
    if language := _LANGUAGE_BY_SUFFIX.get(path.suffix.lower()):
        return language
    with path.open("rb") as file:
        first_line = file.readline(200).decode(errors="replace")
    if not first_line.startswith("#!"):
        return None
    return next(filter(None, map(_get_interpreter_language, first_line[2:].split())), "other")


def _split_shell_words(script: str) -> Iterator[str]:
    """Yield the words and operators of `script`. A line ends at any unbalanced quote."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(re.sub(r"(^|\s)#.*", "", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        with suppress(ValueError):
            yield from lexer
        yield ";"


class _Scanner:
    """A traversal from a command's arguments to the files that they name or import."""

    def __init__(self, working_directory: Path) -> None:
        self.working_directory = working_directory
        self.import_roots = [working_directory, working_directory / "src"]
        # Maps each file that was found to whether it is source code.
        self.files: dict[Path, bool] = {}
        self.outputs: set[Path] = set()

    def _is_installed(self, path: Path) -> bool:
        """Return whether `path` belongs to the system or an environment, which vary by machine."""
        directories = [
            parent for parent in path.parents if not self.working_directory.is_relative_to(parent)
        ]
        is_external_binary = (
            not path.is_relative_to(self.working_directory)
            and path.parent.name == "bin"
            and not _detect_language(path)
        )
        return is_external_binary or any(
            str(directory) in _SYSTEM_DIRECTORIES
            or directory.name == "node_modules"
            or any((directory / marker).exists() for marker in _ENVIRONMENT_MARKERS)
            for directory in directories
        )

    def scan_file(self, path: Path, directory: Path, default_language: str | None = None) -> None:
        """Add `path`, if it is a readable file, and what it uses when it runs in `directory`."""
        pending_paths = [path]
        while pending_paths:
            path = Path(os.path.normpath(pending_paths.pop()))
            # A word that is no path can be too long for one, or contain a null byte.
            with suppress(OSError, ValueError):
                if path not in self.files and path.is_file() and not self._is_installed(path):
                    language = _detect_language(path) or default_language
                    self.files[path] = bool(language)
                    pending_paths += self._scan_source(path, language, directory)
            default_language = None

    def _scan_source(self, path: Path, language: str | None, directory: Path) -> list[Path]:
        """Return the files that `path` imports. A shell script is scanned as arguments are."""
        if language == "python":
            return list(find_python_imports(path.read_bytes(), path.parent, self.import_roots))
        if language == "javascript":
            return list(find_javascript_imports(path.read_text("utf-8", "replace"), path.parent))
        if language == "shell":
            script = path.read_text("utf-8", "replace")
            script = _SCRIPT_DIRECTORY.sub(
                lambda _: os.path.relpath(path.parent, directory), script
            )
            self.scan_words(list(_split_shell_words(script)), directory, path.parent)
        return []

    def scan_words(self, words: Sequence[str], directory: Path, script_directory: Path) -> None:
        """Add the files that `words` name, for a command that starts in `directory`."""
        language = None
        for previous, word in pairwise(["", *words]):
            language = _get_interpreter_language(previous) or language
            if language == "shell" and re.fullmatch(r"-[a-z]*c", previous):
                self.scan_words(list(_split_shell_words(word)), directory, script_directory)
            elif language == "python" and previous == "-c":
                for path in find_python_imports(word.encode(), directory, self.import_roots):
                    self.scan_file(path, directory)
            elif previous in ("-m", "--module"):
                for path in find_module_files(f"{word}.__main__", [directory, *self.import_roots]):
                    self.scan_file(path, directory)
            elif previous == "cd" and "$" not in word:
                directory = resolve_path(word, directory)
                self.import_roots.append(directory)
            else:
                self._scan_argument(previous, word, directory, script_directory)

    def _scan_argument(
        self, previous: str, word: str, directory: Path, script_directory: Path
    ) -> None:
        """Add the file that `word` names as FILE, KEY=FILE or $VARIABLE/FILE."""
        key, value = word.split("=", 1) if "=" in word else (previous, word)
        if key == "PYTHONPATH":
            self.import_roots += [resolve_path(part, directory) for part in value.split(":")]
            return
        name, variable_count = re.subn(r"^\$\{?\w+\}?/", "", value)
        bases = [directory, script_directory] if variable_count else [directory]
        for path in (resolve_path(name, base) for base in bases):
            if _OUTPUT_MARKER.fullmatch(key.lower()):
                self.outputs.add(path)
                continue
            if path.parent not in self.import_roots and os.path.isfile(path):  # noqa: PTH113
                self.import_roots.append(path.parent)
            self.scan_file(path, directory, _get_interpreter_language(key))


def _walk_directory(directory: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each visible file under `directory`, and whether a symlinked directory leads to it."""
    visited_directories = {*directory.resolve().parents}
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        real_path = Path(parent).resolve()
        if real_path in visited_directories:
            directory_names.clear()
            continue
        visited_directories.add(real_path)
        ignored_prefixes = (".", "cache-", "__pycache__")
        directory_names[:] = sorted(
            name for name in directory_names if not name.startswith(ignored_prefixes)
        )
        is_symlinked = not real_path.is_relative_to(directory.resolve())
        for name in sorted(file_names):
            if not name.startswith(ignored_prefixes):
                yield Path(parent, name), is_symlinked


def discover_dependencies(
    argv: Sequence[str], working_directory: Path, declared_paths: Sequence[Path]
) -> dict[Path, bool]:
    """Map each dependency that `declared_paths` do not cover to whether it is source code.

    A symlinked subdirectory represents its data files, of which there may be very many.
    """
    scanner = _Scanner(working_directory)
    declared_files = dict.fromkeys(filter(Path.is_file, declared_paths), False)
    for directory in filter(Path.is_dir, declared_paths):
        scanner.import_roots.append(directory)
        declared_files |= _walk_directory(directory)
    scanner.scan_words(argv, working_directory, working_directory)
    for path in declared_files:
        scanner.scan_file(path, working_directory)
    dependencies = {}
    for path, is_source in sorted(scanner.files.items()):
        if declared_files.get(path) and not is_source:
            dependencies[next(filter(Path.is_symlink, path.parents))] = False
        elif declared_files.get(path, True) and path not in scanner.outputs:
            dependencies[path] = is_source
    return dependencies
