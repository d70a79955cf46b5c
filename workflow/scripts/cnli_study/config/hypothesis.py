"""Derive the primary hypothesis and the preregistration from a study's settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from cnli_study.config.schema import Experiment, Suite, get_common_metrics
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.domain.preregistration import Preregistration, PrimaryHypothesis, SampleSize
from cnli_study.domain.runs import RunName


def describe_metric_settings(suites: Sequence[Suite], metric_name: str) -> list[str]:
    """Return the positive label or the slice columns of each suite, if the metric reads them."""
    metric = suites[0].metrics[metric_name]
    labels = [suite.positive or "" for suite in suites if metric.uses_positive]
    return sorted(
        labels + [name for suite in suites if metric.uses_slices for name in suite.slices]
    )


def get_primary_hypothesis(study: Experiment) -> PrimaryHypothesis | None:
    """Return the study's primary hypothesis, or None if `primary` is not set.

    It concerns the first model, and the first metric that the primary suites share. For a slice, a
    metric that has slices is preferred.
    """
    if not (primary := study.primary):
        return None
    suites = study.get_member_suites(primary.suite)
    metrics, is_overall = get_common_metrics(suites), primary.slice == OVERALL_SLICE
    metric = next(
        (name for name in metrics if is_overall or study.get_metric(name).has_slices), metrics[0]
    )
    return PrimaryHypothesis(
        model=next(iter(study.studies_by_model)),
        **primary.model_dump(),
        selection=study.primary_selection,
        metric=metric,
        margin=study.get_margin(metric, primary.suite),
        estimator=study.estimator,
        averaged_suites=[suite.name for suite in suites if suites[1:]],
        metric_settings=describe_metric_settings(suites, metric),
    )


def compute_planned_size(
    hypothesis: PrimaryHypothesis, planned_runs: Sequence[RunName]
) -> SampleSize:
    """Return the trial count and the runs per trial of the hypothesis's model and two arms."""
    arms = hypothesis.arm, hypothesis.baseline
    trial_indices = [
        run.trial_index for run in planned_runs if run.model == hypothesis.model and run.arm in arms
    ]
    return SampleSize(max(trial_indices) + 1, trial_indices.count(0))


def group_run_keys(run_keys: Mapping[RunName, str | None], model: str) -> dict[str, list[str]]:
    """Return the keys in `run_keys` of the finished runs of `model`, by arm name."""
    keys_by_arm = defaultdict(list)
    for run, key in run_keys.items():
        if key and run.model == model:
            keys_by_arm[run.arm].append(key)
    return dict(keys_by_arm)


def build_preregistration(
    study: Experiment, run_keys: Mapping[RunName, str | None]
) -> Preregistration | None:
    """Return the preregistration for the current settings, or None if `primary` is not set.

    Args:
        study: The resolved study.
        run_keys: Maps every planned run to its store key, or to None if it is not finished.
    """
    if not (hypothesis := get_primary_hypothesis(study)):
        return None
    size = compute_planned_size(hypothesis, list(run_keys))
    planned_sizes = [size._replace(trial_count=trial_count) for trial_count in study.looks] or [
        size
    ]
    return Preregistration(hypothesis, planned_sizes, group_run_keys(run_keys, hypothesis.model))
