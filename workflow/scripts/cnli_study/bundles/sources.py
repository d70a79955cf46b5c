"""Sources of runs that were trained elsewhere, and how those runs are matched to a study's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.config.schema import Experiment
from cnli_study.domain.runs import RunSpec
from cnli_study.migration.directories import needs_migration, prepare_readable_directory
from cnli_study.plan.plan import Plan
from cnli_study.store.digests import DeclaredDigestCache, DigestCache
from cnli_study.store.layout import read_last_settings
from cnli_study.store.lookup import Store, StoredRun, describe_mismatch

# The names of a run's model, training set and trial. The model is empty if there is only one.
QualifiedRunId = tuple[str, str, str]


def map_run_specs(plan: Plan) -> dict[QualifiedRunId, RunSpec]:
    """Return the spec of each of the plan's runs by id, in the plan's order."""
    has_several_models = len(plan.models) > 1
    return {
        (run.name.model if has_several_models else "", run.name.train_set, run.name.trial.name): (
            run.spec
        )
        for run in plan.runs
    }


@dataclass(eq=False)
class Source:
    """An opened bundle or study directory."""

    # The path that the user passed.
    origin: Path
    # The directory that contains the source's store, in the current format.
    directory: Path
    study: Experiment
    # The content digests of the study's files, keyed by their declared names. They identify runs
    # without the files.
    digest_hints: dict[str, str]
    suite_paths: dict[str, Path]
    is_bundle: bool

    @cached_property
    def plan(self) -> Plan:
        """The plan of the source's own settings."""
        return Plan(self.study, self.directory)

    @cached_property
    def runs(self) -> dict[QualifiedRunId, StoredRun]:
        """The finished runs, by their ids in the source's own study."""
        store = Store(DeclaredDigestCache(self.directory, self.digest_hints), [self.directory])
        stored_runs = {
            run_id: store.lookup(spec) for run_id, spec in map_run_specs(self.plan).items()
        }
        return {
            run_id: stored_run
            for run_id, stored_run in stored_runs.items()
            if stored_run and not stored_run.pending_targets
        }


def is_study_directory(directory: Path) -> bool:
    """Return whether `directory` has the stored state of a study, in any format."""
    return needs_migration(directory) or bool(read_last_settings(directory))


def find_study_directory(directory: Path) -> Path:
    """Return the only study directory among `directory` and its immediate subdirectories.

    Raises:
        StudyError: If there is none, or more than one.
    """
    candidates = [
        path for path in (directory, *sorted(directory.glob("*/"))) if is_study_directory(path)
    ]
    if len(candidates) != 1:
        names = ", ".join(map(str, candidates)) or "none"
        raise StudyError(
            f"{directory}: expected the directory of one study that has run; found {names}."
        )
    return candidates[0]


def open_study_directory(origin: Path, temporary_directory: Path) -> Source:
    """Open the study in `origin`. An older format is migrated in `temporary_directory`.

    Raises:
        StudyError: If `origin` does not contain exactly one study, or the study has never run.
    """
    directory = prepare_readable_directory(
        find_study_directory(origin).absolute(), temporary_directory
    )
    if not (settings := read_last_settings(directory).get("settings")):
        raise StudyError(f"{origin} has only imported runs. Run its study, or pass the bundles.")
    plan, digest_cache = (
        Plan(Experiment.model_validate(settings), directory),
        DeclaredDigestCache(directory),
    )
    for run in plan.runs:  # This fills `digest_cache`.
        Store(digest_cache, []).has_all_digests(run.spec)
    return Source(
        origin,
        directory,
        plan.study,
        digest_cache.content_digests,
        plan.suite_paths,
        is_bundle=False,
    )


def merge_digest_hints(sources: Sequence[Source]) -> dict[str, str]:
    """Return the digest hints of all `sources`. An earlier source takes precedence."""
    return {
        key: value for source in reversed(sources) for key, value in source.digest_hints.items()
    }


def _is_usable_without_weights(stored_run: StoredRun) -> bool:
    """Return whether the run satisfies its spec using only its stored predictions."""
    return not stored_run.retrain_reason and all(
        target.rule != stored_run.run.primary_selection for target in stored_run.pending_targets
    )


def match_runs(
    source: Source,
    required_specs: Mapping[QualifiedRunId, RunSpec],
    digest_cache: DigestCache,
    study_name: str,
) -> dict[QualifiedRunId, list[RunSpec]]:
    """Return the `required_specs` that each of the source's runs satisfies.

    A run of an additional trial or arm does not imply different settings, and gets an empty list.

    Raises:
        StudyError: If no run matches, or if a run has a required id but satisfies no spec.
    """
    store = Store(digest_cache, [])
    specs_by_key = defaultdict(list)
    for spec in required_specs.values():
        specs_by_key[store.compute_run_key(spec)].append(spec)
    matches = {
        run_id: [
            spec
            for spec in specs_by_key[source_run.record.key]
            if _is_usable_without_weights(replace(source_run, run=spec, digest_cache=digest_cache))
        ]
        for run_id, source_run in source.runs.items()
    }
    mismatch = "" if any(matches.values()) else "none of its runs belongs to the study"
    for run_id, specs in matches.items():
        if run_id in required_specs and not specs:
            source_run = source.runs[run_id]
            mismatch = describe_mismatch(
                source_run.record, source_run.directory, required_specs[run_id], digest_cache
            )
            break
    if mismatch:
        raise StudyError(
            f"{source.origin} was rejected: its settings differ from those of {study_name} "
            f"({mismatch}). Nothing was changed."
        )
    return matches


def describe_duplicates(source: Source, run_ids: list[QualifiedRunId]) -> str:
    """Return a message that counts the source's duplicate runs, and names up to three."""
    names = [source.runs[run_id].run.name for run_id in run_ids]
    examples = ", ".join(names[:3]) + (", ..." if names[3:] else "")
    return (
        f"{source.origin}: {len(names)} already present ({examples}). The first copy of each is "
        "kept."
    )
