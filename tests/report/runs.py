"""Run folders written by hand, with the writers and the evaluation that jobs use."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely

from raysod.cohort import tile_truth
from raysod.config.annotations import AnnotationSettings
from raysod.config.evaluation import Evaluation
from raysod.files import write_json
from raysod.geometry import TileGrid
from raysod.metrics import Case, evaluate
from raysod.pipelines.outputs import write_maps, write_predictions, write_results
from raysod.pipelines.result import without_nan, write_table
from raysod.report.folder import RunFolder
from raysod.store.features import FeatureSet, Source, StoredSlide, tile_table


@dataclass
class Slide:
    slide_id: str
    grid: TileGrid
    scores: np.ndarray
    label: str | None = None
    lesion: shapely.Geometry | None = None
    path: object = None
    offset: tuple = (0, 0)
    split: str = "test"


def lattice(mask, size=100, origin=(0, 0), **more):
    y, x = np.nonzero(mask)
    return TileGrid(origin[0] + x * size, origin[1] + y * size, size, size, **more)


def box_of(mask):
    rows, cols = np.nonzero(mask)
    return np.array([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1])


def cohort(count=8, seed=0, mpp=2.0):
    """Every second slide has a square lesion, which its noisy map roughly finds."""
    rng, slides = np.random.default_rng(seed), []
    for number in range(count):
        grid = lattice(rng.random((14, 16)) < 0.9, mpp=mpp, width=1650, height=1420)
        scores, lesion = rng.normal(size=len(grid)).round(1), None
        if number % 2:
            left, top = rng.integers(100, 900, 2)
            lesion = shapely.box(left, top, left + 350, top + 350)
            scores += 1.5 * shapely.contains_xy(lesion, grid.x + 50, grid.y + 50)
        label = "tumor" if lesion else "normal"
        slides.append(Slide(f"s{number}", grid, scores.astype(np.float32), label, lesion))
    return slides


def write_run(root, slides, threshold=2.0, method="model", **extra):
    """As `predict` would leave it, for a model that calls a slide by its highest tile."""
    folder, features = root / "run", FeatureSet(root / "store" / "set")
    for slide in slides:
        stored = StoredSlide.of(slide.slide_id, Source("", {}, ""), slide.grid, slide.offset)
        embedding = {"embedding": slide.scores[:, None]}
        features.write(stored, [tile_table(slide.slide_id, slide.grid, embedding)])
    write_table(folder / "slides.parquet", pa.Table.from_pylist(list(map(_record, slides))))
    write_maps(folder, method, [(slide.slide_id, slide.grid, slide.scores) for slide in slides])
    write_predictions(folder, [_prediction(slide, method) for slide in slides])
    metrics, intervals = _evaluated(slides)
    write_results(folder, [{"method": method, "encoder": "set", "selected": True} | metrics])
    write_json(folder / "model" / "model.json", {"kind": "mil"})
    summary = {
        "job": "predict",
        "synthetic": False,
        "settings": {},
        "versions": {"raysod": "0"},
        "selected": method,
        "positive": "tumor",
        "tile_threshold": threshold,
        "metrics": metrics,
        "intervals": intervals,
        "slides": {"test": len(slides)},
        "features": {"set": {"folder": str(features.folder), "tiles": 0}},
        "left_out": [],
    }
    return RunFolder(folder, without_nan(summary | extra))


def _record(slide):
    return {
        "slide_id": slide.slide_id,
        "slide": slide.path and str(slide.path),
        "label": slide.label,
        "split": slide.split,
        "offset_x": slide.offset[0],
        "offset_y": slide.offset[1],
        "lesion": None if slide.lesion is None else slide.lesion.wkb,
    }


def _prediction(slide, method):
    raw = float(slide.scores.max())
    return {
        "method": method,
        "slide_id": slide.slide_id,
        "score": float(1 / (1 + np.exp(3 - raw))),
        "predicted": "tumor" if raw > 3 else "normal",
        "label": slide.label,
        "raw_score": raw,
    }


def _evaluated(slides):
    cases = []
    for slide in (slide for slide in slides if slide.label and slide.split == "test"):
        truth = None
        if slide.lesion is not None:
            truth = tile_truth(slide.lesion, slide.grid, AnnotationSettings()).positive
        positive = slide.label == "tumor"
        cases.append(Case(slide.slide_id, "test", positive, slide.grid, truth, slide.lesion))
    if not cases:
        return {}, {}
    maps = {slide.slide_id: slide.scores for slide in slides}
    found = evaluate(cases, maps, settings=Evaluation(resamples=20))
    return found.row, {f"test_{name}": ends for name, ends in found.intervals.items()}
