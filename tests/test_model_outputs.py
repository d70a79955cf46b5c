"""`compare` on the predictions of external models: permuted, invalid or punctuated labels."""

from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import f1_score

from cnli_study import compare
from cnli_study.base.errors import StudyError

INPUTS = Path(__file__).parent / "inputs"


def get_rounded_medians(result):
    return round(result["median"], 3), round(result["baseline_median"], 3)


def build_prediction_table(gold, **predictions_by_arm):
    """Return a table with one run for each arm."""
    rows = [
        {"arm": arm, "run": 1, "id": index, "label": label, "prediction": prediction}
        for arm, predictions in predictions_by_arm.items()
        for index, (label, prediction) in enumerate(zip(gold, predictions, strict=True))
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("arms", [("edits", "plain"), ("plain", "edits")])
def test_permuted_labels_in_one_arm_are_rejected(arms):
    with pytest.raises(StudyError, match=r"of `plain`.*`0` as `2`, `2` as `0`.* to 87%"):
        compare(INPUTS / "baseline_reversed.csv", *arms)
    assert compare(INPUTS / "baseline_reversed.csv", *arms, trust_labels=True)["difference"]


def test_constant_prediction_is_not_a_permutation():
    gold = ["a"] * 80 + ["b"] * 20
    result = compare(build_prediction_table(gold, x=gold, y=["b"] * 100), "x", "y")
    assert get_rounded_medians(result) == (1, 0.2)


def test_macro_f1_has_no_invalid_prediction_class():
    path = INPUTS / "invalid_answer.csv"
    result = compare(path, "mine", "base", metric="macro_f1")
    assert get_rounded_medians(result) == (0.886, 0.75)
    expected_scores = [
        f1_score(run["label"], run["prediction"], labels=["neg", "pos"], average="macro")
        for _, run in pd.read_csv(path).query("arm == 'mine'").groupby("run")
    ]
    assert result["mean"] == pytest.approx(sum(expected_scores) / len(expected_scores))


def test_empty_predictions_are_wrong_and_counted():
    path = INPUTS / "empty_answers.csv"
    result, frame = compare(path, "mine", "base"), pd.read_csv(path)
    assert get_rounded_medians(result) == (0.9, 0.7)
    invalid_row_arms = frame[~frame["prediction"].isin(frame["label"])]["arm"]
    counts = result["non_answers"], result["baseline_non_answers"]
    assert counts == ((invalid_row_arms == "mine").sum(), (invalid_row_arms == "base").sum())
    assert compare(frame, "mine", "base")["difference"] == result["difference"]


@pytest.mark.parametrize("invalid_value", ["", None, "I cannot say", -1, [], ["a", "b"]])
def test_invalid_predictions_are_wrong_unless_majority(invalid_value):
    """A minority of invalid predictions counts as wrong, and a majority is an error."""
    gold = ["a", "b"] * 5
    result = compare(build_prediction_table(gold, x=[invalid_value, *gold[1:]], y=gold), "x", "y")
    assert get_rounded_medians(result) == (0.9, 1)
    assert (result["non_answers"], result["baseline_non_answers"]) == (1, 0)
    with pytest.raises(StudyError, match="6 of the 10 predictions of x"):
        compare(build_prediction_table(gold, x=[invalid_value] * 6 + gold[6:], y=gold), "x", "y")


def test_pair_id_is_fallback_id_column():
    assert get_rounded_medians(compare(INPUTS / "pair_ids.csv", "mine", "base")) == (1, 0.5)
    duplicate_id_table = pd.read_csv(INPUTS / "pair_ids.csv").assign(pair_id="p1")
    with pytest.raises(StudyError, match="`p1` twice"):
        compare(duplicate_id_table, "mine", "base")


def test_equal_run_totals_keep_example_variance():
    """Runs whose totals are equal by chance must not narrow the interval over examples."""
    frame = pd.read_csv(INPUTS / "empty_answers.csv")
    is_correct = frame["label"] == frame["prediction"]
    example_accuracies = is_correct.groupby([frame["arm"], frame["id"]]).mean()
    differences = example_accuracies["mine"] - example_accuracies["base"]
    result = compare(frame, "mine", "base")
    assert result["high"] - result["difference"] > 1.96 * differences.sem()


@pytest.mark.parametrize(
    "template", ["{}.", '"{}"', "**{}**", " '{}.'\n", "`{}`!", "\u201c{}\u201d"]
)
@pytest.mark.parametrize("labels", [["neutral", "entailment"], ["spam", "ham"], ["0", "1"]])
def test_punctuation_around_prediction_is_ignored(template, labels):
    gold = labels * 10
    punctuated = [template.format(label) for label in gold[:8]] + gold[8:]
    result = compare(build_prediction_table(gold, x=gold, y=punctuated), "x", "y")
    assert (get_rounded_medians(result), result["baseline_non_answers"]) == ((1, 1), 0)


def test_labels_differing_in_punctuation_stay_distinct():
    gold = ["no", "no."] * 10
    result = compare(build_prediction_table(gold, x=gold, y=["no", "no"] * 9 + gold[:2]), "x", "y")
    assert get_rounded_medians(result) == (1, 0.55)
