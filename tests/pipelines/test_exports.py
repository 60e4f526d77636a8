import csv
import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from raysod.cohort import read_annotation, tile_truth
from raysod.config.annotations import AnnotationSettings
from raysod.config.exports import Exports
from raysod.config.jobs import EmbedJob
from raysod.metrics.froc import Froc, Lesions
from raysod.pipelines import exports
from raysod.pipelines.session import Session
from raysod.slides import open_slide
from tests.report.runs import Slide, cohort, lattice, write_run
from tests.slides.writers import write_scn

pytestmark = pytest.mark.usefixtures("ray_session")


def export(run, **settings):
    """Gives what was said on the terminal."""
    with ExitStack() as stack:
        session, said = Session(EmbedJob(), stack, run.folder / "log"), []
        session.terminal.say = said.append
        exports.write_exports(session, run, run.folder, Exports(**settings))
    assert session.left_out == {}
    return "\n".join(said)


def lesion_rows(run):
    with (run.folder / "lesions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_slide_with_bounds_is_exported_in_place(tmp_path):
    scanned = np.full((256, 384, 3), 255, np.uint8)
    scanned[192:, 320:] = 0
    path = write_scn(tmp_path / "a.scn", scanned, offset=(320, 192), size=(900, 700))
    with open_slide(path) as slide:
        offset, size = slide.offset, (slide.width, slide.height)
    grid = lattice(np.ones((4, 6)), 64, (320, 192), mpp=0.5, width=900, height=700)
    scores = np.append(np.zeros(23), 4)
    run = write_run(tmp_path, [Slide("TCGA-A1", grid, scores, path=path, offset=offset)])
    export(run, camelyon=True)

    geojson = run.folder / "lesions" / "TCGA-A1.geojson"
    (feature,) = json.loads(geojson.read_bytes())["features"]
    ring = np.array(feature["geometry"]["coordinates"][0])
    # QuPath shows only the scanned area, in which the dark square is at (320, 192).
    assert [*ring.min(axis=0), *ring.max(axis=0)] == [320, 192, 384, 256]
    assert feature["properties"]["objectType"] == "annotation"
    shape = read_annotation(geojson, AnnotationSettings(), size=size, offset=offset)
    assert (tile_truth(shape, grid, AnnotationSettings()).positive == (scores > 2)).all()

    (row,) = lesion_rows(run)
    assert [row[key] for key in ("slide_id", "predicted", "x", "y", "right", "bottom")] == [
        *("TCGA-A1", "tumor", "640", "384", "704", "448")
    ]
    assert float(row["area_mm2"]) == pytest.approx(0.032**2)
    assert (run.folder / "detections" / "TCGA-A1.csv").read_text().split()[0].endswith(",672,416")
    picture = np.asarray(Image.open(run.folder / "heatmaps" / "TCGA-A1.png")).astype(int)
    rows, cols = np.nonzero((picture[..., 0] > picture[..., 2] + 40) & (picture[..., 0] < 150))
    assert (cols.min(), rows.min(), cols.max() + 1, rows.max() + 1) == (640, 384, 704, 448)


def test_detections_give_the_froc_of_the_run(tmp_path):
    slides = cohort()
    run = write_run(tmp_path, slides)
    export(run, lesions=False, geojson=False, png=False, camelyon=True)
    assert not {"lesions", "lesions.csv", "heatmaps"} & {p.name for p in run.folder.iterdir()}
    findings = []
    for slide in slides:
        lines = (run.folder / "detections" / f"{slide.slide_id}.csv").read_text().splitlines()
        cells = [line.split(",") for line in lines]
        confidence, x, y = np.array([(float(p), int(x), int(y)) for p, x, y in cells]).T
        assert ((confidence > 0) & (confidence < 1)).all()
        findings.append(Lesions.of(slide.lesion, 2.0).judge(x, y, confidence))
    assert Froc(findings).score() == pytest.approx(run.summary["metrics"]["test_froc"])


def test_any_id_gets_files_of_its_own_and_stays_text(tmp_path):
    ids = ["=1+1", "<script>", "../../up", "Case", "case", "_scale"]
    slides = [replace(slide, slide_id=id_) for slide, id_ in zip(cohort(6), ids, strict=True)]
    run = write_run(tmp_path, slides, threshold=1.5)
    export(run, png_px=64, tiff=True)
    assert {row["slide_id"] for row in lesion_rows(run)} == {"'=1+1", *ids[1:]}
    for pattern, count in (("lesions/*.geojson", 6), ("heatmaps/*.tif", 6), ("heatmaps/*.png", 7)):
        assert len({path.name.lower() for path in run.folder.glob(pattern)}) == count
    tiles = sum(int(row["tiles"]) for row in lesion_rows(run))
    assert tiles == sum((slide.scores > 1.5).sum() for slide in slides)


def test_what_cannot_be_exported_is_said(tmp_path):
    slides = cohort(2, mpp=None)
    slides[0].path = tmp_path / "gone.svs"
    run = write_run(tmp_path, slides, threshold=None)
    said = export(run, png_px=64, camelyon=True)
    assert "no threshold" in said and "map alone: s0\n" in said and "none for: s0, s1" in said
    assert not (run.folder / "lesions.csv").exists() and not (run.folder / "detections").exists()
    assert Image.open(run.folder / "heatmaps" / "s0.png").size == (64, 55)


def test_a_slide_whose_reader_crashes_still_has_its_lesions(tmp_path, monkeypatch):
    slides = cohort(2)
    slides[1].path = tmp_path / "crashes.svs"
    run = write_run(tmp_path, slides)
    monkeypatch.setattr(exports, "attempt_each_slide", lambda *_: {})
    assert export(run, png_px=64).endswith("map alone: s1")
    assert "s1" in {row["slide_id"] for row in lesion_rows(run)}
