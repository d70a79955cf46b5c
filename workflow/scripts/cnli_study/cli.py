"""The `cnli-study` command. Its imports are lazy, so that --help responds quickly."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from cnli_study.base.errors import StudyError, describe_full_disk
from cnli_study.base.package import __version__
lazy from cnli_study.auditing.file import (
    audit_file,
    parse_columns,
    parse_mapping,
    parse_task,
    parse_where,
)
lazy from cnli_study.auditing.file import format_audit_summary as format_audit_summary
lazy from cnli_study.bundles.analyse import run_analysis as analyse_bundles
lazy from cnli_study.bundles.export import export_study as export_bundle
lazy from cnli_study.bundles.merge import import_runs
lazy from cnli_study.comparing.request import ComparisonRequest, parse_sources, run_comparison
lazy from cnli_study.comparing.summary import format_comparison_summary
lazy from cnli_study.config.load import find_study, load_study
lazy from cnli_study.config.schema import Study
lazy from cnli_study.config.yaml_file import parse_overrides
lazy from cnli_study.console.clean import CleanupPlan
lazy from cnli_study.console.init import write_sample_study
lazy from cnli_study.console.launch import (
    build_snakemake_command,
    extract_config_overrides,
    read_profile_gpu_limit,
    should_monitor_progress,
)
lazy from cnli_study.console.plan import describe_study_plan
lazy from cnli_study.console.run import run_with_progress
lazy from cnli_study.console.status import StatusMonitor

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
StudyArgument = Annotated[
    str, typer.Argument(help="A study file, or a built-in study such as demo or paper.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TaskOption = Annotated[
    str,
    typer.Option(help="nli, nli_two_way, sentiment, a study file, or {inputs: .., labels: ..}."),
]
ConfigOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE...", help="Settings that override the study file."),
]


class _MultiConfigCommand(TyperCommand):
    """A command in which one --config takes all following KEY=VALUE arguments, as in Snakemake."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Insert --config before each additional KEY=VALUE, and then parse the arguments."""
        expanded_arguments: list[str] = []
        for argument in args:
            follows_setting = expanded_arguments[-2:-1] == ["--config"]
            if follows_setting and re.match(r"\w+=", argument):
                expanded_arguments.append("--config")
            expanded_arguments.append(argument)
        return super().parse_args(ctx, expanded_arguments)


def _find_study_file(name: str) -> Path:
    return find_study(name)


def _load_study_with_overrides(name: str, config: list[str] | None) -> Study:
    return load_study([_find_study_file(name)], parse_overrides(config or []))


def _ask_confirmation(question: str) -> bool:
    """Ask a yes-or-no question, and return False if the prompt is aborted."""
    try:
        return typer.confirm(question)
    except typer.Abort:  # The user pressed Ctrl-C, or stdin is at EOF.
        print()
        return False


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _print_json(content: Mapping[str, Any]) -> None:
    """Print `content` as JSON, with null for each top-level NaN."""

    def replace_nan(value: object) -> object:
        return None if isinstance(value, float) and math.isnan(value) else value

    print(json.dumps({key: replace_nan(value) for key, value in content.items()}, indent=2))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cnli-study {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Does augmented data generalise better than the same amount of ordinary data?"""


@app.command("init")
def initialize_study(
    directory: Annotated[
        Path, typer.Argument(help="The output directory, which is created if necessary.")
    ] = Path(),
) -> None:
    """Write a commented study file and sample data to start from."""
    study_file = write_sample_study(directory)
    print(f"Wrote {study_file} and its sample data. Next: cnli-study plan '{study_file}'")


@app.command("plan", cls=_MultiConfigCommand)
def show_plan(
    study: StudyArgument,
    measure: Annotated[
        bool,
        typer.Option(
            help="Benchmark a few steps. This fetches the model, and the suites for your data."
        ),
    ] = True,
    config: ConfigOption = None,
    profile: Annotated[
        str | None, typer.Option(help="A cluster profile, such as slurm, for the disk estimate.")
    ] = None,
) -> None:
    """Estimate a study's runs, steps, downloads, disk usage and duration on this machine."""
    gpu_count = read_profile_gpu_limit(profile) if profile else 0
    _print_lines(
        describe_study_plan(
            _load_study_with_overrides(study, config),
            should_benchmark=measure,
            cluster_gpu_count=gpu_count,
        )
    )


@app.command("run", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run_study(
    study: StudyArgument,
    context: typer.Context,
    part: Annotated[
        str | None,
        typer.Option(metavar="K/N", help="Run only every Nth trial, starting at the Kth."),
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show Snakemake's raw output.")
    ] = False,
) -> None:
    """Run a study into ./results. Other options, such as -n or --profile slurm, go to Snakemake."""
    command = build_snakemake_command(study, list(context.args), part)
    if verbose or not should_monitor_progress(context.args):
        os.execv(sys.executable, command)
    run_with_progress(_find_study_file(study), extract_config_overrides(command), command)


@app.command("status", cls=_MultiConfigCommand)
def show_status(
    study: StudyArgument, as_json: JsonOption = False, config: ConfigOption = None
) -> None:
    """Show a study's progress. This also works while the study is running."""
    status = StatusMonitor(_load_study_with_overrides(study, config)).poll_status()
    if as_json:
        _print_json(status.to_json())
    else:
        _print_lines(status.format_lines())


@app.command("export", cls=_MultiConfigCommand)
def export_runs(
    study: StudyArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The zip file to write.")],
    logits: Annotated[bool, typer.Option("--logits", help="Include the logits.")] = False,
    text: Annotated[bool, typer.Option("--text", help="Include the suites' text.")] = False,
    config: ConfigOption = None,
) -> None:
    """Write a study's finished runs as a bundle, without their weights."""
    print(
        export_bundle(
            _load_study_with_overrides(study, config),
            output,
            include_logits=logits,
            include_text=text,
        )
    )


@app.command("import", cls=_MultiConfigCommand)
def import_bundles(
    study: StudyArgument,
    files: Annotated[list[Path], typer.Argument(help="Bundles, or a study's results directory.")],
    config: ConfigOption = None,
) -> None:
    """Add the runs in bundles to a study, as finished runs."""
    _print_lines(import_runs(_load_study_with_overrides(study, config), files))


@app.command("analyse", cls=_MultiConfigCommand)
def analyse_sources(
    files: Annotated[list[Path], typer.Argument(help="Bundles, or one study's results directory.")],
    out: Annotated[
        Path, typer.Option(help="The output directory for tables, figures and report.html.")
    ],
    config: ConfigOption = None,
) -> None:
    """Build tables, figures and a report from bundles, without corpora, models or a network."""
    _print_lines(analyse_bundles(files, out, parse_overrides(config or [])))


@app.command("clean", cls=_MultiConfigCommand)
def clean_study(
    study: StudyArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without confirmation.")] = False,
    config: ConfigOption = None,
) -> None:
    """List the stored files that a study no longer uses, and delete them on confirmation."""
    cleanup_plan = CleanupPlan(_load_study_with_overrides(study, config))
    _print_lines(cleanup_plan.format_listing([str(_find_study_file(study))]))
    if cleanup_plan.unused_entries and (yes or _ask_confirmation("Delete these permanently?")):
        cleanup_plan.delete_entries()
        print("Deleted.")
    elif cleanup_plan.unused_entries:
        print("Nothing was deleted. --yes deletes without confirmation.")


@app.command("audit")
def audit_data(
    file: Annotated[
        str, typer.Argument(help="A data file, or a directory of shards or from `datasets`.")
    ],
    columns: Annotated[
        str,
        typer.Option(
            help="Column names, as in 'premise=text_a,label=y'. 'role=' ignores that column."
        ),
    ] = "",
    labels: Annotated[
        str, typer.Option(help="A label mapping, as in '0=entailment,1=neutral,2=contradiction'.")
    ] = "",
    roles: Annotated[
        str, typer.Option(help="A mapping for the role column, as in 'human=seed,llm=edit'.")
    ] = "",
    seeds: Annotated[str | None, typer.Option(help="A file of the original examples.")] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(help="Another file or a built-in corpus, to check for overlap."),
    ] = None,
    quoting: Annotated[str | None, typer.Option(help="csv, backslash or none.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="One character, or 'tab'.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of an xlsx workbook.")] = None,
    split: Annotated[
        str | None,
        typer.Option(help="A split in a directory, or a value of a `split` column."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="The file format, if the file name does not imply it.")
    ] = None,
    as_json: JsonOption = False,
    member: Annotated[str | None, typer.Option(help="The file to read from a zip archive.")] = None,
    task: TaskOption = "nli",
    link: Annotated[str | None, typer.Option(help="aligned or first_in_group.")] = None,
    rows: Annotated[
        Path | None, typer.Option(help="A TSV file to which the flagged rows are written.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Keep only the matching rows.")
    ] = None,
) -> None:
    """Summarise a data file, and report its problems."""
    options = {
        "columns": parse_columns(columns),
        "where": parse_where(where or []),
        "labels": parse_mapping(labels, "--labels"),
        "roles": parse_mapping(roles, "--roles"),
        "seeds": seeds,
        "quoting": quoting,
        "delimiter": delimiter,
        "sheet": sheet,
        "split": split,
        "format": format,
        "member": member,
        "link": link,
    }
    audit_result = audit_file(file, options, against or [], parse_task(task), rows)
    if as_json:
        _print_json(audit_result)
    else:
        print(format_audit_summary(audit_result))


@app.command("compare")
def compare_arms(
    sources: Annotated[
        list[str],
        typer.Argument(
            help="A table with the columns arm, run, id, and score or label and prediction. Or "
            "ARM=PATH for each arm's logs from lm-evaluation-harness or Inspect."
        ),
    ],
    arm: Annotated[str, typer.Option(help="The arm to judge.")],
    baseline: Annotated[str, typer.Option(help="The arm to judge it against.")],
    margin: Annotated[
        float | None, typer.Option(help="The equivalence margin, in the units of the score.")
    ] = None,
    metric: Annotated[str, typer.Option(help="Any built-in metric.")] = "accuracy",
    positive: Annotated[
        str | None,
        typer.Option(help="The label that auroc, recall and false_positive_rate are about."),
    ] = None,
    as_json: JsonOption = False,
    columns: Annotated[str, typer.Option(help="Column names, as in 'group=pair_id,label=y'.")] = "",
    labels: Annotated[
        str, typer.Option(help="A mapping for both label columns, as in 'neutral=non_entailment'.")
    ] = "",
    estimator: Literal["median", "mean"] = "mean",
    task: TaskOption = "nli",
    trust_labels: Annotated[
        bool, typer.Option("--trust-labels", help="Skip the check for permuted labels.")
    ] = False,
    score: Annotated[
        list[str] | None,
        typer.Option(
            help="A table's column, or a score in logs. If repeated, each task uses the first "
            "that it has."
        ),
    ] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(help="A suite, task or group to compare. If repeated, the first is primary."),
    ] = None,
    lower_is_better: Annotated[
        bool, typer.Option("--lower-is-better", help="Treat lower scores as better, as for a loss.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="An output directory for tables and a report.")
    ] = None,
) -> None:
    """Compare two arms, using predictions, scores or logs from any code."""
    request = ComparisonRequest(
        arm=arm,
        baseline=baseline,
        metric=metric,
        positive=positive,
        margin=margin,
        estimator=estimator,
        column_mapping=parse_columns(columns),
        label_mapping=parse_mapping(labels, "--labels"),
        task=parse_task(task),
        trust_labels=trust_labels,
        score_names=score or [],
        suite_names=suite or [],
        lower_is_better=lower_is_better,
    )
    result = run_comparison(parse_sources(sources), request, out)
    if as_json:
        _print_json(result)
    else:
        print(
            format_comparison_summary(result) + (f"\nWrote {out / 'report.html'}." if out else "")
        )


def main() -> None:
    """Run the CLI. A StudyError or OSError exits with status 1 and no traceback."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app()
    except StudyError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {describe_full_disk(str(error)) or error}")
