"""Check that the runs are independent, comparable and complete."""

from collections.abc import Mapping

import numpy as np

from cnli_study.base.formatting import format_count, join_words
from cnli_study.checks.evidence import Evidence, Runs
from cnli_study.checks.learning import MIN_Z_SCORE
from cnli_study.checks.registry import (
    Finding,
    block_verdict,
    pass_check,
    qualify_verdict,
    register_check,
    skip_check,
)
from cnli_study.domain.arm_summary import compute_chance_z_score, compute_distance
from cnli_study.stats.estimates import MIN_TRIALS
from cnli_study.stats.metrics import MetricInput
from cnli_study.stats.verdicts import DIRECTIONAL_VERDICTS, decide_verdict

# If a larger fraction of a suite is excluded, the remaining examples may not represent it.
_MAX_EXCLUDED_SHARE = 0.05
# Runs that are this much closer to each other than to the other arm may share their random seed.
_MIN_RUN_DISTANCE_RATIO = 0.15
# A smaller difference would be displayed as 0.0%.
_MIN_INVALID_SHARE_DIFFERENCE = 0.0005


def _count_trials(evidence: Evidence) -> int:
    """Return the number of trials of the arm that has fewer, including any repeated runs."""
    return min(len({run.trial for run in evidence.runs.list_runs(arm)}) for arm in evidence.arms)


def _find_differing_properties(
    first: Mapping[str, frozenset[str]], second: Mapping[str, frozenset[str]]
) -> list[str]:
    return [name for name in first if name in second and first[name] != second[name]]


@register_check(f"Each arm has at least {MIN_TRIALS} trials")
def check_trial_count(evidence: Evidence) -> Finding | None:
    """Block a verdict from too few trials to estimate the variance between runs."""
    trial_count = _count_trials(evidence)
    if max(trial_count, evidence.runs.comparison.estimate.trial_count) < MIN_TRIALS:
        return block_verdict(f"fewer than {MIN_TRIALS} trials (only {trial_count})")
    return pass_check(format_count(trial_count, "trial"))


def _are_runs_nearly_equal(evidence: Evidence) -> bool:
    """Return whether each arm has one training set, and runs far closer than the arms are."""
    runs, suite = evidence.runs, evidence.runs.outcomes[0]
    if len(suite.gold) == 1 or any(
        len({run.train_set for run in runs.list_runs(arm)}) > 1 for arm in evidence.arms
    ):
        return False
    first_runs = (int(suite.get_arm_mask(arm).argmax()) for arm in evidence.arms)
    arm_scores, baseline_scores = map(suite.compute_example_scores, first_runs)
    # This is the part of the arms' distance that does not contribute to their difference.
    arm_distance = compute_distance(arm_scores, baseline_scores) - abs(
        arm_scores.mean() - baseline_scores.mean()
    )
    run_distance = max(suite.arm_summaries[arm].run_distance for arm in evidence.arms)
    return bool(run_distance < _MIN_RUN_DISTANCE_RATIO * arm_distance)


@register_check(
    "No run repeats another",
    "Make the learner use its seed. If it is deterministic, give each run its own training set, "
    "as `draws: per_trial` does.",
)
def check_independent_runs(evidence: Evidence) -> Finding | None:
    """Block a verdict if too few runs remain once those with identical outputs count as one."""
    runs, repeat_clauses, phrases = evidence.runs, [], []
    for arm in evidence.arms:
        arm_runs = runs.list_runs(arm)
        if (distinct_count := len({*arm_runs} - runs.repeated_runs)) < len(arm_runs):
            repeat_clauses.append(f"the {len(arm_runs)} runs of {arm} count as {distinct_count}")
        elif model := runs.arms[arm].shared_model:
            phrases.append(f"if the logs of {arm} that name `{model}` are separate trainings")
    if repeat_clauses:
        cause = f"{join_words(repeat_clauses)}, because they repeat the same outputs"
        if runs.comparison.estimate.trial_count < MIN_TRIALS:
            return block_verdict(cause)
        phrases.append(f"where {cause}")
    elif evidence.result.verdict in DIRECTIONAL_VERDICTS and _are_runs_nearly_equal(evidence):
        phrases.append("from runs that hardly differ, so possibly for one random seed only")
    return qualify_verdict(*phrases)


@register_check("Both arms have the same trials")
def check_same_trials(evidence: Evidence) -> Finding | None:
    """Qualify a verdict on arms that differ in their hyperparameters, or may have lost runs."""
    arm_trials, baseline_trials = (
        {run.trial for run in evidence.runs.list_runs(arm)} for arm in evidence.arms
    )
    if arm_trials == baseline_trials:
        return None
    if len(arm_trials) == len(baseline_trials) and not evidence.known_design:
        return pass_check("equally many runs, which are unpaired because their names differ")
    return qualify_verdict(
        f"from unpaired trials, {len(arm_trials)} against {len(baseline_trials)}"
    )


@register_check(
    "Both arms have the same learner",
    "Train both arms with the same model, code and settings.",
)
def check_same_learner(evidence: Evidence) -> Finding | None:
    """Block a verdict across different models or code, and qualify one across environments."""
    arm, baseline = (evidence.runs.arms[name] for name in evidence.arms)
    if not arm.learner:
        return skip_check("the runs' training is unknown")
    if names := _find_differing_properties(arm.learner, baseline.learner):
        return block_verdict(f"the arms differ in {join_words(names)}")
    if names := _find_differing_properties(arm.environment, baseline.environment):
        return qualify_verdict(f"with arms that also differ in {join_words(names)}")
    return None


@register_check(
    "Both arms were evaluated alike, and correctly",
    "Correct the evaluation, and score the runs again.",
)
def check_same_evaluation(evidence: Evidence) -> Finding | None:
    """Block a verdict on predictions that are known or likely to be computed incorrectly."""
    runs = evidence.runs
    for arm in evidence.arms:
        for fault in runs.arms[arm].scoring_faults:
            return block_verdict(
                f"runs of {arm} were scored by an earlier release with {fault}, and must be scored "
                "or trained again"
            )
    if runs.label_permutation:
        return block_verdict(runs.label_permutation)
    if runs.has_legacy_text:
        return qualify_verdict("on the legacy stress text, which lacks a space after added phrases")
    return None


def _count_zero_runs(evidence: Evidence, arm: str) -> int:
    """Count the runs that score 0 on every example, unless all runs do or 0 is the best score."""
    runs, suite = evidence.runs, evidence.runs.outcomes[0]
    summaries = [suite.arm_summaries[name] for name in evidence.arms]
    has_nonzero_score = any(summary.min_score or summary.max_score for summary in summaries)
    if suite.labels or not (has_nonzero_score and runs.comparison.metric.higher_is_better):
        return 0
    return suite.arm_summaries[arm].zero_run_count


def _count_failed_runs(runs: Runs, arm: str) -> int:
    """Count the arm's failed runs. Probabilities that rank the examples have not collapsed."""
    statuses, suite = runs.arms[arm].statuses, runs.outcomes[0]
    failed_count = sum(status != "ok" for status in statuses)
    if runs.comparison.metric.input is not MetricInput.LOG_PROBABILITIES:
        return failed_count
    run_indices = np.flatnonzero(suite.get_arm_mask(arm))
    return failed_count - sum(
        compute_chance_z_score(suite.gold, suite.predicted[[index]], suite.sampling_unit)
        >= MIN_Z_SCORE
        for status, index in zip(statuses, run_indices, strict=True)
        if status == "collapsed"
    )


@register_check(
    "No run collapsed or diverged",
    "Fix the failed runs first: try another learning rate, or more epochs.",
)
def check_failed_runs(evidence: Evidence) -> Finding | None:
    """Block a verdict if an arm's median or mean depends on failed runs, and qualify any other."""
    causes, counts = [], []
    for arm in evidence.arms:
        arm_runs = evidence.runs.arms[arm]
        run_count = len(arm_runs.statuses)
        failed_count = max(_count_failed_runs(evidence.runs, arm), _count_zero_runs(evidence, arm))
        # A non-finite score has no rank, and omitting its run would favour the arm that diverges.
        if arm_runs.undefined_count:
            causes.append(
                f"the score of {arm} is not finite, because {arm_runs.undefined_count} of its "
                f"{run_count} runs failed (collapsed or diverged)"
            )
        elif 2 * failed_count >= run_count:
            causes.append(
                f"{failed_count} of the {run_count} runs of {arm} failed (collapsed or diverged)"
            )
        elif failed_count:
            counts.append(f"{format_count(failed_count, 'failed run')} of {arm}")
    if causes:
        return block_verdict(", and ".join(causes))
    return qualify_verdict(f"counting {join_words(counts)}") if counts else None


def _describe_invalid_predictions(evidence: Evidence) -> Finding | None:
    shares = {
        arm: max(summary.invalid_share for summary in evidence.runs.get_summaries(arm))
        for arm in evidence.arms
    }
    if not any(shares.values()):
        return None
    description = "predictions that are no label of the test set ({})".format(
        ", ".join(f"{share:.1%} for {arm}" for arm, share in shares.items())
    )
    if abs(shares[evidence.arm] - shares[evidence.baseline]) < _MIN_INVALID_SHARE_DIFFERENCE:
        return pass_check(f"equally many {description}")
    return qualify_verdict(f"counting as wrong the {description}")


@register_check(
    "Every run has a valid output for every example",
    "Evaluate the samples that errored again.",
)
def check_missing_samples(evidence: Evidence) -> Finding | None:
    """Block a verdict that some scores for the missing samples would change."""
    runs, result, comparison = evidence.runs, evidence.result, evidence.runs.comparison
    if not (missing := runs.missing_samples):
        return _describe_invalid_predictions(evidence)
    counts = join_words(
        f"{format_count(count, 'sample')} of {arm}"
        for arm, count in missing.counts_by_arm.items()
        if count
    )
    if missing.excluded_share > _MAX_EXCLUDED_SHARE:
        return block_verdict(f"{missing.excluded_share:.0%} of the examples errored in some run")
    worst_case_verdict, _ = decide_verdict(
        result.low_adjusted + min(0.0, missing.min_shift),
        result.high_adjusted + max(0.0, missing.max_shift),
        comparison.margin,
        comparison.metric,
    )
    if result.verdict not in (worst_case_verdict, "inconclusive"):
        return block_verdict(f"the missing scores of {counts} could change the verdict")
    return qualify_verdict(f"without the missing scores of {counts}")
