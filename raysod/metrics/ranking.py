"""AUROC, average precision and AUPRC from sorted scores, for tiles and slides alike."""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

RANKING = ("auroc", "ap", "auprc")


@njit(cache=True, nogil=True)
def rank_sorted(positives: NDArray, negatives: NDArray) -> tuple[float, float, float]:
    """The metrics of `RANKING`, from each class's scores in ascending order; NaN if undefined."""
    total, others = len(positives), len(negatives)
    if total == 0:
        return np.nan, np.nan, np.nan
    wins = steps = trapezoids = 0.0
    # Recall rises only at a positive's score, so only those thresholds add area.
    unseen, below = total, others
    while unseen:
        score, hits_above = positives[unseen - 1], total - unseen
        while unseen and positives[unseen - 1] == score:
            unseen -= 1
        while below and negatives[below - 1] > score:
            below -= 1
        above = hits_above + others - below
        tied = below
        while below and negatives[below - 1] == score:
            below -= 1
        hits = total - unseen
        precision = hits / (hits + others - below)
        wins += (hits - hits_above) * (below + tied) / 2
        steps += (hits - hits_above) * precision
        trapezoids += (hits - hits_above) * (precision + (hits_above / above if above else 1)) / 2
    return wins / (total * others) if others else np.nan, steps / total, trapezoids / total


def rank(scores: ArrayLike, truth: ArrayLike) -> dict[str, float]:
    scores, truth = np.asarray(scores, dtype=np.float64), np.asarray(truth, dtype=bool)
    return dict(
        zip(RANKING, rank_sorted(np.sort(scores[truth]), np.sort(scores[~truth])), strict=True)
    )
