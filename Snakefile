# Does augmented NLI data generalise better than the same amount of ordinary data?
#
# The study is config.yaml, overridden by any --configfile and --config.

from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"
include: "workflow/rules/cluster.smk"
include: "workflow/rules/stopping.smk"
include: "workflow/rules/data.smk"
include: "workflow/rules/training.smk"
include: "workflow/rules/analysis.smk"
include: "workflow/rules/report.smk"


OUTPUT_RULES = ["report", "table1", "figures", "explain", "contrast", "aggregate", "ngrams"]


rule all:
    default_target: True
    input:
        [] if study.part else [getattr(rules, name).output for name in OUTPUT_RULES],
        [AUDIT_MARKER] if study.part else omit_if_partial(STAMPS.values()),
        require_runs(study.part),
    localrule: True
