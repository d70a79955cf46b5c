"""Check the manual against the code, and the published tables against their bundles."""

import re

import pandas as pd
import pytest

from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_tsv
from cnli_study.bundles.bundle import open_sources
from cnli_study.checks.registry import CHECKS, CheckOutcome
from cnli_study.config import corpus, schema
from cnli_study.config.load import find_study, load_study
from cnli_study.plan.plan import Plan
from doc_tables import PAGES, REFERENCE_DIRECTORY, regenerate_page
from tiny import run_cli, skip_figures_in_analyse


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_match_their_sources(page):
    assert page.read_text() == regenerate_page(page), "Run: python tests/doc_tables.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_every_check_is_documented():
    page = (ROOT / "docs/checks.md").read_text()
    documented_names = {*re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)} - {*CheckOutcome}
    assert documented_names == {*CHECKS}


def test_every_config_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    models = (
        schema.Study,
        schema.Arm,
        schema.Suite,
        corpus.Corpus,
        corpus.CorpusFile,
        schema.Claim,
    )
    keys = [field.alias or key for model in models for key, field in model.model_fields.items()]
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    "study_directory",
    sorted({path.parent for path in REFERENCE_DIRECTORY.glob("*/*.zip")}),
    ids=lambda directory: directory.name,
)
def test_published_tables_match_their_bundles(study_directory, tmp_path, monkeypatch):
    """The tables also have the documented columns, and the bundles hold the built-in study."""
    skip_figures_in_analyse(monkeypatch)
    run_cli("analyse", *study_directory.glob("*.zip"), "--out", tmp_path)
    documented_tables = re.findall(
        r"^\| `(\w+\.tsv)` \| `(.*)` \|", (ROOT / "docs/outputs.md").read_text(), re.MULTILINE
    )
    assert len(documented_tables) == 13
    for name, columns in documented_tables:
        expected = read_tsv(study_directory / "tables" / name)
        pd.testing.assert_frame_equal(read_tsv(tmp_path / "tables" / name), expected, atol=1e-6)
        assert " ".join(expected).startswith(columns.partition(" entailment")[0])
    built_in_plan = Plan(load_study([find_study(study_directory.name)]))
    expected_specs = [run.spec for run in built_in_plan.runs]
    for bundle in open_sources(sorted(study_directory.glob("*.zip")), tmp_path):
        assert [run.spec for run in Plan(bundle.study).runs] == expected_specs


def test_published_bundles_total_under_15_mb():
    assert sum(path.stat().st_size for path in REFERENCE_DIRECTORY.glob("*/*.zip")) < 15e6
