"""Detect collapsed runs."""

import numpy as np

from cnli_study.stats.scores import Codes

_MIN_COLLAPSED_PROPORTION = 0.98


def is_constant(labels: Codes) -> bool:
    """Return whether at least 98% of the codes in `labels`, with shape [rows], are the same."""
    return bool(np.bincount(labels).max() >= _MIN_COLLAPSED_PROPORTION * len(labels))
