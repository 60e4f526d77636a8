"""Pictures to make slides from, and plain ways to read slides back."""

import numpy as np
from openslide import OpenSlide
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.slides import open_slide, plan_tiles, read_tiles

GLASS = (243, 242, 244)


def every_tile(tile_px=64, mpp=0.5, **settings):
    return Tiling(tile_px=tile_px, mpp=mpp, tissue={"detect": False}, **settings)


def tissue(width, height, seed=0, grain=6):
    """Pink and purple mottle that never repeats, so that a misplaced tile shows."""
    noise = np.random.default_rng(seed).integers(0, 256, (height // grain + 2, width // grain + 2))
    mottle = Image.fromarray(noise.astype(np.uint8)).resize((width, height), Image.BICUBIC)
    return np.linspace((90, 40, 140), (240, 170, 210), 256).astype(np.uint8)[np.asarray(mottle)]


def glass(width, height, colour=GLASS):
    noise = np.random.default_rng(1).integers(-2, 3, (height, width, 1), np.int16)
    return (noise + np.array(colour, np.int16)).clip(0, 255).astype(np.uint8)


def shrunk(image, factor):
    """Reduced by exactly `factor` from the top-left corner; a ragged edge is dropped."""
    size = int(image.shape[1] / factor), int(image.shape[0] / factor)
    box = (0, 0, size[0] * factor, size[1] * factor)
    return np.asarray(Image.fromarray(image).resize(size, Image.BOX, box))


def cut(image, grid, tile_px):
    """What the tiles should be, taken straight from the picture."""
    crops = (
        image[y : y + grid.size, x : x + grid.size] for x, y in zip(grid.x, grid.y, strict=True)
    )
    return np.stack([Image.fromarray(c).resize((tile_px, tile_px), Image.BICUBIC) for c in crops])


def openslide_tiles(path, grid, level=0):
    with OpenSlide(path) as slide:
        side = round(grid.size / slide.level_downsamples[level])
        regions = [
            slide.read_region(corner, level, (side, side))
            for corner in zip(grid.x.tolist(), grid.y.tolist(), strict=True)
        ]
    white = Image.new("RGBA", (side, side), "white")
    return np.stack([Image.alpha_composite(white, region).convert("RGB") for region in regions])


def read_all(path, tiling=None, mpp=None):
    tiling = tiling or every_tile()
    with open_slide(path, mpp) as slide:
        grid = plan_tiles(slide, tiling)
        return grid, read_tiles(slide, grid, tiling)


def worst_tile(tiles, expected):
    """The largest mean difference in any one tile, in steps of 0 to 255."""
    return np.abs(tiles.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max()


def assert_tiles_match(path, image, tolerance=0, tile_mpp=0.5):
    """Read every tile of a slide at 0.5 µm/px and compare it with the same area of `image`."""
    grid, tiles = read_all(path, every_tile(32, tile_mpp), 0.5)
    assert (grid.height, grid.width) == image.shape[:2]
    factor = round(tile_mpp / 0.5)
    reduced = shrunk(image, factor)
    corners = zip(grid.x // factor, grid.y // factor, strict=True)
    expected = np.stack([reduced[y : y + 32, x : x + 32] for x, y in corners])
    assert worst_tile(tiles, expected) <= tolerance


def get_downsamples(path):
    with open_slide(path, 0.5) as slide:
        return [level.scale[0] for level in slide.pyramid.levels]
