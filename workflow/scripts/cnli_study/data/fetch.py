"""Implement the `download` job, which gets one corpus file from the mirror, its URL or the Hub."""

import hashlib
import json
import logging
import re
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import pooch
import pyarrow as pa
import pyarrow.parquet as pq

from cnli_study.base.errors import StudyError
from cnli_study.base.files import apply_umask, compute_sha256, write_atomically
from cnli_study.base.locks import acquire_lock
from cnli_study.config.corpus import CorpusFile, Dialect
from cnli_study.data.formats.arrow import read_dataset_rows
from cnli_study.domain.job_specs import DownloadSpec

log = logging.getLogger(__name__)

_MAX_RETRIES = 2
_TIMEOUT_SECONDS = 60
# A larger download shows a progress bar even if stderr is not a terminal.
_PROGRESS_THRESHOLD_BYTES = 10_000_000


class _InvalidRequestError(OSError):
    """The URL, the proxy or the response is invalid or unsupported, so a retry cannot succeed."""


def _describe_invalid_request(url: str, error: ValueError) -> str:
    """Return the cause of `error`, without the credentials that a proxy's URL may contain."""
    if not url.lower().startswith(("http://", "https://")):
        return "`url` must start with http:// or https://; for a downloaded file, set `path`"
    if "Missing dependencies for SOCKS" in str(error):
        return "a SOCKS proxy is set, which requires `pip install pysocks`"
    return re.sub(r"//\S*@", "//", f"{type(error).__name__}: {error}")


def _verify_checksum(
    path: Path, origin: str, checksum: str | None, git_blob: str | None = None
) -> None:
    """Raise `StudyError` if `path` does not match the SHA-256 `checksum`, or else `git_blob`."""
    if checksum:
        actual = compute_sha256(path)
    elif git_blob:
        content = path.read_bytes()
        actual = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    else:
        return
    if actual != (checksum or git_blob):
        raise StudyError(
            f"Wrong checksum for {origin}: expected {checksum or git_blob}, got {actual}. "
            "Replace it with the published file, or remove it from the mirror."
        )


def _download_to_cache(
    url: str, checksum: str | None, byte_count: int | None, cache_directory: Path
) -> Path:
    """Download `url` with retries unless it is cached, verify `checksum`, and return the path."""
    name = hashlib.sha256(f"{url} {checksum}".encode()).hexdigest()[:16]
    fetcher = pooch.create(
        path=cache_directory,
        base_url="",
        registry={name: checksum},
        urls={name: url},
        retry_if_failed=_MAX_RETRIES,
    )
    show_progress = sys.stderr.isatty() or (byte_count or 0) > _PROGRESS_THRESHOLD_BYTES
    downloader = pooch.HTTPDownloader(progressbar=show_progress, timeout=_TIMEOUT_SECONDS)

    def download_file(*arguments: Any) -> None:
        # pooch reports a wrong checksum as `ValueError`, which requests also raises.
        try:
            downloader(*arguments)
        except ValueError as error:
            raise _InvalidRequestError(_describe_invalid_request(url, error)) from None

    pooch.get_logger().setLevel(logging.WARNING)
    log.info("Fetching %s", url)
    cache_directory.mkdir(parents=True, exist_ok=True)
    try:
        with acquire_lock(cache_directory / f"{name}.lock"):
            is_new = not (cache_directory / name).exists()
            path = Path(fetcher.fetch(name, downloader=download_file))
            if is_new:
                apply_umask(path)
            return path
    except ValueError as error:
        raise StudyError(
            f"Wrong checksum for {url}: expected {checksum}. The source has changed or the "
            "download is corrupt. Try again, or put the correct file in the `mirror` directory."
        ) from error


def _extract_member(archive_path: Path, member: str, output_path: Path) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        if member not in archive.namelist():
            raise StudyError(f"The archive {archive_path} has no `{member}`. Correct `member`.")
        with (
            write_atomically(output_path) as temporary_path,
            archive.open(member) as source,
            temporary_path.open("wb") as target,
        ):
            shutil.copyfileobj(source, target)


def _copy_from_mirror(file: CorpusFile, mirror_directory: Path, output_path: Path) -> bool:
    """Verify and copy `file` from the mirror. Return False if the mirror does not contain it."""
    if not mirror_directory.is_dir():
        raise StudyError(
            f"`mirror`: the directory {mirror_directory} does not exist. Extract the corpora there."
        )
    if (
        file.archive
        and (archive_path := mirror_directory / file.archive.url.rpartition("/")[2]).is_file()
    ):
        _verify_checksum(archive_path, str(archive_path), file.archive.sha256)
        _extract_member(archive_path, str(file.member), output_path)
        return True
    if file.mirror and (mirror_path := mirror_directory / file.mirror).is_file():
        _verify_checksum(mirror_path, str(mirror_path), file.sha256, file.git_blob)
        with write_atomically(output_path) as temporary_path:
            shutil.copyfile(mirror_path, temporary_path)
        return True
    return False


def _download_from_url(file: CorpusFile, output_path: Path) -> None:
    """Download `file` to `output_path`. An archive stays in the cache for its other members."""
    cache_directory = output_path.parent / "archives"
    if file.archive:
        archive_path = _download_to_cache(
            file.archive.url, file.archive.sha256, file.archive.bytes, cache_directory
        )
        _extract_member(archive_path, str(file.member), output_path)
        return
    cached_path = _download_to_cache(str(file.url), file.sha256, file.bytes, cache_directory)
    try:
        _verify_checksum(cached_path, str(file.url), None, file.git_blob)
        cached_path.replace(output_path)
    finally:
        cached_path.unlink(missing_ok=True)


def _download_from_hub(file: CorpusFile, dialect: Dialect, output_path: Path) -> None:
    """Save a Hub split to `output_path`, so that it can be read like any other file.

    The format is Parquet if `output_path` has that suffix, and otherwise JSON Lines.

    Raises:
        ConnectionError: `datasets` could not load the split.
    """
    from datasets import load_dataset  # The import is slow and rarely needed.

    repo, _, revision = str(file.hub).partition("@")
    try:
        dataset = load_dataset(repo, file.hub_config, split=file.split, revision=revision or None)
    except Exception as error:  # The errors of `datasets` have no common base class.
        raise ConnectionError(f"{repo}: {error}") from error
    raw_rows = read_dataset_rows(dataset, repo, file.split, dialect)
    rows = (dict(zip(raw_row.names, raw_row.cells, strict=True)) for raw_row in raw_rows)
    with write_atomically(output_path) as temporary_path:
        if output_path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), temporary_path)
            return
        with temporary_path.open("w", encoding="utf-8") as stream:
            stream.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def run_download_job(spec: DownloadSpec) -> None:
    """Save `spec["file"]` to `spec["output"]` from the mirror, else its URL, else the Hub.

    If `spec["offline"]` is true, only the mirror is tried.

    Raises:
        StudyError: No source provides the file, or a checksum does not match. After a mismatch at
            the URL, the Hub is still tried if the file has a copy there.
    """
    file, output_path = CorpusFile.model_validate(spec["file"]), Path(spec["output"])
    if spec["mirror"] and _copy_from_mirror(file, Path(spec["mirror"]), output_path):
        return None
    failures = ["`offline` is set"] if spec["offline"] else []
    if (file.url or file.archive) and not spec["offline"]:
        try:
            return _download_from_url(file, output_path)
        except StudyError as error:
            if not file.hub:
                raise
            log.warning("Warning: %s Trying the Hub's copy.", error)
            failures.append(str(error).partition(". ")[0])
        except OSError as error:
            url = file.archive.url if file.archive else file.url
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = error if isinstance(error, _InvalidRequestError) else type(error).__name__
            failures.append(f"{url}: {f'HTTP {status}' if status else cause}")
    if file.hub and not spec["offline"]:
        dialect = Dialect.model_validate({"task": spec["task"], "labels": spec["labels"]})
        try:
            return _download_from_hub(file, dialect, output_path)
        except ConnectionError as error:
            failures.append(f"the Hub's {str(error).splitlines()[0][:200]}")
    mirror_hint = (
        f"that contains {file.mirror}" if file.mirror else "and give the file a `mirror` path in it"
    )
    raise StudyError(
        f"Could not fetch {file.mirror or file.url or file.hub} ({'; '.join(failures)}). "
        f"With no network, set `mirror` (or CNLI_STUDY_MIRROR) to a directory {mirror_hint}. "
        "The demo (`make demo`) downloads no corpus, and needs only its small model."
    )
