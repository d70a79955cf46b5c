"""Compute the break-even price of an edit, relative to a new example, from a size sweep."""

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from cnli_study.analysis.result_tables import filter_rows, get_primary_endpoint_key
from cnli_study.analysis.study_results import StudyResults

BREAK_EVEN_COLUMNS = ["arm", "seeds", "edits", "median", "matching_rows", "price", "outcome"]


def build_sweep_curves(
    model_results: StudyResults, medians: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the learning curves of the swept arm and of its baseline on the primary endpoint.

    Each has one row per size, in increasing order. The columns are `arm`, the mean numbers of
    original examples (`seeds`) and `edits`, `median`, and `mean` if that is the study's estimator.
    """
    sweep = model_results.study.sweep
    assert sweep
    scores = filter_rows(medians, **get_primary_endpoint_key(model_results, medians)).set_index(
        "arm"
    )
    scores = scores[list(dict.fromkeys(["median", model_results.study.estimator]))]
    audits_by_train_set = model_results.audit["train_sets"]

    def build_curve(full_size_arm: str) -> pd.DataFrame:
        points = []
        for arm in (
            sweep.get_arm_name(full_size_arm, fraction)
            for fraction in [*sorted(sweep.fractions), 1]
        ):
            if arm in scores.index:
                audits = [audits_by_train_set[name] for name in model_results.get_train_sets(arm)]
                original_count, edit_count = np.mean(
                    [(audit["rows"] - audit["edits"], audit["edits"]) for audit in audits], axis=0
                )
                points.append((arm, original_count, edit_count, *scores.loc[arm]))
        return pd.DataFrame(points, columns=[*BREAK_EVEN_COLUMNS[:3], *scores])

    return build_curve(sweep.arm), build_curve(sweep.baseline)


def _estimate_matching_row_count(
    baseline_curve: pd.DataFrame, score: float, estimator: str
) -> tuple[float, str]:
    """Return the smallest number of baseline rows that reaches `score`, and an empty string.

    The curve is made non-decreasing by isotonic regression, and interpolated linearly in log rows.
    If `score` is outside its range, return NaN and the text for the column `outcome`.
    """
    monotonic_scores = isotonic_regression(baseline_curve[estimator].to_numpy()).x
    log_row_counts = np.log((baseline_curve["seeds"] + baseline_curve["edits"]).to_numpy())
    if score > monotonic_scores[-1]:
        return np.nan, "none in range: it beats the largest baseline"
    if score < monotonic_scores[0]:
        return np.nan, "none in range: the smallest baseline beats it"
    upper_index = int(np.searchsorted(monotonic_scores, score))
    segment = slice(max(0, upper_index - 1), upper_index + 1)
    return float(np.exp(np.interp(score, monotonic_scores[segment], log_row_counts[segment]))), ""


def compute_break_even_prices(
    augmented_curve: pd.DataFrame, baseline_curve: pd.DataFrame, estimator: str
) -> pd.DataFrame:
    """Return the rows of break_even.tsv, from the curves of `build_sweep_curves`.

    A new example costs 1, so `price` solves `seeds` + `price` * `edits` = `matching_rows`, the
    number of baseline rows with the same score. It is NaN if `outcome` starts with `none`.
    """
    rows = []
    for point in augmented_curve.itertuples(index=False) if len(baseline_curve) else []:
        matching_row_count, outcome = _estimate_matching_row_count(
            baseline_curve, getattr(point, estimator), estimator
        )
        price = (matching_row_count - point.seeds) / point.edits if point.edits else np.nan
        if not point.edits:
            outcome = "none: no edits are marked in this arm"
        elif price < 0:
            price, outcome = np.nan, "none in range: even free edits would not pay"
        rows.append((*point, matching_row_count, price, outcome or "breaks even"))
    table = pd.DataFrame(rows, columns=[*augmented_curve, *BREAK_EVEN_COLUMNS[4:]])
    return table[list(dict.fromkeys([*BREAK_EVEN_COLUMNS, *augmented_curve]))]
