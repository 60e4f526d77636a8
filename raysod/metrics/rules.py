"""Decision rules: from a slide's raw maps to one score, and from scores to a threshold."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from raysod.geometry import TileGrid

MAP_RULES = ("smoothed_max", "top5")
MODEL_RULE = "model"

_REACH, _TOP = 4, 5
_GAUSSIAN = np.exp(-0.5 * np.arange(-_REACH, _REACH + 1) ** 2)
_GAUSSIAN /= _GAUSSIAN.sum()


def slide_scores(maps: NDArray, grid: TileGrid) -> dict[str, NDArray]:
    """Each of `MAP_RULES` for M maps [N, M] of one slide, as [M] scores.

    `smoothed_max` is the highest tile after a Gaussian of σ = 1 tile, with 0 for background;
    `top5` is the mean of the five highest tiles.
    """
    maps = np.ascontiguousarray(maps)
    top = np.full((min(_TOP, len(maps)), maps.shape[1]), -np.inf)
    _keep_highest(maps, top)
    return {"smoothed_max": _smoothed_max(maps, *grid.cells), "top5": top.mean(axis=0)}


def fit_threshold(scores: NDArray, positive: NDArray[np.bool_]) -> float:
    """The threshold for `score > t` with the best balanced accuracy, halfway between two scores."""
    levels = np.unique(scores)
    cuts = np.append((levels[:-1] + levels[1:]) / 2, levels[-1])
    missed, cleared = (
        np.searchsorted(np.sort(scores[side]), cuts, side="right") / max(int(side.sum()), 1)
        for side in (positive, ~positive)
    )
    return float(cuts[np.argmax(cleared - missed)])


def _smoothed_max(maps: NDArray, rows: NDArray, cols: NDArray) -> NDArray:
    """Tissue is a tenth of the lattice, so both passes work on runs of adjacent tiles only."""
    starts = np.flatnonzero(np.append(True, (np.diff(rows) != 0) | (np.diff(cols) != 1)))
    runs = np.stack([starts, np.diff(starts, append=len(rows)), cols[starts]], axis=1)
    order = np.argsort(rows[starts], kind="stable")
    first_run = rows[starts][order].searchsorted(np.arange(-_REACH, rows.max() + _REACH + 2))
    count = maps.shape[1]
    line, smooth = np.zeros((2, (cols.max() + 1 + 2 * _REACH) * count), maps.dtype)
    best = np.full(count, -np.inf, maps.dtype)
    weights = _GAUSSIAN.astype(maps.dtype)
    _smooth_runs(maps.ravel(), runs[order] * count, first_run, weights, line, smooth, best)
    return best.astype(np.float64)


@njit(cache=True, nogil=True)
def _smooth_runs(
    flat: NDArray,
    runs: NDArray,
    first_run: NDArray,
    weights: NDArray,
    line: NDArray,
    smooth: NDArray,
    best: NDArray,
) -> None:
    """A run is its start in `flat`, its length, and its start in a lattice row."""
    count = len(best)
    for row in range(len(first_run) - 2 * _REACH - 1):
        own = range(first_run[row + _REACH], first_run[row + _REACH + 1])
        if len(own) == 0:
            continue
        line[:] = 0
        for tap in range(len(weights)):
            for run in range(first_run[row + tap], first_run[row + tap + 1]):
                target = line[runs[run, 2] + _REACH * count :]
                _add_scaled(target, flat[runs[run, 0] :], runs[run, 1], weights[tap])
        for run in own:
            size = runs[run, 1]
            smooth[:size] = 0
            for tap in range(len(weights)):
                _add_scaled(smooth, line[runs[run, 2] + tap * count :], size, weights[tap])
            for tile in range(0, size, count):
                values = smooth[tile:]
                for m in range(count):
                    best[m] = values[m] if values[m] > best[m] else best[m]


@njit(cache=True, nogil=True)
def _add_scaled(target: NDArray, values: NDArray, size: int, weight: float) -> None:
    for index in range(size):
        target[index] += weight * values[index]


@njit(cache=True, nogil=True)
def _keep_highest(maps: NDArray, top: NDArray) -> None:
    """Fill `top` [few, M] with each map's highest scores, ascending."""
    for tile in range(len(maps)):
        for m in range(maps.shape[1]):
            score = maps[tile, m]
            if score > top[0, m]:
                place = 1
                while place < len(top) and top[place, m] < score:
                    top[place - 1, m] = top[place, m]
                    place += 1
                top[place - 1, m] = score
