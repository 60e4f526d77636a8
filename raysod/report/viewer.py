"""What the page's slide viewer is given, and how it is kept small enough to be mailed."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.geometry import TileGrid
from raysod.metrics.froc import detections
from raysod.report.colours import SERIES, motif_colours
from raysod.report.folder import Row, RunFolder
from raysod.report.localisation import Localisation
from raysod.report.motifs import Motifs
from raysod.report.pictures import Pictures, Square
from raysod.report.rasters import extent

MOST_MAPS, MOST_SLIDES = 300, 1000
PAGE_BYTES = 20_000_000
"""Of text, for all slides together. The figures and tables take up to 3 MB more."""

_TILE_SHARE, _PICTURE_BYTES, _BASE64 = 0.6, 8_000, 4 / 3
_MOST_A_MAP, _MOST_A_SLIDE = 400_000, 100_000
_PEAKS, _PEAKS_APART = 6, 2
_OUTLINE_STEPS = 32
"""An annotation is kept to within this fraction of a tile."""


@dataclass
class Viewer:
    """Holds the slides that most need a look, as many as fit."""

    run: RunFolder
    listed: list[Row]
    """All slides, in the order in which they are offered."""
    grids: dict[str, TileGrid] = field(default_factory=dict)
    """Of the slides that are shown."""
    _views: dict[str, Row] = field(default_factory=dict)
    _peaks: dict[str, list[tuple[Square, float]]] = field(default_factory=dict)
    _bytes: int = 0

    @classmethod
    def of(cls, run: RunFolder, localised: Mapping[str, Localisation]) -> Viewer:
        viewer = cls(run, _worst_first(run, localised) if run.maps else _least_tissue_first(run))
        for row in viewer.listed[: MOST_MAPS if run.maps else MOST_SLIDES]:
            if viewer._bytes < _TILE_SHARE * PAGE_BYTES:
                viewer._add(row["id"])
        return viewer

    def wanted(self, motifs: Motifs | None) -> dict[str, tuple[Any, ...]]:
        """For each slide that has pixels, the arguments of `take_pictures`."""
        records = (self.run.slides[slide_id] for slide_id in self.grids)
        squares: dict[str, list[Square]] = {r.slide_id: [] for r in records if r.slide}
        spare = (PAGE_BYTES - self._bytes) / _BASE64
        if motifs:
            # A sprite packs to about five bits a tile.
            spare -= sum(map(len, motifs.sprites.values())) * 5 / 8
            for slide_id, square in (e for m in range(motifs.k) for e in motifs.examples(m + 1)):
                squares[slide_id].append(square)
                spare -= _PICTURE_BYTES
        most = _MOST_A_MAP if self.run.maps else _MOST_A_SLIDE
        share = int(np.clip(spare / max(len(squares), 1), 0, most))
        peaks = min(_PEAKS, share // 3 // _PICTURE_BYTES) if self.run.maps else 0
        return {
            slide_id: (
                self.run.slides[slide_id],
                self.grids[slide_id],
                own + [square for square, _ in self._peaks.get(slide_id, [])[:peaks]],
                share - peaks * _PICTURE_BYTES,
            )
            for slide_id, own in squares.items()
        }

    def payload(self, pictures: Mapping[str, Pictures], motifs: Motifs | None) -> Row:
        """For viewer.js."""
        slides = []
        for row in self.listed[: len(self._views)]:
            slide = row | self._views[slide_id := row["id"]]
            if motifs:
                slide["sprite"] = _packed(motifs.sprites[slide_id])
            if taken := pictures.get(slide_id):
                slide |= {"extent": taken.size, "thumbnail": jpeg_url(taken.thumbnail)}
                slide["peaks"] = [
                    {"square": square, "score": score, "picture": jpeg_url(taken.tiles[square])}
                    for square, score in self._peaks.get(slide_id, [])
                    if square in taken.tiles
                ]
            slides.append(slide)
        scales = [
            {
                "method": method,
                "low": scale.low,
                "high": scale.high,
                "stops": scale.stops,
                "edges": scale.edges.tolist(),
                "threshold": scale.threshold,
                "palette": _packed(scale.palette),
            }
            for method, scale in list(self.run.scales.items())[: len(SERIES)]
        ]
        colours = motif_colours(motifs.k) if motifs else []
        return {"slides": slides, "scales": scales, "motifColours": colours}

    def _add(self, slide_id: str) -> None:
        read = [maps.read(slide_id) for maps in list(self.run.maps.values())[: len(SERIES)]]
        grid = read[0][0] if read else next(iter(self.run.sets.values())).grid(slide_id)
        view: Row = {"extent": extent(grid), "mpp": grid.mpp, "tiles": _tiles(grid), "maps": []}
        for (own, scores), scale in zip(read, self.run.scales.values(), strict=False):
            layer: Row = {"codes": _packed(scale.codes(scores))}
            if (tiles := view["tiles"] if own is grid else _tiles(own)) != view["tiles"]:
                layer["tiles"] = tiles
            view["maps"].append(layer)
        record = self.run.slides[slide_id]
        if (outline := record.outline()) is not None and not outline.is_empty:
            view["outline"] = _outline(outline, grid.size / _OUTLINE_STEPS)
        if read and record.slide:
            x, y, scores = detections(read[0][1], grid, _PEAKS_APART * grid.stride)
            corners = (np.stack([x, y], axis=1)[:_PEAKS] - grid.size / 2).astype(int).tolist()
            self._peaks[slide_id] = [
                ((x, y, grid.size), score) for (x, y), score in zip(corners, scores, strict=False)
            ]
        self._bytes += len(str(view))
        self.grids[slide_id], self._views[slide_id] = grid, view


def jpeg_url(data: bytes) -> str:
    return data_url("image/jpeg", data)


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _worst_first(run: RunFolder, localised: Mapping[str, Localisation]) -> list[Row]:
    """Wrong calls, the surest first; then the poorest maps; then the rest by falling score."""
    aps = localised[run.selected].ap if localised else {}
    rows = []
    for slide_id in run.maps[run.selected]:
        record, call = run.slides[slide_id], run.calls.get(slide_id, {})
        # A model of patients is right or wrong about the patient's label, not the slide's.
        label = call.get("label", record.label)
        row = {"id": slide_id, "label": label, "site": record.site, "ap": aps.get(slide_id)}
        row |= {"predicted": call.get("predicted"), "score": call.get("score")}
        rows.append(row | {"outcome": _outcome(run, slide_id, label, call.get("predicted"))})

    def urgency(row: Row) -> tuple[int, float, str]:
        score = row["score"] or 0
        if row["outcome"] == "missed":
            return 0, score, row["id"]
        if row["outcome"] in ("false alarm", "wrong"):
            return 1, -score, row["id"]
        return (3, -score, row["id"]) if row["ap"] is None else (2, row["ap"], row["id"])

    return sorted(rows, key=urgency)


def _outcome(run: RunFolder, slide_id: str, label: str | None, predicted: str | None) -> str | None:
    if not run.judges(slide_id):
        return "seen in training"
    if label is None or predicted is None:
        return None
    if run.is_right(label, predicted):
        return "right"
    if run.positive not in (label, predicted):
        return "wrong"
    return "missed" if label == run.positive else "false alarm"


def _least_tissue_first(run: RunFolder) -> list[Row]:
    rows = []
    for features in list(run.sets.values())[:1]:
        for record in run.slides.values():
            if (stored := features.describe(record.slide_id)) and stored.stride:
                area = stored.mpp and stored.tiles * (stored.stride * stored.mpp / 1000) ** 2
                row = {"id": record.slide_id, "label": record.label, "site": record.site}
                rows.append(row | {"count": stored.tiles, "area": area, "mpp": stored.mpp})
    return sorted(rows, key=lambda row: (row["count"], row["id"]))


def _tiles(grid: TileGrid) -> Row:
    return {"size": grid.size, "stride": grid.stride, "corners": _points(grid.x, grid.y)}


def _outline(shape: shapely.Geometry, tolerance: float) -> Row:
    rings = shapely.get_rings(shapely.get_parts(shape))
    # Each ring alone, and with no regard to crossings, which would cost a hundred times as much.
    simple = shapely.simplify(rings, tolerance, preserve_topology=False)
    rings = np.where(shapely.get_num_coordinates(simple) < 4, rings, simple)
    x, y = np.rint(shapely.get_coordinates(rings)).T
    return {"points": _points(x, y), "lengths": shapely.get_num_coordinates(rings).tolist()}


def _points(x: NDArray, y: NDArray) -> str:
    """Steps from each point to the next, which on a lattice pack to next to nothing."""
    return _packed(np.diff(np.stack([x, y], axis=1), axis=0, prepend=0).astype("<i4"))


def _packed(values: NDArray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes(), 5)).decode()
