"""Compute the per-sample scores of an Inspect log, with the reducers and metrics it declares."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cnli_study.base.files import Json
from cnli_study.comparing.evaluation_log import (
    LogScore,
    Sample,
    compute_nanmean,
    matches_reported,
    parse_number,
)

# Inspect's grades are correct, partial, incorrect and no answer.
_GRADE_SCORES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_MEAN_METRICS = ("accuracy", "mean")
_DISPERSION_METRICS = (
    "stderr",
    "bootstrap_stderr",
    "bootstrap_std",
    "std",
    "var",
    "ci",
    "ci_wilson",
)
_NON_MEAN_METRICS = ("perplexity_per_token", "perplexity_per_seq", "krippendorff_alpha")
_REDUCER_PATTERN = re.compile(
    r"(?P<statistic>median|mode|majority|max|min)|(?P<count>at_least|pass_at|pass_k)_(?P<k>\d+)"
)


def _parse_value(value: object, key: str) -> float | None:
    """Return a score's value, or its entry for `key`, as `parse_number` does.

    Inspect itself counts a value that is not numeric as 0.
    """
    if key and isinstance(value, dict):
        value = value.get(key)
    return parse_number(_GRADE_SCORES.get(value, value) if isinstance(value, str) else value)


def _get_metric_kind(metric: Any) -> str:
    """Return the unqualified name of a metric, or of the one inside `grouped` or `aggregate`."""
    wrapped = metric.params.get("metric") or metric.params.get("agg")
    name = wrapped.get("name", "") if isinstance(wrapped, dict) else metric.group or metric.name
    return str(name).rpartition("/")[2]


def find_parameter_values(inspect_log: Any, name: str) -> list[str]:
    """Return the distinct values of the metric parameter `name`, including in wrapped metrics."""

    def iterate_values(parameters: Json) -> Iterator[str]:
        for key, value in parameters.items():
            if isinstance(value, dict):
                yield from iterate_values(value)
            elif key == name and isinstance(value, str):
                yield value

    results = inspect_log.results.scores if inspect_log.results else []
    parameter_sets = [metric.params for result in results for metric in result.metrics.values()]
    return list(dict.fromkeys(value for entry in parameter_sets for value in iterate_values(entry)))


def _reduce_epochs(inspect_log: Any, scorer: str, reducer: str) -> dict[str, object]:
    """Return the reduced value of each sample id, or an empty dict if it cannot be determined.

    A built-in reducer is run again. The log's own reductions are used for a custom reducer, and
    where the result depends on a threshold, because Inspect does not log that.
    """
    import inspect_ai.scorer

    epoch_scores = defaultdict(list)
    for sample in inspect_log.samples:
        score = (sample.scores or {}).get(scorer)
        if score and getattr(score, "reason", None) != "excluded":
            epoch_scores[str(sample.id)].append(score)
    match = _REDUCER_PATTERN.fullmatch(reducer)
    if match and match["statistic"]:
        reduce = getattr(inspect_ai.scorer, f"{reducer}_score")()
    elif match and all(
        _parse_value(score.value, "") in (0, 1)
        for scores in epoch_scores.values()
        for score in scores
    ):
        reduce = getattr(inspect_ai.scorer, match["count"])(int(match["k"]))
    else:
        return {
            str(sample.sample_id): sample.value
            for reduction in inspect_log.reductions or []
            if (reduction.scorer, reduction.reducer) == (scorer, reducer)
            for sample in reduction.samples
        }
    return {sample_id: reduce(scores).value for sample_id, scores in epoch_scores.items()}


def _find_metrics(results: Sequence[Any], scorer: str, key: str) -> list[Any]:
    """Return the metrics that summarise a score over all samples, with the built-in means first."""
    metrics = []
    for result in results:
        for metric in result.metrics.values():
            is_of_key = result.name == (key or scorer) or (
                result.name == scorer and key in (metric.name, metric.params.get("key"))
            )
            is_overall = "group_key" not in metric.params or metric.name == metric.params.get(
                "all_label", "all"
            )
            if is_of_key and is_overall and _get_metric_kind(metric) not in _DISPERSION_METRICS:
                metrics.append(metric)
    return sorted(metrics, key=lambda metric: _get_metric_kind(metric) not in _MEAN_METRICS)


def _recompute_mean(samples: Sequence[Sample], score: LogScore) -> float:
    """Return the mean over epochs, then over examples, and then over slices if the score does."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample, value in zip(samples, score.values, strict=True):
        values[sample.slice if score.averages_slices else ""][sample.id].append(value)
    return compute_nanmean(
        compute_nanmean(map(compute_nanmean, values_by_id.values()))
        for values_by_id in values.values()
    )


def _build_score(
    samples: Sequence[Sample], raw_values: Sequence[object], key: str, metrics: Sequence[Any]
) -> LogScore:
    """Return the score with the `raw_values` of `samples`, or with their entries for `key`."""
    values = [_parse_value(value, key) for value in raw_values]
    if None in values:
        return LogScore(is_mean=False)
    score = LogScore(values=[value for value in values if value is not None])
    score.omitted_ids = {
        sample.id
        for sample, raw_value, value in zip(samples, raw_values, score.values, strict=True)
        if isinstance(raw_value, dict) and math.isnan(value)
    }
    score.averages_slices = bool(metrics) and metrics[0].params.get("all") == "groups"
    score.recomputed = mean = _recompute_mean(samples, score)
    if metrics:
        # Without a built-in mean, any custom metric may be the mean.
        is_builtin = _get_metric_kind(metrics[0]) in _MEAN_METRICS
        reported_values = [metric.value for metric in (metrics[:1] if is_builtin else metrics)]
        score.reported = next(
            (value for value in reported_values if matches_reported(mean, value)), metrics[0].value
        )
        score.is_mean = any(_get_metric_kind(metric) not in _NON_MEAN_METRICS for metric in metrics)
    return score


def build_inspect_scores(inspect_log: Any, samples: Sequence[Sample]) -> dict[str, LogScore]:
    """Return the scores of an `EvalLog`, whose samples correspond to `samples`.

    A name is `SCORER`, followed by `,KEY` if the scorer returns a mapping, and by `,REDUCER` unless
    the only reducer is the mean. With another reducer, each scored epoch has the reduced value.
    """
    all_results = inspect_log.results.scores if inspect_log.results else []
    scores = {}
    for scorer in {name: None for sample in inspect_log.samples for name in sample.scores or {}}:
        results = [result for result in all_results if result.scorer == scorer]
        reducers = list({result.reducer: None for result in results if result.reducer}) or ["mean"]
        epoch_values = [
            score.value if (score := (sample.scores or {}).get(scorer)) else None
            for sample in inspect_log.samples
        ]
        keys = {key: None for value in epoch_values if isinstance(value, dict) for key in value}
        for reducer in reducers:
            raw_values = epoch_values
            if reducer != "mean" and (reduced := _reduce_epochs(inspect_log, scorer, reducer)):
                # Only NaN differs from itself.
                raw_values = [
                    None if value is None or value != value else reduced.get(sample.id)
                    for sample, value in zip(samples, epoch_values, strict=True)
                ]
            reducer_results = [
                result for result in results if (result.reducer or "mean") == reducer
            ]
            for key in keys or [""]:
                name = ",".join(filter(None, [scorer, key, reducer * (reducers != ["mean"])]))
                metrics = _find_metrics(reducer_results, scorer, key)
                score = scores[name] = _build_score(samples, raw_values, key, metrics)
                score.settings = {
                    "epoch count": None if reducer == "mean" else inspect_log.eval.config.epochs,
                    "weighting of slices": "equal" if score.averages_slices else "by size",
                    **{
                        f"scorer option `{option}`": value
                        for option, value in (results[0].params if results else {}).items()
                        if "seed" not in option
                    },
                }
    return scores
