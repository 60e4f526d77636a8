import numpy as np
import pytest
import tifffile

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.slides import open_slide, plan_tiles, read_tiles, reading, split_grid
from raysod.slides.stain import TARGET_GLASS, TARGET_STAINS, TARGET_STRENGTHS
from tests.slides.pictures import cut, read_all, tissue, worst_tile

MACENKO = Tiling(tile_px=64, stain={"method": "macenko"})
LABS = [
    ([[0.65, 0.07], [0.70, 0.99], [0.29, 0.11]], (1.2, 0.9), (244, 244, 244)),
    ([[0.50, 0.25], [0.78, 0.80], [0.37, 0.54]], (1.8, 0.7), (232, 228, 236)),
]


def _concentrations():
    """Each stain is alone in places, as the method assumes; the left edge is glass."""
    amounts = np.dstack([tissue(640, 384, seed)[..., 1] for seed in (1, 2)]).clip(90) - 90.0
    amounts[amounts.max(axis=2) < 30] = 0, 40
    amounts[:, :128] = 0
    return amounts / np.percentile(amounts[:, 128:], 99, axis=(0, 1))


def _stained(stains, strengths, lamp):
    return np.rint(lamp * np.exp(-(_concentrations() * strengths) @ np.transpose(stains)))


def _write(path, image):
    tifffile.imwrite(path, image.astype(np.uint8), tile=(128, 128))
    return path


@pytest.mark.parametrize("lab", LABS)
def test_any_labs_staining_becomes_the_targets(tmp_path, lab):
    path = _write(tmp_path / "a.tif", _stained(*lab))
    grid, tiles = read_all(path, MACENKO, 0.5)
    target = _stained(TARGET_STAINS, TARGET_STRENGTHS, TARGET_GLASS).astype(np.uint8)
    assert worst_tile(tiles, cut(target, grid, 64)) < 2
    assert worst_tile(read_all(path, Tiling(tile_px=64), 0.5)[1], cut(target, grid, 64)) > 10


def test_margin_ink_does_not_skew_the_estimate(tmp_path):
    image = _stained(*LABS[0])
    clean = read_all(_write(tmp_path / "a.tif", image), MACENKO, 0.5)[1]
    image[:20, 128:] = 20, 150, 140
    inked = read_all(_write(tmp_path / "b.tif", image), MACENKO, 0.5)[1]
    assert worst_tile(inked[-8:], clean[-8:]) < 2


def test_the_result_does_not_depend_on_the_parts_or_the_reader(tmp_path):
    path = _write(tmp_path / "a.tif", _stained(*LABS[0]))
    grid, tiles = read_all(path, MACENKO, 0.5)
    for part in split_grid(grid, 17):
        with open_slide(path, 0.5) as slide:
            np.testing.assert_array_equal(read_tiles(slide, grid.take(part), MACENKO), tiles[part])


def test_an_open_slide_is_estimated_once(tmp_path, monkeypatch):
    with open_slide(_write(tmp_path / "a.tif", _stained(*LABS[0])), 0.5) as slide:
        grid = plan_tiles(slide, MACENKO)
        first = read_tiles(slide, grid, MACENKO)
        monkeypatch.delattr(reading, "_estimate_stain")
        np.testing.assert_array_equal(read_tiles(slide, grid, MACENKO), first)


@pytest.mark.parametrize(("strengths", "cause"), [((1.5, 0), "one stain"), ((0.08, 0.08), "pale")])
def test_a_slide_without_two_stains_is_refused(tmp_path, strengths, cause):
    path = _write(tmp_path / "a.tif", _stained(LABS[0][0], strengths, 244))
    with pytest.raises(SlideError, match=f"a.tif: .*{cause}.*tiling.stain.method"):
        read_all(path, MACENKO, 0.5)
