"""A level stored as a regular grid of blocks, each of which is decoded once per read."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raysod.errors import SlideError
from raysod.geometry import Ints
from raysod.slides.levels import Level
from raysod.slides.pixels import Pixels

MAX_DECODED_PIXELS = 200_000_000
"""The most that is decoded at once: a PNG, a JPEG, or one strip, chunk or subblock."""


@dataclass(kw_only=True, eq=False)
class GridLevel(Level):
    @property
    @abstractmethod
    def block_shape(self) -> tuple[int, int]:
        """The height and width of a stored tile, strip or chunk."""

    @abstractmethod
    def read_block(self, row: int, column: int) -> Pixels:
        """Return one block as RGB. It may be cropped at the edge of the level."""

    @cached_property
    def grid_shape(self) -> tuple[int, int]:
        return -(-self.height // self.block_shape[0]), -(-self.width // self.block_shape[1])

    def read(self, boxes: Ints) -> Iterator[Pixels]:
        height, width = self.block_shape
        spans = ((boxes - (0, 0, 1, 1)) // (width, height, width, height) + (0, 0, 1, 1)).tolist()
        # A block stays cached until the last box that needs it has been read.
        last_use = np.empty(self.grid_shape, np.int32)
        for index, (column0, row0, column1, row1) in enumerate(spans):
            last_use[row0:row1, column0:column1] = index
        cache: dict[tuple[int, int], Pixels] = {}
        for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
            column0, row0, column1, row1 = spans[index]
            image = np.empty((bottom - top, right - left, 3), np.uint8)
            for row in range(row0, row1):
                target_rows, source_rows = intersect_spans(top, bottom, row * height, height)
                for column in range(column0, column1):
                    block = cache.pop((row, column), None)
                    if block is None:
                        block = self.read_block(row, column)
                    if last_use[row, column] > index:
                        cache[row, column] = block
                    target, source = intersect_spans(left, right, column * width, width)
                    image[target_rows, target] = block[source_rows, source]
            yield image

    def make_corruption_error(self, row: int, column: int, cause: object) -> SlideError:
        x = round(column * self.block_shape[1] * self.scale[0])
        y = round(row * self.block_shape[0] * self.scale[1])
        return SlideError(f"the tile at x={x}, y={y} is corrupt: {cause}")


def intersect_spans(
    start: int, stop: int, block_start: int, block_size: int
) -> tuple[slice, slice]:
    """Return the overlap of a span and a block, relative to the start of each."""
    first, last = max(start, block_start), min(stop, block_start + block_size)
    return slice(first - start, last - start), slice(first - block_start, last - block_start)


def check_block_size(height: int, width: int) -> None:
    if height * width > MAX_DECODED_PIXELS:
        raise SlideError(
            f"it must be decoded in blocks of {width:,} × {height:,} pixels, over the limit of "
            f"{MAX_DECODED_PIXELS:,}; convert it to a tiled TIFF"
        )
