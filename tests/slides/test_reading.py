from collections import Counter

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from openslide import OpenSlide
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.geometry import TileGrid
from raysod.slides import jpeg, levels, open_slide, plan_tiles, read_tiles, reading, split_grid
from raysod.slides.pixels import resize
from tests.slides import writers
from tests.slides.pictures import cut, every_tile, read_all, shrunk, tissue, worst_tile

SMOOTH = tissue(1600, 1100, grain=24)


@pytest.mark.parametrize(
    ("slide_mpp", "mpp", "stride", "level"),
    [
        (0.265, 0.5, 121, 0),
        (0.25, 0.5, 128, 0),
        (0.25, 1, 256, 1),
        (0.2527, 1, 253, 1),
        (0.265, 1, 242, 0),
        (0.25, 4, 1024, 2),
        (1, 0.5, 32, 0),
    ],
)
def test_a_tile_covers_its_physical_size_from_the_coarsest_fit_level(
    tmp_path, slide_mpp, mpp, stride, level
):
    # Each level is a little darker than the last, to show which one is read.
    pyramid = [shrunk(SMOOTH, 4**n) - 10 * n for n in range(3)]
    path = writers.write_tiff(tmp_path / "a.tif", pyramid, slide_mpp)
    grid, tiles = read_all(path, every_tile(64, mpp))
    assert grid.size == grid.stride == stride
    assert len(grid) == (1600 // stride) * (1100 // stride)
    expected = cut(SMOOTH, grid, 64)
    assert expected.mean() - tiles.mean() == pytest.approx(10 * level, abs=1)
    assert worst_tile(tiles, expected - 10 * level) < 7


WIDE = tissue(8064, 1152, grain=24)
HALVES = [shrunk(WIDE, 2**n) for n in range(3)]


def _resampled(factors):
    sizes = [(round(8064 / factor), round(1152 / factor)) for factor in factors]
    return [np.asarray(Image.fromarray(WIDE).resize(size, Image.BOX)) for size in sizes]


PYRAMIDS = {
    "philips": lambda path: writers.write_philips(path, HALVES, 0.5),
    "padded": lambda path: writers.write_tiff(path, [writers.pad_to_tiles(h) for h in HALVES]),
    "resampled": lambda path: writers.write_tiff(path, _resampled([1, 1.995, 3.99])),
    "resampled-svs": lambda path: writers.write_svs(path, _resampled([1, 1.995, 3.99])),
    "resampled-dicom": lambda path: writers.write_dicom(path, _resampled([1, 1.995, 3.99]))[0],
    "padded-dicom": lambda path: writers.write_dicom(
        path, [writers.pad_to_tiles(h) for h in HALVES]
    )[0],
}


@pytest.mark.parametrize("name", PYRAMIDS)
def test_geometry_is_exact_at_the_far_corner(tmp_path, name):
    with open_slide(PYRAMIDS[name](tmp_path / "a.tif")) as slide:
        for scale in (2, 4):
            tiling = every_tile(64, 0.5 * scale)
            corner = plan_tiles(slide, tiling).take(slice(-3, None))
            assert slide.pyramid.level_for(scale).scale[0] == pytest.approx(scale, rel=0.004)
            # Taking 1.995 for 2, or the reverse, would be 20 pixels out and differ by over 30.
            assert worst_tile(read_tiles(slide, corner, tiling), cut(WIDE, corner, 64)) < 7


@pytest.mark.parametrize("size", [(4052, 576), (4040, 640), (4096, 713)])
def test_a_level_padded_in_an_unknown_way_is_passed_over(tmp_path, size):
    padding = [(0, size[1] - 576), (0, size[0] - 4032), (0, 0)]
    pyramid = [WIDE[:, 3:], np.pad(shrunk(WIDE[:, 3:], 2), padding, constant_values=255)]
    with open_slide(writers.write_tiff(tmp_path / "a.tif", pyramid)) as slide:
        corner = plan_tiles(slide, every_tile(64, 1)).take(slice(-3, None))
        tiles = read_tiles(slide, corner, every_tile(64, 1))
    assert worst_tile(tiles, cut(pyramid[0], corner, 64)) < 7


def test_a_tile_far_larger_than_the_nearest_level_is_read_in_blocks(tmp_path, monkeypatch):
    path = writers.write_tiff(tmp_path / "a.tif", [SMOOTH])
    grid, whole = read_all(path, every_tile(50, 5))
    monkeypatch.setattr(reading, "_LARGEST_REGION_PX", 100)
    for block in (128, 5):
        monkeypatch.setattr(levels, "_BLOCK_PX", block)
        with open_slide(path) as slide:
            assert worst_tile(read_tiles(slide, grid.take([5]), every_tile(50, 5)), whole[5]) < 1


@pytest.mark.parametrize("side", [75, 96, 100, 127, 128, 150, 200, 300])
def test_resizing_is_antialiased_and_not_shifted(side):
    stripes = np.zeros((side, side, 3), np.uint8)
    stripes[:, ::2] = 255
    if side >= 127:
        assert resize(stripes, 64, 64)[:, 2:-2].std() < 30  # sampling alone gives 74 or more
    picture = tissue(side, side, grain=10)
    expected = Image.fromarray(picture).resize((64, 64), Image.LANCZOS)
    assert worst_tile(resize(picture, 64, 64)[None], np.asarray(expected)) < 4


MISSING = {(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (2, 0), (3, 0), (1, 1)}


def _transparent_png(path, image):
    samples = np.dstack([image, np.full(image.shape[:2], 255, np.uint8)])
    for row, col in MISSING:
        samples[row * 128 : (row + 1) * 128, col * 128 : (col + 1) * 128] = 0
    Image.fromarray(samples).save(path / "a.png")
    return path / "a.png"


@pytest.mark.parametrize(
    "write",
    [
        lambda path, image: writers.write_tiff(path / "a.tif", [image], missing=MISSING),
        lambda path, image: writers.write_philips(path / "a.tif", [image], 0.5, MISSING),
        lambda path, image: writers.write_mrxs(path / "a.mrxs", image, MISSING),
        _transparent_png,
    ],
    ids=["sparse", "philips", "mrxs", "png"],
)
def test_missing_and_transparent_areas_are_white_and_not_tissue(tmp_path, write):
    image = tissue(512, 512)
    path, expected = write(tmp_path, image), image.copy()
    for row, col in MISSING:
        expected[row * 128 : (row + 1) * 128, col * 128 : (col + 1) * 128] = 255
    grid, tiles = read_all(path, every_tile(96), 0.5)
    assert (tiles[0] == 255).all()
    assert worst_tile(tiles, cut(expected, grid, 96)) < 4
    grid, _ = read_all(path, Tiling(tile_px=128), 0.5)
    assert set(zip(grid.y // 128, grid.x // 128, strict=True)) == set(np.ndindex(4, 4)) - MISSING


def test_half_transparent_pixels_are_laid_over_white(tmp_path):
    Image.new("RGBA", (64, 64), (100, 0, 200, 51)).save(tmp_path / "a.png")
    assert (read_all(tmp_path / "a.png", mpp=0.5)[1] == (224, 204, 244)).all()


def test_bounds_are_reported_and_coordinates_stay_openslides(tmp_path):
    image = tissue(256, 128)
    scn = writers.write_scn(tmp_path / "a.scn", image, offset=(320, 192), size=(900, 700))
    mrxs = writers.write_mrxs(tmp_path / "a.mrxs", tissue(512, 512), MISSING)
    with open_slide(scn) as leica, open_slide(mrxs) as mirax:
        assert (leica.offset, leica.width, leica.height) == ((320, 192), 900, 700)
        assert mirax.offset == (128, 128)
    grid, tiles = read_all(scn, Tiling(tile_px=64))
    assert (grid.x.min(), grid.y.min(), len(grid)) == (320, 192, 8)
    assert worst_tile(tiles, cut(np.pad(image, [(192, 0), (320, 0), (0, 0)]), grid, 64)) < 4


def test_a_lost_reduced_aperio_tile_is_redrawn_not_left_white(tmp_path):
    path = writers.write_svs(
        tmp_path / "a.svs", [SMOOTH[:512, :512], shrunk(SMOOTH[:512, :512], 2)]
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        counts = tiff.pages[1].tags["TileByteCounts"]
        counts.overwrite((*counts.value[:3], 0))
    grid, tiles = read_all(path, every_tile(128, 1))
    assert worst_tile(tiles, cut(SMOOTH, grid, 128)) < 5


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = writers.write_tiff(tmp_path_factory.mktemp("whole") / "a.tif", [tissue(700, 500)], 0.3)
    with open_slide(path) as slide:
        grid = plan_tiles(slide, every_tile(32))
        yield slide, grid, read_tiles(slide, grid, every_tile(32))


@given(st.lists(st.integers(0, 116), max_size=12))
def test_any_subset_in_any_order_gives_the_same_pixels(whole, picks):
    slide, grid, tiles = whole
    picks = np.array(picks, int)
    np.testing.assert_array_equal(read_tiles(slide, grid.take(picks), every_tile(32)), tiles[picks])


def test_each_stored_tile_is_decoded_once(whole, monkeypatch):
    slide, grid, _ = whole
    calls, decode = Counter(), jpeg.decode
    monkeypatch.setattr(jpeg, "decode", lambda *args: calls.update(args[:1]) or decode(*args))
    read_tiles(slide, grid, every_tile(32))
    assert list(calls.values()) == [1] * 24


def test_a_plan_for_a_larger_slide_is_refused(whole):
    grid = TileGrid(np.array([689]), np.array([0]), 53, 53)
    with pytest.raises(SlideError, match="outside"):
        read_tiles(whole[0], grid, every_tile(32))


@given(st.integers(0, 3000), st.integers(1, 500))
def test_parts_cover_the_grid_evenly(count, max_tiles):
    grid = TileGrid(np.arange(count), np.zeros(count, np.int64), 1, 1)
    parts = [range(count)[part] for part in split_grid(grid, max_tiles)]
    assert [tile for part in parts for tile in part] == list(range(count))
    assert len(parts) == -(-count // max_tiles)
    assert all(max_tiles >= len(part) >= count // len(parts) for part in parts)


@pytest.mark.parametrize("max_px", [37, 200, 700, 5000])
def test_thumbnail_is_the_whole_slide(tmp_path, max_px):
    image = tissue(4500, 700, grain=150)
    path = writers.write_tiff(tmp_path / "a.tif", [image])
    with open_slide(path) as slide, OpenSlide(path) as oracle:
        thumbnail = slide.thumbnail(max_px)
        full = oracle.read_region((0, 0), 0, oracle.dimensions).convert("RGB")
    assert thumbnail.shape[1] == min(max_px, 4500)
    expected = np.asarray(full.resize(thumbnail.shape[1::-1], Image.BOX))
    assert worst_tile(thumbnail[None], expected) < 3
