"""Pixels from a slide, to show under its map and beside it."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.geometry import SlidePx, TileGrid
from raysod.report.folder import SlideRecord
from raysod.report.rasters import fitted
from raysod.slides import Slide, open_slide, read_tiles

type Square = tuple[int, int, int]
"""A tile's x, y and side."""

TILE_PX = 144
_SMALLEST_PX, _LARGEST_PX, _PIXELS_A_BYTE = 160, 2560, 40


@dataclass(frozen=True)
class Pictures:
    """JPEG files."""

    thumbnail: bytes
    size: tuple[int, int]
    """What the thumbnail spans, in level-0 pixels."""
    tiles: dict[Square, bytes]


def backdrop(
    record: SlideRecord, grid: TileGrid, longest: int
) -> tuple[NDArray[np.uint8] | None, TileGrid]:
    """RGB of all of level 0, and the grid with the slide's size, which features may not give."""
    if record.slide is not None:
        with suppress(SlideError), _open(record, grid) as slide:
            return slide.thumbnail(longest), replace(grid, width=slide.width, height=slide.height)
    return None, grid


def take_pictures(
    record: SlideRecord, grid: TileGrid, squares: Sequence[Square], budget: int
) -> Pictures:
    """The sharpest thumbnail that fits in about `budget` bytes, and the given tiles."""
    with _open(record, grid) as slide:
        # Glass costs next to nothing, so the sparser the tissue the larger the picture can be.
        aspect = max(slide.width, slide.height) / min(slide.width, slide.height)
        longest = np.clip(math.sqrt(budget * _PIXELS_A_BYTE * aspect), _SMALLEST_PX, _LARGEST_PX)
        whole = Image.fromarray(slide.thumbnail(int(longest)))
        tiles = {square: _jpeg(_tile(slide, square), 80) for square in squares}
        return Pictures(_within(whole, budget), (slide.width, slide.height), tiles)


def _open(record: SlideRecord, grid: TileGrid) -> Slide:
    # Pictures need no pixel size, so a slide that states none is opened with any.
    slide = open_slide(record.slide or "", record.given_mpp or grid.mpp or 1)
    if (grid.width or slide.width, grid.height or slide.height) != (slide.width, slide.height):
        slide.close()
        raise SlideError(f"{record.slide} is not the size of the slide that was embedded")
    return slide


def _tile(slide: Slide, square: Square) -> Image.Image:
    x, y, side = square
    # Other tools let tiles overhang the slide's edge.
    side = SlidePx(min(side, slide.width, slide.height))
    corner = np.clip([[x], [y]], 0, [[slide.width - side], [slide.height - side]])
    grid = TileGrid(corner[0], corner[1], side, side)
    return Image.fromarray(read_tiles(slide, grid, Tiling(tile_px=TILE_PX))[0])


def _within(whole: Image.Image, budget: int) -> bytes:
    longest, data = max(whole.size), _jpeg(whole, 72)
    while len(data) > budget and longest > _SMALLEST_PX:
        longest = max(_SMALLEST_PX, int(0.95 * longest * math.sqrt(budget / len(data))))
        data = _jpeg(whole.resize(fitted(whole.size, longest), Image.Resampling.BOX), 72)
    return data


def _jpeg(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, optimize=True)
    return file.getvalue()
