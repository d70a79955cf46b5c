"""The conclusion attributes no gain to the data that a placebo or label bias could explain."""

import pytest

from cnli_study.report.contrast_rows import SLICE_BIAS_CAVEAT, ContrastRow, build_legend_text
from cnli_study.report.placebos import describe_placebo_contrasts
from cnli_study.report.sentences import describe_estimate
from cnli_study.stats.metrics import METRICS

# The baseline, followed by two placebos.
COMPARATORS = ["control", "noise", "shuffled"]


def build_row(suite, baseline, survival, slice_name="all"):
    """Return a gain with `survives_levelling=survival`, or an inconclusive row if that is empty."""
    row = {"suite": suite, "slice": slice_name, "metric": "accuracy", "baseline": baseline}
    row |= {"verdict": "better" if survival else "inconclusive", "survives_levelling": survival}
    row |= {"judged_on": "", "reason": "", "estimator": "mean", "blocked_by": "", "qualifiers": ""}
    row |= {"lean_label": "neutral", "lean_shift": -0.2}
    estimate = {"difference": 0.05, "low_adjusted": 0.01, "high_adjusted": 0.09}
    row |= estimate | {f"levelled_{column}": value for column, value in estimate.items()}
    return ContrastRow(row, METRICS["accuracy"], 0.01, suite, "edited", baseline, (0.55, 0.5))


def describe_gains(**survivals_by_suite):
    """Return the placebo paragraph, given each suite's `survival` against every comparator."""
    contrast_rows = [
        build_row(suite, comparator, survival)
        for suite, survivals in survivals_by_suite.items()
        for comparator, survival in zip(COMPARATORS, survivals, strict=True)
    ]
    return describe_placebo_contrasts("edited", contrast_rows, COMPARATORS[0], COMPARATORS[1:])


def test_only_gains_over_every_comparator_are_listed():
    paragraph = describe_gains(
        robust=["yes", "yes", "yes"],
        biased=["no", "yes", "yes"],
        imitated=["yes", "yes", ""],
        tied=["", "yes", "yes"],
    )
    assert paragraph == (
        "Of 3 gains of edited over control, 1 survives the placebos, which imitate its edits "
        "without their meaning: robust (survives prior matching; neutral \u221220.0). On 1 more "
        "test set it beats the placebos, but label bias could explain the gain."
    )


@pytest.mark.parametrize("comparator", COMPARATORS)
def test_label_bias_against_any_comparator_excludes_gain(comparator):
    paragraph = describe_gains(test=["no" if name == comparator else "yes" for name in COMPARATORS])
    assert paragraph.startswith(
        "No gain of edited over control survives both the placebos and prior matching"
    )


def test_gain_matched_by_placebo_does_not_survive():
    paragraph = describe_gains(test=["yes", "", "yes"])
    assert paragraph.startswith("No gain of edited over control survives the")


def test_gain_without_logits_is_listed_with_caveat():
    assert "test (no logits for prior matching; " in describe_gains(test=["unknown"] * 3)


def test_placebo_without_runs_defers_judgement():
    contrast_rows = [build_row("test", comparator, "yes") for comparator in COMPARATORS[:2]]
    paragraph = describe_placebo_contrasts("edited", contrast_rows, COMPARATORS[0], COMPARATORS[1:])
    assert paragraph.endswith("cannot be judged yet.")


@pytest.mark.parametrize(
    ("slice_name", "survival", "has_caveat"),
    [("negation", "yes", True), ("negation", "no", False), ("all", "yes", False)],
)
def test_slice_surviving_prior_matching_has_caveat(slice_name, survival, has_caveat):
    contrast_row = build_row("test", "control", survival, slice_name)
    texts = build_legend_text([contrast_row]), describe_estimate(contrast_row, "95%")
    assert [SLICE_BIAS_CAVEAT in text for text in texts] == [has_caveat] * 2
