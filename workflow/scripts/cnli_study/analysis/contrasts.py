"""The `contrast` job: write an interval and a verdict for each pair of arms on each endpoint."""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import pandas as pd

from cnli_study.analysis.aggregate import ScoresByModel, build_score_columns, classify_runs
from cnli_study.analysis.endpoints import ScoredEndpoint, iterate_endpoints
from cnli_study.analysis.evidence import EvidenceBuilder
from cnli_study.analysis.predictions import iterate_outcomes, load_outcomes
from cnli_study.analysis.result_tables import filter_rows, save_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import Json
from cnli_study.checks.evidence import Evidence
from cnli_study.checks.judgement import build_check_records, judge_comparisons
from cnli_study.domain.contrasts import ContrastRecord
from cnli_study.domain.preregistration import PrimaryHypothesis
from cnli_study.stats.alpha_spending import ALPHA
from cnli_study.stats.verdicts import ContrastResult

_KEY_COLUMNS = ["arm", "baseline", "selection", "suite", "slice", "metric"]
_RESULT_COLUMNS = list(ContrastResult.get_stored_fields())
_ESTIMATOR_INDEX = _RESULT_COLUMNS.index("levelled_difference")
CONTRAST_COLUMNS = [
    *_KEY_COLUMNS,
    *_RESULT_COLUMNS[:_ESTIMATOR_INDEX],
    "estimator",
    *_RESULT_COLUMNS[_ESTIMATOR_INDEX:],
]
CHECK_COLUMNS = ["check", "outcome", "detail", *_KEY_COLUMNS]


def find_hypothesis_endpoint(
    model_results: StudyResults, hypothesis: PrimaryHypothesis
) -> ScoredEndpoint | None:
    """Return the endpoint of `hypothesis`, scored for the model of `model_results`.

    For the same runs, its estimates equal those in contrasts.tsv. The result is None if an arm has
    no finished run, or if the endpoint cannot be scored.
    """
    if not {hypothesis.arm, hypothesis.baseline} <= {run.name.arm for run in model_results.runs}:
        return None
    suite_outcomes = (
        load_outcomes(model_results, suite, hypothesis.selection)
        for suite in model_results.get_member_suites(hypothesis.suite)
    )
    endpoints = iterate_endpoints(model_results, filter(None, suite_outcomes))
    return next(
        (item for item in endpoints if item.key.items() <= hypothesis.contrast_key.items()), None
    )


def _iterate_evidence(
    model_results: StudyResults, score_columns: list[pd.DataFrame]
) -> Iterator[tuple[Json, Evidence]]:
    """Yield the identifying columns, including `role`, and the evidence on each contrast.

    The preregistered hypothesis keeps its own margin and estimator. If the exploratory hypothesis
    has the same arms and endpoint, that contrast is yielded twice, with the primary one first. The
    runs' scores on each endpoint are appended to `score_columns`.
    """
    study, arms = model_results.study, {run.name.arm for run in model_results.runs}
    primary, exploratory = model_results.hypothesis, model_results.exploratory_hypothesis
    hypothesis_settings = [
        (hypothesis.margin, hypothesis.estimator)
        for hypothesis in (primary, exploratory)
        if hypothesis
    ]
    # If the margin or estimator differs from the preregistered one, then every secondary row
    # deviates from the preregistration too.
    is_all_exploratory = bool(exploratory) and (
        not primary or hypothesis_settings[0] != hypothesis_settings[1]
    )
    # Partial results may lack an arm.
    contrasts = [
        contrast for contrast in study.contrasts if {contrast.arm, contrast.baseline} <= arms
    ]
    suite_outcomes = list(iterate_outcomes(model_results)) if contrasts else []
    statuses = classify_runs(model_results.runs, suite_outcomes)
    evidence_builder = EvidenceBuilder(model_results, suite_outcomes, statuses)
    for endpoint in iterate_endpoints(model_results, suite_outcomes):
        score_columns.append(build_score_columns(endpoint))
        for contrast in contrasts:
            contrast_key = {
                **contrast.model_dump(),
                **endpoint.key,
                "model": model_results.model_name,
            }
            settings_by_role = {}
            if primary and contrast_key == primary.contrast_key:
                settings_by_role["primary"] = primary.estimator, primary.margin
            is_exploratory = exploratory and contrast_key == exploratory.contrast_key
            if is_exploratory or not settings_by_role:
                role = "exploratory" if is_exploratory or is_all_exploratory else "secondary"
                settings_by_role[role] = (
                    study.estimator,
                    study.get_margin(endpoint.key["metric"], endpoint.key["suite"]),
                )
            for role, settings in settings_by_role.items():
                evidence = evidence_builder.build(
                    endpoint, (contrast.arm, contrast.baseline), *settings, role == "exploratory"
                )
                columns = {"earlier_text": endpoint.has_legacy_text, "role": role}
                yield contrast_key | columns, evidence


def write_contrasts(results: StudyResults) -> ScoresByModel:
    """Write contrasts.tsv, exploratory.tsv and checks.tsv, and return the runs' scores.

    All rows except the primary one are adjusted as one family, across suites, slices, metrics,
    pairs of arms, selections and models.
    """
    scores: ScoresByModel = defaultdict(list)
    comparisons = [
        row_and_evidence
        for model_results in results.scored_model_results
        for row_and_evidence in _iterate_evidence(model_results, scores[model_results.model_name])
    ]
    alpha, roles = results.alpha, [row["role"] for row, _ in comparisons]
    primary_index = roles.index("primary") if "primary" in roles else None
    judgements = judge_comparisons([evidence for _, evidence in comparisons], primary_index, alpha)
    rows = [
        row
        | judgement.result.to_json()
        | {
            "estimator": evidence.runs.comparison.estimate.estimator,
            "level": 1 - alpha,
            "margin": evidence.runs.comparison.margin,
        }
        for (row, evidence), judgement in zip(comparisons, judgements, strict=True)
    ]
    optional_columns = ["level"] if alpha != ALPHA or results.study.looks else []
    if results.exploratory_hypothesis:
        optional_columns += ["role", "margin"]
    table = pd.DataFrame(
        rows, columns=[*CONTRAST_COLUMNS, *optional_columns, "earlier_text", "model"]
    )
    save_table(results, "contrasts", table.drop_duplicates([*_KEY_COLUMNS, "model"]))
    exploratory_table = (
        filter_rows(table, **results.exploratory_hypothesis.contrast_key).tail(1)
        if results.exploratory_hypothesis
        else table[:0]
    )
    save_table(results, "exploratory", exploratory_table)
    check_records = build_check_records(cast(list[ContrastRecord], rows), judgements, primary_index)
    checks = pd.DataFrame(check_records, columns=[*CHECK_COLUMNS, "model"])
    save_table(results, "checks", checks.drop_duplicates())
    return scores
