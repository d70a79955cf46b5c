"""The paragraphs of a study's conclusion that state which gains also hold against the placebos."""

from collections import defaultdict

from cnli_study.analysis.study_results import StudyResults
from cnli_study.base.formatting import format_count, join_words
from cnli_study.report.contrast_rows import ContrastRow
from cnli_study.report.titles import ENDPOINT_COLUMNS, format_model_prefix, load_rows_by_pair

_MAX_LISTED_GAINS = 3


def describe_placebo_contrasts(
    arm_title: str, contrast_rows: list[ContrastRow], baseline: str, placebos: list[str]
) -> str:
    """Return a paragraph on which of an arm's gains over `baseline` survive all of its placebos.

    A gain survives if the arm is better than the baseline and every placebo on that endpoint, and
    none of those contrasts fails prior matching.

    Args:
        arm_title: The display title of the arm.
        contrast_rows: The arm's contrasts against every baseline.
        baseline: The name of the baseline arm, which may be one of `placebos`.
        placebos: The names of the arm's placebo arms.
    """
    comparators = {baseline, *placebos}
    judged_comparators = {
        contrast_row.row["baseline"]
        for contrast_row in contrast_rows
        if not contrast_row.is_blocked
    }
    if not comparators <= judged_comparators:
        return f"Whether a gain of {arm_title} survives the placebo arms cannot be judged yet."
    # The contrasts with the verdict `better`, by endpoint and then by comparator.
    wins_by_endpoint: dict[tuple[str, ...], dict[str, ContrastRow]] = defaultdict(dict)
    for contrast_row in contrast_rows:
        if contrast_row.verdict == "better" and contrast_row.row["baseline"] in comparators:
            endpoint = tuple(contrast_row.row[column] for column in ENDPOINT_COLUMNS)
            wins_by_endpoint[endpoint][contrast_row.row["baseline"]] = contrast_row
    gains = [wins for wins in wins_by_endpoint.values() if baseline in wins]
    baseline_title = next(
        contrast_row.baseline
        for contrast_row in contrast_rows
        if contrast_row.row["baseline"] == baseline
    )
    subject = arm_title if baseline in placebos else f"{arm_title} over {baseline_title}"
    placebo_phrase = "the placebos" if placebos[1:] else "the placebo"
    if not (gains_over_all := [wins for wins in gains if {*wins} == comparators]):
        return (
            f"No gain of {subject} survives {placebo_phrase}: on no test set is it shown to beat "
            "each one."
        )
    surviving_gains = [
        wins[baseline]
        for wins in gains_over_all
        if all(contrast_row.row["survives_levelling"] != "no" for contrast_row in wins.values())
    ]
    bias_sentence = ""
    if biased_count := len(gains_over_all) - len(surviving_gains):
        test_sets = format_count(biased_count, "more test set" if surviving_gains else "test set")
        bias_sentence = (
            f" On {test_sets} it beats {placebo_phrase}, but label bias could explain the gain."
        )
    if not surviving_gains:
        return (
            f"No gain of {subject} survives both {placebo_phrase} and prior matching."
            f"{bias_sentence}"
        )
    gain_list = join_words(
        f"{gain.title} ({gain.full_note})" if gain.full_note else gain.title
        for gain in surviving_gains[:_MAX_LISTED_GAINS]
    )
    if surviving_gains[_MAX_LISTED_GAINS:]:
        gain_list = f"among them {gain_list}"
    return (
        f"Of {format_count(len(gains), 'gain')} of {subject}, {len(surviving_gains)} "
        f"{'survive' if surviving_gains[1:] else 'survives'} {placebo_phrase}, which "
        f"{'imitate' if placebos[1:] else 'imitates'} its edits without their meaning: "
        f"{gain_list}.{bias_sentence}"
    )


def build_placebo_paragraphs(model_results: StudyResults) -> list[str]:
    """Return a paragraph for each arm that has placebos.

    An arm's baseline is that of its first contrast against a non-placebo arm, starting with the
    primary contrast. If it has no such contrast, the baseline is its first placebo.
    """
    study, placebos_by_arm = model_results.study, defaultdict(list)
    for arm in study.arms:
        if arm.placebo:
            placebos_by_arm[arm.placebo.of].append(arm.name)
    if not placebos_by_arm:
        return []
    all_rows = [row for pair_rows in load_rows_by_pair(model_results) for row in pair_rows]

    def build_paragraph(arm: str, placebos: list[str]) -> str:
        pairs = (pair for pair in (study.primary, *study.contrasts) if pair and pair.arm == arm)
        baseline = next(
            (pair.baseline for pair in pairs if pair.baseline not in placebos), placebos[0]
        )
        arm_rows = [contrast_row for contrast_row in all_rows if contrast_row.row["arm"] == arm]
        return describe_placebo_contrasts(study.arm_titles[arm], arm_rows, baseline, placebos)

    prefix = format_model_prefix(model_results)
    return [prefix + build_paragraph(*item) for item in placebos_by_arm.items()]
