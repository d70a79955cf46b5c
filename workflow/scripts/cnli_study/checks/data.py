"""Checks of the arms' training data, and of the labels and groups of the data that scores them."""

import math
from collections.abc import Iterator
from statistics import fmean

from cnli_study.base.formatting import join_words
from cnli_study.checks.evidence import Design, Evidence, MissingEvidenceError
from cnli_study.checks.registry import (
    Finding,
    block_verdict,
    pass_check,
    qualify_verdict,
    register_check,
    skip_check,
)
from cnli_study.config.arm import Arm
from cnli_study.domain.audit import TableAudit, get_train_set_aliases
from cnli_study.domain.selections import SELECTIONS, get_selection_name

# The tolerance is not zero, because the paper's subsamples are 0.2% smaller than the data that
# they control for.
_MAX_ROW_RATIO = 1.01
_MAX_WORD_RATIO = 1.25
# A label's shares are unequal if they differ by this much, and by this many standard errors.
_MAX_SHARE_DIFFERENCE, _MAX_Z_SCORE = 0.1, 3
# A set that lacks a label is unequal if the other arm's share predicts this many rows of it.
_MIN_EXPECTED_LABEL_COUNT = 5
# The limits on the fraction of a subsample that is in another, and of a validation set that is in
# its training set.
_MAX_POOL_OVERLAP = _MAX_VALIDATION_OVERLAP = 0.25
_MISSING_MEASUREMENT_CAUSE = "the audit did not measure this"


def _get_arm(design: Design, name: str) -> Arm:
    return next(arm for arm in design.study.arms if arm.name == name)


def _get_set_audits(design: Design, arm: str) -> list[TableAudit]:
    audits, names = design.audit.get("train_sets", {}), design.train_sets[arm]
    if not (names and all(name in audits for name in names)):
        raise MissingEvidenceError(f"the training data of {arm} was not audited")
    return [audits[name] for name in names]


def _get_gold_labels(design: Design, suite: str) -> set[str]:
    if suite not in design.audit.get("suites", {}):
        raise MissingEvidenceError(f"{suite} was not audited")
    return set(design.audit["suites"][suite]["labels"])


def _list_row_counts(design: Design, arm: str) -> list[int]:
    estimates, audits = design.audit.get("estimated_rows", {}), design.audit.get("train_sets", {})
    return [
        audits[name]["rows"] if name in audits else estimates[name]
        for name in design.train_sets.get(arm, ())
        if name in audits or name in estimates
    ]


def _compute_mean_rows(design: Design, arm: str, *, follow_steps: bool = False) -> float:
    """Return the arm's mean row count, or with `follow_steps`, the one that sets its step count."""
    counts = _list_row_counts(design, arm)
    while follow_steps and (reference := _get_arm(design, arm).steps_like) and reference != arm:
        arm, counts = reference, _list_row_counts(design, reference)[:1]
    if not counts:
        raise MissingEvidenceError(f"the training data of {arm} was not audited")
    return fmean(counts)


def _exceeds_ratio(ratio: float, limit: float) -> bool:
    return not 1 / limit <= ratio <= limit


def _describe_ratio(ratio: float, noun: str) -> str:
    """Return a phrase for the arm's amount of `noun`, which is `ratio` times the baseline's."""
    if ratio >= 1.5:
        return f"with {round(ratio, 1):,g} times its {noun}"
    if ratio > 1:
        return f"with {ratio - 1:.0%} more {noun}"
    return f"with {float(f'{100 * ratio:.2g}'):g}% of its {noun}"


def _compute_label_shares(design: Design, audits: list[TableAudit]) -> dict[str, float]:
    return {
        label: fmean(audit["labels"].get(label, 0) / audit["rows"] for audit in audits)
        for label in design.study.task.labels
    }


def _describe_label_differences(evidence: Evidence) -> Iterator[str]:
    """Yield a phrase for the labels that an arm lacks, or else for the most unequal share."""
    design = evidence.design
    audits = {arm: _get_set_audits(design, arm) for arm in evidence.arms}
    shares = {arm: _compute_label_shares(design, audits[arm]) for arm in evidence.arms}
    for arm, other_arm in (evidence.arms, evidence.arms[::-1]):
        for label, other_share in shares[other_arm].items():
            if other_share and any(
                label not in audit["labels"]
                and (
                    not shares[arm][label]
                    or other_share * audit["rows"] >= _MIN_EXPECTED_LABEL_COUNT
                )
                for audit in audits[arm]
            ):
                yield f"with no {label} row in the training data of {arm}"
    arm_shares, baseline_shares = (shares[arm] for arm in evidence.arms)
    differences = {label: abs(arm_shares[label] - baseline_shares[label]) for label in arm_shares}
    inverse_size = sum(1 / sum(audit["rows"] for audit in audits[arm]) for arm in evidence.arms)
    for label in sorted(differences, key=lambda label: -round(differences[label], 9)):
        share = (arm_shares[label] + baseline_shares[label]) / 2
        standard_error = math.sqrt(share * (1 - share) * inverse_size)
        if differences[label] > max(_MAX_SHARE_DIFFERENCE, _MAX_Z_SCORE * standard_error):
            yield (
                f"with {arm_shares[label]:.0%} {label} labels against {baseline_shares[label]:.0%}"
            )


def _describe_amount_differences(evidence: Evidence) -> Iterator[str]:
    """Yield a phrase for each unequal amount. One that follows from the row counts is omitted."""
    design = evidence.design
    row_ratio, step_ratio = (
        _compute_mean_rows(design, evidence.arm, follow_steps=follow_steps)
        / _compute_mean_rows(design, evidence.baseline, follow_steps=follow_steps)
        for follow_steps in (False, True)
    )
    if _exceeds_ratio(row_ratio, _MAX_ROW_RATIO):
        yield _describe_ratio(row_ratio, "rows")
    if all(_exceeds_ratio(step_ratio / ratio, _MAX_ROW_RATIO) for ratio in (1, row_ratio)):
        yield _describe_ratio(step_ratio, "training steps")
    arms = [_get_arm(design, name) for name in evidence.arms]
    # A placebo changes its own arm's words and labels by design.
    if len({arm.placebo.of if arm.placebo else arm.name for arm in arms}) == 1:
        return
    audits = [_get_set_audits(design, arm) for arm in evidence.arms]
    arm_distinct, baseline_distinct = (
        fmean(audit["rows"] - audit["duplicates"] for audit in set_audits) for set_audits in audits
    )
    if _exceeds_ratio(arm_distinct / baseline_distinct / row_ratio, _MAX_WORD_RATIO):
        yield _describe_ratio(arm_distinct / baseline_distinct, "distinct rows")
    if all(audit.get("words") for set_audits in audits for audit in set_audits):
        arm_words, baseline_words = (
            fmean(audit["words"] for audit in set_audits) for set_audits in audits
        )
        word_ratio = arm_words / baseline_words
        if all(_exceeds_ratio(word_ratio / ratio, _MAX_WORD_RATIO) for ratio in (1, row_ratio)):
            yield _describe_ratio(word_ratio, "words")
    yield next(_describe_label_differences(evidence), "")


@register_check("Both arms have equal rows, words, training steps and label balance")
def check_equal_data(evidence: Evidence) -> Finding | None:
    """Name each amount in which the arms' training data differs."""
    phrases = []
    try:
        for phrase in _describe_amount_differences(evidence):
            phrases.append(phrase)
    except MissingEvidenceError:
        # `plan` can estimate the row count of data that is not downloaded, but nothing else.
        if not phrases:
            raise
    row_counts = [round(_compute_mean_rows(evidence.design, arm)) for arm in evidence.arms]
    return qualify_verdict(*phrases) or pass_check("{:,} rows against {:,}".format(*row_counts))


def _list_content_keys(design: Design, arms: tuple[str, str]) -> list[list[str]]:
    """Return a key for each training set of each arm, which is equal for identical sets."""
    details = design.audit.get("train_set_details", {})
    if all(name in details for arm in arms for name in design.train_sets[arm]):
        return [[details[name]["digest"] for name in design.train_sets[arm]] for arm in arms]
    first_names = get_train_set_aliases(design.audit)
    return [[first_names.get(name, name) for name in design.train_sets[arm]] for arm in arms]


@register_check(
    "The arms were trained on different data",
    "Check the `train` or `pool` of both arms: only chance can separate runs on the same data.",
)
def check_distinct_data(evidence: Evidence) -> Finding | None:
    """Block a difference between arms that have the same data, and name any repeated set."""
    design = evidence.design
    arms = [_get_arm(design, name) for name in evidence.arms]
    keys = _list_content_keys(design, evidence.arms)
    phrases = [
        f"with identical training sets within {arm.name}"
        for arm, arm_keys in zip(arms, keys, strict=True)
        if len(set(arm_keys)) < len(arm_keys) and not (arm.pool or arm.placebo)
    ]
    if evidence.arm == evidence.baseline or set(keys[0]).isdisjoint(keys[1]):
        return qualify_verdict(*phrases)
    # Arms may share their data deliberately, to compare inputs or step counts.
    step_rows = [_compute_mean_rows(design, arm.name, follow_steps=True) for arm in arms]
    if arms[0].input != arms[1].input or _exceeds_ratio(
        step_rows[0] / step_rows[1], _MAX_ROW_RATIO
    ):
        return qualify_verdict(*phrases)
    if set(keys[0]) != set(keys[1]):
        return qualify_verdict("with a training set that both share", *phrases)
    if evidence.known_result and evidence.known_result.verdict in ("better", "worse"):
        return block_verdict(f"{evidence.arm} and {evidence.baseline} have the same training data")
    return qualify_verdict("with the same training data in both")


@register_check(
    "An arm that is subsampled has several subsamples of a much larger pool",
    "To generalise to such data, use `draws: per_trial` and a pool of over four times `size`.",
)
def check_pool_sampling(evidence: Evidence) -> Finding | None:
    """Restrict the verdict to one subsample, or to a pool whose subsamples overlap heavily."""
    design, phrases, is_measured = evidence.design, [], True
    for name in evidence.arms:
        arm = _get_arm(design, name)
        arm = _get_arm(design, arm.placebo.of) if arm.placebo else arm
        overlap = design.audit.get("pool_overlaps", {}).get(arm.name)
        if arm.pool and arm.draws == 1:
            phrases.append(f"for one sample of the pool of {arm.name}")
        elif overlap is None:
            is_measured &= not arm.pool
        elif overlap >= _MAX_POOL_OVERLAP:
            phrases.append(f"with {arm.name} subsampled from a small pool")
    return qualify_verdict(*phrases) or (
        None if is_measured else skip_check(_MISSING_MEASUREMENT_CAUSE)
    )


@register_check("The data that selects checkpoints has several labels, and is not trained on")
def check_selection_set(evidence: Evidence) -> Finding | None:
    """Name a selection set that rewards a constant prediction or memorization."""
    design, phrases = evidence.design, []
    source = SELECTIONS[get_selection_name(design.selection)].validates_on
    if source == "suite":
        if "selection_label_counts" not in design.audit:
            return skip_check(_MISSING_MEASUREMENT_CAUSE)
        phrases += [
            f"with checkpoints selected on one label of {suite}"
            for suite in design.suites
            if design.audit["selection_label_counts"].get(suite) == 1
        ]
    for arm in evidence.arms if source == "arm" else ():
        for name in design.train_sets[arm]:
            if not (details := design.audit.get("train_set_details", {}).get(name)):
                return qualify_verdict(*phrases) or skip_check(_MISSING_MEASUREMENT_CAUSE)
            if design.study.task.labels and details["validation_label_count"] == 1:
                phrases.append(f"with {arm} validated on one label")
            if details["validation_overlap"] >= _MAX_VALIDATION_OVERLAP:
                phrases.append(f"with {arm} validated on its own training rows")
    return qualify_verdict(*phrases)


@register_check("Every gold label of the test set occurs in the training data")
def check_label_coverage(evidence: Evidence) -> Finding | None:
    """Name a gold label that both arms lack. `check_equal_data` names one that one arm lacks."""
    design = evidence.design
    gold_labels = {label for suite in design.suites for label in _get_gold_labels(design, suite)}
    audits = [audit for arm in evidence.arms for audit in _get_set_audits(design, arm)]
    trained_labels = {label for audit in audits for label in audit["labels"]}
    labels = sorted(gold_labels - trained_labels - design.study.task.merged_labels.keys())
    if not labels:
        return None
    labels_text = join_words(labels, "or") if len(labels) <= 2 else f"{len(labels)} of the labels"
    return qualify_verdict(f"with no training row for {labels_text}")


@register_check(
    "The test set does not look like a two-way set with three-way label names",
    "If the suite is two-way, map its label, as in `labels: {neutral: non_entailment}`.",
)
def check_two_way_suite(evidence: Evidence) -> Finding | None:
    """Name a label that a suite lacks, if one of its labels may be meant to include it."""
    design = evidence.design
    task, phrases = design.study.task, []
    for suite in design.suites:
        if task.find_coarse_label_aliases(gold_labels := _get_gold_labels(design, suite)):
            missing_label = min(set(task.labels) - gold_labels)
            phrases.append(f"with {missing_label} always wrong on {suite}")
    return qualify_verdict(*phrases)


@register_check(
    "Consistency is computed over groups that the test set declares",
    "If it has different groups, map their column, as in `columns: {group: pair_id}`.",
)
def check_consistency_groups(evidence: Evidence) -> Finding | None:
    """Say so if `consistency` uses the default groups, which are rows with one first input."""
    design, runs = evidence.design, evidence.known_runs
    suites = [
        name for name in design.suites if "consistency" in design.study.get_suite(name).metrics
    ]
    if not suites or (runs and not runs.comparison.metric.is_group_level):
        return None
    if "default_group_suites" not in design.audit:
        return skip_check(_MISSING_MEASUREMENT_CAUSE)
    if set(suites).isdisjoint(design.audit["default_group_suites"]):
        return None
    return qualify_verdict(f"in consistency over rows that share a {design.study.task.inputs[0]}")
