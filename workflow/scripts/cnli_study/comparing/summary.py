"""Format the result of `compare` for the terminal."""

from cnli_study.analysis.label_bias import format_caveats, get_verdict_value
from cnli_study.base.formatting import format_count
from cnli_study.domain.contrasts import ComparisonRecord, ComparisonResult


def _format_verdict(row: ComparisonRecord) -> str:
    """Return the verdict, with its blockers or with its qualifiers."""
    if row["blocked_by"]:
        return f"{row['verdict']} ({row['reason']})"
    return "; ".join(filter(None, [row["verdict"], format_caveats(row)]))


def _format_secondary_contrast(row: ComparisonRecord) -> str:
    """Return a list item with the difference, adjusted interval and verdict of one contrast."""
    difference, low, high = (
        get_verdict_value(row, key) for key in ("difference", "low_adjusted", "high_adjusted")
    )
    endpoint = "/".join(filter(None, [row["suite"], row["slice"]]))
    if row["judged_on"] == "levelled":
        endpoint += ", prior-matched"
    interval = "" if row["low"] is None else f" ({low:+.4f} to {high:+.4f})"
    return f"- {endpoint}: {difference:+.4f}{interval}, {_format_verdict(row)}"


def format_comparison_summary(result: ComparisonResult) -> str:
    """Return the primary contrast, the secondary contrasts and the warnings as lines of text."""
    pairing = "paired" if result["paired"] else "unpaired"
    metric_template = "{metric}" if result["higher_is_better"] else "{metric} (lower is better)"
    # This is formatted twice: with `metric_template`, and then with the fields of `result`.
    scores_template = (
        "Mean {}: {{mean:.4f}} against {{baseline_mean:.4f}} ({{difference:+.4f}}); medians "
        "{{median:.4f}} and {{baseline_median:.4f}}"
        if result["estimator"] == "mean"
        else "Median {}: {{median:.4f}} against {{baseline_median:.4f}} ({{difference:+.4f}})"
    )
    templates = [
        "{arm} against {baseline}"
        + (" on {suite}" if result["suite"] else "")
        + ": {verdict} ({reason})"
        + ("; {note}" if format_caveats(result) else ""),
        scores_template.format(metric_template),
        "95% interval: {low:+.4f} to {high:+.4f}; smallest detectable difference: {detectable:.4f}",
        f"{format_count(result['trials'], 'trial')}, {pairing}; "
        + ("{examples:,} examples in {groups:,} groups" if result["examples"] else "no examples"),
    ]
    if result["low"] is None:
        del templates[2]
    if result["levelled_difference"] is not None:
        interval_template = (
            "" if result["low"] is None else " ({levelled_low:+.4f} to {levelled_high:+.4f})"
        )
        templates.insert(-1, "Prior-matched: {levelled_difference:+.4f}" + interval_template)
    lines = [template.format(**result, note=format_caveats(result)) for template in templates]
    if secondary_contrasts := result["contrasts"][1:]:
        lines.append("Other suites and slices, with intervals adjusted for multiple comparisons:")
        lines += map(_format_secondary_contrast, secondary_contrasts)
    lines += (f"Warning: {warning}" for warning in result["notices"])
    return "\n".join(lines)
