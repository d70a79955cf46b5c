"""The jobs that precede training and result tables: the rules `stamp`, `audit` and `link`."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json, read_json, write_latest_json
from cnli_study.config.load import load_study
from cnli_study.config.schema import Experiment, Study
from cnli_study.migration.directories import open_study
from cnli_study.plan.plan import Plan
from cnli_study.plan.resources import ResourceEstimator
from cnli_study.plan.reuse import RunReusePlan, filter_user_study_files, needs_binding
from cnli_study.plan.stamps import get_audit_stamp_path, get_results_stamp_path
from cnli_study.store.dependencies import bind_dependencies
from cnli_study.store.layout import acquire_run_lock, write_last_settings
from cnli_study.store.links import is_linked, materialize_run, unlink_runs
from cnli_study.store.preregistrations import collect_preregistrations, save_preregistrations

log = logging.getLogger(__name__)


def load_plan_from_stamp(stamp: str) -> Plan:
    """Return the plan for the settings in the stamp file at the path `stamp`."""
    return Plan(Experiment.model_validate(read_json(Path(stamp))["settings"]))


def _load_unchanged_study(files: list[str], overrides: Json, stamp: str) -> Study:
    """Load the study, and raise `StudyError` if it no longer hashes to the name of `stamp`."""
    study = load_study([Path(file) for file in files], overrides)
    plan = Plan(study)
    # With `partial`, the stamp also changes when more runs finish, which is harmless.
    if (
        Path(stamp) not in (get_audit_stamp_path(plan), get_results_stamp_path(plan))
        and not study.partial
    ):
        raise StudyError("The study's files changed after it was started. Start it again.")
    return study


def write_stamp(files: list[str], overrides: Json, stamp: str) -> None:
    """Write the settings of the study `files` and `overrides` to the path `stamp`.

    Raises:
        StudyError: If the study's files changed after the workflow started.
    """
    write_latest_json(
        Path(stamp), {"settings": _load_unchanged_study(files, overrides, stamp).dump_settings()}
    )


def audit_data(stamp: str, passed: str) -> None:
    """Audit the study's data, and write the marker file `passed` unless the audit raises."""
    from cnli_study.auditing.study import run_audit_job

    run_audit_job(load_plan_from_stamp(stamp))
    write_latest_json(Path(passed), {})


def _check_contamination(plan: Plan, study: Study) -> None:
    """Stop or warn if a model has seen a suite. The audit job runs before models are fetched."""
    from cnli_study.auditing import design_checks

    sources = ResourceEstimator(plan, study).get_pretrained_sources()
    findings = design_checks.run_design_checks(plan, {}, sources)
    findings = {"contamination": findings.get("contamination", {})}
    design_checks.raise_on_leakage(findings)
    for warning in design_checks.format_design_warnings(findings):
        log.warning("Warning: %s", warning)


def link_runs(files: list[str], overrides: Json, stamp: str, markers: str) -> None:
    """Run the final check before training, and update runs/ to link to the study's runs.

    Reusable runs and their preregistrations are copied from sibling studies, and the digests and
    settings are saved. `markers` is the directory for the job markers of this invocation of the
    workflow. The marker directories of previous invocations are deleted.

    Raises:
        StudyError: If the study's files changed after the workflow started, if a model was trained
            on a suite's corpus, or if truncation hides the edits in a training set.
    """
    study = _load_unchanged_study(files, overrides, stamp)
    reuse_plan = RunReusePlan(plan := open_study(study), study)
    if reuse_plan.runs_to_train:
        _check_contamination(plan, study)
    for run in {run.spec.train: run for run in reuse_plan.runs_to_train}.values():
        from cnli_study.auditing.truncation import check_edit_truncation

        check_edit_truncation(plan, run)
    run_keys = (stored_run.record.key for stored_run in reuse_plan.stored_runs.values())
    save_preregistrations(
        plan.study_directory, collect_preregistrations(plan.study_directory, run_keys)
    )
    for stored_run in reuse_plan.unverified_runs.values():
        # The study's own copy takes precedence in lookups, so a sibling's is left unchanged.
        with acquire_run_lock(plan.study_directory, stored_run.record.key):
            attempt_directory = materialize_run(stored_run, study.keep).directory
            bind_dependencies(attempt_directory, stored_run.run.learner, supersede=True)
    unlink_runs(plan.study_directory, reuse_plan.find_stale_links())
    for stored_run in reuse_plan.stored_runs.values():
        if is_linked(stored_run) and not needs_binding(stored_run):
            continue
        # A locked run is skipped, because the job that holds its lock will link it.
        with (
            suppress(TimeoutError),
            acquire_run_lock(plan.study_directory, stored_run.record.key, 0),
        ):
            current_run = reuse_plan.store.lookup(stored_run.run) or stored_run
            attempt_directory = materialize_run(current_run, study.keep).directory
            bind_dependencies(attempt_directory, stored_run.run.learner)
    reuse_plan.store.digest_cache.save()
    write_last_settings(plan.study_directory, study.dump_settings(), filter_user_study_files(files))
    for stale_directory in {*Path(markers).parent.glob("[0-9a-f]" * 12)} - {Path(markers)}:
        shutil.rmtree(stale_directory, ignore_errors=True)
