"""Which tiles of the positive slides are lesion, judged against the negative slides."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression
from scipy.special import expit

from raysod.localize.context import Belief

_BINS, _BULK_BINS, _FINEST_SHARE = 60, 6, 2e-3
_SURE, _HARD = 0.5, 20


def lesion_shares(positives: NDArray, negatives: NDArray) -> tuple[NDArray, NDArray]:
    """Scores, and at each the share of the positive slides' tiles that normal tissue leaves over.

    Every tile of a negative slide is normal, so those slides show how normal tissue scores. The
    lower half of all scores shows how much of it the positive slides hold.
    """
    edges = np.quantile(np.r_[positives, negatives], 1 - np.geomspace(1, _FINEST_SHARE, _BINS))
    edges = np.unique(edges)
    ones, zeros = (
        np.histogram(scores, np.append(edges, np.inf))[0] / len(scores) + 1e-12
        for scores in (positives, negatives)
    )
    normal = min(ones[:_BULK_BINS].sum() / zeros[:_BULK_BINS].sum(), 1)
    rising = isotonic_regression(ones / (ones + zeros), weights=ones + zeros).x
    return edges, np.clip(1 - normal * (1 - rising) / rising, 0, 1)


def sampling_weights(beliefs: Sequence[Belief], positive: NDArray[np.bool_]) -> list[NDArray]:
    """How likely each tile is to be drawn as an example of its slide's class.

    A positive slide's tile is judged by its neighbours, not by itself: the classifier would
    otherwise learn only what it already knows. Negative tiles that fool it count more.
    """
    scores = [belief.around for belief in beliefs]
    sides = ([s for s, p in zip(scores, positive, strict=True) if p == side] for side in (1, 0))
    edges, shares = lesion_shares(*map(np.concatenate, sides))
    weights = []
    for belief, score, is_positive in zip(beliefs, scores, positive, strict=True):
        share = np.interp(score, edges, shares)
        # Where nothing stands out, the little that is added leaves the slide's label to all tiles.
        sure = share * (share > _SURE * shares[-1]) + 1e-9
        weights.append(sure if is_positive else 1 + _HARD * expit(belief.own))
    return weights
