# Reads predictions and data/. Writes tables/.


rule stamp:
    """Record the settings that the audit or the results depend on."""
    input:
        get_stamp_inputs,
    output:
        OUTPUT_DIRECTORY / "stamps/{stage,audit|results}.{digest}.json",
    log:
        OUTPUT_DIRECTORY / "logs/stamp/{stage}.{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=build_stamp_spec,
    shell:
        "{params.job:q} stamp {params.spec:q} --log {log:q}"


rule ngrams:
    """Count n-gram types, and find the words that predict a label."""
    input:
        STAMPS["audit"],
        get_table_inputs(train_set.table for train_set in plan.train_sets),
    output:
        ngrams=OUTPUT_DIRECTORY / "tables/ngrams.tsv",
        words=OUTPUT_DIRECTORY / "tables/words.tsv",
    log:
        OUTPUT_DIRECTORY / "logs/ngrams.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("audit"),
    shell:
        "{params.job:q} ngrams {params.spec:q} --log {log:q}"


checkpoint look:
    """Run an interim analysis of the first trials, which decides whether to train more."""
    input:
        STAMPS["results"],
        lambda wildcards: get_completion_inputs(plan.get_first_runs(int(wildcards.trials))),
        get_table_inputs(plan.suite_tables.values()),
    output:
        STUDY_DIRECTORY / "stamps/look-{trials,[0-9]+}.{digest}.json",
    log:
        STUDY_DIRECTORY / "logs/look/{trials}.{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=build_interim_analysis_spec,
    shell:
        "{params.job:q} look {params.spec:q} --log {log:q}"


rule aggregate:
    """Score every run, and compute each arm's median."""
    input:
        prepare_executor,
        STAMPS["results"],
        require_runs(),
        get_table_inputs(plan.suite_tables.values()),
    output:
        scores=OUTPUT_DIRECTORY / "tables/scores.tsv",
        medians=report(
            OUTPUT_DIRECTORY / "tables/medians.tsv",
            caption="../captions/medians.rst",
            category="Tables",
        ),
        runs=OUTPUT_DIRECTORY / "tables/runs.tsv",
        shares=OUTPUT_DIRECTORY / "tables/label_shares.tsv",
    log:
        OUTPUT_DIRECTORY / "logs/aggregate.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=lambda wildcards, attempt: scale_request(4000, attempt),
        runtime=lambda wildcards, attempt: scale_time_limit(30, attempt),
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} aggregate {params.spec:q} --log {log:q}"


rule contrast:
    """Compute an interval and a verdict for each pair of arms."""
    input:
        prepare_executor,
        STAMPS["results"],
        rules.aggregate.output,
        get_table_inputs(plan.suite_tables.values()),
    output:
        report(
            OUTPUT_DIRECTORY / "tables/contrasts.tsv",
            caption="../captions/contrasts.rst",
            category="Tables",
        ),
        OUTPUT_DIRECTORY / "tables/exploratory.tsv",
        OUTPUT_DIRECTORY / "tables/checks.tsv",
    log:
        OUTPUT_DIRECTORY / "logs/contrast.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=lambda wildcards, attempt: scale_request(4000, attempt),
        runtime=lambda wildcards, attempt: scale_time_limit(30, attempt),
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} contrast {params.spec:q} --log {log:q}"


rule explain:
    """Judge the claims, and measure selection inflation, hyperparameters and cost."""
    input:
        STAMPS["results"],
        rules.aggregate.output,
        rules.contrast.output,
        rules.ngrams.output,
        omit_if_partial([rules.audit.output.findings]),
    output:
        OUTPUT_DIRECTORY / "tables/inflation.tsv",
        OUTPUT_DIRECTORY / "tables/hyperparameters.tsv",
        OUTPUT_DIRECTORY / "tables/break_even.tsv",
        claims=report(
            OUTPUT_DIRECTORY / "tables/claims.tsv",
            caption="../captions/claims.rst",
            category="Tables",
        ),
    log:
        OUTPUT_DIRECTORY / "logs/explain.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} explain {params.spec:q} --log {log:q}"
