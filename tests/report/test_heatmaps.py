import json
import tracemalloc

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from raysod.geometry import TileGrid
from raysod.report.colours import Scale
from raysod.report.folder import SlideRecord
from raysod.report.heatmaps import overlay, write_tiff
from raysod.report.pictures import backdrop
from raysod.report.rasters import rasterise
from tests.report.runs import box_of, lattice
from tests.slides.giant import write_giant


@given(st.integers(0, 99_000), st.integers(0, 199_000), st.integers(10, 999), st.integers(50, 900))
def test_a_tile_is_drawn_within_a_pixel_of_its_place(x, y, size, width):
    grid = TileGrid(np.array([x]), np.array([y]), size, size)
    image = rasterise(grid, np.ones(1, np.uint8), (0, 0, 100_000, 200_000), (width, 2 * width))
    exact = np.array([x, y, x + size, y + size]) * width / 100_000
    assert np.abs(box_of(image) - exact).max() <= 1.5


def test_one_high_tile_shows_among_many_in_a_pixel():
    codes = np.ones(10_000, np.uint8)
    codes[5050] = 9
    image = rasterise(lattice(np.ones((100, 100))), codes, (0, 0, 10_000, 10_000), (5, 5))
    assert (image == 9).sum() == 1 and image.min() == 1


def test_tiles_outside_the_frame_are_not_drawn():
    image = rasterise(lattice(np.ones((1, 4))), np.uint8([9, 1, 2, 9]), (100, 0, 200, 100), (4, 1))
    assert image.tolist() == [[1, 1, 2, 2]]


def test_a_gigapixel_slides_map_is_exact_at_the_far_corner_in_bounded_memory(tmp_path):
    box = write_giant(tmp_path / "giant.tif", scales=(1, 16, 64))
    # As from imported features, which need not know the size of their slide.
    grid = lattice(np.ones((40, 40)), 256, box[:2], mpp=0.5)
    scores = np.ones(len(grid))
    scale = Scale.of([scores])
    tracemalloc.start()
    thumbnail, grid = backdrop(SlideRecord("giant", str(tmp_path / "giant.tif")), grid, 2048)
    picture = overlay(grid, scores, scale, thumbnail, 2048)
    write_tiff(tmp_path / "map.tif", grid, scores, scale, (0, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6

    tissue = box_of(thumbnail[..., 1] < 200)
    assert np.abs(box_of((picture != thumbnail).any(axis=2)) - tissue).max() <= 1
    with openslide.OpenSlide(tmp_path / "map.tif") as tiff:
        step = json.loads(tiff.properties["openslide.comment"])["level0_pixels"]
        assert np.multiply(tiff.dimensions, step) == pytest.approx((100_000, 200_000), abs=step)
        assert max(tiff.level_dimensions[-1]) <= 256
        corner = (np.array(box[:2]) / step).astype(int) - 10
        drawn = np.asarray(tiff.read_region(tuple(corner), 0, (700, 700)))[..., 3]
    assert (box_of(drawn) + np.tile(corner, 2)) * step == pytest.approx(box, abs=step / 2)


def test_the_tiff_starts_where_qupath_does_and_has_the_scales_colours(tmp_path):
    grid = lattice(np.eye(3), 160, (800, 480), mpp=0.5, width=1600, height=1120)
    scores = np.array([-1.0, 0, 1])
    scale = Scale.of([scores])
    write_tiff(tmp_path / "map.tif", grid, scores, scale, (320, 160))
    with tifffile.TiffFile(tmp_path / "map.tif") as tiff:
        image, per_cm = tiff.asarray(), tiff.pages[0].resolution[0]
    assert image.shape == (96, 128, 4) and per_cm == pytest.approx(1e4 / 5)
    assert box_of(image[..., 3]).tolist() == [48, 32, 96, 80]
    drawn = image[[40, 56, 72], [56, 72, 88], :3].astype(int)
    assert np.abs(drawn - scale.colours(scores)).max() <= 3
