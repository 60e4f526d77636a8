"""A gigapixel JPEG TIFF, written in about a second from a few tiles that are encoded once."""

import numpy as np
import tifffile

from tests.slides.pictures import glass, shrunk, tissue
from tests.slides.writers import to_jpeg

STORED_PX = 256


def write_giant(
    path,
    width=100_000,
    height=200_000,
    tissue_px=10_240,
    scales=(1, 4, 16, 64),
    mpp=0.5,
    sparse=True,
):
    """A square of tissue, `tissue_px` a side, in the far corner. Returns its box in pixels.

    The square holds (tissue_px / stride)² tiles. With `sparse`, the glass is left out of the file,
    as Philips scanners do; without, each of its tiles has to be decoded (0.6 GB at the default).
    """
    right, bottom = (side // STORED_PX * STORED_PX for side in (width, height))
    box = right - tissue_px, bottom - tissue_px, right, bottom
    patterns = [tissue(STORED_PX, STORED_PX, seed) for seed in range(7)]
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for scale in scales:
            shape = height // scale, width // scale
            pictures = [np.tile(shrunk(pattern, scale), (scale, scale, 1)) for pattern in patterns]
            tiff.write(
                _tiles(shape, [edge // scale for edge in box], pictures, sparse),
                shape=(*shape, 3),
                dtype=np.uint8,
                tile=(STORED_PX, STORED_PX),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                subfiletype=int(scale > 1),
                resolution=(1e4 / mpp / scale, 1e4 / mpp / scale),
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    return box


def _tiles(shape, box, pictures, sparse):
    background = glass(STORED_PX, STORED_PX)
    empty = b"" if sparse else to_jpeg(np.full_like(background, background[0, 0]))
    encoded = {}
    for top in range(0, shape[0], STORED_PX):
        rows = max(box[1] - top, 0), min(box[3] - top, STORED_PX)
        for left in range(0, shape[1], STORED_PX):
            cols = max(box[0] - left, 0), min(box[2] - left, STORED_PX)
            if rows[0] >= rows[1] or cols[0] >= cols[1]:
                yield empty
                continue
            key = (3 * top + left) // STORED_PX % len(pictures), rows, cols
            if key not in encoded:
                pixels, inside = background.copy(), (slice(*rows), slice(*cols))
                pixels[inside] = pictures[key[0]][inside]
                encoded[key] = to_jpeg(pixels)
            yield encoded[key]
