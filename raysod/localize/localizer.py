"""The method as an estimator in scikit-learn's manner, and its saved form."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import load, save
from scipy.special import expit, log_expit, logsumexp
from sklearn.utils.validation import check_is_fitted

from raysod.errors import InputError
from raysod.localize.context import in_context
from raysod.localize.learning import Example, Workers, learn
from raysod.localize.scorer import Scorer
from raysod.metrics.decision import clean_threshold
from raysod.metrics.estimator import Slide, SlideEstimator
from raysod.metrics.outliers import NO_FILTER, OutlierFilter
from raysod.metrics.rules import fit_threshold
from raysod.model_files import DESCRIPTION, FORMAT_VERSION, read_model, write_model
from raysod.storage.paths import as_path

_TEMPERATURE = 3
"""Neighbours are not independent witnesses, so the summed log odds overstate."""
_EXTENT_WEIGHT = 2


class Localizer(SlideEstimator):
    """Learns from slide labels which tiles are lesion.

    `X` is a sequence of slides, each a pair of embeddings [N, D] and a `TileGrid`. `y` has two
    classes; maps and `score_slides` point at `positive`, by default the one that sorts last.

    Fitting sets `classes_` (sorted), `positive_` and `scorer_`. `fit_thresholds`, on other slides,
    sets `threshold_` for slides and `tile_threshold_` for lesions.
    """

    tile_threshold_: float | None = None

    def __init__(self, positive: Any = None, random_state: int = 0) -> None:
        self.positive, self.random_state = positive, random_state

    def fit(self, X: Sequence[Slide], y: ArrayLike, patients: ArrayLike | None = None) -> Self:
        """`patients` has an id for each slide. By default each slide is its own patient."""
        patient_ids = np.arange(len(X)) if patients is None else np.asarray(patients)
        if patient_ids.shape != (len(X),):
            raise InputError(f"expected {len(X)} patients, one a slide; got {patient_ids.size}")
        indices, is_positive = self._prepare_fit(X, y)
        examples = [
            self._make_example(X[index], label, str(patient_ids[index]))
            for index, label in zip(indices, is_positive.tolist(), strict=True)
        ]
        self.scorer_ = learn(examples, self.random_state, Workers())
        self.threshold_ = self.tile_threshold_ = None
        return self

    def adopt(
        self, classes: ArrayLike, scorer: Scorer, outlier_filter: OutlierFilter = NO_FILTER
    ) -> Self:
        """Become fitted with a scorer trained on Ray. `classes` has the negative class first."""
        self._set_fitted_state(classes, outlier_filter)
        self.scorer_ = scorer
        return self

    def fit_thresholds(self, X: Sequence[Slide], y: ArrayLike) -> Self:
        """On slides that it was not fitted on: its own training slides look far too clear."""
        indices, positive = self._select_usable_slides(X, y)
        maps, scores = zip(*(self.apply(X[index]) for index in indices), strict=True)
        self.threshold_ = fit_threshold(np.array(scores), positive)
        self.tile_threshold_ = clean_threshold([maps[s].max() for s in np.flatnonzero(~positive)])
        return self

    def apply(self, slide: Slide) -> tuple[NDArray[np.float32], float]:
        """A slide's map, from 0 to 1, and its score: its best tile, and how much is lesion."""
        check_is_fitted(self)
        embeddings = self.read_embeddings(slide)
        if embeddings.shape[1] != len(self.scorer_.mean):
            raise InputError(f"expected embeddings of {len(self.scorer_.mean)} values each")
        odds = in_context(self.scorer_.logits(embeddings), slide[1]).total.astype(np.float64)
        extent = logsumexp(log_expit(odds)) - math.log(len(odds))
        scores = expit(odds / _TEMPERATURE).astype(np.float32)
        return scores, float(odds.max() + _EXTENT_WEIGHT * extent)

    def transform(self, X: Sequence[Slide]) -> list[NDArray[np.float32]]:
        """Each slide's map: a score for each tile, in the grid's order."""
        return [self.apply(slide)[0] for slide in X]

    def score_slides(self, X: Sequence[Slide]) -> NDArray[np.float64]:
        return np.array([self.apply(slide)[1] for slide in X])

    def save(self, folder: Path | str, **context: Any) -> None:
        """Write safetensors and JSON. `context` goes into the JSON as it is."""
        record = {"format_version": FORMAT_VERSION, "kind": "localize"} | self._serialize_state()
        record["tile_threshold"] = self.tile_threshold_
        arrays = {name: np.ascontiguousarray(a) for name, a in self.scorer_._asdict().items()}
        write_model(as_path(folder), record | context, save(arrays))

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        path = as_path(folder) / DESCRIPTION
        record, weights = read_model(path.parent)
        if record.get("kind") != "localize":
            raise InputError(f"{path} is not a model of `localize`")
        scorer = Scorer(**load(weights))
        model = cls(**record["settings"])
        model.adopt(record["classes"], scorer, OutlierFilter.deserialize(record))
        model.threshold_, model.tile_threshold_ = record["threshold"], record["tile_threshold"]
        return model

    def _make_example(self, slide: Slide, positive: bool, patient: str) -> Example:
        read, grid = partial(self.read_embeddings, slide), slide[1]
        return Example(read, lambda rows: read()[rows], lambda: grid, len(grid), positive, patient)
