import subprocess
import sys
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from raysod.cohort import read_annotation, read_manifest, tile_truth, truth
from raysod.config.annotations import AnnotationSettings
from raysod.geometry import TileGrid
from raysod.store.foreign import read_feature_file

ANY = AnnotationSettings()


def lattice(side, size, origin=0):
    y, x = np.indices((side, side)).reshape(2, -1) * size + origin
    return TileGrid(x, y, size, size)


@given(
    st.integers(0, 10_000),
    st.sampled_from([1, 5, 10]),
    st.sampled_from([0, 0.31]),
    st.sampled_from([300, 10**6]),
)
def test_truth_equals_intersecting_each_tile(seed, pitch, coverage, max_cells):
    rng = np.random.default_rng(seed)
    # Whole-numbered vertices often fall on the tiles' edges and corners.
    vertices = rng.uniform(-10, 110, (9, 2)).round(rng.choice([-1, 0, 5])) + 200_000
    lesion = shapely.make_valid(shapely.Polygon(vertices), method="structure", keep_collapsed=False)
    lesion -= shapely.Point(200_050, 200_050).buffer(9)
    y, x = np.unique(rng.integers(0, 100 // pitch, (60, 2)) * pitch, axis=0).T + 200_000
    tiles = shapely.box(x, y, x + 10, y + 10)
    with mock.patch.object(truth, "_MAX_CELLS", max_cells):
        found = tile_truth(
            lesion, TileGrid(x, y, 10, 10), AnnotationSettings(min_coverage=coverage)
        )
    areas = shapely.area(shapely.intersection(tiles, lesion))
    assert (found.positive == (areas > 100 * coverage + 1e-3)).all()
    assert found.lost == pytest.approx((lesion - shapely.union_all(tiles)).area / lesion.area)


def test_touching_is_not_covering_but_one_pixel_is():
    grid = lattice(3, 512, origin=150_000)
    middle = shapely.box(150_512, 150_512, 151_024, 151_024)
    assert np.flatnonzero(tile_truth(middle, grid, ANY).positive).tolist() == [4]
    more = middle | shapely.box(150_000, 150_000, 150_001, 150_001)
    assert np.flatnonzero(tile_truth(more, grid, ANY).positive).tolist() == [0, 4]


def test_rounding_marks_no_tile_on_a_large_slide():
    lesion = shapely.Point(100_000.3, 100_000.7).buffer(99_000, quad_segs=500)
    lesion -= shapely.Point(90_000.1, 90_000.9).buffer(50_000, quad_segs=500)
    grid = lattice(200, 1001)
    shapely.prepare(lesion)
    expected = shapely.intersects(lesion, shapely.box(grid.x, grid.y, grid.x + 1001, grid.y + 1001))
    found = tile_truth(lesion, grid, ANY)
    assert (found.positive == expected).all()
    assert found.lost == 0


def test_coverage_must_be_exceeded():
    lesion, half = shapely.box(0, 0, 15, 10), AnnotationSettings(min_coverage=0.5)
    assert tile_truth(lesion, lattice(2, 10), half).positive.tolist() == [True, False, False, False]


def test_no_lesion_and_no_tile_on_it():
    assert tile_truth(shapely.MultiPolygon(), lattice(2, 10), ANY).lost == 0
    for side in (0, 2):
        found = tile_truth(shapely.box(50, 50, 60, 60), lattice(side, 10), ANY)
        assert (found.positive.tolist(), found.lost) == ([False] * side**2, 1)


def test_a_mosaic_cohort_from_its_manifest_to_its_truth(shared, tmp_path):
    tool = [sys.executable, shared / "tools/mosaic.py", tmp_path]
    subprocess.run([*tool, "--size", "tiny", "--features", "clip"], check=True)
    found = []
    for entry in read_manifest(tmp_path / "manifest.csv").entries:
        grid, _ = read_feature_file(entry.features["features"], entry.mpp)
        lesion = shapely.Polygon()
        if entry.annotation:
            lesion = read_annotation(entry.annotation, ANY, size=(grid.width, grid.height))
        found += tile_truth(lesion, grid, ANY).positive.tolist()
    assert found == pq.read_table(tmp_path / "truth.parquet")["tumor"].to_pylist()
