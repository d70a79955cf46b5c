"""Build paper/methods.md from the study's settings, its run records and its corpus credits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count, format_percent, join_words
from cnli_study.base.package import __version__
from cnli_study.checks.registry import CheckOutcome
from cnli_study.config.arm import Arm
from cnli_study.config.corpus import Corpus
from cnli_study.config.schema import Experiment
from cnli_study.config.shorthand import load_catalogue
from cnli_study.domain.selections import SELECTIONS
from cnli_study.learners.kind import TrainingSummary
from cnli_study.report.escaping import escape_markdown
from cnli_study.report.summary import (
    describe_arm_data,
    describe_arm_role,
    describe_run_counts,
    describe_task,
)
from cnli_study.report.titles import (
    describe_checkpoint,
    describe_hypothesis,
    format_confidence_level,
    get_suite_titles,
)
from cnli_study.report.warnings import build_preregistration_warnings
from cnli_study.stats.metrics import MetricInput
from cnli_study.stats.score_formatting import format_margin

# Completes a sentence that starts with "All" or "All other". The placeholder is a percentage.
MULTIPLE_COMPARISONS_TEMPLATE = (
    "comparisons form one family, whose false discovery rate is controlled at {} (Benjamini and "
    "Hochberg 1995), with intervals adjusted accordingly (Benjamini and Yekutieli 2005)."
)
PRIOR_MATCHING_METHOD = (
    "To control for label bias, we also applied prior matching to each run: one constant was added "
    "to each label's logit, so that its predictions on a test set had the gold label frequencies. "
    "A gain or loss survives prior matching if the prior-matched difference has the same verdict, "
    "and a gain on a slice with one gold label counts only if it survives."
)


def _format_distinct_values(values: Iterable[float], format_spec: str = "g") -> str:
    """Return the distinct values as `1, 2 or 3`, or their range if there are more than four."""
    texts = [format(value, format_spec) for value in sorted(set(values))]
    return f"{texts[0]} to {texts[-1]}" if texts[4:] else join_words(texts, "or")


def _format_credits(corpora: Iterable[Corpus | None]) -> str:
    """Return `; from CREDIT` for each distinct credit, concatenated."""
    credits = dict.fromkeys(corpus.credit for corpus in corpora if corpus and corpus.credit)
    return "".join(f"; from {credit}" for credit in credits)


def get_licence(corpus: Corpus) -> str:
    """Return the corpus's licence, or "" if it has none.

    For a built-in corpus it is the catalogue's, since stored settings may predate a correction.
    """
    entry = load_catalogue()["corpora"].get(corpus.name)
    return str(
        entry["licence"] if entry and entry["credit"] == corpus.credit else corpus.licence or ""
    )


def _describe_training(model_results: StudyResults) -> list[str]:
    runs = load_table(model_results, "runs")
    summary = TrainingSummary(
        study=model_results.study,
        records=[run.record for run in model_results.runs],
        task=describe_task(model_results),
        run_counts=describe_run_counts(model_results, runs),
        step_counts=_format_distinct_values(runs["steps"], ","),
        batch_sizes=_format_distinct_values(runs["batch_size"]),
        learning_rates=_format_distinct_values(runs["lr"]),
    )
    return model_results.learner_kind.describe_training(summary)


def _describe_training_data(results: StudyResults) -> Iterator[str]:
    study, arm_titles = results.study, results.study.arm_titles

    def describe_arm(arm: Arm) -> str:
        details = describe_arm_data(results, arm)
        if role := describe_arm_role(results, arm):
            details = f"{role}; {details}"
        if arm.steps_like:
            details += f"; trained for as many steps as {arm_titles.get(arm.steps_like)}"
        if arm.input != "pair":
            details += f"; with only the {arm.input} as input"
        details += _format_credits([*arm.base, *arm.train, arm.pool])
        return f"{arm_titles[arm.name]} ({details})"

    yield f"The training data were {join_words(map(describe_arm, study.arms))}."
    outcomes = filter_rows(
        load_table(results, "checks"),
        check="equal_data",
        **(study.primary.model_dump(include={"arm", "baseline"}) if study.primary else {}),
    )["outcome"]
    design = (
        "comparison of equal amounts of data" if {*outcomes} == {CheckOutcome.PASSED} else "design"
    )
    yield f"The {design} follows Huang, Liu and Bowman (2020)."


def _describe_evaluation(results: StudyResults) -> Iterator[str]:
    study = results.study
    suite_descriptions = [
        f"{get_suite_titles(results)[suite.name]} ({'a sample of ' if suite.sample else ''}"
        f"{format_count(results.audit['suites'][suite.name]['rows'], 'example')}"
        f"{_format_credits([suite.data, suite.perturb])})"
        for suite in study.suites
    ]
    selection = SELECTIONS[study.primary_selection]
    selection_metric = study.get_metric(study.selection_metric)
    metric_title = (
        "the lowest accuracy over the gold labels"
        if selection_metric.uses_slices
        else selection_metric.title
    )
    criterion = ""
    if selection.validates_on and not selection.score and results.learner_kind.saves_checkpoints:
        criterion = (
            f" (by {metric_title}, validated every {format_count(study.validate_every, 'step')})"
        )
    yield (
        f"From each run we selected the checkpoint {describe_checkpoint(results)}{criterion}, and "
        f"scored it on {join_words(suite_descriptions)}."
    )
    yield from _describe_metrics(study)


def _describe_metrics(study: Experiment) -> Iterator[str]:
    """Yield a definition of each metric that is not plain accuracy, and any positive labels."""
    for name in dict.fromkeys(name for suite in study.suites for name in suite.metrics):
        metric = study.get_metric(name)
        if metric.input is MetricInput.SCORES:
            direction = "higher" if metric.higher_is_better else "lower"
            yield f"The metric {name} is a mean over examples, where {direction} is better."
        elif metric.description:
            yield f"The metric {metric.title} is {metric.description}."
    for suite in study.suites:
        if any(metric.uses_positive for metric in suite.metrics.values()):
            title = suite.title or suite.name
            yield (
                f"On {title}, the positive label is {suite.positive}."
                if suite.positive
                else f"On {title}, we averaged over each label as the positive one."
            )


def _describe_margins(results: StudyResults) -> str:
    """Return a phrase such as `±1 point for accuracy and ±0.02 for R3`."""
    study, suites_by_margin = results.study, defaultdict(list)
    for suite in study.suites:
        for name, metric in suite.metrics.items():
            margin = format_margin(study.get_margin(name, suite.name), metric)
            suites_by_margin[metric.title, margin].append(suite.title or suite.name)
    margin_counts = Counter(title for title, _ in suites_by_margin)
    return join_words(
        f"\u00b1{margin} for {title}"
        + (f" on {join_words(suites)}" if margin_counts[title] > 1 else "")
        for (title, margin), suites in suites_by_margin.items()
    )


def _describe_statistics(results: StudyResults) -> Iterator[str]:
    study = results.study
    if not study.contrasts:
        return
    statistic = {
        "mean": "the mean difference between runs of the same trial (one learning rate, batch "
        "size and random seed)",
        "median": "the difference between the medians of their runs",
    }[study.estimator]
    yield (
        f"Two training conditions are compared by {statistic}, with a "
        f"{format_confidence_level(results)} confidence interval that accounts for variation "
        "between trials, training sets and groups of test examples "
        f"({study.resamples:,} bootstrap resamples)."
    )
    if primary := results.hypothesis:
        yield f"The primary comparison was {describe_hypothesis(results, primary)}."
    yield from build_preregistration_warnings(results)
    yield (
        f"{'All other' if primary else 'All'} "
        f"{MULTIPLE_COMPARISONS_TEMPLATE.format(format_percent(results.alpha))}"
    )
    margins = _describe_margins(results)
    yield f"Two conditions are equivalent when the interval lies within {margins}."
    if results.averages:
        yield (
            "An average of test sets is an unweighted mean within each run, and examples that "
            "they share are resampled together."
        )
    if load_table(results, "contrasts")["levelled_difference"].notna().any():
        yield PRIOR_MATCHING_METHOD


def render_methods_document(
    paragraphs: dict[str, list[str]], bullet_lists: dict[str, list[str]]
) -> str:
    """Return a Markdown document with one section per heading, omitting empty sections.

    Args:
        paragraphs: The unescaped sentences of each prose section, by heading.
        bullet_lists: The unescaped items of each list section, by heading. Duplicates are removed.
    """
    bodies = {
        heading: escape_markdown(" ".join(sentences)) for heading, sentences in paragraphs.items()
    }
    for heading, items in bullet_lists.items():
        bodies[heading] = "\n".join(f"- {escape_markdown(item)}" for item in dict.fromkeys(items))
    return "# Methods\n" + "".join(
        f"\n## {heading}\n\n{body}\n" for heading, body in bodies.items() if body
    )


def build_methods_markdown(per_model_results: list[StudyResults], limitations: list[str]) -> str:
    """Return the text of paper/methods.md. Only its Training section is repeated per model."""
    first_results = per_model_results[0]
    paragraphs = {
        "Data": list(_describe_training_data(first_results)),
        "Training": [
            sentence
            for model_results in per_model_results
            for sentence in _describe_training(model_results)
        ],
        "Testing": list(_describe_evaluation(first_results)),
        "Statistics": [
            *_describe_statistics(first_results),
            f"The analysis used cnli-study {__version__}.",
        ],
    }
    credits = [
        f"{corpus.credit}." + (f" Licence: {get_licence(corpus)}." if corpus.licence else "")
        for corpus in first_results.study.corpora
        if corpus.credit
    ]
    return render_methods_document(
        paragraphs, {"Limits to report": limitations, "Corpora": credits}
    )
