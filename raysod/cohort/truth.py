"""Which tiles a lesion covers.

Intersecting each tile with the lesion is slow. Instead the plane is cut along the tiles' edges into
cells, and Green's theorem gives the lesion's exact area in every cell from one pass over its
outline. That holds for tiles that overlap or lie off one lattice too.
"""

from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.config.annotations import AnnotationSettings
from raysod.geometry import TileGrid

type Floats = NDArray[np.float64]

_ROUNDING = 1e-3
"""Square pixels. Above the sums' rounding error, and below anything that a person can draw."""
_MAX_CELLS = 1_000_000


class Truth(NamedTuple):
    positive: NDArray[np.bool_]
    """For each tile."""
    lost: float
    """The share of the lesion's area that no tile covers; 0 where there is no lesion."""


def tile_truth(lesion: shapely.Geometry, grid: TileGrid, settings: AnnotationSettings) -> Truth:
    total = lesion.area
    if total == 0:
        return Truth(np.zeros(len(grid), dtype=bool), 0.0)
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(lesion)))
    vertices, ring = shapely.get_coordinates(rings, return_index=True)
    edges = np.stack([vertices[:-1], vertices[1:]], axis=1)[ring[:-1] == ring[1:]]
    corners = np.stack([grid.x, grid.y], axis=1).astype(np.float64)
    areas, found = _measure(edges, corners, grid.size, np.reshape(lesion.bounds, (2, 2)))
    positive = areas > settings.min_coverage * grid.size**2 + _ROUNDING
    missed = total - found
    return Truth(positive, min(missed / total, 1.0) if missed > _ROUNDING else 0.0)


def _measure(edges: Floats, corners: Floats, size: int, window: Floats) -> tuple[Floats, float]:
    """Within `window`, the lesion's area in each tile and in all of them together.

    Shapes: `edges` [E, 2 ends, 2], `corners` [N, 2], `window` [2 corners, 2].
    """
    areas = np.zeros(len(corners))
    inside = ((corners < window[1]) & (corners + size > window[0])).all(axis=1)
    if not inside.any():
        return areas, 0.0
    corners = corners[inside]
    low, high = np.maximum(corners, window[0]), np.minimum(corners + size, window[1])
    xs, ys = (np.unique([low[:, axis], high[:, axis]]) for axis in (0, 1))
    if len(xs) * len(ys) > _MAX_CELLS:
        axis, lines = (0, xs) if len(xs) > len(ys) else (1, ys)
        halves = np.stack([window, window])
        halves[0, 1, axis] = halves[1, 0, axis] = lines[len(lines) // 2]
        first, second = (_measure(edges, corners, size, half) for half in halves)
        areas[inside] = first[0] + second[0]
        return areas, first[1] + second[1]

    cells = _cell_areas(edges, xs, ys)
    left, right = np.searchsorted(xs, low[:, 0]), np.searchsorted(xs, high[:, 0])
    top, bottom = np.searchsorted(ys, low[:, 1]), np.searchsorted(ys, high[:, 1])
    sums = np.pad(cells, (1, 0)).cumsum(axis=0).cumsum(axis=1)
    areas[inside] = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]

    steps = np.zeros(sums.shape, dtype=np.int64)
    for rows, cols, step in (
        (top, left, 1),
        (top, right, -1),
        (bottom, left, -1),
        (bottom, right, 1),
    ):
        np.add.at(steps, (rows, cols), step)
    tiled = steps.cumsum(axis=0).cumsum(axis=1)[:-1, :-1] > 0
    return areas, float(cells[tiled].sum())


def _cell_areas(edges: Floats, xs: Floats, ys: Floats) -> Floats:
    """The enclosed area between each pair of neighbouring lines, [len(ys) - 1, len(xs) - 1]."""
    edges = edges[(edges[..., 1].max(axis=1) > ys[0]) & (edges[..., 1].min(axis=1) < ys[-1])]
    pieces = _cut(_cut(edges, xs, 0), ys, 1).clip((xs[0], ys[0]), (xs[-1], ys[-1]))
    x, y = ((pieces[:, 0] + pieces[:, 1]) / 2).T
    rise = pieces[:, 0, 1] - pieces[:, 1, 1]
    col, row = np.searchsorted(xs[1:-1], x), np.searchsorted(ys[1:-1], y)
    shape = (len(ys) - 1, len(xs) - 1)

    def total(values: Floats) -> Floats:
        sums = np.bincount(row * shape[1] + col, values, shape[0] * shape[1])
        return np.asarray(sums, dtype=np.float64).reshape(shape)

    # A piece of outline adds, with its sign, all that lies to its right in its row of cells.
    return total(rise).cumsum(axis=1) * np.diff(xs) - total(rise * (x - xs[col]))


def _cut(edges: Floats, lines: Floats, axis: int) -> Floats:
    """The edges, in pieces that cross none of the `lines` on `axis`."""
    start, end = edges[:, 0, axis], edges[:, 1, axis]
    first = np.searchsorted(lines, np.minimum(start, end), side="right")
    counts = np.maximum(np.searchsorted(lines, np.maximum(start, end)) - first, 0)
    pieces = np.repeat(edges, counts + 1, axis=0)
    edge = np.repeat(np.arange(len(edges)), counts)
    number = np.arange(len(edge))
    nth = number - (counts.cumsum() - counts)[edge]
    line = lines[first[edge] + np.where((start < end)[edge], nth, counts[edge] - 1 - nth)]
    along = (line - start[edge]) / (end - start)[edge]
    crossings = edges[edge, 0] + along[:, None] * (edges[edge, 1] - edges[edge, 0])
    crossings[:, axis] = line
    pieces[number + edge, 1] = pieces[number + edge + 1, 0] = crossings
    return pieces
