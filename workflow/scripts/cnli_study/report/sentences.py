"""Describe one contrast in sentences for readers without a background in statistics."""

import math
import re

from cnli_study.analysis.label_bias import describe_label_bias
from cnli_study.report.contrast_rows import (
    PRIOR_MATCHING_EXPLANATION,
    SLICE_BIAS_CAVEAT,
    ContrastRow,
)
from cnli_study.stats.score_formatting import format_difference, format_margin, format_score

_VERDICT_TEMPLATES = {
    "better": "{arm} does better than {baseline} on {endpoint}",
    "worse": "{arm} does worse than {baseline} on {endpoint}",
    "equivalent": "{arm} and {baseline} do equally well on {endpoint}, to within {margin}",
    "inconclusive": (
        "This study cannot tell whether {arm} does better than {baseline} on {endpoint}"
    ),
}
_BLOCKED_TEMPLATE = "There is no verdict on {arm} against {baseline} on {endpoint}"
# The keys are the values of the column `survives_levelling`.
_PRIOR_MATCHING_TEMPLATES = {
    "yes": ", and the {change} survives prior matching ({bias})",
    "no": ", but the {change} does not survive prior matching, so it may be label bias ({bias})",
    "unknown": ", but without logits for prior matching, the {change} may be label bias ({bias})",
    "": "",
}
# Each template completes a sentence about the interval.
_REASON_TEMPLATES = {
    **dict.fromkeys(["better", "worse"], "and all of it is {side} zero."),
    "equivalent": "and all of it is within {margin} of zero, which is negligible.",
    "inconclusive": "so there may be none at all, or one that matters ({margin} or more).",
}


def describe_verdict(contrast_row: ContrastRow) -> str:
    """Return a clause such as `A does better than B on MNLI`, with its qualifiers or blockers."""
    template = (
        _BLOCKED_TEMPLATE if contrast_row.is_blocked else _VERDICT_TEMPLATES[contrast_row.verdict]
    )
    clause = template.format(
        arm=contrast_row.arm,
        baseline=contrast_row.baseline,
        endpoint=contrast_row.endpoint_title,
        margin=format_margin(contrast_row.margin, contrast_row.metric),
    )
    if contrast_row.is_blocked:
        return f"{clause}: {contrast_row.row['reason']}"
    return ", ".join([clause, *contrast_row.qualifiers])


def describe_prior_matching(contrast_row: ContrastRow) -> str:
    """Return the clause on prior matching that continues `describe_verdict`.

    It is empty unless the verdict is `better` or `worse` on a task with labels.
    """
    if not (survival := contrast_row.row["survives_levelling"]):
        return ""
    change = "gain" if contrast_row.verdict == "better" else "loss"
    bias = describe_label_bias(contrast_row.row, contrast_row.arm)
    return _PRIOR_MATCHING_TEMPLATES[survival].format(change=change, bias=bias)


def build_conclusion_sentence(contrast_row: ContrastRow) -> str:
    """Return one sentence with the verdict, and whether a gain or loss survives prior matching."""
    return f"{describe_verdict(contrast_row)}{describe_prior_matching(contrast_row)}."


def describe_estimate(
    contrast_row: ContrastRow, interval_name: str, extra_sentence: str = ""
) -> str:
    """Return a paragraph with the scores, difference and interval that support the verdict.

    Args:
        contrast_row: The contrast to describe.
        interval_name: The word that precedes "interval", such as `95%` or `adjusted`.
        extra_sentence: Text to insert after the reason for the verdict, with a leading space.
    """
    metric = contrast_row.metric
    if math.isnan(contrast_row.get_value("difference")):
        return "The difference is undefined."
    difference = format_difference(contrast_row.get_value("difference"), metric)
    if adjusted_interval := contrast_row.format_interval():
        difference += f" ({interval_name} interval {adjusted_interval})"
    metric_title = f"{metric.title} ({metric.description})" if metric.description else metric.title
    arm_score, baseline_score = (format_score(value, metric) for value in contrast_row.scores)
    sentences = [
        f"{contrast_row.row['estimator'].capitalize()} {metric_title} is {arm_score} against "
        f"{baseline_score}, a difference of {difference}."
    ]
    prior_matched_difference = format_difference(
        contrast_row.get_value("levelled_difference"), metric
    )
    if prior_matched_interval := contrast_row.format_interval("levelled_"):
        prior_matched_difference += f" ({prior_matched_interval})"
    if contrast_row.has_prior_matched_verdict:
        sentences.append(
            "These rows have one gold label, so a gain is judged by the prior-matched difference: "
            f"{prior_matched_difference}."
        )
    if contrast_row.is_blocked:
        sentences.append("These numbers are no evidence about the data.")
    elif contrast_row.has_reversed_gain:
        sentences.append("The gain therefore comes from label bias.")
    else:
        side = "above" if contrast_row.get_verdict_value("difference") > 0 else "below"
        reason = _REASON_TEMPLATES[contrast_row.verdict].format(
            side=side, margin=format_margin(contrast_row.margin, metric)
        )
        sentences.append(f"The true difference may lie anywhere in that interval, {reason}")
    sentences[-1] += extra_sentence
    if not math.isnan(contrast_row.secondary_difference):
        sentences.append(f"The prior-matched difference is {prior_matched_difference}.")
    if contrast_row.is_surviving_slice:
        sentences.append(SLICE_BIAS_CAVEAT)
    return " ".join(sentences)


def append_prior_matching_explanation(conclusion: str, paragraphs: list[str]) -> list[str]:
    """Return a copy of `paragraphs`, plus a definition of prior matching if it is mentioned."""
    text = " ".join([conclusion, *paragraphs])
    is_mentioned = re.search(r"\bprior[ -]match", text, re.IGNORECASE)
    return paragraphs + ([PRIOR_MATCHING_EXPLANATION] if is_mentioned else [])
