"""The kinds of placebo and their descriptions in reports. data/placebos.py generates the data."""

from typing import NamedTuple


class PlaceboKind(NamedTuple):
    """The report text and the expected training behaviour of one kind of placebo."""

    title: str
    # This completes the sentence "a placebo for ARM, in which ...".
    description: str
    # Whether a run that predicts a single label is expected, because its data has no signal.
    may_collapse: bool = False


PLACEBO_KINDS = {
    "word_noise": PlaceboKind(
        "word noise",
        "each edit is its original with as many words changed at random, and the original's label",
    ),
    "shuffled_labels": PlaceboKind(
        "shuffled labels",
        "the edits keep their text and swap their labels at random",
        may_collapse=True,
    ),
}
