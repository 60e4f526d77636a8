"""What a tile's neighbours say about it: mean-field inference on the tile grid."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import expit

from raysod.geometry import TileGrid

_REACH, _SIGMAS = 3, (0.7, 1.5)
_PRIOR, _COUPLING, _STEPS, _DOUBT = -1.5, 1.75, 2, 1e-3

_SQUARES = np.square(np.mgrid[-_REACH : _REACH + 1, -_REACH : _REACH + 1]).sum(axis=0)
KERNEL = sum(np.exp(-_SQUARES / (2 * s * s)) / (s * s) for s in _SIGMAS) * (_SQUARES > 0)
"""A near and a far Gaussian, without the tile itself."""


class Belief(NamedTuple):
    """Log odds for each tile of a slide."""

    own: NDArray[np.float32]
    around: NDArray[np.float32]
    """What its neighbours alone would have it be."""

    @property
    def total(self) -> NDArray[np.float32]:
        return self.own + np.float32(_COUPLING) * self.around


def in_context(logits: NDArray, grid: TileGrid) -> Belief:
    """Neighbours vote with probabilities, so that a sure tile cannot bleed over a lesion's edge."""
    belief = Belief((logits + _PRIOR).astype(np.float32), np.zeros(len(grid), np.float32))
    for _ in range(_STEPS):
        share = neighbour_mean(expit(belief.total), grid, KERNEL)
        around = np.log((share + _DOUBT) / (1 - share + _DOUBT))
        belief = belief._replace(around=around.astype(np.float32))
    return belief


def neighbour_mean(values: NDArray, grid: TileGrid, kernel: NDArray) -> NDArray[np.float64]:
    """Over tissue only, so that the edge of a section is neither favoured nor held back.

    A tile with no neighbour keeps its own value.
    """
    image = np.pad(grid.paint(values.astype(np.float32), -1), len(kernel) // 2, constant_values=-1)
    return _weighted(image, *grid.cells, kernel)


@njit(cache=True, nogil=True, fastmath=True)
def _weighted(image: NDArray, rows: NDArray, cols: NDArray, kernel: NDArray) -> NDArray:
    means, side = np.empty(len(rows)), len(kernel)
    for tile in range(len(rows)):
        total = weights = 0.0
        for down in range(side):
            for right in range(side):
                value = image[rows[tile] + down, cols[tile] + right]
                weight = kernel[down, right] if value >= 0 else 0.0
                total += weight * value
                weights += weight
        own = image[rows[tile] + side // 2, cols[tile] + side // 2]
        means[tile] = min(total / weights, 1.0) if weights > 0 else own
    return means
