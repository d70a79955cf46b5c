# Reads the mirror, the network and users' files. Writes model/, data/ and audit.json.


rule download:
    """Fetch one corpus file and verify it."""
    output:
        Path(study.cache) / "{name}",
    log:
        STUDY_DIRECTORY / "logs/download/{name}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        downloads=1,
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_download_job),
    shell:
        "{params.job:q} download {params.spec:q} --log {log:q}"


rule fetch_model:
    """Copy the model and its tokenizer into the study directory, and record the revision."""
    output:
        directory(plan.models[0].directory),
    log:
        STUDY_DIRECTORY / "logs/fetch_model.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_fetch_model_job),
    shell:
        "{params.job:q} fetch_model {params.spec:q} --log {log:q}"


use rule fetch_model as fetch_further_model with:
    output:
        directory(STUDY_DIRECTORY / "model/{digest}"),
    log:
        STUDY_DIRECTORY / "logs/fetch_model.{digest}.log",


ruleorder: fetch_model > fetch_further_model


rule prepare:
    """Read a corpus into the common table format."""
    input:
        make_input_function(job_specs.build_table_job),
    output:
        STUDY_DIRECTORY / "data/corpora/{digest}.parquet",
    log:
        STUDY_DIRECTORY / "logs/prepare/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_table_job),
    shell:
        "{params.job:q} prepare {params.spec:q} --log {log:q}"


rule subsample:
    """Sample one training set from a pool."""
    input:
        make_input_function(job_specs.build_table_job),
    output:
        STUDY_DIRECTORY / "data/subsamples/{digest}.parquet",
    log:
        STUDY_DIRECTORY / "logs/subsample/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_table_job),
    shell:
        "{params.job:q} subsample {params.spec:q} --log {log:q}"


rule derive:
    """Sample, split, filter or perturb a table."""
    input:
        make_input_function(job_specs.build_table_job),
    output:
        STUDY_DIRECTORY / "data/derived/{digest}.parquet",
    log:
        STUDY_DIRECTORY / "logs/derive/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_table_job),
    shell:
        "{params.job:q} derive {params.spec:q} --log {log:q}"


rule tokenize:
    """Tokenise a table, once for all runs."""
    input:
        make_input_function(job_specs.build_tokenize_job),
    output:
        STUDY_DIRECTORY / "data/tokens/{digest}.parquet",
    log:
        STUDY_DIRECTORY / "logs/tokenize/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_spec_function(job_specs.build_tokenize_job),
    shell:
        "{params.job:q} tokenize {params.spec:q} --log {log:q}"


rule audit:
    """Check the data. No training starts until this has passed."""
    input:
        STAMPS["audit"],
        get_table_inputs(plan.used_tables),
    output:
        findings=STUDY_DIRECTORY / "audit.json",
        passed=AUDIT_MARKER,
    log:
        STUDY_DIRECTORY / "logs/audit.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("audit", passed=str(AUDIT_MARKER)),
    shell:
        "{params.job:q} audit {params.spec:q} --log {log:q}"


rule fetch:
    """Run every job that needs the network or precedes training."""
    input:
        rules.audit.output,
        [spec["output"] for spec in plan.tokenizations.values()],
    localrule: True
