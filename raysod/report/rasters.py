"""Tiles as pixels. Each is drawn where it lies, so tiles off one lattice do not drift."""

import numpy as np
from numpy.typing import NDArray

from raysod.geometry import TileGrid


def extent(grid: TileGrid) -> tuple[int, int]:
    """The slide's width and height, or as far as its tiles reach where features do not say."""
    return grid.width or int(grid.x.max()) + grid.size, grid.height or int(grid.y.max()) + grid.size


def fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """A width and height in the same proportion, with neither over `longest`."""
    scale = max(1, max(size) / longest)
    return max(1, round(size[0] / scale)), max(1, round(size[1] / scale))


def rasterise(
    grid: TileGrid,
    codes: NDArray[np.uint8],
    frame: tuple[float, float, float, float],
    size: tuple[int, int],
) -> NDArray[np.uint8]:
    """The level-0 `frame` (left, top, width, height) as an image of `size` (width, height).

    A pixel has its tile's code, or 0. No tile is drawn smaller than a pixel, and where several
    share one the highest shows, so that a small lesion cannot vanish.
    """
    order = np.argsort(codes, kind="stable")
    spans = []
    for starts, origin, length, pixels in zip(
        (grid.x[order], grid.y[order]), frame[:2], frame[2:], size, strict=True
    ):
        first, last = np.rint((starts - origin + [[0], [grid.size]]) * pixels / length).astype(int)
        inside = (starts + grid.size > origin) & (starts < origin + length)
        first = first.clip(0, pixels - 1)
        spans += [first.tolist(), np.where(inside, np.maximum(last, first + 1), first).tolist()]
    image = np.zeros(size[::-1], np.uint8)
    for left, right, top, bottom, code in zip(*spans, codes[order].tolist(), strict=True):
        image[top:bottom, left:right] = code
    return image
