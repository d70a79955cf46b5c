"""`cnli-study export`: write a study's finished runs to a bundle."""

import shutil
import tempfile
from collections.abc import Container
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from cnli_study.analysis.lexical import build_lexical_tables
from cnli_study.analysis.predictions import PRIOR_MATCHED_COLUMN, compute_prior_matched_predictions
from cnli_study.analysis.study_results import read_history
from cnli_study.analysis.suite_overlap import SHARED_GROUP_COLUMN, compute_shared_groups
from cnli_study.auditing.study import audit_study
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.base.files import write_json
from cnli_study.base.redaction import redact_model_source, redact_secrets
from cnli_study.base.table_files import (
    read_column_names,
    read_table,
    read_table_metadata,
    write_parquet,
    write_tsv,
)
from cnli_study.bundles.bundle import check_bundle_destination, pack_bundle
from cnli_study.config.portable import dump_shared_settings
from cnli_study.config.schema import Study
from cnli_study.data.suite_digests import CONTENT_DIGESTS_KEY, compute_content_digests
from cnli_study.domain.audit import read_study_audit
from cnli_study.domain.outputs import encode_labels, read_outputs
from cnli_study.domain.record import HISTORY_FILE, RunRecord
from cnli_study.domain.tasks import Task
from cnli_study.jobs.results import get_training_table_paths
from cnli_study.migration.directories import open_study
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import DryRunDigestCache, materialize_tables
from cnli_study.plan.stamps import get_audit_passed_path
from cnli_study.report.corpus_words import drop_corpus_words
from cnli_study.stats.metrics import MetricInput
from cnli_study.stats.scores import Codes
from cnli_study.store.lookup import Store, StoredRun
from cnli_study.store.preregistrations import collect_preregistrations


def _append_prior_matched_column(table: pa.Table, path: Path, gold: Codes, task: Task) -> pa.Table:
    """Return `table` with the prior-matched predictions of the file `path`, if it has any.

    To keep the bundle small, the column is null where it equals `prediction`.
    """
    if "prediction" not in table.schema.names:
        return table
    outputs = read_outputs(path, task)
    if (prior_matched := compute_prior_matched_predictions(outputs, path, gold, task)) is None:
        return table
    changed_labels = pa.array(task.all_labels).take(
        pa.array(prior_matched, mask=prior_matched == outputs.predictions)
    )
    return table.append_column(PRIOR_MATCHED_COLUMN, changed_labels)


def _build_shared_record(record: RunRecord) -> RunRecord:
    """Return a copy of `record` without secrets or absolute paths, and with the same key."""
    inputs = deepcopy(record.inputs)
    for metadata in inputs.values():
        # A downloaded corpus is titled with the end of its URL, which includes the query.
        for source in metadata.get("sources", []):
            source["corpus"] = redact_secrets(source["corpus"])
    return replace(record, model=redact_model_source(record.model), inputs=inputs, imported=False)


def _write_run(
    stored_run: StoredRun,
    output_directory: Path,
    gold_by_suite: dict[str, Codes],
    logit_suites: Container[str],
) -> None:
    """Write a run's record, history and predictions, with the logits of `logit_suites`."""
    _build_shared_record(stored_run.record).write(output_directory)
    # This raises if the history is truncated.
    read_history(stored_run.directory, stored_run.record)
    shutil.copyfile(stored_run.directory / HISTORY_FILE, output_directory / HISTORY_FILE)
    for (_, selection, suite), path in stored_run.predictions.items():
        metadata, task = read_table_metadata(path), stored_run.run.task
        logit_columns = [
            name
            for name in read_column_names(path)
            if suite in logit_suites and name in task.logit_columns
        ]
        table = read_table(path, [*metadata.get("columns", ["prediction"]), *logit_columns])
        if gold_by_suite:
            table = _append_prior_matched_column(table, path, gold_by_suite[suite], task)
        write_parquet(
            output_directory / f"predictions/{selection}/{suite}.parquet", table, metadata
        )


def _write_study_data(plan: Plan, output_directory: Path, include_text: bool) -> None:
    """Write the audit, the lexical tables and the suites, with corpus text only on request."""
    is_audited = get_audit_passed_path(plan).exists()
    audit = read_study_audit(plan.study_directory) if is_audited else audit_study(StudyTables(plan))
    write_json(output_directory / "audit.json", audit)
    ngrams, words = build_lexical_tables(get_training_table_paths(plan), plan.study.task).values()
    write_tsv(output_directory / "tables/ngrams.tsv", ngrams)
    write_tsv(
        output_directory / "tables/words.tsv",
        words if include_text else drop_corpus_words(words),
    )
    shared_group_ids = compute_shared_groups(plan.study, plan.suite_paths)
    for name, path in plan.suite_paths.items():
        rows = read_table(path).append_column(SHARED_GROUP_COLUMN, pa.array(shared_group_ids[name]))
        digests = compute_content_digests(
            rows.to_pandas(), plan.study.get_suite(name), plan.study.task.inputs
        )
        metadata = {"rows": len(rows), CONTENT_DIGESTS_KEY: digests}
        rows = rows if include_text else rows.drop_columns(list(plan.study.task.inputs))
        if plan.study.task.target and not include_text:  # A free-form target is also text.
            rows = rows.to_pandas().assign(label="")
        write_parquet(output_directory / "suites" / f"{name}.parquet", rows, metadata)


def export_study(
    study: Study, bundle_path: Path, *, include_logits: bool = False, include_text: bool = False
) -> str:
    """Write the finished runs of the study, or of its `part`, and return a summary to print.

    Corpus text needs `include_text`. Logits need `include_logits`, unless a metric reads them.

    Raises:
        StudyError: If `bundle_path` exists and is not a bundle, no run has finished, or the bundle
            would exceed the size limit.
    """
    check_bundle_destination(bundle_path)
    plan = open_study(study)
    store = Store(DryRunDigestCache(plan, study))
    stored_runs = (store.lookup(run.spec) for run in plan.get_shard_runs(study.part))
    finished_runs = [
        stored_run for stored_run in stored_runs if stored_run and not stored_run.pending_targets
    ]
    if not finished_runs:
        raise StudyError(
            f"{plan.study_directory} has no finished run with these settings to export."
        )
    # Resolve the digests of all runs, so that `analyse` can also identify other parts' runs.
    for run in plan.runs:
        store.has_all_digests(run.spec)
    materialize_tables(plan, JobSpecs(plan, study), plan.used_tables)
    gold_by_suite = {
        name: encode_labels(read_table(path, ["label"])["label"], study.task)
        for name, path in plan.suite_paths.items()
        if study.task.labels
    }
    logit_suites = {
        suite.name
        for suite in study.suites
        if include_logits or suite.list_metrics(MetricInput.LOG_PROBABILITIES)
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        for stored_run in finished_runs:
            run_directory = Path(temporary_directory, "runs", stored_run.run.name)
            _write_run(stored_run, run_directory, gold_by_suite, logit_suites)
        _write_study_data(plan, Path(temporary_directory), include_text)
        pack_bundle(
            Path(temporary_directory),
            bundle_path,
            dump_shared_settings(study),
            store.digest_cache.resolved_digests,
            collect_preregistrations(
                plan.study_directory, (stored_run.record.key for stored_run in finished_runs)
            ),
        )
    size_mb = bundle_path.stat().st_size / 1e6
    return (
        f"Wrote {len(finished_runs)} of the study's {len(plan.runs)} runs to {bundle_path} "
        f"({size_mb:.1f} MB)."
    )
