"""Save, load and filter a study's result tables."""

from collections.abc import Callable

import pandas as pd

from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.table_files import read_tsv, write_tsv
from cnli_study.domain.contrasts import EndpointKey

NO_SCORES_HINT = (
    "Either the runs were not all scored on the same text, the slice does not exist, or the metric "
    "is `levelled_accuracy` and a run has no logits."
)


def save_table(results: StudyResults, name: str, table: pd.DataFrame) -> None:
    """Write tables/`name`.tsv, without the column `earlier_text` if all its values are false."""
    if "earlier_text" in table and not table["earlier_text"].any():
        table = table.drop(columns="earlier_text")
    # A column marks partial results, so that a copy outside partial/ is still recognisable.
    write_tsv(
        results.get_table_path(name), table.assign(partial=True) if results.study.partial else table
    )


def save_model_tables(
    results: StudyResults, build_tables: Callable[[StudyResults], dict[str, pd.DataFrame]]
) -> None:
    """Call `build_tables` for each model, and save each table with all models' rows.

    The column `model` is added to every table.
    """
    tables_by_model = {
        model_results.model_name: build_tables(model_results)
        for model_results in results.scored_model_results
    }
    for name in next(iter(tables_by_model.values())):
        model_tables = [
            tables[name].assign(model=model) for model, tables in tables_by_model.items()
        ]
        save_table(results, name, pd.concat(model_tables, ignore_index=True))


def load_table(results: StudyResults, name: str) -> pd.DataFrame:
    """Read the table `name`, without `partial`. The results of one model get only its rows."""
    table = read_tsv(results.get_table_path(name)).drop(columns="partial", errors="ignore")
    if results.is_one_of_several_models and "model" in table:
        return table[table["model"] == results.model_name].reset_index(drop=True)
    return table


def filter_rows(table: pd.DataFrame, **filters: object) -> pd.DataFrame:
    """Return the rows of `table` in which each column in `filters` equals its value."""
    return table[(table[list(filters)] == pd.Series(filters, dtype=object)).all(axis=1)]


def get_primary_endpoint_key(results: StudyResults, scores: pd.DataFrame) -> EndpointKey:
    """Return the `selection`, `suite`, `slice` and `metric` of the primary endpoint.

    A value that the study does not set is taken from the first matching row of `scores`.

    Raises:
        StudyError: If no row of `scores` matches.
    """
    primary = results.study.primary
    filters = {"suite": primary.suite, "slice": primary.slice} if primary else {}
    filters |= {"metric": results.hypothesis.metric} if results.hypothesis else {}
    matching_rows = filter_rows(scores, selection=results.study.primary_selection, **filters)
    if matching_rows.empty:
        raise StudyError(
            f"The primary suite has no scores. {NO_SCORES_HINT} Choose another `primary`."
        )
    first_row = matching_rows.iloc[0]
    return {
        "selection": first_row["selection"],
        "suite": first_row["suite"],
        "slice": first_row["slice"],
        "metric": first_row["metric"],
    }
