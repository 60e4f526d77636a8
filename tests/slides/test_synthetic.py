import csv
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from openslide import OpenSlide

from raysod.config.tiling import Tiling
from raysod.errors import InputError
from raysod.slides.synthetic import write_cohort
from tests.slides.pictures import read_all

TINY = {"slides": 12, "tiles": 30, "tile_px": 64}


def _rows(manifest):
    return list(csv.DictReader(manifest.read_text().splitlines()))


def _contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.mark.parametrize("seed", range(3))
def test_a_cohort_is_balanced_readable_and_outlined(tmp_path, seed):
    rows = _rows(write_cohort(tmp_path, seed, **TINY))
    assert list(Counter((row["split"], row["label"]) for row in rows).values()) == [2] * 6
    for row in rows:
        assert row["slide_id"].startswith("synthetic_")
        with OpenSlide(tmp_path / row["slide"]) as slide:
            assert (slide.level_count, slide.properties["openslide.mpp-x"]) == (2, "0.5")
        grid, _ = read_all(tmp_path / row["slide"], Tiling(tile_px=64))
        assert 18 <= len(grid) <= 48
        assert bool(row["annotation"]) == (row["label"] == "tumor")
        if row["annotation"]:
            lesions = [
                shapely.Polygon([(float(p.get("X")), float(p.get("Y"))) for p in outline]).buffer(0)
                for outline in ElementTree.parse(tmp_path / row["annotation"]).iter("Coordinates")
            ]
            tiles = shapely.box(grid.x, grid.y, grid.x + 64, grid.y + 64)
            assert 0 < np.mean(shapely.intersects(shapely.union_all(lesions), tiles)) < 0.8


def test_a_second_call_writes_only_what_is_missing(tmp_path):
    rows = _rows(write_cohort(tmp_path, **TINY))
    before, kept = _contents(tmp_path), (tmp_path / rows[2]["slide"]).stat().st_ino
    (tmp_path / rows[0]["slide"]).unlink()
    (tmp_path / rows[1]["annotation"]).unlink()
    write_cohort(tmp_path, **TINY)
    assert _contents(tmp_path) == before
    assert (tmp_path / rows[2]["slide"]).stat().st_ino == kept


def test_other_settings_do_not_reuse_old_slides(tmp_path):
    first, second = (_rows(write_cohort(tmp_path, seed, **TINY))[0]["slide"] for seed in (0, 1))
    assert (tmp_path / first).read_bytes() != (tmp_path / second).read_bytes()


def test_too_small_a_cohort_is_refused(tmp_path):
    with pytest.raises(InputError, match="at least 6 slides"):
        write_cohort(tmp_path, slides=4)
