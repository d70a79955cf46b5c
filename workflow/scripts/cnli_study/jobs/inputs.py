"""The jobs that download and build the inputs of runs.

Each imports its dependencies itself, because some run in environments with few libraries.
"""

from pathlib import Path
from typing import Unpack

from cnli_study.domain.job_specs import DownloadSpec, FetchModelSpec, TableSpec, TokenizeSpec
from cnli_study.learners.registry import get_learner_kind
from cnli_study.store.digests import recompute_digests


def download_file(**spec: Unpack[DownloadSpec]) -> None:
    """Download and verify one corpus file, as `spec["output"]`."""
    from cnli_study.data.fetch import run_download_job

    run_download_job(spec)


def fetch_model(**spec: Unpack[FetchModelSpec]) -> None:
    """Copy a model and its tokenizer to `spec["output"]`, and cache the model's fingerprint."""
    from cnli_study.model.fetch import run_fetch_model_job

    run_fetch_model_job(spec)
    recompute_digests(Path(spec["output"]).parents[1], Path(spec["output"]))


def build_table(**spec: Unpack[TableSpec]) -> None:
    """Write a corpus, subsample or derived table to `spec["output"]`, and cache its row count."""
    from cnli_study.data.operations import run_table_job

    run_table_job(spec)
    recompute_digests(Path(spec["output"]).parents[2], Path(spec["output"]))


def tokenize_table(**spec: Unpack[TokenizeSpec]) -> None:
    """Write a table to `spec["output"]` as its kind of learner reads it, and cache its digests."""
    get_learner_kind(spec["kind"]).prepare_inputs(spec)
    recompute_digests(Path(spec["output"]).parents[2], Path(spec["output"]))
