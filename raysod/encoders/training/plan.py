"""One training, laid out step by step before it starts. Nothing here needs torch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raysod.config.encoders import Recipe, Tile2VecTraining, VitTraining
from raysod.config.tiling import Tiling
from raysod.encoders.training.examples import (
    Examples,
    TileSampler,
    TrainingSlide,
    TripletSampler,
    draw_epoch,
)
from raysod.errors import InputError

_WINDOW_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """`recipe` is the key under `training` that `settings` came from."""

    recipe: str
    settings: Recipe
    slides: list[TrainingSlide]
    tiling: Tiling
    classes: list[str]
    seed: int

    def __post_init__(self) -> None:
        if self.examples_per_epoch < 2:
            wanted = "tiles with a neighbour and a distant tile" if self.triplets else "tiles"
            raise InputError(
                f"the training slides have too few {wanted} to train {self.recipe}; give more"
                " slides, or use smaller tiles"
            )
        labels = {slide.label for slide in self.slides}
        if isinstance(self.settings, VitTraining) and len(labels) < 2:
            raise InputError("training vit needs usable training slides of two classes or more")

    @property
    def triplets(self) -> bool:
        return isinstance(self.settings, Tile2VecTraining)

    @cached_property
    def samplers(self) -> list[TileSampler]:
        if isinstance(self.settings, Tile2VecTraining):
            return [TripletSampler(each.grid, self.settings.neighbourhood) for each in self.slides]
        return [TileSampler(each.grid) for each in self.slides]

    @cached_property
    def examples_per_epoch(self) -> int:
        candidates = sum(len(sampler.candidates) for sampler in self.samplers)
        # The paper made 100,000 triplets of its 200,000 tiles.
        whole = candidates // 2 if self.triplets else candidates
        return min(whole, self.settings.examples_per_epoch or whole)

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch_size, self.examples_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        """Whole batches only. What is left over differs from epoch to epoch."""
        return self.examples_per_epoch // self.batch_size

    @property
    def steps(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

    @property
    def steps_per_window(self) -> int:
        """Batches that are read from the slides together."""
        example_bytes = (3 if self.triplets else 1) * 3 * self.settings.input_px**2
        return max(1, _WINDOW_BYTES // (example_bytes * self.batch_size))

    def epoch(self, number: int) -> Examples:
        """The examples of an epoch, batch after batch."""
        return draw_epoch(
            self.samplers,
            self.steps_per_epoch * self.batch_size,
            self.steps_per_window * self.batch_size,
            np.random.default_rng([self.seed, number]),
        )
