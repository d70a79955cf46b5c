"""Find stored runs. Planning, jobs and analysis all use `Store.lookup`, so they always agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from cnli_study.base.errors import DamagedFileError, StudyError
from cnli_study.base.files import compute_digest, is_complete_file
from cnli_study.domain.record import (
    RECORD_FILE,
    Checkpoint,
    InputDigests,
    RunRecord,
    ValidationSet,
    get_checkpoint_directory,
)
from cnli_study.domain.runs import PredictionTarget, RunSpec
from cnli_study.domain.selections import get_selection_name
from cnli_study.migration.legacy_text import (
    LEGACY_DIGEST_KIND,
    get_validation_digest_kind,
    list_prediction_digest_kinds,
)
from cnli_study.store.dependencies import list_changed_dependencies
from cnli_study.store.digests import DigestCache
from cnli_study.store.layout import get_predictions_path, list_attempts


def compute_input_digests(run: RunSpec, digest_cache: DigestCache) -> InputDigests | None:
    """Return the digests of the run's inputs, or None if one of them is not available yet."""
    train_digest = digest_cache.get_digest("rows", run.train)
    row_count = digest_cache.get_digest("count", run.step_count_table)
    model_digest = run.learner.fingerprint or digest_cache.get_digest("weights", run.model)
    if train_digest and model_digest and row_count:
        return InputDigests(train_digest, model_digest, row_count)
    return None


def matches_validation_set(
    validation: ValidationSet, token_file: str | None, digest_cache: DigestCache
) -> bool:
    """Return whether `token_file` has the rows that `validation` identifies, or both have none."""
    if not (token_file and validation.row_digest):
        return not (token_file or validation.row_digest)
    digest_kind = get_validation_digest_kind(validation)
    return validation.row_digest == digest_cache.get_digest(digest_kind, token_file)


def compute_prediction_file_digest(run: RunSpec, suite: str, content_digest: str) -> str:
    """Return the digest that names the run's prediction files for the suite called `suite`."""
    return compute_digest(content_digest, suite) if run.learner.sees_suite_names else content_digest


@dataclass
class StoredRun:
    """One finished training, and which of the outputs that `run` requires are stored for it.

    Most properties are cached. `dataclasses.replace` gives an instance that reads the disk again.
    """

    run: RunSpec
    record: RunRecord
    # The attempt directories of this training, with the current study's first. Each may contain
    # different predictions.
    copies: list[Path]
    digest_cache: DigestCache

    @property
    def directory(self) -> Path:
        """The preferred attempt directory, which is the current study's if it has one."""
        return self.copies[0]

    @cached_property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """The checkpoint of each required rule that the training tracked.

        Rules are matched by selection and validation rows, so renaming a suite has no effect.
        """
        return {
            rule: checkpoint
            for rule, token_file in self.run.rules.items()
            for stored_rule, checkpoint in self.record.checkpoints.items()
            if get_selection_name(stored_rule) == get_selection_name(rule)
            and matches_validation_set(checkpoint, token_file, self.digest_cache)
        }

    def find_weights(self, rule: str) -> Path | None:
        """Return the directory of the rule's checkpoint, or None if no copy has its weights."""
        candidates = (
            get_checkpoint_directory(copy, self.checkpoints[rule].step) for copy in self.copies
        )
        return next(filter(Path.is_dir, candidates), None)

    def iterate_prediction_paths(self, target: PredictionTarget) -> Iterator[Path]:
        """Yield the paths that may hold the predictions for `target`, preferred ones first."""
        is_primary = target.rule == self.run.primary_selection
        digest_kinds = list_prediction_digest_kinds(
            is_primary_selection=is_primary,
            has_weights=is_primary and bool(self.find_weights(target.rule)),
        )
        for digest_kind in digest_kinds:
            if suite_digest := self.digest_cache.get_digest(
                digest_kind, self.run.suites[target.suite]
            ):
                step = self.checkpoints[target.rule].step
                digest = compute_prediction_file_digest(self.run, target.suite, suite_digest)
                yield from (get_predictions_path(copy, step, digest) for copy in self.copies)
                if digest != suite_digest and not self._is_digest_ambiguous(
                    digest_kind, suite_digest, step
                ):
                    yield from (
                        get_predictions_path(copy, step, suite_digest) for copy in self.copies
                    )

    def _is_digest_ambiguous(self, digest_kind: str, content_digest: str, step: int) -> bool:
        """Return whether a file named by `content_digest` alone may be another suite's.

        That is so if two suites have this content now, or had it when the run was last linked.
        """
        digests = [
            self.digest_cache.get_digest(digest_kind, path) for path in self.run.suites.values()
        ]
        file_name = get_predictions_path(self.directory, step, content_digest).name
        linked_suites = (
            {
                link.name
                for link in copy.glob("predictions/*/*")
                if link.is_symlink() and link.readlink().name == file_name
            }
            for copy in self.copies
        )
        return digests.count(content_digest) > 1 or any(len(names) > 1 for names in linked_suites)

    @cached_property
    def predictions(self) -> dict[PredictionTarget, Path]:
        """The prediction file of each target that has a complete one."""
        tracked_targets = (target for target in self.run.targets if target.rule in self.checkpoints)
        paths = {
            target: next(filter(is_complete_file, self.iterate_prediction_paths(target)), None)
            for target in tracked_targets
        }
        return {target: path for target, path in paths.items() if path}

    @cached_property
    def pending_targets(self) -> list[PredictionTarget]:
        """The targets that have no stored predictions, but whose weights still exist."""
        missing_targets = (target for target in self.run.targets if target not in self.predictions)
        return [target for target in missing_targets if self.find_weights(target.rule)]

    @cached_property
    def pending_suites_by_step(self) -> dict[int, list[str]]:
        """The pending suites of each step. Rules that selected the same step share one pass."""
        suites_by_step: dict[int, list[str]] = {}
        for step, suite in dict.fromkeys(
            (self.checkpoints[target.rule].step, target.suite) for target in self.pending_targets
        ):
            suites_by_step.setdefault(step, []).append(suite)
        return suites_by_step

    @cached_property
    def unrecoverable_targets(self) -> list[PredictionTarget]:
        """The targets that have neither stored predictions nor the weights to compute them."""
        return [
            target
            for target in self.run.targets
            if target not in self.predictions and target not in self.pending_targets
        ]

    @cached_property
    def retrain_reason(self) -> str | None:
        """The reason that only retraining can satisfy `run`, or None if this training can."""
        run, stored_precision = self.run, self.record.precision
        if changed_names := list_changed_dependencies(self.record, run.learner):
            return (
                f"the `{run.learner.kind}` depends on files that differ: {', '.join(changed_names)}"
            )
        if run.recipe.precision not in ("auto", stored_precision):
            return f"`precision` was {stored_precision} and is now {run.recipe.precision}"
        if untracked_rules := [rule for rule in run.rules if rule not in self.checkpoints]:
            return (
                f"`selection`: no {untracked_rules[0]} checkpoint was selected on the current "
                "validation rows"
            )
        if suites := [
            target.suite
            for target in self.unrecoverable_targets
            if target.rule == run.primary_selection
        ]:
            if run.learner.sees_suite_names:
                return f"`suites`: the run has no separate predictions for {', '.join(suites)}"
            return (
                f"`suites`: there are no {run.primary_selection} weights to score "
                f"{', '.join(suites)}"
            )
        return None


class Store:
    """The runs of one or more studies. Each lookup reads the disk, so it sees newly saved runs."""

    def __init__(
        self, digest_cache: DigestCache, study_directories: Sequence[Path] | None = None
    ) -> None:
        """Search `study_directories` in order: by default the cache's study, then its siblings."""
        study_directory = digest_cache.study_directory
        siblings = (store.parent for store in sorted(study_directory.parent.glob("*/store")))
        self.digest_cache = digest_cache
        self.study_directories = list(
            dict.fromkeys([study_directory, *siblings])
            if study_directories is None
            else study_directories
        )

    def compute_run_key(self, run: RunSpec) -> str | None:
        """Return the run key, or None if the digest of one of its inputs is not available yet."""
        input_digests = compute_input_digests(run, self.digest_cache)
        return input_digests.compute_run_key(run.recipe) if input_digests else None

    def list_attempts(self, run: RunSpec) -> list[Path]:
        """Return the run's finished and unfinished attempt directories in all searched studies."""
        key = self.compute_run_key(run)
        if not key:
            return []
        return [
            path for directory in self.study_directories for path in list_attempts(directory, key)
        ]

    def has_all_digests(self, run: RunSpec) -> bool:
        """Resolve the digests of all of the run's files, and return whether all are available.

        The legacy digests are resolved too, so that the cache can save them, but are optional.
        """
        requests = [
            *product(["rows", LEGACY_DIGEST_KIND], filter(None, run.rules.values())),
            *product(["examples", LEGACY_DIGEST_KIND], run.suites.values()),
        ]
        availability = [
            self.digest_cache.get_digest(kind, path) or kind == LEGACY_DIGEST_KIND
            for kind, path in requests
        ]
        return bool(self.compute_run_key(run)) and all(availability)

    def _read_stored_runs(self, run: RunSpec, errors: list[DamagedFileError]) -> list[StoredRun]:
        """Group the run's finished attempts by training, appending damaged records to `errors`."""
        stored_runs: dict[object, StoredRun] = {}
        for directory in (
            path for path in self.list_attempts(run) if (path / RECORD_FILE).exists()
        ):
            try:
                record = RunRecord.read(directory)
            except DamagedFileError as error:
                errors.append(error)
                continue
            stored_runs.setdefault(
                record.training_id, StoredRun(run, record, [], self.digest_cache)
            )
            stored_runs[record.training_id].copies.append(directory)
        return list(stored_runs.values())

    def lookup(
        self, run: RunSpec, *, raise_on_damage: bool = False, retrain: bool = False
    ) -> StoredRun | None:
        """Return the first usable training with the fewest unrecoverable targets.

        None means that `run` must be trained. The errors below are raised only if
        `raise_on_damage` is set, so that a study stops instead of silently retraining a run or
        omitting its predictions.

        Raises:
            DamagedFileError: If a prediction file is damaged and its weights are deleted, or if a
                record is damaged and no other training is usable.
            StudyError: If an imported run would need retraining and `retrain` is not set.
        """
        record_errors: list[DamagedFileError] = []
        stored_runs = self._read_stored_runs(run, record_errors)
        usable_runs = (stored_run for stored_run in stored_runs if not stored_run.retrain_reason)
        best_run = min(
            usable_runs, key=lambda stored_run: len(stored_run.unrecoverable_targets), default=None
        )
        if not raise_on_damage:
            return best_run
        compatible_runs = [
            stored_run
            for stored_run in stored_runs
            if run.recipe.precision in ("auto", stored_run.record.precision)
            and not list_changed_dependencies(stored_run.record, run.learner)
        ]
        for stored_run in [best_run] if best_run else compatible_runs:
            _check_prediction_files(stored_run)
        if best_run:
            return best_run
        if record_errors:
            raise record_errors[0]
        for stored_run in compatible_runs if self.has_all_digests(run) and not retrain else []:
            if stored_run.record.imported:
                raise StudyError(
                    f"{run.link} was imported, so it has no weights, and the study now requires "
                    f"predictions that it lacks ({stored_run.retrain_reason}). Revert that "
                    "change, or "
                    "retrain such runs with `--config retrain=true`."
                )
        return None


def _check_prediction_files(stored_run: StoredRun) -> None:
    """Raise `DamagedFileError` for an incomplete prediction file that cannot be recomputed."""
    for target in stored_run.run.targets:
        if target.rule not in stored_run.checkpoints:
            continue
        if target not in stored_run.predictions and not stored_run.find_weights(target.rule):
            for path in filter(Path.exists, stored_run.iterate_prediction_paths(target)):
                raise DamagedFileError(path, "The weights that produced it were not kept.")


def describe_mismatch(
    record: RunRecord, attempt_directory: Path, run: RunSpec, digest_cache: DigestCache
) -> str:
    """Return a clause that says why an attempt cannot be used as `run`, naming any changed key."""
    stored, current = record.recipe.to_json(), run.recipe.to_json()
    changed_keys = sorted(
        key for key in current if key != "precision" and stored[key] != current[key]
    )
    if changed_keys:
        return "; ".join(
            f"`{key}` was {stored[key]} and is now {current[key]}" for key in changed_keys
        )
    if not (input_digests := compute_input_digests(run, digest_cache)):
        return "`model`, or the data in `arms`, is declared differently"
    if input_digests.model_fingerprint != record.input_digests.model_fingerprint:
        if run.learner.fingerprint:
            return f"the `{run.learner.kind}` or its files differ"
        return "`model` has different weights"
    if input_digests.train_digest != record.input_digests.train_digest:
        return "the training rows or their tokens differ (`arms`, `data_seed`, `max_length`)"
    if input_digests.row_count != record.input_digests.row_count:
        return "the number of steps differs (`steps_like`)"
    return (
        StoredRun(run, record, [attempt_directory], digest_cache).retrain_reason
        or "it lacks predictions that the study requires"
    )
