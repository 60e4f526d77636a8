"""One slide's map in the forms that other programs read."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.config.exports import Exports
from raysod.files import file_stem, write_bytes
from raysod.geometry import TileGrid
from raysod.report.colours import Scale
from raysod.report.folder import Maps, SlideRecord
from raysod.report.heatmaps import overlay, write_png, write_tiff
from raysod.report.lesions import Lesion, find_lesions
from raysod.report.pictures import backdrop

LESION_COLUMNS = (
    *("lesion", "score", "mean_score", "tiles", "length_mm", "area_mm2"),
    *("x", "y", "left", "top", "right", "bottom"),
)
_CLASS = {"name": "Lesion", "color": [240, 135, 20]}
"""Not QuPath's own `Tumor`, so that what a model marked is never taken for what a person drew."""


@dataclass(frozen=True)
class Exported:
    lesions: list[tuple[Any, ...]]
    """Rows of `LESION_COLUMNS`."""
    lacks_pixels: bool
    """Whether its PNG has no slide under the map, although the manifest names one."""
    lacks_mpp: bool


@dataclass(frozen=True)
class Exporter:
    folder: Path
    settings: Exports
    scale: Scale
    """Lesions are the tiles above its threshold; without one there are none."""
    suppression_um: float

    def export(self, record: SlideRecord, maps: Maps, name: str) -> Exported:
        grid, scores = maps.read(record.slide_id)
        wanted, threshold = self.settings, self.scale.threshold
        lesions, lacks_pixels = [], False
        if threshold is not None and (wanted.lesions or wanted.geojson):
            lesions = find_lesions(grid, scores, threshold)
            if wanted.geojson:
                write_geojson(self.folder / "lesions" / f"{name}.geojson", lesions, record.offset)
        if wanted.png:
            under, grid = backdrop(record, grid, wanted.png_px)
            lacks_pixels = under is None and record.slide is not None
            picture = overlay(grid, scores, self.scale, under, wanted.png_px)
            write_png(self.folder / "heatmaps" / f"{name}.png", picture)
        if wanted.tiff:
            path = self.folder / "heatmaps" / f"{name}.tif"
            write_tiff(path, grid, scores, self.scale, record.offset)
        if wanted.camelyon and grid.mpp:
            path = self.folder / "detections" / f"{name}.csv"
            write_detections(path, grid, scores, self.suppression_um / grid.mpp, threshold)
        rows = [_row(number, lesion) for number, lesion in enumerate(lesions, 1)]
        return Exported(rows, lacks_pixels, grid.mpp is None)

    def export_without_pixels(self, record: SlideRecord, maps: Maps, name: str) -> Exported:
        exported = self.export(replace(record, slide=None), maps, name)
        return replace(exported, lacks_pixels=self.settings.png and record.slide is not None)


def file_names(slide_ids: Collection[str]) -> dict[str, str]:
    """Other programs match files to slides by name, so an id that can name a file is kept."""
    uses = Counter(slide_id.casefold() for slide_id in slide_ids)
    return {
        slide_id: slide_id
        if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9 _.+-]{0,199}", slide_id)
        and uses[slide_id.casefold()] == 1
        else file_stem(slide_id)
        for slide_id in slide_ids
    }


def write_geojson(path: Path, lesions: Sequence[Lesion], offset: tuple[int, int]) -> None:
    """QuPath counts from the corner of the scanned area, which lies at `offset` on level 0."""
    features = []
    for number, lesion in enumerate(lesions, 1):
        shape = shapely.transform(lesion.shape, lambda points: points - offset)
        measured = {"Score": lesion.score, "Mean score": lesion.mean_score, "Tiles": lesion.tiles}
        if lesion.length_mm is not None and lesion.area_mm2 is not None:
            measured |= {"Length mm": lesion.length_mm, "Area mm^2": lesion.area_mm2}
        properties = {
            "objectType": "annotation",
            "name": f"Lesion {number}",
            "classification": _CLASS,
            "measurements": measured,
        }
        geometry = json.loads(shapely.to_geojson(shapely.orient_polygons(shape)))
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    collection = {"type": "FeatureCollection", "features": features}
    write_bytes(path, json.dumps(collection, separators=(",", ":")).encode())


def write_detections(
    path: Path, grid: TileGrid, scores: NDArray, radius_px: float, threshold: float | None
) -> None:
    """A line a peak, with no header: confidence, x, y.

    FROC needs only the order of the confidences across slides. They follow from the scores by one
    fixed rising curve that is 0.5 at the threshold, so files from several runs of a model agree.
    """
    from raysod.metrics.froc import detections  # Only this export needs numba.

    x, y, peaks = detections(scores, grid, radius_px)
    middle = threshold or 0
    confidences = 0.5 + np.arctan((peaks - middle) / (abs(middle) or 1)) / np.pi
    lines = zip(confidences.tolist(), x.astype(int), y.astype(int), strict=True)
    write_bytes(path, "".join("{},{},{}\n".format(*line) for line in lines).encode())


def _row(number: int, lesion: Lesion) -> tuple[Any, ...]:
    measures = (lesion.score, lesion.mean_score, lesion.tiles, lesion.length_mm, lesion.area_mm2)
    tidy = [float(f"{value:.9g}") if isinstance(value, float) else value for value in measures]
    return (number, *tidy, lesion.x, lesion.y, *map(int, lesion.shape.bounds))
