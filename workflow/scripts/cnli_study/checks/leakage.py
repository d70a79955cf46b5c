"""Checks of test data that reached training or selection."""

from statistics import fmean
from typing import NamedTuple

from cnli_study.base.formatting import format_count, format_percent, join_words
from cnli_study.checks.evidence import Design, Evidence
from cnli_study.checks.registry import (
    Finding,
    block_verdict,
    pass_check,
    qualify_verdict,
    register_check,
    skip_check,
)
from cnli_study.config.schema import Suite
from cnli_study.domain.audit import DataRole, LeakageMeasurement
from cnli_study.domain.contamination import find_seen_corpora, identify_source_corpora
from cnli_study.domain.selections import SELECTIONS, get_selection_name

# This share of a suite may have near copies, plus twice the chance rate, up to the second limit.
_MAX_EXCESS_SHARE, _MAX_SHARE = 0.05, 0.5
# A smaller difference between the arms' excess shares moves an accuracy by under one point.
_MIN_SHARE_DIFFERENCE = 0.01
_ALLOW_LEAKAGE_HINT = "or accept inflated scores with `allow_leakage: true`."


class Overlap(NamedTuple):
    """The copies of one suite's rows in the training or validation data of one training set."""

    arm: str
    train_set: str
    role: DataRole
    suite: str
    measurement: LeakageMeasurement

    @property
    def excess_share(self) -> float:
        """The share of the suite with a near copy, less the share that chance allows."""
        allowance = min(2 * self.measurement["chance"], _MAX_SHARE - _MAX_EXCESS_SHARE)
        return max(0.0, self.measurement["share"] - allowance)

    @property
    def is_leak(self) -> bool:
        """Whether there is an exact copy, or more near copies than the limit."""
        return bool(self.measurement["exact"]) or self.excess_share > _MAX_EXCESS_SHARE


def _get_validation_source(design: Design) -> str | None:
    return SELECTIONS[get_selection_name(design.selection)].validates_on


def _list_overlaps(evidence: Evidence) -> list[Overlap]:
    """Return the overlaps with training data, and with validation data that selects checkpoints.

    Where the audit has no measurement, only the exact copies in its `overlaps` are known.
    """
    design, overlaps = evidence.design, []
    uses_validation = _get_validation_source(design) == "arm"
    for arm in dict.fromkeys(evidence.arms):
        for train_set in design.train_sets[arm]:
            measurements_by_role = design.audit.get("leakage", {}).get(train_set) or {
                "training": {
                    overlap["with"]: {"exact": overlap["pairs"], "share": 0.0, "chance": 0.0}
                    for overlap in design.audit.get("overlaps", [])
                    if overlap["train_set"] == train_set
                }
            }
            overlaps += [
                Overlap(arm, train_set, role, suite, measurements[suite])
                for role, measurements in measurements_by_role.items()
                for suite in design.suites
                if suite in measurements and (role == "training" or uses_validation)
            ]
    return overlaps


def find_leaks(evidence: Evidence) -> list[Overlap]:
    """Return the overlaps that count as leakage, largest first."""
    leaks = [overlap for overlap in _list_overlaps(evidence) if overlap.is_leak]
    return sorted(leaks, key=lambda leak: (-leak.measurement["share"], -leak.measurement["exact"]))


def _describe_cause(leak: Overlap, example_noun: str) -> str:
    location = f"the {'training set' if leak.role == 'training' else 'validation set of'}"
    if count := leak.measurement["exact"]:
        return (
            f"{format_count(count, example_noun)} of the suite {leak.suite} "
            f"{'is' if count == 1 else 'are'} in {location} {leak.train_set}"
        )
    return (
        f"{leak.measurement['share']:.0%} of the rows of the suite {leak.suite} have a near "
        f"duplicate in {location} {leak.train_set}"
    )


def _describe_qualifier(overlap: Overlap, example_noun: str) -> str:
    share = overlap.measurement["share"]
    if share < _MIN_SHARE_DIFFERENCE:
        amount = format_count(overlap.measurement["exact"], example_noun)
    else:
        amount = f"{'' if overlap.measurement['exact'] else 'near copies of '}{share:.0%}"
    return f"with {amount} of {overlap.suite} in the {overlap.role} data of {overlap.arm}"


def _find_favoured_overlaps(evidence: Evidence, overlaps: list[Overlap]) -> list[Overlap]:
    """Return, for each suite whose near copies favour one arm, that arm's largest overlap."""
    favoured_overlaps = []
    for suite in evidence.design.suites:
        lower, higher = sorted(
            (
                [overlap for overlap in overlaps if (overlap.arm, overlap.suite) == (arm, suite)]
                for arm in evidence.arms
            ),
            key=_compute_mean_excess,
        )
        difference = _compute_mean_excess(higher) - _compute_mean_excess(lower)
        if round(difference, 6) >= _MIN_SHARE_DIFFERENCE:
            favoured_overlaps.append(max(higher, key=lambda overlap: overlap.excess_share))
    return favoured_overlaps


def _compute_mean_excess(overlaps: list[Overlap]) -> float:
    return fmean(overlap.excess_share for overlap in overlaps)


@register_check(
    "No test example, or excess of near copies, is in the data that trains or selects a model",
    "Remove them from either side, list the suite's corpus under a pool's `exclude`, give the arm "
    f"another `validation`, {_ALLOW_LEAKAGE_HINT}",
)
def check_leakage(evidence: Evidence) -> Finding | None:
    """Block leakage unless `allow_leakage` is set, and name near copies that favour one arm."""
    design = evidence.design
    noun = design.study.task.example_noun
    if leaks := find_leaks(evidence):
        if not design.study.allow_leakage:
            return block_verdict(_describe_cause(leaks[0], noun))
        largest_leaks = {leak.arm: leak for leak in reversed(leaks)}
        return qualify_verdict(
            *(_describe_qualifier(largest_leaks[arm], noun) for arm in sorted(largest_leaks))
        )
    if not all(
        suite in design.audit.get("leakage", {}).get(train_set, {}).get("training", {})
        for arm in evidence.arms
        for train_set in design.train_sets[arm]
        for suite in design.suites
    ):
        return skip_check("the audit found no exact copy, but did not measure near copies")
    overlaps = [overlap for overlap in _list_overlaps(evidence) if overlap.role == "training"]
    mean_shares = {
        arm: fmean(overlap.measurement["share"] for overlap in overlaps if overlap.arm == arm)
        for arm in evidence.arms
    }
    shares_text = join_words(
        f"{format_percent(round(share, 3))} for {arm}" for arm, share in mean_shares.items()
    )
    favoured_overlaps = _find_favoured_overlaps(evidence, overlaps)
    return qualify_verdict(
        *(_describe_qualifier(overlap, noun) for overlap in favoured_overlaps)
    ) or pass_check(f"test rows with a near copy in training: {shares_text}")


def _list_suite_sources(suite: Suite) -> tuple[list[str], list[str]]:
    """Return the names of the suite's built-in corpora, and the Hub ids of its other files."""
    corpora = [corpus for corpus in (suite.data, suite.perturb) if corpus]
    names = [
        corpus.name
        for corpus in corpora
        if corpus.name and any(file.mirror for file in corpus.files)
    ]
    files = [file for corpus in corpora for file in corpus.files]
    return names, [file.hub for file in files if file.hub and not file.mirror]


@register_check(
    "The pretrained model's name and card show no training on the test set's corpus",
    f"Choose another model or suite, {_ALLOW_LEAKAGE_HINT}",
)
def check_contamination(evidence: Evidence) -> Finding | None:
    """Treat a model that was trained on a suite's corpus as leakage for that suite."""
    design = evidence.design
    if not (source := design.model_source):
        return None
    phrases = []
    for name in design.suites:
        corpus_names, hub_ids = _list_suite_sources(design.study.get_suite(name))
        if seen_corpora := find_seen_corpora(source, corpus_names, hub_ids):
            corpora_text = join_words(seen_corpora)
            if not design.study.allow_leakage:
                return block_verdict(
                    f"the name or card of {source['model']} shows that it was already trained on "
                    f"{corpora_text}, the source of the suite {name}"
                )
            phrases.append(f"with a model already trained on {corpora_text}")
        elif source.get("nli_head") and "MNLI" in identify_source_corpora(corpus_names, hub_ids):
            phrases.append("with a model whose NLI head may have been trained on MNLI")
    return qualify_verdict(*phrases)


@register_check("The checkpoints were selected without the test set")
def check_selection_on_test(evidence: Evidence) -> Finding | None:
    """Qualify the scores of a checkpoint that was selected on rows of the suite itself."""
    if _get_validation_source(evidence.design) != "suite":
        return None
    return qualify_verdict("with checkpoints selected on test rows")
