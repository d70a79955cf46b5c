"""Pool the runs of several bundles, or of one study directory, into the results of one study."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from cnli_study.analysis.lexical import build_lexical_tables
from cnli_study.analysis.preregistration import (
    apply_preregistration,
    build_pending_preregistrations,
)
from cnli_study.analysis.primary import compute_interim_verdict
from cnli_study.analysis.result_tables import save_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.formatting import format_count, join_words
from cnli_study.base.table_files import read_tsv
from cnli_study.bundles.sources import (
    QualifiedRunId,
    Source,
    describe_duplicates,
    map_run_specs,
    match_runs,
    merge_digest_hints,
)
from cnli_study.config.derived import complete_contrasts
from cnli_study.config.schema import Experiment
from cnli_study.config.shorthand import read_figure_style
from cnli_study.config.validation_errors import describe_errors
from cnli_study.domain.audit import StudyAudit, read_study_audit
from cnli_study.domain.preregistration import Preregistration
from cnli_study.domain.runs import RunSpec
from cnli_study.jobs.results import collect_finished_runs, get_training_table_paths
from cnli_study.migration.audits import upgrade_audit
from cnli_study.plan.plan import Plan
from cnli_study.store.digests import DeclaredDigestCache
from cnli_study.store.lookup import Store
from cnli_study.store.preregistrations import merge_preregistrations, read_preregistrations

WarningCallback = Callable[[str], None]
# The settings that change the analysis of existing runs, which `analyse` may override.
ANALYSIS_KEYS = (
    "contrasts", "primary", "margin", "margin_r3", "resamples", "claims", "quote_examples",
    "selection", "trials", "estimator", "looks", "figure_style", "average",
)  # fmt: skip


def _build_study(settings: Json, overrides: Json) -> Experiment:
    """Return the study of `settings` with `overrides`. An invalid one raises `StudyError`."""
    for key in overrides.keys() - ANALYSIS_KEYS:
        raise StudyError(
            f"--config: `analyse` cannot change `{key}`, only {', '.join(ANALYSIS_KEYS)}."
        )
    if "figure_style" in overrides:
        overrides = {
            **overrides,
            "figure_style": read_figure_style(overrides["figure_style"], Path()),
        }
    try:
        study = Experiment.model_validate({**settings, **overrides})
    except ValidationError as error:
        raise StudyError(describe_errors(error, {}, "--config", Experiment)) from error
    if study.looks and "trials" in overrides:
        raise StudyError("--config: `trials` has no effect if `looks` is set. Add `looks=[]`.")
    if "contrasts" in overrides and "primary" not in overrides:
        study.primary = None
    complete_contrasts(study, lambda key: f"--config: `{key}`")
    return study


def _sort_largest_first(sources: Sequence[Source]) -> list[Source]:
    return sorted(sources, key=lambda source: -len(source.plan.runs))


def _merge_settings(sources: Sequence[Source], warn: WarningCallback) -> Json:
    """Return the first source's settings, with the arms, models, contrasts and trials of all."""
    main_source, *additional_sources = sources
    settings = main_source.study.dump_settings()
    for source in additional_sources:
        source_settings = source.study.dump_settings()
        for key in ("arms", "models"):
            existing_names = {entry["name"] for entry in settings.get(key, [])}
            new_entries = [
                entry
                for entry in source_settings.get(key, [])
                if entry["name"] not in existing_names
            ]
            settings[key] = [*settings.get(key, []), *new_entries]
        for entry, source_entry in product(settings["models"], source_settings.get("models", [])):
            # A bundle that records no dependencies adopts another's, which all must then match.
            if entry["model"] == source_entry["model"] and "dependencies" in source_entry:
                entry.setdefault("dependencies", source_entry["dependencies"])
        settings["contrasts"] += source_settings["contrasts"]
        settings["trials"] = max(settings["trials"], source_settings["trials"])
        unmerged_keys = [key for key in ANALYSIS_KEYS if key not in ("trials", "contrasts")]
        if conflicting_keys := [
            key for key in unmerged_keys if settings.get(key) != source_settings.get(key)
        ]:
            warn(
                f"The bundles differ in {', '.join(conflicting_keys)}. The values of "
                f"{main_source.origin} are used."
            )
        if extra_suites := [
            name for name in source.suite_paths if name not in main_source.suite_paths
        ]:
            warn(
                f"{main_source.origin} has no predictions on {join_words(extra_suites)}, so "
                "they are "
                "excluded."
            )
    return settings


def _build_required_specs(
    study: Experiment, sources: Sequence[Source]
) -> dict[QualifiedRunId, RunSpec]:
    """Return the spec of each of the study's runs, as declared by the first source that has it.

    A source's digest hints are keyed by the file names of its own declaration. The suites are
    always those of the pooled study.
    """
    required_specs = map_run_specs(Plan(study, sources[0].directory))
    overrides = {"trials": study.trials, "selection": study.selection, "models": study.models}
    for source in reversed(sources):
        source_specs = map_run_specs(
            Plan(source.study.model_copy(update=overrides), source.directory)
        )
        required_specs |= {
            run_id: replace(spec, suites=required_specs[run_id].suites)
            if source is not sources[0]
            else spec
            for run_id, spec in source_specs.items()
            if run_id in required_specs
        }
    return required_specs


def _check_compatibility(
    sources: Sequence[Source], study: Experiment, warn: WarningCallback
) -> None:
    """Raise `StudyError` for a source with other settings, and warn of duplicate or unused runs."""
    sorted_sources = _sort_largest_first(sources)
    required_specs, seen_names = _build_required_specs(study, sorted_sources), set[str]()
    digest_cache = DeclaredDigestCache(
        sorted_sources[0].directory, merge_digest_hints(sorted_sources)
    )
    for source in sources:
        matches = match_runs(source, required_specs, digest_cache, study.study)
        matched_names = {run_id: {spec.name for spec in specs} for run_id, specs in matches.items()}
        if duplicate_ids := [
            run_id for run_id, names in matched_names.items() if names and names <= seen_names
        ]:
            warn(describe_duplicates(source, duplicate_ids))
        if unused_count := sum(not specs for specs in matches.values()):
            warn(
                f"{source.origin}: excluded {format_count(unused_count, 'run')} of other trials or "
                "subsamples."
            )
        seen_names.update(*matched_names.values())


def _merge_audits(sources: Sequence[Source]) -> StudyAudit:
    """Return the first source's audit, with the training sets, measurements and warnings of all."""
    audit, *additional_audits = (
        upgrade_audit(read_study_audit(source.directory)) for source in sources
    )
    for source_audit in additional_audits:
        new_sets = {
            name: set_audit
            for name, set_audit in source_audit["train_sets"].items()
            if name not in audit["train_sets"]
        }
        audit["train_sets"] |= new_sets
        audit["overlaps"] += [
            overlap for overlap in source_audit["overlaps"] if overlap["train_set"] in new_sets
        ]
        # An audit of an earlier release lacks some keys. An earlier source takes precedence.
        audit = source_audit | audit
        for key in ("leakage", "train_set_details", "pool_overlaps"):
            if key in source_audit:
                audit[key] = source_audit[key] | audit[key]  # type: ignore[operator]
        audit["same_data"] += [
            pair for pair in source_audit["same_data"] if pair not in audit["same_data"]
        ]
        audit["warnings"] = list(dict.fromkeys(audit["warnings"] + source_audit["warnings"]))
    return audit


def _apply_stopping_rule(results: StudyResults) -> StudyResults:
    """Return the results of the first interim analysis that is conclusive or lacks runs.

    This is where the workflow would stop, so later trials are excluded.
    """
    for interim_results in map(results.select_first_trials, results.study.looks[:-1]):
        if (
            interim_results.missing_run_count
            or compute_interim_verdict(interim_results) != "inconclusive"
        ):
            return interim_results
    return results


def _build_results(
    study: Experiment,
    sources: Sequence[Source],
    output_directory: Path,
    preregistrations: list[Preregistration],
) -> StudyResults:
    """Find the runs of `study` in `sources`, and apply its preregistration and stopping rule."""
    planned_runs, main_source = [run.name for run in Plan(study).runs], sources[0]
    store = Store(
        DeclaredDigestCache(main_source.directory, merge_digest_hints(sources)),
        [source.directory for source in sources],
    )
    stored_runs = zip(
        planned_runs, map(store.lookup, _build_required_specs(study, sources).values()), strict=True
    )
    runs, audit = collect_finished_runs(dict(stored_runs)), _merge_audits(sources)
    bundle_names = tuple(source.origin.name for source in sources if source.is_bundle)
    results = StudyResults(
        study,
        planned_runs,
        runs,
        main_source.suite_paths,
        audit,
        output_directory,
        bundle_names=bundle_names,
    )
    return _apply_stopping_rule(apply_preregistration(results, preregistrations))


def pool_sources(
    sources: Sequence[Source], output_directory: Path, overrides: Json, warn: WarningCallback
) -> StudyResults:
    """Return the runs of all `sources` as one study's results, which are partial if any is missing.

    Where settings conflict, the source with the most planned runs takes precedence.

    Args:
        sources: One or more bundles, or a single study directory.
        output_directory: The directory to which the results' tables will be written.
        overrides: New values for keys in `ANALYSIS_KEYS`.
        warn: Called with each warning, such as about duplicate or missing runs.

    Raises:
        StudyError: If the sources are incompatible, an override is invalid, or no run matches.
    """
    if sources[1:] and not all(source.is_bundle for source in sources):
        raise StudyError(
            "Expected bundles, or a single study directory. To pool directories, export them first."
        )
    sorted_sources = _sort_largest_first(sources)
    settings = _merge_settings(sorted_sources, warn)
    if sources[1:]:
        _check_compatibility(sources, _build_study(settings, {}), warn)
    # The smallest source takes precedence, because a larger one with the same runs extends it.
    preregistrations = merge_preregistrations(
        preregistration
        for source in sorted(sources, key=lambda source: len(source.plan.runs))
        for preregistration in read_preregistrations(source.directory)
    )
    original_results = _build_results(
        _build_study(settings, {}), sorted_sources, output_directory, preregistrations
    )
    if overrides or not original_results.missing_run_count:
        # A study that has produced no tables yet is preregistered with its own settings, before any
        # overrides.
        preregistrations = merge_preregistrations(
            [*preregistrations, *build_pending_preregistrations(original_results)]
        )
    results = _build_results(
        _build_study(settings, overrides), sorted_sources, output_directory, preregistrations
    )
    if not results.runs:
        raise StudyError("The sources contain none of the study's runs with these settings.")
    if missing_count := results.missing_run_count:
        warn(
            f"{missing_count} of {len(results.planned_runs)} runs are missing, so the results are "
            "partial."
        )
    return replace(results, study=results.study.model_copy(update={"partial": bool(missing_count)}))


def _collect_lexical_tables(
    sources: Sequence[Source], study: Experiment
) -> dict[str, pd.DataFrame]:
    """Compute `ngrams` and `words` from a directory's training sets, or merge those of bundles."""
    if not sources[0].is_bundle:
        table_paths = get_training_table_paths(Plan(study, sources[0].directory))
        return build_lexical_tables(
            {key: path for key, path in table_paths.items() if path.exists()}, study.task
        )
    merged_tables = {}
    for name in ("ngrams", "words"):
        pending_sets, source_tables = {train_set.name for train_set in Plan(study).train_sets}, []
        for source in _sort_largest_first(sources):
            table = read_tsv(source.directory / "tables" / f"{name}.tsv")
            source_tables.append(table[table["train_set"].isin(pending_sets)])
            pending_sets -= {train_set.name for train_set in source.plan.train_sets}
        merged_tables[name] = pd.concat(source_tables)
    return merged_tables


def write_lexical_tables(sources: Sequence[Source], results: StudyResults) -> None:
    """Write ngrams.tsv and words.tsv, for the training sets up to the last interim analysis."""
    study = results.study
    full_size_study = study.model_copy(update={"trials": max(study.looks, default=study.trials)})
    for name, table in _collect_lexical_tables(sources, full_size_study).items():
        save_table(results, name, table)
