"""Implement the `prepare`, `subsample` and `derive` jobs, each of which writes one table."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_frame, write_parquet
from cnli_study.config.corpus import Corpus
from cnli_study.data import filters, sampling
from cnli_study.data.corpus import build_corpus
from cnli_study.data.metadata import read_examples_metadata
from cnli_study.data.perturb import rebuild_stress_test
from cnli_study.data.placebos import apply_placebo
from cnli_study.domain.job_specs import TableSpec
from cnli_study.domain.table_metadata import CorpusMetadata, TableMetadata

log = logging.getLogger(__name__)


def _run_subsample_operation(
    pool: pd.DataFrame,
    *other_tables: pd.DataFrame,
    size: int | None,
    unit: str,
    seed: int,
    number: int,
    inputs: Sequence[str],
    times: float = 1,
) -> pd.DataFrame:
    """Return the subsample of `pool` with the index `number`, excluding rows of `other_tables`.

    If `size` is None, the first of `other_tables` is not excluded, and the size is `times` its
    length.
    """
    excluded_tables = list(other_tables if size else other_tables[1:])
    row_count = size or sampling.scale_row_count(len(other_tables[0]), times)
    return sampling.subsample_pool(pool, excluded_tables, row_count, unit, seed, number, inputs)


# Each function receives the input tables as positional arguments and the operation's arguments as
# keywords. Operation names and argument keys are hashed into table digests, so neither these keys
# nor the functions' keyword parameters may be renamed.
_OPERATIONS: dict[str, Callable[..., pd.DataFrame]] = {
    "at_most": filters.filter_by_length,
    "beside_base": filters.drop_originals_in_base,
    "cut": sampling.downsample_to_size,
    "draw": _run_subsample_operation,
    "drop": filters.drop_flawed_rows,
    "fraction": sampling.sample_fraction,
    "head": sampling.take_first_rows,
    "hold_out": sampling.split_holdout,
    "placebo": apply_placebo,
    "rebuild_stress": rebuild_stress_test,
    "sample": sampling.sample_groups,
    "sample_rows": sampling.sample_rows,
    "subset": sampling.select_subset,
    "training_subset": sampling.select_training_subset,
    "with_base": filters.prepend_base,
    "with_edits": filters.filter_edits,
    "with_seeds_of": filters.filter_by_shared_originals,
    "without": sampling.exclude_rows,
}


def apply_operation(
    spec: TableSpec, input_tables: list[pd.DataFrame]
) -> tuple[pd.DataFrame, list[CorpusMetadata]]:
    """Apply `spec["operation"]` to `input_tables`, without writing the result.

    Returns:
        The table, and a list that holds the corpus's metadata for the operation "read" and is
        otherwise empty.

    Raises:
        StudyError: The data is invalid or does not permit the operation.
    """
    arguments = spec["arguments"]
    if spec["operation"] == "read":
        corpus = Corpus.model_validate(arguments)
        table, source = build_corpus(corpus, [Path(path) for path in spec["files"]], *input_tables)
        return table, [source]
    for column in filter(None, (arguments.get("per"), arguments.get("across"))):
        if column not in input_tables[0]:
            raise StudyError(f"{spec['title']}: there is no column `{column}` to sample by.")
    try:
        table = _OPERATIONS[spec["operation"]](*input_tables, **arguments)
    except StudyError as error:
        raise StudyError(f"{spec['title']}: {error}") from error
    return table.reset_index(drop=True), []


def run_table_job(spec: TableSpec) -> None:
    """Build the table that `spec` describes, and write it to `spec["output"]` as Parquet.

    The file's metadata has the row count and the metadata of each corpus that contributed rows.
    """
    table, sources = apply_operation(spec, [read_frame(path) for path in spec["inputs"]])
    for source in sources:
        for cause, row_count in source["dropped"].items():
            log.info("%s: dropped %d rows (%s)", source["corpus"], row_count, cause)
        for note in source["remarks"]:
            log.info("%s: %s", source["corpus"], note)
    # In the other operations, the tables after the first only supply a size or rows to exclude.
    merges_inputs = spec["operation"] in ("read", "rebuild_stress", "with_base")
    for path in spec["inputs"] if merges_inputs else spec["inputs"][:1]:
        sources += read_examples_metadata(Path(path))["sources"]
    metadata: TableMetadata = {"rows": len(table), "sources": sources}
    write_parquet(Path(spec["output"]), table, metadata)
