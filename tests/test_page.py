"""The HTML report in Chromium, at phone and desktop widths and in print."""

import base64
import re
import shutil
import subprocess
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from cnli_study.base.package import ROOT
from cnli_study.base.table_files import read_frame, read_table_metadata, write_parquet
from cnli_study.domain.record import RunRecord
from cnli_study.domain.tasks import NLI
from cnli_study.store.layout import get_predictions_path
from tiny import (
    AUGMENTED,
    CONTROL,
    REPORT_TARGETS,
    RUN_TARGETS,
    TEST,
    prepare_study,
    run_study,
    write_project,
)

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which("chromium") and shutil.which("pdftotext")),
        reason="Chromium or poppler is not installed",
    ),
    pytest.mark.xdist_group("page"),
]
MARKUP = "<script>document.title='broken'</script>"
LONG_TITLE = "Counterfactually_augmented_by_a_large_model & checked"
BASE_SETTINGS = {
    "arms": [
        {**AUGMENTED, "title": LONG_TITLE},
        {**CONTROL, "title": "Ordinary", "draws": "per_trial"},
    ],
    "suites": [{**TEST, "title": "Hard cases", "metrics": ["accuracy", "r3"]}],
    "trials": 4,
    "epochs": 1,
    "estimator": "mean",
}
# Each study's changes to `BASE_SETTINGS`, and the phrases that its header must contain.
STUDIES = {
    "worse on a slice, partial, with a failed run": (
        {"trials": 6, "partial": True, "primary": {"arm": "aug", "baseline": "plain", "suite": "test", "slice": "negation"}},
        ["does worse than Ordinary on Hard cases: negation", "provisionally, after 10 of 12 runs", "1 failed", "end of training disagrees"],
    ),
    "equivalent, with a sweep": (
        {"margin": 0.3, "trials": 3, "sweep": {"arm": "aug", "baseline": "plain", "fractions": [0.5]}},
        ["equally well on Hard cases, to within 30 points", "None failed", "end of training disagrees (+0.6 points, inconclusive"],
    ),
    "two models": (
        {"trials": 3, "models": ["./model", {"name": "second", "model": "./model", "learning_rates": [1e-2]}]},
        ["not the same with every model", "does better than Ordinary", "With second:"],
    ),
}  # fmt: skip
# Returns the elements that overflow the viewport or their own box, and numbers that wrap.
FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("td, th, img, dd, h1, p, li, pre, .row > :not(svg)")]
  .filter(element => {
    const box = element.getBoundingClientRect(), text = document.createRange();
    text.selectNodeContents(element);
    const textBox = text.getBoundingClientRect();
    return box.width && (Math.max(box.right, textBox.right) > innerWidth || box.left < 0
      || textBox.right > box.right + 1
      || element.matches(".number:not(th)") && text.getClientRects().length > 1);
  }).map(element => element.outerHTML.slice(0, 200))"""
READ_VERDICT_ROWS_SCRIPT = """() => [...document.querySelectorAll("tbody tr, .row")].filter(row => row.querySelector(".badge"))
  .map(row => ({
    height: row.getBoundingClientRect().height,
    name: row.querySelector(".name").textContent,
    numbers: [...row.querySelectorAll(".number")].map(cell => cell.textContent),
    verdict: row.querySelector(".badge").textContent,
  }))"""


def inject_predictions(plan, study_name):
    """Overwrite every run's predictions with random ones that give the verdict in `study_name`.

    The accuracy of `aug` differs from the control's by `effect` at the primary selection, and not
    at all at the last checkpoint.
    """
    rng = np.random.default_rng(0)
    for run in plan.runs:
        effect = {"w": -0.6, "e": 0, "t": 0.5 * (run.name.model == "model")}[study_name[0]]
        record = RunRecord.read(run.spec.link)
        # Give each selection a distinct step, because selections with one step share one file.
        checkpoints = {
            selection: replace(checkpoint, step=index)
            for index, (selection, checkpoint) in enumerate(record.checkpoints.items())
        }
        replace(record, checkpoints=checkpoints).write(run.spec.link)
        for path in run.spec.link.glob("predictions/*/*.parquet"):
            table, is_augmented = read_frame(path), run.train_set.arm.name == "aug"
            has_effect = is_augmented and path.parent.name != "last"
            accuracy = (0.95 if effect < 0 else 0.45) + effect * has_effect
            wrong_labels = table["label"].map(
                dict(zip(NLI.labels, np.roll(NLI.labels, 1), strict=True))
            )
            predictions = table["label"].where(rng.random(len(table)) < accuracy, wrong_labels)
            if "failed" in study_name and is_augmented and run.name.trial_index == 0:
                predictions = "neutral"
            scored_path = get_predictions_path(
                run.spec.link,
                checkpoints[path.parent.name].step,
                read_table_metadata(path)["examples"],
            )
            write_parquet(
                scored_path, table.assign(prediction=predictions), read_table_metadata(path)
            )


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] if index else [])
        for index, name in enumerate(STUDIES)
    ],
)
def report(request, tmp_path_factory, tiny_model, real_figures):
    """Return the path of a study's report.html, and the phrases expected in its header."""
    changes, expected_phrases = STUDIES[request.param]
    with chdir(write_project(tmp_path_factory.mktemp("page") / "project", tiny_model)):
        suite = pd.read_csv("test.tsv", sep="\t")
        suite.assign(premise=suite["premise"] + MARKUP).to_csv("test.tsv", sep="\t", index=False)
        trained_settings = {
            **BASE_SETTINGS,
            **changes,
            "partial": False,
            "trials": min(5, changes["trials"]),
        }
        inject_predictions(run_study(RUN_TARGETS, **trained_settings), request.param)
        prepare_study(**{**trained_settings, "trials": changes["trials"]})
        with real_figures():
            plan = run_study(REPORT_TARGETS, **{**BASE_SETTINGS, **changes})
        return (plan.output_directory / "report.html").absolute(), expected_phrases


def open_page(browser, path, width):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    page.goto(path.as_uri())
    return page


def test_first_screen_has_conclusion_without_internal_names(browser, report):
    page = open_page(browser, report[0], 1280)
    header = page.inner_text("header")
    shared_phrases = [
        "Does a model trained on",
        "Model",
        "Data",
        "Runs",
        "Largest gain",
        "Largest loss",
    ]
    assert [phrase for phrase in shared_phrases + report[1] if phrase not in header] == []
    assert not re.search(r"in_domain|\btrial\(s\)|\b1 (pairs|runs|rows)|[-\u2212]0\.0\b", header)
    next_step_box = page.locator("#next").bounding_box()
    assert (
        page.locator("#limits").bounding_box()["y"]
        < next_step_box["y"] + next_step_box["height"]
        < 800
    )
    assert "`" not in page.inner_text("body")
    assert page.title() == "tiny: cnli-study report"


@pytest.mark.parametrize("width", [390, 1280])
def test_content_does_not_overflow(browser, report, width):
    page = open_page(browser, report[0], width)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    heights = [row["height"] for row in page.evaluate(READ_VERDICT_ROWS_SCRIPT)]
    assert (len(heights) > 20, min(heights) > 0, max(heights) < 250) == (True, True, True)


def test_print_expands_sections_and_keeps_rows_intact(browser, report, tmp_path):
    page = open_page(browser, report[0], 688)  # The width of A4 without its margins, in CSS pixels.
    page.pdf(path=tmp_path / "a.pdf", format="A4")
    printed_text = subprocess.check_output(
        ["pdftotext", "-layout", tmp_path / "a.pdf", "-"], text=True
    )
    page.emulate_media(media="print")
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []
    verdict_rows = [
        row
        for row in page.evaluate(READ_VERDICT_ROWS_SCRIPT)
        if row["verdict"] not in ("ok", "collapsed")
    ]
    assert len(verdict_rows) >= 24
    printed_pages = printed_text.split("\f")
    for row in verdict_rows:
        cells = [*filter(None, row["numbers"]), row["verdict"]]
        pattern = r" +".join(re.escape(cell).replace(r"\ ", " +") for cell in cells)
        assert any(
            re.search(pattern, text) and row["name"][:10] in text for text in printed_pages
        ), row
    assert "format_version" in page.locator("#settings").text_content()
    assert "format_version" not in printed_text


def test_downloads_match_output_files(browser, report):
    page, output_directory = open_page(browser, report[0], 1280), report[0].parent
    for name in ("tables/contrasts.tsv", "figures/figure1.pdf", "config.resolved.yaml"):
        with page.expect_download() as download:
            page.locator(f"a[download='{name.rpartition('/')[2]}']").first.click()
        assert download.value.path().read_bytes() == (output_directory / name).read_bytes()
    data_uri = page.locator("a[download='figure1.svg']").first.get_attribute("href")
    assert b"<svg" in base64.b64decode(data_uri.partition(",")[2])


def test_dark_theme_has_dark_background(browser, report):
    page = open_page(browser, report[0], 1280)
    page.emulate_media(color_scheme="dark")
    style = "getComputedStyle(document.body)"
    colours = [page.evaluate(f"{style}.{key}") for key in ("backgroundColor", "color")]
    background, foreground = (int(re.search(r"\d+", colour)[0]) for colour in colours)
    assert background < 50 < 200 < foreground


PUBLISHED_REPORT = ROOT / "results/reference/short/report.html"


def test_phone_first_screen_has_conclusion_and_next_step(browser):
    page = open_page(browser, PUBLISHED_REPORT, 390)
    command = page.locator("header pre")
    assert command.bounding_box()["y"] + command.bounding_box()["height"] < 800
    header = page.inner_text("header")
    for phrase in (
        "A single run decides",
        "paper has 20",
        "Only a sample",
        "further runs",
        "hours",
        "trials=",
        "CNLI seeds (only the original",
    ):
        assert phrase in header


def test_phone_figures_and_forest_axis_are_legible(browser):
    page = open_page(browser, PUBLISHED_REPORT, 390)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    scale_factors = page.evaluate(
        "[...document.images].map(image => image.width / image.getAttribute('width'))"
    )
    assert (len(scale_factors) > 30, min(scale_factors) > 0.75) == (True, True)
    assert "0" in page.locator(".axis").first.locator("text").all_text_contents()
    assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []


def test_forest_has_every_verdict_with_prior_matching_note(browser):
    page = open_page(browser, PUBLISHED_REPORT, 1280)
    rows = page.locator(".forest .row:not(.axis)").all_text_contents()
    contrasts = pd.read_csv(PUBLISHED_REPORT.parent / "tables/contrasts.tsv", sep="\t")
    assert len(rows) == (contrasts["selection"] == "in_domain").sum()
    assert all("prior matching" in row for row in rows if re.search("better|worse", row))


def test_empty_tables_are_not_downloadable(browser):
    page = open_page(browser, PUBLISHED_REPORT, 1280)
    file_names = {link.get_attribute("download") for link in page.locator(".downloads a").all()}
    assert {"audit.json", "references.bib"} <= file_names
    assert file_names.isdisjoint({"inflation.tsv", "break_even.tsv", "exploratory.tsv"})
    assert page.locator("#examples").count() == 0
