"""Collect a study's evidence for the validity checks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cnli_study.analysis.endpoints import ScoredEndpoint
from cnli_study.analysis.predictions import SuiteOutcomes
from cnli_study.analysis.study_results import FinishedRun, StudyResults
from cnli_study.checks.evidence import ArmRuns, Design, Evidence, Protocol, Runs
from cnli_study.config.schema import Experiment
from cnli_study.domain.placebos import PLACEBO_KINDS


def excuse_expected_collapses(
    study: Experiment, arms: Iterable[str], statuses: Iterable[str]
) -> list[str]:
    """Return each run's status, with `ok` for a placebo that collapses by design.

    `arms` and `statuses` have one item per run.
    """
    collapsible_arms = {
        arm.name
        for arm in study.arms
        if arm.placebo and PLACEBO_KINDS[arm.placebo.kind].may_collapse
    }
    return [
        "ok" if status == "collapsed" and arm in collapsible_arms else status
        for arm, status in zip(arms, statuses, strict=True)
    ]


def _collect_values(mappings: Iterable[dict[str, str]]) -> dict[str, frozenset[str]]:
    """Return the distinct values of each key in `mappings`."""
    values = defaultdict(set)
    for mapping in mappings:
        for key, value in mapping.items():
            values[key].add(value)
    return {key: frozenset(key_values) for key, key_values in values.items()}


def _describe_arm_runs(runs: Sequence[FinishedRun], statuses: Sequence[str]) -> ArmRuns:
    records = [run.record for run in runs]
    learners = (
        {"their model": record.input_digests.model_fingerprint}
        | {
            f"the content of `{name}`": checksum
            for name, checksum in (
                record.dependencies.inputs if record.dependencies else {}
            ).items()
        }
        for record in records
    )
    environments = (
        {"floating-point precision": record.precision}
        | {
            f"their version of {library}": version.partition("+")[0]
            for library, version in record.versions.items()
        }
        for record in records
    )
    return ArmRuns(
        statuses, learner=_collect_values(learners), environment=_collect_values(environments)
    )


class EvidenceBuilder:
    """Builds the evidence on each comparison of one model's runs."""

    def __init__(
        self,
        model_results: StudyResults,
        suite_outcomes: Sequence[SuiteOutcomes],
        statuses: Iterable[str],
    ) -> None:
        """Take the outcomes on all suites, and the status of each of the model's runs."""
        self._results, self._suite_outcomes = model_results, suite_outcomes
        run_arms = [run.name.arm for run in model_results.runs]
        statuses = excuse_expected_collapses(model_results.study, run_arms, statuses)
        self._run_indices = {
            arm: [index for index, run_arm in enumerate(run_arms) if run_arm == arm]
            for arm in run_arms
        }
        self._arm_runs = {
            arm: _describe_arm_runs(
                [model_results.runs[index] for index in indices],
                [statuses[index] for index in indices],
            )
            for arm, indices in self._run_indices.items()
        }
        self._train_sets = {
            arm.name: model_results.get_train_sets(arm.name) for arm in model_results.study.arms
        }
        extension = None
        if model_results.preregistration and model_results.is_extended:
            planned_size = model_results.preregistration.planned_sizes[-1]
            extension = planned_size.trial_count, model_results.sample_sizes[-1].trial_count
        study_results = model_results.all_model_results
        self._protocol = Protocol(
            False, extension, len(study_results.runs), len(study_results.planned_runs)
        )

    def build(
        self,
        endpoint: ScoredEndpoint,
        arms: tuple[str, str],
        estimator: str,
        margin: float,
        is_exploratory: bool = False,
    ) -> Evidence:
        """Compare the arm and the baseline in `arms` on `endpoint`, and return the evidence."""
        results, members, selection = self._results, endpoint.members, endpoint.key["selection"]
        arm_runs = {
            arm: replace(
                self._arm_runs[arm],
                undefined_count=int(endpoint.is_undefined[self._run_indices[arm]].sum()),
                scoring_faults=[
                    member.scoring_faults[arm] for member in members if arm in member.scoring_faults
                ],
            )
            for arm in arms
        }
        runs = Runs(
            endpoint.compare_arms(*arms, estimator, margin),
            arm_runs,
            endpoint.evaluator.checked_outcomes,
            [outcomes for outcomes in self._suite_outcomes if outcomes.selection == selection],
            endpoint.evaluator.repeated_runs,
            has_legacy_text=endpoint.has_legacy_text,
        )
        design = Design(
            results.study,
            results.audit,
            self._train_sets,
            [member.suite.name for member in members],
            selection,
            results.runs[0].record.model if results.learner_kind.uses_pretrained_model else None,
        )
        protocol = self._protocol._replace(is_exploratory=is_exploratory)
        return Evidence(*arms, design if results.audit else None, protocol, runs)
