"""The selection rules, which determine the checkpoint of a run that is scored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Selection:
    """A checkpoint selection rule: the data that it validates on and the score it maximises."""

    # This completes the phrase "the checkpoint ...".
    description: str
    # "arm" is the arm's validation set, "suite" is a sample of each suite in `select_on`, and None
    # selects the last step without validation.
    validates_on: Literal["arm", "suite"] | None
    # A function of logits [rows, labels] and gold codes [rows]. The checkpoint with the highest
    # value is selected. None uses `selection_metric`.
    score: Callable[[Any, Any], float] | None = None


# A study's primary selection is the first of these that it uses.
SELECTIONS = {
    "in_domain": Selection("that did best on held-out data like its training data", "arm"),
    "last": Selection("from the end of training", None),
    "on_suite": Selection("that did best on some rows of the test set itself", "suite"),
}


def get_selection_name(rule: str) -> str:
    """Return the key in `SELECTIONS` for `rule`.

    A selection that validates on suites has one rule for each suite, named SELECTION-SUITE.
    """
    return rule.partition("-")[0]


def get_primary_selection(rules: Iterable[str]) -> str:
    """Return the rule whose selection is first in `SELECTIONS`, breaking ties by name."""
    return min(rules, key=lambda rule: (list(SELECTIONS).index(get_selection_name(rule)), rule))
