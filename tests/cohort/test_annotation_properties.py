"""Seeded property tests of the annotation readers, against a raster painted with numpy."""

import numpy as np
import pytest
import shapely

from benchmarks.fuzz_annotations import GENERATORS, run_case
from tests.cohort.annotation_files import aperio, asap, feature, region
from tests.cohort.annotation_files import provide_reader as provide_reader

SIDE = 24
BUILDERS = {
    "asap": lambda pairs: asap(*pairs),
    "aperio": lambda pairs: aperio(
        ("", *(region(shape, negative=int(group == "normal")) for group, shape in pairs))
    ),
    "geojson": lambda pairs: [feature(shape, classification=group) for group, shape in pairs],
}


def paint_box(bounds):
    left, top, right, bottom = bounds
    raster = np.zeros((SIDE, SIDE), dtype=bool)
    raster[top:bottom, left:right] = True
    return raster


@pytest.mark.parametrize("file_format", BUILDERS)
def test_random_boxes_give_the_painted_raster(read, file_format):
    rng = np.random.default_rng(0)
    y, x = np.indices((SIDE, SIDE)) + 0.5
    for _ in range(40):
        groups = rng.permutation(["Tumor", *rng.choice(["Tumor", "normal"], 5)]).tolist()
        corners = rng.integers(0, SIDE // 2, (len(groups), 2))
        bounds = np.hstack([corners, corners + rng.integers(2, SIDE // 2, corners.shape)])
        rasters = list(zip(groups, map(paint_box, bounds), strict=True))
        expected = np.zeros((SIDE, SIDE), dtype=bool)
        for lesion in (raster for group, raster in rasters if group == "Tumor"):
            remainder = lesion.copy()
            for hole in (raster for group, raster in rasters if group == "normal"):
                is_island = hole[lesion].all() and hole.sum() > lesion.sum()
                remainder &= is_island | ~hole
            expected |= remainder
        pairs = list(zip(groups, shapely.box(*bounds.T), strict=True))
        actual = read(BUILDERS[file_format](pairs), size=(SIDE, SIDE))
        assert actual.area == expected.sum()
        assert (shapely.contains_xy(actual, x, y) == expected).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reader", GENERATORS)
def test_mutated_files_give_a_valid_shape_or_an_input_error(tmp_path, reader):
    assert {run_case(reader, 0, index, tmp_path) for index in range(100)} == {"read", "refused"}
