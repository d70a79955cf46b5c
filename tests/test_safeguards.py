"""The default design of a study, and the checks that stop it before training."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import cnli_study
from cnli_study.base.errors import StudyError
from cnli_study.config.load import find_study, load_study
from cnli_study.domain.tasks import NLI
from cnli_study.plan.plan import Plan
from dag import run_dag
from tiny import (
    AUGMENTED,
    CONTROL,
    RUN_TARGETS,
    build_plan,
    run_cli,
    run_study,
    run_workflow,
    write_study,
)

MINIMAL_STUDY = {"arms": [{"name": "custom", "train": "augmented.tsv", "control_pool": "pool.tsv"}]}


def load_settings(settings):
    Path("custom.yaml").write_text(yaml.safe_dump(settings))
    return load_study([Path("custom.yaml")])


def test_custom_arms_default_to_paired_design(project):
    study = load_settings(MINIMAL_STUDY)
    assert (study.estimator, study.selection) == ("mean", ["in_domain"])
    assert len(Plan(study).runs) == 3 * 20
    assert (
        len(
            {
                run.step_count_table.digest
                for run in Plan(study).runs
                if "control" not in run.name.arm
            }
        )
        == 1
    )


def test_paired_defaults_apply_to_declared_controls(project):
    originals_arm = {**AUGMENTED, "name": "seeds", "subset": "seeds"}
    study = load_settings({"arms": [AUGMENTED, originals_arm, {"like": "snli", "size": "aug"}]})
    assert (study.arms[1].steps_like, study.arms[2].draws) == ("aug", "per_trial")


def test_explicit_design_survives_defaults_and_reload(project):
    originals_arm = {**AUGMENTED, "name": "seeds", "subset": "seeds", "steps_like": "seeds"}
    explicit_settings = {"estimator": "median", "selection": ["last"]}
    study = load_settings(
        {"arms": [AUGMENTED, {**CONTROL, "draws": 5}, originals_arm], **explicit_settings}
    )
    assert (study.estimator, study.selection, study.arms[1].draws) == ("median", ["last"], 5)
    assert load_settings(study.dump_settings()) == study


def test_paper_arms_keep_paper_design(project):
    for study in (load_study(), load_settings({"arms": ["cnli", "snli", "cnli_seed"]})):
        assert (study.estimator, len(Plan(study).runs)) == ("median", 140)


def test_demo_uses_paired_design():
    demo = load_study([find_study("demo")])
    assert [demo.estimator, demo.arms[1].draws] == ["mean", "per_trial"]
    assert demo.arms[2].steps_like == demo.arms[0].name


def test_power_estimate_is_printed_before_training(project):
    write_study(trials=3, epochs=1)
    output = run_workflow("--until", "link")
    assert "Power: With 3 trials, this study can detect a difference of about" in output


def test_cpu_warning_matches_plan_and_keeps_data(project, monkeypatch):
    """The warning repeats the plan's time estimate, and suggests settings, not another study."""
    monkeypatch.setattr("cnli_study.plan.warnings._MAX_CPU_HOURS", 0)
    output = run_cli("plan", write_study(trials=50))
    duration = output.partition("Time:")[2].split(" on cpu")[0].strip()
    assert f"would take {duration} on this CPU" in output
    assert "on this CPU. The same data trains much faster with a small model" in output


def write_trailing_edits():
    """Write a corpus whose edits change only the last word, and return settings that use it."""
    filler = "a young man sits in the park and " * 3
    rows = [
        {"premise": "A man.", "hypothesis": f"{index} {filler} {last_word}", "label": label, "role": role, "group": index}
        for index in range(30)
        for last_word, label, role in (("sits", "neutral", "seed"), ("eats", "entailment", "edit"))
    ]  # fmt: skip
    pd.DataFrame(rows).to_csv("long.csv", index=False)
    return {"arms": [{"name": "long", "train": "long.csv"}]}


def test_truncated_edits_abort_and_suggest_max_length(project, take_step_count):
    with pytest.raises(StudyError, match=r"100% of the edits of long .* `max_length: 32`"):
        run_study(RUN_TARGETS, **write_trailing_edits(), max_length=16, allow_leakage=True)
    assert take_step_count() == 0
    run_study(RUN_TARGETS, **write_trailing_edits(), max_length=32)
    assert take_step_count() > 0


def test_truncation_check_ignores_unused_input(project, take_step_count):
    settings = write_trailing_edits()
    run_study(RUN_TARGETS, arms=[{**settings["arms"][0], "input": "premise"}], max_length=16)
    assert take_step_count() > 0


def test_validation_on_test_set_is_leakage(project):
    arms = [{**AUGMENTED, "validation": "test.tsv"}]
    with pytest.raises(StudyError, match=r"Leakage: .* in the validation set of aug"):
        run_study(RUN_TARGETS, arms=arms)
    for overrides in ({"allow_leakage": True}, {"selection": ["last"]}):
        build_plan(arms=arms, **overrides)
        run_workflow("audit")


@pytest.mark.parametrize(("copy_count", "is_leakage"), [(100, True), (8, True), (3, False)])
def test_near_duplicates_over_five_percent_are_leakage(project, copy_count, is_leakage):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word_id}" for word_id in row) for row in rng.integers(500, size=(600, 8))]
    labels = np.resize(NLI.labels, 300)
    rows = pd.DataFrame({"premise": texts[:300], "hypothesis": texts[300:], "label": labels})
    edited = rows[:copy_count].assign(
        premise=rows["premise"].str.replace(r"^\w+", "other", regex=True)
    )
    rows[:100].to_csv("suite.csv", index=False)
    pd.concat([rows[100:], edited]).to_csv("train.csv", index=False)
    arms = [{"name": "a", "train": "train.csv", "validation": "other.tsv"}]
    settings = {"arms": arms, "suites": [{"name": "s", "data": "suite.csv"}]}
    if is_leakage:
        with pytest.raises(
            StudyError, match=f"Leakage: {copy_count}% of the rows .* near duplicate"
        ):
            run_study(("audit",), **settings)
    assert (
        run_study(("audit",), **settings, allow_leakage=is_leakage)
        .study_directory.joinpath("audit.json")
        .exists()
    )


def test_one_word_edits_of_templated_suite_are_leakage(project):
    edits = pd.read_csv("test.tsv", sep="\t")
    edits["hypothesis"] = "Surely " + edits["hypothesis"]
    edits.to_csv("edits.tsv", sep="\t", index=False)
    with pytest.raises(StudyError, match="have a near duplicate"):
        run_study(RUN_TARGETS, arms=[{"name": "custom", "train": "edits.tsv"}])


def test_demo_and_init_studies_pass_audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_cli("init")
    for study in (find_study("demo"), "study.yaml"):
        run_dag("audit", "--configfile", study)
    assert len(list(Path().glob("results/*/audit.json"))) == 2


def build_predictions(run_counts=(3, 3), gold=(0, 1) * 15, **extra_columns):
    """Return correct predictions of 30 examples for each run of the arms `a` and `b`."""
    return pd.concat(
        pd.DataFrame({"arm": arm, "run": run, "id": range(30), "label": gold, "prediction": gold, **extra_columns})
        for arm, run_count in zip("ab", run_counts, strict=True)
        for run in range(run_count)
    )  # fmt: skip


def test_compare_defaults_to_mean(tmp_path):
    build_predictions().to_csv(tmp_path / "p.csv")
    output = json.loads(
        run_cli("compare", tmp_path / "p.csv", "--arm", "a", "--baseline", "b", "--json")
    )
    assert (
        output["estimator"]
        == cnli_study.compare(build_predictions(), "a", "b")["estimator"]
        == "mean"
    )


def test_compare_rejects_mixed_models_in_one_arm():
    table = build_predictions((4, 4))
    with pytest.raises(StudyError, match="runs of the models x and y"):
        cnli_study.compare(table.assign(model=np.where(table["run"] < 2, "x", "y")), "a", "b")
    assert cnli_study.compare(table.assign(model=table["arm"]), "a", "b")["trials"] == 4


def test_unequal_run_counts_qualify_verdict():
    result = cnli_study.compare(build_predictions((5, 20)), "a", "b")
    assert "from unpaired trials, 5 against 20" in result["qualifiers"]


def test_compare_rejects_scores_as_labels():
    with pytest.raises(StudyError, match="are scores, not labels"):
        cnli_study.compare(build_predictions(gold=np.arange(30) % 6 / 5), "a", "b")
