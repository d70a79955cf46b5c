# Defines the resources that a job requests from a cluster, and patches the SLURM executor plugin.
# Reads and writes no file.

from snakemake.common.tbdstring import TBDString

from cnli_study.plan.slurm_limits import scale_request, scale_time_limit
from cnli_study.plan.slurm_plugin import patch_slurm_plugin


def is_cluster_execution():
    """Return whether jobs run on a cluster.

    Call this only from an input, params or resource function, because the executor has not been
    chosen yet while the Snakefile is parsed.
    """
    # A dry run replaces the executor, but keeps the `use_threads` setting of a non-local one.
    would_submit = workflow.dryrun and workflow.execution_settings.use_threads
    return workflow.non_local_exec or workflow.remote_exec or would_submit


def make_resource_function(estimate_resource, scale_for_attempt):
    """Return a resource function that scales the estimate for a run's first attempt.

    A cluster dry run shows <TBD> while the model's size is unknown. Snakemake calls the function
    again when the job is ready, and by then the model has been fetched.
    """

    def get_resource(wildcards, attempt):
        run = get_planned_run(wildcards)
        if workflow.dryrun and is_cluster_execution():
            resource_estimator.cluster_gpu_count = 1
            if not resource_estimator.has_parameter_count(run.name.model):
                return TBDString()
        return scale_for_attempt(estimate_resource(run), attempt)

    return get_resource


def get_gpu_count(wildcards):
    """Return the number of GPUs that a job requests, which is 0 or 1.

    On a cluster, the compute nodes may have GPUs even if the submit host has none.
    """
    model = plan.get_model(get_planned_run(wildcards))
    can_use_gpu = study.device != "cpu" and model.kind.uses_gpu(model.entry)
    return int(can_use_gpu and bool(is_cluster_execution() or resource_estimator.gpu_count))


@cache
def patch_executor_once():
    """Patch the SLURM plugin if it is the executor, or exit if its version is not supported."""
    if workflow.executor_plugin and workflow.executor_plugin.name == "slurm":
        import snakemake_executor_plugin_slurm

        try:
            patch_slurm_plugin(
                snakemake_executor_plugin_slurm, workflow.execution_settings.latency_wait
            )
        except StudyError as error:
            sys.exit(f"Error: {error}")


def prepare_executor(wildcards):
    """Patch the executor, and return no inputs. Every rule that is not local lists this function.

    It is an input function because `onstart` runs neither in a module nor with `--no-hooks`.
    """
    patch_executor_once()
    return []
