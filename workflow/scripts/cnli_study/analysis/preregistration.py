"""Apply a study's preregistration to its results, and create one at its first verdicts.

Arms are identified by run keys and suites by digests, so neither their names nor the study's name
determine which preregistration applies.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from cnli_study.analysis.study_results import StudyResults
from cnli_study.config.hypothesis import (
    build_preregistration,
    describe_metric_settings,
    get_primary_hypothesis,
    group_run_keys,
)
from cnli_study.config.schema import Contrast, Endpoint, get_common_metrics
from cnli_study.data.suite_digests import read_suite_digests
from cnli_study.domain.outcomes import AVERAGE_SUITE, OVERALL_SLICE
from cnli_study.domain.preregistration import Preregistration, PrimaryHypothesis, SuiteDigests
from cnli_study.stats.estimates import MIN_TRIALS


class _ArmPair(NamedTuple):
    """The names of the model and the two arms of a hypothesis."""

    model: str
    arm: str
    baseline: str


class _UntestableHypothesisError(Exception):
    """The study cannot test a preregistered hypothesis. The message is a clause with the cause."""


def _get_arm_pair(hypothesis: PrimaryHypothesis) -> _ArmPair:
    return _ArmPair(hypothesis.model, hypothesis.arm, hypothesis.baseline)


def _get_run_keys(results: StudyResults, model: str, arm: str) -> set[str]:
    """Return the keys of the finished runs of `model` and `arm`."""
    return {
        run.record.key for run in results.runs if (run.name.model, run.name.arm) == (model, arm)
    }


def _find_arms_with_runs(results: StudyResults, run_keys: Collection[str]) -> set[tuple[str, str]]:
    """Return the (model, arm) pairs that have a finished run with one of `run_keys`."""
    return {(run.name.model, run.name.arm) for run in results.runs if run.record.key in run_keys}


def _find_arm_pairs(results: StudyResults, preregistration: Preregistration) -> set[_ArmPair]:
    """Return the pairs of current arms that have runs of the preregistered arm and baseline."""
    hypothesis = preregistration.hypothesis
    arms, baselines = (
        _find_arms_with_runs(results, preregistration.run_keys.get(arm, []))
        for arm in (hypothesis.arm, hypothesis.baseline)
    )
    return {
        _ArmPair(model, arm, baseline)
        for model, arm in arms
        for baseline_model, baseline in baselines
        if model == baseline_model and arm != baseline
    }


def _resolve_arm_pair(results: StudyResults, preregistration: Preregistration) -> _ArmPair | None:
    """Return the current names of the preregistered model, arm and baseline, if they have runs."""
    candidates = _find_arm_pairs(results, preregistration)
    original_pair = _get_arm_pair(preregistration.hypothesis)
    return original_pair if original_pair in candidates else min(candidates, default=None)


def _derive_preregistration(
    results: StudyResults, pair: _ArmPair, originals: Sequence[Preregistration]
) -> Preregistration:
    """Return the first of `originals` for the arms `pair`, with the extensions of all of them."""
    return replace(
        originals[0],
        hypothesis=replace(originals[0].hypothesis, **pair._asdict()),
        run_keys=group_run_keys({run.name: run.record.key for run in results.runs}, pair.model),
        analysed_run_keys=[],
        is_inherited=True,
    ).with_extensions([size for original in originals for size in original.extensions])


def _select_preregistration(
    results: StudyResults,
    preregistrations: Sequence[Preregistration],
    requested: PrimaryHypothesis | None,
) -> tuple[Preregistration, _ArmPair | None] | None:
    """Return the preregistration that applies, and the current names of its arms if they have runs.

    The result is None if neither arm of `requested` has a run that has produced verdicts. If only
    one has, the new pair inherits that run's endpoint, margin, estimator and size, because the
    other arm may differ from an analysed one by a single training row.
    """
    resolved = [(entry, _resolve_arm_pair(results, entry)) for entry in preregistrations]
    testable = [(entry, arm_pair) for entry, arm_pair in resolved if arm_pair]
    if not requested:
        return next(iter(testable), None)
    pair = _get_arm_pair(requested)
    swapped_pair = _ArmPair(pair.model, pair.baseline, pair.arm)
    for entry, arm_pair in testable:
        if {pair, swapped_pair} & _find_arm_pairs(results, entry):
            return entry, arm_pair
    arm_keys = [_get_run_keys(results, pair.model, arm) for arm in (pair.arm, pair.baseline)]
    related = [entry for entry in preregistrations if entry.covers_any(arm_keys[0] | arm_keys[1])]
    if all(any(entry.covers_any(keys) for entry in related) for keys in arm_keys):
        # `max` returns the first that covers the most arms, preferring one that is testable.
        return max(
            ((entry, arm_pair) for entry, arm_pair in resolved if entry in related),
            key=lambda match: (sum(map(match[0].covers_any, arm_keys)), bool(match[1])),
        )
    for entry, arm_pair in testable:
        # Without `analysed_run_keys`, an arm that was added later may have produced verdicts too.
        if entry.analysed_run_keys is None:
            return entry, arm_pair
    if related and results.trial_count >= MIN_TRIALS:
        return _derive_preregistration(results, pair, related), pair
    return None


def _check_runs_not_replaced(
    results: StudyResults, preregistration: Preregistration, pair: _ArmPair
) -> None:
    """Raise `_UntestableHypothesisError` if an arm has new runs instead of preregistered ones."""
    original = preregistration.hypothesis
    for original_arm, arm in ((original.arm, pair.arm), (original.baseline, pair.baseline)):
        recorded_keys = {*preregistration.run_keys.get(original_arm, [])}
        current_keys = _get_run_keys(results, pair.model, arm)
        unfinished_count = sum(
            (name.model, name.arm) == (pair.model, arm)
            for name in {*results.planned_runs} - {run.name for run in results.runs}
        )
        if current_keys - recorded_keys and len(recorded_keys - current_keys) > unfinished_count:
            raise _UntestableHypothesisError(f"some runs of the arm {arm} were replaced")


def _read_digests(results: StudyResults, suite_name: str, slice_name: str) -> SuiteDigests | None:
    suite = results.study.get_suite(suite_name)
    return read_suite_digests(
        results.suite_paths[suite_name], suite, results.study.task, slice_name
    )


def _resolve_suite_names(results: StudyResults, preregistration: Preregistration) -> list[str]:
    """Return the current name of each preregistered suite, or raise `_UntestableHypothesisError`.

    A suite is accepted by its name only if its digests cannot be compared.
    """
    hypothesis, primary = preregistration.hypothesis, results.study.primary
    read_digests = cache(lambda name: _read_digests(results, name, hypothesis.slice))
    requested_suites = results.study.get_member_suites(primary.suite) if primary else []
    resolved_names: list[str] = []
    for original_name, recorded in zip(
        hypothesis.suites, preregistration.suite_digests, strict=True
    ):
        candidates = [
            original_name,
            *(suite.name for suite in [*requested_suites, *results.study.suites]),
        ]
        matches = (
            name
            for name in candidates
            if name in results.suite_paths
            and name not in resolved_names
            and (current := read_digests(name))
            and recorded.matches(current, default=name == original_name)
        )
        if not (match := next(matches, None)):
            raise _UntestableHypothesisError(
                f"the rows, labels, groups or primary slice of the suite {original_name} changed"
                if original_name in results.suite_paths
                else f"the study no longer has the suite {original_name}"
            )
        resolved_names.append(match)
    return resolved_names


def _resolve_hypothesis(
    results: StudyResults, preregistration: Preregistration, pair: _ArmPair | None
) -> PrimaryHypothesis:
    """Return the preregistered hypothesis for the arms `pair`, with the current suite names.

    Raises:
        _UntestableHypothesisError: If the study lacks its runs, rows, slice, metric or selection.
    """
    original, study = preregistration.hypothesis, results.study
    if not pair:
        raise _UntestableHypothesisError("the study no longer has the runs of both of its arms")
    _check_runs_not_replaced(results, preregistration, pair)
    suite_names = _resolve_suite_names(results, preregistration)
    suites = list(map(study.get_suite, suite_names))
    if original.metric not in get_common_metrics(suites):
        raise _UntestableHypothesisError(f"`metrics` no longer includes {original.metric}")
    if original.metric_settings != describe_metric_settings(suites, original.metric):
        raise _UntestableHypothesisError(f"the `positive` or `slices` of {original.metric} changed")
    if original.selection != study.primary_selection:
        raise _UntestableHypothesisError(f"the primary selection is no longer {original.selection}")
    renamed = replace(original, model=pair.model, arm=pair.arm, baseline=pair.baseline)
    if original.averaged_suites:
        return replace(renamed, averaged_suites=suite_names)
    if original.slice == OVERALL_SLICE and not suites[0].overall:
        raise _UntestableHypothesisError(f"the suite {suite_names[0]} now sets `overall: false`")
    return replace(renamed, suite=suite_names[0])


def apply_preregistration(
    results: StudyResults, preregistrations: Sequence[Preregistration]
) -> StudyResults:
    """Return `results` with its hypotheses set by the preregistration that applies to its runs.

    The preregistered hypothesis is primary, and a different one in the current settings is
    exploratory. If no preregistration applies, the current settings' hypothesis is primary. Earlier
    items of `preregistrations` take precedence.
    """
    study, requested = results.study, get_primary_hypothesis(results.study)
    if not (selected := _select_preregistration(results, preregistrations, requested)):
        return replace(results, hypothesis=requested)
    results = replace(results, preregistration=selected[0])
    try:
        preregistered = _resolve_hypothesis(results, *selected)
    except _UntestableHypothesisError as error:
        return replace(results, exploratory_hypothesis=requested, untestable_reason=str(error))
    contrast = Contrast(arm=preregistered.arm, baseline=preregistered.baseline)
    primary = Endpoint(
        **contrast.model_dump(), suite=preregistered.suite, slice=preregistered.slice
    )
    contrasts = study.contrasts if contrast in study.contrasts else [contrast, *study.contrasts]
    average = preregistered.averaged_suites or study.average
    if requested and requested.averaged_suites:
        requested = (
            replace(requested, averaged_suites=average)
            if {*requested.averaged_suites} == {*average}
            else replace(requested, suite=f"other_{AVERAGE_SUITE}")
        )
    overrides = {"primary": primary, "average": average, "contrasts": contrasts}
    return replace(
        results,
        study=study.model_copy(update=overrides),
        hypothesis=preregistered,
        exploratory_hypothesis=requested if requested != preregistered else None,
    )


def build_pending_preregistrations(results: StudyResults) -> list[Preregistration]:
    """Return the preregistration to save when `results` produces verdicts, as a list of 0 or 1.

    It is the existing one with any new extensions and runs, or else a new one. The list is empty if
    there is no hypothesis, or if either arm has too few finished trials for a verdict.
    """
    if not (hypothesis := results.hypothesis or results.exploratory_hypothesis):
        return []
    trials_by_arm = defaultdict(set)
    for run in results.runs:
        trials_by_arm[run.name.model, run.name.arm].add(run.name.trial)
    trial_count = min(
        len(trials_by_arm[hypothesis.model, arm]) for arm in (hypothesis.arm, hypothesis.baseline)
    )
    if trial_count < MIN_TRIALS:
        return []
    run_keys = {run.name: run.record.key for run in results.runs}
    preregistration = results.preregistration or build_preregistration(
        results.study, dict.fromkeys(results.planned_runs) | run_keys
    )
    if not preregistration:
        return []
    if results.preregistration:
        preregistration = preregistration.with_extensions(results.sample_sizes)
    if results.hypothesis and not all(digests.content for digests in preregistration.suite_digests):
        preregistration = preregistration.with_suite_digests(
            [
                _read_digests(results, name, hypothesis.slice) or SuiteDigests()
                for name in hypothesis.suites
            ]
        )
    return [preregistration.with_analysed_runs(run_keys.values())]
