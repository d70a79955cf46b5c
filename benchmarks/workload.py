"""The model and data of the speed benchmarks, which are real if available and otherwise random."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import RobertaConfig, RobertaModel

from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json, write_json
from cnli_study.domain.job_specs import FetchModelSpec
from cnli_study.domain.tasks import NLI
from cnli_study.model.fetch import run_fetch_model_job
from cnli_study.model.speed import CNLI_LENGTH_STATISTICS, MNLI_LENGTH_STATISTICS, generate_tokens
from cnli_study.model.tokens import Tokens, encode_examples

DEFAULT_MODEL_ID = "FacebookAI/roberta-base@e2da8e2f811d1448a5b465c236feacd80ffbac7b"
_VOCABULARY_SIZE = 50_265


@dataclass(frozen=True)
class Workload:
    """A model and its tokenised data, with descriptions of both for the saved results."""

    model_directory: Path
    weights_description: str
    data_description: str
    train_tokens: Tokens
    test_tokens: Tokens


def select_rows(tokens: Tokens, rows: NDArray[np.int64]) -> Tokens:
    """Return the rows of an NLI token table at the indices `rows`, in that order."""
    token_indices = np.concatenate([np.arange(*tokens.offsets[row : row + 2]) for row in rows])
    offsets = np.concatenate([[0], tokens.lengths[rows].cumsum()])
    return Tokens(
        tokens.input_ids[token_indices],
        tokens.type_ids[token_indices],
        offsets,
        tokens.labels[rows],
        NLI,
    )


def write_random_model(model_directory: Path, **config_overrides: int) -> None:
    """Write a randomly initialised model with roberta-base's config and `config_overrides`."""
    sizes = {"vocab_size": _VOCABULARY_SIZE, "max_position_embeddings": 514, "type_vocab_size": 1}
    RobertaModel(RobertaConfig(**(sizes | config_overrides))).save_pretrained(model_directory)
    Tokenizer(WordLevel({"a": 0}, "a")).save(str(model_directory / "tokenizer.json"))
    metadata = {"pad_id": 1, "max_length": 512, "uses_type_ids": False, "nli_head": None}
    write_json(
        model_directory / "source.json",
        {"model": "random", "revision": "", "sha256": "", **metadata},
    )


def _tokenize_corpora(mirror: Path, tokenizer: Tokenizer) -> list[Tokens]:
    """Return the tokens of the CNLI training set and of the MNLI files in `mirror`."""
    # pandas reads the files, because the workflow's reader needs packages that GPU images lack.
    subsets = ("original", "revised_premise", "revised_hypothesis")
    cnli = [
        pd.read_csv(mirror / f"cnli/{subset}/train.tsv", sep="\t", na_filter=False)
        for subset in subsets
    ]
    mnli = [pd.read_json(path, lines=True) for path in sorted(mirror.glob("mnli/*.jsonl"))]
    corpora = []
    for table in map(pd.concat, (cnli, mnli)):
        table = table[table["gold_label"] != "-"]
        columns = {"premise": table["sentence1"], "hypothesis": table["sentence2"]}
        stripped_columns = {name: column.str.strip() for name, column in columns.items()}
        examples = pd.DataFrame({**stripped_columns, "label": table["gold_label"], "id": ""})
        corpora.append(Tokens.from_table(encode_examples(examples, tokenizer, 256, NLI)[0], NLI))
    return corpora


def load_workload(temporary_directory: Path, model_id: str = DEFAULT_MODEL_ID) -> Workload:
    """Fetch the model into `temporary_directory`, and return it with tokenised data.

    If roberta-base cannot be fetched, a random model of the same shape replaces it. The data are
    CNLI and MNLI if the model is real and CNLI_STUDY_MIRROR has both, and otherwise random.

    Raises:
        StudyError: If any other model cannot be fetched.
    """
    model_directory = temporary_directory / "model"
    weights_description = model_id.partition("@")[0].rpartition("/")[2]
    spec: FetchModelSpec = {
        "model": model_id,
        "sha256": None,
        "allow_pickle": False,
        "trust_remote_code": False,
        "output": str(model_directory),
    }
    try:
        run_fetch_model_job(spec)
    except StudyError:
        if model_id != DEFAULT_MODEL_ID:
            raise
        write_random_model(model_directory)
        weights_description = "random, in roberta-base's shape"
    mirror = Path(os.environ.get("CNLI_STUDY_MIRROR") or temporary_directory)
    if (
        (mirror / "cnli").is_dir()
        and (mirror / "mnli").is_dir()
        and "random" not in weights_description
    ):
        train_tokens, test_tokens = _tokenize_corpora(
            mirror, Tokenizer.from_file(str(model_directory / "tokenizer.json"))
        )
        data_description = "CNLI train and MNLI dev"
    else:
        vocabulary_size = read_json(model_directory / "config.json")["vocab_size"]
        train_tokens = generate_tokens(8_330, CNLI_LENGTH_STATISTICS, vocabulary_size, NLI)
        test_tokens = generate_tokens(19_647, MNLI_LENGTH_STATISTICS, vocabulary_size, NLI)
        data_description = "generated, with CNLI's and MNLI's lengths"
    return Workload(
        model_directory, weights_description, data_description, train_tokens, test_tokens
    )
