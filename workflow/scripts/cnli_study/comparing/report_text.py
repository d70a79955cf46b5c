"""Build the row titles, caption and methods text for the report of `compare`."""

from dataclasses import replace

from cnli_study.base.formatting import format_count
from cnli_study.domain.contrasts import ComparisonRecord, ComparisonResult
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.report.contrast_rows import ContrastRow, has_prior_matched_difference
from cnli_study.report.methods import MULTIPLE_COMPARISONS_TEMPLATE, PRIOR_MATCHING_METHOD
from cnli_study.stats.metrics import METRICS, build_score_metric
from cnli_study.stats.score_formatting import format_margin


def to_contrast_row(row: ComparisonRecord) -> ContrastRow:
    """Convert one entry of a result's `contrasts` to the form that figures and tables display."""
    # Only a comparison of predictions has a label bias.
    uses_example_scores = not row["lean_label"]
    metric = (
        build_score_metric(row["metric"], row["higher_is_better"], row["is_share"])
        if uses_example_scores
        else METRICS[row["metric"]]
    )
    metric_title = metric.title
    direction_suffix = (
        "" if row["higher_is_better"] or metric.description else ", where lower is better,"
    )
    metric = replace(metric, title=metric_title + direction_suffix)
    endpoint_title = str(row["suite"] or "the test set")
    if row["slice"] != OVERALL_SLICE:
        endpoint_title += f": {row['slice']}"
    if metric_title not in ("accuracy", "score"):
        endpoint_title += f" ({metric_title})"
    scores = (
        (row["mean"], row["baseline_mean"])
        if row["estimator"] == "mean"
        else (row["median"], row["baseline_median"])
    )
    return ContrastRow(
        row, metric, row["margin"], endpoint_title, row["arm"], row["baseline"], scores
    )


def _describe_arms(result: ComparisonResult) -> str:
    """Return a phrase such as `a (3 runs) against b (3 runs)`."""
    return (
        f"{result['arm']} ({format_count(result['runs'], 'run')}) against {result['baseline']} "
        f"({format_count(result['baseline_runs'], 'run')})"
    )


def _has_one_run_per_arm(result: ComparisonResult) -> bool:
    return bool(result["runs"] == result["baseline_runs"] == 1)


def build_comparison_caption(result: ComparisonResult) -> str:
    """Return the caption of the contrast table."""
    caption_text = (
        f"{_describe_arms(result)}. Scores are {result['estimator']}s over runs, and proportions "
        "are in percent. Intervals are at 95%, and all but the first are adjusted for multiple "
        "comparisons."
    )
    if _has_one_run_per_arm(result):
        caption_text += " With one run per arm, they cover only the sampling of test examples."
    return caption_text


def build_comparison_methods(
    result: ComparisonResult, contrast_rows: list[ContrastRow], resample_count: int
) -> list[str]:
    """Return the sentences that describe the statistical method."""
    variation = f"groups of test examples ({resample_count:,} bootstrap resamples)"
    if not result["examples"]:
        variation = "runs alone"
    elif not _has_one_run_per_arm(result):
        variation = f"runs and {variation}"
    primary_row = contrast_rows[0]
    sentences = [
        f"We compared {_describe_arms(result)} by the difference in their {result['estimator']}s, "
        f"with runs {'paired' if result['paired'] else 'unpaired'}. The 95% interval accounts for "
        f"variation between {variation}. The first comparison, on {primary_row.endpoint_title}, "
        "is not adjusted, and has an "
        f"equivalence margin of {format_margin(primary_row.margin, primary_row.metric)}."
    ]
    if description := primary_row.metric.description:
        sentences.append(f"The metric {primary_row.metric.title} is {description}.")
    if contrast_rows[1:]:
        sentences.append(f"All other {MULTIPLE_COMPARISONS_TEMPLATE.format('5%')}")
    if has_prior_matched_difference(contrast_rows):
        sentences.append(PRIOR_MATCHING_METHOD)
    return sentences
