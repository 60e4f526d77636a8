"""Detecting and replacing feature vectors that lie far outside the training distribution.

Every method applies one `OutlierFilter`, fitted on its training slides and saved with its model.
Here a "slide" is any bag, and a "tile" any instance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raysod.errors import InputError

_MIN_DISTANCE_RATIO = 8
"""`max_distance` is at least this multiple of the median distance."""
_GAP_RATIO = 2
"""`max_distance` is at least this multiple of every training distance that it accepts."""
_MAX_OUTLIER_FRACTION = 0.25
_MAX_SLIDES_PER_CLASS, _MEDIAN_SAMPLE_SIZE, _BLOCK_SIZE = 32, 128, 256
_MODEL_KEY = "outlier_filter"


class OutlierCount(NamedTuple):
    outlier_count: int
    tile_count: int

    @property
    def is_excluded(self) -> bool:
        """Whether the slide has too many outliers to be used for training or validation."""
        return self.outlier_count > _MAX_OUTLIER_FRACTION * self.tile_count


@dataclass(frozen=True, eq=False)
class OutlierFilter:
    """A tile is an outlier if its Euclidean distance from `center` exceeds `max_distance`."""

    center: NDArray[np.float32]
    """[D]: the median over training slides of each slide's median."""
    max_distance: float
    weights: NDArray[np.float32] | None = None
    """[D]: a factor for each feature's deviation, if the features have different units."""

    @classmethod
    def fit(
        cls, readers: Sequence[Callable[[], NDArray]], labels: ArrayLike, mixed_units: bool = False
    ) -> OutlierFilter:
        """Fit on training slides. Each of `readers` returns one slide's features [N, ...].

        All statistics are quantiles over slides, so no single slide can move them. Set
        `mixed_units` for a table, whose columns are then weighted by their inverse ranges.
        """
        labels = np.asarray(labels)
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        if not mixed_units:
            groups = [_subsample(group, _MAX_SLIDES_PER_CLASS) for group in groups]
        sample = [readers[index] for group in groups for index in group.tolist()]
        medians = [_compute_median(read()) for read in sample]
        if len(widths := {len(median) for median in medians}) > 1:
            raise InputError(f"embeddings must have one length; got lengths {sorted(widths)}")
        fitted = cls(np.median(medians, axis=0).astype(np.float32), math.inf)
        if mixed_units:
            ranges = [np.abs(read() - fitted.center).max(axis=0) for read in sample]
            scales = np.quantile(ranges, 0.75, axis=0, method="lower")
            # Without a floor, any change in a nearly constant column would be an outlier.
            floor = np.median(scales[scales > 0]) if scales.any() else 1
            fitted = replace(fitted, weights=1 / np.maximum(scales, floor, dtype=np.float32))
        distances = (fitted.compute_distances(read()) for read in sample)
        typical, peaks = np.array([(np.median(d), d.max()) for d in distances], float).T
        # A distance that three quarters of one class's slides reach is signal, however large.
        class_peaks = np.split(peaks, np.cumsum([len(group) for group in groups])[:-1])
        recurrent = max(np.quantile(values, 0.25, method="lower") for values in class_peaks)
        limit = max(_MIN_DISTANCE_RATIO * np.median(typical), _GAP_RATIO * recurrent)
        # A heavy tail is continuous, whereas a gap separates corrupt values from the rest.
        for peak in np.sort(peaks):
            if peak <= limit:
                limit = max(limit, _GAP_RATIO * peak)
        return replace(fitted, max_distance=float(limit)) if 0 < limit < math.inf else NO_FILTER

    def compute_distances(self, features: NDArray) -> NDArray[np.float32]:
        rows = features.reshape(len(features), -1)
        if rows.shape[1] != len(self.center):
            raise InputError(
                f"expected embeddings of {len(self.center)} values each, not {rows.shape[1]}"
            )
        squares = np.empty(len(rows), np.float32)
        # An overflow gives an infinite distance, which correctly marks an outlier.
        with np.errstate(over="ignore"):
            for start in range(0, len(rows), _BLOCK_SIZE):
                deviations = rows[start : start + _BLOCK_SIZE] - self.center
                if self.weights is not None:
                    deviations *= self.weights
                squares[start : start + _BLOCK_SIZE] = np.vecdot(deviations, deviations)
        return np.sqrt(squares)

    def find_outliers(self, features: NDArray) -> NDArray[np.intp]:
        """Return the outliers' row indices. Non-finite rows are left for the caller to reject."""
        if self.max_distance == math.inf or not len(features):
            return np.empty(0, np.intp)
        indices = np.flatnonzero(self.compute_distances(features) > self.max_distance)
        return indices[np.isfinite(features[indices]).all(axis=tuple(range(1, features.ndim)))]

    def count_outliers(self, features: NDArray) -> OutlierCount:
        return OutlierCount(len(self.find_outliers(features)), len(features))

    def replace_outliers(self, features: NDArray) -> NDArray:
        """Return `features` with `center` in place of each outlier; a copy only if there is one."""
        return self.replace_rows(features, self.find_outliers(features))

    def replace_rows(self, features: NDArray, indices: NDArray[np.intp]) -> NDArray:
        if len(indices):
            features = features.copy()
            features[indices] = self.center.reshape(features.shape[1:])
        return features

    def serialize(self) -> dict[str, Any]:
        """Return the entry for model.json."""
        if self.max_distance == math.inf:
            return {}
        weights = None if self.weights is None else self.weights.tolist()
        values = {"max_distance": self.max_distance, "center": self.center.tolist()}
        return {_MODEL_KEY: values | {"weights": weights}}

    @classmethod
    def deserialize(cls, model_metadata: dict[str, Any]) -> OutlierFilter:
        """Read the entry of model.json. A model that was saved without one filters nothing."""
        if (values := model_metadata.get(_MODEL_KEY)) is None:
            return NO_FILTER
        weights = values["weights"] and np.array(values["weights"], np.float32)
        return cls(np.array(values["center"], np.float32), values["max_distance"], weights)


NO_FILTER = OutlierFilter(np.empty(0, np.float32), math.inf)


def _subsample(values: NDArray, max_count: int) -> NDArray:
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(int)]


def _compute_median(features: NDArray) -> NDArray:
    if not np.isfinite(features).all():
        raise InputError("embeddings must be finite numbers")
    return np.median(_subsample(features, _MEDIAN_SAMPLE_SIZE), axis=0).ravel()
