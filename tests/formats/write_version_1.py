"""Writes version_1.tar.xz: a store, a split, an encoder, models and results of format version 1.

Run it with commit 4b417f5 first on PYTHONPATH: `python write_version_1.py DIRECTORY ARCHIVE`.
"""

import sys
import tarfile
from pathlib import Path

import raysod
from raysod.pipelines.local_ray import local_ray
from raysod.slides.synthetic import write_cohort
from tests.encoders.cohorts import small_training
from tests.pipelines.cohorts import read_rows, write_feature_cohort, write_rows

directory, archive_path = map(Path, sys.argv[1:])
write_cohort(directory / "slides", slides=8, tiles=12, tile_px=32)
(directory / "features").mkdir()
rows = read_rows(write_feature_cohort(directory / "features", slides=16, values=8))
for row in rows:
    row |= {key: row[key] and Path(row[key]).name for key in ("features", "annotation")}
binary = write_rows(directory / "features/manifest.csv", rows)
rows = [
    row | {"label": "other"} if index < 8 and index % 2 == 0 else row
    for index, row in enumerate(rows)
]
three_classes = write_rows(directory / "features/three-classes.csv", rows)

grid = {"k": 4, "r": 1, "alpha": 1, "tau": 0}
mil = {"epochs": 2, "embedding": [16], "attention_width": 8, "members": 1}
on_slides = {"manifest": directory / "slides/manifest.csv", "out": directory / "slides-out"}
on_features = {"manifest": binary, "out": directory / "features-out"}
on_three_classes = {"manifest": three_classes, "out": directory / "three-out", "positive": "tumor"}
encoder = {
    "encoders": "vit",
    "tiling": {"tile_px": 32},
    "training": small_training().model_dump(mode="json"),
}
runs = [
    ("grid-search", "k2", on_slides, encoder | {"grid": grid, "report": True}),
    ("localize", "localize", on_features, {"exports": {"png_px": 64}}),
    ("train-mil", "mil", on_features, {"mil": mil}),
    ("train-mil", "folds", on_features, {"mil": mil | {"csc": True}, "folds": 2}),
    ("grid-search", "k2", on_three_classes, {"grid": grid}),
    ("train-mil", "mil", on_three_classes, {"mil": mil}),
]
usual = {"report": False, "evaluation": {"resamples": 20}}
with local_ray(cpus=2):
    for job, name, cohort, settings in runs:
        result = raysod.submit(job, name=name, **cohort, **usual | settings)
        paths = {"manifest": cohort["manifest"], "out": cohort["out"], "model": result.folder}
        raysod.submit("predict", name=f"predict-{name}", exports=None, **paths, **usual)

with tarfile.open(archive_path, "w:xz") as archive:
    for path in sorted(directory.rglob("*")):
        if path.is_file() and path.name != "ray.log":
            archive.add(path, path.relative_to(directory))
