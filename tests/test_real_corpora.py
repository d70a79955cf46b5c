"""Compare the corpora with counts from the paper's released data. Requires CNLI_STUDY_MIRROR."""

import csv
import re
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import yaml

from cnli_study.auditing.file import audit_file
from cnli_study.base.errors import StudyError
from cnli_study.base.files import read_json
from cnli_study.config.load import load_study
from cnli_study.data import perturb
from cnli_study.data.link import link_edits
from cnli_study.data.sampling import compute_text_keys
from cnli_study.data.slices import compute_slice_masks
from cnli_study.domain.tasks import NLI
from cnli_study.plan.plan import Plan
from tiny import load_table, run_workflow

pytestmark = pytest.mark.xdist_group("corpora")
PUBLISHED_SNLI_ARM = {
    "name": "snli",
    "like": "snli_published",
    "train": [f"snlisub{index}" for index in range(5)],
}


def build_audited_plan(mirror, **settings):
    study_settings = {"study": "real", "mirror": str(mirror), "offline": True, **settings}
    Path("study.yaml").write_text(yaml.safe_dump(study_settings))
    run_workflow("audit")
    return Plan(load_study([Path("study.yaml")]))


@pytest.fixture(scope="module")
def plan(mirror, tmp_path_factory):
    suites = ["mnli", "stress_rebuilt", "glue_diagnostic", "hans", "cnli_test", "anli"]
    with chdir(tmp_path_factory.mktemp("real")):
        plan = build_audited_plan(
            mirror, arms=[PUBLISHED_SNLI_ARM, "cnli", "cnli_seed"], suites=suites
        )
        run_workflow("table1")
        yield plan


def test_ngram_counts_match_paper_table_1(plan):
    type_counts = load_table(plan, "ngrams").groupby("train_set")["types"].agg(list).to_dict()
    assert type_counts == {
        "snli-snlisub0": [6178, 30395, 52205, 59911],
        "snli-snlisub1": [6176, 30471, 52619, 60684],
        "snli-snlisub2": [6176, 30471, 52619, 60684],
        "snli-snlisub3": [6107, 30183, 51659, 59240],
        "snli-snlisub4": [6249, 30589, 52609, 60482],
        "cnli": [4788, 21611, 36339, 42470],
        "cnli_seed": [3507, 13003, 19889, 21458],
    }
    assert (load_table(plan, "table1")["snli"] / 1000).round(1).tolist() == [6.2, 30.4, 52.3, 60.2]


def test_audit_finds_known_data_problems(plan):
    audit = read_json(plan.study_directory / "audit.json")
    assert audit["train_sets"]["cnli"]["conflicting_pairs"] == 37
    assert audit["same_data"] == [["snli-snlisub1", "snli-snlisub2"]]
    assert audit["suites"]["mnli"]["dropped"] == 353


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mnli", {"all": 19_647, "matched": 9_815, "mismatched": 9_832}),
        ("stress_rebuilt", {"antonym": 3_295, "numerical_reasoning": 7_596, "negation": 19_647}),
        ("glue_diagnostic", {"lexical_semantics": 368, "predicate_argument_structure": 424, "logic": 364, "knowledge": 284}),
        ("hans", {"all": 0, "non_entailment": 15_000, "subsequence/entailment": 5_000}),
        ("cnli_test", {"original": 400, "revised_premise": 800, "revised_hypothesis": 800}),
        ("anli", {"r1": 1_000, "r2": 1_000, "r3": 1_200}),
    ],
)  # fmt: skip
def test_slice_sizes(plan, name, expected):
    table = pd.read_parquet(plan.get_table_path(plan.suite_tables[name]))
    masks = compute_slice_masks(table, plan.study.get_suite(name))
    assert {key: sum(masks.get(key, [])) for key in expected} == expected
    assert table["id"].is_unique


def test_cnli_matches_combined_file_in_groups_of_five(plan, mirror):
    cnli, cnli_originals = plan.train_sets[-2:]
    table = pd.read_parquet(plan.get_table_path(cnli.table))
    combined = pd.read_csv(mirror / "cnli/all_combined/train.tsv", sep="\t", na_filter=False)
    rows = table[["premise", "hypothesis", "label"]].to_numpy().tolist()
    assert sorted(rows) == sorted(combined.map(str.strip).to_numpy().tolist())
    assert set(table["group"].value_counts()) == {5}
    assert (table.query("role == 'edit'")["edit_size"] >= 0).all()
    validation_sizes = [
        len(pd.read_parquet(plan.get_table_path(train_set.validation)))
        for train_set in (cnli, cnli_originals)
    ]
    assert validation_sizes == [1000, 200]


def test_tautologies_truncate_expected_sentence_count(plan):
    mnli = pd.read_parquet(plan.get_table_path(plan.suite_tables["mnli"]))
    stress = pd.read_parquet(plan.get_table_path(plan.suite_tables["stress_rebuilt"]))
    for category, side, phrase, expected_count in (
        ("negation", "hypothesis", "and false is not true", 345),
        ("length_mismatch", "premise", "and true is true", 1_357),
    ):
        changed = stress[stress["category"] == category][side].str.replace(phrase, "")
        pairs = zip(mnli[side], changed, strict=True)
        assert (
            sum(re.findall(r"\w+", old) != re.findall(r"\w+", new) for old, new in pairs)
            == expected_count
        )


@pytest.mark.parametrize(
    ("category", "section", "name", "byte_count"),
    [
        ("negation", "mismatched", "negation_mismatched", 2_679_179),
        ("word_overlap", "mismatched", "taut2_mismatched", 2_600_523),
        ("length_mismatch", "matched", "length_mismatch_matched", 3_171_889),
    ],
)
def test_rebuilt_stress_text_matches_official_size(plan, category, section, name, byte_count):
    table = plan.suite_tables["stress_rebuilt"]
    mnli, stress = (
        pd.read_parquet(plan.get_table_path(source)) for source in (table.inputs[1], table)
    )
    side, phrase = perturb._TAUTOLOGIES[category]
    rows = zip(mnli[f"raw_{side}"], mnli[f"{side}_parse"], strict=True)
    mnli[f"raw_{side}"] = [
        perturb.insert_phrase_unstripped(text, phrase, parse) for text, parse in rows
    ]
    section_rows = mnli[mnli["section"] == section]
    text = (
        section_rows["raw_premise"]
        + section_rows["raw_hypothesis"]
        + section_rows["label"]
        + f"multinli_0.9_{name}.jsonl"
    )
    assert len("".join(text).encode()) + 24 * len(section_rows) + 16 == byte_count
    scored = stress[stress["category"] == category]
    assert scored[side].tolist() == [sentence.strip() for sentence in mnli[f"raw_{side}"]]


def test_builtin_corpora_support_audit_and_concatenation(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNLI_STUDY_MIRROR", str(mirror))
    result = audit_file(str(mirror / "cnli/original/test.tsv"), {}, ["cnli_test"], NLI)
    assert result["against"]["cnli_test"]["pairs"] == 400
    arms = [{"name": "two", "train": {"files": ["snlisub0", "snlisub1"]}, "validation": "cnli_dev"}]
    combined_plan = build_audited_plan(mirror, arms=arms, suites=["cnli_test"])
    assert (
        len(pd.read_parquet(combined_plan.get_table_path(combined_plan.train_sets[0].table)))
        == 8_329 + 8_315
    )


def test_documented_counts_match_data(plan, mirror):
    def read_cnli(**options):
        parts = ("original", "revised_premise", "revised_hypothesis")
        files = [mirror / f"cnli/{part}/train.tsv" for part in parts]
        tables = [pd.read_csv(file, sep="\t", na_filter=False, **options) for file in files]
        return pd.concat(tables, keys=parts)[["sentence1", "sentence2"]]

    has_trailing_space = read_cnli().map(lambda text: text.endswith(" ")).any(axis=1)
    assert (has_trailing_space.sum(), has_trailing_space["original"].sum()) == (275, 0)
    assert (read_cnli() != read_cnli(quoting=csv.QUOTE_NONE)).any(axis=1).sum() == 43
    mnli = pd.read_parquet(plan.get_table_path(plan.suite_tables["mnli"]))
    assert mnli["premise"].str.match(r"[.!?].*\w").sum() == 26
    published = [
        pd.read_parquet(plan.get_table_path(train_set.table)) for train_set in plan.train_sets[:5]
    ]
    assert round(sum(table["premise"].nunique() for table in published) / 5, -2) == 3_800


@pytest.mark.slow
def test_subsamples_are_distinct_deterministic_and_correctly_sized(mirror, tmp_path):
    def build_subsamples(directory_name):
        (tmp_path / directory_name).mkdir()
        with chdir(tmp_path / directory_name):
            plan = build_audited_plan(
                mirror, arms=[{"like": "snli", "pool": "snli_test"}], suites=["cnli_test"]
            )
            test = pd.read_parquet(plan.get_table_path(plan.suite_tables["cnli_test"]))
            return [
                pd.read_parquet(plan.get_table_path(train_set.table))
                for train_set in plan.train_sets
            ], test

    (first, test), (second, _) = build_subsamples("a"), build_subsamples("b")
    assert [len(table) for table in first] == [8_330] * 5
    assert len({tuple(table["id"]) for table in first}) == 5
    assert all(table.equals(repeat) for table, repeat in zip(first, second, strict=True))
    assert all(2_700 < table["premise"].nunique() < 3_000 for table in first)
    assert (
        not compute_text_keys(pd.concat(first), NLI.inputs)
        .isin(compute_text_keys(test, NLI.inputs))
        .any()
    )


def test_third_party_files_have_expected_counts(mirror):
    def audit_extra_file(name, **options):
        return audit_file(str(mirror / "extras" / name), options, [], NLI)

    llama = audit_extra_file(
        "llama2_edits/train.tsv", seeds=str(mirror / "extras/llama2_edits/seeds.tsv")
    )
    links = [
        llama["links"][key] for key in ("one_seed", "several_seeds", "same_as_seed", "unlinked")
    ]
    assert (llama["rows"], llama["seeds"], links) == (8_101, 1_665, [6_330, 100, 6, 0])
    with pytest.raises(StudyError, match="edit_premise: new_premise, edit_label: new_label"):
        audit_extra_file("disco_sample.jsonl")
    disco = audit_extra_file(
        "disco_sample.jsonl", columns={"edit_premise": "new_premise", "edit_label": "new_label"}
    )
    assert (disco["edits"], disco["links"]["unlinked"]) == (200, 0)
    assert [audit_extra_file("paired_lexical.csv")[key] for key in ("rows", "seeds")] == [200, 0]
    paired = audit_extra_file("paired_lexical.csv", seeds=str(mirror / "cnli/original/train.tsv"))
    assert (paired["seeds"], paired["edits"]) == (100, 100)
    sample = audit_extra_file("snli_train_1pct.jsonl")
    assert sample["rows"] + sample["dropped"] == 5_502
    assert audit_extra_file("diagnostic-full.tsv")["rows"] == 1_104


@pytest.fixture(scope="module")
def sentiment_plan(mirror, tmp_path_factory):
    llama = {
        "path": f"{mirror}/extras/llama2_imdb/new.tsv",
        "seeds": f"{mirror}/extras/llama2_imdb/orig.tsv",
        "link": "aligned",
    }
    arms = [
        "imdb_cad",
        {"like": "imdb", "size": "imdb_cad"},
        {"name": "llama2", "train": llama, "validation": "imdb_cad_dev"},
    ]
    suites = ["amazon", "yelp", "semeval", "sst2", "imdb_cad_test", "imdb_contrast"]
    with chdir(tmp_path_factory.mktemp("sentiment")):
        plan = build_audited_plan(mirror, extends="sentiment", arms=arms, suites=suites, trials=1)
        yield plan


@pytest.mark.slow
def test_sentiment_corpora_have_expected_rows_and_links(sentiment_plan):
    audit = read_json(sentiment_plan.study_directory / "audit.json")
    row_counts = {
        name: entry["rows"] for name, entry in (audit["suites"] | audit["train_sets"]).items()
    }
    assert list(row_counts.values())[:8] == [4000 - 372, 4455, 6462, 1821, 976, 976, 3414, 3414]
    cad, llama = audit["train_sets"]["imdb_cad"], audit["train_sets"]["llama2"]
    assert (cad["links"], cad["label_change_share"]) == (
        {"one_seed": 1706, "several_seeds": 0, "same_as_seed": 1, "unlinked": 0},
        1,
    )
    assert (llama["edits"], llama["links"]["unlinked"]) == (1681, 0)
    assert [overlap for overlap in audit["overlaps"] if overlap["train_set"] == "imdb-0"] == []


@pytest.mark.slow
def test_reviews_link_correctly_with_and_without_ids(sentiment_plan, mirror):
    raw = pd.read_csv(mirror / "imdb_cad/train_paired.tsv", sep="\t")
    table = pd.read_parquet(sentiment_plan.get_table_path(sentiment_plan.train_sets[0].table))
    assert table["role"].tolist() == ["seed", "edit"] * 1707
    assert table["group"].tolist() == list(map(str, pd.factorize(raw["batch_id"])[0]))
    shuffled = table.sample(frac=1, random_state=0)
    linked, _ = link_edits(shuffled[["text", "label", "role"]], ["text"])
    assert (linked.groupby(shuffled["group"])["group"].nunique() == 1).mean() >= 0.98
