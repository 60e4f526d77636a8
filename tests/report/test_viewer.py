import json
import shutil

import numpy as np
import pytest

from raysod.errors import InputError
from raysod.report import figures, viewer
from raysod.report.folder import RunFolder
from raysod.report.localisation import localise
from raysod.report.page import render
from raysod.report.pictures import take_pictures
from tests.report.runs import Slide, cohort, lattice, write_run
from tests.slides.writers import write_tiff


def test_the_worst_slides_come_first(tmp_path):
    slides = cohort(8)
    for slide, peak in zip(slides, [2.9, 2.5, 3.5, 2.1, 6, 9, 2.2, 9], strict=True):
        slide.scores = np.minimum(slide.scores, 2)
        slide.scores[0] = peak
    slides[5].scores[1:] *= -1
    slides[6].split = "seen"
    run = write_run(tmp_path, slides)
    listed = viewer.Viewer.of(run, localise(run)).listed
    assert [(row["id"], row["outcome"]) for row in listed] == [
        ("s3", "missed"),
        ("s1", "missed"),
        ("s4", "false alarm"),
        ("s2", "false alarm"),
        ("s5", "right"),
        ("s7", "right"),
        ("s0", "right"),
        ("s6", "seen in training"),
    ]


def test_a_cohort_too_large_for_the_page_is_cut_short_and_says_so(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    write_tiff(tmp_path / "noise.tif", [rng.integers(256, size=(1000, 1000, 3), dtype=np.uint8)])
    grid = lattice(np.ones((200, 200)), 5, mpp=0.5)
    slides = [
        Slide(f"s{n}", grid, rng.normal(size=len(grid)), path=tmp_path / "noise.tif")
        for n in range(12)
    ]
    monkeypatch.setattr(viewer, "PAGE_BYTES", 400_000)
    run = write_run(tmp_path, slides)
    shown = viewer.Viewer.of(run, {})
    pictures = {id_: take_pictures(*call) for id_, call in shown.wanted(None).items()}
    payload = shown.payload(pictures, None)

    assert 2 < len(payload["slides"]) == len(pictures) < 12
    assert 300_000 < len(json.dumps(payload["slides"])) < 404_000
    page = render(run, {}, shown, pictures, None)
    assert f"the first {len(pictures)} of 12 slides" in page
    assert all(f'["s{n}",' in page for n in range(12))


def test_the_store_path_is_relative_to_the_run_directory(tmp_path):
    slides = cohort(2)
    run = write_run(tmp_path / "old", slides, features={"set": {"folder": "../store/set"}})
    moved = RunFolder((tmp_path / "old").rename(tmp_path / "new") / "run", run.summary)
    np.testing.assert_array_equal(moved.maps["model"].read("s1")[0].x, slides[1].grid.x)


def test_the_report_keeps_its_metrics_when_the_store_is_missing(tmp_path):
    run = write_run(tmp_path, cohort(4))
    shutil.rmtree(tmp_path / "store")
    localised = localise(run)
    page = render(run, localised, viewer.Viewer.of(run, localised), {}, None)
    assert f"no longer in {tmp_path / 'store' / 'set'}" in page
    assert f"{run.summary['metrics']['test_ap']:.3f}" in page
    with pytest.raises(InputError, match="no longer in"):
        figures.slide(run, "s1")
