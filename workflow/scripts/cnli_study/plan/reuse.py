"""Determine which planned runs the store already has and which remain, without modifying it."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from cnli_study.base.errors import DamagedFileError
from cnli_study.base.files import compute_digest, is_complete_file
from cnli_study.base.package import ROOT
from cnli_study.config.portable import make_portable
from cnli_study.config.schema import Study
from cnli_study.domain.record import RECORD_FILE, RunRecord
from cnli_study.plan.interim_analyses import get_current_trial_count
from cnli_study.plan.plan import Plan, Run
from cnli_study.plan.preparation import DryRunDigestCache
from cnli_study.plan.stamps import get_interim_verdict_paths
from cnli_study.store.dependencies import infer_dependencies
from cnli_study.store.layout import list_attempts, read_last_settings
from cnli_study.store.links import find_stale_links, is_linked, read_run_links
from cnli_study.store.lookup import Store, StoredRun, describe_mismatch

# The settings that determine which trials a study has.
_TRIAL_KEYS = (
    "search", "trials", "looks", "seed", "grid_seeds", "learning_rates", "batch_sizes", "models",
)  # fmt: skip


def _read_recipe_digest(attempt: Path) -> str | None:
    """Return the digest of the recipe in an attempt's record, or None if the record is damaged."""
    try:
        return compute_digest(RunRecord.read(attempt).recipe.identity)
    except DamagedFileError:
        return None


def needs_binding(stored_run: StoredRun) -> bool:
    """Return whether the run's learner has dependencies, and its record lacks their checksums."""
    return bool(stored_run.run.learner.dependencies) and stored_run.record.dependencies is None


class RunReusePlan:
    """Partitions a plan's runs into those that are reused from the store and those that remain."""

    def __init__(self, plan: Plan, study: Study) -> None:
        self.plan, self._study, self._verdict_paths = plan, study, get_interim_verdict_paths(plan)
        self.store = Store(DryRunDigestCache(plan, study))

    @cached_property
    def _matching_runs(self) -> dict[Run, StoredRun]:
        """A mapping from each planned run that the store has to its stored run."""
        stored_attempts = [
            attempt for study in self.store.study_directories for attempt in list_attempts(study)
        ]
        recipe_digests = {
            _read_recipe_digest(attempt)
            for attempt in stored_attempts
            if (attempt / RECORD_FILE).exists()
        }
        # Computing a run's key can require building its input files, which is wasted work if no
        # stored run has its recipe. A damaged record (None) could have any recipe.
        candidates = [
            run
            for run in self.plan.runs
            if recipe_digests & {None, compute_digest(run.spec.recipe.identity)}
        ]
        lookups = {
            run: self.store.lookup(
                run.spec, raise_on_damage=not self._study.partial, retrain=self._study.retrain
            )
            for run in candidates
        }
        return {run: stored_run for run, stored_run in lookups.items() if stored_run}

    @cached_property
    def unverified_runs(self) -> dict[Run, StoredRun]:
        """The stored runs that are superseded because a dependency was modified after they ran.

        The contents that they used are unknown, so they are reused only while their model has no
        run, stored or still to train, that is newer than the modification.
        """
        unverified_names = {
            run: {*infer_dependencies(stored_run.record, run.spec.learner).unverified_names}
            for run, stored_run in self._matching_runs.items()
        }
        common_names: dict[str, set[str]] = {}
        for run in [*self.required_runs, *self._matching_runs]:
            names = unverified_names.get(run, set())
            common_names[run.name.model] = common_names.get(run.name.model, names) & names
        return {
            run: stored_run
            for run, stored_run in self._matching_runs.items()
            if unverified_names[run] != common_names[run.name.model]
        }

    @cached_property
    def stored_runs(self) -> dict[Run, StoredRun]:
        """A mapping from each planned run that needs no training to its stored run."""
        return {
            run: stored_run
            for run, stored_run in self._matching_runs.items()
            if run not in self.unverified_runs
        }

    @cached_property
    def finished_runs(self) -> dict[Run, StoredRun]:
        """The subset of `stored_runs` that needs no further evaluation."""
        return {
            run: stored_run
            for run, stored_run in self.stored_runs.items()
            if not stored_run.pending_targets
        }

    @property
    def required_runs(self) -> list[Run]:
        """The runs in this invocation's `part`, up to the current interim analysis."""
        trial_count = (
            get_current_trial_count(self._verdict_paths)
            if self._verdict_paths
            else len(self.plan.trials)
        )
        return [
            run
            for run in self.plan.get_shard_runs(self._study.part)
            if run.name.trial_index < trial_count
        ]

    @property
    def runs_to_train(self) -> list[Run]:
        """The required runs that are not in the store."""
        return [run for run in self.required_runs if run not in self.stored_runs]

    @property
    def runs_to_evaluate(self) -> list[Run]:
        """The required runs that are not finished, including those that are still to be trained."""
        return [run for run in self.required_runs if run not in self.finished_runs]

    def find_stale_links(self) -> list[Path]:
        """Return the symlinks in runs/ that do not point to one of the study's current runs."""
        keys_by_link = {
            run.spec.link: None
            if run in self.stored_runs
            else self.store.compute_run_key(run.spec) or ""
            for run in self.plan.runs
        }
        return find_stale_links(self.plan.study_directory, keys_by_link)

    def is_up_to_date(self, study_files: Sequence[str]) -> bool:
        """Return whether the `link` job would change nothing, and no pending run depends on it."""
        last_invocation = read_last_settings(self.plan.study_directory)
        return (
            not self.runs_to_evaluate
            and make_portable(last_invocation.get("settings"))
            == make_portable(self.plan.study.dump_settings())
            and last_invocation.get("study_files") == filter_user_study_files(study_files)
            and all(map(is_linked, self.stored_runs.values()))
            and not any(map(needs_binding, self.stored_runs.values()))
            and not self.find_stale_links()
            and self.store.digest_cache.is_saved
        )

    def _explain_superseded_run(self, link: Path, record: RunRecord) -> str:
        """Return a clause that says why the stored run at `link` is not reused."""
        if run := next((run for run in self.plan.runs if run.spec.link == link), None):
            if run in self.unverified_runs:
                names = infer_dependencies(record, run.spec.learner).unverified_names
                return f"{', '.join(names)} changed after they finished, and other runs are newer"
            return describe_mismatch(record, link, run.spec, self.store.digest_cache)
        previous, current = (
            read_last_settings(self.plan.study_directory).get("settings", {}),
            self.plan.study.dump_settings(),
        )
        if link.parent not in {run.spec.link.parent for run in self.plan.runs}:
            keys = (
                "`models` or `arms`" if previous.get("models") or self._study.models else "`arms`"
            )
            return f"{keys} no longer has the training set {link.parent.name}"
        changed_keys = [
            key for key in _TRIAL_KEYS if previous.get(key, current.get(key)) != current.get(key)
        ]
        reasons = [
            f"`{key}` was {previous[key]} and is now {current.get(key)}" for key in changed_keys
        ]
        return "; ".join(reasons) or f"the trials have changed ({', '.join(_TRIAL_KEYS)})"

    def describe_reuse(self, study_files: Sequence[str] = ()) -> Iterator[str]:
        """Yield lines that count the reused and superseded runs, and say why any is superseded.

        The counts are omitted if there is no such run. A warning comes first if `study_files`
        differ from the files that last used the study directory.
        """
        yield from build_shared_directory_warnings(self.plan.study_directory, study_files)
        reused_attempts = {
            attempt for stored_run in self.stored_runs.values() for attempt in stored_run.copies
        }
        reason_counts = Counter(
            self._explain_superseded_run(link, RunRecord.read(attempt))
            for link, attempt in read_run_links(self.plan.study_directory).items()
            if attempt not in reused_attempts and is_complete_file(attempt / RECORD_FILE)
        )
        if self.stored_runs or reason_counts:
            yield (
                f"Finished runs: {len(self.stored_runs)} reused, {reason_counts.total()} "
                "superseded. "
                f"To train: {len(self.runs_to_train)}."
            )
        yield from (
            f"  {count} superseded because {reason}." for reason, count in reason_counts.items()
        )
        if reason_counts:
            yield (
                "  Superseded runs stay in the store, and are reused if a study matches them. "
                "`clean` deletes them."
            )


def filter_user_study_files(study_files: Sequence[str]) -> list[str]:
    """Return the relative paths of `study_files`, without an installed package's built-in studies.

    The paths of those vary between installations.
    """
    return [
        os.path.relpath(file)
        for file in study_files
        if Path(file).resolve().is_relative_to(Path.cwd())
        or not Path(file).resolve().is_relative_to(ROOT)
    ]


def build_shared_directory_warnings(
    study_directory: Path, study_files: Sequence[str]
) -> Iterator[str]:
    """Yield a warning if files other than `study_files` last used `study_directory`."""
    previous_files = read_last_settings(study_directory).get("study_files")
    if study_files and previous_files and previous_files != filter_user_study_files(study_files):
        yield (
            f"Warning: {study_directory} was last used by {previous_files[-1]}. If that is another "
            "study, set `study` to a different name in each file."
        )
