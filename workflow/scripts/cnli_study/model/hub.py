"""Fetch a model's files from the Hugging Face Hub or its local cache."""

import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from cnli_study.base.errors import StudyError, describe_full_disk
from cnli_study.domain.job_specs import FetchModelSpec
from cnli_study.domain.model_files import (
    WEIGHT_FILE_PATTERNS,
    find_missing_shards,
    list_weight_files,
)

_CONFIG_PATTERNS = ("*.json", "*.txt", "*.model")
_SAFETENSORS_PATTERN, _PICKLE_PATTERN = WEIGHT_FILE_PATTERNS
_LOGIN_HINT = "log in with `hf auth login` or set HF_TOKEN"


def select_model_files(file_names: list[str], spec: FetchModelSpec) -> list[str]:
    """Return the top-level weight, configuration and tokenizer files among `file_names`.

    Safetensors are preferred to pickled weights. Python files are included only if
    `spec["trust_remote_code"]` is set.

    Raises:
        StudyError: If there are no usable weights, or only pickled ones without `allow_pickle`.
    """
    file_names = [name for name in file_names if "/" not in name]
    weight_names = fnmatch.filter(file_names, _SAFETENSORS_PATTERN)
    if not weight_names:
        weight_names = fnmatch.filter(file_names, _PICKLE_PATTERN)
        if not weight_names or "config.json" not in file_names:
            raise StudyError(
                f"`model`: {spec['model']} lacks config.json or model.safetensors. "
                "Set `model` to a Hub id or a directory written by `save_pretrained`."
            )
        if not spec["allow_pickle"]:
            raise StudyError(
                f"`model`: {spec['model']} has only pickled weights ({weight_names[0]}), which can "
                "execute code when loaded. If you trust them, set `allow_pickle: true`."
            )
    patterns = (*_CONFIG_PATTERNS, "*.py") if spec["trust_remote_code"] else _CONFIG_PATTERNS
    return weight_names + [
        name for pattern in patterns for name in fnmatch.filter(file_names, pattern)
    ]


def _build_download_error(model_id: str, error: Exception, has_started: bool) -> StudyError:
    """Convert an error of the Hub client into a `StudyError` with a hint for its cause."""
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        hint = f"The model is gated: accept its terms on its Hub page, and {_LOGIN_HINT}."
    elif any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        hint = f"Check the id. If the model is private, {_LOGIN_HINT}."
    elif has_started:
        hint = describe_full_disk(str(error)) or "Run the same command to resume the download."
    else:
        hint = "Check the id and the network, or set `model` to a local directory."
    return StudyError(
        f"`model`: could not fetch {model_id} from the Hugging Face Hub ({reason}). {hint}"
    )


def _find_cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    """Return the cached snapshot directory, or None unless it contains all of the weights."""
    try:
        snapshot = snapshot_download(
            repo_id, revision=revision, allow_patterns="config.json", local_files_only=True
        )
    except (LocalEntryNotFoundError, ValueError):
        return None
    directory = Path(snapshot)
    return (
        directory if list_weight_files(directory) and not find_missing_shards(directory) else None
    )


def download_snapshot(spec: FetchModelSpec) -> Path:
    """Download `spec["model"]` (`ID` or `ID@REVISION`), and return its directory in the Hub cache.

    The directory is named after the resolved revision. If the Hub cannot list the model's files,
    a complete cached snapshot is returned instead.

    Raises:
        StudyError: If the download fails, or the model has no usable weights.
    """
    repo_id, _, revision = spec["model"].partition("@")
    required_files: list[str] = []
    try:
        required_files = select_model_files(
            HfApi().list_repo_files(repo_id, revision=revision or None), spec
        )
        snapshot_directory = Path(
            snapshot_download(
                repo_id, revision=revision or None, allow_patterns=[*required_files, "README.md"]
            )
        )
        # After a network error, the client can silently return an incomplete cached snapshot.
        for name in (name for name in required_files if not (snapshot_directory / name).exists()):
            raise OSError(f"{name} was not downloaded")
    except StudyError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        if not required_files and (cached := _find_cached_snapshot(repo_id, revision or None)):
            return cached
        raise _build_download_error(spec["model"], error, bool(required_files)) from error
    return snapshot_directory


def download_code_file(repo_id: str, file_name: str, revision: str | None) -> Path:
    """Download one file of custom code, and return its path in a snapshot of the Hub cache.

    Raises:
        StudyError: If the file can be neither downloaded nor found in the cache.
    """
    try:
        return Path(hf_hub_download(repo_id, file_name, revision=revision))
    except Exception as error:  # The Hub client's errors share no base class.
        description = f"{file_name} of {repo_id}, which the model's `auto_map` needs,"
        raise _build_download_error(description, error, has_started=False) from error


def fetch_parameter_count(model_id: str) -> int:
    """Return a Hub model's parameter count without downloading it, or 0 if that is unavailable."""
    repo_id, _, revision = model_id.partition("@")
    try:
        metadata = HfApi().get_safetensors_metadata(repo_id, revision=revision or None)
    except Exception:  # The Hub client's errors share no base class.
        return 0
    return sum(metadata.parameter_count.values())
