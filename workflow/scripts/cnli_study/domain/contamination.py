"""Detect contamination: evaluation corpora that a model was trained on before the study."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from cnli_study.domain.model_source import ModelSource


class _KnownCorpus(NamedTuple):
    """The patterns that identify a well-known corpus."""

    # This is searched for in the normalized names of a model and of the datasets on its card.
    training_pattern: str
    # This matches the entire normalized name of a built-in corpus or Hub dataset derived from it.
    source_pattern: str


_KNOWN_CORPORA = {
    "SNLI": _KnownCorpus(r"\bsnli\b|(?<!multi )\b(all ?)?nli\b", r"[sc]nli( (train|dev|test))?"),
    "MNLI": _KnownCorpus(
        r"\b(mnli|multi ?nli|xnli|glue)\b|\b(all ?)?nli\b",
        r"mnli( dev)?|multi ?nli|xnli|stress (pooled|released)",
    ),
    "ANLI": _KnownCorpus(r"\banli\b", r"anli( dev)?"),
    "HANS": _KnownCorpus(r"\bhans\b", r"hans"),
    "IMDb": _KnownCorpus(r"\bimdb\b", r"imdb( train| contrast| cad \w+)?"),
    "SST-2": _KnownCorpus(r"\b(sst ?2?|glue)\b", r"sst ?2( test)?"),
    "Yelp": _KnownCorpus(r"\byelp\b", r"yelp (test|polarity|review full)"),
    "Amazon reviews": _KnownCorpus(
        r"\bamazon (polarity|reviews?)\b", r"amazon (test|polarity|reviews multi)"
    ),
    "SemEval": _KnownCorpus(r"\b(semeval|tweet eval)\b", r"semeval tweets|tweet eval"),
}
# These models' cards list SNLI and MNLI. Matching by name detects that before any download.
_SENTENCE_MODEL_PATTERN = r"(^|/)all-(minilm-l(6|12)|mpnet-base|(distil)?roberta(-large)?)-v\d$"


def read_card_datasets(model_directory: Path) -> list[str]:
    """Return the `datasets` in the YAML header of a model's README.md, or [] if unreadable."""
    try:
        readme = (model_directory / "README.md").read_text("utf-8")
        header = re.match(r"\s*---\s(.*?)\n---", readme, re.S)
        card = yaml.safe_load(header[1]) if header else {}
    except (OSError, ValueError, yaml.YAMLError):
        return []
    datasets = card.get("datasets") or [] if isinstance(card, dict) else []
    return [str(dataset) for dataset in (datasets if isinstance(datasets, list) else [datasets])]


def _normalize_hub_id(hub_id: str) -> str:
    """Return `hub_id` without its owner and revision, as lowercase space-separated words."""
    return re.sub(r"[\W_]+", " ", hub_id.partition("@")[0].rpartition("/")[2].lower())


def _is_same_dataset(first_id: str, second_id: str) -> bool:
    """Return whether two Hub ids name one dataset. An id without an owner matches any owner."""
    owners = {
        hub_id.partition("@")[0].rpartition("/")[0].lower() for hub_id in (first_id, second_id)
    }
    return _normalize_hub_id(first_id) == _normalize_hub_id(second_id) and len(owners - {""}) <= 1


def identify_source_corpora(corpus_names: Sequence[str], hub_ids: Sequence[str]) -> list[str]:
    """Return the well-known corpora that built-in corpora and Hub datasets derive from."""
    names = [_normalize_hub_id(name) for name in (*corpus_names, *hub_ids)]
    return [
        title
        for title, corpus in _KNOWN_CORPORA.items()
        if any(re.fullmatch(corpus.source_pattern, name) for name in names)
    ]


def find_seen_corpora(
    model_source: ModelSource, corpus_names: Sequence[str], hub_ids: Sequence[str] = ()
) -> list[str]:
    """Return the sources of a suite that a model's name or card shows it was trained on.

    Args:
        model_source: The contents of the model's source.json.
        corpus_names: The names of the suite's built-in corpora.
        hub_ids: The ids of the suite's other Hub datasets.
    """
    datasets = model_source.get("datasets", [])
    names = [_normalize_hub_id(name) for name in (model_source["model"], *datasets)]
    if re.search(_SENTENCE_MODEL_PATTERN, model_source["model"].lower()):
        names.append("allnli")
    known_corpora = [
        title
        for title in identify_source_corpora(corpus_names, hub_ids)
        if any(re.search(_KNOWN_CORPORA[title].training_pattern, name) for name in names)
    ]
    listed_ids = {
        hub_id.partition("@")[0]
        for hub_id in hub_ids
        if any(_is_same_dataset(hub_id, dataset) for dataset in datasets)
    }
    return known_corpora + sorted(listed_ids)
