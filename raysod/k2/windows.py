"""Algorithms 1 and 2: counting motifs and pairs in a sprite, and attributing weights to tiles.

Features are ordered as k motifs, then k self pairs, then the pairs a < b row by row; with r = 0
there are only the motifs.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numba import njit, uint64
from numpy.typing import ArrayLike, NDArray

from raysod.config.k2 import MAX_MOTIFS, MAX_RADIUS
from raysod.errors import InputError

_LANES = 4
"""Weight vectors are attributed this many at a time."""


def feature_count(k: int, r: int) -> int:
    return 2 * k + k * (k - 1) // 2 if r else k


@dataclass(frozen=True, eq=False)
class Windows:
    """What every tile of one slide has around it. Both algorithms are sums over this."""

    motifs: NDArray[np.uint8]
    """[N] values from 1 to k."""
    neighbours: NDArray[np.uint16]
    """[N, k]: how many other tiles of each motif lie in the tile's window. [N, 0] when r is 0."""
    k: int
    r: int

    @classmethod
    def of(cls, motifs: NDArray, rows: NDArray, cols: NDArray, k: int, r: int) -> Windows:
        motifs = np.array(motifs, dtype=np.uint8)
        if r == 0 or len(motifs) == 0:
            return cls(motifs, np.zeros((len(motifs), 0), np.uint16), k, r)
        # Transposed, so that the column which enters or leaves a window is contiguous.
        sprite = np.zeros((cols.max() + 2 * r + 1, rows.max() + 2 * r + 1), np.uint8)
        neighbours = np.empty((len(motifs), k), np.uint16)
        _slide_windows(motifs, rows, cols, r, sprite, np.zeros(k + 1, np.uint16), neighbours)
        return cls(motifs, neighbours, k, r)

    def counts(self) -> NDArray[np.int64]:
        counts = np.bincount(self.motifs, minlength=feature_count(self.k, self.r) + 1)[1:]
        if self.r:
            pairs = np.zeros((self.k, self.k), np.int64)
            _count_pairs(self.motifs, self.neighbours, pairs)
            np.add.at(counts, _pair_features(self.k), pairs)
        return counts

    def attribute(self, weights: Weights, dtype: type = np.float32) -> NDArray:
        """The maps [N, M] of M weight vectors. Sums are taken in float64 whatever the `dtype`."""
        maps: NDArray = np.empty((len(self.motifs), weights.count), dtype)
        _attribute(self.motifs, self.neighbours, weights.table, maps)
        return maps


@dataclass(frozen=True, eq=False)
class Weights:
    """M importance vectors, laid out for attribution."""

    table: NDArray[np.float64]
    """[M / lanes, k, 1 + k, lanes]: for each motif, its own weight and then its pairs'."""
    count: int

    @classmethod
    def of(cls, betas: NDArray, k: int, r: int) -> Weights:
        features = np.arange(k)[:, None]
        if r:
            features = np.hstack([features, _pair_features(k)])
        padded = np.pad(np.asarray(betas, dtype=np.float64), ((0, -len(betas) % _LANES), (0, 0)))
        table = padded[:, features].reshape(-1, _LANES, *features.shape).transpose(0, 2, 3, 1)
        return cls(np.ascontiguousarray(table), len(betas))


def count_motifs(sprite: ArrayLike, k: int, r: int) -> NDArray[np.int64]:
    """Algorithm 1, before normalising. A sprite holds 0 for background and 1 to k for motifs."""
    return _sprite_windows(np.asarray(sprite), k, r).counts()


def attribute(sprite: ArrayLike, beta: ArrayLike, k: int, r: int) -> NDArray[np.float64]:
    """Algorithm 2: each tile gets its motif's weight and that of every pair in its window."""
    sprite, beta = np.asarray(sprite), np.asarray(beta)
    windows = _sprite_windows(sprite, k, r)
    if beta.shape != (feature_count(k, r),):
        raise InputError(
            f"with k = {k} and r = {r}, beta needs {feature_count(k, r)} values, not {beta.shape}"
        )
    image = np.zeros(sprite.shape)
    image[sprite != 0] = windows.attribute(Weights.of(beta[None], k, r), np.float64)[:, 0]
    return image


def check_sizes(k: int, r: int) -> None:
    if not (1 <= k <= MAX_MOTIFS and 0 <= r <= MAX_RADIUS):
        raise InputError(f"k must be 1 to {MAX_MOTIFS} and r 0 to {MAX_RADIUS}, not {k} and {r}")


def _sprite_windows(sprite: NDArray, k: int, r: int) -> Windows:
    check_sizes(k, r)
    if sprite.ndim != 2 or not np.isin(sprite, np.arange(k + 1)).all():
        raise InputError(f"a sprite is a 2-D array of whole numbers from 0 to k = {k}")
    rows, cols = (np.ascontiguousarray(axis) for axis in np.nonzero(sprite))
    return Windows.of(sprite[rows, cols], rows, cols, k, r)


@cache
def _pair_features(k: int) -> NDArray[np.int64]:
    """[k, k]: the position of the pair (a, b) among the features."""
    features = np.diag(np.arange(k, 2 * k))
    first, second = np.triu_indices(k, 1)
    features[first, second] = features[second, first] = 2 * k + np.arange(len(first))
    return features


# The loops below are handed their arrays, since numba takes seconds to compile an allocation, and
# index with unsigned numbers, which spares it a check for negative ones at every step.


@njit(cache=True, nogil=True)
def _slide_windows(
    motifs: NDArray,
    rows: NDArray,
    cols: NDArray,
    r: int,
    sprite: NDArray,
    histogram: NDArray,
    neighbours: NDArray,
) -> None:
    side = 2 * r + 1
    for tile in range(len(motifs)):
        sprite[cols[tile] + r, rows[tile] + r] = motifs[tile]
    for tile in range(len(motifs)):
        row, col = rows[tile], cols[tile]
        if tile and row == rows[tile - 1] and col == cols[tile - 1] + 1:
            for down in range(row, row + side):
                histogram[sprite[uint64(col - 1), uint64(down)]] -= 1
                histogram[sprite[uint64(col + side - 1), uint64(down)]] += 1
        else:
            for motif in range(len(histogram)):
                histogram[motif] = 0
            for right in range(col, col + side):
                for down in range(row, row + side):
                    histogram[sprite[uint64(right), uint64(down)]] += 1
        for motif in range(neighbours.shape[1]):
            neighbours[tile, motif] = histogram[motif + 1]
        neighbours[tile, motifs[tile] - 1] -= 1


@njit(cache=True, nogil=True)
def _count_pairs(motifs: NDArray, neighbours: NDArray, pairs: NDArray) -> None:
    for tile in range(len(motifs)):
        own = uint64(motifs[tile] - 1)
        for motif in range(len(pairs)):
            pairs[own, motif] += neighbours[tile, motif]


@njit(cache=True, nogil=True)
def _attribute(motifs: NDArray, neighbours: NDArray, table: NDArray, maps: NDArray) -> None:
    """Four sums in four variables stay in registers, where an array of them would not."""
    for tile in range(len(motifs)):
        own = uint64(motifs[tile] - 1)
        for block in range(len(table)):
            weights = table[block, own]
            a, b, c, d = weights[0, 0], weights[0, 1], weights[0, 2], weights[0, 3]
            for motif in range(neighbours.shape[1]):
                count = np.float64(neighbours[tile, motif])
                a += count * weights[motif + 1, 0]
                b += count * weights[motif + 1, 1]
                c += count * weights[motif + 1, 2]
                d += count * weights[motif + 1, 3]
            sums = (a, b, c, d)
            for lane in range(min(_LANES, maps.shape[1] - block * _LANES)):
                maps[tile, block * _LANES + lane] = sums[lane]
