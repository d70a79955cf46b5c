"""Time dry runs, `status`, `export` and `analyse` at the paper's size, on synthetic predictions."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import measure_command, save_results
from cnli_study.base.files import Json, compute_seeded_rank
from cnli_study.base.table_files import write_parquet, write_tsv
from cnli_study.config.corpus import Corpus, SyntheticSpec
from cnli_study.config.load import load_study
from cnli_study.data.corpus import build_corpus
from cnli_study.domain.model_source import ModelSource
from cnli_study.domain.record import HISTORY_FILE, Checkpoint, RunRecord
from cnli_study.domain.runs import RunSpec
from cnli_study.domain.table_metadata import RunInputMetadata
from cnli_study.domain.tasks import NLI
from cnli_study.plan.plan import Plan
from cnli_study.plan.tables import Table
from cnli_study.store.digests import DeclaredDigestCache
from cnli_study.store.layout import generate_attempt_path, get_predictions_path, write_last_settings
from cnli_study.store.links import materialize_run
from cnli_study.store.lookup import Store, compute_input_digests

# Each suite's row count, rows per group, and number of values in each slice column. There are
# 150,000 rows in total.
_SUITE_SHAPES = {
    "mnli": (19_647, 3, {"section": 2, "genre": 10}),
    "stress_rebuilt": (97_249, 3, {"category": 6}),
    "glue_diagnostic": (1_104, 1, dict.fromkeys(["lexical_semantics", "logic"], 2)),
    "hans": (30_000, 1, {"heuristic": 3}),
    "cnli_test": (2_000, 5, {"part": 3}),
}
# The standard deviation of a run's label bias, in logits. Prior matching then changes about an
# eighth of its predictions.
_LABEL_BIAS_STD = 0.4


def _write_table(plan: Plan, table: Table, rows: pd.DataFrame) -> None:
    source: Json = {"corpus": "generated", "dropped": {}, "remarks": [], "links": {}}
    write_parquet(plan.get_table_path(table), rows, {"rows": len(rows), "sources": [source]})


def _generate_rows(row_count: int, seed: int) -> pd.DataFrame:
    corpus = Corpus(synthetic=SyntheticSpec(kind="plain", rows=row_count, seed=seed))
    return build_corpus(corpus, [])[0]


def _generate_suite(plan: Plan, name: str) -> pd.DataFrame:
    row_count, rows_per_group, slice_counts = _SUITE_SHAPES[name]
    group = np.arange(row_count) // rows_per_group
    table = _generate_rows(row_count, seed=7).assign(group=group.astype(str))
    table["label"] = np.random.default_rng(0).choice(NLI.labels, row_count)
    for column in set(plan.study.get_suite(name).slice_columns) - {"label"}:
        table[column] = [f"{column}{value}" for value in group % slice_counts.get(column, 1)]
    return table


def _write_run(run: RunSpec, store: Store, suites: dict[str, pd.DataFrame]) -> None:
    """Store and link a synthetic finished run.

    Its predictions are independent, so they compress worse than a real model's would.
    """
    rng, digest_cache = np.random.default_rng(compute_seeded_rank(run.name)), store.digest_cache
    input_digests = compute_input_digests(run, digest_cache)
    assert input_digests
    attempt_directory = generate_attempt_path(
        digest_cache.study_directory, input_digests.compute_run_key(run.recipe)
    )
    checkpoints = {
        rule: Checkpoint(
            token_file and digest_cache.get_digest("rows", token_file), step=step, score=None
        )
        for step, (rule, token_file) in enumerate(run.rules.items())
    }
    for target in run.targets:
        table = suites[target.suite][["id", "label"]]
        gold = pd.Categorical(table["label"], NLI.labels).codes
        logits = rng.standard_normal((len(table), 3), "f4")
        logits += rng.normal(0, _LABEL_BIAS_STD, 3).astype("f4")
        logits[np.arange(len(table)), gold] += rng.normal(1.4, 0.03)
        predictions = pd.array(NLI.labels, dtype=str).take(logits.argmax(axis=1))
        table = table.assign(
            prediction=predictions, **dict(zip(NLI.logit_columns, logits.T, strict=True))
        )
        step = checkpoints[target.rule].step
        suite_digest = str(digest_cache.get_digest("examples", run.suites[target.suite]))
        metadata = {"step": step, "examples": suite_digest, "finite": True}
        write_parquet(get_predictions_path(attempt_directory, step, suite_digest), table, metadata)
    steps = np.arange(100, 5_300, 100)
    history = {"step": steps, **{name: rng.random(len(steps)) for name in ("loss", *run.rules)}}
    write_tsv(attempt_directory / HISTORY_FILE, pd.DataFrame(history))
    model: ModelSource = {"model": "generated", "revision": "", "nli_head": None}
    inputs: dict[str, RunInputMetadata] = {"train": {"rows": 8_330, "truncated": 0}}
    record = RunRecord(
        input_digests,
        run.recipe,
        model,
        inputs,
        checkpoints,
        int(steps[-1]),
        False,
        device="generated",
        precision="generated",
        forward="generated",
        finish_time="generated",
        execution={},
        threads=1,
        versions={},
        seconds=0,
        resumed_at=[],
    )
    record.write(attempt_directory)
    stored_run = store.lookup(run)
    assert stored_run
    materialize_run(stored_run, "none")


def _write_study() -> None:
    """Write synthetic tables and finished runs for the default study under ./results."""
    plan = Plan(load_study())
    suites = {name: _generate_suite(plan, name) for name in _SUITE_SHAPES}
    for name, rows in suites.items():
        _write_table(plan, plan.suite_tables[name], rows)
    for name, table in plan.selection_tables.items():
        _write_table(plan, table, suites[name].head(500))
    for seed, train_set in enumerate(plan.train_sets):
        _write_table(plan, train_set.table, _generate_rows(8_330, seed))
        _write_table(plan, train_set.validation, _generate_rows(1_000, seed))
    # There are no token files and no model, so digests of their names identify them.
    store = Store(DeclaredDigestCache(plan.study_directory))
    for run in plan.runs:
        _write_run(run.spec, store, suites)
    store.digest_cache.save()
    write_last_settings(plan.study_directory, plan.study.dump_settings(), [])


def _build_metric_commands() -> dict[str, list[str]]:
    """Return the commands that analyse the study with and without AUROC and log loss."""
    suites = [
        {"name": suite.name, "metrics": [*suite.metrics, "auroc", "log_loss"]}
        for suite in load_study().suites
    ]
    export = ["export", "paper", "--config", "allow_leakage=true"]
    return {
        "export": [*export, "-o", "runs.zip"],
        "analyse": ["analyse", "runs.zip", "--out", "out"],
        "export with probabilities": [*export, f"suites={json.dumps(suites)}", "-o", "logits.zip"],
        "analyse with probabilities": ["analyse", "logits.zip", "--out", "logits"],
    }


def main() -> None:
    """Measure each command's time and peak memory, and save them as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metrics", action="store_true", help="time AUROC and log loss instead")
    times_metrics = parser.parse_args().metrics
    commands = {
        "dry run": ["run", "paper", "-n"],
        "dry run after a changed setting": ["run", "paper", "-n", "--config", "epochs=1"],
        "status": ["status", "paper"],
        # The synthetic text comes from a few templates, so it has many near duplicates.
        "export": ["export", "paper", "-o", "runs.zip", "--config", "allow_leakage=true"],
        "analyse": ["analyse", "runs.zip", "--out", "out"],
    }
    commands = _build_metric_commands() if times_metrics else commands
    results: Json = {}
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        # Use a separate process, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_study).result()
        for name, arguments in commands.items():
            results[name] = measure_command(
                [sys.executable, "-m", "cnli_study", *arguments], Path()
            )
            print(name, results[name], flush=True)
        results["bundle_mb"] = round(Path("runs.zip").stat().st_size / 1e6, 1)
    print("bundle", results["bundle_mb"], "MB")
    save_results("analysis-metrics" if times_metrics else "analysis", results)


if __name__ == "__main__":
    main()
