"""From a method's raw scores to probabilities, calls and lesions. Fitted on validation slides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.metrics.cases import Case
from raysod.metrics.rules import MODEL_RULE, slide_scores

_CLEAN_NEGATIVES = 0.9
_FLATTEST = 0.01
"""The least slope, in logits for each standard deviation: calibration never reverses a ranking."""
_SUREST = 25.0
_FENCE_RATIO = 3


@dataclass(frozen=True)
class Decision:
    rule: str
    absolute: bool
    """Whether the map is attention, whose sign means nothing."""
    threshold: float
    """A slide whose raw score is above this is called positive."""
    slope: float
    intercept: float
    tile_threshold: float
    """Tiles whose raw score is above this make up lesions."""
    positives: Sequence[float]
    """The raw scores of the positive validation slides, ascending."""

    def raw_score(self, scores: NDArray, grid: TileGrid | None, own: float | None) -> float:
        """A slide's score by the rule, from its map or from the model's `own` score."""
        if self.rule == MODEL_RULE and own is not None:
            return float(own)
        if grid is None:
            raise InputError(f"the decision rule '{self.rule}' needs tile coordinates")
        scores = np.abs(scores) if self.absolute else np.array(scores)
        return float(slide_scores(scores[:, None], grid)[self.rule][0])

    def probability(self, raw: ArrayLike) -> NDArray[np.float64]:
        logit = self.slope * np.asarray(raw, dtype=np.float64) + self.intercept
        # Far out, a float would round to 1 and tie slides that the raw score ranks.
        beyond = np.maximum(np.abs(logit) - _SUREST, 0)
        logit = np.sign(logit) * (np.minimum(np.abs(logit), _SUREST) + np.log1p(np.log1p(beyond)))
        return 1 / (1 + np.exp(-logit))

    def at_sensitivity(self, wanted: float) -> Decision:
        """With the highest threshold that finds this share of the positive validation slides."""
        found = max(1, math.ceil(wanted * len(self.positives) - 1e-9))
        return replace(self, threshold=math.nextafter(self.positives[-found], -math.inf))


def fit_calibration(scores: NDArray, positive: NDArray[np.bool_]) -> tuple[float, float]:
    """Platt scaling. Its softened targets keep a few separable slides from seeming certain."""
    from scipy.optimize import minimize
    from scipy.special import expit

    scores = _clip_extreme_scores(scores, positive)
    ones, zeros = positive.sum(), (~positive).sum()
    targets = np.where(positive, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    centre, spread = scores.mean(), scores.std() or 1.0
    design = np.column_stack([(scores - centre) / spread, np.ones(len(scores))])

    def loss(line: NDArray) -> tuple[float, NDArray]:
        logits = design @ line
        return (np.logaddexp(0, logits) - targets * logits).sum(), (
            expit(logits) - targets
        ) @ design

    slope, intercept = minimize(loss, [1, 0], jac=True, bounds=[(_FLATTEST, None), (None, None)]).x
    return float(slope / spread), float(intercept - slope * centre / spread)


def _clip_extreme_scores(scores: NDArray, positive: NDArray[np.bool_]) -> NDArray:
    """Clip to Tukey's outer fences, around the quartiles of both classes together.

    Platt's loss is unbounded in a score, so one extreme slide would flatten the slope.
    """
    classes = [values for values in (scores[positive], scores[~positive]) if len(values)]
    # Rounding towards the median keeps an extreme score out of a small class's quartiles.
    quartiles = [float(np.quantile(values, 0.25, method="higher")) for values in classes]
    quartiles += [float(np.quantile(values, 0.75, method="lower")) for values in classes]
    margin = _FENCE_RATIO * np.ptp(quartiles) or np.inf
    return scores.clip(min(quartiles) - margin, max(quartiles) + margin)


def clean_threshold(peaks: Sequence[float]) -> float:
    """From negative slides' highest tiles, the level that nine in ten *new* ones stay under.

    A new slide is as likely to take any rank among them, so the rank is counted among one more.
    With fewer than nine slides, the highest is the best there is.
    """
    rank = math.ceil(_CLEAN_NEGATIVES * (len(peaks) + 1) - 1e-9)
    return float(sorted(peaks)[min(rank, len(peaks)) - 1])


def fit_tile_threshold(
    cases: Sequence[Case], maps: Mapping[str, NDArray], use_outlines: bool = True
) -> float:
    """With outlines, the best Dice over all tiles; without, nine negatives in ten stay clean."""
    if not use_outlines or not any(case.has_lesion_tiles for case in cases):
        return clean_threshold([maps[case.slide_id].max() for case in cases if not case.positive])
    known = [case for case in cases if case.has_lesion_tiles or not case.positive]
    scores = np.sort(np.concatenate([maps[case.slide_id] for case in known]))
    lesion = np.sort(np.concatenate([maps[c.slide_id][c.truth] for c in known if c.positive]))
    hits, marked = (len(among) - among.searchsorted(lesion) for among in (lesion, scores))
    return float(np.nextafter(lesion[np.argmax(hits / (marked + len(lesion)))], -np.inf))
