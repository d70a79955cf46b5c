"""The plan of a study: its models, tables, token files and runs, and the path of each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import compute_digest
from cnli_study.config.arm import Arm
from cnli_study.config.schema import Experiment, ModelEntry, TrialShard
from cnli_study.config.trials import generate_trials
from cnli_study.data.sources import get_source_path
from cnli_study.domain.job_specs import ModelArgument, TableSpec, TokenizeSpec
from cnli_study.domain.runs import RECIPE_VERSION, Recipe, RunName, RunSpec
from cnli_study.domain.selections import SELECTIONS
from cnli_study.domain.tasks import NLI
from cnli_study.learners.kind import LearnerKind
from cnli_study.plan.tables import (
    DATA_VERSION,
    Table,
    build_arm_tables,
    build_selection_table,
    build_suite_table,
)

_DIRECTORY_BY_OPERATION = {"read": "corpora", "draw": "subsamples"}


@dataclass(frozen=True, eq=False)
class TrainSet:
    """One training set of an arm, with its validation table."""

    name: str
    arm: Arm
    table: Table
    validation: Table


@dataclass(frozen=True, eq=False)
class Run:
    """One planned training run: a model, a training set and a trial."""

    name: RunName
    spec: RunSpec
    train_set: TrainSet
    # The table whose row count determines the number of training steps.
    step_count_table: Table


@dataclass(frozen=True)
class PlannedModel:
    """The source of one of the study's models, and the directory that it is fetched to."""

    name: str
    # A Hub id, or the path of a local directory, in which case `sha256` is its checksum.
    location: str
    sha256: str | None
    # The directory that the model is fetched to.
    directory: Path
    entry: ModelEntry

    @property
    def kind(self) -> LearnerKind:
        """The model's kind of learner. Only one that uses a pretrained model is fetched."""
        return self.entry.learner_kind


def _filter_selections(study: Experiment, validates_on: str | None) -> list[str]:
    """Return the study's selections that validate on "arm" data, on "suite" data or on nothing."""
    return [name for name in study.selection if SELECTIONS[name].validates_on == validates_on]


def _find_collision[Item](items: Iterable[tuple[str, Item]]) -> tuple[str, Item, Item] | None:
    """Return the first name that two (name, item) pairs share, ignoring case, and both items."""
    items_by_name: dict[str, Item] = {}
    for name, item in items:
        if name.lower() in items_by_name:
            return name, items_by_name[name.lower()], item
        items_by_name[name.lower()] = item
    return None


class Plan:
    """Every model, table, token file and run of a study. Constructing it writes no files.

    `study_directory` defaults to results/STUDY. The constructor raises `StudyError` if an arm's
    tables are invalid, or if two training sets or two runs would have the same name.
    """

    def __init__(self, study: Experiment, study_directory: Path | None = None) -> None:
        self.study = study
        self.study_directory = study_directory or Path("results", study.study)
        # The directory of the tables, figures and report. Partial results have a subdirectory, so
        # that they cannot be mistaken for final ones.
        self.output_directory = (
            self.study_directory / "partial" if study.partial else self.study_directory
        )
        # The registered tables, their paths, and the specs of the tokenize jobs, keyed by digest.
        self.tables: dict[str, Table] = {}
        self._table_paths: dict[str, Path] = {}
        self.tokenizations: dict[str, TokenizeSpec] = {}
        self.models = list(map(self._build_model, study.model_entries.values()))
        # In a grid search, a model with more hyperparameter values has more trials, and so needs
        # more subsamples. The training sets are built for the model with the most trials.
        largest_study = max(
            study.studies_by_model.values(),
            key=lambda model_study: len(generate_trials(model_study)),
        )
        self.trials = generate_trials(largest_study)
        self.train_sets = [
            TrainSet(name, arm, *tables)
            for arm in study.arms
            for name, tables in build_arm_tables(arm, largest_study).items()
        ]
        if set_collision := _find_collision(
            (train_set.name, train_set.arm.name) for train_set in self.train_sets
        ):
            set_name, first_arm, second_arm = set_collision
            raise StudyError(
                f"`arms`: training set names must be unique, ignoring case; {set_name!r} is "
                f"produced by the arms {first_arm!r} and {second_arm!r}. Rename one."
            )
        self.suite_tables = {
            suite.name: build_suite_table(suite, study.data_seed) for suite in study.suites
        }
        self.selection_tables = {
            suite.name: build_selection_table(suite, study)
            for suite in study.suites
            if suite.name in study.select_on and _filter_selections(study, "suite")
        }
        self.runs = [
            run
            for model, model_study in zip(self.models, study.studies_by_model.values(), strict=True)
            for train_set in self.train_sets
            for run in self._build_runs(train_set, model, model_study)
        ]
        if run_collision := _find_collision(
            (run.spec.name, (run.name.model, run.name.arm)) for run in self.runs
        ):
            run_name, first_pair, second_pair = run_collision
            raise StudyError(
                f"`models`: the run name {run_name!r} is produced by two (model, arm) pairs: "
                f"{first_pair} and {second_pair}. Rename one."
            )

    def _build_model(self, entry: ModelEntry) -> PlannedModel:
        location, _, revision = entry.model.rpartition("@")
        # A directory's checksum has 64 hexadecimal digits, and a Hub revision has fewer.
        checksum = revision if re.fullmatch("[0-9a-f]{64}", revision) else None
        directory = self.study_directory / "model" / compute_digest(checksum or entry.model)
        location = location if checksum else entry.model
        return PlannedModel(entry.name, location, checksum, directory, entry)

    def get_model(self, run: Run) -> PlannedModel:
        """Return the model that `run` trains."""
        return next(model for model in self.models if model.name == run.name.model)

    def get_table_path(self, table: Table) -> Path:
        """Return the path of the table's Parquet file.

        As a side effect, this registers the table and its transitive inputs in `tables`, so that
        the workflow can build them.
        """
        if table.digest not in self.tables:
            self.tables[table.digest] = table
            subdirectory = _DIRECTORY_BY_OPERATION.get(table.operation, "derived")
            self._table_paths[table.digest] = (
                self.study_directory / "data" / subdirectory / f"{table.digest}.parquet"
            )
            for input_table in table.inputs:
                self.get_table_path(input_table)
        return self._table_paths[table.digest]

    def build_table_spec(self, table: Table, cache_directory: str) -> TableSpec:
        """Return the spec of the job that builds `table`, with downloads in `cache_directory`."""
        corpus = table.corpus
        files = (
            [get_source_path(file, corpus, cache_directory) for file in corpus.files]
            if corpus
            else []
        )
        return {
            "title": table.title,
            "operation": table.operation,
            "arguments": table.arguments,
            "files": [str(file) for file in files],
            "inputs": [str(self.get_table_path(input_table)) for input_table in table.inputs],
            "output": str(self.get_table_path(table)),
        }

    def get_first_runs(self, trial_count: int) -> list[Run]:
        """Return the runs of the first `trial_count` trials."""
        return [run for run in self.runs if run.name.trial_index < trial_count]

    def get_shard_runs(self, shard: TrialShard | None) -> list[Run]:
        """Return the runs whose trials are in `shard`, or all runs if it is None."""
        return [
            run
            for run in self.runs
            if not shard or run.name.trial_index % shard.of == shard.number - 1
        ]

    @property
    def used_tables(self) -> list[Table]:
        """The training, validation, selection and suite tables, without intermediate tables."""
        arm_tables = [
            table
            for train_set in self.train_sets
            for table in (train_set.table, train_set.validation)
        ]
        return [*arm_tables, *self.selection_tables.values(), *self.suite_tables.values()]

    @property
    def suite_paths(self) -> dict[str, Path]:
        """A mapping from each suite's name to the path of its table."""
        return {name: self.get_table_path(table) for name, table in self.suite_tables.items()}

    def get_train_sets(self, arm_name: str) -> list[TrainSet]:
        """Return the training sets of the arm called `arm_name`."""
        return [train_set for train_set in self.train_sets if train_set.arm.name == arm_name]

    def get_step_count_table(self, train_set: TrainSet) -> Table:
        """Return the table whose row count determines the step count, following `steps_like`."""
        while train_set.arm.steps_like not in (None, train_set.arm.name):
            train_set = self.get_train_sets(train_set.arm.steps_like or "")[0]
        return train_set.table

    def _register_tokens(self, table: Table, arm: Arm, model: PlannedModel) -> str:
        """Register the job that prepares `table` as model input, and return its output path."""
        settings = {"input": arm.input, "max_length": self.study.max_length}
        task_setting = {"task": self.study.task.to_json()}
        # Stored bundles refer to NLI token files by digests that omit the task.
        hashed_settings = settings if self.study.task == NLI else settings | task_setting
        table_path = self.get_table_path(table)
        model_argument: ModelArgument = {}
        model_identity: list[object] = [arm.input, task_setting]
        if model.kind.uses_pretrained_model:
            model_identity = [model.directory.name, hashed_settings]
            model_argument["model"] = str(model.directory)
        elif type(model.kind).prepare_inputs is not LearnerKind.prepare_inputs:
            # Only the kinds that keep the default preparation can share their files.
            model_identity.append(model.entry.model)
        tokens_digest = compute_digest(DATA_VERSION, table.digest, *model_identity)
        output = self.study_directory / "data" / "tokens" / f"{tokens_digest}.parquet"
        self.tokenizations[tokens_digest] = {
            "table": str(table_path),
            **model_argument,
            "output": str(output),
            "input": arm.input,
            "max_length": self.study.max_length,
            "task": self.study.task.to_json(),
            "kind": model.kind.name,
        }
        return str(output)

    def _build_runs(
        self, train_set: TrainSet, model: PlannedModel, model_study: Experiment
    ) -> list[Run]:
        """Return the runs of `model` on `train_set`, given the model's single-model study."""
        arm, step_count_table = train_set.arm, self.get_step_count_table(train_set)
        indexed_trials = list(enumerate(generate_trials(model_study)))
        if arm.draws == "per_trial":
            indexed_trials = indexed_trials[self.get_train_sets(arm.name).index(train_set) :][:1]
        train_path = self._register_tokens(train_set.table, arm, model)
        step_count_path = str(self.get_table_path(step_count_table))
        # The validation table is part of the plan even if no selection rule uses it.
        self.get_table_path(train_set.validation)
        # Maps each selection rule to the token file that it validates on, if any.
        rules: dict[str, str | None] = {}
        for selection in _filter_selections(model_study, "arm"):
            rules[selection] = self._register_tokens(train_set.validation, arm, model)
        for selection, name in product(
            _filter_selections(model_study, "suite"), self.selection_tables
        ):
            rules[f"{selection}-{name}"] = self._register_tokens(
                self.selection_tables[name], arm, model
            )
        rules |= dict.fromkeys(_filter_selections(model_study, None))
        suite_paths = {
            name: self._register_tokens(table, arm, model)
            for name, table in self.suite_tables.items()
        }
        shared_settings = {
            key: getattr(model_study, key)
            for key in model.kind.recipe_keys
            if hasattr(model_study, key)
        }
        learner = replace(
            model.kind.build_spec(model.entry), sees_suite_names=not model.kind.saves_checkpoints
        )
        shared_settings |= {"version": RECIPE_VERSION, "labels": model_study.task.labels}
        prefix = f"{model.name}.{train_set.name}" if len(self.models) > 1 else train_set.name
        runs = []
        for trial_index, trial in indexed_trials:
            recipe = Recipe.from_json(
                {
                    "lr": trial.lr,
                    "batch_size": trial.batch_size,
                    "seed": trial.seed + arm.seed_offset,
                    **shared_settings,
                }
            )
            spec = RunSpec(
                str(self.study_directory),
                f"{prefix}/{trial.name}",
                model_study.task,
                str(model.directory),
                recipe,
                train_path,
                step_count_path,
                rules,
                suite_paths,
                learner,
            )
            run_name = RunName(model.name, arm.name, train_set.name, trial, trial_index)
            runs.append(Run(run_name, spec, train_set, step_count_table))
        return runs
