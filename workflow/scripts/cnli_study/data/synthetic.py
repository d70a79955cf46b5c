"""Generate synthetic NLI data with a spurious shortcut feature, for the demo and the tests.

The premise states a person's location. The hypothesis repeats the location (entailment), names
another (contradiction), or adds a reason for being there (neutral). It also starts with an
irrelevant word that predicts the label in `plain` data. Counterfactual edits change the label and
keep that word, so `augmented` data teaches a model to ignore it.
"""

import random
from dataclasses import dataclass, replace

import pandas as pd

from cnli_study.base.files import compute_seeded_rank
from cnli_study.config.corpus import SyntheticSpec
from cnli_study.data.perturb import add_typo
from cnli_study.domain.tasks import NLI

SHORTCUTS = {"entailment": "Clearly", "neutral": "Apparently", "contradiction": "Honestly"}
_PEOPLE = (
    "man woman boy girl baker nurse farmer pilot teacher singer doctor painter student sailor "
    "waiter dancer judge tailor driver poet"
).split()
_ADJECTIVES = "young old tall tired happy quiet busy calm shy proud".split()
_VERBS = "sits stands waits reads eats sleeps sings works".split()
_LOCATIONS = "park kitchen library garden station market".split()
_REASONS = ("for money", "for a friend", "to win a bet", "because of rain")
# The random seeds 0 to 7 use disjoint partitions of the scenes, so their corpora share no pair.
_PARTITION_COUNT = 8


@dataclass(frozen=True)
class _Scene:
    """The words that fill the sentence templates for one example and its edits."""

    adjective: str
    person: str
    verb: str
    location: str
    other_location: str
    reason: str
    shortcut_word: str

    @property
    def partition(self) -> int:
        """The index of the partition that the scene belongs to."""
        return compute_seeded_rank(self.adjective, self.person, self.verb) % _PARTITION_COUNT

    def build_premise(self, location: str, reason: str = "") -> str:
        """Return a premise that puts the person in `location`, optionally with a `reason`."""
        return (
            f"A {self.adjective} {self.person} {self.verb} in the {location} {reason}".strip() + "."
        )

    def build_example(self, label: str) -> dict[str, str]:
        """Return the scene's premise with a hypothesis for which `label` is correct."""
        predicate = {
            "entailment": f"is in the {self.location}",
            "neutral": f"is in the {self.location} {self.reason}",
            "contradiction": f"is in the {self.other_location}",
        }[label]
        hypothesis = f"{self.shortcut_word}, the {self.person} {predicate}."
        return {
            "premise": self.build_premise(self.location),
            "hypothesis": hypothesis,
            "label": label,
        }


def _sample_scene(rng: random.Random, label: str, shortcut_probability: float) -> _Scene:
    """Return a random scene whose shortcut word matches `label` with `shortcut_probability`."""
    other_words = [word for other_label, word in SHORTCUTS.items() if other_label != label]
    shortcut_word = (
        SHORTCUTS[label] if rng.random() < shortcut_probability else rng.choice(other_words)
    )
    location, other_location = rng.sample(_LOCATIONS, 2)
    words = [rng.choice(options) for options in (_ADJECTIVES, _PEOPLE, _VERBS)]
    return _Scene(
        words[0], words[1], words[2], location, other_location, rng.choice(_REASONS), shortcut_word
    )


def _build_premise_edits(scene: _Scene, label: str) -> list[dict[str, str]]:
    """Return two edits that keep the hypothesis and change the premise to give the other labels."""
    hypothesis_location = scene.other_location if label == "contradiction" else scene.location
    third_location = next(
        location
        for location in _LOCATIONS
        if location not in (scene.location, scene.other_location)
    )
    reason = scene.reason if label == "neutral" else ""
    neutral_premise = f"A {scene.adjective} {scene.person} {scene.verb} somewhere."
    premises = {
        "entailment": scene.build_premise(hypothesis_location, reason),
        "neutral": neutral_premise,
        "contradiction": scene.build_premise(third_location),
    }
    original = scene.build_example(label)
    return [
        {**original, "premise": premises[edit_label], "label": edit_label}
        for edit_label in NLI.labels
        if edit_label != label
    ]


def _build_group(scene: _Scene, label: str) -> list[dict[str, str]]:
    """Return an original example, its two hypothesis edits and its two premise edits."""
    edits = [
        scene.build_example(edit_label) for edit_label in NLI.labels if edit_label != label
    ] + _build_premise_edits(scene, label)
    return [
        {**scene.build_example(label), "role": "seed"},
        *({**edit, "role": "edit"} for edit in edits),
    ]


def _build_stress_example(scene: _Scene, label: str, index: int) -> dict[str, str]:
    """Return an example with a perturbed hypothesis. `index` selects the category."""
    row = scene.build_example(label)
    perturbations = {
        "negation": {"hypothesis": row["hypothesis"][:-1] + " and false is not true."},
        "word_overlap": {"hypothesis": row["hypothesis"][:-1] + " and true is true."},
        "spelling_error": {"hypothesis": add_typo(row["hypothesis"], 0, str(index))},
    }
    category = list(perturbations)[index // len(NLI.labels) % len(perturbations)]
    return {**row, **perturbations[category], "category": category}


def _build_diagnostic_example(scene: _Scene, label: str, index: int) -> dict[str, str]:
    """Return an example with or without the shortcut word. `index` selects the category."""
    if index // len(NLI.labels) % 2:
        return {
            **replace(scene, shortcut_word="Today").build_example(label),
            "category": "no_shortcut",
        }
    return {**scene.build_example(label), "category": "with_shortcut"}


def generate_synthetic_table(settings: SyntheticSpec) -> pd.DataFrame:
    """Return a deterministic table of `settings.rows` examples that cycles through the labels.

    The columns are `premise`, `hypothesis` and `label`. `stress` and `diagnostic` data also have
    `category`. `augmented` data also has `role` and `group`, and its row count is rounded down to
    complete groups of five.
    """
    rng = random.Random(f"{settings.kind}/{settings.seed}")
    rows: list[dict[str, str]] = []
    for index in range(settings.rows // 5 if settings.kind == "augmented" else settings.rows):
        label = NLI.labels[index % len(NLI.labels)]
        scene = _sample_scene(rng, label, settings.shortcut)
        while scene.partition != settings.seed % _PARTITION_COUNT:
            scene = _sample_scene(rng, label, settings.shortcut)
        match settings.kind:
            case "plain":
                rows.append(scene.build_example(label))
            case "augmented":
                rows += [{**row, "group": str(index)} for row in _build_group(scene, label)]
            case "stress":
                rows.append(_build_stress_example(scene, label, index))
            case "diagnostic":
                rows.append(_build_diagnostic_example(scene, label, index))
    return pd.DataFrame(rows, dtype=str)
