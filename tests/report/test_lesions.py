import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from raysod.cohort import read_annotation, tile_truth
from raysod.config.annotations import AnnotationSettings
from raysod.geometry import TileGrid
from raysod.report.exports import write_geojson
from raysod.report.lesions import find_lesions
from tests.report.runs import lattice

SETTINGS = AnnotationSettings()


def flood(cells):
    """The 8-connected groups of a set of cells, the slow way."""
    groups = []
    for x, y in cells:
        touching = [g for g in groups if any(abs(x - a) < 2 and abs(y - b) < 2 for a, b in g)]
        groups = [g for g in groups if g not in touching] + [{(x, y)}.union(*touching)]
    return groups


@given(
    arrays(np.int8, (7, 8), elements=st.integers(-1, 2), fill=st.nothing()),
    st.tuples(st.integers(0, 5000), st.integers(0, 5000)),
)
def test_lesions_read_back_as_the_same_tiles(tmp_path_factory, values, offset):
    values[0, 0] = 0
    grid, scores = lattice(values >= 0, 37, (99_000, 199_000)), values[values >= 0].astype(float)
    lesions = find_lesions(grid, scores, 0)
    groups = flood(map(tuple, np.argwhere(values > 0)))
    assert sorted(lesion.tiles for lesion in lesions) == sorted(map(len, groups))
    assert all(lesion.shape.is_valid for lesion in lesions)

    path = tmp_path_factory.getbasetemp() / "lesions.geojson"
    write_geojson(path, lesions, offset)
    shape = read_annotation(path, SETTINGS, size=(100_000, 200_000), offset=offset)
    assert (tile_truth(shape, grid, SETTINGS).positive == (scores > 0)).all()
    assert shape.area == (scores > 0).sum() * 37**2


def test_sizes_are_in_millimetres():
    scores = np.zeros((6, 8))
    scores[1:4, 2:6], scores[2, 3], scores[5, 0] = 1, 7, 3
    large, small = find_lesions(lattice(scores > -1, 200, mpp=0.5), scores.ravel(), 0.5)
    assert (large.tiles, large.score, large.mean_score, large.x, large.y) == (12, 7, 1.5, 600, 400)
    assert (large.length_mm, large.area_mm2) == pytest.approx((0.5, 0.12))
    assert (small.length_mm, small.area_mm2) == pytest.approx((0.1 * 2**0.5, 0.01))


def test_without_a_pixel_size_there_are_no_millimetres():
    (lesion,) = find_lesions(lattice(np.ones((1, 2))), np.ones(2), 0)
    assert (lesion.length_mm, lesion.area_mm2) == (None, None)


def test_a_threshold_just_under_a_float32_score_marks_it():
    scores = np.array([0.1, 0.3], np.float32)
    threshold = float(np.nextafter(float(scores[1]), 0))
    assert len(find_lesions(lattice(np.ones((1, 2))), scores, threshold)) == 1
    assert find_lesions(lattice(np.ones((1, 2))), scores, float(scores[1])) == []


@pytest.mark.parametrize(("stride", "x"), [(100, [0, 100, 230, 830]), (50, [0, 50, 100, 800])])
def test_tiles_off_the_lattice_or_overlapping_keep_their_places(stride, x):
    grid = TileGrid(np.array(x), np.array([0, 0, 20, 20]), 100, stride)
    near, far = find_lesions(grid, np.array([3.0, 2, 2, 1]), 0)
    boxes = shapely.box(grid.x, grid.y, grid.x + 100, grid.y + 100)
    assert near.shape.equals(shapely.union_all(boxes[:3])) and far.shape.equals(boxes[3])
