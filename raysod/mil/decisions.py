"""From class probabilities to decisions, and how good those are."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raysod.metrics.evaluation import patient_draws
from raysod.metrics.ranking import RANKING, rank
from raysod.metrics.scorecard import decision_metrics


def decide(probabilities: NDArray, threshold: float = 0.5) -> NDArray[np.int64]:
    """The class for each row of (..., classes): of two by `threshold`, of more the likeliest."""
    if probabilities.shape[-1] == 2:
        return (probabilities[..., 1] > threshold).astype(np.int64)
    return probabilities.argmax(-1)


def bag_metrics(
    repeats: NDArray, labels: NDArray, positive_index: int | None, threshold: float = 0.5
) -> dict[str, NDArray]:
    """Return each metric for each repeat of probabilities (repeats, bags, classes).

    As in every job, `slide_auroc`, `slide_ap` and `slide_auprc` rank the class `positive_index`
    against the rest, so they are absent if it is None. With more than two classes,
    `slide_macro_<metric>` is the mean of that metric over the classes in `labels`.
    """
    rows = [
        decision_metrics(one[:, 1], labels == 1, threshold)
        if one.shape[1] == 2
        else _compute_multiclass_metrics(one, labels, positive_index)
        for one in repeats
    ]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def resample_bag_metrics(
    repeats: NDArray,
    labels: NDArray,
    patients: Sequence[str],
    positive_index: int | None,
    threshold: float,
    resample_count: int,
    seed: int,
) -> dict[str, NDArray]:
    """Return `bag_metrics`, as means over the repeats, for each bootstrap resample of patients."""
    samples = [
        bag_metrics(repeats[:, indices], labels[indices], positive_index, threshold)
        for indices in patient_draws(patients, resample_count, seed)
    ]
    return {name: np.mean([sample[name] for sample in samples], 1) for name in samples[0]}


def _compute_multiclass_metrics(
    probabilities: NDArray, labels: NDArray, positive_index: int | None
) -> dict[str, float]:
    present, is_correct = np.unique(labels), decide(probabilities) == labels
    ranks = [rank(probabilities[:, label], labels == label) for label in present]
    metrics = {f"slide_macro_{name}": np.mean([r[name] for r in ranks]) for name in RANKING}
    if positive_index is not None:
        is_positive = labels == positive_index
        metrics |= decision_metrics(probabilities[:, positive_index], is_positive, np.nan)
    return metrics | {
        "slide_accuracy": is_correct.mean(),
        "slide_balanced_accuracy": np.mean([is_correct[labels == c].mean() for c in present]),
    }
