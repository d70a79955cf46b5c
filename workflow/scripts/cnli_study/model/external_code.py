"""Copy the custom code that a model's `auto_map` names in other repositories into its directory.

transformers would download such code whenever it loads the model, at the latest revision. A copy
is pinned, is part of the model's fingerprint, and loads offline.
"""

import json
import posixpath
import re
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_digest, compute_sha256, read_json
from cnli_study.domain.model_files import (
    AUTO_MAP_FILES,
    EXTERNAL_CODE_PREFIX,
    list_external_references,
    replace_external_references,
)
from cnli_study.model.hub import download_code_file

# transformers follows only relative imports of this form.
_RELATIVE_IMPORT = re.compile(rb"^(\s*from\s+\.)(\w+)(?=\s+import)", re.MULTILINE)


def _build_module_name(repository: str, module: str) -> str:
    """Return the name of the copy of `module`. Two repositories can use the same module name."""
    identifier = re.sub(r"\W", "_", module)
    return f"{EXTERNAL_CODE_PREFIX}{compute_digest(repository)[:8]}_{identifier}"


def _locate_module(repository: str, module: str, revisions: dict[str, str]) -> Path:
    """Return the path of `module`. A Hub repository's first download pins it in `revisions`."""
    file_name = f"{module}.py"
    # Like transformers, this accepts a local directory as a repository.
    if Path(repository).is_dir():
        path = Path(repository, file_name)
        if not path.is_file():
            raise StudyError(f"`model`: its `auto_map` needs {path}, which does not exist.")
        revisions[f"{path.parent.name}/{path.name}"] = compute_sha256(path)
        return path
    path = download_code_file(repository, file_name, revisions.get(repository))
    revisions[repository] = path.parents[file_name.count("/")].name
    return path


def _copy_module(
    repository: str,
    module: str,
    model_directory: Path,
    revisions: dict[str, str],
    copied_names: set[str],
) -> str:
    """Copy `module` and its transitive relative imports, and return the name of its copy."""
    name = _build_module_name(repository, module)
    if name in copied_names:
        return name
    copied_names.add(name)

    def copy_import(match: re.Match[bytes]) -> bytes:
        imported_module = posixpath.join(posixpath.dirname(module), match[2].decode())
        imported_name = _copy_module(
            repository, imported_module, model_directory, revisions, copied_names
        )
        return match[1] + imported_name.encode()

    source = _locate_module(repository, module, revisions).read_bytes()
    (model_directory / f"{name}.py").write_bytes(_RELATIVE_IMPORT.sub(copy_import, source))
    return name


def copy_external_code(model_directory: Path, pinned_revisions: dict[str, str]) -> dict[str, str]:
    """Copy each external module into `model_directory`, and point `auto_map` at the copies.

    Args:
        model_directory: The study's copy of the model, which is modified.
        pinned_revisions: The commits to use, by Hub id. Other repositories use their latest commit.

    Returns:
        The commit of each Hub repository used, and the SHA-256 of each file of a local one.

    Raises:
        StudyError: If a module cannot be fetched.
    """
    references = list_external_references(model_directory)
    repositories = {reference.repository for reference in references}
    revisions = {name: commit for name, commit in pinned_revisions.items() if name in repositories}
    copied_names: set[str] = set()
    module_names = {
        reference: _copy_module(*reference, model_directory, revisions, copied_names)
        for reference in references
    }
    for path in (model_directory / name for name in AUTO_MAP_FILES):
        if references and path.exists() and "auto_map" in (config := read_json(path)):
            auto_map = replace_external_references(config["auto_map"], module_names.__getitem__)
            if isinstance(auto_map, list):  # transformers loads this older form but cannot save it.
                auto_map = {"AutoTokenizer": auto_map}
            # `write_json` would add `format_version` to a file that belongs to transformers.
            path.write_text(json.dumps({**config, "auto_map": auto_map}, indent=2))
    return revisions
