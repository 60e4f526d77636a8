"""The lesions in a map: groups of tiles above a threshold that touch, even at a corner."""

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import pdist

from raysod.geometry import TileGrid


@dataclass(frozen=True)
class Lesion:
    shape: shapely.Geometry
    """The union of its tiles, in level-0 pixels."""
    tiles: int
    score: float
    """Of its highest tile, whose top-left corner is at `x` and `y`."""
    mean_score: float
    x: int
    y: int
    length_mm: float | None
    """The longest straight line between two of its points. None without a pixel size."""
    area_mm2: float | None


def find_lesions(grid: TileGrid, scores: NDArray, threshold: float) -> list[Lesion]:
    """Highest score first."""
    marked = np.asarray(scores, dtype=np.float64) > threshold
    if not marked.any():
        return []
    labels = ndimage.label(grid.paint(marked), np.ones((3, 3)))[0][grid.cells]
    tiles = np.flatnonzero(marked)
    tiles = tiles[np.argsort(labels[tiles], kind="stable")]
    groups = np.split(tiles, np.flatnonzero(np.diff(labels[tiles])) + 1)
    lesions = [_lesion(grid.take(group), scores[group]) for group in groups]
    return sorted(lesions, key=lambda lesion: (-lesion.score, -lesion.tiles))


def _lesion(grid: TileGrid, scores: NDArray) -> Lesion:
    shape, peak = _union(grid), scores.argmax()
    length = area = None
    if grid.mpp:
        mm = grid.mpp / 1000
        length = float(pdist(shapely.get_coordinates(shape.convex_hull)).max()) * mm
        area = shape.area * mm**2
    score, x, y = float(scores[peak]), int(grid.x[peak]), int(grid.y[peak])
    return Lesion(shape, len(grid), score, float(scores.mean()), x, y, length, area)


def _union(grid: TileGrid) -> shapely.Geometry:
    """A row's adjoining tiles are joined first, which leaves GEOS a fraction of the work."""
    breaks = np.flatnonzero((np.diff(grid.y) != 0) | (np.diff(grid.x) > grid.size))
    first, last = np.append(0, breaks + 1), np.append(breaks, len(grid) - 1)
    top = grid.y[first]
    runs = shapely.box(grid.x[first], top, grid.x[last] + grid.size, top + grid.size)
    return runs[0] if len(runs) == 1 else shapely.union_all(runs).simplify(0)
