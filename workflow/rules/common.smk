# Reads the study's files. Defines the plan and the helpers that every rule uses.

import atexit
import sys
import uuid
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from snakemake.settings.types import DeploymentMethod

ROOT = Path(str(workflow.current_basedir)).parents[1]
sys.path.insert(0, str(ROOT / "workflow" / "scripts"))

from cnli_study.base import machine
from cnli_study.base.errors import StudyError
from cnli_study.config.figure_names import list_figure_names
from cnli_study.config.load import load_study
from cnli_study.jobs.fork_server import start_fork_server
from cnli_study.jobs.spec_argument import format_spec_argument
from cnli_study.migration.directories import open_study
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.interim_analyses import describe_interim_status, should_stop
from cnli_study.plan.outputs import format_closing_message, check_output_conflicts
from cnli_study.plan.plan import Plan
from cnli_study.plan.reuse import RunReusePlan
from cnli_study.plan.resources import ResourceEstimator
from cnli_study.plan.scheduler_timers import coalesce_scheduler_timers
from cnli_study.plan.stamps import (
    get_audit_passed_path,
    get_audit_stamp_path,
    get_interim_verdict_paths,
    get_results_stamp_path,
)
from cnli_study.plan.warnings import collect_startup_warnings
from cnli_study.store.layout import SETTINGS_FILE, acquire_study_lock

IS_STANDALONE = Path(workflow.basedir).resolve() == ROOT.resolve()
if IS_STANDALONE:
    # Snakemake's merged `config` does not record which file set each key, and relative paths are
    # resolved against that file.
    CONFIG_SOURCES = {
        "files": [str(file) for file in workflow.config_settings.configfiles],
        "overrides": dict(workflow.config_settings.config or {}),
    }
else:
    # Another workflow uses this one, as a module or by `include`.
    CONFIG_SOURCES = {"files": [], "overrides": dict(config.get("cnli_study", config))}
    if workflow.modifier.path_modifier.modify("results") != "results":
        sys.exit("Error: cnli-study cannot use a module `prefix`. Name its directory with `study`.")
try:
    study = load_study(**CONFIG_SOURCES)
    # A cluster job receives its target from the main process, and looks up its own run.
    plan = open_study(study) if workflow.is_main_process else Plan(study)
    reuse_plan = (
        RunReusePlan(plan, study) if workflow.is_main_process and not study.partial else None
    )
    for line in reuse_plan.describe_reuse(CONFIG_SOURCES["files"]) if reuse_plan else []:
        print(line, file=sys.stderr)
    are_links_current = not reuse_plan or reuse_plan.is_up_to_date(CONFIG_SOURCES["files"])
    finished_runs = RunReusePlan(plan, study).finished_runs if study.partial else []
except StudyError as error:
    sys.exit(f"Error: {error}")

STUDY_DIRECTORY, OUTPUT_DIRECTORY = plan.study_directory, plan.output_directory
STAMPS = {
    "audit": get_audit_stamp_path(plan),
    "results": get_results_stamp_path(plan, finished_runs),
}
AUDIT_MARKER = get_audit_passed_path(plan)
INTERIM_VERDICT_PATHS = get_interim_verdict_paths(plan)
if INTERIM_VERDICT_PATHS and reuse_plan:
    print(describe_interim_status(plan, INTERIM_VERDICT_PATHS), file=sys.stderr)
job_specs = JobSpecs(plan, study)
resource_estimator = ResourceEstimator(plan, study)

# The store is not a rule output, because Snakemake deletes the outputs of a failed job. Instead, an
# empty marker file represents each pending job. Marker paths contain an id that is unique to this
# invocation, so the markers of earlier invocations have no effect.
INVOCATION_ID = uuid.uuid4().hex[:12]
MARKER_DIRECTORY = STUDY_DIRECTORY / "stamps/jobs"
LINK_MARKERS = [] if are_links_current else [str(MARKER_DIRECTORY / INVOCATION_ID / "linked")]

CONDA_ENVIRONMENT = str(ROOT / "envs" / "environment.yaml")
USES_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
JOB_COMMAND = [
    "python" if USES_CONDA else sys.executable,
    "-S",
    str(ROOT / "workflow" / "scripts" / "job.py"),
]


wildcard_constraints:
    digest="[0-9a-f]{12}",
    name="[0-9a-f]{12}[^/]*",
    train_set="[^/]+",
    run="[^/]+",
    start="[0-9a-f]{12}",


def make_input_function(build_job):
    """Return an input function for the job that `build_job` builds from the wildcards.

    Outputs are content-addressed, so the modification times of the inputs are ignored.
    """
    return lambda wildcards: [
        ancient(path) for path in build_job(**wildcards).get_required_inputs()
    ]


def make_spec_function(build_job):
    """Return a params function for the JSON spec of the job that `build_job` builds."""
    return lambda wildcards: format_spec_argument(build_job(**wildcards).spec, sort_keys=True)


def get_planned_run(wildcards):
    """Return the run that the wildcards `train_set` and `run` identify."""
    return job_specs.get_run(wildcards.train_set, wildcards.run)


def build_run_spec(wildcards, threads, resources):
    """Return the JSON spec of a `finetune` or `evaluate` job, with its threads and device.

    Snakemake calls this again when the job is ready, and by then the models' sizes are known.
    """
    is_cluster = is_cluster_execution()
    spec = job_specs.build_run_job_spec(
        get_planned_run(wildcards),
        threads,
        resources.gpu or is_cluster,
        1 if is_cluster else resource_estimator.resolve_jobs_per_gpu(),
    )
    return format_spec_argument(spec, sort_keys=True)


def get_marker_path(run, stage):
    """Return the path of the marker for `run`, where `stage` is "trained" or "evaluated"."""
    return str(MARKER_DIRECTORY / INVOCATION_ID / f"{run.spec.name}.{stage}")


def get_run_inputs(wildcards):
    """Return the inputs of a run's jobs. A cluster job or a partial analysis declares none."""
    paths = [*get_planned_run(wildcards).spec.inputs, AUDIT_MARKER, *LINK_MARKERS]
    return [ancient(str(path)) for path in paths] if reuse_plan else []


def get_pending_training_marker(wildcards):
    """Return the run's `trained` marker in a list if it needs training, or else an empty list."""
    run = get_planned_run(wildcards)
    return (
        [get_marker_path(run, "trained")]
        if reuse_plan and run not in reuse_plan.stored_runs
        else []
    )


def get_link_inputs(wildcards):
    """Return the trigger file and, if any run is pending, all tokenized tables.

    With those tables, `link` can compute the key of every run. Finished runs need neither the
    tables nor the model.
    """
    specs = plan.tokenizations.values() if reuse_plan and reuse_plan.runs_to_evaluate else []
    return [*touch_trigger_file(), *(ancient(spec["output"]) for spec in specs)]


def make_stage_spec_function(stage, **extra_fields):
    """Return a params function for a JSON spec with the stamp of `stage` and `extra_fields`."""
    return lambda wildcards: format_spec_argument({"stamp": str(STAMPS[stage]), **extra_fields})


def build_stamp_spec(wildcards, output):
    """Return the JSON spec of a `stamp` job."""
    return format_spec_argument({**CONFIG_SOURCES, "stamp": output[0]})


def build_link_spec(wildcards, output):
    """Return the JSON spec of a `link` job."""
    paths = {"stamp": str(STAMPS["results"]), "markers": str(Path(output[0]).parent)}
    return format_spec_argument({**CONFIG_SOURCES, **paths})


lock_stack = ExitStack()


@cache
def lock_study_once():
    """Lock the study until this process exits, if jobs will run. Only the first call has an effect.

    This is called while the DAG is built, because only then is it known whether jobs will run. It
    exits if the study is locked, or if a rule would overwrite a file that it did not write.
    """
    if workflow.is_main_process and workflow.executor_plugin and not workflow.dryrun:
        outputs = [
            path
            for rule in workflow.rules
            for path in rule.output
            if Path(path).suffix and "{" not in path
        ]
        try:
            check_output_conflicts(
                plan, [path for path in outputs if Path(path).is_relative_to(OUTPUT_DIRECTORY)]
            )
            lock_stack.enter_context(acquire_study_lock(OUTPUT_DIRECTORY))
        except StudyError as error:
            sys.exit(f"Error: {error}")
        if IS_STANDALONE:
            # The study lock is released after a kill, whereas Snakemake's would need --unlock.
            workflow.persistence.lock = workflow.persistence.noop
            # A user's own learner may fail for only one seed or arm, which must not stop other runs.
            workflow.execution_settings.keep_going |= not all(
                model.kind.uses_pretrained_model for model in plan.models
            )


@cache
def touch_trigger_file():
    """Rewrite the trigger file once per invocation, and return its path in a list.

    Snakemake ignores a missing intermediate file, unless one of its inputs is newer than the target
    and has changed. The trigger file is such an input, whichever table or figure was requested.
    """
    path = Path(".snakemake", f"{study.study}.now")
    path.parent.mkdir(exist_ok=True)
    path.write_text(INVOCATION_ID)
    return [str(path)]


def get_stamp_inputs(wildcards):
    """Acquire the study lock, and return the trigger file as an input if the stamp is missing."""
    lock_study_once()
    return [] if STAMPS[wildcards.stage].exists() else touch_trigger_file()


def get_table_inputs(tables):
    """Return the paths of `tables` as inputs whose modification times are ignored."""
    return omit_if_partial(ancient(str(plan.get_table_path(table))) for table in tables)


def omit_if_partial(paths):
    """Return `paths` as a list, or an empty list for a partial analysis.

    A partial analysis uses only existing files, so it can run while the study is training.
    """
    return [] if study.partial else list(paths)


def get_completion_inputs(runs):
    """Return the paths that represent `runs` being finished and linked.

    A finished run contributes its newest prediction file, and a pending run its marker. Either is
    newer than a stale result table, which is therefore rebuilt.
    """
    if not reuse_plan:
        return []
    paths = LINK_MARKERS.copy() or [str(STUDY_DIRECTORY / SETTINGS_FILE)]
    for run in runs:
        if run in reuse_plan.finished_runs:
            files = reuse_plan.finished_runs[run].predictions.values()
            paths.append(str(max(files, key=lambda file: file.stat().st_mtime)))
        elif plan.get_model(run).kind.saves_checkpoints:
            paths.append(get_marker_path(run, "evaluated"))
        else:  # The learner scores every suite in its training job.
            paths.append(get_marker_path(run, "trained"))
    return paths


def require_runs(part=None):
    """Return an input function for the required runs of `part`, or of the entire study.

    These are all runs or, with `looks`, those up to the first conclusive interim analysis.
    """

    def get_inputs(wildcards):
        part_runs, verdict_paths = set(plan.get_shard_runs(part)), []
        runs = plan.runs
        for trial_count, verdict_path in {} if study.partial else INTERIM_VERDICT_PATHS.items():
            runs = plan.get_first_runs(trial_count)
            # An interim analysis cannot run until the other parts' runs are imported.
            if reuse_plan and set(runs) - reuse_plan.finished_runs.keys() - part_runs:
                break
            checkpoints.look.get(trials=trial_count, digest=verdict_path.name.split(".")[1])
            verdict_paths.append(verdict_path)
            if should_stop(verdict_path):
                break
        return [*verdict_paths, *get_completion_inputs(run for run in runs if run in part_runs)]

    return get_inputs


def build_interim_analysis_spec(wildcards, output):
    """Return the JSON spec of an interim analysis."""
    fields = {"trials": int(wildcards.trials), "output": output[0]}
    return format_spec_argument({"stamp": str(STAMPS["results"]), **fields})


# Runs are ordered by trial, so that partial results include every arm. Priorities are unique, so
# that a restart resumes the interrupted runs instead of starting different ones.
FINETUNE_PRIORITIES = {
    run: len(plan.runs) - index
    for index, run in enumerate(sorted(plan.runs, key=lambda run: run.name.trial_index))
}
EVALUATE_PRIORITY = len(plan.runs) + 1

# Snakemake treats an unregistered resource as unlimited. A profile's limit takes precedence.
# If a model proves larger than assumed here, the surplus jobs wait for a GPU slot in `claim_gpu`.
for resource, limit in {
    "downloads": 1,
    "gpu": resource_estimator.gpu_count * resource_estimator.estimate_jobs_per_gpu(),
}.items():
    if limit and resource not in workflow.global_resources:
        workflow.register_resource(resource, limit)


def check_learner_environments(runs):
    """Exit if one of `runs` is scheduled, and its learner cannot start on this machine."""
    outputs = {str(path) for job in workflow.dag.needrun_jobs() for path in job.output}
    try:
        for run in runs:
            if get_marker_path(run, "trained") in outputs:
                plan.get_model(run).kind.check_environment(run.spec.learner)
    except StudyError as error:
        atexit.unregister(print_conclusion)
        sys.exit(f"Error: {error}")


def print_conclusion():
    """Print the study's conclusion and the path of its report.

    This is an exit handler, because Snakemake skips `onsuccess` when no job needs to run.
    """
    if workflow.executor_plugin and not workflow.dryrun and not study.part:
        print(format_closing_message(plan, STAMPS["results"]), end="", file=sys.stderr)


if workflow.is_main_process and IS_STANDALONE:
    atexit.register(print_conclusion)


onerror:
    atexit.unregister(print_conclusion)


onstart:
    coalesce_scheduler_timers(workflow.scheduler)
    untrained_runs = reuse_plan.runs_to_train if reuse_plan else []
    # Whether jobs run locally is known only at this point.
    if workflow.local_exec:
        workflow.register_resource("_cores", min(workflow.cores, machine.count_cores()))
        # A job in another environment must import that environment's libraries.
        if not workflow.deployment_settings.deployment_method:
            check_learner_environments(untrained_runs)
            server_stack = ExitStack()
            server_stack.enter_context(start_fork_server())
            atexit.register(server_stack.close)
    else:
        limits = dict(workflow.global_resources.unwrapped_items())
        resource_estimator.cluster_gpu_count = (
            limits.get("gpu") or limits.get("_nodes") or len(plan.runs)
        )
    for warning in collect_startup_warnings(
        resource_estimator, is_local=workflow.local_exec, pending_runs=untrained_runs
    ):
        logger.warning(f"Warning: {warning}")
    if untrained_runs:
        from cnli_study.console.power import describe_power

        for line in describe_power(reuse_plan):
            logger.warning(f"Power: {line}")
