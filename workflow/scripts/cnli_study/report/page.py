"""The `report` job: a self-contained HTML page, the conclusion as text, and files for a paper."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from cnli_study.analysis.result_tables import get_primary_endpoint_key, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.files import Json, write_text
from cnli_study.base.package import __version__
from cnli_study.base.redaction import redact_model_source
from cnli_study.config.figure_names import (
    assign_suite_figure_names,
    list_figure_names,
    list_model_figure_names,
    qualify_figure_name,
)
from cnli_study.config.portable import dump_shared_settings
from cnli_study.domain.runs import RECIPE_VERSION
from cnli_study.report import page_tables, table1
from cnli_study.report.caveats import build_check_table, describe_caveats
from cnli_study.report.conclusion import (
    build_conclusion,
    build_exploratory_paragraphs,
    format_research_question,
    load_primary_row,
)
from cnli_study.report.contrast_rows import ContrastRow, build_legend_text, to_display_table
from cnli_study.report.downloads import (
    Download,
    create_download,
    read_download,
    read_embedded_figure,
    read_figure_downloads,
)
from cnli_study.report.html_forest_plot import AxisScale
from cnli_study.report.html_table import build_html_table
from cnli_study.report.methods import build_methods_markdown
from cnli_study.report.next_step import SETTINGS_FILE, recommend_next_step
from cnli_study.report.paper import render_results_tex
from cnli_study.report.placebos import build_placebo_paragraphs
from cnli_study.report.references import build_bibliography
from cnli_study.report.sentences import append_prior_matching_explanation
from cnli_study.report.summary import build_study_summary
from cnli_study.report.titles import (
    describe_checkpoint,
    format_confidence_level,
    format_model_prefix,
    format_row_title,
    get_difference_title,
    get_suite_titles,
    load_rows_by_pair,
    to_report_text,
)
from cnli_study.report.warnings import collect_design_notes, collect_warnings, summarize_limitations

_DOWNLOADABLE_TABLES = (
    "contrasts", "medians", "scores", "runs", "claims", "label_shares", "hyperparameters",
    "inflation", "break_even", "ngrams", "table1", "words", "exploratory", "checks",
)  # fmt: skip
_RUN_COLUMNS = ["train_set", "run", "status", "steps", "selected_step", "truncated", "seconds"]


def _build_provenance(results: StudyResults, runs: pd.DataFrame) -> dict[str, str]:
    """Return the entries of the page's Provenance section, by heading."""

    def join_distinct(values: list[str]) -> str:
        return "; ".join(dict.fromkeys(values))

    records = [run.record for run in results.runs]
    models = [f"{record.model['model']} at {record.model['revision']}" for record in records]
    devices = [f"{record.device}, {record.precision}, {record.forward}" for record in records]
    versions = [
        ", ".join(f"{library} {version}" for library, version in record.versions.items())
        for record in records
    ]
    return {
        "Model": join_distinct(models),
        "Runs": f"{len(runs)}, with {runs['seconds'].sum() / 3600:.2f} hours of training in total",
        "Devices": join_distinct(devices),
        "Trained with": join_distinct(versions) or "the learner's own libraries",
        "Last run finished": re.sub(r"\.\d+", "", max(record.finish_time for record in records)),
        "Reported by": f"cnli-study {__version__}, recipe version {RECIPE_VERSION}",
    }


def _build_model_context(model_results: StudyResults) -> Json:
    """Return the template variables for the sections that the page repeats for each model."""
    study, medians = model_results.study, load_table(model_results, "medians")
    endpoint_key = get_primary_endpoint_key(model_results, medians)
    full_study, model_name = model_results.all_model_results.study, model_results.model_name
    figure_paths = {
        name: model_results.output_directory
        / f"figures/{qualify_figure_name(name, full_study, model_name)}.png"
        for name in list_model_figure_names(study)
    }
    claims = load_table(model_results, "claims")[["text", "status", "evidence"]]
    pairs_by_selection = {
        selection: load_rows_by_pair(model_results, selection) for selection in study.selection
    }
    forest_downloads = (
        read_figure_downloads(figure_paths.pop("contrasts")) if study.contrasts else []
    )
    examples = page_tables.build_disagreement_table(model_results) if study.quote_examples else ()
    return {
        "name": model_results.model_name if model_results.is_one_of_several_models else "",
        "forest_downloads": forest_downloads,
        "figures": {name: read_embedded_figure(path) for name, path in figure_paths.items()},
        "has_learning_curves": model_results.learner_kind.saves_checkpoints,
        "endpoint_title": format_row_title(model_results, endpoint_key),
        "rows_by_pair": pairs_by_selection[study.primary_selection],
        "claims": claims.rename(columns={"text": "claim"}),
        "contrasts": [
            (selection, pair_rows)
            for selection in pairs_by_selection
            for pair_rows in pairs_by_selection[selection]
        ],
        "scores": {
            selection: page_tables.pivot_by_arm(model_results, rows, study.estimator)
            for selection, rows in medians.groupby("selection")
        },
        "inflation": page_tables.pivot_by_arm(
            model_results, load_table(model_results, "inflation"), "inflation", "+"
        ),
        "hyperparameters": page_tables.build_hyperparameter_table(
            model_results, endpoint_key["metric"]
        ),
        "label_shares": page_tables.build_label_share_tables(model_results),
        "break_even": (
            page_tables.build_break_even_table(model_results, endpoint_key["metric"])
            if study.sweep
            else None
        ),
        "disagreements": examples,
        "has_examples": bool(len(examples)),
    }


def _build_data_context(results: StudyResults) -> Json:
    """Return the template variables for the sections that describe the data."""
    audit, displayed_sets = results.audit, page_tables.select_displayed_train_sets(results)
    top_words, negation = page_tables.build_word_tables(results)
    return {
        "omitted_train_set_count": len(results.arms_by_train_set) - len(displayed_sets),
        "table1": table1.compute_mean_type_counts(results)
        .map("{:,.0f}".format)
        .reset_index(allow_duplicates=True),
        "table1_caption": table1.build_caption(results),
        "top_words": top_words,
        "negation": negation,
        "train_set_audit": page_tables.build_audit_table(
            {name: audit["train_sets"][name] for name in displayed_sets}
        ),
        "suite_audit": page_tables.build_audit_table(audit["suites"]),
        "overlaps": pd.DataFrame(
            overlap for overlap in audit["overlaps"] if overlap["train_set"] in displayed_sets
        ),
        "corpora": page_tables.build_corpus_table(results),
    }


def render_template(
    template_name: str,
    *,
    conclusion: str,
    warnings: Iterable[str],
    contrast_rows: list[ContrastRow],
    **context: object,
) -> str:
    """Render a Jinja template of this package to HTML, with autoescaping.

    The named arguments are the variables that every page has. They and `context` are passed as
    globals, so that imported macros can read them.

    Raises:
        jinja2.UndefinedError: The template reads a variable that was not provided.
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "build_html_table": build_html_table,
        "to_display_table": to_display_table,
        "build_legend_text": build_legend_text,
        "describe_caveats": describe_caveats,
        "conclusion": conclusion,
        "warnings": warnings,
        "contrast_rows": contrast_rows,
        **context,
    }
    return environment.get_template(template_name).render()


def _collect_table_downloads(results: StudyResults) -> list[Download]:
    """Return a download for each non-empty result table, and one for the audit."""
    table_names = [name for name in _DOWNLOADABLE_TABLES if len(load_table(results, name))]
    if not results.study.quote_examples:
        table_names = [name for name in table_names if name != "words"]
    audit_download = create_download("audit.json", json.dumps(results.audit, indent=1).encode())
    return [*(read_download(results.get_table_path(name)) for name in table_names), audit_download]


def _redact_records(results: StudyResults) -> StudyResults:
    """Return `results` with no secret or absolute path in the description of any run's learner."""
    runs = [
        replace(run, record=replace(run.record, model=redact_model_source(run.record.model)))
        for run in results.runs
    ]
    return replace(results, runs=runs)


def write_report(results: StudyResults) -> None:
    """Write report.html, answer.txt, config.resolved.yaml and paper/ to the output directory.

    The result tables and the figures must already exist there.
    """
    results = _redact_records(results)
    per_model_results, output_directory = results.scored_model_results, results.output_directory
    warnings = dict.fromkeys(
        warning
        for model_results in per_model_results
        for warning in collect_warnings(model_results)
    )
    design_notes = dict.fromkeys(
        note for model_results in per_model_results for note in collect_design_notes(model_results)
    )
    conclusion, paragraphs = build_conclusion(per_model_results)
    paragraphs += build_exploratory_paragraphs(results)
    for model_results in per_model_results:
        paragraphs += build_placebo_paragraphs(model_results)
    model_contexts = list(map(_build_model_context, per_model_results))
    next_step = recommend_next_step(per_model_results)
    contrast_rows = [
        contrast_row
        for model_context in model_contexts
        for pair_rows in model_context["rows_by_pair"]
        for contrast_row in pair_rows
    ]
    paragraphs = append_prior_matching_explanation(conclusion, paragraphs)

    resolved_settings = dump_shared_settings(results.study, Path.cwd())
    settings_yaml = yaml.safe_dump(
        resolved_settings, sort_keys=False, width=100, allow_unicode=True
    )
    caveats = [
        format_model_prefix(model_results) + caveat
        for model_results in per_model_results
        for pair_rows in load_rows_by_pair(model_results)
        if (caveat := describe_caveats(pair_rows, include_label_bias=True))
    ]
    methods_text = build_methods_markdown(per_model_results, [*caveats, *warnings, *design_notes])
    corpus_credits = filter(None, (corpus.credit for corpus in results.study.corpora))
    text_files = {
        SETTINGS_FILE: settings_yaml,
        "paper/results.tex": render_results_tex(per_model_results),
        "paper/methods.md": methods_text,
        "paper/references.bib": build_bibliography(methods_text, corpus_credits),
    }
    for name, text in text_files.items():
        write_text(output_directory / name, text)
    runs = load_table(results, "runs")
    run_columns = ["model", *_RUN_COLUMNS] if len(results.per_model_results) > 1 else _RUN_COLUMNS
    has_models_figure = "models" in list_figure_names(results.study)
    limitations = summarize_limitations(per_model_results, len(warnings))
    html = render_template(
        "page.html",
        build_html_table=partial(build_html_table, results=results),
        study=results.study,
        confidence_level=format_confidence_level(results),
        difference_title=get_difference_title(results),
        estimator=(results.hypothesis or results.study).estimator,
        suite_titles=get_suite_titles(results),
        figure_names_by_suite=assign_suite_figure_names(results.study),
        describe_checkpoint=partial(describe_checkpoint, results),
        research_question=format_research_question(results),
        conclusion=conclusion,
        paragraphs=paragraphs,
        limitations=limitations,
        next_step=next_step,
        study_summary=build_study_summary(per_model_results),
        warnings=warnings,
        design_notes=design_notes,
        models=model_contexts,
        contrast_rows=contrast_rows,
        check_table=build_check_table(
            load_table(results, "checks"),
            load_primary_row(per_model_results[0]) or contrast_rows[0],
            partial(to_report_text, results),
        )
        if contrast_rows
        else None,
        scale=AxisScale(contrast_rows),
        models_figure_downloads=(
            read_figure_downloads(output_directory / "figures/models.png")
            if has_models_figure
            else []
        ),
        **_build_data_context(results),
        runs=runs[run_columns],
        provenance=_build_provenance(results, runs),
        settings_yaml=settings_yaml,
        files=[read_download(output_directory / name) for name in text_files],
        table_downloads=_collect_table_downloads(results),
    )
    write_text(output_directory / "report.html", html)
    text_lines = [conclusion, *paragraphs, f"Limits: {limitations}", f"Next: {next_step.advice}"]
    text_lines += [f"  {command}" for command in next_step.commands]
    text_lines += [f"Note: {warning}" for warning in warnings]
    write_text(output_directory / "answer.txt", "\n".join(text_lines) + "\n")
