"""Implement `cnli-study audit`, which reads one file as a study would and reports on it."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from cnli_study.auditing.findings import NormalizedTable, collect_flagged_rows, describe_table
from cnli_study.base.errors import StudyError
from cnli_study.base.files import Json
from cnli_study.base.formatting import format_count, join_words, pluralize_phrase
from cnli_study.base.table_files import write_tsv
from cnli_study.config import shorthand
from cnli_study.config.corpus import Corpus, CorpusFile
from cnli_study.config.fields import ensure_list, validate_task
from cnli_study.config.load import load_study
from cnli_study.config.validation_errors import describe_errors
from cnli_study.config.yaml_file import parse_overrides
from cnli_study.data.columns import ColumnError
from cnli_study.data.corpus import build_corpus
from cnli_study.data.sampling import exclude_rows
from cnli_study.data.sources import get_source_path
from cnli_study.domain.audit import FileAudit, FileOverlap
from cnli_study.domain.table_metadata import CorpusMetadata
from cnli_study.domain.tasks import TASKS, Task


def parse_mapping(text: str, option: str) -> dict[str, str]:
    """Parse `a=b,c=d`, or the form `{a: b, c: d}` that study files and error messages use.

    Raises:
        StudyError: An item is not a pair. The message names the command-line `option`.
    """
    items = text.strip("{} ").split(",") if text else []
    pairs = [item.split("=" if "=" in item else ":", 1) for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise StudyError(f"{option} takes pairs, as in 'from=to,from=to'; got {text!r}.")
    return {key.strip(): value.strip() for key, value in pairs}


def parse_columns(text: str) -> dict[str, str | None]:
    """Parse the `--columns` mapping. `role=` and `role: null` give None, which ignores a column."""
    mapping = parse_mapping(text, "--columns")
    return {name: None if column in ("", "null") else column for name, column in mapping.items()}


def parse_where(entries: list[str]) -> Json:
    """Parse `--where COLUMN=VALUE` entries into a `where` setting.

    VALUE may be a YAML list or range. The values of a repeated column are merged into one list.

    Raises:
        StudyError: An entry has no "=", or its YAML is invalid.
    """
    conditions: Json = {}
    for entry in entries:
        name, separator, value = (part.strip() for part in entry.partition("="))
        if not separator:
            raise StudyError(
                "--where takes COLUMN=VALUE, as in answer=accept or 'score={min: 3}'; "
                f"got {entry!r}."
            )
        condition = parse_overrides([f"where={value}"])["where"] if value[:1] in "[{" else value
        conditions[name] = (
            [*ensure_list(conditions[name]), *ensure_list(condition)]
            if name in conditions
            else condition
        )
    return conditions


def parse_task(text: str) -> Task:
    """Return the task for a built-in name, a study file's path or `{inputs: [...], labels: [...]}`.

    Raises:
        StudyError: `text` is none of these, or the study file is invalid.
    """
    if text not in TASKS and text.endswith((".yaml", ".yml")):
        return load_study([Path(text)]).task
    try:
        return validate_task(parse_overrides([f"task={text}"])["task"])
    except ValueError as error:
        raise StudyError(f"--task: {error}, or a study file.") from error


def _ensure_local_file(file: CorpusFile, corpus: Corpus) -> Path:
    """Return the local path of `file`, after downloading it to the default cache if necessary."""
    if file.path:
        return Path(file.path)
    from cnli_study.data.fetch import run_download_job  # The import is slow and rarely needed.

    study = load_study()
    path = get_source_path(file, corpus, study.cache)
    if not path.exists():
        run_download_job(
            {
                "file": file.model_dump(),
                "labels": corpus.labels,
                "task": corpus.task.to_json(),
                "mirror": study.mirror,
                "offline": study.offline,
                "output": str(path),
            }
        )
    return path


def _load_corpus(corpus: Corpus) -> tuple[pd.DataFrame, CorpusMetadata]:
    """Return the table and metadata of `corpus`, downloading its files and `seeds` as needed."""
    originals = _load_corpus(corpus.seeds)[0] if corpus.seeds else None
    return build_corpus(
        corpus, [_ensure_local_file(file, corpus) for file in corpus.files], originals
    )


def _is_builtin_corpus(name: str) -> bool:
    """Return whether `name` is a built-in corpus. An existing path takes precedence."""
    return name in shorthand.load_catalogue()["corpora"] and not Path(name).exists()


def _build_corpus_config(name: str, options: Json, task: Task) -> Corpus:
    """Return the validated settings for a path or a built-in corpus, with `options` applied."""
    try:
        entry = {"like" if _is_builtin_corpus(name) else "path": name, **options}
        return Corpus.model_validate(shorthand.expand_corpus(entry, Path(), task))
    except ValidationError as error:
        raise StudyError(describe_errors(error, {}, "Options", Corpus)) from error


def _load_comparison_table(name: str, audited_options: Json, task: Task) -> pd.DataFrame:
    """Read an `--against` file with as many of the audited file's `columns` as apply to it.

    Subsets of the mapping are tried from largest to smallest. If all fail, the first error that
    is not a `ColumnError` is raised, or else the first error.
    """
    columns = audited_options.get("columns", {})
    # Roles do not affect the overlap, and the file may spell them differently.
    ignored_columns = {key: None for key, value in columns.items() if value is None} | {
        "role": None
    }
    required_columns = {
        key: value for key, value in columns.items() if key in (*task.inputs, "label")
    }
    mappings = [
        dict(items)
        for size in (3, 2, 1, 0)
        for items in combinations(required_columns.items(), size)
    ]
    if columns != required_columns:
        mappings.insert(0, columns)
    errors = []
    for mapping in mappings:
        try:
            options = {
                "labels": audited_options.get("labels", {}),
                "columns": mapping | ignored_columns,
            }
            return _load_corpus(
                _build_corpus_config(name, {} if _is_builtin_corpus(name) else options, task)
            )[0]
        except StudyError as error:
            errors.append(error)
    raise next((failure for failure in errors if not isinstance(failure, ColumnError)), errors[0])


def _is_findings_file(path: Path) -> bool:
    """Return whether `path` starts with the header that `audit --rows` writes."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline(1_000).startswith(b"finding\tid\t")
    return False


def _format_overlap_findings(overlaps: Mapping[str, FileOverlap], task: Task) -> list[str]:
    """Return a message for each file that shares examples, or else sentences."""
    return [
        pluralize_phrase(
            overlap["pairs"] or overlap["sentences"],
            f"{task.example_noun if overlap['pairs'] else 'sentence'}[s] [is|are] also in ",
        )
        + name
        for name, overlap in overlaps.items()
        if overlap["pairs"] or overlap["sentences"]
    ]


def audit_file(
    file: str,
    options: Json,
    against: list[str] | dict[str, str],
    task: Task,
    rows_path: Path | None = None,
) -> FileAudit:
    """Return the statistics and findings for one file, as `audit --json` prints them.

    Args:
        file: A path, or the name of a built-in corpus.
        options: Corpus settings, such as `columns` and `seeds`. Empty values are ignored.
        against: Paths or built-in corpora whose overlap with `file` is counted, or a mapping
            from display names to those.
        rows_path: A TSV file to which the rows behind the findings are written.

    Raises:
        StudyError: A file or option is invalid, or `rows_path` would overwrite an input or a file
            that `audit` did not write.
    """
    provided_options = {key: value for key, value in options.items() if value}
    other_files = against if isinstance(against, dict) else {name: name for name in against}
    input_paths = [
        Path(name) for name in (file, provided_options.get("seeds", file), *other_files.values())
    ]
    if rows_path and any(rows_path.resolve() == path.resolve() for path in input_paths):
        raise StudyError(f"--rows: {rows_path} is an input file. Specify another path.")
    if rows_path and rows_path.exists() and not _is_findings_file(rows_path):
        raise StudyError(
            f"--rows: {rows_path} exists, and `audit` did not write it. Specify another path."
        )
    table, metadata = _load_corpus(_build_corpus_config(file, provided_options, task))
    overlaps: dict[str, FileOverlap] = {}
    flagged_tables = [collect_flagged_rows(table, task)] if rows_path else []
    normalized = NormalizedTable(table if against else table[:0], task.inputs)
    for other_name, other_file in other_files.items():
        other = NormalizedTable(
            _load_comparison_table(other_file, provided_options, task), task.inputs
        )
        is_same_data = normalized.sorted_examples == other.sorted_examples
        overlaps[other_name] = {**normalized.count_overlap(other), "same_data": is_same_data}
        if rows_path:
            shared_rows = table.drop(exclude_rows(table, other.table, inputs=task.inputs).index)
            flagged_tables.append(shared_rows.assign(finding=f"also in {other_name}"))
    if rows_path:
        write_tsv(
            rows_path,
            pd.concat(flagged_tables)[["finding", "id", *task.inputs, "label", "group", "role"]],
        )
    audit = describe_table(table, metadata, task)
    audit["findings"] += _format_overlap_findings(overlaps, task)
    return {**audit, "against": overlaps}


def format_audit_summary(audit: FileAudit) -> str:
    """Return the result of `audit_file` as lines of text for the terminal."""

    def format_count_list(counts: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {value:,.0f}" for name, value in counts.items())

    ngram_counts = {f"{order}-grams": type_count for order, type_count in audit["ngrams"].items()}
    lines = [
        f"Rows: {audit['rows']:,} kept, {audit['dropped']:,} dropped, "
        f"in {format_count(audit['groups'], 'group')}",
        f"Labels: {format_count_list(audit['labels'])}",
        f"N-gram types: {format_count_list(ngram_counts)}",
    ]
    if audit["unread_columns"]:
        lines.append(f"Unused columns: {', '.join(audit['unread_columns'])}")
    if audit["links"]:
        lines += [
            f"Originals and edits: {audit['seeds']:,} and {audit['edits']:,}",
            f"Links: {format_count_list(audit['links'])}",
            f"{'Characters' if audit['unspaced'] else 'Words'} changed per edit: "
            f"{format_count_list(audit['edit_size']) or 'no edit is linked'}",
        ]
    if audit["label_change_share"] is not None:
        lines.append(f"Edits that change the label: {audit['label_change_share']:.1%}")
    for other_name, overlap in audit["against"].items():
        overlap_text = "shares " + join_words(
            [format_count(overlap["pairs"], "pair"), format_count(overlap["sentences"], "sentence")]
        )
        lines.append(
            f"Against {other_name}: {'the same data' if overlap['same_data'] else overlap_text}"
        )
    lines.append("Findings:" if audit["findings"] else "Findings: none")
    return "\n".join(lines + [f"- {finding}" for finding in audit["findings"]])
