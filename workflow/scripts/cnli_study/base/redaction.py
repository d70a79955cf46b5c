"""Remove secrets and absolute paths from commands and options, so that they can be shared.

Secrets are recognized by the name that precedes them or by a well-known prefix. Every function is
idempotent, and none is used to compute a fingerprint.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

# The placeholders for a secret and for the directory of an absolute path. Neither needs quoting.
SECRET_PLACEHOLDER, DIRECTORY_PLACEHOLDER = "REDACTED_SECRET", ".../"

_SECRET_NAME = re.compile(
    r"(?:token|key|secret|password|passwd|passphrase|credentials?|authorization|cookie|signature"
    r"|(?<![a-z])(?:auth|bearer|pass|pat|pwd|sig)|(?:api|access)[-_]?(?:key|token)(?:s|[-_]?id)"
    r")[-_]?\d*$",
    re.IGNORECASE,
)
# These names end like a secret's, but denote a vocabulary entry, a column or a negated flag.
_ORDINARY_NAME = re.compile(
    r"(?<![a-z])(?:(?:bos|cls|end|eos|mask|max|pad|per|sep|special|start|stop|unk)[-_]?token"
    r"|(?:group|id|input|label|output|sort|target|text)[-_]?key)$|^-*no[-_]",
    re.IGNORECASE,
)
# An option, or a reference to an environment variable, is not the value of a secret.
_ORDINARY_VALUE = re.compile(r"--[a-z][\w-]*(?:=.*)?|-[A-Za-z]|\$[A-Z_]+|\$\{\w+\}")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SHELL_COMMAND_OPTION = re.compile(r"-[a-z]*c")
# A name with the separator that precedes its value: `NAME=`, `"NAME": ` or `--NAME `.
_NAME_AND_SEPARATOR = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]+)(?:\\?["'])?\]?[ \t]*[=:][ \t]*"""
    r"""|(?P<option>--?[A-Za-z][\w.-]*)["',]*(?:\s|\\\n)+)(?:(?i:bearer|basic|token) +)?"""
)
_VALUE = re.compile(r"""(\\?["'])(?P<quoted>.*?)\1|(?P<bare>(?:\\ |[^\s"';&|])+)""")
_SELF_EVIDENT_SECRET = re.compile(
    # The user information of a URL, the password after `-u USER:`, and a bearer token.
    r"""(?P<prefix>://(?=[^\s/]+@)|(?<!\S)(?:-u|--user)[ =]["']?[\w.@-]+:(?![\d$])|\bBearer +)"""
    r"""(?:(?<=://)[^\s/]+(?=@)|(?!\$)[^\s"']+)"""
    # A provider's token. Unlike `hf_model` or `sk-learn`, it is long or has a digit or a capital.
    r"|(?<![\w-])(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|gsk_|xox[abp]-)"
    r"(?=[\w-]*[A-Z0-9]|[a-z]{20})[\w-]{6,}+(?!\.[a-z]{1,5}\b)"
    r"|\b(?:AKIA|ASIA|AIza)[\w-]{16,}|\beyJ[\w-]+\.[\w-]+\.[\w-]+"
)
_EMBEDDED_PATH = re.compile(
    r"""(?<=["'])/(?:(?! [-/])[^"'\n])+(?=["'])"""
    r"""|(?:(?<![^\s"'=:,;(\[<>@|&])(?!//)|(?<=file://)|(?<=(?<!\S)-[A-Za-z]))"""
    r"""/(?:\\ |[^\s"':,;()\[\]<>|&])+"""
)
# These paths are the same on every machine.
_SYSTEM_PATH = re.compile(r"/(?:dev|bin|usr/bin)/[^/]+|/+")
_HOME_DIRECTORY = re.compile(r".*/(?:home|[Uu]sers)/[^/]+/?")


def _is_secret(name: str, value: object) -> bool:
    """Return whether `value` must be redacted, given the option, variable or key `name`."""
    return bool(
        _SECRET_NAME.search(name)
        and not _ORDINARY_NAME.search(name)
        and not isinstance(value, bool | None)
        and value != ""
        and not _ORDINARY_VALUE.fullmatch(str(value))
    )


def _shorten_path(path: str) -> str:
    """Return the last component of `path` after a placeholder, unless it is a user's name."""
    if _SYSTEM_PATH.fullmatch(path):
        return path
    name = "home" if _HOME_DIRECTORY.fullmatch(path) else path.rstrip("/").rpartition("/")[2]
    return DIRECTORY_PLACEHOLDER + name


def redact_secrets(text: str) -> str:
    """Return `text`, such as a URL or a shell script, with a placeholder for each secret."""
    text = _SELF_EVIDENT_SECRET.sub(
        lambda match: (match["prefix"] or "") + SECRET_PLACEHOLDER, text
    )
    position = 0
    while name := _NAME_AND_SEPARATOR.search(text, position):
        position = name.end()
        if value := _VALUE.match(text, position):
            start, end = value.span("bare" if value["bare"] else "quoted")
            if _is_secret(name["name"] or name["option"], text[start:end]):
                text = text[:start] + SECRET_PLACEHOLDER + text[end:]
    return text


def _redact_script(text: str) -> str:
    """Return `text` without its secrets and without the directories of its absolute paths."""
    return _EMBEDDED_PATH.sub(lambda match: _shorten_path(match[0]), redact_secrets(text))


def _redact_argument(argument: str) -> str:
    """Redact one argument. A secret or path that is its entire value may contain spaces."""
    name, separator, value = argument.partition("=")
    if not (separator and re.fullmatch(r"[\w.+-]+", name)):
        name, separator, value = "", "", argument
    if _is_secret(name, value):
        return name + separator + SECRET_PLACEHOLDER
    if value.startswith("/") and not re.search(r"\s[-/]|[:,]", value):
        return name + separator + _shorten_path(redact_secrets(value))
    return _redact_script(argument)


def redact_value(value: Any, name: str = "") -> Any:
    """Return a copy of a JSON value, such as an argv or `options`, that can be shared.

    `name` is the key or the option that `value` belongs to. Lists and mappings keep their shape.
    """
    if isinstance(value, dict):
        return {key: redact_value(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        options = [item if _OPTION.fullmatch(str(item)) else name for item in [name, *value]]
        return [redact_value(item, option) for item, option in zip(value, options, strict=False)]
    if _is_secret(name, value):
        return SECRET_PLACEHOLDER
    if not isinstance(value, str):
        return value
    if _SHELL_COMMAND_OPTION.fullmatch(name):
        return _redact_script(value)
    if name in ("-u", "--user"):
        return _redact_script(f"{name} {value}").partition(" ")[2]
    return _redact_argument(value)


def format_redacted_command(argv: Sequence[str]) -> str:
    """Return `argv` as a shell command line, without secrets or absolute paths."""
    return shlex.join(redact_value(list(argv)))


def redact_model_source[SourceT: Mapping[str, Any]](source: SourceT) -> SourceT:
    """Return a copy of a run record's `model`, whose own `model` may be a command line."""
    description = source["model"]
    try:
        argv = shlex.split(description)
    except ValueError:  # A quote is unbalanced, so this is not a command line.
        description = _redact_script(description)
    else:
        if redact_value(argv) != argv:
            description = format_redacted_command(argv)
    redacted_source: SourceT = redact_value(source) | {"model": description}
    return redacted_source


def has_placeholder(value: object) -> bool:
    """Return whether `value` is a string from which a secret or a directory was removed."""
    return isinstance(value, str) and (
        SECRET_PLACEHOLDER in value or DIRECTORY_PLACEHOLDER in value
    )
