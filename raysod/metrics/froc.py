"""Lesion-level FROC, as the CAMELYON16 challenge scored it."""

from dataclasses import dataclass

import numpy as np
import shapely
from numba import njit
from numpy.typing import NDArray

from raysod.geometry import Microns, TileGrid

GROWTH = Microns(37.5)
SMALLEST_LESION = Microns(275)
RATES = (0.25, 0.5, 1, 2, 4, 8)
"""False positives a slide at which sensitivity is read."""


@dataclass(frozen=True)
class Findings:
    """One slide's detections, judged."""

    lesions: NDArray[np.float64]
    """For each lesion that counts, the score of its best hit; -inf if it has none."""
    false_positives: NDArray[np.float64]


@dataclass(frozen=True)
class Lesions:
    """An annotation as FROC sees it: grown, filled, and so merged. In level-0 pixels."""

    shapes: NDArray
    counted: NDArray[np.bool_]
    """False for those too small to count (isolated tumour cells)."""

    @classmethod
    def of(cls, annotation: shapely.Geometry | None, mpp: float) -> Lesions:
        if annotation is None or annotation.is_empty:
            return cls(np.empty(0, object), np.empty(0, bool))
        # Outlines have a vertex every micron or so, which is far finer than the rule needs.
        parts = shapely.get_parts(annotation.simplify(1 / mpp))
        grown = shapely.get_parts(shapely.union_all(shapely.buffer(parts, GROWTH / mpp)))
        filled = shapely.polygons(shapely.get_exterior_ring(grown))
        shapes = shapely.get_parts(shapely.union_all(filled))
        return cls(shapes, np.array([major_axis(s) * mpp >= SMALLEST_LESION for s in shapes]))

    def judge(self, x: NDArray, y: NDArray, scores: NDArray) -> Findings:
        hits, lesion = shapely.STRtree(self.shapes).query(shapely.points(x, y), "intersects")
        best = np.full(len(self.shapes), -np.inf)
        np.maximum.at(best, lesion, scores[hits])
        return Findings(best[self.counted], np.delete(scores, hits).astype(np.float64))


def major_axis(shape: shapely.Polygon) -> float:
    """The long axis of the ellipse that has the same second moments as the filled outline."""
    ring = shapely.get_coordinates(shape.exterior) - shapely.get_coordinates(shape.centroid)
    start, end = ring[:-1], ring[1:]
    areas = start[:, 0] * end[:, 1] - start[:, 1] * end[:, 0]
    # The moments of the triangles that each edge makes with the centroid.
    moments = sum((corner.T * areas) @ corner for corner in (start, end, start + end))
    return 4 * float(np.sqrt(np.linalg.eigvalsh(moments / (12 * areas.sum()))[-1]))


def detections(scores: NDArray, grid: TileGrid, radius_px: float) -> tuple[NDArray, ...]:
    """A map's local maxima as x, y (tile centres) and score, strongest first.

    Each suppresses weaker ones within the radius.
    """
    rows, cols = grid.cells
    image = np.pad(grid.paint(scores, -np.inf), 1, constant_values=-np.inf)
    peaks = np.arange(len(grid))
    for down, right in np.ndindex(3, 3):
        peaks = peaks[scores[peaks] >= image[rows[peaks] + down, cols[peaks] + right]]
    peaks = peaks[np.argsort(-scores[peaks], kind="stable")]
    suppressed, alive = np.zeros(image.shape, bool), np.zeros(len(peaks), bool)
    _suppress(rows[peaks], cols[peaks], radius_px / grid.stride, suppressed, alive)
    kept = peaks[alive]
    return grid.x[kept] + grid.size / 2, grid.y[kept] + grid.size / 2, scores[kept]


@njit(cache=True, nogil=True)
def _suppress(
    rows: NDArray, cols: NDArray, radius: float, suppressed: NDArray, alive: NDArray
) -> None:
    height, width = suppressed.shape
    for peak in range(len(rows)):
        row, col = rows[peak], cols[peak]
        alive[peak] = not suppressed[row, col]
        if alive[peak]:
            for near in range(max(0, row - int(radius)), min(height, row + int(radius) + 1)):
                half = int(np.sqrt(radius * radius - (near - row) * (near - row)))
                for beside in range(max(0, col - half), min(width, col + half + 1)):
                    suppressed[near, beside] = True


class Froc:
    """The curve over a set of slides. They are pooled and sorted once, for any resample of them."""

    def __init__(self, slides: list[Findings]) -> None:
        self._lesions = np.array([len(slide.lesions) for slide in slides])
        hits = [slide.lesions[np.isfinite(slide.lesions)] for slide in slides]
        groups = hits + [slide.false_positives for slide in slides]
        scores = np.concatenate(groups)
        order = np.argsort(-scores, kind="stable")
        group = np.repeat(np.arange(len(groups)), [len(found) for found in groups])[order]
        self._slide, self._is_hit = group % len(slides), group < len(slides)
        self._ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))

    def curve(self, weights: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """False positives a slide and sensitivity, as the threshold falls.

        `weights` says how often each slide counts.
        """
        weights = np.ones(len(self._lesions)) if weights is None else weights
        counts = weights[self._slide]
        hits = np.append(0, np.cumsum(counts * self._is_hit)[self._ends])
        found = np.append(0, np.cumsum(counts)[self._ends])
        with np.errstate(invalid="ignore"):
            return (found - hits) / weights.sum(), hits / (weights @ self._lesions)

    def score(self, weights: NDArray | None = None) -> float:
        """The mean sensitivity at `RATES`, interpolated; NaN if no lesion counts."""
        return float(np.interp(RATES, *self.curve(weights)).mean())
