"""Evaluate only the primary contrast, for interim analyses and for power analysis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from cnli_study.analysis.aggregate import classify_runs
from cnli_study.analysis.contrasts import find_hypothesis_endpoint
from cnli_study.analysis.evidence import EvidenceBuilder
from cnli_study.analysis.predictions import iterate_outcomes
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import format_count, format_percent
from cnli_study.checks.judgement import judge_comparison
from cnli_study.domain.preregistration import PrimaryHypothesis
from cnli_study.stats.alpha_spending import compute_extension_alpha, get_interim_alpha
from cnli_study.stats.estimates import MIN_TRIALS, Estimate
from cnli_study.stats.metric_counts import compute_effective_size
from cnli_study.stats.power import (
    build_assumed_estimate,
    describe_sample_size,
    scale_to_trial_count,
)
from cnli_study.stats.score_formatting import format_difference, format_margin

# The number of independent units in each suite, by name.
SuiteUnitCounts = Mapping[str, int]


def _compute_model_verdict(model_results: StudyResults) -> str:
    hypothesis = model_results.hypothesis or model_results.exploratory_hypothesis
    if not (hypothesis and (endpoint := find_hypothesis_endpoint(model_results, hypothesis))):
        raise StudyError("`looks`: the primary contrast has no scores. Choose another `primary`.")
    suite_outcomes = list(iterate_outcomes(model_results, match_priors=False))
    statuses = classify_runs(model_results.runs, suite_outcomes)
    evidence = EvidenceBuilder(model_results, suite_outcomes, statuses).build(
        endpoint, (hypothesis.arm, hypothesis.baseline), hypothesis.estimator, hypothesis.margin
    )
    return judge_comparison(evidence, model_results.alpha).result.verdict


def compute_interim_verdict(results: StudyResults) -> str:
    """Return the primary verdict of an interim analysis whose runs have all finished.

    It is `inconclusive` if any model's is. Otherwise, distinct verdicts are joined with `and`.

    Raises:
        StudyError: If the primary contrast has no scores.
    """
    verdicts = dict.fromkeys(map(_compute_model_verdict, results.per_model_results))
    return "inconclusive" if "inconclusive" in verdicts else " and ".join(verdicts)


@dataclass(frozen=True)
class PowerEstimate:
    """The variances and significance level from which the power of more trials is computed."""

    estimate: Estimate
    # The source of the variances, as the opening phrase of a sentence.
    source_description: str
    # Whether the variances were measured on finished trials instead of assumed.
    is_pilot: bool
    alpha: float


def _get_alpha_for_added_trials(model_results: StudyResults) -> float:
    """Return the significance level that would apply after more trials.

    Adding trials to a finished, preregistered study is one more extension.
    """
    if model_results.preregistration and not model_results.missing_run_count:
        return compute_extension_alpha(len(model_results.extensions))
    interim_trial_counts = model_results.study.looks
    if interim_trial_counts and not model_results.is_extended:
        return get_interim_alpha(interim_trial_counts[-1], interim_trial_counts)
    return model_results.alpha


def estimate_power(
    model_results: StudyResults, hypothesis: PrimaryHypothesis, suite_unit_counts: SuiteUnitCounts
) -> PowerEstimate:
    """Return the inputs of a power analysis for `hypothesis`.

    The variances are measured if both arms have finished at least three of the same trials.
    Otherwise they are assumed, and the test-set variance depends on `suite_unit_counts`.
    """
    arms, alpha = (hypothesis.arm, hypothesis.baseline), _get_alpha_for_added_trials(model_results)
    planned_runs = {name for name in model_results.planned_runs if name.arm in arms}
    unfinished_trials = {
        name.trial for name in planned_runs - {run.name for run in model_results.runs}
    }
    runs = [
        run
        for run in model_results.runs
        if run.name in planned_runs and run.name.trial not in unfinished_trials
    ]
    # Runs may have been imported before the suite's table was built.
    can_score = runs and all(model_results.suite_paths[name].exists() for name in hypothesis.suites)
    endpoint = can_score and find_hypothesis_endpoint(replace(model_results, runs=runs), hypothesis)
    comparison = endpoint and endpoint.compare_arms(*arms, hypothesis.estimator, hypothesis.margin)
    pilot = comparison.estimate if comparison and not comparison.is_undefined else None
    if pilot and pilot.trial_count >= MIN_TRIALS and pilot.group_count > 1:
        return PowerEstimate(
            pilot, f"Based on its {pilot.trial_count} finished trials", True, alpha
        )
    train_set_count = max(
        len({name.train_set for name in planned_runs if name.arm == arm}) for arm in arms
    )
    has_subsample_per_trial = any(
        arm.draws == "per_trial" for arm in model_results.study.arms if arm.name in arms
    )
    unit_count = compute_effective_size([suite_unit_counts[name] for name in hypothesis.suites])
    estimate, description = build_assumed_estimate(
        unit_count,
        None if has_subsample_per_trial else train_set_count,
        hypothesis.estimator,
        model_results.study.get_metric(hypothesis.metric),
    )
    return PowerEstimate(estimate, description, False, alpha)


def recommend_trial_count(model_results: StudyResults, suite_unit_counts: SuiteUnitCounts) -> str:
    """Return sentences with the trial counts that give the primary contrast 80% power."""
    if not (hypothesis := model_results.hypothesis or model_results.exploratory_hypothesis):
        return "There is no primary contrast to plan for."
    power = estimate_power(model_results, hypothesis, suite_unit_counts)
    required_trials = describe_sample_size(
        power.estimate, hypothesis.margin, power.alpha, power.is_pilot
    )
    message = f"{power.source_description}, {required_trials}"
    if (
        model_results.preregistration and not model_results.missing_run_count
    ) or model_results.is_extended:
        message += (
            f" That allows for the {format_percent(1 - power.alpha)} interval of an extended study."
        )
    return message


def describe_detectable_difference(
    model_results: StudyResults, suite_unit_counts: SuiteUnitCounts
) -> str:
    """Return sentences with the smallest difference that all planned trials detect at 80% power."""
    if not (hypothesis := model_results.hypothesis or model_results.exploratory_hypothesis):
        return "There is no primary contrast to detect."
    if model_results.trial_count < MIN_TRIALS:
        return f"With fewer than {MIN_TRIALS} trials, this study can detect no difference."
    power, metric = (
        estimate_power(model_results, hypothesis, suite_unit_counts),
        model_results.study.get_metric(hypothesis.metric),
    )
    difference = scale_to_trial_count(
        power.estimate, model_results.trial_count
    ).compute_detectable_difference(model_results.alpha)
    difference_text = format_difference(difference, metric, "")
    return (
        f"With {format_count(model_results.trial_count, 'trial')}, this study can detect a "
        "difference of "
        f"about {difference_text} on {hypothesis.suite} with 80% power; its margin is "
        f"{format_margin(hypothesis.margin, metric)}. ({power.source_description}.)"
    )
