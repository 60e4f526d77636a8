"""The tile grid and its units. Positions are level-0 pixels, as OpenSlide counts them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NewType, Self

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError

Microns = NewType("Microns", float)
SlidePx = NewType("SlidePx", int)

MAX_TILES = 5_000_000
"""Tiles a slide. A 25 × 75 mm glass full of tissue gives 600,000 at 224 px and 0.25 µm/px."""
MAX_CELLS = 50_000_000
"""Lattice cells in the box around a slide's tiles."""

type Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TileGrid:
    """The tissue tiles of one slide, each given by its top-left corner, sorted by y and then x.

    `size` is a tile's side and `stride` the pitch of the lattice. They differ only for imported
    tiles that overlap or have gaps between them. `mpp` is the size of a level-0 pixel; it and the
    slide's `width` and `height` are None where another tool's features do not say.
    """

    x: Ints
    y: Ints
    size: SlidePx
    stride: SlidePx
    mpp: Microns | None = None
    width: SlidePx | None = None
    height: SlidePx | None = None

    def __post_init__(self) -> None:
        if len(self) > MAX_TILES:
            raise SlideError(f"{len(self):,} tiles is over the limit of {MAX_TILES:,} a slide")
        if len(self):
            cells = (np.ptp(self.x) / self.stride + 1) * (np.ptp(self.y) / self.stride + 1)
            if cells > MAX_CELLS:
                raise SlideError(
                    f"its tiles span {cells:,.0f} grid cells, over the limit of {MAX_CELLS:,}"
                )

    def __len__(self) -> int:
        return len(self.x)

    def take(self, index: slice | NDArray) -> Self:
        return replace(self, x=self.x[index], y=self.y[index])

    @cached_property
    def cells(self) -> tuple[Ints, Ints]:
        """Each tile's row and column, counted from the first that holds a tile.

        Tiles off one lattice (CLAM starts a grid for each piece of tissue) take the nearest cell.
        Where two want the same one, the later takes the nearest free cell: none is merged or lost.
        """
        rows, cols = _index_axis(self.y, self.stride), _index_axis(self.x, self.stride)
        keys = rows * (cols.max() + 1) + cols
        if (np.diff(keys) <= 0).any():
            _separate(rows, cols, np.unique(keys, return_index=True)[1])
        return rows - rows.min(), cols - cols.min()

    def paint(self, values: NDArray, background: float = 0) -> NDArray:
        """One value a tile, as an image with one pixel a cell."""
        rows, cols = self.cells
        image = np.full((rows.max() + 1, cols.max() + 1), background, dtype=values.dtype)
        image[rows, cols] = values
        return image


def _index_axis(coordinates: Ints, stride: int) -> Ints:
    """Return each coordinate's lattice index, counted from the smallest coordinate."""
    offsets = coordinates - coordinates.min()
    indices, remainders = np.divmod(offsets, stride)
    if not remainders.any():
        return indices
    # If the true pitch is fractional, rounding each gap keeps the error from accumulating into an
    # empty row or column, which would cut a lesion in two.
    values, inverse = np.unique(offsets, return_inverse=True)
    gaps = np.diff(values)
    steps = (gaps + stride // 2) // stride
    if (np.abs(gaps - steps * stride) <= steps + stride / 32).all():
        return np.concatenate([[0], np.cumsum(steps)])[inverse]
    return (offsets + stride // 2) // stride


def _separate(rows: Ints, cols: Ints, settled: Ints) -> None:
    taken = set(zip(rows[settled].tolist(), cols[settled].tolist(), strict=True))
    steps = sorted(np.ndindex(5, 5), key=lambda step: (step[0] - 2) ** 2 + (step[1] - 2) ** 2)
    for tile in np.setdiff1d(np.arange(len(rows)), settled):
        nearby = (
            (int(rows[tile]) + down - 2, int(cols[tile]) + right - 2) for down, right in steps
        )
        cell = next((cell for cell in nearby if cell not in taken), None)
        if cell is None:
            raise SlideError("its tiles overlap too much to be placed on one grid")
        taken.add(cell)
        rows[tile], cols[tile] = cell
