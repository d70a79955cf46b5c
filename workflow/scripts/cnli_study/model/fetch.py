"""Copy the model into the study directory, so that later jobs need no network access."""

import shutil
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_sha256, write_atomically, write_json
from cnli_study.domain.contamination import read_card_datasets
from cnli_study.domain.job_specs import FetchModelSpec
from cnli_study.domain.model_files import count_parameters, find_missing_shards
from cnli_study.domain.model_source import CodeRevisions, ModelProperties, ModelSource
from cnli_study.domain.tasks import NLI
from cnli_study.model.external_code import copy_external_code
from cnli_study.model.hub import download_snapshot, select_model_files
from cnli_study.model.template import adapt_tokenizer

# The maximum length in tokens that is recorded for a model that declares no limit.
_UNLIMITED_LENGTH = 1_000_000


def _prepare_model(model_directory: Path, spec: FetchModelSpec) -> ModelProperties:
    """Save the tokenizer as transformers builds it, and return the metadata for later jobs."""
    trust_remote_code = spec["trust_remote_code"]
    try:
        config = AutoConfig.from_pretrained(model_directory, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(
            model_directory, trust_remote_code=trust_remote_code
        )
    except (ValueError, OSError) as error:
        reason = (
            "it requires custom code. If you trust that code, set `trust_remote_code: true`"
            if "trust_remote_code" in str(error)
            else str(error).strip().splitlines()[0]
        )
        raise StudyError(f"`model`: cannot load {spec['model']}: {reason}.") from error
    # If the tokenizer files are missing, transformers builds a tokenizer of special tokens only.
    is_usable = tokenizer.is_fast and len(tokenizer) > len(tokenizer.all_special_ids)
    tokenizer = adapt_tokenizer(tokenizer) if is_usable else tokenizer
    if not is_usable or tokenizer.pad_token_id is None:
        raise StudyError(
            f"`model`: {spec['model']} needs a fast tokenizer with a padding or end-of-sequence "
            "token. Save one in the model directory with `tokenizer.save_pretrained`."
        )
    tokenizer.save_pretrained(model_directory)
    head_labels = [NLI.parse_label(str(name)) for _, name in sorted(config.id2label.items())]
    max_positions = getattr(config.get_text_config(), "max_position_embeddings", -1)
    return {
        "parameters": count_parameters(model_directory),
        "max_length": min(
            tokenizer.model_max_length, max_positions if max_positions > 0 else _UNLIMITED_LENGTH
        ),
        "pad_id": tokenizer.pad_token_id,
        "uses_type_ids": "token_type_ids" in tokenizer.model_input_names,
        "nli_head": head_labels if sorted(map(str, head_labels)) == sorted(NLI.labels) else None,
    }


def run_fetch_model_job(spec: FetchModelSpec) -> None:
    """Copy the model's files to `spec["output"]`, and write its metadata there as source.json.

    `spec["model"]` is a local directory if `spec["sha256"]` is set, and otherwise a Hub id.

    Raises:
        StudyError: If the model cannot be downloaded or loaded, is incomplete, or requires
            `allow_pickle` or `trust_remote_code` and that setting is off.
    """
    source_directory = Path(spec["model"]) if spec["sha256"] else download_snapshot(spec)
    for name in find_missing_shards(source_directory):
        raise StudyError(f"`model`: {spec['model']} lacks {name}. Copy or save the model again.")
    with write_atomically(Path(spec["output"])) as temporary_directory:
        temporary_directory.mkdir()
        for name in select_model_files([path.name for path in source_directory.iterdir()], spec):
            shutil.copyfile(source_directory / name, temporary_directory / name)
        model_name = source_directory.name if spec["sha256"] else spec["model"].partition("@")[0]
        revision = spec["sha256"] or source_directory.name
        code_revisions = {}
        if spec["trust_remote_code"]:
            # An `auto_map` can name the model's own repository, whose revision is already resolved.
            pinned_revisions = {} if spec["sha256"] else {model_name: revision}
            code_revisions = copy_external_code(temporary_directory, pinned_revisions)
        code_metadata: CodeRevisions = {"code_revisions": code_revisions} if code_revisions else {}
        metadata: ModelSource = {
            "model": model_name,
            "revision": revision,
            **code_metadata,
            **_prepare_model(temporary_directory, spec),
            "datasets": read_card_datasets(source_directory),
        }
        write_json(
            temporary_directory / "source.json",
            {**metadata, "sha256": compute_sha256(temporary_directory)},
        )
