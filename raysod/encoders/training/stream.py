"""A worker's share of every batch, read from the slides ahead of need in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysod.encoders.pixels import resize
from raysod.encoders.trained import preprocessing_for
from raysod.encoders.training.examples import Examples
from raysod.encoders.training.plan import Plan
from raysod.errors import RaysodError, SlideError
from raysod.geometry import Ints
from raysod.slides import open_slide, read_tiles

_READ_BYTES = 32 << 20


class TileStream:
    """Holds two windows of tiles at most: the one in use and the one being read."""

    def __init__(self, plan: Plan, rank: int = 0, workers: int = 1, readers: int = 1) -> None:
        self._plan = plan
        self._rank, self._workers, self._readers = rank, workers, readers
        # Estimating a slide's stain means finding its tissue again, so it is kept between openings.
        self._stains: dict[int, dict[Any, Any]] = defaultdict(dict)
        self.faults: dict[str, str] = {}
        """The slides of which some tiles could not be read, and why."""

    def batches(self, first_step: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """uint8 tiles [N, tiles an example, S, S, 3] and labels [N], from `first_step` on."""
        share = self._plan.batch_size // self._workers
        pool = ThreadPoolExecutor(self._readers)
        try:
            windows = (self._begin(pool, examples) for examples in self._windows(first_step))
            coming = next(windows, None)
            while coming is not None:
                examples, pixels, reads = coming
                order = self._readable(len(examples), reads)
                coming = next(windows, None)
                labels = torch.tensor([self._plan.slides[each].label for each in examples.slides])
                for rows in torch.from_numpy(order).split(share):
                    yield pixels[rows], labels[rows]
        finally:
            pool.shutdown(cancel_futures=True)

    def _windows(self, first_step: int) -> Iterator[Examples]:
        plan = self._plan
        for epoch in range(first_step // plan.steps_per_epoch, plan.settings.epochs):
            examples = plan.epoch(epoch)
            done = max(0, first_step - epoch * plan.steps_per_epoch) * plan.batch_size
            size = plan.steps_per_window * plan.batch_size
            for start in range(done - done % size, len(examples), size):
                yield examples[max(start, done) + self._rank : start + size : self._workers]

    def _begin(
        self, pool: ThreadPoolExecutor, examples: Examples
    ) -> tuple[Examples, Tensor, list[Future[Ints]]]:
        side = self._plan.settings.input_px
        pixels = torch.empty((*examples.tiles.shape, side, side, 3), dtype=torch.uint8)
        reads = [
            pool.submit(self._read, examples, int(slide), pixels)
            for slide in np.unique(examples.slides)
        ]
        return examples, pixels, reads

    def _read(self, examples: Examples, index: int, pixels: Tensor) -> Ints:
        """Fill the rows of `pixels` that come from one slide, and say which were filled."""
        source, tiling = self._plan.slides[index], self._plan.tiling
        preprocessing = preprocessing_for(self._plan.settings.input_px)
        rows = np.flatnonzero(examples.slides == index)
        wanted = examples.tiles[rows].ravel()
        slots = (rows[:, None] * pixels.shape[1] + np.arange(pixels.shape[1])).ravel()
        # In the grid's order, tiles that are read together tend to share stored tiles.
        order = np.argsort(wanted)
        at_once = max(1, _READ_BYTES // (3 * tiling.tile_px**2))
        try:
            with open_slide(source.path, source.mpp) as slide:
                slide.stains.update(self._stains[index])
                for part in np.split(order, range(at_once, len(order), at_once)):
                    tiles = read_tiles(slide, source.grid.take(wanted[part]), tiling)
                    small = resize(torch.from_numpy(tiles), preprocessing).permute(0, 2, 3, 1)
                    pixels.flatten(0, 1)[torch.from_numpy(slots[part])] = small
                self._stains[index].update(slide.stains)
        except SlideError as error:
            self.faults[source.slide_id] = str(error)
            return rows[:0]
        return rows

    def _readable(self, count: int, reads: list[Future[Ints]]) -> Ints:
        """Every row in order, except that readable rows stand in for any that were not."""
        good = np.sort(np.concatenate([read.result() for read in reads]))
        if not len(good):
            raise RaysodError(f"no training tile can be read: {'; '.join(self.faults.values())}")
        order = np.arange(count)
        bad = np.setdiff1d(order, good)
        order[bad] = np.resize(good, len(bad))
        return order
