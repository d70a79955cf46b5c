"""Placebo arms, and arms that derive from another arm."""

import json
from pathlib import Path

import pandas as pd
import pytest
from rapidfuzz.distance import Levenshtein

from cnli_study import StudyError
from cnli_study.config.load import load_study
from cnli_study.plan.plan import Plan
from cnli_study.plan.preparation import materialize_tables
from cnli_study.text.words import replace_tokens, split_tokens
from tiny import AUGMENTED, CONTROL, build_plan, write_study

pytestmark = pytest.mark.usefixtures("project")
INPUTS = ["premise", "hypothesis"]
PLACEBO_ARM = {**AUGMENTED, "placebos": ["word_noise", "shuffled_labels"]}


def build_training_sets(*arms, **overrides):
    """Map the name of each training set of `arms` to its rows."""
    plan, job_specs = build_plan(arms=list(arms), **overrides)
    materialize_tables(plan, job_specs, plan.used_tables)
    return {
        train_set.name: pd.read_parquet(plan.get_table_path(train_set.table))
        for train_set in plan.train_sets
    }


def filter_by_role(table, role):
    return table[table["role"] == role].reset_index(drop=True)[[*INPUTS, "label", "group"]]


def add_edit_type_column():
    table = pd.read_csv("augmented.tsv", sep="\t")
    edit_types = ["", "Swap", "swap", "insert", "delete"] * (len(table) // 5)
    table.assign(**{"Edit Type": edit_types}).to_csv("augmented.tsv", sep="\t", index=False)


def test_word_noise_preserves_edit_distances_and_labels():
    """Each placebo edit changes as many words as the real edit, and has its original's label."""
    tables = build_training_sets(PLACEBO_ARM)
    real, noise = tables["aug"], tables["aug_word_noise-0"]
    assert filter_by_role(noise, "seed").equals(filter_by_role(real, "seed"))
    originals = (
        filter_by_role(real, "seed").set_index("group").loc[filter_by_role(real, "edit")["group"]]
    )
    assert filter_by_role(noise, "edit")["label"].tolist() == originals["label"].tolist()
    for side in INPUTS:
        actual, expected = (
            [
                Levenshtein.distance(original.split(), edit.split())
                for original, edit in zip(
                    originals[side], filter_by_role(table, "edit")[side], strict=True
                )
            ]
            for table in (noise, real)
        )
        assert actual == expected
    assert noise.merge(filter_by_role(real, "edit"), on=INPUTS).shape[0] < 5


def test_shuffled_labels_preserve_text_and_label_counts():
    tables = build_training_sets(PLACEBO_ARM)
    real, shuffled = tables["aug"], tables["aug_shuffled_labels-0"]
    assert shuffled.drop(columns="label").equals(real.drop(columns="label"))
    assert filter_by_role(shuffled, "seed").equals(filter_by_role(real, "seed"))
    assert sorted(shuffled["label"]) == sorted(real["label"])
    assert (shuffled["label"] != real["label"]).mean() > 0.3


def test_placebo_varies_by_trial_and_is_prefix_stable():
    two_trials, three_trials = (
        build_training_sets(PLACEBO_ARM, trials=trial_count) for trial_count in (2, 3)
    )
    for kind in PLACEBO_ARM["placebos"]:
        assert not two_trials[f"aug_{kind}-0"].equals(two_trials[f"aug_{kind}-1"])
        assert two_trials[f"aug_{kind}-1"].equals(three_trials[f"aug_{kind}-1"])


def test_placebos_add_contrasts_and_share_validation_set():
    plan, _ = build_plan(arms=[CONTROL, PLACEBO_ARM], trials=2)
    pairs = [(contrast.arm, contrast.baseline) for contrast in plan.study.contrasts]
    assert pairs == [("plain", "aug"), ("aug", "aug_word_noise"), ("aug", "aug_shuffled_labels")]
    assert (
        len(
            {
                train_set.validation.digest
                for train_set in plan.train_sets
                if train_set.name != "plain-0"
            }
        )
        == 1
    )
    assert len(plan.runs) == 8


def test_placebo_finds_originals_in_base():
    table = pd.read_csv("augmented.tsv", sep="\t")
    table.query("role == 'seed'")[[*INPUTS, "label"]].to_csv("base.tsv", sep="\t", index=False)
    tables = build_training_sets({**PLACEBO_ARM, "base": "base.tsv"})
    assert len(tables["aug_word_noise-0"]) == len(tables["aug"])
    assert tables["aug_word_noise-0"].head(20).equals(tables["aug"].head(20))


def test_word_noise_adds_no_spaces_to_chinese():
    output = replace_tokens("我喜欢猫。", {3: "狗", 5: "吗"})
    assert (output, len(split_tokens(output))) == ("我喜欢狗。吗", 6)


@pytest.mark.parametrize(
    ("edits", "predicate"),
    [
        ({"edit type": "SWAP"}, lambda table: table["Edit Type"].str.lower() == "swap"),
        ({"Edit Type": ["insert", "delete"], "label": "n"}, lambda table: table["Edit Type"].isin(["insert", "delete"]) & (table["label"] == "neutral")),
        ({"edit_size": {"max": 1}}, lambda table: table["edit_size"] <= 1),
    ],
)  # fmt: skip
def test_edit_filter_keeps_originals_and_matching_edits(edits, predicate):
    add_edit_type_column()
    tables = build_training_sets(AUGMENTED, {"name": "some", "like": "aug", "edits": edits})
    edit_types = pd.read_csv("augmented.tsv", sep="\t")["Edit Type"]
    full_table = tables["aug"].assign(
        **{"Edit Type": edit_types[tables["aug"]["id"].astype(int)].to_numpy()}
    )
    expected = full_table[(full_table["role"] == "seed") | predicate(full_table)]
    assert tables["some"]["id"].tolist() == expected["id"].tolist()
    assert (full_table["role"] == "seed").sum() < len(expected) < len(full_table)


def test_edit_filter_applies_per_nested_edit():
    rows = [
        {"premise": f"A cat {index} sits.", "hypothesis": "It sits.", "label": "entailment", "edits": [
            {"text": "It runs.", "label": "contradiction", "type": "verb"},
            {"text": "It sits well.", "label": "neutral", "type": "adverb"},
        ]}
        for index in range(20)
    ]  # fmt: skip
    Path("nested.jsonl").write_text("\n".join(map(json.dumps, rows)))
    columns = {"edit_hypothesis": "edits.text", "edit_label": "edits.label"}
    arm = {"name": "aug", "train": {"path": "nested.jsonl", "columns": columns}}
    tables = build_training_sets(
        arm, {"name": "verbs", "like": "aug", "edits": {"edits.type": "verb"}}
    )
    assert {*tables["verbs"]["hypothesis"]} == {"It sits.", "It runs."}


def test_ablation_inherits_step_count_but_no_controls():
    full_arm = {**PLACEBO_ARM, "control_pool": "pool.tsv", "draws": 2, "size": 60}
    ablation_arm = {"name": "some", "like": "aug", "edits": {"edited_side": "premise"}}
    plan, _ = build_plan(arms=[full_arm, ablation_arm])
    names = ["aug", "aug_control", "aug_seed", "some", "aug_word_noise", "aug_shuffled_labels"]
    assert [arm.name for arm in plan.study.arms] == names
    assert plan.get_step_count_table(plan.get_train_sets("some")[0]) is plan.train_sets[0].table
    tables = build_training_sets(full_arm, ablation_arm)
    assert filter_by_role(tables["some"], "seed").equals(filter_by_role(tables["aug"], "seed"))
    resolved = write_study(**plan.study.dump_settings())
    assert [run.spec for run in Plan(load_study([resolved])).runs] == [
        run.spec for run in plan.runs
    ]


def test_size_accepts_multiple_of_another_arm():
    double = {**CONTROL, "size": {"arm": "aug", "times": 2}}
    half = {"name": "half", "like": "aug", "size": {"arm": "aug", "times": 0.5}}
    tables = build_training_sets(AUGMENTED, double, half)
    assert [len(table) for table in tables.values()] == [90, 180, 45]


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ({"name": "b", "like": "aug", "edits": {"kind": "x"}}, "no column `kind`"),
        ({"name": "b", "like": "aug", "edits": {"edited_side": "left"}}, "`edits` matches no row.*hypothesis"),
        ({"name": "b", "like": "aug", "edits": {"label": {"max": 1}}}, "is not a number"),
        ({"name": "b", "train": "pool.tsv", "edits": {"label": "neutral"}}, "no row is marked as an edit"),
        ({"name": "b", "train": "pool.tsv", "placebos": "word_noise"}, "none are marked"),
        ({"name": "b", "like": "aug", "placebos": "noise"}, "'word_noise' or 'shuffled_labels'"),
        ({"name": "b", "like": "aug", "placebos": "word_noise", "subset": "seeds"}, "`placebos` requires edits"),
        ({"name": "b", "like": "b"}, "cycle; got b -> b"),
        ({"name": "b", "like": "aug", "steps_like": "c"}, "`steps_like`: there is no arm `c`"),
        ({"name": "b", "like": "agu"}, "Choose from aug"),
        ({"like": "aug"}, "`like: aug` requires a `name`"),
        ({**CONTROL, "size": {"arm": "aug", "times": 0}}, "times"),
        ({**CONTROL, "size": {"arm": "other", "times": 2}}, "no arm `other`"),
    ],
)  # fmt: skip
def test_invalid_arm_is_rejected(arm, message):
    with pytest.raises(StudyError, match=message):
        build_training_sets(AUGMENTED, arm)


def test_steps_like_cycle_is_rejected(project):
    arms = [
        {**AUGMENTED, "name": name, "steps_like": reference}
        for name, reference in ("ab", "bc", "cb")
    ]
    with pytest.raises(
        StudyError, match=r"`steps_like`: .* cycle; got (b -> c -> b|c -> b -> c)\."
    ):
        build_plan(arms=arms)
