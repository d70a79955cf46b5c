"""Consistency checks that span several keys, such as that every referenced arm is defined."""

from collections import Counter
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from cnli_study.base.errors import StudyError
from cnli_study.base.formatting import join_words
from cnli_study.config.schema import Experiment, get_common_metrics
from cnli_study.domain.outcomes import AVERAGE_SUITE, OVERALL_SLICE
from cnli_study.stats.metrics import METRICS, MetricInput

# Maps a top-level key to the prefix of its error messages, such as "study.yaml: `arms`".
KeyDescriber = Callable[[str], str]


def check_defined(names: Iterable[str], valid_names: list[str], kind: str, location: str) -> None:
    """Raise `StudyError` if one of `names` is not in `valid_names`.

    The message starts with `location`, and `kind` is its noun for a name, such as "arm".
    """
    for name in names:
        if name not in valid_names:
            raise StudyError(
                f"{location}: there is no {kind} `{name}`. Choose from {', '.join(valid_names)}."
            )


def _check_unique_names(names: list[str], location: str) -> None:
    # Names become directory names, and some file systems are case-insensitive.
    name, count = Counter(name.lower() for name in names).most_common(1)[0]
    if count > 1:
        frequency = "twice" if count == 2 else f"{count} times"
        raise StudyError(
            f"{location}: names must be unique, ignoring case; `{name}` is used {frequency}. "
            "Give each entry a distinct `name`."
        )


def _check_acyclic(graph: dict[str, list[str]], location: str, message_template: str) -> None:
    """Raise `StudyError` if `graph` refers to an undefined arm or has a cycle.

    `graph` maps each arm to the arms that it refers to. `message_template` has a `{cycle}` field.
    """
    references = (name for names in graph.values() for name in names)
    check_defined(references, list(graph), "arm", location)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        # The error lists each arm before the arm that refers to it.
        cycle = " -> ".join(reversed(error.args[1]))
        raise StudyError(f"{location}: {message_template.format(cycle=cycle)}") from None


def _check_arm_dependencies(study: Experiment, location: str) -> None:
    """Check the arms from which each arm takes its step count, size and original examples."""
    arms = study.arms
    size_graph = {arm.name: [arm.relative_size.arm] if arm.relative_size else [] for arm in arms}
    check_defined(chain(*size_graph.values()), list(size_graph), "arm", f"{location}, `size`")
    step_graph = {arm.name: [*filter(None, {arm.steps_like} - {arm.name})] for arm in arms}
    _check_acyclic(
        step_graph, f"{location}, `steps_like`", "references must not form a cycle; got {cycle}."
    )
    data_graph = {
        arm.name: [
            *size_graph[arm.name],
            *filter(None, [arm.placebo.of if arm.placebo else None, arm.seeds_like]),
        ]
        for arm in arms
    }
    _check_acyclic(
        data_graph,
        location,
        "`size`, `seeds_like` and `placebo` references must not form a cycle; got {cycle}. Refer "
        "to an arm that has `train`, or set `size` to a row count.",
    )


def _check_arm_inputs(study: Experiment, location: str) -> None:
    """Check that each arm's `subset` and `input` are valid for the task's inputs."""
    inputs = study.task.inputs
    valid_subsets = ["all", "seeds", *(f"{column}_edits" for column in inputs)]
    for arm in study.arms:
        check_defined([arm.subset], valid_subsets, "subset", f"{location}, {arm.name}")
        check_defined([arm.input], ["pair", *inputs], "input", f"{location}, {arm.name}")


def _check_scoring(study: Experiment, describe_key: KeyDescriber) -> None:
    """Check that the models, selections, margin and analyses support the suites' metrics."""
    kinds = [entry.learner_kind for entry in study.model_entries.values()]
    scores = [
        (suite, name) for suite in study.suites for name in suite.list_metrics(MetricInput.SCORES)
    ]
    if scores and not all(kind.supports_scores for kind in kinds):
        raise StudyError(
            f"{describe_key('suites')}: only a command can learn a `target` or compute a score "
            f"such as `{scores[0][1]}`, which suite `{scores[0][0].name}` lists; the study has a "
            f"fine-tuned model. Choose from {', '.join(METRICS)}, or use commands only, as in "
            "`models: [{command: [python, train.py]}]`."
        )
    for suite, name in scores:
        if suite.metrics[name] != study.get_metric(name):
            raise StudyError(
                f"{describe_key('suites')}: `lower_is_better` of `{name}` differs between suites. "
                "Set it alike in each."
            )
    _check_selection_metric(study, describe_key)
    nouns = [kind.noun for kind in kinds if not kind.saves_checkpoints]
    if nouns and "in_domain" not in study.selection:
        raise StudyError(
            f"{describe_key('selection')}: must include `in_domain`, under which a "
            f"{nouns[0]}'s runs "
            f"are reported; got [{', '.join(study.selection)}]."
        )
    if study.margin >= 1 and not study.uses_example_scores:
        raise StudyError(
            f"{describe_key('margin')}: must be less than 1; got {study.margin:g}. One percentage "
            "point is 0.01. An entry of `metrics` can set its own `margin`."
        )
    for suite in study.suites:
        name, metric = next(iter(suite.metrics.items()))
        for key in ("sweep", "claims"):
            if getattr(study, key) and not metric.higher_is_better:
                raise StudyError(
                    f"{describe_key(key)}: requires metrics for which higher is better; suite "
                    f"`{suite.name}` has the metric `{name}` first."
                )


def _check_selection_metric(study: Experiment, describe_key: KeyDescriber) -> None:
    """Check that the suites give `selection_metric` one positive label, if it uses any."""
    metric = study.get_metric(study.selection_metric)
    labels = {suite.positive for suite in study.suites if suite.positive}
    is_missing = metric.scored_class is not None and not labels
    if metric.uses_positive and (is_missing or len(labels) > 1 or labels - {*study.task.labels}):
        raise StudyError(
            f"{describe_key('selection_metric')}: `{study.selection_metric}` requires that the "
            "suites set `positive`, to one and the same training label."
        )


def _check_average(study: Experiment, describe_key: KeyDescriber) -> None:
    """Check that `average` names at least two distinct suites that share a metric."""
    is_primary = study.primary and study.primary.suite == AVERAGE_SUITE
    suite_names, location = (
        [suite.name for suite in study.suites],
        describe_key("primary" if is_primary else "average"),
    )
    check_defined(study.average, suite_names, "suite", location)
    _check_unique_names(study.average, location)
    if not study.average[1:]:
        raise StudyError(
            f"{location}: an average requires at least two suites; got [{study.average[0]}]."
        )
    if AVERAGE_SUITE in map(str.lower, suite_names):
        raise StudyError(
            f"{location}: the name `{AVERAGE_SUITE}` is reserved for the mean of the averaged "
            "suites, "
            "so rename the suite that has this name."
        )
    if not get_common_metrics(study.get_member_suites(AVERAGE_SUITE)):
        suite_metrics = "; ".join(
            f"{suite.name} has {join_words(suite.metrics)}"
            for suite in study.get_member_suites(AVERAGE_SUITE)
        )
        raise StudyError(
            f"{location}: the averaged suites have no metric in common ({suite_metrics}). Add a "
            "shared one to their `metrics`."
        )
    if (
        study.primary
        and study.primary.suite == AVERAGE_SUITE
        and study.primary.slice != OVERALL_SLICE
    ):
        raise StudyError(
            f"{describe_key('primary')}: an average covers entire suites and has no `slice`; got "
            f"`slice: {study.primary.slice}`. Remove it."
        )


def check_references(study: Experiment, describe_key: KeyDescriber) -> None:
    """Raise `StudyError` for the first inconsistency between the study's keys.

    This covers undefined, duplicate and reserved names, reference cycles, and combinations of
    settings that are not supported.
    """
    arm_names, suite_names = (
        [arm.name for arm in study.arms],
        [suite.name for suite in study.suites],
    )
    _check_unique_names(arm_names, describe_key("arms"))
    _check_unique_names(suite_names, describe_key("suites"))
    _check_arm_dependencies(study, describe_key("arms"))
    _check_arm_inputs(study, describe_key("arms"))
    _check_scoring(study, describe_key)
    if study.average:
        _check_average(study, describe_key)
    if study.models:
        _check_unique_names([entry.name for entry in study.models], describe_key("models"))
    for pair in study.contrasts:
        check_defined([pair.arm, pair.baseline], arm_names, "arm", describe_key("contrasts"))
        if pair.arm == pair.baseline:
            raise StudyError(
                f"{describe_key('contrasts')}: `arm` and `baseline` must differ; got `{pair.arm}` "
                "for both."
            )
    for claim in study.claims:
        check_defined(claim.arms, arm_names, "arm", describe_key("claims"))
    check_defined(study.select_on, suite_names, "suite", describe_key("select_on"))
    if study.primary:
        check_defined(
            [study.primary.arm, study.primary.baseline], arm_names, "arm", describe_key("primary")
        )
        check_defined([study.primary.suite], study.suite_names, "suite", describe_key("primary"))
    if study.study.lower() in ("reference", "benchmarks"):
        raise StudyError(
            f"{describe_key('study')}: the directory results/{study.study} is reserved. Choose a "
            "name other than `reference` and `benchmarks`."
        )
    if study.selection == ["on_suite"]:
        raise StudyError(
            f"{describe_key('selection')}: must include `in_domain` or `last`; got [on_suite]. "
            "`on_suite` selects on test data, so it cannot be the primary selection."
        )
