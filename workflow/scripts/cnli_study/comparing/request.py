"""Validate the arguments of `compare`, read its table or logs, and compute its result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import join_words
from cnli_study.comparing.alignment import align_predictions, align_scores
from cnli_study.comparing.log_directories import ComparisonInput, read_logs
from cnli_study.comparing.log_suites import LogSuite, resolve_suite_name
from cnli_study.comparing.table import read_comparison_table
from cnli_study.comparing.verdicts import ComparisonSuite, ContrastSpec, judge_suites
from cnli_study.config.load import load_study
from cnli_study.config.schema import Study
from cnli_study.domain.contrasts import ComparisonResult
from cnli_study.domain.outcomes import OVERALL_SLICE
from cnli_study.domain.tasks import Task
from cnli_study.stats.metrics import METRICS, MetricInput, build_score_metric, get_metric
lazy from cnli_study.comparing.outputs import write_outputs

_MAX_TABLE_SLICES = 60
# The path of a table, or a mapping from each arm to the path of its evaluation logs.
ComparisonSource = Path | Mapping[str, Path]


@dataclass(frozen=True, kw_only=True)
class ComparisonRequest:
    """The options of `compare`, from the command line or the Python API."""

    arm: str
    baseline: str
    metric: str
    positive: str | None
    margin: float | None
    estimator: str
    column_mapping: dict[str, str | None]
    label_mapping: dict[str, str]
    task: Task
    trust_labels: bool
    score_names: Sequence[str]
    suite_names: Sequence[str]
    lower_is_better: bool


def parse_sources(arguments: Sequence[str]) -> ComparisonSource:
    """Parse one table path, or one `ARM=PATH` for each arm. Raise StudyError on anything else."""
    if len(arguments) == 1:
        return Path(arguments[0])
    arm_roots = {
        arm: Path(path).expanduser()
        for arm, _, path in (argument.partition("=") for argument in arguments)
        if path
    }
    if len(arm_roots) < len(arguments):
        raise StudyError(
            "Expected one table, or one ARM=PATH for each arm, as in mine=logs/a base=logs/b; "
            f"got {' '.join(arguments)}."
        )
    return arm_roots


def _check_arms(available_arms: Sequence[str], request: ComparisonRequest) -> None:
    """Raise StudyError unless the request names two available arms that have no near-duplicate."""
    compared_arms = request.arm, request.baseline
    if request.arm == request.baseline or not {*compared_arms} <= {*available_arms}:
        raise StudyError(
            f"Cannot compare `{request.arm}` with `{request.baseline}`. Name two of the arms: "
            f"{', '.join(available_arms) or 'there are none'}."
        )
    arms_by_normalized_name = {normalize("NFKC", arm).casefold(): arm for arm in compared_arms}
    for other_arm in sorted({*available_arms} - {*compared_arms}):
        if similar_arm := arms_by_normalized_name.get(normalize("NFKC", other_arm).casefold()):
            raise StudyError(
                f"The arms `{similar_arm}` and `{other_arm}` differ only in case or Unicode form. "
                "Use one spelling if they are one arm, or rename one if they are two."
            )


def _select_table_suites(table: pd.DataFrame, suite_names: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `suite_names` in that order, or all rows if there are no names."""
    if not suite_names:
        return table
    available_names = list(filter(None, table["suite"].unique()))
    names = dict.fromkeys(resolve_suite_name(name, available_names) for name in suite_names)
    return pd.concat(table[table["suite"] == name] for name in names)


def _read_source(source: ComparisonSource, request: ComparisonRequest) -> ComparisonInput:
    """Read the rows of the requested arm and baseline from a table or from logs."""
    compared_arms = [request.arm, request.baseline]
    if not isinstance(source, Path):
        _check_arms(list(source), request)
        if request.column_mapping:
            raise StudyError("--columns has no effect on logs. Remove it.")
        return read_logs(
            {arm: source[arm] for arm in compared_arms},
            request.suite_names,
            request.score_names,
            request.lower_is_better,
        )
    if request.score_names[1:]:
        raise StudyError(
            "A table takes one --score, which names its score column; got "
            f"{', '.join(request.score_names)}."
        )
    score_mapping = {"score": request.score_names[0]} if request.score_names else {}
    table = read_comparison_table(
        source, request.column_mapping | score_mapping, request.label_mapping, request.task
    )
    _check_arms(list(table["arm"].unique()), request)
    table = _select_table_suites(table[table["arm"].isin(compared_arms)], request.suite_names)
    for arm, models in table.groupby("arm", observed=True)["model"].unique().items():
        if len(models) > 1:
            raise StudyError(
                f"The arm `{arm}` has runs of the models {join_words(sorted(models))}, which "
                "are not "
                "trials of one experiment. Compare the rows of one `model` at a time."
            )
    return ComparisonInput(table)


def _check_slice_count(rows: pd.DataFrame) -> None:
    """Raise StudyError if a table's suite has so many slices that the column is probably wrong."""
    slice_count = len({name.lower() for name in rows["slice"].unique()} - {"", OVERALL_SLICE})
    if slice_count > _MAX_TABLE_SLICES:
        raise StudyError(
            f"The `slice` column has {slice_count:,} distinct values; the limit is "
            f"{_MAX_TABLE_SLICES}."
        )


def _build_prediction_suite(
    suite_name: str, rows: pd.DataFrame, request: ComparisonRequest, default_study: Study
) -> ComparisonSuite:
    """Validate the request for rows of labels and predictions, and align those rows."""
    name, metric = request.metric, METRICS[request.metric]
    if request.lower_is_better and metric.higher_is_better:
        raise StudyError("--lower-is-better applies to scores, but this table has predictions.")
    if request.positive is None and metric.scored_class is not None:
        raise StudyError(f"--metric {name} requires --positive, the label that it is about.")
    if request.positive is not None and not metric.uses_positive:
        raise StudyError(f"--positive has no effect on --metric {name}. Remove it.")
    margin = default_study.get_margin(name, "") if request.margin is None else request.margin
    if not 0 < margin < (1 if metric.bounds else math.inf):
        raise StudyError(
            f"--margin must be between 0 and 1; got {margin:g}. One point of accuracy is 0.01."
        )
    aligned = align_predictions(
        rows,
        request.label_mapping,
        request.task,
        request.trust_labels,
        request.positive,
        metric.input is MetricInput.LOG_PROBABILITIES,
    )
    outcomes = aligned.outcomes
    if metric.is_prior_matched and outcomes.prior_matched_predictions is None:
        raise StudyError(
            f"{name} requires at least two gold labels, and a column logit_LABEL without missing "
            "values for each of them."
        )
    if metric.uses_slices and not outcomes.slices:
        raise StudyError(f"{name} requires slices. Name their column, as in --columns slice=NAME.")
    if not metric.select_rows(outcomes.gold, outcomes.positive).any():
        raise StudyError(f"{name} is undefined, because the examples lack one of its classes.")
    return ComparisonSuite(suite_name, aligned, name, metric, margin)


def _build_score_suite(
    suite_name: str,
    rows: pd.DataFrame,
    request: ComparisonRequest,
    default_study: Study,
    log_suite: LogSuite | None,
) -> ComparisonSuite:
    """Validate the request for rows of per-example scores, and align those rows."""
    if (
        request.metric != "accuracy"
        or request.label_mapping
        or request.trust_labels
        or request.positive
    ):
        raise StudyError(
            "--metric, --positive, --labels and --trust-labels apply to predictions, not scores."
        )
    min_score, max_score = rows["score"].min(), rows["score"].max()
    is_proportion = not (min_score < 0 or max_score > 1)
    if request.margin is None and not is_proportion:
        raise StudyError(
            f"--margin is required, because the scores range from {min_score:g} to {max_score:g} "
            "and not within 0 to 1. Set it to the smallest difference in means that matters."
        )
    margin = default_study.margin if request.margin is None else request.margin
    if not 0 < margin < (1 if is_proportion else math.inf):
        constraint = "between 0 and 1, as the scores are" if is_proportion else "finite and above 0"
        raise StudyError(f"--margin must be {constraint}; got {margin:g}.")
    aligned = align_scores(rows)
    score_name = next(iter(request.score_names), request.column_mapping.get("score") or "score")
    if log_suite:
        aligned, score_name = log_suite.annotate_outcomes(aligned), log_suite.score_name
    is_loss = score_name.lower().endswith("loss")
    higher_is_better = not request.lower_is_better and get_metric(score_name).higher_is_better
    if log_suite and log_suite.higher_is_better is not None:
        higher_is_better = log_suite.higher_is_better
    if higher_is_better and request.lower_is_better:
        raise StudyError(
            f"--lower-is-better contradicts the logs, in which a higher `{score_name}` is better."
        )
    return ComparisonSuite(
        suite_name,
        aligned,
        score_name,
        build_score_metric(score_name, higher_is_better, is_proportion and not is_loss),
        margin,
    )


@contextmanager
def _prefix_errors(suite_name: str) -> Iterator[None]:
    """Prefix the message of any StudyError with `suite_name`, unless that is empty."""
    try:
        yield
    except StudyError as error:
        raise StudyError(f"{suite_name}: {error}" if suite_name else str(error)) from None


def run_comparison(
    source: ComparisonSource, request: ComparisonRequest, output_directory: Path | None = None
) -> ComparisonResult:
    """Compare two arms, and return the result that `compare --json` prints.

    The resample count and the default margin are those of the default study. If
    `output_directory` is given, the tables and the report are written there.

    Raises:
        StudyError: The request or the input is invalid.
    """
    if request.metric not in METRICS or request.estimator not in ("median", "mean"):
        raise StudyError(
            f"--metric must be one of {', '.join(METRICS)}, and --estimator must be median or "
            f"mean; got {request.metric} and {request.estimator}."
        )
    default_study, comparison_input, suites = load_study(), _read_source(source, request), []
    for suite_name, rows in comparison_input.table.groupby("suite", observed=True, sort=False):
        with _prefix_errors(suite_name):
            for arm in {request.arm, request.baseline} - {*rows["arm"].unique()}:
                raise StudyError(f"`{arm}` has no rows. Evaluate both arms on the same suites.")
            if not (log_suite := comparison_input.log_suites.get(suite_name)):
                _check_slice_count(rows)
            if "score" in rows:
                suites.append(
                    _build_score_suite(suite_name, rows, request, default_study, log_suite)
                )
            else:
                suites.append(_build_prediction_suite(suite_name, rows, request, default_study))
    contrast = ContrastSpec(
        request.arm, request.baseline, request.estimator, default_study.resamples
    )
    result, scores = judge_suites(suites, contrast, comparison_input.notices)
    if output_directory:
        write_outputs(result, scores, default_study.resamples, output_directory)
    return result
