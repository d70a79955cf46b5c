"""Pass a job's spec as one command-line argument, which Snakemake prints and logs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from cnli_study.base.files import Json, compute_digest, write_text
from cnli_study.base.redaction import SECRET_PLACEHOLDER, redact_value

_FILE_PREFIX = "@"


def format_spec_argument(spec: Mapping[str, object], *, sort_keys: bool = False) -> str:
    """Return `spec` as JSON or, if it has a secret, as `@PATH` of a file that holds that JSON.

    The file is outside results/, in a directory that only this user can enter. It is never
    deleted, so that a printed command can be pasted later.
    """
    text = json.dumps(spec, sort_keys=sort_keys)
    if SECRET_PLACEHOLDER not in json.dumps(redact_value(json.loads(text))):
        return text
    path = Path(".snakemake", f"cnli-study-specs-{os.getuid()}", f"{compute_digest(text)}.json")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(path, text)
    return f"{_FILE_PREFIX}{path}"


def parse_spec_argument(argument: str, working_directory: Path = Path()) -> Json:
    """Return the spec of an `argument` that `format_spec_argument` returned.

    Raises:
        OSError: If `argument` names a file that cannot be read from `working_directory`.
        ValueError: If the spec is not valid JSON.
    """
    if argument.startswith(_FILE_PREFIX):
        argument = (working_directory / argument.removeprefix(_FILE_PREFIX)).read_text("utf-8")
    spec: Json = json.loads(argument)
    return spec
