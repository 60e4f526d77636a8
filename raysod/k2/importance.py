"""From the counts of training slides to a weight for each motif and pair."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler


@dataclass(frozen=True)
class Variant:
    """One way to weigh features. `alpha` and `tau` belong to differential importance."""

    importance: Literal["linear", "differential"]
    alpha: float | None = None
    tau: float | None = None


@dataclass(frozen=True, eq=False)
class SlideModel:
    """The logistic regression behind linear importance, as a function of a slide's counts."""

    idf: NDArray[np.float64]
    slope: NDArray[np.float64]
    """The coefficients, with the standardisation folded in."""
    intercept: float

    def logit(self, counts: NDArray) -> float:
        bag = counts * self.idf
        return float(bag @ self.slope / np.linalg.norm(bag) + self.intercept)


class Bags:
    """The TF-IDF bags of the training slides for one (k, r). All variants share its tests."""

    def __init__(self, counts: NDArray, positive: NDArray[np.bool_]) -> None:
        tfidf = TfidfTransformer()
        self.values = tfidf.fit_transform(counts / counts.sum(axis=1, keepdims=True)).toarray()
        self.idf, self.positive = tfidf.idf_, positive

    def weigh(
        self, variant: Variant, pseudocount: float, seed: int
    ) -> tuple[NDArray[np.float64], SlideModel | None]:
        if variant.importance == "linear":
            return self._linear(seed)
        ones, zeros = self.values[self.positive], self.values[~self.positive]
        beta = np.log2((ones.mean(axis=0) + pseudocount) / (zeros.mean(axis=0) + pseudocount))
        kept = np.abs(beta) >= (variant.tau or 0)
        if variant.alpha is not None and variant.alpha < 1:
            kept &= self._p_values <= variant.alpha / len(beta)
        return np.where(kept, beta, 0), None

    @cached_property
    def _p_values(self) -> NDArray[np.float64]:
        # SciPy's default decides between the exact test and this one for all features at once, so
        # one tie in any of them would change the others' p-values.
        ones, zeros = self.values[self.positive], self.values[~self.positive]
        return mannwhitneyu(ones, zeros, method="asymptotic").pvalue

    def _linear(self, seed: int) -> tuple[NDArray[np.float64], SlideModel]:
        scaler = StandardScaler()
        lasso = LogisticRegression(l1_ratio=1, solver="liblinear", max_iter=3000, random_state=seed)
        lasso.fit(scaler.fit_transform(self.values), self.positive)
        beta = lasso.coef_[0]
        slope = beta / scaler.scale_
        return beta, SlideModel(self.idf, slope, float(lasso.intercept_[0] - slope @ scaler.mean_))
