"""One K2 configuration as a scikit-learn estimator."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import load, save
from sklearn.utils.validation import check_is_fitted

from raysod.errors import InputError
from raysod.k2.importance import SlideModel, Variant
from raysod.k2.motifs import fit_motifs, quantise, sample_rows
from raysod.k2.search import Heads
from raysod.k2.windows import check_sizes
from raysod.metrics.estimator import Slide, SlideEstimator
from raysod.metrics.outliers import NO_FILTER, OutlierFilter
from raysod.metrics.rules import MAP_RULES, MODEL_RULE, fit_threshold, slide_scores
from raysod.model_files import DESCRIPTION, FORMAT_VERSION, read_model, write_model
from raysod.storage.paths import as_path


class Prospector(SlideEstimator):
    """Learns from slide labels where the evidence for a class lies.

    `X` is a sequence of slides, each a pair of embeddings [N, D] and a `TileGrid`. `y` has two
    classes; maps and `score_slides` point at `positive`, by default the one that sorts last.

    `k` is the number of motifs and `r` the window's radius. Differential importance keeps the
    features whose Bonferroni-corrected p-value is at most `alpha` (1: no test) and whose log2 fold
    change is at least `tau`. `rule` makes a slide's score: `smoothed_max`, `top5`, or `model`, the
    logit of the linear importance model.

    Fitting sets `classes_` (sorted), `positive_`, `motifs_` [k, D], `beta_` and `threshold_`.
    """

    def __init__(
        self,
        k: int = 20,
        r: int = 1,
        importance: Literal["linear", "differential"] = "differential",
        alpha: float | None = 1.0,
        tau: float | None = 0.0,
        rule: str = "smoothed_max",
        positive: Any = None,
        pseudocount: float = 1e-10,
        sample_size: int = 4500,
        random_state: int = 0,
    ) -> None:
        self.k = k
        self.r = r
        self.importance = importance
        self.alpha = alpha
        self.tau = tau
        self.rule = rule
        self.positive = positive
        self.pseudocount = pseudocount
        self.sample_size = sample_size
        self.random_state = random_state

    def fit(self, X: Sequence[Slide], y: ArrayLike) -> Self:
        """Also sets the threshold, on these slides; `fit_threshold` resets it on held-out ones."""
        self._check_parameters()
        indices, is_positive = self._prepare_fit(X, y)
        slides, seed = [X[index] for index in indices], self.random_state
        rows = sample_rows([len(grid) for _, grid in slides], self.sample_size, seed)
        sample = [self.read_embeddings(x)[picks] for x, picks in zip(slides, rows, strict=True)]
        self.motifs_ = fit_motifs(np.concatenate(sample), self.k, seed)
        sprites = [(self._assign_motifs(slide), slide[1]) for slide in slides]
        variant = Variant(self.importance, self.alpha, self.tau)
        head = Heads.fit(sprites, is_positive, self.k, self.r, [variant], self.pseudocount, seed)
        self.head_, self.beta_ = head, head.betas[0]
        return self.fit_threshold(X, y)

    def adopt(
        self,
        classes: ArrayLike,
        motifs: NDArray,
        head: Heads,
        threshold: float,
        outlier_filter: OutlierFilter = NO_FILTER,
    ) -> Self:
        """Become fitted with the grid search's parts. `classes` has the negative class first."""
        self._set_fitted_state(classes, outlier_filter)
        self.motifs_, self.threshold_ = motifs, threshold
        self.head_, self.beta_ = head, head.betas[0]
        return self

    def fit_threshold(self, X: Sequence[Slide], y: ArrayLike) -> Self:
        """Set the decision threshold for the best balanced accuracy on these slides."""
        indices, is_positive = self._select_usable_slides(X, y)
        self.threshold_ = fit_threshold(self.score_slides([X[i] for i in indices]), is_positive)
        return self

    def sprites(self, X: Sequence[Slide]) -> list[NDArray[np.uint8]]:
        """Each slide as an image of motifs, 1 to k, with 0 for background."""
        check_is_fitted(self)
        return [slide[1].paint(self._assign_motifs(slide)) for slide in X]

    def transform(self, X: Sequence[Slide]) -> list[NDArray[np.float32]]:
        """Each slide's map: a score for each tile, in the grid's order."""
        return [self.apply(slide)[0][:, 0] for slide in X]

    def score_slides(self, X: Sequence[Slide]) -> NDArray[np.float64]:
        scores = []
        for slide in X:
            maps, logits = self.apply(slide)
            scores.append(({MODEL_RULE: logits} | slide_scores(maps, slide[1]))[self.rule][0])
        return np.array(scores)

    def save(self, folder: Path | str, **context: Any) -> None:
        """Write safetensors and JSON. `context` goes into the JSON as it is."""
        record = {"format_version": FORMAT_VERSION, "kind": "k2"} | self._serialize_state()
        arrays = {"motifs": self.motifs_, "beta": self.beta_}
        if model := self.head_.models[0]:
            arrays |= {"idf": model.idf, "slope": model.slope}
            arrays["intercept"] = np.array([model.intercept])
        weights = save({name: np.ascontiguousarray(a) for name, a in arrays.items()})
        write_model(as_path(folder), record | context, weights)

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        path = as_path(folder) / DESCRIPTION
        record, weights = read_model(path.parent)
        if record.get("kind") != "k2":
            raise InputError(f"{path} is not a K2 model")
        arrays = load(weights)
        loaded = cls(**record["settings"])
        model = None
        if "slope" in arrays:
            model = SlideModel(arrays["idf"], arrays["slope"], float(arrays["intercept"][0]))
        head = Heads(loaded.k, loaded.r, arrays["beta"][None], [model])
        classes, outlier_filter = record["classes"], OutlierFilter.deserialize(record)
        return loaded.adopt(classes, arrays["motifs"], head, record["threshold"], outlier_filter)

    def apply(self, slide: Slide) -> tuple[NDArray[np.float32], NDArray]:
        """One slide's map [N, 1], and the linear model's logit [1] (NaN if there is none)."""
        check_is_fitted(self)
        return self.head_.apply(self._assign_motifs(slide), slide[1])

    def read_embeddings(self, slide: Slide) -> NDArray[np.float32]:
        if not np.isfinite(embeddings := super().read_embeddings(slide)).all():
            raise InputError("embeddings must be finite numbers")
        return embeddings

    def _assign_motifs(self, slide: Slide) -> NDArray[np.uint8]:
        return quantise(self.read_embeddings(slide), [self.motifs_])[0]

    def _check_parameters(self) -> None:
        check_sizes(self.k, self.r)
        if self.importance not in ("linear", "differential"):
            raise InputError(f"importance is 'linear' or 'differential', not {self.importance!r}")
        rules = (*MAP_RULES, MODEL_RULE) if self.importance == "linear" else MAP_RULES
        if self.rule not in rules:
            raise InputError(f"with {self.importance} importance, rule is one of {rules}")
