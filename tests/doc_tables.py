"""Generate the manual's tables from config.yaml, the catalogue and results/reference/.

A generated block lies between `<!-- NAME ARGUMENTS -->` and `<!-- end -->`, and holds the output of
`render_NAME(*ARGUMENTS)`, with hyphens in NAME replaced by underscores. Run this file to rewrite
every block.
"""

import json
import re
from itertools import groupby

import pandas as pd

from cnli_study.analysis.label_bias import get_verdict_value
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_tsv
from cnli_study.config.load import find_study, load_study
from cnli_study.config.shorthand import load_catalogue
from cnli_study.config.yaml_file import read_yaml
from cnli_study.plan.plan import Plan
from cnli_study.report.titles import compose_endpoint_title
from cnli_study.stats.metrics import METRICS
from cnli_study.stats.score_formatting import format_interval, format_value

REFERENCE_DIRECTORY = ROOT / "results/reference"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CPU_BENCHMARKS = ("cpu", "cpu-fp32")
DIRECTIONAL_VERDICTS = ["better", "worse"]


def format_table(header, rows):
    """Return a Markdown table."""
    header_line, *row_lines = ("| " + " | ".join(map(str, row)) + " |" for row in [header, *rows])
    return "\n".join([header_line, "|" + "---|" * len(header), *row_lines])


def read_benchmark(name):
    return json.loads((REFERENCE_DIRECTORY / f"benchmarks/{name}.json").read_text())


def read_result_table(study_name, table_name):
    return read_tsv(REFERENCE_DIRECTORY / study_name / "tables" / f"{table_name}.tsv")


def render_config_keys():
    """Tabulate each top-level key of config.yaml with its default and the comment above it."""
    config_path = ROOT / "config.yaml"
    entries = re.findall(r"^((?:# .*\n)+)(\w+):(.*)", config_path.read_text(), re.MULTILINE)
    assert [key for _, key, _ in entries] == list(read_yaml(config_path))
    rows = [
        (
            f"`{key}`",
            f"`{default.strip().partition('@')[0]}`" if default else "the paper's",
            " ".join(line.removeprefix("# ") for line in comment.splitlines()),
        )
        for comment, key, default in entries
    ]
    return format_table(["Key", "Default", "Meaning"], rows)


def render_corpora():
    """Tabulate the built-in corpora, merging neighbours with the same credit and licence."""
    rows = []
    for attribution, corpora in groupby(
        load_catalogue()["corpora"].items(),
        key=lambda item: (item[1]["credit"], item[1]["licence"]),
    ):
        names, mirror_paths = [], []
        for name, corpus in corpora:
            row_count = sum(int(file.get("rows", 0)) for file in corpus["files"])
            names.append(f"`{name}` ({row_count:,})" if row_count else f"`{name}` (unknown)")
            mirror_paths += [f"`{file['mirror']}`" for file in corpus["files"]]
        rows.append(("<br>".join(names), *attribution, "<br>".join(dict.fromkeys(mirror_paths))))
    return format_table(["Corpus (labelled rows)", "Credit", "Licence", "Mirror paths"], rows)


def render_own_data_study():
    return f"```yaml\n{(ROOT / 'studies/own-data.yaml').read_text()}```"


def format_range(values, number_format=".1%"):
    return f"{min(values):{number_format}} to {max(values):{number_format}}"


def render_simulations():
    """Tabulate the range of each simulated quantity over its scenarios and trial counts."""
    simulations = read_benchmark("coverage")
    label_bias_cells = read_benchmark("lean")["cells"]

    def format_coverage(design):
        cells = simulations[design]
        return format_range([cell[key]["coverage"] for cell in cells for key in ("mean", "median")])

    def format_fields(cells, *keys, number_format=".1%"):
        return format_range([cell[key] for cell in cells for key in keys], number_format)

    families, extensions = simulations["families"], simulations["topping_up"]
    repetitions, sound_studies = simulations["repetitions"][1:], simulations["sound_studies"]
    null_interim_cells = [cell for cell in simulations["looks"] if cell["difference"] == 0]
    false_skill_rates = [cell["false"] for cell in label_bias_cells]
    rows = {
        "Coverage of the 95% interval, one subsample per trial": format_coverage("paired"),
        "Coverage, fixed subsamples": format_coverage("cells"),
        "Coverage, prior-matched or averaged over suites": format_range(
            [rate for cell in label_bias_cells for rate in cell["coverage"].values()]
        ),
        "Coverage, binary scores, ratings and heavy-tailed losses": format_fields(
            read_benchmark("any_score")["cells"], "coverage"
        ),
        "Coverage, AUROC, log loss, error rates and the worst slice": format_range(
            [
                rate
                for cell in read_benchmark("metric_coverage")["cells"]
                for rate in cell["coverage"].values()
            ]
        ),
        "Any false verdict among 75 secondary contrasts with no true difference": (
            f"{format_fields(families, 'adjusted')} "
            f"(unadjusted: {format_fields(families, 'unadjusted')})"
        ),
        "False discovery rate with 0, 10 or 30 precise but negligible differences": format_fields(
            simulations["precise_rows"], "false_discovery_rate"
        ),
        "False verdict with repeated runs or examples": (
            f"{format_fields(repetitions, 'checked')} "
            f"(unchecked: {format_fields(repetitions, 'unchecked')})"
        ),
        "Sound studies that a check blocks": format_fields(sound_studies, "blocked"),
        "Power that the checks cost a sound study": format_range(
            [cell["unchecked"] - cell["checked"] for cell in sound_studies]
        ),
        "False verdict when extending through 3, 5, 8, 12 and 20 trials": (
            f"{format_fields(extensions, 'as_extended')} "
            f"(unadjusted: {format_fields(extensions, 'always_at_95')})"
        ),
        "False verdict in each direction with `looks: [5, 10, 20]`": format_fields(
            null_interim_cells, *DIRECTIONAL_VERDICTS
        ),
        "Pure label bias reported as a prior-matched difference": format_fields(
            false_skill_rates, "primary", "any other row", "one label, levelled"
        ),
        "Power of a study sized for 80% from a 10-trial pilot": format_fields(
            simulations["power"], "power", number_format=".0%"
        ),
        "Runs that the paired design needs for the interval width of the paper's 120": (
            format_fields(simulations["designs"], "per_trial_mean", number_format="d")
        ),
    }
    return format_table(["Quantity", "Range"], rows.items())


def render_speed_summary():
    bf16, fp32 = map(read_benchmark, CPU_BENCHMARKS)
    return (
        f"On 2 CPU cores, roberta-base trains {fp32['train_vs_trainer']:.1f} times as fast as with "
        f"transformers' `Trainer`, or {bf16['train_vs_trainer']:.1f} times on a processor with "
        "bf16 instructions."
    )


def describe_machine(benchmark_result):
    return (
        f"{benchmark_result['cpu']} ({', '.join(benchmark_result['instructions'])}), "
        f"{benchmark_result['threads']} threads, {benchmark_result['date']}"
    )


def render_speed():
    """Tabulate time, speedup and peak memory on both CPUs, followed by each machine's details."""
    rows, machine_notes = [], []
    for benchmark_result in map(read_benchmark, CPU_BENCHMARKS):
        # Each workload has its measurements, its baseline, and the scale and unit of its times.
        workloads = {
            f"Training, batch {batch_size}": (measurements, "trainer", 1, "s/step")
            for batch_size, measurements in benchmark_result["train"].items()
        }
        workloads["Prediction"] = (benchmark_result["predict"], "trainer", 1000, "ms/pair")
        workloads["Sorted prediction"] = (
            benchmark_result["predict_sorted"],
            "sorted",
            1000,
            "ms/pair",
        )
        for title, (measurements, baseline, scale, unit) in workloads.items():
            baselines = [measurements.get(f"{baseline}_{name}") for name in ("fp32", "bf16")]
            speedups = [
                "{median:.2f} ({min:.2f}\u2013{max:.2f})".format(**result["times_ours"])
                if result
                else ""
                for result in baselines
            ]
            duration = f"{scale * measurements['ours']['seconds']['median']:.2f} {unit}"
            memory = f"{measurements['ours']['peak_gb']} ({baselines[0]['peak_gb']})"
            rows.append((f"{title}, {benchmark_result['precision']}", duration, *speedups, memory))
        versions = benchmark_result["versions"]
        machine_notes.append(
            f"- **{benchmark_result['precision']}:** {describe_machine(benchmark_result)}, torch "
            f"{versions['torch']}, transformers {versions['transformers']}. Training reaches "
            f"{benchmark_result['train_share_of_gemm']:.0%} of the best matrix multiplication rate. Job "
            f"overhead is {benchmark_result['job']['overhead_seconds']:.0f} s per run, and the paper's "
            f"study is projected to take {benchmark_result['paper_study_hours']:,.0f} hours."
        )
    header = [
        "Workload",
        "Time",
        "Speedup over fp32 baseline",
        "Over bf16 baseline",
        "Peak GB (fp32 baseline)",
    ]
    return "\n".join([format_table(header, rows), "", *machine_notes])


def render_long_run():
    first, *_, last = read_benchmark("long_run")["stretches"]
    return (
        f"From step {first['step']} to step {last['step']} of one run, memory goes from "
        f"{first['resident_gb']} to {last['resident_gb']} GB. Throughput is {first['share']:.0%} "
        f"of a plain matrix multiplication's at the start, and {last['share']:.0%} at the end "
        "(`python -m benchmarks.long_run`)."
    )


def render_other_models():
    benchmark_result, rows = read_benchmark("models-cpu"), []
    for name, result in benchmark_result["models"].items():
        project, trainer = result["ours"], result[f"trainer_{result['precision']}"]
        seconds = f"{project['seconds']['median']:.1f} ({trainer['seconds']['median']:.1f})"
        memory = f"{project['peak_gb']} ({trainer['peak_gb']})"
        rows.append((name, result["rows"], seconds, result["speed_vs_trainer"], memory))
    header = ["Model", "Batch size", "Seconds/step (`Trainer`)", "Speedup", "Peak GB (`Trainer`)"]
    machine = f"{describe_machine(benchmark_result)}, {benchmark_result['precision']}."
    return f"{format_table(header, rows)}\n\nMeasured on {machine}"


def render_analysis_speed():
    titles = {
        "analysis": "140 runs",
        "reading": "Audit",
        "any_score": "Compare",
        "evaluation_logs": "Compare",
    }
    rows = [
        (f"{title}: {workload}", result["seconds"], result["peak_gb"])
        for benchmark_name, title in titles.items()
        for workload, result in read_benchmark(benchmark_name).items()
        if isinstance(result, dict)
    ]
    bundle_size = f"The bundle of the 140 runs is {read_benchmark('analysis')['bundle_mb']} MB."
    return f"{format_table(['Workload', 'Seconds', 'Peak GB'], rows)}\n\n{bundle_size}"


def render_studies(*study_names):
    rows = []
    for name in study_names:
        plan = Plan(load_study([find_study(name)]))
        link = f"[`{name}`](../results/reference/{name}/report.html)"
        run_count = f"{len(read_result_table(name, 'runs'))}/{len(plan.runs)}"
        rows.append((link, plan.models[0].name, plan.study.epochs, plan.study.trials, run_count))
    return format_table(["Report", "Model", "Epochs", "Trials", "Finished runs"], rows)


def format_difference(row, difference, low, high):
    metric = METRICS[row["metric"]]
    return f"{format_value(difference, metric, '+')} ({format_interval(low, high, metric)})"


def format_verdict(row):
    """Return a contrast's difference, adjusted interval and verdict.

    A dagger marks a verdict that does not survive prior matching.
    """
    values = (
        get_verdict_value(row, key) for key in ("difference", "low_adjusted", "high_adjusted")
    )
    marker = "\u2020" if row["survives_levelling"] == "no" else ""
    return f"{format_difference(row, *values)}, {row['verdict']}{marker}"


def format_prior_matched(row):
    """Return a contrast's prior-matched difference and adjusted interval, if it has them."""
    values = [row[f"levelled_{key}"] for key in ("difference", "low_adjusted", "high_adjusted")]
    return "no logits" if pd.isna(values[0]) else format_difference(row, *values)


def format_endpoint_title(study, row):
    suite_titles = {suite.name: suite.title for suite in study.suites}
    return compose_endpoint_title(
        suite_titles[row["suite"]], row["slice"], METRICS[row["metric"]].title
    )


def load_contrasts(study_name):
    """Return a built-in study and its published contrasts at the primary selection."""
    study = load_study([find_study(study_name)])
    return study, filter_rows(
        read_result_table(study_name, "contrasts"), selection=study.primary_selection
    )


def load_primary_pair(study_name):
    """Return a built-in study and the published contrasts of its primary pair of arms."""
    study, contrasts = load_contrasts(study_name)
    return study, filter_rows(contrasts, arm=study.primary.arm, baseline=study.primary.baseline)


def render_primary_endpoints(*study_names):
    rows = []
    for name in study_names:
        study, contrasts = load_primary_pair(name)
        (row,) = filter_rows(contrasts, suite=study.primary.suite, slice="all").to_dict("records")
        rows.append((f"`{name}`", format_verdict(row), format_prior_matched(row)))
    return format_table(["Study", "Difference", "Prior-matched"], rows)


def render_replication(study_name, replication_name):
    """Tabulate each `better` or `worse` verdict of a study next to its replication's result."""
    study, contrasts = load_primary_pair(study_name)
    _, replication_contrasts = load_primary_pair(replication_name)
    rows = []
    for row in contrasts[contrasts["verdict"].isin(DIRECTIONAL_VERDICTS)].to_dict("records"):
        endpoint_key = {key: row[key] for key in ("suite", "slice", "metric")}
        (replicated,) = filter_rows(replication_contrasts, **endpoint_key).to_dict("records")
        verdicts = format_verdict(row), format_verdict(replicated)
        rows.append(
            (format_endpoint_title(study, row), *verdicts, format_prior_matched(replicated))
        )
    header = [f"`{study_name}`", f"`{replication_name}`", f"`{replication_name}`, prior-matched"]
    return format_table(["Test set", *header], rows)


def render_prior_matching(study_name):
    """Tabulate each `better` or `worse` verdict of the primary pair with its prior-matched result."""
    study, contrasts = load_primary_pair(study_name)
    rows = [
        (format_endpoint_title(study, row), format_verdict(row), format_prior_matched(row))
        for row in contrasts[contrasts["verdict"].isin(DIRECTIONAL_VERDICTS)].to_dict("records")
    ]
    return format_table(["Test set", f"`{study_name}`", "Prior-matched"], rows)


def render_verdicts(study_name, baseline, *arms):
    """Tabulate the verdict of each arm against `baseline` on each whole suite's main metric."""
    study, contrasts = load_contrasts(study_name)
    contrasts = filter_rows(contrasts, baseline=baseline, slice="all").drop_duplicates(
        ["suite", "arm"]
    )
    rows = []
    for _, suite_contrasts in contrasts.groupby("suite", sort=False):
        arm_rows = [filter_rows(suite_contrasts, arm=arm).iloc[0] for arm in arms]
        rows.append((format_endpoint_title(study, arm_rows[0]), *map(format_verdict, arm_rows)))
    return format_table(["Suite", *(study.arm_titles[arm] for arm in arms)], rows)


def render_conclusion(study_name):
    """Return the first sentence of a study's answer.txt, and the scores that support it."""
    conclusion_path = REFERENCE_DIRECTORY / study_name / "answer.txt"
    verdict, scores, *_ = conclusion_path.read_text().splitlines()
    return f"**{verdict}** {scores.partition('). ')[0]})."


def render_claims(study_name):
    rows = read_result_table(study_name, "claims")[["text", "status"]]
    return format_table(["Claim", f"Status in `{study_name}`"], rows.to_numpy())


def regenerate_page(page):
    """Return the text of the Markdown file `page`, with every generated block rendered again."""

    def render_block(match):
        name, *arguments = match[1].split()
        render = globals()[f"render_{name.replace('-', '_')}"]
        return f"<!-- {match[1]} -->\n{render(*arguments)}\n<!-- end -->"

    pattern = r"<!-- ([^\n]*) -->\n.*?<!-- end -->"
    return re.sub(pattern, render_block, page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate_page(page))
