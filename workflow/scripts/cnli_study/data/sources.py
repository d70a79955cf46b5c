"""Identify a corpus file, and locate it on this machine or in the download cache."""

from pathlib import Path, PurePosixPath

from cnli_study.base.files import compute_digest
from cnli_study.config.corpus import Corpus, CorpusFile


def get_file_identity(file: CorpusFile) -> object:
    """Return a JSON-serializable value that identifies the file's content, not its path or URL.

    The value is the file's checksum, or an archive's checksum and the member's name. For a Hub
    split without a checksum, it is the repository, configuration and split.
    """
    checksum = file.sha256 or file.git_blob
    if file.path and file.member:
        return (checksum, file.member)
    if checksum or file.archive:
        return checksum or (file.archive and file.archive.sha256, file.member)
    return (file.hub, file.hub_config, file.split)


def get_source_path(file: CorpusFile, corpus: Corpus, cache_directory: str) -> Path:
    """Return a local file's path, or the path in `cache_directory` that a download is saved to."""
    if file.path:
        return Path(file.path)
    is_parquet = (file.mirror or "").endswith(".parquet")
    origin = (
        file.member or (file.url or "").partition("?")[0] or ("split.parquet" if is_parquet else "")
    )
    gzip_suffix = "".join(PurePosixPath(origin).suffixes[-2:]) if origin.endswith(".gz") else ""
    suffix = gzip_suffix or PurePosixPath(origin).suffix if origin else ".jsonl"
    # The download converts a Hub split's integer labels to class names unless the corpus maps the
    # integers, so the two variants need different paths.
    keeps_integer_labels = file.hub and corpus.uses_integer_labels
    return Path(
        cache_directory,
        compute_digest(get_file_identity(file), bool(keeps_integer_labels)) + suffix,
    )
