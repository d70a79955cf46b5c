"""Preregistration: a later hypothesis is exploratory, and an extension has a stricter level."""

import shutil
import tarfile
import tempfile
from contextlib import chdir
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest

from cnli_study.analysis.result_tables import filter_rows
from cnli_study.base.errors import DamagedFileError
from cnli_study.base.files import read_json, write_json
from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_tsv
from cnli_study.bundles.bundle import open_sources
from cnli_study.bundles.pooling import pool_sources
from cnli_study.config.hypothesis import compute_planned_size, get_primary_hypothesis
from cnli_study.config.load import load_study
from cnli_study.jobs.results import build_study_results
from cnli_study.plan.plan import Plan
from tiny import (
    AUGMENTED,
    CONTROL,
    OTHER,
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    load_reuse_plan,
    load_table,
    run_cli,
    run_study,
    skip_figures_in_analyse,
    write_project,
    write_study,
)

pytestmark = pytest.mark.xdist_group("preregistration")
BASE_SETTINGS = {"trials": 3, "epochs": 1, "selection": ["last"], "estimator": "mean"}
SLICE_ENDPOINT = {"arm": "aug", "baseline": "plain", "suite": "test", "slice": "negation"}
OTHER_ENDPOINT = {"arm": "aug", "baseline": "plain", "suite": "other"}
AVERAGE_SETTINGS = {
    "suites": [TEST, OTHER],
    "average": ["test", "other"],
    "primary": OTHER_ENDPOINT | {"suite": "average"},
}
# The treatment arm without one row, and `CONTROL` with its size fixed at the unedited arm's.
EDITED_ARM = {"name": "aug", "train": "edited.tsv"}
FIXED_CONTROL = CONTROL | {"size": 90}


@pytest.fixture(scope="module")
def template_project(tmp_path_factory, tiny_model):
    """Return a project with five trained trials, and no verdicts or preregistration yet."""
    with chdir(write_project(tmp_path_factory.mktemp("preregistration") / "project", tiny_model)):
        run_study(RUN_TARGETS, **{**BASE_SETTINGS, "trials": 5}, suites=[TEST, OTHER])
        read_tsv(Path("augmented.tsv"))[:-1].to_csv("edited.tsv", sep="\t", index=False)
        arms = [EDITED_ARM, FIXED_CONTROL]
        run_study(RUN_TARGETS, **{**BASE_SETTINGS, "trials": 4}, arms=arms, suites=[TEST, OTHER])
        return Path.cwd()


@pytest.fixture(scope="module")
def analysed_template(template_project, tmp_path_factory):
    """Return a copy of `template_project` in which the base study has produced verdicts."""
    directory = tmp_path_factory.mktemp("analysed") / "project"
    with chdir(shutil.copytree(template_project, directory, symlinks=True)):
        run_base_study(suites=[TEST, OTHER])
        return Path.cwd()


@pytest.fixture
def analysed_project(analysed_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(analysed_template, tmp_path / "project", symlinks=True))


@pytest.fixture
def trained_project(template_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_project, tmp_path / "project", symlinks=True))


def run_base_study(targets=("contrast",), **changes):
    return run_study(targets, **{**BASE_SETTINGS, **changes})


def compute_confidence_levels(**changes):
    """Run the study with `changes`, and return the set of its contrasts' confidence levels."""
    return set(load_table(run_base_study(**changes), "contrasts").get("level", [0.95]))


def get_primary_row(contrasts):
    return filter_rows(contrasts, slice="all", suite="test").iloc[0]


def test_extensions_have_stricter_persistent_levels(trained_project):
    actual = [compute_confidence_levels(trials=trial_count) for trial_count in (3, 4, 5, 4, 3)]
    assert actual == [{0.95}, {0.99}, {0.995}, {0.99}, {0.95}]


def test_small_studies_and_parts_are_not_preregistered(trained_project):
    run_base_study(trials=2)
    run_base_study(REPORT_TARGETS, trials=3, part="1/2")
    assert compute_confidence_levels(trials=4) == {0.95}


@pytest.mark.slow
def test_fewer_trials_or_more_subsamples_are_extensions(trained_project):
    run_base_study(trials=4)
    assert compute_confidence_levels(trials=3) == {0.99}
    assert compute_confidence_levels(trials=4, arms=[AUGMENTED, {**CONTROL, "draws": 2}]) == {0.995}


@pytest.mark.slow
def test_new_runs_start_new_preregistration(trained_project):
    run_base_study()
    assert compute_confidence_levels(trials=4, seed=1) == {0.95}


def test_extension_appears_in_advice_and_reports(trained_project):
    extension_text = "interval of an extended study"
    assert extension_text not in run_cli("plan", write_study(**BASE_SETTINGS), "--no-measure")
    run_base_study()
    assert f"the 99% {extension_text}" in run_cli("plan", "study.yaml", "--no-measure")
    study_directory = run_base_study(REPORT_TARGETS, trials=4).study_directory
    for name in ("answer.txt", "paper/methods.md", "paper/results.tex", "report.html"):
        text = (study_directory / name).read_text()
        assert "preregistered with 3 trials, and is now judged on 4" in text
    assert "99% interval" in (study_directory / "answer.txt").read_text()


def test_bundle_includes_preregistration(trained_project, monkeypatch):
    skip_figures_in_analyse(monkeypatch)
    run_base_study()
    run_base_study(trials=4)
    run_cli("export", "study.yaml", "-o", "runs.zip")
    run_cli("analyse", "runs.zip", "--out", "out")
    assert set(read_tsv(Path("out/tables/contrasts.tsv"))["level"]) == {0.99}
    shutil.rmtree("results")
    run_cli("import", "study.yaml", "runs.zip")
    assert compute_confidence_levels(trials=5) == {0.995}


@pytest.mark.parametrize(
    "change",
    [
        {"primary": SLICE_ENDPOINT},
        pytest.param({"margin": 0.5}, marks=pytest.mark.slow),
        pytest.param({"estimator": "median"}, marks=pytest.mark.slow),
    ],
)
def test_preregistered_hypothesis_remains_primary(trained_project, change):
    plan = run_base_study(REPORT_TARGETS)
    original_row = get_primary_row(load_table(plan, "contrasts"))
    original_conclusion = (plan.study_directory / "answer.txt").read_text()
    run_base_study(REPORT_TARGETS, **change)
    row = get_primary_row(load_table(plan, "contrasts"))
    conclusion = (plan.study_directory / "answer.txt").read_text()
    assert row[original_row.index].equals(original_row)
    assert conclusion.splitlines()[:2] == original_conclusion.splitlines()[:2]
    assert "Exploratory" in conclusion.splitlines()[2]
    (exploratory_row,) = load_table(plan, "exploratory").itertuples()
    assert exploratory_row.low_adjusted <= exploratory_row.low
    assert "so it is exploratory" in (plan.study_directory / "paper/methods.md").read_text()


def test_removing_preregistered_suite_leaves_no_primary(trained_project):
    run_base_study()
    plan = run_base_study(REPORT_TARGETS, suites=[OTHER])
    assert set(load_table(plan, "contrasts")["role"]) == {"exploratory"}
    assert (plan.study_directory / "answer.txt").read_text().startswith("Exploratory: ")


def test_renaming_preserves_hypothesis(trained_project):
    run_base_study()
    arms = [{**AUGMENTED, "name": "b"}, {**CONTROL, "name": "c", "size": "b"}]
    plan = run_base_study(arms=arms, suites=[{**TEST, "name": "t"}])
    assert "role" not in load_table(plan, "contrasts")
    assert compute_confidence_levels(arms=arms, trials=4) == {0.99}


@pytest.mark.slow
def test_override_does_not_replace_published_primary(tmp_path):
    override = "primary={arm: cnli, baseline: snli, suite: mnli, slice: facetoface}"
    bundle = ROOT / "results/reference/short/runs.zip"
    run_cli("analyse", bundle, "--out", tmp_path, "--config", override, "margin=0.02")
    published_lines = (bundle.parent / "answer.txt").read_text().splitlines()
    assert (tmp_path / "answer.txt").read_text().splitlines()[:2] == published_lines[:2]
    contrasts_by_role = read_tsv(tmp_path / "tables/contrasts.tsv").set_index("role")
    assert contrasts_by_role.loc[["primary"], "slice"].tolist() == ["all"]


def load_current_results(file="study.yaml"):
    reuse_plan = load_reuse_plan(file)
    stored_runs = {run.name: stored_run for run, stored_run in reuse_plan.stored_runs.items()}
    return build_study_results(reuse_plan.plan, stored_runs)


def load_results(**changes):
    """Return the results of the stored runs with `changes`, without running any job."""
    write_study(**BASE_SETTINGS | changes)
    results = load_current_results()
    assert not results.missing_run_count
    return results


def load_bundle_results(*bundles, **overrides):
    directory = Path(tempfile.mkdtemp(dir="."))
    sources = open_sources(list(map(Path, bundles)), directory)
    return pool_sources(sources, directory / "out", overrides, print)


def get_status(results):
    """Return how the hypothesis of the current settings is tested."""
    if not results.hypothesis:
        return "untestable"
    if results.exploratory_hypothesis:
        return "exploratory"
    return "extended" if results.is_extended else "planned"


def compute_status(**changes):
    """Train and evaluate any missing runs of the study with `changes`, and return its status."""
    run_base_study(RUN_TARGETS, **changes)
    return get_status(load_results(**changes))


def edit_table(file, edit):
    table = pd.read_csv(file, sep="\t", dtype=str, keep_default_na=False)
    edit(table).to_csv(file, sep="\t", index=False)


def set_first_cell(column, transform):
    """Return an edit that applies `transform` to the first value of `column`."""
    return lambda table: table.assign(**{column: [transform(table[column][0]), *table[column][1:]]})


SUITE_EDITS = {
    "row added": lambda table: pd.concat([table, table[:1].assign(hypothesis="a cat .")]),
    "relabelled": set_first_cell(
        "label", lambda label: "neutral" if label == "entailment" else "entailment"
    ),
    "text edited": set_first_cell("hypothesis", lambda text: f"the {text}"),
    "regrouped": lambda table: table.assign(group=table.index // 7),
}


@pytest.mark.parametrize("edit_name", SUITE_EDITS)
def test_edited_suite_is_untestable(analysed_project, edit_name):
    edit_table("test.tsv", SUITE_EDITS[edit_name])
    assert compute_status() == "untestable"


def test_dropped_rows_are_exploratory_until_restored(analysed_project):
    shutil.copy("test.tsv", "original.tsv")
    edit_table("test.tsv", lambda table: table[30:])
    plan = run_base_study(REPORT_TARGETS)
    assert set(load_table(plan, "contrasts")["role"]) == {"exploratory"}
    answer = (plan.study_directory / "answer.txt").read_text()
    assert answer.startswith("Exploratory: ")
    assert "primary slice of the suite test changed" in answer
    assert compute_status(study="s2") == "untestable"
    run_cli("export", "study.yaml", "-o", "runs.zip")
    assert get_status(load_bundle_results("runs.zip")) == "untestable"
    shutil.copy("original.tsv", "test.tsv")
    assert compute_status() == "planned"


def test_sampled_suite_is_untestable(analysed_project):
    assert compute_status(suites=[TEST | {"sample": 60}]) == "untestable"


def test_reordered_and_renamed_suite_is_planned(analysed_project):
    edit_table("test.tsv", lambda table: table.sample(frac=1, random_state=0))
    assert compute_status(suites=[OTHER, TEST | {"name": "renamed"}]) == "exploratory"
    assert compute_status(suites=[TEST | {"name": "renamed"}, OTHER]) == "planned"
    run_cli("export", "study.yaml", "-o", "runs.zip")
    assert get_status(load_bundle_results("runs.zip")) == "planned"


def test_only_primary_slice_membership_is_preregistered(trained_project):
    def move_first_row(source, target):
        def edit(table):
            table.loc[table["category"].eq(source).idxmax(), "category"] = target
            return table

        edit_table("test.tsv", edit)

    run_base_study(primary=SLICE_ENDPOINT)
    first, second, *_ = sorted({*read_tsv(Path("test.tsv"))["category"]} - {"negation"})
    move_first_row(first, second)
    assert compute_status(primary=SLICE_ENDPOINT) == "planned"
    move_first_row(first, "negation")
    assert compute_status(primary=SLICE_ENDPOINT) == "untestable"


def test_edited_member_of_average_is_untestable(trained_project):
    run_base_study(**AVERAGE_SETTINGS)
    assert compute_status(**AVERAGE_SETTINGS | {"suites": [OTHER, TEST]}) == "planned"
    edit_table("other.tsv", lambda table: table[1:])
    assert compute_status(**AVERAGE_SETTINGS) == "untestable"


def test_legacy_preregistration_detects_dropped_rows_and_is_upgraded(analysed_project):
    path = Path("results/tiny/store/plans.json")
    (stored,) = read_json(path)["plans"]
    legacy_keys = ("question", "planned", "keys", "suite_digest", "extensions")
    write_json(path, {"plans": [{key: stored[key] for key in legacy_keys}]})
    assert compute_status(suites=[TEST | {"sample": 60}]) == "untestable"
    run_base_study()
    assert read_json(path)["plans"] == [stored]


@pytest.mark.parametrize("name", ["placebos", "replication", "sentiment", "short", "small"])
def test_published_preregistrations_are_planned(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = load_bundle_results(ROOT / "results/reference" / name / "runs.zip")
    assert results.preregistration
    assert get_status(results) == "planned"


def test_released_preregistration_is_planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests/stored/format-2.tar.xz") as archive:
        archive.extractall(filter="data")
    for results in (load_current_results("command.yaml"), load_bundle_results("command.zip")):
        assert results.preregistration.suite_digests[0].ids
        assert get_status(results) == "planned"


@pytest.mark.parametrize("study", ["tiny", "s2"])
@pytest.mark.parametrize("arms", [[AUGMENTED, CONTROL], [EDITED_ARM, FIXED_CONTROL]])
def test_preregistration_follows_reused_runs(analysed_project, study, arms):
    def load_changed_results(**changes):
        return load_results(study=study, arms=arms, suites=[TEST, OTHER], **changes)

    assert get_status(load_changed_results()) == "planned"
    assert get_status(load_changed_results(trials=4)) == "extended"
    for change in ({"margin": 0.05}, {"estimator": "median"}, {"primary": OTHER_ENDPOINT}):
        results = load_changed_results(**change)
        assert get_status(results) == "exploratory"
        hypothesis = results.hypothesis
        assert (hypothesis.margin, hypothesis.estimator, hypothesis.suite) == (0.01, "mean", "test")


def test_swapped_arms_do_not_start_new_preregistration(analysed_project):
    swapped_arms = [FIXED_CONTROL | {"name": "aug"}, AUGMENTED | {"name": "plain"}]
    hypothesis = load_results(study="s2", arms=swapped_arms, margin=0.05).hypothesis
    assert (hypothesis.arm, hypothesis.baseline, hypothesis.margin) == ("plain", "aug", 0.01)
    arms = [FIXED_CONTROL, EDITED_ARM]
    assert get_status(load_results(arms=arms, margin=0.05)) == "exploratory"
    assert get_status(load_results(arms=arms)) == "planned"


def test_inherited_preregistration_is_saved_and_reported(analysed_project):
    plan = run_base_study(REPORT_TARGETS, arms=[EDITED_ARM, FIXED_CONTROL], margin=0.05)
    assert load_table(plan, "contrasts").set_index("role")["margin"]["primary"] == 0.01
    assert "inherits their preregistered" in (plan.study_directory / "answer.txt").read_text()
    results = load_results(arms=[EDITED_ARM, FIXED_CONTROL], margin=0.05)
    assert get_status(results) == "exploratory"


def test_new_arm_is_planned_only_before_its_first_verdict(analysed_project):
    arms = [AUGMENTED, FIXED_CONTROL, EDITED_ARM | {"name": "new"}]
    contrasts = [{"arm": arm, "baseline": "plain"} for arm in ("new", "aug")]
    assert get_status(load_results(arms=arms, contrasts=contrasts)) == "planned"
    run_base_study(arms=arms, contrasts=contrasts[::-1])
    assert get_status(load_results(arms=arms, contrasts=contrasts)) == "exploratory"
    assert get_status(load_results(study="s2", arms=arms[:0:-1])) == "untestable"


def test_sibling_with_new_runs_has_own_preregistration(analysed_project):
    plan = run_base_study(study="s2", seed=1, margin=0.05)
    assert len(read_json(plan.study_directory / "store/plans.json")["plans"]) == 1
    assert get_status(load_results(study="s2", seed=1, margin=0.05)) == "planned"
    assert get_status(load_results()) == "planned"


def test_replaced_seed_is_untestable(trained_project):
    run_base_study(search="grid", grid_seeds=[1, 2, 3])
    assert compute_status(search="grid", grid_seeds=[1, 2, 3, 4]) == "extended"
    assert compute_status(search="grid", grid_seeds=[1, 2, 4]) == "untestable"


@pytest.mark.parametrize("is_linked_first", [False, True])
def test_preregistration_outlives_first_study(trained_project, is_linked_first):
    steps = [run_base_study, lambda: run_base_study(RUN_TARGETS, study="s2")]
    for step in steps[::-1] if is_linked_first else steps:
        step()
    shutil.rmtree("results/tiny")
    assert get_status(load_results(study="s2", margin=0.05)) == "exploratory"
    assert get_status(load_results(study="s2")) == "planned"


def test_clean_preserves_preregistration(analysed_project):
    run_base_study(RUN_TARGETS, arms=[EDITED_ARM, FIXED_CONTROL])
    run_cli("clean", "study.yaml", "--yes")
    results = load_results(arms=[EDITED_ARM, FIXED_CONTROL], margin=0.05)
    assert get_status(results) == "exploratory"


def test_extensions_in_siblings_count(analysed_project):
    assert compute_confidence_levels(study="s2", trials=4) == {0.99}
    shutil.rmtree("results/s2")
    assert compute_confidence_levels(trials=5) == {0.995}
    assert compute_confidence_levels(trials=3) == {0.95}


@pytest.mark.parametrize("project_name", ["trained_project", "analysed_project"])
def test_preregistration_follows_runs_through_bundles(request, project_name):
    request.getfixturevalue(project_name)
    write_study(**BASE_SETTINGS, study="s2")
    run_cli("export", "study.yaml", "-o", "runs.zip")
    assert get_status(load_bundle_results("runs.zip")) == "planned"
    assert get_status(load_bundle_results("runs.zip", margin=0.05)) == "exploratory"
    shutil.rmtree("results")
    run_cli("import", write_study(**BASE_SETTINGS, study="s3", margin=0.05), "runs.zip")
    assert compute_status(study="s3", margin=0.05) == "exploratory"
    assert compute_status(study="s3") == "planned"


def test_pooling_applies_smaller_preregistration(analysed_project):
    run_cli("export", write_study(**BASE_SETTINGS), "-o", "small.zip")
    Path("results/tiny/store/plans.json").unlink()
    run_base_study(trials=5, margin=0.05)
    run_cli("export", "study.yaml", "-o", "large.zip")
    assert get_status(load_bundle_results("large.zip")) == "planned"
    for bundles in (["small.zip", "large.zip"], ["large.zip", "small.zip"]):
        results = load_bundle_results(*bundles)
        assert (get_status(results), results.is_extended) == ("exploratory", True)


def test_damaged_sibling_blocks_only_studies_that_share_its_runs(analysed_project):
    Path("results/unrelated/store").mkdir(parents=True)
    Path("results/unrelated/store/plans.json").write_text("{")
    assert get_status(load_results(study="s2")) == "planned"
    Path("results/tiny/store/plans.json").write_text("{")
    with pytest.raises(DamagedFileError, match=r"tiny/store/plans\.json"):
        load_results(study="s2")


def test_builtin_studies_that_can_share_runs_have_same_test():
    files = [path for path in sorted(ROOT.glob("studies/*.yaml")) if path.stem != "own-data"]
    plans = [Plan(load_study(paths)) for paths in [[], *([file] for file in files)]]

    def list_recipes(plan):
        return {(plan.study.model, str(run.spec.recipe.identity)) for run in plan.runs}

    def describe_test(plan):
        hypothesis = get_primary_hypothesis(plan.study)
        size = compute_planned_size(hypothesis, [run.name for run in plan.runs])
        return hypothesis, size, plan.suite_paths[hypothesis.suite].name

    pairs = [pair for pair in combinations(plans, 2) if set.intersection(*map(list_recipes, pair))]
    assert pairs
    for first, second in pairs:
        assert describe_test(first) == describe_test(second)
