"""Classification scores as functions of per-label counts.

`totals` has shape [..., 3 * labels]: each label's number of correct predictions, then of gold
examples, then of predictions. Each score has shape [...].
"""

import numpy as np
from numpy.typing import NDArray

# Integer codes of labels or groups.
Codes = NDArray[np.integer]
Floats = NDArray[np.floating]


def compute_macro_f1(totals: Floats) -> Floats:
    """Return the mean F1 of the gold labels. Predicting any other label is only an error."""
    correct, gold, predicted = np.split(totals, 3, axis=-1)
    mean_f1: Floats = (2 * correct / np.maximum(gold + predicted, 1)).sum(-1) / (gold > 0).sum(-1)
    return mean_f1


def compute_matthews_correlation(totals: Floats) -> Floats:
    """Return the multiclass Matthews correlation coefficient (R3), or 0 where it is undefined."""
    correct, gold, predicted = np.split(totals, 3, axis=-1)
    total = gold.sum(-1)
    covariance = correct.sum(-1) * total - (gold * predicted).sum(-1)
    variance_product = (total**2 - (gold**2).sum(-1)) * (total**2 - (predicted**2).sum(-1))
    correlation: Floats = np.where(
        variance_product > 0, covariance / np.sqrt(np.maximum(variance_product, 1)), 0.0
    )
    return correlation
