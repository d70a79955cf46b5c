"""Convert one run directory of format 1 in place. Every step is idempotent.

In format 1, each checkpoint entry of a record and the metadata of each prediction file has a `key`
that ends with the name of a token file. It also has `earlier` if the legacy stress text was used,
and that is the name of the token file with that text.
"""

from contextlib import suppress
from itertools import product
from pathlib import Path

from cnli_study.base.errors import DamagedFileError
from cnli_study.base.files import (
    Json,
    compute_digest,
    read_json,
    remove_empty_directories,
    update_symlink,
)
from cnli_study.base.table_files import read_table, read_table_metadata, write_parquet
from cnli_study.domain.record import (
    RECORD_FILE,
    START_FILE,
    InputDigests,
    RunRecord,
    RunStartRecord,
    ValidationSet,
)
from cnli_study.domain.runs import Recipe, RunSpec
from cnli_study.domain.tasks import NLI
from cnli_study.migration.settings import (
    LegacyNameResolver,
    compute_legacy_identity,
    get_legacy_recipe_identity,
)
from cnli_study.store.digests import compute_column_digest
from cnli_study.store.layout import get_predictions_path

_PRECISION_DEVICE_PAIRS = list(product(("fp32", "bf16", "fp16"), ("cpu", "cuda")))


class _UnidentifiedError(Exception):
    """The digests of the run's input files cannot be determined yet."""


def _require_digest(value: str | None) -> str:
    """Return `value`, or raise `_UnidentifiedError` if it is missing."""
    if not value:
        raise _UnidentifiedError
    return value


def _get_input_paths(run: RunSpec) -> dict[str, str]:
    """Return the path of each input that the run key depends on, by digest kind."""
    return {"rows": run.train, "weights": run.model, "count": run.step_count_table}


def _resolve_input_digests(run: RunSpec, resolver: LegacyNameResolver) -> Json:
    """Return the run's serialized `InputDigests`, or raise `_UnidentifiedError`."""
    return {
        kind: _require_digest(resolver.get_digest(kind, path))
        for kind, path in _get_input_paths(run).items()
    }


def _parse_recipe(record: Json) -> Recipe:
    """Return the recipe of a legacy record, which omits `labels` for NLI."""
    return Recipe.from_json({"labels": NLI.labels, **record["settings"]})


def _find_run_spec(record: Json, resolver: LegacyNameResolver) -> RunSpec | None:
    """Return a planned run whose files match the identity in a legacy record, or None.

    An unpinned Hub id may refer to different weights than it did, so the revision must match too.
    """
    recipe = _parse_recipe(record)
    distinct_runs = {(run.train, run.step_count_table): run for run in resolver.run_specs}
    for run in distinct_runs.values():
        if compute_legacy_identity(recipe, run) == record["identity"]:
            source_path = Path(run.model, "source.json")
            has_revision_changed = (
                source_path.exists()
                and read_json(source_path)["revision"] != record["model"]["revision"]
            )
            return None if has_revision_changed else run
    return None


def _get_nominal_token_name(metadata: Json) -> str:
    """Return the token file name in the `key` of a checkpoint entry or prediction file."""
    return str(metadata["key"].rpartition("/")[2])


def _get_actual_token_name(metadata: Json) -> str:
    """Return the name of the token file that a checkpoint entry or prediction file really used."""
    return metadata.get("earlier") or _get_nominal_token_name(metadata)


def _read_legacy_prediction_metadata(run_directory: Path) -> dict[Path, Json]:
    """Return the metadata of each unconverted prediction file. Damaged files are skipped."""
    metadata_by_path = {}
    for path in sorted(
        [*run_directory.glob("predictions/*/*.parquet"), *run_directory.glob("unused/*.parquet")]
    ):
        with suppress(DamagedFileError):
            if "key" in (metadata := read_table_metadata(path)):
                metadata_by_path[path] = metadata
    return metadata_by_path


def _get_id_label_digest(prediction_path: Path, metadata: Json) -> str:
    return str(metadata.get("outline") or compute_column_digest(prediction_path, "label", "id"))


def extract_digest_hints(run_directory: Path, resolver: LegacyNameResolver) -> dict[str, str]:
    """Return the digests of the study's files that a finished legacy run records, by KIND/NAME.

    An imported run is the only source of these, because its files never existed on this machine.
    The result is empty if the run is already converted.
    """
    record = read_json(run_directory / RECORD_FILE)
    if "identity" not in record:
        return {}
    hints = {
        f"rows/{_get_actual_token_name(entry)}": entry.get("rows")
        for entry in record["checkpoints"].values()
    }
    for entry in (entry for entry in record["checkpoints"].values() if "earlier" in entry):
        hints[f"outline/{_get_nominal_token_name(entry)}"] = entry["outline"]
    for path, metadata in _read_legacy_prediction_metadata(run_directory).items():
        token_name = _get_actual_token_name(metadata)
        hints[f"examples/{token_name}"] = metadata.get("examples")
        if resolver.get_token_path(token_name) in resolver.legacy_text_paths:
            nominal_name = _get_nominal_token_name(metadata)
            hints[f"outline/{nominal_name}"] = _get_id_label_digest(path, metadata)
    if "content" in record and (run := _find_run_spec(record, resolver)):
        hints |= {
            f"{kind}/{Path(path).stem}": record["content"][kind]
            for kind, path in _get_input_paths(run).items()
        }
    return {key: value for key, value in hints.items() if value}


def _convert_validation_set(entry: Json, resolver: LegacyNameResolver) -> ValidationSet:
    """Return the validation set of a legacy checkpoint entry.

    An unknown digest raises `_UnidentifiedError` if a study plans the token file. Otherwise the
    file's name substitutes for it.
    """
    if not (token_name := _get_actual_token_name(entry)):
        return ValidationSet(None)
    token_path = resolver.get_token_path(token_name)
    has_legacy_text = "earlier" in entry or token_path in resolver.legacy_text_paths
    digest_kind = "outline" if has_legacy_text else "rows"
    row_digest = entry.get(digest_kind) or resolver.get_digest(digest_kind, token_path)
    return ValidationSet(
        _require_digest(row_digest)
        if resolver.is_planned(token_path)
        else row_digest or token_name,
        has_legacy_text,
    )


def _convert_prediction_metadata(
    run_directory: Path, record: Json, resolver: LegacyNameResolver
) -> dict[Path, Json]:
    """Return the metadata in the current format for each prediction file to be converted."""
    steps_by_key = {entry["key"]: entry["step"] for entry in record["checkpoints"].values()}
    converted_metadata = {}
    for path, metadata in _read_legacy_prediction_metadata(run_directory).items():
        checkpoint_key = metadata["key"].rsplit("/", 2)[0]
        token_path = resolver.get_token_path(_get_actual_token_name(metadata))
        is_unused = path.parent.name == "unused"
        if not (is_unused or checkpoint_key in steps_by_key):
            continue
        has_legacy_text = "earlier" in metadata or token_path in resolver.legacy_text_paths
        suite_digest = metadata.get("examples") or resolver.get_digest("examples", token_path)
        has_weights = (run_directory / "checkpoints" / checkpoint_key.split("/")[1]).exists()
        if has_legacy_text and not (is_unused or has_weights):
            # No weights remain to score the current text, so the file is named by the digest of
            # the ids and labels, which both texts share.
            suite_digest = _get_id_label_digest(path, metadata)
        elif resolver.is_planned(token_path) and not has_legacy_text:
            suite_digest = _require_digest(suite_digest)
        retained_metadata = {
            key: value
            for key, value in metadata.items()
            if key not in ("key", "earlier", "outline")
        }
        converted_metadata[path] = retained_metadata | {
            "step": int(path.name.partition(".")[0]) if is_unused else steps_by_key[checkpoint_key],
            "examples": suite_digest or compute_digest(token_path),
            "earlier_text": has_legacy_text,
        }
    return converted_metadata


def _convert_finished_run(run_directory: Path, resolver: LegacyNameResolver) -> str:
    """Convert a run's predictions and then its record, and return the run key."""
    record = read_json(run_directory / RECORD_FILE)
    if "identity" in record:
        input_digests = record.get("content", {})
        if not (input_digests and all(input_digests.values())):
            if not (run := _find_run_spec(record, resolver)):
                raise _UnidentifiedError
            input_digests = _resolve_input_digests(run, resolver)
        checkpoints = {
            rule: {
                **_convert_validation_set(entry, resolver).to_json(),
                "step": entry["step"],
                "score": entry["accuracy"],
            }
            for rule, entry in record["checkpoints"].items()
        }
        converted_fields = {
            "content": input_digests,
            "settings": _parse_recipe(record).to_json(),
            "checkpoints": checkpoints,
        }
        converted_record = RunRecord.from_json(
            {key: value for key, value in record.items() if key != "identity"} | converted_fields
        )
        for path, metadata in _convert_prediction_metadata(run_directory, record, resolver).items():
            # The digest becomes part of a file name, and may come from an untrusted bundle.
            if not str(metadata["examples"]).isalnum():
                raise DamagedFileError(path)
            converted_path = get_predictions_path(
                run_directory, metadata["step"], metadata["examples"]
            )
            write_parquet(converted_path, read_table(path), metadata)
            if path.parent.name == "unused":
                path.unlink()
            else:
                update_symlink(path, converted_path)
        for pattern in ("trained.*.json", "evaluated.*.json", "resume.*.pt"):
            for path in list(run_directory.glob(pattern)):
                path.unlink()
        remove_empty_directories(run_directory / "unused")
        converted_record.write(run_directory)
    return RunRecord.read(run_directory).key


def _reconstruct_start_record(
    state_path: Path, run: RunSpec, resolver: LegacyNameResolver
) -> RunStartRecord | None:
    """Return the start record of a legacy resume file if it belongs to `run`, otherwise None.

    The file's name is a digest of the precision, the device, and either the run's input digests
    or, in the oldest releases, the names of its files. Every combination is tried.
    """
    input_digests = InputDigests.from_json(_resolve_input_digests(run, resolver))
    checkpoint_keys = {
        rule: f"{compute_legacy_identity(run.recipe, run)}/{rule}/{Path(token_file or '').stem}"
        for rule, token_file in run.rules.items()
    }
    validation_sets = {
        rule: _convert_validation_set({"key": key}, resolver)
        for rule, key in checkpoint_keys.items()
    }
    content_identities = [
        (
            input_digests.to_json(),
            get_legacy_recipe_identity(run.recipe),
            {rule: validation.row_digest for rule, validation in validation_sets.items()},
        )
    ]
    source_path = Path(run.model, "source.json")
    name_identities = (
        [(sorted(checkpoint_keys.values()), read_json(source_path)["sha256"])]
        if source_path.exists()
        else []
    )
    for identity, (precision, device) in product(
        [*content_identities, *name_identities], _PRECISION_DEVICE_PAIRS
    ):
        if state_path.name == f"resume.{compute_digest(*identity, precision, device)}.pt":
            return RunStartRecord(input_digests, run.recipe, validation_sets, precision, device)
    return None


def _convert_unfinished_run(run_directory: Path, resolver: LegacyNameResolver) -> str:
    """Write a run's start.json, rename its resume file, and return the run key."""
    state_paths = list(run_directory.glob("resume.*.pt"))
    for state_path, run in product(
        state_paths if not (run_directory / START_FILE).exists() else [], resolver.run_specs
    ):
        with suppress(_UnidentifiedError):
            if start := _reconstruct_start_record(state_path, run, resolver):
                start.write(run_directory)
                break
    if not (run_directory / START_FILE).exists():
        raise _UnidentifiedError
    start = RunStartRecord.read(run_directory)
    for state_path in state_paths:
        state_path.rename(run_directory / start.state_file)
    return start.input_digests.compute_run_key(start.recipe)


def convert_run(run_directory: Path, resolver: LegacyNameResolver) -> str | None:
    """Convert a finished or unfinished run in place, and return its key.

    If the key cannot be determined yet, change nothing and return None.

    Raises:
        DamagedFileError: If the record, or the metadata of a prediction file, is invalid.
    """
    try:
        is_finished = (run_directory / RECORD_FILE).exists()
        convert = _convert_finished_run if is_finished else _convert_unfinished_run
        return convert(run_directory, resolver)
    except _UnidentifiedError:
        return None
