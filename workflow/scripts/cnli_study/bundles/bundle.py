"""Write, validate and unpack bundles. docs/sharing.md describes the format."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from cnli_study.analysis.predictions import PRIOR_MATCHED_COLUMN
from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, compute_sha256, read_json, update_symlink, write_atomically
from cnli_study.base.package import __version__
from cnli_study.base.table_files import (
    check_parquet_size,
    read_column_names,
    read_table,
    read_table_metadata,
)
from cnli_study.bundles.sources import Source, open_study_directory
from cnli_study.config.schema import Experiment
from cnli_study.domain.outputs import is_score_column
from cnli_study.domain.preregistration import Preregistration
from cnli_study.domain.record import HISTORY_FILE, RECORD_FILE, RunRecord
from cnli_study.migration.directories import convert_bundle
from cnli_study.migration.settings import upgrade_settings
from cnli_study.store.layout import generate_attempt_path, get_predictions_path
from cnli_study.store.preregistrations import save_preregistrations

BUNDLE_VERSION = 2
MAX_UNPACKED_BYTES = 4_000_000_000
MAX_MEMBERS = 200_000

_MAX_DEFLATED_PARQUET_BYTES = 100_000
_MANIFEST_FILE = "bundle.json"
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_MEMBER_PATTERN = re.compile(
    rf"bundle\.json|audit\.json|tables/(ngrams|words)\.tsv|suites/{_NAME}\.parquet"
    rf"|runs/{_NAME}/{_NAME}/(record\.json|history\.tsv|predictions/{_NAME}/{_NAME}\.parquet)"
)


def check_bundle_destination(bundle_path: Path) -> None:
    """Raise `StudyError` if `bundle_path` exists and is not a bundle, so must not be replaced."""
    if os.path.lexists(bundle_path):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(bundle_path) as archive:
            if _MANIFEST_FILE in (names := archive.namelist()) and all(
                map(_MEMBER_PATTERN.fullmatch, names)
            ):
                return
        raise StudyError(
            f"{bundle_path} exists and is not a bundle, so it was not overwritten. Choose another "
            "output path."
        )


def pack_bundle(
    source_directory: Path,
    bundle_path: Path,
    settings: Json,
    digests: Mapping[str, str],
    preregistrations: list[Preregistration],
) -> None:
    """Zip the files in `source_directory`, with a manifest of the other arguments and checksums.

    The output is deterministic, so a committed bundle changes only if its content does.

    Raises:
        StudyError: If the files exceed `MAX_UNPACKED_BYTES`.
    """
    files = {
        path.relative_to(source_directory).as_posix(): path
        for path in sorted(source_directory.rglob("*"))
        if path.is_file()
    }
    manifest = {
        "bundle_version": BUNDLE_VERSION,
        "made_by": f"cnli-study {__version__}",
        "settings": settings,
        "plans": [preregistration.to_json() for preregistration in preregistrations],
        "contents": dict(sorted(digests.items())),
        "files": {name: compute_sha256(path) for name, path in files.items()},
    }
    if (byte_count := sum(path.stat().st_size for path in files.values())) > MAX_UNPACKED_BYTES:
        raise StudyError(
            f"The bundle would contain {byte_count:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}. "
            "Omit --logits, or export one part at a time with `--config part=K/N`."
        )
    with (
        write_atomically(bundle_path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.writestr(
            zipfile.ZipInfo(_MANIFEST_FILE), json.dumps(manifest), zipfile.ZIP_DEFLATED
        )
        for name, path in files.items():
            content = path.read_bytes()
            # Parquet compresses everything but its footer, which matters only in a small file.
            is_compressed = path.suffix == ".parquet" and len(content) > _MAX_DEFLATED_PARQUET_BYTES
            method = zipfile.ZIP_STORED if is_compressed else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), content, method)


def _validate_members(archive: zipfile.ZipFile) -> list[str]:
    """Check the size, version and member paths before extraction, and return the member names.

    The sizes in the zip's directory are sufficient, because zipfile never unpacks more than those.
    """
    members = [member for member in archive.infolist() if not member.is_dir()]
    if (
        len(members) > MAX_MEMBERS
        or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES
    ):
        raise StudyError(
            f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes or "
            f"{MAX_MEMBERS:,} files"
        )
    names = [member.filename for member in members]
    if _MANIFEST_FILE not in names:
        raise StudyError(f"it has no {_MANIFEST_FILE}, so `cnli-study export` did not write it")
    version = json.loads(archive.read(_MANIFEST_FILE))["bundle_version"]
    if version > BUNDLE_VERSION:
        raise StudyError(
            f"a newer cnli-study wrote it (`bundle_version` is {version}; expected at most "
            f"{BUNDLE_VERSION}). Upgrade to open it"
        )
    for name in names:
        if not _MEMBER_PATTERN.fullmatch(name):
            raise StudyError(f"its member {name[:100]!r} is outside a bundle's directory layout")
    return names


def _validate_run(run_directory: Path, study: Experiment, suite_row_counts: dict[str, int]) -> None:
    """Raise `StudyError` if the run is incomplete, or if a prediction file is invalid."""
    prediction_paths = list(run_directory.glob("predictions/*/*"))
    run_name = "/".join(run_directory.parts[-3:])
    if not (
        prediction_paths
        and (run_directory / HISTORY_FILE).exists()
        and (run_directory / RECORD_FILE).exists()
    ):
        raise StudyError(
            f"its run {run_name} is incomplete; expected {RECORD_FILE}, {HISTORY_FILE} and "
            "predictions"
        )
    for path in prediction_paths:
        optional_columns = [
            name for name in read_column_names(path) if name == PRIOR_MATCHED_COLUMN
        ]
        table = read_table(
            path, [*read_table_metadata(path).get("columns", ["prediction"]), *optional_columns]
        )
        label_columns = (
            table[name].unique() for name in table.schema.names if not is_score_column(name)
        )
        labels = {label for column in label_columns for label in column.to_pylist()}
        are_labels_valid = labels <= {*study.task.all_labels, None}
        score_columns = filter(is_score_column, table.schema.names)
        are_scores_finite = all(np.isfinite(table[name]).all() for name in score_columns)
        are_scores_valid = are_scores_finite or not read_table_metadata(path)["finite"]
        if not (
            are_labels_valid and are_scores_valid and len(table) == suite_row_counts[path.stem]
        ):
            raise StudyError(
                f"{run_name}/{path.relative_to(run_directory)} does not match its suite; expected "
                "one valid label or finite score for each row"
            )


def _move_run_to_store(run_directory: Path, study_directory: Path) -> None:
    """Convert an unpacked run to the store's layout, leaving symlinks at its original paths."""
    for path in list(run_directory.glob("predictions/*/*")):
        metadata = read_table_metadata(path)
        if not metadata["examples"].isalnum():
            raise ValueError(f"{path.name} has no valid digest of its suite")
        stored_path = get_predictions_path(run_directory, metadata["step"], metadata["examples"])
        stored_path.parent.mkdir(exist_ok=True)
        update_symlink(path, path.replace(stored_path))
    attempt_directory = generate_attempt_path(study_directory, RunRecord.read(run_directory).key)
    attempt_directory.parent.mkdir(parents=True, exist_ok=True)
    update_symlink(run_directory, run_directory.rename(attempt_directory))


def _build_source(bundle_path: Path, directory: Path, manifest: Json) -> Source:
    """Validate the runs unpacked in `directory`, and move them into a store there.

    They can then be looked up like the runs of any study.
    """
    is_legacy_format = manifest["bundle_version"] < BUNDLE_VERSION
    digest_hints = dict(manifest["contents"])
    if not all(value.isalnum() for value in digest_hints.values()):
        raise ValueError("the values of `contents` are not digests")
    settings, run_directories = manifest["settings"], sorted(directory.glob("runs/*/*"))
    study = (
        upgrade_settings(settings, is_text_corrected=True)
        if is_legacy_format
        else Experiment(**settings)
    )
    suite_paths = {
        suite.name: directory / "suites" / f"{suite.name}.parquet" for suite in study.suites
    }
    suite_row_counts = {
        name: len(read_table(path, ["id", "label", "group"])) for name, path in suite_paths.items()
    }
    for run_directory in run_directories:
        _validate_run(run_directory, study, suite_row_counts)
    if is_legacy_format:
        digest_hints |= convert_bundle(directory, study, digest_hints)
    else:
        for run_directory in run_directories:
            _move_run_to_store(run_directory, directory)
    save_preregistrations(directory, map(Preregistration.from_json, manifest.get("plans", [])))
    return Source(bundle_path, directory, study, digest_hints, suite_paths, is_bundle=True)


def unpack_bundle(bundle_path: Path, temporary_directory: Path) -> Source:
    """Extract a bundle into `temporary_directory`, and return it as a source.

    Raises:
        StudyError: If the file is unreadable, is not a valid bundle, exceeds a size limit, or has
            a member that does not match its checksum.
    """
    corruption_errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValidationError)
    try:
        with zipfile.ZipFile(bundle_path) as archive:
            names = _validate_members(archive)
            archive.extractall(temporary_directory, names)
        manifest = read_json(temporary_directory / _MANIFEST_FILE)
        for name in sorted({*names, *manifest["files"]} - {_MANIFEST_FILE}):
            if name not in names or compute_sha256(temporary_directory / name) != manifest[
                "files"
            ].get(name):
                raise StudyError(f"it is damaged: {name} is missing or has changed")
        for path in temporary_directory.rglob("*.parquet"):
            check_parquet_size(path, path.relative_to(temporary_directory))
        return _build_source(bundle_path, temporary_directory, manifest)
    except StudyError as error:
        raise StudyError(f"{bundle_path} was rejected: {error}. Nothing was changed.") from error
    except OSError as error:
        raise StudyError(f"Cannot read {bundle_path}: {error.strerror or error}.") from error
    except (*corruption_errors, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StudyError(
            f"{bundle_path} was rejected: it is damaged, or is not a bundle ({str(error)[:200]}). "
            "Export it again. Nothing was changed."
        ) from error


def open_sources(paths: Sequence[Path], temporary_directory: Path) -> list[Source]:
    """Open each bundle or study directory in `paths`, without modifying it.

    The sources are valid while `temporary_directory` exists, since it contains any unpacked files.

    Raises:
        StudyError: If a path is neither a valid bundle nor the directory of one study.
    """
    return [
        (open_study_directory if path.is_dir() else unpack_bundle)(
            path, temporary_directory / str(index) / "source"
        )
        for index, path in enumerate(paths)
    ]
