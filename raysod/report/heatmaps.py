"""A map as an image file. Its size follows the tiles, not the slide's billions of pixels."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from raysod.files import atomic
from raysod.geometry import TileGrid
from raysod.report.colours import Scale
from raysod.report.rasters import extent, fitted, rasterise

OPACITY = 0.6
_PIXELS_A_TILE, _MOST_PIXELS, _STORED_PX = 16, 64_000_000, 256


def overlay(
    grid: TileGrid, scores: NDArray, scale: Scale, thumbnail: NDArray | None, longest: int
) -> NDArray[np.uint8]:
    """RGB of the whole slide with its map. Without a thumbnail, the map is on white."""
    if thumbnail is None:
        picture, opacity = Image.new("RGB", fitted(extent(grid), longest), "white"), 1.0
    else:
        picture, opacity = Image.fromarray(thumbnail), OPACITY
    layer = Image.fromarray(
        rasterise(grid, scale.codes(scores), (0, 0, *extent(grid)), picture.size)
    )
    layer.putpalette((scale.palette * [1, 1, 1, opacity]).astype(np.uint8).tobytes(), "RGBA")
    coloured = layer.convert("RGBA")
    picture.paste(coloured, mask=coloured)
    return np.asarray(picture)


def write_png(path: Path, picture: NDArray[np.uint8]) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        Image.fromarray(picture).save(file, "PNG", compress_level=2)


def write_tiff(
    path: Path, grid: TileGrid, scores: NDArray, scale: Scale, origin: tuple[int, int]
) -> None:
    """A tiled RGBA pyramid that starts at `origin` on level 0, and is clear where no tile is."""
    width, height = np.subtract(extent(grid), origin).tolist()
    affordable = int(grid.stride * math.sqrt(_MOST_PIXELS / (width * height)))
    step = grid.stride / max(1, min(_PIXELS_A_TILE, grid.stride, affordable))
    step = max(step, math.sqrt(width * height / _MOST_PIXELS))
    size = math.ceil(width / step), math.ceil(height / step)
    codes = rasterise(grid, scale.codes(scores), (*origin, size[0] * step, size[1] * step), size)
    about = {"level0_origin": origin, "level0_pixels": step, "scale": [scale.low, scale.high]}
    with atomic(path) as scratch, scratch.open("wb") as file, tifffile.TiffWriter(file) as tiff:
        for level, image in enumerate(_pyramid(codes)):
            per_cm = grid.mpp and 1e4 / (grid.mpp * step * 2**level)
            tiff.write(
                _stored_tiles(image, scale.palette),
                shape=(*image.shape, 4),
                dtype=np.uint8,
                tile=(_STORED_PX, _STORED_PX),
                photometric="rgb",
                extrasamples=["unassalpha"],
                compression="zlib",
                compressionargs={"level": 1},
                subfiletype=int(level > 0),
                resolution=(per_cm, per_cm) if per_cm else None,
                resolutionunit="CENTIMETER" if per_cm else None,
                description=None if level else json.dumps(about),
                metadata=None,
                maxworkers=1,
            )


def _pyramid(codes: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    """Each level keeps the highest of four pixels, so that small lesions show from afar."""
    yield codes
    while max(codes.shape) > _STORED_PX:
        codes = np.pad(codes, [(0, side % 2) for side in codes.shape])
        codes = np.maximum(codes[::2], codes[1::2])
        codes = np.maximum(codes[:, ::2], codes[:, 1::2])
        yield codes


def _stored_tiles(codes: NDArray[np.uint8], palette: NDArray[np.uint8]) -> Iterator[NDArray]:
    for top in range(0, codes.shape[0], _STORED_PX):
        for left in range(0, codes.shape[1], _STORED_PX):
            yield palette.take(codes[top : top + _STORED_PX, left : left + _STORED_PX], axis=0)
