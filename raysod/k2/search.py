"""All the configurations of one (k, r), which share their windows, counts and tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from raysod.config.k2 import K2Grid
from raysod.geometry import TileGrid
from raysod.k2.importance import Bags, SlideModel, Variant
from raysod.k2.windows import Weights, Windows


def variants(grid: K2Grid) -> list[Variant]:
    linear = [Variant("linear")] if "linear" in grid.importance else []
    pairs = product(grid.alpha, grid.tau) if "differential" in grid.importance else ()
    return linear + [Variant("differential", alpha, tau) for alpha, tau in pairs]


@dataclass(frozen=True, eq=False)
class Heads:
    """M fitted ways to turn a slide's motifs into a map."""

    k: int
    r: int
    betas: NDArray[np.float64]
    """[M, features]"""
    models: Sequence[SlideModel | None]

    @classmethod
    def fit(
        cls,
        sprites: Sequence[tuple[NDArray, TileGrid]],
        positive: NDArray[np.bool_],
        k: int,
        r: int,
        choices: Sequence[Variant],
        pseudocount: float,
        seed: int,
    ) -> Heads:
        """`sprites` holds each training slide's motifs [N] with its grid."""
        counts = [Windows.of(motifs, *grid.cells, k, r).counts() for motifs, grid in sprites]
        bags = Bags(np.stack(counts), positive)
        betas, models = zip(*(bags.weigh(v, pseudocount, seed) for v in choices), strict=True)
        return cls(k, r, np.stack(betas), models)

    def distinct(self) -> tuple[Heads, list[int]]:
        """The heads that differ, and which of them each head is: filters often keep the same."""
        keys = [
            (beta.tobytes(), model) for beta, model in zip(self.betas, self.models, strict=True)
        ]
        unique = list(dict.fromkeys(keys))
        return self.take([keys.index(key) for key in unique]), [unique.index(key) for key in keys]

    def take(self, heads: list[int]) -> Heads:
        return Heads(self.k, self.r, self.betas[heads], [self.models[head] for head in heads])

    def apply(self, motifs: NDArray, grid: TileGrid) -> tuple[NDArray[np.float32], NDArray]:
        """One slide's maps [N, M], and each head's own slide score [M] (NaN if it has none)."""
        windows = Windows.of(motifs, *grid.cells, self.k, self.r)
        logits = [model.logit(windows.counts()) if model else np.nan for model in self.models]
        return windows.attribute(self._weights), np.array(logits)

    @cached_property
    def _weights(self) -> Weights:
        return Weights.of(self.betas, self.k, self.r)
