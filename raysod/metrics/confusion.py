"""The metrics of a yes-or-no decision, from its counts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

THRESHOLDED = ("accuracy", "dice", "precision", "recall", "balanced_accuracy", "mcc")


def confusion_metrics(
    hits: ArrayLike,
    false_alarms: ArrayLike,
    positives: int | np.integer,
    negatives: int | np.integer,
) -> dict[str, NDArray]:
    """The metrics of `THRESHOLDED` and specificity, element by element. Undefined ones are 0."""
    tp, fp = np.asarray(hits, dtype=np.float64), np.asarray(false_alarms, dtype=np.float64)
    fn, tn = positives - tp, negatives - fp
    recall, specificity = _ratio(tp, positives), _ratio(tn, negatives)
    return {
        "accuracy": (tp + tn) / (positives + negatives),
        "dice": _ratio(2 * tp, 2 * tp + fp + fn),
        "precision": _ratio(tp, tp + fp),
        "recall": recall,
        "specificity": specificity,
        "balanced_accuracy": (recall + specificity) / (int(positives > 0) + int(negatives > 0)),
        "mcc": _ratio(tp * tn - fp * fn, np.sqrt((tp + fp) * (tn + fn) * positives * negatives)),
    }


def _ratio(top: NDArray, bottom: ArrayLike) -> NDArray:
    return np.divide(top, bottom, out=np.zeros_like(top), where=np.not_equal(bottom, 0))
