# Reads tables/. Writes Table 1, figures/, report.html and paper/.


rule table1:
    """Typeset the n-gram counts."""
    input:
        STAMPS["results"],
        rules.ngrams.output.ngrams,
    output:
        OUTPUT_DIRECTORY / "tables/table1.tsv",
        OUTPUT_DIRECTORY / "tables/table1.tex",
        report(
            OUTPUT_DIRECTORY / "tables/table1.md",
            caption="../captions/table1.rst",
            category="Tables",
        ),
    log:
        OUTPUT_DIRECTORY / "logs/table1.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} table1 {params.spec:q} --log {log:q}"


rule figures:
    """Render every figure as PNG, PDF and SVG."""
    input:
        STAMPS["results"],
        rules.explain.output,
    output:
        [
            report(
                OUTPUT_DIRECTORY / f"figures/{name}.png",
                caption="../captions/figure.rst",
                category="Figures",
            )
            for name in list_figure_names(study)
        ],
        [
            OUTPUT_DIRECTORY / f"figures/{name}.{extension}"
            for name in list_figure_names(study)
            for extension in ("pdf", "svg")
        ],
    log:
        OUTPUT_DIRECTORY / "logs/figures.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} figures {params.spec:q} --log {log:q}"


rule report:
    """Write report.html, the conclusion, the files for a paper and the resolved config."""
    input:
        STAMPS["results"],
        rules.figures.output,
        rules.table1.output,
        omit_if_partial([rules.audit.output.findings]),
    output:
        report(
            OUTPUT_DIRECTORY / "report.html", caption="../captions/report.rst", category="Report"
        ),
        OUTPUT_DIRECTORY / "config.resolved.yaml",
        OUTPUT_DIRECTORY / "answer.txt",
        OUTPUT_DIRECTORY / "paper/results.tex",
        OUTPUT_DIRECTORY / "paper/methods.md",
        OUTPUT_DIRECTORY / "paper/references.bib",
    log:
        OUTPUT_DIRECTORY / "logs/report.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        job=JOB_COMMAND,
        spec=make_stage_spec_function("results"),
    shell:
        "{params.job:q} report {params.spec:q} --log {log:q}"
