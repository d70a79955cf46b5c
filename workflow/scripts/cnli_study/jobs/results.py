"""The jobs that turn finished runs into tables, figures and the report.

In every job, `stamp` is the path of the stamp file that contains the study's settings.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cnli_study.analysis.preregistration import (
    apply_preregistration,
    build_pending_preregistrations,
)
from cnli_study.analysis.result_tables import load_table, save_table
from cnli_study.analysis.study_results import FinishedRun, StudyResults
from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_json
from cnli_study.domain.audit import StudyAudit, read_study_audit
from cnli_study.domain.runs import RunName
from cnli_study.jobs.preflight import load_plan_from_stamp
from cnli_study.plan.interim_analyses import get_current_trial_count
from cnli_study.plan.plan import Plan
from cnli_study.plan.stamps import get_interim_verdict_paths
from cnli_study.store.digests import DigestCache
from cnli_study.store.lookup import Store, StoredRun
from cnli_study.store.preregistrations import collect_preregistrations, share_preregistrations


def collect_finished_runs(stored_runs: Mapping[RunName, StoredRun | None]) -> list[FinishedRun]:
    """Return the runs in `stored_runs` that are trained and have no pending predictions."""
    return [
        FinishedRun(name, run.record, run.directory, run.checkpoints, run.predictions)
        for name, run in stored_runs.items()
        if run and not run.pending_targets
    ]


def build_study_results(
    plan: Plan, stored_runs: Mapping[RunName, StoredRun | None]
) -> StudyResults:
    """Return the results of the finished `stored_runs`, with the audit and any preregistration."""
    is_audited = (plan.study_directory / "audit.json").exists()
    audit: StudyAudit = read_study_audit(plan.study_directory) if is_audited else {}
    planned_names, runs = [run.name for run in plan.runs], collect_finished_runs(stored_runs)
    results = StudyResults(
        plan.study, planned_names, runs, plan.suite_paths, audit, plan.output_directory
    )
    run_keys = (run.record.key for run in runs)
    return apply_preregistration(results, collect_preregistrations(plan.study_directory, run_keys))


def get_training_table_paths(plan: Plan) -> dict[tuple[str, str], Path]:
    """Return the table path of each training set, by arm name and training set name."""
    return {
        (train_set.arm.name, train_set.name): plan.get_table_path(train_set.table)
        for train_set in plan.train_sets
    }


def _load_results(stamp: str, trial_count: int | None = None) -> StudyResults:
    """Load the study's results.

    With `looks`, only the first `trial_count` trials are kept, by default those of the current
    interim analysis.

    Raises:
        StudyError: If runs are missing and the study does not set `partial`.
    """
    plan = load_plan_from_stamp(stamp)
    store = Store(DigestCache(plan.study_directory))
    results = build_study_results(plan, {run.name: store.lookup(run.spec) for run in plan.runs})
    if plan.study.looks:
        results = results.select_first_trials(
            trial_count or get_current_trial_count(get_interim_verdict_paths(plan))
        )
    if results.missing_run_count and not plan.study.partial:
        raise StudyError(
            f"{results.missing_run_count} of the study's runs are not in the store for the "
            "current data and "
            "model. Run the study again, which first reports what must be recomputed."
        )
    return results


def _load_aggregated_results(stamp: str) -> StudyResults:
    """Load the results of only the runs in runs.tsv.

    With `partial`, more runs may have finished since the `aggregate` job wrote that table.
    """
    results = _load_results(stamp)
    aggregated_names = set(
        load_table(results, "runs")[["model", "train_set", "run"]].itertuples(False, None)
    )
    runs = [
        run
        for run in results.runs
        if (run.name.model, run.name.train_set, run.name.trial.name) in aggregated_names
    ]
    return replace(results, runs=runs)


def write_ngram_tables(stamp: str) -> None:
    """Write the tables of n-gram counts and label-predictive words for the training sets."""
    from cnli_study.analysis.lexical import build_lexical_tables

    plan = load_plan_from_stamp(stamp)
    for name, table in build_lexical_tables(
        get_training_table_paths(plan), plan.study.task
    ).items():
        save_table(build_study_results(plan, {}), name, table)


def run_interim_analysis(stamp: str, trials: int, output: str) -> None:
    """Write the primary contrast's verdict on the first `trials` trials to the file `output`."""
    from cnli_study.analysis.primary import compute_interim_verdict

    write_json(
        Path(output),
        {"trials": trials, "verdict": compute_interim_verdict(_load_results(stamp, trials))},
    )


def aggregate_scores(stamp: str) -> None:
    """Score every run, and write the per-run and per-arm tables."""
    from cnli_study.analysis.aggregate import write_scores

    write_scores(_load_results(stamp))


def evaluate_contrasts(stamp: str) -> None:
    """Save the study's preregistration, and write each contrast's interval and verdict."""
    from cnli_study.analysis.contrasts import write_contrasts

    results = _load_aggregated_results(stamp)
    study_directory = load_plan_from_stamp(stamp).study_directory
    preregistrations = collect_preregistrations(
        study_directory, (run.record.key for run in results.runs)
    )
    share_preregistrations(
        study_directory, [*preregistrations, *build_pending_preregistrations(results)]
    )
    write_contrasts(results)


def write_breakdown_tables(stamp: str) -> None:
    """Write the tables of claims, selection inflation, hyperparameter effects and cost."""
    from cnli_study.analysis.breakdowns import write_breakdowns

    write_breakdowns(_load_aggregated_results(stamp))


def render_table1(stamp: str) -> None:
    """Typeset the table of n-gram counts, which does not depend on any run."""
    from cnli_study.report.table1 import write_table1

    write_table1(build_study_results(load_plan_from_stamp(stamp), {}))


def render_figures(stamp: str) -> None:
    """Write every figure of the study."""
    from cnli_study.report.figures import write_figures

    write_figures(_load_aggregated_results(stamp))


def render_report(stamp: str) -> None:
    """Write the report, and the index of the local files that the resolved study refers to."""
    from cnli_study.config.portable import LOCAL_FILES_INDEX, build_local_files_index
    from cnli_study.report.page import write_report

    write_report(results := _load_aggregated_results(stamp))
    write_json(results.output_directory / LOCAL_FILES_INDEX, build_local_files_index(results.study))
