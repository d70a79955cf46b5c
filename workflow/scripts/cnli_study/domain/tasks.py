"""Tasks: their input columns, their labels or free target, and the accepted label spellings."""

import re
import unicodedata
from collections.abc import Collection, Container
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

MAX_LABELS = 1_000
# For a task with a free target, this column lists the fields of a row that are encoded as JSON.
JSON_FIELDS_COLUMN = "as_json"

# Every spelling in a group is accepted for the one that a task uses as its label.
_SYNONYM_GROUPS = (
    ("entailment", "entails", "entailed"),
    ("contradiction", "contradicts", "contradictory"),
    ("non_entailment", "not_entailment"),
    ("positive", "pos"),
    ("negative", "neg"),
    ("yes", "true"),
    ("no", "false"),
)
_MARKUP_CHARACTERS = " \t\r\n\"'`*\u201c\u201d\u2018\u2019"
# The fine labels that each coarse label merges.
_MERGED_LABELS = {"non_entailment": ("neutral", "contradiction")}


@lru_cache(maxsize=1024)
def normalize_label_spelling(spelling: str) -> str:
    """Return `spelling` in NFKC and case-folded, with underscores for spaces and hyphens.

    The `.0` that a spreadsheet appends to an integer is removed.
    """
    folded_spelling = unicodedata.normalize("NFKC", spelling).strip().casefold()
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=\d)\.0+$", "", folded_spelling))


def strip_label_markup(prediction: str) -> str:
    """Strip the quotes, emphasis and final punctuation that a model may put around a label.

    If nothing would remain, return `prediction` unchanged.
    """
    stripped = prediction.lstrip(_MARKUP_CHARACTERS).rstrip(f"{_MARKUP_CHARACTERS}.!\u3002")
    return stripped or prediction


@dataclass(frozen=True)
class Task:
    """A prediction task: its input columns, and either a label set or a free target."""

    # The names of the text columns.
    inputs: tuple[str, ...]
    # The labels, in the order of the stored logits.
    labels: tuple[str, ...]
    # For a task without labels, the name of its target column. Tables store that as `label`.
    target: str | None = None

    @classmethod
    def from_json(cls, value: Any) -> "Task":
        """Build a task from a built-in name, or a dict with `inputs` and `labels` or `target`."""
        if isinstance(value, str):
            return TASKS[value]
        return cls(tuple(value["inputs"]), tuple(value.get("labels", ())), value.get("target"))

    def to_json(self) -> str | dict[str, Any]:
        """Return the name of a built-in task, or otherwise the dict that `from_json` accepts."""
        output_fields = {"target": self.target} if self.target else {"labels": list(self.labels)}
        return self.name or {"inputs": list(self.inputs), **output_fields}

    @property
    def name(self) -> str | None:
        """The task's key in `TASKS`, or None if it is not built in."""
        return next((name for name, task in TASKS.items() if task == self), None)

    @property
    def example_noun(self) -> str:
        """The noun for one row in messages: "text", "pair" or "example"."""
        return {1: "text", 2: "pair"}.get(len(self.inputs), "example")

    @cached_property
    def merged_labels(self) -> dict[str, tuple[str, ...]]:
        """The task's labels that count as each gold label of a coarser suite, such as HANS."""
        return {
            coarse_label: fine_labels
            for coarse_label, fine_labels in _MERGED_LABELS.items()
            if {*fine_labels} <= {*self.labels} and coarse_label not in self.labels
        }

    @property
    def all_labels(self) -> tuple[str, ...]:
        """The task's labels, followed by the coarse labels that suites may use."""
        return (*self.labels, *self.merged_labels)

    def map_to_coarse_labels(self, gold_labels: Container[str]) -> dict[str, str]:
        """Map each fine label to the coarse label that merges it, if that is in `gold_labels`."""
        return {
            fine_label: coarse_label
            for coarse_label, fine_labels in self.merged_labels.items()
            if coarse_label in gold_labels
            for fine_label in fine_labels
        }

    def map_label_codes(self, gold_codes: Container[int]) -> list[int]:
        """Return the code that each label counts as on a suite whose gold is `gold_codes`.

        Codes are indexes into `all_labels`.
        """
        codes = {label: code for code, label in enumerate(self.all_labels)}
        coarse_labels = self.map_to_coarse_labels(
            [label for label in self.merged_labels if codes[label] in gold_codes]
        )
        return [codes[coarse_labels.get(label, label)] for label in self.labels]

    @property
    def logit_columns(self) -> list[str]:
        """The name of each label's logit column in a prediction table."""
        return [f"logit_{label}" for label in self.labels]

    @property
    def has_numbered_labels(self) -> bool:
        """Whether every label consists only of digits."""
        return all(label.isdigit() for label in self.labels)

    @cached_property
    def _labels_by_initial(self) -> dict[str, str]:
        """Each label by its first letter. Initials are accepted only for the three NLI labels."""
        return {label[0]: label for label in self.labels} if {*self.labels} == {*NLI.labels} else {}

    @cached_property
    def _labels_by_spelling(self) -> dict[str, str]:
        """The label for each accepted normalized spelling. Exact matches take precedence."""
        exact_matches = {normalize_label_spelling(label): label for label in self.all_labels}
        synonyms = {
            synonym: exact_matches[spelling]
            for group in _SYNONYM_GROUPS
            for spelling in group
            if spelling in exact_matches
            for synonym in group
        }
        fine_to_coarse = {
            fine_label: synonyms[coarse_label]
            for coarse_label in _MERGED_LABELS.keys() & synonyms
            for fine_label in _MERGED_LABELS[coarse_label]
        }
        return fine_to_coarse | self._labels_by_initial | synonyms | exact_matches

    def parse_label(self, spelling: str) -> str | None:
        """Return the label that `spelling` denotes, or None if it is not recognised."""
        return self._labels_by_spelling.get(normalize_label_spelling(spelling))

    def find_ambiguous_initial(self, spellings: Collection[str]) -> str | None:
        """Return the only initial among a file's lowercase label `spellings`, if it is ambiguous.

        It is ambiguous if the file also has unrecognised spellings, or if it is `n`, which is as
        likely to mean "no" as "neutral". Otherwise return None.
        """
        initials = self._labels_by_initial.keys() & spellings
        unrecognised = {spelling for spelling in spellings if not self.parse_label(spelling)}
        return min(initials) if len(initials) == 1 and (unrecognised or initials == {"n"}) else None

    def find_coarse_label_aliases(self, gold_labels: set[str]) -> dict[str, str]:
        """Map each of a suite's `gold_labels` that may denote a coarse label to that label.

        For example, `neutral` may mean `non_entailment` in a suite that has no `contradiction`.
        """
        return {
            fine_label: coarse_label
            for coarse_label, fine_labels in self.merged_labels.items()
            for fine_label in fine_labels
            if gold_labels == {*self.labels} - {*fine_labels} | {fine_label}
        }

    def format_labels(self) -> str:
        """Return the labels as "a, b or c" for a message, abbreviated if there are more than 13."""
        *leading_labels, last_label = self.labels
        ellipsis = ", ..." if len(leading_labels) > 12 else ""
        return f"{', '.join(leading_labels[:12])}{ellipsis} or {last_label}"


NLI = Task(("premise", "hypothesis"), ("entailment", "neutral", "contradiction"))
TASKS = {
    "nli": NLI,
    "nli_two_way": Task(NLI.inputs, ("entailment", "non_entailment")),
    "sentiment": Task(("text",), ("negative", "positive")),
}
