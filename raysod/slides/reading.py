"""Reading planned tiles at their physical size."""

from collections.abc import Iterator

import numpy as np

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.geometry import TileGrid
from raysod.slides.faults import blaming
from raysod.slides.pixels import Pixels, resize
from raysod.slides.planning import plan_tiles
from raysod.slides.slide import Slide
from raysod.slides.stain import Macenko
from raysod.slides.tissue import glass_colour

_STAIN_TILES, _STAIN_PIXELS = 64, 250_000
_LARGEST_REGION_PX = 4096


def read_tiles(slide: Slide, grid: TileGrid, tiling: Tiling) -> Pixels:
    """RGB [N, tile_px, tile_px, 3] in the order of `grid`, which is any subset of a plan.

    A tile's pixels do not depend on which others are read with it.
    """
    with blaming(slide.path):
        tiles = _read(slide, grid, tiling.tile_px, tiling.apply_icc_profile)
        if tiling.stain.method == "macenko":
            if tiling not in slide.stains:
                slide.stains[tiling] = _estimate_stain(slide, tiling)
            for tile in tiles:
                tile[:] = slide.stains[tiling].normalise(tile)
        return tiles


def _read(slide: Slide, grid: TileGrid, tile_px: int, apply_icc_profile: bool) -> Pixels:
    tiles = np.empty((len(grid), tile_px, tile_px, 3), np.uint8)
    if not len(grid):
        return tiles
    if (
        min(grid.x.min(), grid.y.min()) < 0
        or grid.x.max() + grid.size > slide.width
        or grid.y.max() + grid.size > slide.height
    ):
        raise SlideError("tiles lie outside it, so it has changed since they were planned")
    level = slide.pyramid.level_for(grid.size / tile_px)
    # Sweeping along the longer side keeps the fewest decoded tiles waiting for a neighbour.
    by_column = not level.striped and np.ptp(grid.x) > np.ptp(grid.y)
    order = np.lexsort((grid.y, grid.x) if by_column else (grid.x, grid.y))
    boxes = level.locate(grid.x[order], grid.y[order], grid.size, grid.size)
    if grid.size / level.scale[0] > _LARGEST_REGION_PX:
        regions: Iterator[Pixels] = (level.read_resized(box, tile_px, tile_px) for box in boxes)
    else:
        regions = level.read(boxes)
    for index, region in zip(order, regions, strict=True):
        tile = resize(region, tile_px, tile_px)
        tiles[index] = slide.convert_to_srgb(tile) if apply_icc_profile else tile
    return tiles


def _estimate_stain(slide: Slide, tiling: Tiling) -> Macenko:
    """From tiles spread over all the tissue, so that every reader reaches the same estimate."""
    detecting = tiling.tissue.model_copy(update={"detect": True})
    grid = plan_tiles(slide, tiling.model_copy(update={"tissue": detecting}))
    spread = np.unique(np.linspace(0, len(grid) - 1, _STAIN_TILES).astype(int))
    tiles = _read(slide, grid.take(spread), min(tiling.tile_px, 256), tiling.apply_icc_profile)
    pixels = tiles.reshape(-1, 3)
    pixels = pixels[:: len(pixels) // _STAIN_PIXELS | 1]
    thumbnail = slide.thumbnail(1024)
    if tiling.apply_icc_profile:
        thumbnail = slide.convert_to_srgb(thumbnail)
    return Macenko.fit(pixels, glass_colour(thumbnail))
