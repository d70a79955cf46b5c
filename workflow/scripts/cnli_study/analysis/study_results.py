"""The input of the analysis and the report: a study's settings and its finished runs."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from cnli_study.analysis.suite_overlap import compute_shared_groups
from cnli_study.base.errors import DamagedFileError
from cnli_study.base.table_files import read_tsv
from cnli_study.config.hypothesis import compute_planned_size
from cnli_study.config.schema import Experiment, Suite
from cnli_study.domain.audit import StudyAudit
from cnli_study.domain.outcomes import AVERAGE_SUITE
from cnli_study.domain.preregistration import Preregistration, PrimaryHypothesis, SampleSize
from cnli_study.domain.record import HISTORY_FILE, Checkpoint, RunRecord
from cnli_study.domain.runs import PredictionTarget, RunName
from cnli_study.learners.kind import LearnerKind
from cnli_study.stats.alpha_spending import compute_extension_alpha, get_interim_alpha
from cnli_study.stats.scores import Codes


def read_history(run_directory: Path, record: RunRecord) -> pd.DataFrame:
    """Return a run's history.tsv, which has one row for each validation that it reported.

    Raises:
        DamagedFileError: If its last step is not the final step in `record`.
    """
    history = read_tsv(run_directory / HISTORY_FILE)
    has_validations = any(point.score is not None for point in record.checkpoints.values())
    expected_steps = [record.step_count] if has_validations or len(history) else []
    if history["step"].tolist()[-1:] != expected_steps:
        raise DamagedFileError(run_directory / HISTORY_FILE)
    return history


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """A trained and evaluated run, with the paths of its prediction files."""

    name: RunName
    record: RunRecord
    directory: Path
    # The keys use the study's current names for selection rules and suites.
    checkpoints: dict[str, Checkpoint]
    predictions: dict[PredictionTarget, Path]


@dataclass(frozen=True, eq=False)
class StudyResults:
    """A study's settings and finished runs, for all of its models or for one of them."""

    study: Experiment
    # Every run that the settings require, including the unfinished ones.
    planned_runs: list[RunName]
    runs: list[FinishedRun]
    # The table of each suite. A bundle's tables may lack the text.
    suite_paths: dict[str, Path]
    audit: StudyAudit
    # The directory of the tables, the figures and the report.
    output_directory: Path
    # The preregistration that applies, if any of these runs has produced verdicts before.
    preregistration: Preregistration | None = None
    # The primary hypothesis, which is the only contrast without a multiplicity adjustment.
    hypothesis: PrimaryHypothesis | None = None
    # The hypothesis of the current settings, if it differs from the preregistered one.
    exploratory_hypothesis: PrimaryHypothesis | None = None
    # A clause that says why the preregistered hypothesis cannot be tested, if that is so.
    untestable_reason: str | None = None
    # For the results of one model, the results of all models.
    parent: "StudyResults | None" = None
    # The file names of any bundles that the runs were read from.
    bundle_names: tuple[str, ...] = ()

    @property
    def all_model_results(self) -> "StudyResults":
        """The results of all of the study's models."""
        return self.parent or self

    @cached_property
    def per_model_results(self) -> list["StudyResults"]:
        """The results of each model, or only this object if the study does not set `models`."""

        def select_model(model_name: str, model_study: Experiment) -> StudyResults:
            planned_runs = [name for name in self.planned_runs if name.model == model_name]
            runs = [run for run in self.runs if run.name.model == model_name]
            return replace(
                self, study=model_study, planned_runs=planned_runs, runs=runs, parent=self
            )

        models = self.study.studies_by_model.items()
        return [select_model(*model) for model in models] if self.study.models else [self]

    @property
    def scored_model_results(self) -> list["StudyResults"]:
        """The results of each model that has a finished run. Partial results may lack a model."""
        return [model_results for model_results in self.per_model_results if model_results.runs]

    @property
    def model_name(self) -> str:
        """The name of the model, or of the first one if there are several."""
        return self.planned_runs[0].model

    @property
    def learner_kind(self) -> LearnerKind:
        """The kind of learner of the model, or of the first one if there are several."""
        return self.all_model_results.study.model_entries[self.model_name].learner_kind

    @property
    def uses_pretrained_model(self) -> bool:
        """Whether any of the finished runs fine-tuned a pretrained model."""
        kinds = (model_results.learner_kind for model_results in self.scored_model_results)
        return any(kind.uses_pretrained_model for kind in kinds)

    @property
    def is_one_of_several_models(self) -> bool:
        """Whether these are the results of one model in a study that has several."""
        return bool(self.parent and self.parent.study.models[1:])

    @property
    def averages(self) -> dict[str, list[str]]:
        """The member suites of each average, by the average's name in the result tables."""
        exploratory_average = (
            {self.exploratory_hypothesis.suite: self.exploratory_hypothesis.averaged_suites}
            if self.exploratory_hypothesis
            else {}
        )
        candidates = exploratory_average | {AVERAGE_SUITE: self.study.average}
        return {name: member_names for name, member_names in candidates.items() if member_names}

    def get_member_suites(self, suite_name: str) -> list[Suite]:
        """Return the member suites of an average, or else only the suite named `suite_name`."""
        return list(map(self.study.get_suite, self.averages.get(suite_name, [suite_name])))

    @cached_property
    def shared_groups(self) -> dict[str, Codes]:
        """The result of `compute_shared_groups`, which is computed once for all models."""
        return (
            self.parent.shared_groups
            if self.parent
            else compute_shared_groups(self.study, self.suite_paths)
        )

    @property
    def missing_run_count(self) -> int:
        """The number of planned runs that have not finished."""
        return len(self.planned_runs) - len(self.runs)

    @property
    def trial_count(self) -> int:
        """The number of planned trials."""
        return max(name.trial_index for name in self.planned_runs) + 1

    @property
    def sample_sizes(self) -> list[SampleSize]:
        """The sample sizes of any earlier interim analyses, followed by the current size.

        The list is empty if the study has no hypothesis.
        """
        if not (hypothesis := self.hypothesis or self.exploratory_hypothesis):
            return []
        size = compute_planned_size(hypothesis, self.all_model_results.planned_runs)
        return [
            *(
                size._replace(trial_count=trial_count)
                for trial_count in self.study.looks
                if trial_count < size.trial_count
            ),
            size,
        ]

    @property
    def extensions(self) -> list[SampleSize]:
        """The tested sample sizes that were not preregistered, including any current ones."""
        return (
            self.preregistration.with_extensions(self.sample_sizes).extensions
            if self.preregistration
            else []
        )

    @property
    def is_extended(self) -> bool:
        """Whether the current sample size is an extension of the preregistered study."""
        return any(size in self.extensions for size in self.sample_sizes[-1:])

    @property
    def alpha(self) -> float:
        """The two-sided significance level, allowing for extensions and interim analyses."""
        if self.is_extended:
            return compute_extension_alpha(self.extensions.index(self.sample_sizes[-1]))
        if self.preregistration and self.sample_sizes:
            return get_interim_alpha(
                self.sample_sizes[-1].trial_count,
                [size.trial_count for size in self.preregistration.planned_sizes],
            )
        return get_interim_alpha(self.study.trials, self.study.looks)

    @property
    def estimators(self) -> set[str]:
        """The estimators of the current settings and of the primary hypothesis."""
        return {self.study.estimator, *([self.hypothesis.estimator] if self.hypothesis else [])}

    @cached_property
    def arms_by_train_set(self) -> dict[str, str]:
        """The arm of each training set, in the study's order.

        If there is an audit, only its sets are included: a bundle has no information about the
        sets of additional trials.
        """
        audited_sets = self.audit.get("train_sets")
        planned_sets = {name.train_set: name.arm for name in self.planned_runs}
        set_names = (
            [name for name in audited_sets if name in planned_sets]
            if audited_sets
            else planned_sets
        )
        return {name: planned_sets[name] for name in set_names}

    def get_train_sets(self, arm: str) -> list[str]:
        """Return the names of the training sets of `arm`."""
        return [name for name, set_arm in self.arms_by_train_set.items() if set_arm == arm]

    def get_table_path(self, name: str) -> Path:
        """Return the path of the result table `name`, which may not exist yet."""
        return self.output_directory / "tables" / f"{name}.tsv"

    def select_first_trials(self, trial_count: int) -> "StudyResults":
        """Return the results of only the first `trial_count` trials, for an interim analysis."""
        return replace(
            self,
            study=self.study.model_copy(update={"trials": trial_count}),
            planned_runs=[name for name in self.planned_runs if name.trial_index < trial_count],
            runs=[run for run in self.runs if run.name.trial_index < trial_count],
        )
