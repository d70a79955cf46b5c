"""Build the tables of the HTML page, as DataFrames of display text."""

import numpy as np
import pandas as pd

from cnli_study.analysis.aggregate import get_label_columns
from cnli_study.analysis.lexical import ANY_NEGATION
from cnli_study.analysis.predictions import load_outcomes
from cnli_study.analysis.result_tables import filter_rows, load_table
from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count
from cnli_study.base.redaction import redact_secrets
from cnli_study.base.table_files import read_frame
from cnli_study.domain.audit import TableAudit
from cnli_study.report.corpus_words import load_quotable_words
from cnli_study.report.methods import get_licence
from cnli_study.stats.score_formatting import format_value

_TOP_WORD_COUNT = 6
_MAX_TRAIN_SETS_PER_ARM = 5
_MAX_EXAMPLES_PER_ARM = 5


def _format_column(
    results: StudyResults, table: pd.DataFrame, column: str, sign: str = ""
) -> list[str]:
    """Format each value in `column` according to the metric of its row."""
    cells = zip(table[column], table["metric"], strict=True)
    return [format_value(value, results.study.get_metric(metric), sign) for value, metric in cells]


def pivot_by_arm(
    results: StudyResults, table: pd.DataFrame, column: str, sign: str = ""
) -> pd.DataFrame:
    """Return the formatted `column` as [endpoint, arm], both in order of appearance in `table`.

    `sign` is the sign option of the format specification, such as `+`.
    """
    endpoint_columns = ["suite", "slice", "metric"]
    wide_table = table.assign(text=_format_column(results, table, column, sign)).pivot(
        index=endpoint_columns, columns="arm", values="text"
    )
    row_order = pd.MultiIndex.from_frame(table[endpoint_columns].drop_duplicates())
    return (
        wide_table.reindex(index=row_order, columns=table["arm"].unique())
        .fillna("")
        .reset_index(allow_duplicates=True)
    )


def build_hyperparameter_table(results: StudyResults, metric: str) -> pd.DataFrame:
    """Return the scores of each arm, learning rate and batch size, formatted as `metric`."""
    table = load_table(results, "hyperparameters").assign(metric=metric)
    score_columns = {
        column: _format_column(results, table, column)
        for column in (results.study.estimator, "lowest", "highest")
    }
    table = table.assign(lr=table["lr"].map("{:g}".format), **score_columns)
    return table[["arm", "lr", "batch_size", *score_columns, "runs"]]


def build_label_share_tables(results: StudyResults) -> dict[str, pd.DataFrame]:
    """Return each suite's predicted label frequencies, without labels that are never predicted."""
    shares = filter_rows(
        load_table(results, "label_shares"), selection=results.study.primary_selection
    )
    tables = {}
    for suite, rows in shares.groupby("suite", sort=False):
        labels = [label for label in get_label_columns(results.study.task) if rows[label].any()]
        tables[suite] = pd.concat(
            [rows[["slice", "arm"]], rows[labels].map("{:.0%}".format)], axis=1
        )
    return tables


def select_displayed_train_sets(results: StudyResults) -> list[str]:
    """Return the names of the training sets that the page describes.

    An arm with more than `_MAX_TRAIN_SETS_PER_ARM` is represented by its first. The downloadable
    files include all of them.
    """
    names_by_arm = [results.get_train_sets(arm.name) for arm in results.study.arms]
    return [
        name
        for names in names_by_arm
        for name in (names[:1] if names[_MAX_TRAIN_SETS_PER_ARM:] else names)
    ]


def build_word_tables(results: StudyResults) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two tables on the task's last input, such as the hypothesis, by training set.

    The first has the words with the highest z-score for each label. The second has the fraction
    of the rows with a negation word that are contradictions.
    """
    table = filter_rows(load_quotable_words(results), side=results.study.task.inputs[-1])
    table = table[table["train_set"].isin(select_displayed_train_sets(results))]
    top_word_rows = []
    predictive_words = table[(table["word"] != ANY_NEGATION) & (table["z"] > 0)]
    for train_set, rows in predictive_words.groupby("train_set", sort=False):
        top_words_by_label = {
            label: filter_rows(rows, label=label).nlargest(_TOP_WORD_COUNT, "z")
            for label in results.study.task.labels
        }
        cells = {
            label: ", ".join(f"{row.word} ({row.z:.1f})" for row in top_words.itertuples())
            for label, top_words in top_words_by_label.items()
        }
        top_word_rows.append({"train_set": train_set, **cells})
    negation_rows = filter_rows(table, word=ANY_NEGATION, label="contradiction")
    negation_table = negation_rows[["train_set", "rows"]].assign(
        contradiction=negation_rows["share"].map("{:.0%}".format),
        z=negation_rows["z"].map("{:z.1f}".format),
    )
    return pd.DataFrame(top_word_rows), negation_table


def build_break_even_table(results: StudyResults, metric: str) -> pd.DataFrame:
    """Return the break-even price of an edit at each sweep size, with scores in `metric`."""
    table = load_table(results, "break_even").assign(metric=metric)
    templates = {
        "seeds": "{:,.0f}",
        "edits": "{:,.0f}",
        "matching_rows": "{:,.0f}",
        "price": "{:.2f}",
    }
    formatted_columns = {
        column: table[column].map(template.format, na_action="ignore")
        for column, template in templates.items()
    }
    estimator = results.study.estimator
    formatted_columns[estimator] = _format_column(results, table, estimator)
    columns = ["arm", "seeds", "edits", estimator, "matching_rows", "price", "outcome"]
    return table.assign(**formatted_columns)[columns].rename(columns={"seeds": "originals"})


def build_disagreement_table(results: StudyResults) -> pd.DataFrame:
    """Return the primary endpoint's examples on which each arm most outperforms the other.

    The table is empty if either arm has no runs, or if the text is not stored, as in a default
    bundle. For an average of suites, the examples come from the first. `attrs["suite"]` is the
    source suite, and `attrs["note"]` states how many more such examples there are.
    """
    primary, runs = results.study.primary, results.runs
    run_arms = np.array([run.name.arm for run in runs])
    if not (primary and {primary.arm, primary.baseline} <= set(run_arms)):
        return pd.DataFrame()
    suite = results.get_member_suites(primary.suite)[0]
    suite_table, task = read_frame(results.suite_paths[suite.name]), results.study.task
    if task.inputs[0] not in suite_table:
        return pd.DataFrame()
    outcomes = load_outcomes(results, suite, results.study.primary_selection, match_priors=False)
    assert outcomes
    predictions = {
        arm: outcomes.predicted[run_arms == arm] for arm in (primary.arm, primary.baseline)
    }
    has_scores = outcomes.suite.uses_example_scores
    # Each example's score or accuracy, averaged over the arm's runs.
    example_means = {
        arm: (arm_predictions if has_scores else arm_predictions == outcomes.gold).mean(0)
        for arm, arm_predictions in predictions.items()
    }
    gaps = pd.Series(np.subtract(*example_means.values())).round(9)[
        outcomes.get_slice_mask(primary.slice)
    ]
    metric_name, metric = next(iter(suite.metrics.items()))
    gaps *= -1 if has_scores and not metric.higher_is_better else 1
    row_indices, notes = [], []
    for arm, advantages in zip(predictions, (gaps, -gaps), strict=True):
        if len(top_advantages := advantages[advantages > 0].nlargest(_MAX_EXAMPLES_PER_ARM)):
            row_indices += list(top_advantages.index)
            win_count = int((advantages > 0).sum())
            count_with_ties = (advantages >= top_advantages.min()).sum()
            notes.append(
                f"{results.study.arm_titles[arm]} does better on "
                f"{format_count(win_count, 'example')}; "
                f"the table has {len(top_advantages)} of the {count_with_ties:,} with the largest "
                "difference."
            )

    def find_most_common_error(arm: str, row_index: int) -> str:
        row_predictions = predictions[arm][:, row_index]
        errors = row_predictions[row_predictions != outcomes.gold[row_index]]
        return (*task.all_labels, "no label")[np.bincount(errors).argmax()] if len(errors) else ""

    examples = suite_table[[*task.inputs, "label"]].iloc[row_indices].copy()
    for arm in predictions:
        means = [example_means[arm][index] for index in row_indices]
        if has_scores:
            examples[f"{arm} {metric_name}"] = [f"{mean:.3g}" for mean in means]
        else:
            examples[f"{arm} correct"] = [f"{mean:.0%}" for mean in means]
            if any(common_errors := [find_most_common_error(arm, index) for index in row_indices]):
                examples[f"{arm} when wrong"] = common_errors
    examples.attrs |= {"note": " ".join(notes), "suite": suite}
    return examples.rename(columns={"label": task.target or "label"})


def build_audit_table(audits_by_name: dict[str, TableAudit]) -> pd.DataFrame:
    """Return a row of sizes, label counts and findings for each training set or suite."""
    return pd.DataFrame(
        {
            "data": name,
            "rows": f"{audit['rows']:,}",
            "groups": f"{audit['groups']:,}",
            "labels": ", ".join(f"{count:,} {label}" for label, count in audit["labels"].items()),
            "median edit (words)": (
                f"{audit['edit_size']['median']:g}" if audit["edit_size"] else ""
            ),
            "findings": "; ".join(audit["findings"]).replace("`", "") or "none",
        }
        for name, audit in audits_by_name.items()
    )


def build_corpus_table(results: StudyResults) -> pd.DataFrame:
    """Return the title, credit, licence and abbreviated checksums of each distinct corpus."""
    return pd.DataFrame(
        {
            "corpus": redact_secrets(corpus.title),
            "credit": corpus.credit or "",
            "licence": get_licence(corpus),
            "checksums": " ".join(
                (file.sha256 or file.git_blob or file.hub or "")[:12] for file in corpus.files
            ),
        }
        for corpus in results.study.corpora
    ).drop_duplicates()
