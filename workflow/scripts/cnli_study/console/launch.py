"""Build and inspect the Snakemake command line for `cnli-study run`."""

import re
import sys
from itertools import takewhile
from pathlib import Path

from cnli_study.base import machine
from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.package import ROOT
from cnli_study.config.load import find_study
from cnli_study.config.yaml_file import parse_overrides, read_yaml

_SNAKEMAKE_COMMAND = (sys.executable, "-m", "snakemake")
# Matches the options with which Snakemake runs no job, or none in the working directory.
_PASSTHROUGH_OPTION_PATTERN = re.compile(
    r"--(dry|dag|rulegraph|filegraph|d3dag|summary|detailed|list|lint|report|unlock|touch|help|"
    r"version|cleanup|delete|archive|containerize|print-comp|generate|export|conda-c|directory)"
    r"|-[pkfFq]*[nSDlthvd]"
)


def _has_option(arguments: list[str], *prefixes: str) -> bool:
    return any(argument.startswith(prefixes) for argument in arguments)


def _resolve_profile(name: str) -> str:
    """Return the directory of the built-in profile `name`, unless `name` is an existing path."""
    builtin_directory = ROOT / "profiles" / name
    return (
        str(builtin_directory) if not Path(name).exists() and builtin_directory.is_dir() else name
    )


def read_profile_gpu_limit(name: str) -> int:
    """Return how many GPU jobs a Snakemake profile allows concurrently.

    This is its `gpu` resource, or else its `jobs`. Without a numeric limit it is `sys.maxsize`.
    """
    profile = read_yaml(Path(_resolve_profile(name), "config.yaml"))
    resources = profile.get("resources")
    limit = resources.get("gpu") if isinstance(resources, dict) else None
    limit = str(limit or profile.get("jobs"))
    return int(limit) if limit.isdecimal() else sys.maxsize


def build_snakemake_command(study: str, arguments: list[str], part: str | None = None) -> list[str]:
    """Return the argv that runs Snakemake on a study.

    Args:
        study: The path of a study file, or the name of a built-in study.
        arguments: Additional Snakemake arguments. All cores are used unless they set a limit, a
            profile or an executor.
        part: The value of --part, as `K/N`.

    Raises:
        StudyError: The study file is missing or is not valid YAML, or `arguments` has --configfile.
    """
    study_file, extra_arguments = find_study(study), list(arguments)
    # Parse the file here, because Snakemake would not report the position of a syntax error.
    read_yaml(study_file)
    if _has_option(extra_arguments, "--configfile"):
        raise StudyError(
            "--configfile is not supported. To build on another study, put `extends: OTHER` in "
            "the study file."
        )
    if "--profile" in extra_arguments[:-1]:
        index = extra_arguments.index("--profile") + 1
        extra_arguments[index] = _resolve_profile(extra_arguments[index])
    if part:
        # Add to the user's last --config, because a later one would replace it.
        config_indices = [
            index
            for index, argument in enumerate(extra_arguments)
            if argument in ("--config", "-C")
        ]
        index = config_indices[-1] if config_indices else len(extra_arguments)
        extra_arguments[index : index + 1] = ["--config", f"part={part}"]
    command = [*_SNAKEMAKE_COMMAND, "--configfile", str(study_file)]
    if not _has_option(extra_arguments, "--cores", "-c", "--jobs", "-j", "--profile", "--executor"):
        command += ["--cores", str(machine.count_cores())]
    # --snakefile comes last because it takes exactly one value, so it cannot consume a target.
    return [*command, "--snakefile", str(ROOT / "Snakefile"), *extra_arguments]


def add_event_logger(command: list[str], descriptor: int) -> list[str]:
    """Return a variant of the Snakemake argv `command` that writes job events to `descriptor`."""
    runner_path = ROOT / "workflow" / "scripts" / "snakemake_runner.py"
    return [sys.executable, str(runner_path), str(descriptor), *command[len(_SNAKEMAKE_COMMAND) :]]


def should_monitor_progress(arguments: list[str]) -> bool:
    """Return whether Snakemake would run jobs in the working directory with these arguments."""
    return not any(map(_PASSTHROUGH_OPTION_PATTERN.match, arguments))


def extract_config_overrides(command: list[str]) -> Json:
    """Parse the settings after the last --config in `command`. Snakemake ignores earlier ones."""
    tokens = [token for argument in command for token in re.split(r"(?<=^--config)=", argument)]
    config_indices = [index for index, token in enumerate(tokens) if token in ("--config", "-C")]
    trailing_tokens = tokens[config_indices[-1] + 1 :] if config_indices else []
    return parse_overrides(
        list(takewhile(lambda token: not token.startswith("-"), trailing_tokens))
    )
