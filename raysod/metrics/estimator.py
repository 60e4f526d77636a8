"""The scikit-learn conventions that `Prospector` and `Localizer` share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.metrics.outliers import OutlierFilter

type Slide = tuple[NDArray, TileGrid]
"""A slide's embeddings [N, D] and the positions of its tiles."""


class SlideEstimator(ClassifierMixin, BaseEstimator):
    """A binary classifier of slides, whose maps, scores and thresholds refer to `positive_`.

    `classes_` is sorted and `decision_function` increases with `classes_[1]`, as scikit-learn's
    scorers require. `outlier_counts_` has the number of outlier tiles of each training slide.
    """

    positive: Any
    threshold_: float | None = None

    def score_slides(self, X: Sequence[Slide]) -> NDArray[np.float64]:
        """Return each slide's score. Above `threshold_`, the prediction is `positive_`."""
        raise NotImplementedError

    def decision_function(self, X: Sequence[Slide]) -> NDArray[np.float64]:
        """Return `score_slides(X)`, negated if `positive_` is `classes_[0]`."""
        scores = self.score_slides(X)
        return scores if self.positive_ == self.classes_[1] else -scores

    def predict(self, X: Sequence[Slide]) -> NDArray:
        check_is_fitted(self)
        if self.threshold_ is None:
            raise InputError("call fit_thresholds first, with slides that it was not fitted on")
        return np.where(self.score_slides(X) > self.threshold_, self.positive_, self.negative_)

    def read_embeddings(self, slide: Slide) -> NDArray[np.float32]:
        """Return the slide's embeddings as the model sees them, with outliers replaced."""
        return self.outlier_filter_.replace_outliers(_validate_slide(slide))

    def _set_fitted_state(self, classes: ArrayLike, outlier_filter: OutlierFilter) -> None:
        """`classes` is the negative class and then the positive one."""
        self.negative_, self.positive_ = np.asarray(classes).tolist()
        self.classes_, self.outlier_filter_ = np.unique(classes), outlier_filter

    def _prepare_fit(self, X: Sequence[Slide], y: ArrayLike) -> tuple[list[int], NDArray[np.bool_]]:
        """Set the classes and fit the outlier filter. Return `_select_usable_slides(X, y)`."""
        labels = np.asarray(y)
        classes = sorted(np.unique(labels).tolist(), key=lambda label: label == self.positive)
        if labels.shape != (len(X),) or len(classes) != 2 or self.positive not in (None, *classes):
            raise InputError(
                f"expected one label for each of {len(X)} slides, and two classes that include"
                f" positive={self.positive!r}; got {labels.size} labels in {classes}"
            )
        readers = [partial(_validate_slide, slide) for slide in X]
        self._set_fitted_state(classes, OutlierFilter.fit(readers, labels == classes[1]))
        outliers = (self.outlier_filter_.find_outliers(read()) for read in readers)
        self.outlier_counts_ = np.array([len(indices) for indices in outliers])
        return self._select_usable_slides(X, labels)

    def _select_usable_slides(
        self, X: Sequence[Slide], y: ArrayLike
    ) -> tuple[list[int], NDArray[np.bool_]]:
        """Return the indices of the slides that are not excluded, and which are positive."""
        check_is_fitted(self)
        counts = (self.outlier_filter_.count_outliers(_validate_slide(slide)) for slide in X)
        indices = [index for index, count in enumerate(counts) if not count.is_excluded]
        is_positive = np.asarray(y)[indices] == self.positive_
        if is_positive.all() or not is_positive.any():
            raise InputError(
                f"expected slides of both classes; {is_positive.sum()} of {len(indices)} are"
                f" {self.positive_!r}, after {len(X) - len(indices)} were excluded as outliers"
            )
        return indices, is_positive

    def _serialize_state(self) -> dict[str, Any]:
        """Return the entries of model.json that both estimators have."""
        check_is_fitted(self)
        # NumPy scalars, as from a parameter grid, would be written as strings.
        settings = {name: np.asarray(value).item() for name, value in self.get_params().items()}
        classes = [self.negative_, self.positive_]
        state = {"settings": settings, "classes": classes, "threshold": self.threshold_}
        return state | self.outlier_filter_.serialize()


def _validate_slide(slide: Slide) -> NDArray[np.float32]:
    embeddings, grid = np.asarray(slide[0], np.float32), slide[1]
    if embeddings.ndim != 2 or not 0 < len(grid) == len(embeddings):
        raise InputError("a slide needs at least one tile, and one embedding for each")
    return embeddings
