"""The identity and properties of a model, as stored in its source.json and in run records."""

from pathlib import Path
from typing import NotRequired, Required, TypedDict, cast

from cnli_study.base.files import read_json


class ModelProperties(TypedDict, total=False):
    """The properties that the `fetch_model` job computes from a model's files."""

    parameters: int
    # The maximum input length in tokens.
    max_length: int
    pad_id: int
    uses_type_ids: bool
    # The label of each output of the model's NLI head, or None if it has no such head.
    nli_head: list[str | None] | None
    # The checksum of the fetched files.
    sha256: str


class CodeRevisions(TypedDict):
    """The revision of each repository from which custom code was copied, if there is any."""

    code_revisions: NotRequired[dict[str, str]]


class ModelSource(ModelProperties, CodeRevisions, total=False):
    """The content of a model's source.json, or the part of it that is known.

    A model that is not fetched yet may have only `model`. The record of a run without a pretrained
    model has `model` and `revision`.
    """

    # A Hub id, the name of a local directory, a command line, or the name of a kind of learner.
    model: Required[str]
    # A Hub revision, the checksum of a local directory, or a learner's fingerprint, if any.
    revision: str | None
    # The training data that the model card lists.
    datasets: list[str]


def read_model_source(model_directory: Path) -> ModelSource:
    """Return the content of source.json in `model_directory`."""
    return cast(ModelSource, read_json(model_directory / "source.json"))
