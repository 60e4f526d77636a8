"""The Prospectors paper's metrics for the maps of one slide, from one sort of each map."""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.metrics.confusion import THRESHOLDED, confusion_metrics
from raysod.metrics.ranking import RANKING, rank_sorted

THRESHOLDS = np.arange(11) / 10
_FORWARD, _BACKWARD = len(THRESHOLDS), len(THRESHOLDS) + 1


def map_metrics(scores: ArrayLike, truth: ArrayLike, grid: TileGrid) -> dict[str, NDArray]:
    """Measure a map [N] of one slide against the truth [N]; see `measure_maps` for the keys."""
    measured = measure_maps(as_map(scores, grid)[:, None], np.asarray(truth, dtype=bool), grid)
    return {name: values[0] for name, values in measured.items()}


def as_map(scores: ArrayLike, grid: TileGrid | None, name: str = "the map") -> NDArray:
    """A user's scores as a float array with one finite value for each tile."""
    scores = np.asarray(scores)
    if grid is not None and scores.shape != (len(grid),):
        raise InputError(f"{name} has shape {scores.shape}, but its slide has {len(grid)} tiles")
    if not np.isfinite(scores).all():
        raise InputError(f"{name} holds NaN or infinity")
    return np.array(scores, dtype=np.float32 if scores.dtype == np.float32 else np.float64)


def measure_maps(maps: NDArray, truth: NDArray[np.bool_], grid: TileGrid) -> dict[str, NDArray]:
    """Measure M maps [N, M] of one slide, each scaled to 0..1 over its tiles.

    Gives [M] values for `auroc`, `ap`, `auprc` and `dispersal`; and for each thresholded metric,
    [M, 11] values at `THRESHOLDS` as `<metric>_curve`, and [M] values above and below twice the
    mean as `adaptive_<metric>` and `adaptive_backward_<metric>`.
    """
    if truth.shape != (len(grid),):
        raise InputError(f"the truth has shape {truth.shape}, but its slide has {len(grid)} tiles")
    by_map = np.ascontiguousarray(maps.T)
    classes = by_map.compress(truth, axis=1), by_map.compress(~truth, axis=1)
    for ordered in classes:
        ordered.sort()
    ends = np.hstack([ordered[:, [0, -1]] for ordered in classes if ordered.size]).astype(float)
    low, span = ends.min(axis=1), np.ptp(ends, axis=1)
    # A constant map counts as 0.5 everywhere.
    above_low = by_map.mean(axis=1, dtype=float) - low
    adaptive = 2 * np.divide(above_low, span, out=np.full(len(span), 0.5), where=span > 0)
    fixed = np.tile(THRESHOLDS, (len(span), 1))
    thresholds = np.column_stack([fixed, adaptive, np.nextafter(adaptive, -1)])
    counts, weakest = np.empty((2, *thresholds.shape), np.int64), np.full(len(span), np.inf)
    for ordered, above in zip(classes, counts, strict=True):
        _count_above(ordered, low, span, thresholds, above)
        above[:, _BACKWARD] = ordered.shape[1] - above[:, _BACKWARD]
        some = np.flatnonzero(above[:, _FORWARD])
        weakest[some] = np.minimum(weakest[some], ordered[some, -above[some, _FORWARD]])
    decided = confusion_metrics(counts[0], counts[1], classes[0].shape[1], classes[1].shape[1])
    ranked = np.array([rank_sorted(*pair) for pair in zip(*classes, strict=True)])
    measured = dict(zip(RANKING, ranked.T, strict=True))
    measured["dispersal"] = _dispersals(by_map, weakest.astype(by_map.dtype), grid)
    for name in THRESHOLDED:
        measured[f"{name}_curve"] = decided[name][:, :_FORWARD]
        measured[f"adaptive_{name}"] = decided[name][:, _FORWARD]
        measured[f"adaptive_backward_{name}"] = decided[name][:, _BACKWARD]
    return measured


def _dispersals(maps: NDArray, marked: NDArray, grid: TileGrid) -> NDArray:
    """For each of the maps [M, N], given the weakest score that is marked in it."""
    # Flat positions on a lattice with a border, so that every tile has eight neighbours.
    rows, cols = grid.cells
    width = int(cols.max()) + 3
    places, canvas = (rows + 1) * width + cols + 1, np.zeros((rows.max() + 3) * width, bool)
    stack = np.empty(len(grid), np.int64)
    objects = (places.compress(m >= weakest) for m, weakest in zip(maps, marked, strict=True))
    return np.array([_dispersal(tiles, canvas, width, stack) for tiles in objects])


@njit(cache=True, nogil=True)
def _count_above(
    ordered: NDArray, low: NDArray, span: NDArray, thresholds: NDArray, counts: NDArray
) -> None:
    """How many of each map's sorted scores exceed each threshold, once scaled."""
    for m in range(len(ordered)):
        for t in range(thresholds.shape[1]):
            start, stop = 0, ordered.shape[1]
            while start < stop:
                middle = (start + stop) // 2
                if ((ordered[m, middle] - low[m]) / span[m] if span[m] else 0.5) > thresholds[m, t]:
                    stop = middle
                else:
                    start = middle + 1
            counts[m, t] = ordered.shape[1] - start


@njit(cache=True, nogil=True)
def _dispersal(places: NDArray, canvas: NDArray, width: int, stack: NDArray) -> float:
    """Mean bounding-box area of the 8-connected objects, over their number. Clears `canvas`."""
    for place in places:
        canvas[place] = True
    objects, area = 0, 0.0
    for seed in places:
        if not canvas[seed]:
            continue
        canvas[seed], stack[0], depth = False, seed, 1
        first, last, left, right = seed, seed, width, 0
        while depth:
            depth -= 1
            place = stack[depth]
            col = place % width
            first, last = min(first, place), max(last, place)
            left, right = min(left, col), max(right, col)
            for row_start in (place - width - 1, place - 1, place + width - 1):
                for neighbour in range(row_start, row_start + 3):
                    if canvas[neighbour]:
                        canvas[neighbour], stack[depth] = False, neighbour
                        depth += 1
        objects += 1
        area += (last // width - first // width + 1) * (right - left + 1)
    return area / objects**2 if objects else 0.0
