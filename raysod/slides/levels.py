"""One resolution of an image, whatever stores it, and the pyramid that they make up."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raysod.geometry import Ints
from raysod.slides.pixels import Pixels, resize

_BLOCK_PX, _BAND_AREA = 2048, 1 << 24
_COARSER_TOLERATED = 1.02


@dataclass(kw_only=True, eq=False)
class Level(ABC):
    width: int
    height: int
    scale: tuple[float, float] = (1, 1)
    """Level-0 pixels that one pixel spans, across and down."""
    striped: bool = False
    """Whether it is stored in whole rows, which makes tall reads costly."""

    @abstractmethod
    def read(self, boxes: Ints) -> Iterator[Pixels]:
        """RGB for each row of `boxes` [N, 4]: left, top, right and bottom, inside this level."""

    def read_resized(self, box: Ints, width: int, height: int) -> Pixels:
        """A box of any size as RGB [height, width, 3], read block by block."""
        left, top, right, bottom = box.tolist()
        tall = max(1, min(_BLOCK_PX, _BAND_AREA // self.width)) if self.striped else _BLOCK_PX
        # Blocks give whole pixels, at least one each and at most as many as they hold.
        cols = min(width * math.ceil((right - left) / width / _BLOCK_PX), right - left)
        rows = min(height * math.ceil((bottom - top) / height / tall), bottom - top)
        across, down = _runs(cols, left, right, _BLOCK_PX), _runs(rows, top, bottom, tall)
        blocks = [(x, y) for y in down for x in across]
        boxes = np.array([(x[1], y[1], x[2], y[2]) for x, y in blocks])
        image = np.empty((rows, cols, 3), np.uint8)
        for (x, y), block in zip(blocks, self.read(boxes), strict=True):
            target = image[y[0], x[0]]
            target[:] = resize(block, target.shape[1], target.shape[0])
        return resize(image, width, height)

    def previews(self) -> list[Level]:
        """Coarser views that cost less to read, though they are not fit to embed."""
        return []

    def locate(self, x: np.ndarray, y: np.ndarray, width: float, height: float) -> Ints:
        """The boxes [N, 4] nearest to level-0 rectangles: no edge is over a pixel out."""
        limit = np.array([self.width, self.height])
        size = np.clip(np.rint(np.divide((width, height), self.scale)), 1, limit)
        corner = np.clip(np.rint(np.stack([x, y], axis=1) / self.scale), 0, limit - size)
        return np.hstack([corner, corner + size]).astype(np.int64)


@dataclass(frozen=True)
class Pyramid:
    levels: list[Level]
    """Level 0 comes first."""
    mpp: tuple[float, float] | None = None
    """The pixel size that the file states, across and down."""
    mpp_from_dpi: bool = False
    """Whether that is a print resolution, which programs fill in without being asked."""
    offset: tuple[int, int] = (0, 0)
    bits: int = 8
    """Of each stored sample."""
    copied: bool = False
    """Whether it had to be fetched whole from object storage."""
    read_icc_profile: Callable[[], bytes] | None = None
    """None if the file has no ICC profile."""

    def level_for(self, scale: float) -> Level:
        """The coarsest level that is fine enough to be resized to `scale`."""
        fine = [level for level in self.levels if max(level.scale) <= scale * _COARSER_TOLERATED]
        return max(fine, key=lambda level: level.scale, default=self.levels[0])

    def select_preview(self, scale: float) -> Level:
        """Return the cheapest level or preview that can be resized to `scale`."""
        # A stored level costs less than a preview of a finer one, so it is chosen first.
        level = self.level_for(scale)
        return Pyramid([level, *level.previews()]).level_for(scale)

    def overview(self, extent: tuple[float, float], width: int, height: int) -> Pixels:
        """The level-0 rectangle from (0, 0) to `extent` as RGB [height, width, 3]."""
        level = self.select_preview(min(extent[0] / width, extent[1] / height))
        origin = np.zeros(1)
        return level.read_resized(level.locate(origin, origin, *extent)[0], width, height)


def _runs(count: int, start: int, stop: int, block: int) -> list[tuple[slice, int, int]]:
    """Cut `count` output pixels into runs, each with the start and end of its source pixels."""
    step = (stop - start) / count
    cuts = [*range(0, count, max(1, int(block / step))), count]
    return [
        (slice(first, last), start + round(first * step), start + round(last * step))
        for first, last in pairwise(cuts)
    ]
