"""The validity checks that run before training, each beside a sound study of the same shape."""

import copy
import random
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml

from cnli_study.auditing.study import audit_study
from cnli_study.auditing.tables import StudyTables
from cnli_study.base.errors import StudyError
from cnli_study.checks.evidence import Design, Evidence
from cnli_study.checks.registry import run_checks
from cnli_study.config.load import find_study, load_study
from cnli_study.plan.job_specs import JobSpecs
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import materialize_tables
from tiny import (
    AUGMENTED,
    CONTROL,
    RUN_TARGETS,
    build_plan,
    load_table,
    run_cli,
    run_study,
    write_study,
)

ARMS = [{"name": name, "train": f"{name}.csv", "validation": "dev.csv"} for name in "ab"]
STUDY = {
    "study": "s",
    "task": "sentiment",
    "offline": True,
    "arms": ARMS,
    "suites": [{"name": "test", "data": "test.csv"}],
    "trials": 3,
}
LEGACY_AUDIT_KEYS = ("train_sets", "suites", "overlaps", "same_data", "warnings")


def generate_rows(count, seed, word_count=12, positive_share=0.5):
    rng = random.Random(seed)
    return [
        (
            " ".join(f"w{rng.randrange(3_000)}" for _ in range(word_count)),
            "positive" if index < positive_share * count else "negative",
        )
        for index in range(count)
    ]


def add_words(rows, copy_count):
    return [(f"x{index} {text}", label) for text, label in rows for index in range(copy_count)]


TEST_ROWS = random.Random(0).sample(generate_rows(400, "test"), 400)


def write_rows(**rows_by_name):
    for name, rows in rows_by_name.items():
        pd.DataFrame(rows, columns=["text", "label"]).to_csv(f"{name}.csv", index=False)


def write_leak(leaked_rows):
    write_rows(a=generate_rows(600 - len(leaked_rows), "a") + leaked_rows)


@pytest.fixture
def sound_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(a=generate_rows(600, "a"), b=generate_rows(600, "b"))
    write_rows(dev=generate_rows(60, "dev"), test=TEST_ROWS)


def write_settings(**changes):
    Path("study.yaml").write_text(yaml.safe_dump(STUDY | changes))
    return Path("study.yaml")


def build_evidence(study):
    """Audit `study`, and return the evidence on its first contrast and suite."""
    plan = Plan(study)
    materialize_tables(plan, JobSpecs(plan, study), plan.used_tables)
    train_sets = {
        arm.name: [train_set.name for train_set in plan.get_train_sets(arm.name)]
        for arm in study.arms
    }
    audit, suites = audit_study(StudyTables(plan)), [study.suites[0].name]
    design = Design(study, audit, train_sets, suites, study.primary_selection, None)
    return Evidence(study.contrasts[0].arm, study.contrasts[0].baseline, design)


def audit_settings(**changes):
    return build_evidence(load_study([write_settings(**changes)]))


def change_design(evidence, **changes):
    return replace(evidence, known_design=replace(evidence.design, **changes))


def collect_findings(evidence):
    """Return the outcome and detail of each blocker and qualifier, by check."""
    return {
        name: tuple(finding)
        for name, finding in run_checks(evidence).items()
        if finding.outcome in ("blocker", "qualifier")
    }


def test_sound_study_passes_and_reports_near_copies(sound_data):
    evidence = audit_settings()
    assert collect_findings(evidence) == {}
    assert evidence.design.audit["warnings"] == []
    assert run_checks(evidence)["leakage"].detail.endswith("0% for a and 0% for b")


@pytest.mark.parametrize(("row_count", "copy_count"), [(152, 1), (152, 2), (28, 20)])
def test_copies_do_not_raise_leakage_threshold(sound_data, row_count, copy_count):
    write_leak(add_words(TEST_ROWS[:row_count], copy_count))
    outcome, detail = collect_findings(audit_settings())["leakage"]
    assert outcome == "blocker"
    assert detail.startswith(f"{row_count / 400:.0%} of the rows of the suite test have a near")


def test_copies_of_training_rows_do_not_raise_leakage_threshold(sound_data):
    own_copies = add_words(generate_rows(280, "a"), 2)
    write_rows(a=own_copies + add_words(TEST_ROWS[:40], 1))
    assert collect_findings(audit_settings())["leakage"][0] == "blocker"
    write_rows(a=own_copies + generate_rows(40, "other"))
    assert collect_findings(audit_settings()) == {}


def test_near_copies_under_limit_qualify_only_if_unequal(sound_data):
    near_copies = add_words(TEST_ROWS[:12], 1)
    write_leak(near_copies)
    expected = "with near copies of 3% of test in the training data of a"
    assert collect_findings(audit_settings()) == {"leakage": ("qualifier", expected)}
    write_rows(b=generate_rows(588, "b") + near_copies)
    finding = run_checks(audit_settings())["leakage"]
    assert finding == ("passed", "test rows with a near copy in training: 3% for a and 3% for b")


def test_allowed_leakage_is_qualifier(sound_data):
    write_leak(TEST_ROWS[:100])
    expected = "with 25% of test in the training data of a"
    assert collect_findings(audit_settings(allow_leakage=True)) == {
        "leakage": ("qualifier", expected)
    }


def test_validation_leakage_counts_only_if_it_selects(sound_data):
    write_rows(dev=add_words(TEST_ROWS[:60], 1))
    evidence = audit_settings()
    assert "in the validation set of a" in collect_findings(evidence)["leakage"][1]
    assert collect_findings(change_design(evidence, selection="last")) == {}


def test_plan_stops_on_leakage_with_example(sound_data):
    write_leak(add_words(TEST_ROWS[:152], 2))
    with pytest.raises(StudyError, match=r'Leakage: 38% .* such as "w\d+ .*allow_leakage'):
        run_cli("plan", write_settings(arms=ARMS[:1]), "--no-measure")
    assert not Path("results/s/data").exists()
    output = run_cli("plan", write_settings(allow_leakage=True), "--no-measure")
    assert output.count("near copies of 38% of test") == 1


def test_legacy_audit_uses_exact_overlaps(sound_data):
    def check_legacy_audit():
        evidence = audit_settings()
        audit = copy.deepcopy({key: evidence.design.audit[key] for key in LEGACY_AUDIT_KEYS})
        for statistics in audit["train_sets"].values():
            del statistics["words"]
        return run_checks(change_design(evidence, audit=audit))

    findings = check_legacy_audit()
    assert (findings["leakage"].outcome, findings["equal_data"].outcome) == (
        "not checked",
        "passed",
    )
    write_leak(TEST_ROWS[:1])
    assert check_legacy_audit()["leakage"].outcome == "blocker"
    shutil.copy("b.csv", "a.csv")
    assert check_legacy_audit()["distinct_data"].outcome == "qualifier"


@pytest.mark.parametrize(
    ("baseline_rows", "expected"),
    [
        (generate_rows(100, "b"), "with 6 times its rows"),
        (generate_rows(1_200, "b"), "with 50% of its rows"),
        (generate_rows(600, "b", word_count=4), "with 3 times its words"),
        (generate_rows(600, "b", positive_share=0.14), "with 50% negative labels against 86%"),
        (generate_rows(600, "b", positive_share=0), "with no positive row in the training data of b"),
    ],
)  # fmt: skip
def test_unequal_data_is_named(sound_data, baseline_rows, expected):
    write_rows(b=baseline_rows)
    assert collect_findings(audit_settings()) == {"equal_data": ("qualifier", expected)}


def test_label_missing_from_both_arms_is_named(sound_data):
    write_rows(**{name: generate_rows(600, name, positive_share=0) for name in "ab"})
    assert collect_findings(audit_settings()) == {
        "label_coverage": ("qualifier", "with no training row for positive")
    }


@pytest.mark.parametrize(
    ("pool_size", "draws", "expected"),
    [
        (6_000, "per_trial", None),
        (6_000, 1, "for one sample of the pool of b"),
        (900, "per_trial", "with b subsampled from a small pool"),
    ],
)
def test_verdict_is_limited_to_sample_or_small_pool(sound_data, pool_size, draws, expected):
    write_rows(b=generate_rows(pool_size, "b"))
    control = {"name": "b", "pool": "b.csv", "size": "a", "draws": draws, "validation": "dev.csv"}
    findings = collect_findings(audit_settings(arms=[ARMS[0], control]))
    assert findings == ({"pool_sampling": ("qualifier", expected)} if expected else {})


def test_same_data_blocks_only_a_difference(sound_data):
    write_rows(b=generate_rows(600, "a")[::-1])
    evidence = audit_settings()
    outcomes = [
        run_checks(replace(evidence, known_result=SimpleNamespace(verdict=verdict)))[
            "distinct_data"
        ].outcome
        for verdict in ("better", "worse", "equivalent")
    ]
    assert outcomes == ["blocker", "blocker", "qualifier"]
    write_rows(b=[(text.upper(), label) for text, label in generate_rows(600, "a")])
    assert collect_findings(audit_settings()) == {}


def test_findings_of_many_arms_are_printed_once(sound_data):
    arms = [{**ARMS[0], "name": f"a{index}"} for index in range(30)]
    assert (
        audit_settings(arms=arms)
        .design.audit["warnings"][0]
        .startswith(
            "a0 against a1, and 28 other contrasts, will get a qualified verdict: with the same"
        )
    )
    assert run_cli("plan", "study.yaml", "--no-measure").count("same training data") == 1


def test_selection_set_faults_are_named(sound_data):
    write_rows(dev=generate_rows(60, "dev", positive_share=1))
    assert "with a validated on one label" in collect_findings(audit_settings())["selection_set"][1]
    arms = [{**arm, "validation": arm["train"]} for arm in ARMS]
    evidence = audit_settings(arms=arms)
    assert "its own training rows" in collect_findings(evidence)["selection_set"][1]
    assert collect_findings(change_design(evidence, selection="on_suite")) == {
        "selection_on_test": ("qualifier", "with checkpoints selected on test rows")
    }


def test_contamination_blocks_only_suites_of_that_corpus(sound_data):
    suites = [*STUDY["suites"], "sst2", "yelp"]
    evidence = audit_settings()
    source = {"model": "own/bert", "datasets": ["stanfordnlp/sst2"]}

    def get_outcome(suite, **changes):
        study = load_study([write_settings(suites=suites, **changes)])
        changed = change_design(evidence, study=study, suites=[suite], model_source=source)
        return run_checks(changed)["contamination"].outcome

    assert list(map(get_outcome, ["sst2", "yelp", "test"])) == ["blocker", "passed", "passed"]
    assert get_outcome("sst2", allow_leakage=True) == "qualifier"


def test_contaminated_model_stops_plan_and_run(project, monkeypatch, take_step_count):
    Path("model/README.md").write_text("---\ndatasets: [own/suite]\n---\n")
    monkeypatch.setattr(
        "cnli_study.checks.leakage._list_suite_sources", lambda _: ([], ["own/suite"])
    )
    with pytest.raises(StudyError, match="already trained on own/suite"):
        run_cli("plan", write_study(), "--no-measure")
    with pytest.raises(StudyError, match="already trained on own/suite"):
        run_study(RUN_TARGETS)
    assert take_step_count() == 0


def test_two_way_suite_and_default_groups_are_named(project):
    pd.read_csv("test.tsv", sep="\t").query("label != 'contradiction'").to_csv("two.csv")
    suite = {"name": "two", "data": "two.csv", "metrics": ["accuracy", "consistency"]}
    findings = collect_findings(build_evidence(build_plan(suites=[suite])[0].study))
    assert findings["two_way_suite"] == ("qualifier", "with contradiction always wrong on two")
    assert "share a premise" in findings["consistency_groups"][1]
    suite |= {"data": "augmented.tsv"}
    plan, _ = build_plan(suites=[suite], arms=[AUGMENTED, CONTROL], allow_leakage=True)
    findings = collect_findings(build_evidence(plan.study))
    assert findings.keys().isdisjoint({"two_way_suite", "consistency_groups"})


def test_templated_demo_has_no_finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert build_evidence(load_study([find_study("demo")])).design.audit["warnings"] == []


def test_allowed_leakage_reaches_checks_table(project):
    arms = [AUGMENTED, {"name": "leaky", "train": "test.tsv", "validation": "other.tsv"}]
    checks = load_table(run_study(arms=arms, allow_leakage=True, epochs=1), "checks")
    leakage = checks[checks["check"] == "leakage"]
    assert set(leakage["outcome"]) == {"qualifier"}
    assert set(leakage["detail"]) == {"with 100% of test in the training data of leaky"}


def test_default_groups_qualify_only_consistency(project):
    suite = {"name": "test", "data": "test.tsv", "metrics": ["accuracy", "consistency"]}
    checks = load_table(run_study(suites=[suite], epochs=1), "checks")
    qualified = checks.query("check == 'consistency_groups' and outcome == 'qualifier'")
    assert set(qualified["metric"]) == {"consistency"}
