"""Check that the scores reflect learning, and not guessing, label bias or a broken scorer."""

from collections.abc import Sequence

from cnli_study.checks.evidence import Evidence
from cnli_study.checks.registry import (
    Finding,
    block_verdict,
    qualify_verdict,
    register_check,
    skip_check,
)
from cnli_study.domain.outcomes import Outcomes
from cnli_study.stats.verdicts import DIRECTIONAL_VERDICTS, decide_verdict

# The z-scores that distinguish predictions from guessing. A gain or loss has already passed a
# test, so its better arm needs less.
MIN_Z_SCORE, _MIN_WINNER_Z_SCORE = 3.0, 2.0
# A run can trade recall against false positives by predicting a label this much more often.
_MIN_LABEL_SHIFT = 0.005


def _list_z_scores(suites: Sequence[Outcomes], arms: Sequence[str]) -> list[float]:
    z_scores = (suite.arm_summaries[arm].chance_z_score for suite in suites for arm in arms)
    return [z_score for z_score in z_scores if z_score is not None]


@register_check(
    "The predictions are better than guessing",
    "Check the labels and the learner, and try another learning rate, or more epochs.",
)
def check_above_chance(evidence: Evidence) -> Finding | None:
    """Block a verdict unless an arm, or the better one, differs from guessing on some suite."""
    runs, verdict = evidence.runs, evidence.result.verdict
    suites = [*runs.outcomes, *runs.all_outcomes]
    if not (runs.outcomes[0].labels and _list_z_scores(suites, evidence.arms)):
        return skip_check("a chance level needs predictions, and several gold labels")
    arms: Sequence[str] = evidence.arms
    min_z_score, subject = MIN_Z_SCORE, "neither arm is"
    if verdict in DIRECTIONAL_VERDICTS:
        winner = evidence.arm if verdict == "better" else evidence.baseline
        arms, min_z_score, subject = [winner], _MIN_WINNER_Z_SCORE, f"{winner} is not"
    # A score far below chance also shows learning, of a heuristic that the suite penalises.
    if max(map(abs, _list_z_scores(suites, arms))) < min_z_score:
        return block_verdict(f"{subject} shown to do better than chance on any test set")
    if max(_list_z_scores(runs.outcomes, arms), default=min_z_score) < _MIN_WINNER_Z_SCORE:
        return qualify_verdict(f"though {subject} above chance on that test set as a whole")
    return None


@register_check(
    "The scores can tell the arms apart",
    "Check the scorer, that the learner reads its training data, and the test set's difficulty.",
)
def check_informative_scores(evidence: Evidence) -> Finding | None:
    """Block a verdict on scores that are constant, at the floor, or the same for every run."""
    runs, comparison = evidence.runs, evidence.runs.comparison
    phrases = []
    for suite in runs.outcomes:
        summaries = {arm: suite.arm_summaries[arm] for arm in evidence.arms}
        min_score = min(summary.min_score for summary in summaries.values())
        is_constant = min_score == max(summary.max_score for summary in summaries.values())
        if suite.labels and min_score == 1:
            phrases.append("with both arms correct on every example")
        elif is_constant:
            return block_verdict(f"every run of both arms scores {min_score:g} on every example")
        elif (
            len(frozenset.union(*(summary.output_digests for summary in summaries.values()))) == 1
            and len(runs.outcomes) == 1
        ):
            return block_verdict("every run of both arms has the same outputs")
        elif not suite.labels:
            best_mean = max(summary.mean_score for summary in summaries.values())
            is_at_floor = comparison.metric.higher_is_better and best_mean < comparison.margin
            if suite.score_bounds and is_at_floor and evidence.result.verdict == "equivalent":
                return block_verdict("both arms score within the margin of 0")
            phrases += [
                f"with {arm} scoring {summary.min_score:g} on every example"
                for arm, summary in summaries.items()
                if summary.min_score == summary.max_score
            ]
    return qualify_verdict(*phrases)


@register_check(
    "A gain or loss is not only label bias",
    "Compare on rows with several gold labels, or use runs that have logits.",
)
def check_label_bias(evidence: Evidence) -> Finding | None:
    """Block a gain on one gold label without logits, and qualify what prior matching removes."""
    comparison, result = evidence.runs.comparison, evidence.result
    if not comparison.label_bias:
        return skip_check("scores have no predicted labels")
    if (
        comparison.has_one_label
        and result.verdict == "better"
        and not comparison.prior_matched_estimate
    ):
        return block_verdict(
            "it has one gold label, and no prior-matched predictions to separate skill from label "
            "bias"
        )
    if comparison.metric.scored_class is not None:
        shift = result.bias_shift
        if result.verdict not in DIRECTIONAL_VERDICTS or abs(shift) < _MIN_LABEL_SHIFT:
            return None
        return qualify_verdict(
            f"while predicting `{result.bias_label}` {abs(100 * shift):.1f} points "
            f"{'more' if shift > 0 else 'less'} often"
        )
    prior_matched_verdict, _ = decide_verdict(
        result.prior_matched_low_adjusted,
        result.prior_matched_high_adjusted,
        comparison.margin,
        comparison.metric,
    )
    if result.verdict == "equivalent" and prior_matched_verdict in DIRECTIONAL_VERDICTS:
        return qualify_verdict(
            f"though {evidence.arm} is {prior_matched_verdict} after prior matching"
        )
    change = "gain" if result.verdict == "better" else "loss"
    phrases = {
        "no": f"but the {change} does not survive prior matching, so it may be label bias",
        "unknown": f"but without logits for prior matching, the {change} may be label bias",
    }
    return qualify_verdict(phrases.get(result.prior_matching_outcome, ""))
