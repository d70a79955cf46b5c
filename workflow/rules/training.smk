# Reads data/ and model/. Writes store/ and the symlinks in runs/.
# The declared outputs are marker files that represent those.


rule link:
    """Update the symlinks in runs/, and copy the runs that another study has stored."""
    input:
        AUDIT_MARKER,
        # No command may write a file before the stamp has recorded its dependencies.
        ancient(str(STAMPS["results"])),
        get_link_inputs,
    output:
        touch(MARKER_DIRECTORY / "{start}/linked"),
    log:
        STUDY_DIRECTORY / "logs/link/{start}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=build_link_spec,
    shell:
        "{params.job:q} link {params.spec:q} --log {log:q}"


rule finetune:
    """Train one trial on one training set, tracking every selection rule."""
    input:
        prepare_executor,
        get_run_inputs,
    output:
        touch(MARKER_DIRECTORY / "{start}/{train_set}/{run}.trained"),
    log:
        STUDY_DIRECTORY / "logs/finetune/{train_set}/{run}.{start}.log",
    priority: lambda wildcards: FINETUNE_PRIORITIES[get_planned_run(wildcards)]
    conda:
        CONDA_ENVIRONMENT
    threads: lambda wildcards: resource_estimator.thread_count
    resources:
        gpu=get_gpu_count,
        # `priority` never reaches SLURM. This lets a queued evaluation start before fine-tunes.
        slurm_extra="--nice=100",
        mem_mb=make_resource_function(resource_estimator.estimate_finetune_mb, scale_request),
        runtime=make_resource_function(
            resource_estimator.estimate_finetune_minutes, scale_time_limit
        ),
    params:
        job=JOB_COMMAND,
        spec=build_run_spec,
    shell:
        "{params.job:q} finetune {params.spec:q} --log {log:q}"


rule evaluate:
    """Predict every suite with a run's selected checkpoints. Runs first, to free disk space."""
    input:
        prepare_executor,
        get_run_inputs,
        get_pending_training_marker,
    output:
        touch(MARKER_DIRECTORY / "{start}/{train_set}/{run}.evaluated"),
    log:
        STUDY_DIRECTORY / "logs/evaluate/{train_set}/{run}.{start}.log",
    priority: EVALUATE_PRIORITY
    conda:
        CONDA_ENVIRONMENT
    threads: lambda wildcards: resource_estimator.thread_count
    resources:
        gpu=get_gpu_count,
        mem_mb=make_resource_function(resource_estimator.estimate_evaluation_mb, scale_request),
        runtime=make_resource_function(
            resource_estimator.estimate_evaluation_minutes, scale_time_limit
        ),
    params:
        job=JOB_COMMAND,
        spec=build_run_spec,
    shell:
        "{params.job:q} evaluate {params.spec:q} --log {log:q}"
