"""Loading, validation and resolution of study files."""

import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from cnli_study.base.errors import StudyError
from cnli_study.base.package import ROOT
from cnli_study.config.load import find_study, load_study
from cnli_study.config.trials import generate_trials
from cnli_study.config.yaml_file import read_packaged_yaml, read_yaml
from cnli_study.domain.record import InputDigests
from cnli_study.migration.settings import compute_legacy_identity
from cnli_study.plan.plan import Plan
from tiny import AUGMENTED, build_plan


def load_study_text(tmp_path, text, name="custom.yaml"):
    """Write `text` to a study file and load it over the defaults."""
    (tmp_path / name).write_text(text)
    return load_study([tmp_path / name])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trails: 3", "`trails`: unknown key. Did you mean `trials`?"),
        ("Trials: 3", "Did you mean `trials`?"),
        ("trials: 0", "`trials`: must be greater than or equal to 1; got '0'."),
        ("trials: yes", "`trials`: must be a valid integer"),
        ("trials: [3]", "`trials`: must be a valid integer; got a list of length 1."),
        ("batch_sizes: []", "`batch_sizes`: must not be empty"),
        ("learning_rates: [-1e-5]", "`learning_rates[0]`: must be greater than 0; got '-1e-5'."),
        ("learning_rates: [nan]", "finite"),
        ("batch_sizes: [32, 32]", "32 is listed twice"),
        ("trials: 3\ntrials: 4", "line 2: `trials` is set twice"),
        ("trials: [3", "Write one `key: value` per line"),
        ("- 3", "must be a mapping of `key: value` lines, such as `study: my_study`; got a list"),
        ("study: ../up", "letters, digits"),
        ("study: reference", "is reserved"),
        ("format_version: 2", "newer cnli-study"),
        ("arms: [cnli, cnli]", "`cnli` is used twice"),
        ("arms: [clni]", "`clni` is not built in"),
        ("arms: [{like: snli, drwas: 2}]", "`arms[0].drwas`: unknown key. Did you mean `draws`?"),
        ("arms: [{like: cnli, draws: 2}]", "no effect without `pool`"),
        ("arms: [{name: a, train: gone.tsv}]", "there is no file"),
        ("arms: [{like: snli, size: nobody}]", "there is no arm `nobody`"),
        ("arms: [{like: snli, size: snli}]", "must not form a cycle; got snli -> snli."),
        (
            "arms: [{name: a, train: {url: 'http://127.0.0.1/a.tsv'}}]",
            "requires the file's `sha256`",
        ),
        ("contrasts: [{arm: cnli, baseline: other}]", "there is no arm `other`"),
        ("select_on: [anli]", "there is no suite `anli`"),
        ("selection: [on_suite]", "cannot be the primary selection"),
        ("model: ./gone", "there is no directory"),
        ("extends: custom.yaml", "must not form a cycle; got custom.yaml -> custom.yaml."),
    ],
)
def test_invalid_setting_error_names_file_and_problem(tmp_path, text, message):
    with pytest.raises(StudyError, match=re.escape(message)) as exc_info:
        load_study_text(tmp_path, text)
    assert "custom.yaml" in str(exc_info.value)


def test_strings_and_scalars_are_coerced(tmp_path):
    """Numbers may be given as strings, and a single value in place of a list."""
    assert load_study_text(tmp_path, "learning_rates: 2e-5").learning_rates == [2e-5]
    study = load_study(overrides={"batch_sizes": ["16"], "arms": [{"like": "snli", "size": "50"}]})
    assert (study.batch_sizes, study.arms[0].size) == ([16], 50)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("my try.yaml", "trials: 2", "my_try"),
        ("paper.yaml", "trials: 2", "own_paper"),
        ("more.yaml", "extends: small", "more"),
    ],
)
def test_study_name_defaults_to_file_stem(tmp_path, name, text, expected):
    assert load_study_text(tmp_path, text, name).study == expected


def test_inherited_claims_apply_only_to_built_in_arms(project):
    assert len(load_study([find_study("small")]).claims) == 6
    custom = build_plan()[0].study
    assert custom.claims == []
    assert custom.primary.model_dump() == {
        "arm": "aug",
        "baseline": "plain",
        "suite": "test",
        "slice": "all",
    }
    assert (
        build_plan(arms=["snli", {**AUGMENTED, "name": "cnli"}, "cnli_seed"])[0].study.claims == []
    )
    subset = load_study(overrides={"arms": ["snli", "cnli"], "suites": ["cnli_test"]})
    assert (subset.primary.arm, subset.primary.baseline, subset.primary.suite) == (
        "cnli",
        "snli",
        "cnli_test",
    )


def test_paths_are_relative_to_study_file(project, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    study = load_study([project / "study.yaml"])
    assert study.arms[0].train[0].files[0].path == str(project / "augmented.tsv")


def test_local_file_checksum_mismatch_is_rejected(project):
    with pytest.raises(StudyError, match="has the checksum"):
        build_plan(arms=[{"name": "a", "train": {"path": "pool.tsv", "sha256": "0" * 64}}])


def test_subsample_larger_than_pool_fails_at_planning():
    with pytest.raises(StudyError, match="only 9,824"):
        Plan(load_study(overrides={"arms": [{"like": "snli", "pool": "snli_test", "size": 10**4}]}))


def test_control_pool_adds_control_and_originals_arms(project):
    plan, _ = build_plan(arms=[{**AUGMENTED, "control_pool": "pool.tsv", "draws": 2}])
    assert [train_set.name for train_set in plan.train_sets] == [
        "aug",
        "aug_control-0",
        "aug_control-1",
        "aug_seed",
    ]
    assert [contrast.baseline for contrast in plan.study.contrasts] == ["aug_control", "aug_seed"]


@pytest.mark.parametrize("name", ["paper", "demo", "controls", "sentiment", "long"])
def test_resolved_study_reloads_to_same_runs(tmp_path, name):
    study = load_study([find_study(name)])
    reloaded = load_study_text(tmp_path, yaml.safe_dump(study.dump_settings()))
    assert reloaded == study.model_copy(update={"keep": reloaded.keep})
    assert [run.spec for run in Plan(reloaded).runs] == [run.spec for run in Plan(study).runs]


def test_random_search_is_balanced_and_prefix_stable():
    twenty_trials, thirty_trials = (
        generate_trials(load_study(overrides={"trials": count})) for count in (20, 30)
    )
    assert thirty_trials[:20] == twenty_trials
    assert len({trial.seed for trial in thirty_trials}) == 30
    assert sorted(Counter((trial.lr, trial.batch_size) for trial in twenty_trials).values()) == [
        3,
        3,
        3,
        3,
        4,
        4,
    ]
    assert (
        generate_trials(load_study(overrides={"learning_rates": [3e-5, 1e-5, 2e-5]}))
        == twenty_trials
    )
    assert generate_trials(load_study(overrides={"seed": 1})) != twenty_trials


def test_grid_search_crosses_combinations_with_seeds():
    grid = generate_trials(load_study(overrides={"search": "grid", "grid_seeds": [7, 8]}))
    assert {(trial.lr, trial.batch_size, trial.seed) for trial in grid} == {
        (lr, batch_size, seed)
        for lr in (1e-5, 2e-5, 3e-5)
        for batch_size in (32, 64)
        for seed in (7, 8)
    }


def test_added_suite_preserves_subsamples():
    before, after = (
        Plan(load_study(overrides={"suites": suites})) for suites in (["mnli"], ["mnli", "anli"])
    )
    assert [run.spec.train for run in before.runs] == [run.spec.train for run in after.runs]


def test_run_identities_are_stable_across_releases():
    # A change to any of these values would retrain every user's finished runs.
    run = Plan(load_study()).runs[0]
    assert run.spec.name == "snli-0/lr2e-05_bs64_seed1962163977"
    assert (
        InputDigests("rows", "weights", "8330").compute_run_key(run.spec.recipe) == "202a57a08559"
    )
    # Bundles identify a run by the declared names of its input files.
    assert compute_legacy_identity(run.spec.recipe, run.spec) == "aa90b97a2109"


def test_yaml_boolean_labels_stay_strings(project):
    Path("words.yaml").write_text(
        "arms: [{name: a, train: {path: pool.tsv, labels: {yes: entailment, no: contradiction}}}]"
    )
    labels = load_study([Path("words.yaml")]).arms[0].train[0].labels
    assert labels == {"yes": "entailment", "no": "contradiction"}


def test_packaged_loader_reads_catalogue_like_checked_loader():
    path = ROOT / "workflow/scripts/cnli_study/config/catalogue.yaml"
    assert read_packaged_yaml(path) == read_yaml(path)
