"""Evaluate each claim that a study declares as supported, contradicted or inconclusive."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from cnli_study.analysis.label_bias import (
    format_caveats,
    format_prior_matching_note,
    get_verdict_value,
    list_other_qualifiers,
)
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.checks.registry import CheckOutcome
from cnli_study.config.schema import Claim, Experiment
from cnli_study.stats.score_formatting import format_difference, format_score

# Whether the claim is supported, whether it is contradicted, and a description of the evidence.
ClaimOutcome = tuple[bool, bool, str]
# A blocker from these checks also invalidates an arm's own scores, and not only a difference.
_SCORE_CHECKS = ("failed_runs", "same_evaluation", "above_chance", "leakage")


class _NotMeasuredError(Exception):
    """The study has no usable measurement of something that the claim refers to."""


@dataclass(frozen=True)
class ClaimInputs:
    """The settings and result tables of one model, on which claims are evaluated."""

    study: Experiment
    contrasts: pd.DataFrame
    medians: pd.DataFrame
    ngrams: pd.DataFrame
    checks: pd.DataFrame

    def _select_endpoint_rows(
        self, table: pd.DataFrame, endpoint_name: str, **filters: str
    ) -> pd.DataFrame:
        """Return the rows for a `suite/slice` name, at the primary selection and first metric.

        Raises:
            _NotMeasuredError: If there are none.
        """
        suite_name, _, slice_name = endpoint_name.partition("/")
        if suite_name == "stress_rebuilt" and "stress" in {
            suite.name for suite in self.study.suites
        }:
            suite_name = "stress"  # Prefer the paper's original file to the rebuilt one.
        rows = filter_rows(
            table,
            selection=self.study.primary_selection,
            suite=suite_name,
            slice=slice_name,
            **filters,
        )
        if rows.empty:
            raise _NotMeasuredError(f"{endpoint_name} was not scored")
        return filter_rows(rows, metric=rows["metric"].iloc[0])

    def select_contrasts(self, claim: Claim) -> pd.DataFrame:
        """Return the row of `contrasts` for each of the claim's pairs of arms and endpoints."""
        return pd.concat(
            self._select_endpoint_rows(self.contrasts, endpoint_name, **contrast.model_dump())
            for contrast in claim.contrasts
            for endpoint_name in claim.on
        )

    def select_medians(self, claim: Claim) -> pd.DataFrame:
        """Return every arm's row of `medians` for each of the claim's endpoints."""
        return pd.concat(
            self._select_endpoint_rows(self.medians, endpoint_name) for endpoint_name in claim.on
        )


def _describe_contrasts(rows: pd.DataFrame, study: Experiment) -> str:
    """Return the baseline, verdict and difference of each of the contrast `rows`."""

    def describe_difference(row: pd.Series) -> str:
        difference = format_difference(
            get_verdict_value(row, "difference"), study.get_metric(row["metric"])
        )
        if row["judged_on"] == "levelled":
            difference += " after prior matching"
        caveats = row["reason"] if row["blocked_by"] else format_caveats(row)
        return "; ".join(filter(None, [difference, caveats]))

    return "; ".join(
        f"against {study.arm_titles[row['baseline']]}: {row['verdict']} "
        f"({describe_difference(row)})"
        for _, row in rows.iterrows()
    )


def _evaluate_no_better(claim: Claim, inputs: ClaimInputs) -> ClaimOutcome:
    """Support the claim if all upper bounds are below the margin. Any `better` contradicts it."""
    rows = inputs.select_contrasts(claim)
    margins = rows.get("margin", list(map(inputs.study.get_margin, rows["metric"], rows["suite"])))
    has_usable_interval = rows["blocked_by"] == ""
    upper_bounds = rows.apply(get_verdict_value, axis=1, column="high_adjusted")
    is_supported = (has_usable_interval & (upper_bounds < margins)).all()
    evidence = _describe_contrasts(rows, inputs.study)
    if has_usable_interval.all():
        metric = inputs.study.get_metric(rows["metric"].iloc[upper_bounds.argmax()])
        evidence += f", with an upper bound of {format_difference(upper_bounds.max(), metric)}"
    return is_supported, (rows["verdict"] == "better").any(), evidence


def _evaluate_direction(claim: Claim, inputs: ClaimInputs) -> ClaimOutcome:
    """Support the claim if all verdicts match it. Any other conclusive verdict contradicts it."""
    rows = inputs.select_contrasts(claim)
    matches_claim = rows["verdict"] == claim.test
    return (
        matches_claim.all(),
        (~matches_claim & (rows["verdict"] != "inconclusive")).any(),
        _describe_contrasts(rows, inputs.study),
    )


def _evaluate_mostly_alike(claim: Claim, inputs: ClaimInputs) -> ClaimOutcome:
    """Support the claim if most verdicts are `equivalent`, and contradict it if most differ."""
    rows = inputs.select_contrasts(claim)
    verdicts = rows["verdict"]
    equivalent_count = (verdicts == "equivalent").sum()
    different_count = verdicts.isin(["better", "worse"]).sum()
    evidence = (
        f"of {len(verdicts)}, {equivalent_count} equivalent and {different_count} better or worse"
    )
    notes = [
        f"{row['slice'].replace('_', ' ')} {row['verdict']}: {note}"
        for _, row in rows.iterrows()
        if (note := format_prior_matching_note(row))
    ]
    if notes:
        evidence += f" ({'. '.join(notes)})"
    conclusive_rows = rows[verdicts != "inconclusive"].to_dict("records")
    qualifiers = (text for row in conclusive_rows for text in list_other_qualifiers(row))
    evidence = "; ".join([evidence, *dict.fromkeys(qualifiers)])
    return equivalent_count > len(verdicts) / 2, different_count > len(verdicts) / 2, evidence


def _evaluate_below_threshold(claim: Claim, inputs: ClaimInputs) -> ClaimOutcome:
    """Support the claim if every arm's median is below the threshold. Any other contradicts it."""
    rows, titles = inputs.select_medians(claim), inputs.study.arm_titles
    blockers = filter_rows(inputs.checks, outcome=CheckOutcome.BLOCKER).merge(
        rows[["selection", "suite", "slice", "metric"]]
    )
    if len(causes := blockers["detail"][blockers["check"].isin(_SCORE_CHECKS)].unique()):
        raise _NotMeasuredError("; ".join(causes))
    are_all_below = (rows["median"] < claim.threshold).all()
    has_every_arm = rows["arm"].nunique() == len(inputs.study.arms)
    evidence = "medians: " + ", ".join(
        f"{titles[row.arm]} {format_score(row.median, inputs.study.get_metric(row.metric))}"
        for row in rows.itertuples()
    )
    if inputs.study.estimator == "mean":
        discordant_rows = rows[
            (rows["mean"] < claim.threshold) != (rows["median"] < claim.threshold)
        ]
        evidence += ". The claim is defined on medians" + "".join(
            f"; the mean of {titles[row.arm]} is "
            f"{format_score(row.mean, inputs.study.get_metric(row.metric))}, shifted "
            "across the threshold by a minority of its runs"
            for row in discordant_rows.itertuples()
        )
    return are_all_below and has_every_arm, not are_all_below, evidence


def _evaluate_ngram_ratios(claim: Claim, inputs: ClaimInputs) -> ClaimOutcome:
    """Support the claim if every ratio of n-gram type counts is in range, or else contradict it."""
    type_counts = inputs.ngrams.groupby(["arm", "n"])["types"].mean()
    titles = inputs.study.arm_titles
    ratios = [
        (spec, order, type_counts[spec.arm, order] / type_counts[spec.baseline, order])
        for spec in claim.ratios
        for order in spec.n
    ]
    are_in_range = all(spec.low <= ratio <= spec.high for spec, _, ratio in ratios)
    evidence = "; ".join(
        f"{order}-grams, {titles[spec.arm]} / {titles[spec.baseline]}: {ratio:.2f}"
        for spec, order, ratio in ratios
    )
    return are_in_range, not are_in_range, evidence


# The keys are the values of a claim's `test`.
_CLAIM_EVALUATORS: dict[str, Callable[[Claim, ClaimInputs], ClaimOutcome]] = {
    "no_better": _evaluate_no_better,
    "better": _evaluate_direction,
    "worse": _evaluate_direction,
    "mostly_alike": _evaluate_mostly_alike,
    "below": _evaluate_below_threshold,
    "ngram_ratios": _evaluate_ngram_ratios,
}


def evaluate_claims(inputs: ClaimInputs) -> pd.DataFrame:
    """Return the rows of claims.tsv. A claim about an unscored endpoint is `inconclusive`."""
    rows = []
    for claim_number, claim in enumerate(inputs.study.claims, 1):
        try:
            is_supported, is_contradicted, evidence = _CLAIM_EVALUATORS[claim.test](claim, inputs)
        except _NotMeasuredError as error:
            is_supported, is_contradicted, evidence = False, False, str(error)
        status = (
            "contradicted" if is_contradicted else "supported" if is_supported else "inconclusive"
        )
        rows.append((claim_number, claim.text, status, evidence))
    return pd.DataFrame(rows, columns=["claim", "text", "status", "evidence"])
