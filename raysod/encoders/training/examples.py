"""Which tiles make up each epoch, and in what order. The number of workers plays no part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.ndimage import correlate1d

from raysod.geometry import Ints, TileGrid

RUN = 16
"""Examples that are read from a slide each time that it is opened."""


@dataclass(frozen=True)
class TrainingSlide:
    slide_id: str
    path: Path
    mpp: float | None
    grid: TileGrid
    label: int = 0


@dataclass(frozen=True)
class Examples:
    """For each example its slide, [N], and its tiles within that slide's grid, [N, tiles]."""

    slides: Ints
    tiles: Ints

    def __len__(self) -> int:
        return len(self.slides)

    def __getitem__(self, index: slice | Ints) -> Examples:
        return Examples(self.slides[index], self.tiles[index])


class TileSampler:
    """Examples of one tile: any tile of the grid."""

    def __init__(self, grid: TileGrid) -> None:
        self.grid = grid

    @cached_property
    def candidates(self) -> Ints:
        return np.arange(len(self.grid))

    def complete(self, anchors: Ints, rng: Generator) -> Ints:
        return anchors[:, None]


class TripletSampler(TileSampler):
    """Examples of a tile, a neighbour and a distant tile.

    The distant one is from the same slide. From another, stain alone would tell it apart.
    """

    def __init__(self, grid: TileGrid, radius: int) -> None:
        super().__init__(grid)
        self.radius = radius

    @cached_property
    def candidates(self) -> Ints:
        """The tiles that have both a neighbour and a distant tile."""
        near = self.grid.paint(np.ones(len(self.grid), np.int16))
        for axis in (0, 1):
            near = correlate1d(near, np.ones(2 * self.radius + 1), axis, mode="constant")
        counts = near[self.grid.cells].astype(np.int64)
        return np.flatnonzero((counts > 1) & (counts < len(self.grid)))

    def complete(self, anchors: Ints, rng: Generator) -> Ints:
        """[N] candidates to [N, 3]. Each partner is drawn again until it fits, so is uniform."""
        cells = np.column_stack(self.grid.cells)
        tile_at = self.grid.paint(np.arange(len(cells), dtype=np.int32), background=-1)
        tile_at = np.pad(tile_at, self.radius, constant_values=-1)
        neighbours, distant = anchors.copy(), anchors.copy()
        while (redo := np.flatnonzero((neighbours == anchors) | (neighbours < 0))).size:
            spot = cells[anchors[redo]] + rng.integers(0, 2 * self.radius + 1, (redo.size, 2))
            neighbours[redo] = tile_at[spot[:, 0], spot[:, 1]]
        redo = np.arange(len(anchors))
        while redo.size:
            distant[redo] = rng.integers(0, len(cells), redo.size)
            redo = redo[np.abs(cells[distant[redo]] - cells[anchors[redo]]).max(1) <= self.radius]
        return np.column_stack([anchors, neighbours, distant])


def draw_epoch(
    samplers: Sequence[TileSampler], count: int, window: int, rng: Generator
) -> Examples:
    """`count` examples with different anchors, uniform over the slides' candidates.

    They are dealt out in short runs from one slide, and then shuffled within each `window`, which
    is what a reader holds in memory: so batches mix many slides, yet a slide is not opened for
    every tile.
    """
    shares = rng.multivariate_hypergeometric([len(each.candidates) for each in samplers], count)
    runs = []
    for slide in np.flatnonzero(shares).tolist():
        sampler = samplers[slide]
        tiles = sampler.complete(rng.choice(sampler.candidates, shares[slide], replace=False), rng)
        runs += [(slide, tiles[start : start + RUN]) for start in range(0, len(tiles), RUN)]
    runs = [runs[index] for index in rng.permutation(len(runs))]
    dealt = Examples(
        np.concatenate([np.full(len(tiles), slide) for slide, tiles in runs]),
        np.concatenate([tiles for _, tiles in runs]),
    )
    return dealt[np.lexsort((rng.random(count), np.arange(count) // window))]
