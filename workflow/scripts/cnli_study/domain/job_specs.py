"""The arguments of the workflow's jobs, which the plan builds and passes to each job as JSON."""

from typing import NotRequired, TypedDict

from cnli_study.base.files import Json


class JobSpec(TypedDict):
    """The arguments of a job that writes one file or directory, whose path is `output`."""

    output: str


class DownloadSpec(JobSpec):
    """The arguments of the `download` job."""

    # A serialized `CorpusFile`.
    file: Json
    # The corpus's mapping from raw labels to the task's labels.
    labels: dict[str, str]
    # The result of `Task.to_json`.
    task: str | Json
    mirror: str | None
    offline: bool


class FetchModelSpec(JobSpec):
    """The arguments of the `fetch_model` job."""

    # A local directory if `sha256` is set, and otherwise a Hub id with an optional `@REVISION`.
    model: str
    sha256: str | None
    trust_remote_code: bool
    allow_pickle: bool


class TableSpec(JobSpec):
    """The arguments of the `prepare`, `subsample` and `derive` jobs."""

    title: str
    operation: str
    # The keyword arguments of `operation`, or a serialized `Corpus` for the operation "read".
    arguments: Json
    # The paths of the corpus files, and of the input tables.
    files: list[str]
    inputs: list[str]


class ModelArgument(TypedDict):
    """The model directory, which is set only for a kind of learner that uses a pretrained model."""

    model: NotRequired[str]


class TokenizeSpec(JobSpec, ModelArgument):
    """The arguments of the `tokenize` job."""

    table: str
    # The input column that the learner receives, or "pair" for all of them.
    input: str
    max_length: int
    # The result of `Task.to_json`.
    task: str | Json
    # The name of the kind of learner.
    kind: str


class RunJobSpec(TypedDict):
    """The arguments of the `finetune` and `evaluate` jobs, which write to the store."""

    # A serialized `RunSpec`, and a serialized `Execution`.
    run: Json
    execution: Json
    keep: str
    retrain: bool
