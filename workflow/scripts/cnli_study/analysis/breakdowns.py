"""The `explain` job: write the claims, inflation, hyperparameter and break-even tables."""

import pandas as pd

from cnli_study.analysis import cost
from cnli_study.analysis.claims import ClaimInputs, evaluate_claims
from cnli_study.analysis.result_tables import (
    filter_rows,
    get_primary_endpoint_key,
    load_table,
    save_model_tables,
)
from cnli_study.analysis.study_results import StudyResults


def compute_inflation(scores: pd.DataFrame, primary_selection: str, estimator: str) -> pd.DataFrame:
    """Return how much each arm's score rises if the checkpoint is selected on the scored suite.

    `inflation` is the score under `on_suite` minus the score under `primary_selection`, each
    aggregated over runs by `estimator`. Scores on the legacy stress text are excluded.
    """
    key_columns = ["arm", "suite", "slice", "metric"]
    scores = scores[~scores["earlier_text"]] if "earlier_text" in scores else scores
    primary_scores, on_suite_scores = (
        filter_rows(scores, selection=selection)
        .groupby(key_columns, sort=False)["value"]
        .agg(estimator)
        for selection in (primary_selection, "on_suite")
    )
    table = pd.concat(
        {"headline": primary_scores, "on_suite": on_suite_scores}, axis=1, join="inner"
    )
    return table.assign(inflation=table["on_suite"] - table["headline"]).reset_index()


def summarize_by_hyperparameters(scores: pd.DataFrame, estimator: str) -> pd.DataFrame:
    """Return summary statistics of one endpoint's `scores` by arm, learning rate and batch size."""
    values = scores.groupby(["arm", "lr", "batch_size"])["value"]
    aggregations = {"median": "median", "lowest": "min", "highest": "max", "runs": "size"}
    return values.agg(**aggregations | {estimator: estimator}).reset_index()


def _build_tables(model_results: StudyResults) -> dict[str, pd.DataFrame]:
    scores, medians = load_table(model_results, "scores"), load_table(model_results, "medians")
    contrasts, ngrams, checks = (
        load_table(model_results, name) for name in ("contrasts", "ngrams", "checks")
    )
    claim_inputs = ClaimInputs(model_results.study, contrasts, medians, ngrams, checks)
    estimator = model_results.study.estimator
    primary_scores = filter_rows(scores, **get_primary_endpoint_key(model_results, scores))
    prices = pd.DataFrame(columns=cost.BREAK_EVEN_COLUMNS)
    if model_results.study.sweep:
        prices = cost.compute_break_even_prices(
            *cost.build_sweep_curves(model_results, medians), estimator
        )
    return {
        "claims": evaluate_claims(claim_inputs),
        "inflation": compute_inflation(scores, model_results.study.primary_selection, estimator),
        "hyperparameters": summarize_by_hyperparameters(primary_scores, estimator),
        "break_even": prices,
    }


def write_breakdowns(results: StudyResults) -> None:
    """Write claims.tsv, inflation.tsv, hyperparameters.tsv and break_even.tsv.

    The tables of the `aggregate`, `contrast` and `ngrams` jobs must already exist.
    """
    save_model_tables(results, _build_tables)
