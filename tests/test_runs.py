"""Test the fine-tuning and evaluation jobs: selection, resuming, failures and stored outputs."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.common import JOB_COMMAND
from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.base.table_files import read_tsv
from cnli_study.domain.tasks import NLI
from cnli_study.jobs.dispatch import run_job
from cnli_study.model.selection import CheckpointSelector
from cnli_study.model.step import TrainStep
from cnli_study.plan.plan import Plan
from cnli_study.store.layout import acquire_run_lock
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    REPORT_TARGETS,
    TEST,
    load_reuse_plan,
    load_table,
    prepare_study,
    run_study,
)

ONE_ARM = {"arms": [AUGMENTED]}
ALL_RULES = {"selection": ["in_domain", "on_suite", "last"], "select_on": ["test"]}


def read_predictions(run):
    """Return the run's prediction tables by (selection, file name)."""
    return {
        path.parts[-2:]: pd.read_parquet(path) for path in run.spec.link.glob("predictions/*/*")
    }


def assert_identical_runs(actual, expected):
    assert (actual.spec.link / "history.tsv").read_bytes() == (
        expected.spec.link / "history.tsv"
    ).read_bytes()
    assert read_predictions(actual).keys() == read_predictions(expected).keys() != set()
    for key, table in read_predictions(actual).items():
        pd.testing.assert_frame_equal(table, read_predictions(expected)[key], check_exact=True)


def run_reference_study(**settings):
    """Return uninterrupted runs, moved out of results/ so that a later study cannot reuse them."""
    plan = run_study(**settings)
    Path("results").rename("reference")
    return Plan(plan.study, Path("reference/tiny")).runs


class FakeValidator:
    """A `Predictor` of ten rows, whose numbers of correct predictions are given in advance."""

    def __init__(self, correct_counts):
        self.labels = np.zeros(10, int)
        self._correct_counts = iter(correct_counts)

    def compute_logits(self):
        """Return logits that are correct for the next number of rows in `correct_counts`."""
        return np.eye(3)[(np.arange(10) >= next(self._correct_counts)) * 1]


def test_rules_select_earliest_best_and_stop_independently():
    validators = {
        "in_domain": FakeValidator([3, 5, 5, 4, 9, 9]),
        "suite": FakeValidator([1, 2, 3, 4, 4, 4]),
    }
    selector = CheckpointSelector(
        validators, has_last_rule=False, patience=2, metric="accuracy", task=NLI
    )
    classifier = SimpleNamespace(model=torch.nn.Linear(1, 1))
    stop_flags = []
    for step in range(1, 7):
        classifier.model.bias.data.fill_(step)
        selector.validate(classifier, step, 0.0)
        stop_flags.append(selector.should_stop_early)
    assert {rule: best.step for rule, best in selector.best_checkpoints.items()} == {
        "in_domain": 2,
        "suite": 4,
    }
    assert {step: weights["bias"].item() for step, weights in selector.snapshots.items()} == {
        2: 2,
        4: 4,
    }
    assert stop_flags == [False] * 5 + [True]


def test_checkpoints_reproduce_stored_predictions_in_transformers(project):
    (run,) = run_study(**ONE_ARM, **ALL_RULES, keep="all", max_length=22).runs
    record, history = (
        read_json(run.spec.link / "record.json"),
        read_tsv(run.spec.link / "history.tsv"),
    )
    assert history["step"].tolist() == [5, 10, 15, 18]
    assert record["inputs"]["on_suite-test"]["truncated"] > 0
    examples = pd.read_csv("test.tsv", sep="\t")
    for rule, selection in [("in_domain",) * 2, ("on_suite-test", "on_suite"), ("last",) * 2]:
        expected_step = 18 if rule == "last" else history["step"][history[rule].idxmax()]
        assert record["checkpoints"][rule]["step"] == expected_step
        checkpoint = run.spec.link / "checkpoints" / rule
        texts = list(examples["premise"]), list(examples["hypothesis"])
        options = {"padding": True, "truncation": True, "max_length": 22, "return_tensors": "pt"}
        inputs = AutoTokenizer.from_pretrained(checkpoint)(*texts, **options)
        model = AutoModelForSequenceClassification.from_pretrained(checkpoint)
        logits = model(**inputs).logits.detach()
        predictions = read_predictions(run)[selection, "test.parquet"]
        np.testing.assert_allclose(predictions.filter(like="logit_"), logits, atol=1e-5)
        assert list(predictions["prediction"]) == [
            model.config.id2label[index] for index in logits.argmax(1).tolist()
        ]
    on_suite = read_predictions(run)["on_suite", "test.parquet"]
    assert (on_suite["label"] == on_suite["prediction"]).mean() == history["on_suite-test"].max()


def test_additional_rules_do_not_affect_in_domain(project):
    (one_rule_run,) = run_study(**ONE_ARM, selection=["in_domain"], patience=1, epochs=9).runs
    (all_rules_run,) = run_study(**ONE_ARM, **ALL_RULES, patience=1, epochs=9, study="more").runs
    key = ("in_domain", "test.parquet")
    assert read_predictions(one_rule_run)[key].equals(read_predictions(all_rules_run)[key])
    step_counts = [
        read_json(run.spec.link / "record.json")["steps"] for run in (one_rule_run, all_rules_run)
    ]
    assert step_counts[0] < step_counts[1] == 81


@pytest.mark.parametrize(
    ("forward", "precision"),
    [("auto", "bf16"), pytest.param("graph", "fp32", marks=pytest.mark.slow)],
)
def test_resume_matches_uninterrupted_run(project, forward, precision):
    """A run that is killed repeatedly ends with bit-identical history and predictions."""
    settings = {**ONE_ARM, **ALL_RULES, "forward": forward, "precision": precision}
    (reference_run,) = run_reference_study(**settings)
    plan, job_specs = prepare_study(**settings, save_every_seconds=0)
    spec = json.dumps(job_specs.build_run_job_spec(plan.runs[0], threads=1, gpus=0))
    faults = ["step:3", "save:4", "term:11", "step:16", "checkpoint:0"]
    script = Path(__file__).with_name("faulty_job.py")
    process = subprocess.run(
        [sys.executable, script, spec, *faults], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["-9", "-9", "1", "-9", "-9"], process.stderr
    (run,) = run_study(**settings).runs
    assert read_json(run.spec.link / "record.json")["resumed_at"] == [3, 6, 12, 16, 18]
    assert_identical_runs(run, reference_run)
    assert not [
        path for path in run.spec.link.resolve().rglob("*") if path.suffix in (".pt", ".partial")
    ]


def test_job_exit_codes_and_log_lines(project):
    """Evaluating before training fails, and a successful job prints no output from libraries."""
    plan, job_specs = prepare_study(**ONE_ARM)
    spec = json.dumps(job_specs.build_run_job_spec(plan.runs[0], threads=1, gpus=0))
    evaluate_process, finetune_process = (
        subprocess.run(
            [*JOB_COMMAND, rule, spec],
            capture_output=True,
            text=True,
            check=False,
        )
        for rule in ("evaluate", "finetune")
    )
    assert (evaluate_process.returncode, finetune_process.returncode) == (1, 0)
    assert {line.partition(":")[0] for line in finetune_process.stderr.splitlines()} == {
        plan.runs[0].spec.name
    }


def call_before_step(monkeypatch, trigger_step, callback):
    """Patch `TrainStep` so that it calls `callback` before the step `trigger_step`."""
    original_run = TrainStep.run
    monkeypatch.setattr(
        TrainStep,
        "run",
        lambda self, step: (step == trigger_step and callback(), original_run(self, step)),
    )


def test_failed_write_preserves_previous_resume_state(project, monkeypatch):
    (reference_run,) = run_reference_study(**ONE_ARM)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        call_before_step(
            patch, 7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        )
        try:
            with pytest.raises(StudyError, match=r"Could not write .*resume.*free space"):
                run_study(**ONE_ARM, save_every_seconds=0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (run,) = run_study(**ONE_ARM).runs
    assert read_json(run.spec.link / "record.json")["resumed_at"] == [7]
    assert_identical_runs(run, reference_run)


def test_resume_ignores_state_from_other_settings(project, monkeypatch):
    with monkeypatch.context() as patch:
        call_before_step(patch, 4, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(StudyError, match="saved its state at step 5"):
            run_study(**ONE_ARM)
    (run,) = run_study(**ONE_ARM, weight_decay=0.5).runs
    assert read_json(run.spec.link / "record.json")["resumed_at"] == []


def test_run_lock_is_exclusive_and_job_idempotent(project):
    plan, job_specs = prepare_study(**ONE_ARM)
    (run,) = plan.runs
    key = load_reuse_plan().store.compute_run_key(run.spec)
    with acquire_run_lock(plan.study_directory, key), pytest.raises(TimeoutError):
        acquire_run_lock(plan.study_directory, key, timeout_seconds=0).__enter__()
    modification_times = []
    for _ in range(2):
        run_job("finetune", job_specs.build_run_job_spec(run, threads=1, gpus=0))
        modification_times.append((run.spec.link / "record.json").stat().st_mtime_ns)
    assert modification_times[0] == modification_times[1]


def test_out_of_memory_error_suggests_micro_batch(project, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(
        "cnli_study.model.classifier.Classifier.compute_logits", raise_out_of_memory
    )
    with pytest.raises(StudyError, match="micro_batch: 5"):
        run_study(**ONE_ARM)


@pytest.mark.parametrize(("lr", "status"), [(1e-2, "ok"), (3.0, "collapsed"), (1e30, "diverged")])
def test_failed_runs_are_counted_and_flagged(project, lr, status):
    plan = run_study(
        arms=[{**CONTROL, "size": 200}], learning_rates=[lr], epochs=12, selection=["last"]
    )
    assert load_table(plan, "runs")["status"].tolist() == [status]
    assert set(load_table(plan, "medians")["runs"]) == {1}


@pytest.mark.parametrize(
    ("keep", "expected_checkpoints", "expected_selections", "is_retrained"),
    [
        ("all", {"in_domain", "last"}, {"in_domain", "last"}, False),
        ("in_domain", {"in_domain"}, {"in_domain"}, False),
        ("none", set(), {"in_domain", "last"}, True),
    ],
)
def test_new_suite_is_scored_with_retained_checkpoints(
    project, keep, expected_checkpoints, expected_selections, is_retrained
):
    (run,) = run_study(**ONE_ARM, keep=keep).runs
    link_names = {path.name for path in run.spec.link.glob("checkpoints/*") if path.is_symlink()}
    assert link_names == expected_checkpoints
    assert len(list(run.spec.link.glob("checkpoints/step-*"))) <= len(expected_checkpoints)
    plan = run_study(**ONE_ARM, keep=keep, suites=[TEST, OTHER])
    medians = load_table(plan, "medians")
    assert set(filter_rows(medians, suite="other")["selection"]) == expected_selections
    assert set(filter_rows(medians, suite="test")["selection"]) == {"in_domain", "last"}
    assert len(list(plan.study_directory.glob("store/*/*/record.json"))) == 1 + is_retrained


def test_selection_missing_from_some_runs_is_omitted(project):
    run_study(**ONE_ARM)
    medians = load_table(run_study(**ONE_ARM, suites=[TEST, OTHER], trials=2), "medians")
    assert filter_rows(medians, suite="other")[["selection", "runs"]].to_numpy().tolist() == [
        ["in_domain", 2]
    ]


def test_changed_suite_leaves_no_stale_predictions(project):
    run_study(**ONE_ARM)
    pd.read_csv("test.tsv", sep="\t").head(50).to_csv("test.tsv", sep="\t", index=False)
    (run,) = run_study(**ONE_ARM).runs
    assert {key: len(table) for key, table in read_predictions(run).items()} == {
        ("in_domain", "test.parquet"): 50
    }


def test_control_arms_train_on_expected_data(project):
    arms = [
        AUGMENTED,
        CONTROL,
        {**AUGMENTED, "name": "long", "subset": "seeds", "steps_like": "aug"},
        {**CONTROL, "name": "rows", "unit": "row"},
        {**AUGMENTED, "name": "premises", "subset": "premise_edits"},
        {**AUGMENTED, "name": "hypotheses", "subset": "hypothesis_edits"},
        {**AUGMENTED, "name": "blind", "input": "hypothesis"},
    ]
    sweep = {"arm": "aug", "baseline": "plain", "fractions": [0.5]}
    plan = run_study(arms=arms, sweep=sweep, selection=["last"], targets=REPORT_TARGETS)
    runs = load_table(plan, "runs").set_index("arm")[["train_rows", "steps"]]
    assert runs.T.to_dict("list") == {
        **{name: [90, 18] for name in ("aug", "plain", "rows", "blind")},
        **{name: [54, 18] for name in ("premises", "hypotheses")},
        **{name: [45, 9] for name in ("aug_50pct", "plain_50pct")},
        "long": [18, 18],
    }
    tables = {
        train_set.name: pd.read_parquet(plan.get_table_path(train_set.table))
        for train_set in plan.train_sets
    }
    assert set(tables["premises"]["edited_side"]) == {"", "premise"}
    assert set(tables["aug_50pct"]["id"]) < set(tables["aug"]["id"])
    assert tables["rows-0"]["group"].nunique() > tables["plain-0"]["group"].nunique()
    hypothesis_only_logits = read_predictions(plan.runs[6])["last", "test.parquet"]["logit_neutral"]
    logits_by_hypothesis = hypothesis_only_logits.groupby(
        pd.read_csv("test.tsv", sep="\t")["hypothesis"]
    )
    assert (logits_by_hypothesis.size().max() > 1, logits_by_hypothesis.nunique().max()) == (
        True,
        1,
    )
    break_even = load_table(plan, "break_even")
    assert break_even[["seeds", "edits"]].to_numpy().tolist() == [[9, 36], [18, 72]]
    assert (plan.output_directory / "figures/sweep.pdf").exists()


def test_seed_offset_causes_no_significant_difference(project):
    plan = run_study(arms=[AUGMENTED, {**AUGMENTED, "name": "again", "seed_offset": 1}], trials=4)
    scores = filter_rows(load_table(plan, "scores"), slice="all", selection="last")
    assert scores["seed"].is_unique
    assert scores["value"].nunique() > 1
    assert set(load_table(plan, "contrasts")["verdict"]) <= {"inconclusive", "equivalent"}


def test_explicit_precision_reuses_auto_precision_run(project, take_step_count):
    (run,) = run_study(**ONE_ARM, precision="auto").runs
    take_step_count()
    run_study(**ONE_ARM, precision=read_json(run.spec.link / "record.json")["precision"])
    assert take_step_count() == 0
