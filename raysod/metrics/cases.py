"""A slide and what is known to be true of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from raysod.geometry import TileGrid

if TYPE_CHECKING:
    import shapely


@dataclass(frozen=True, eq=False)
class Case:
    slide_id: str
    split: Literal["val", "test"]
    positive: bool
    grid: TileGrid | None
    """None for a bag without coordinates, which is judged by the model's own score only."""
    truth: NDArray[np.bool_] | None = None
    """Which tiles are lesion; None for a positive slide that has no annotation."""
    lesion: shapely.Geometry | None = None
    """The annotation in level-0 pixels, for FROC."""
    lost: float | None = None
    """The share of the lesion's area that lies outside the tiles."""
    patient: str | None = None
    """Slides of one patient are resampled together. By default each slide is its own patient."""

    @property
    def has_lesion_tiles(self) -> bool:
        """Whether map metrics mean anything here."""
        return self.positive and self.truth is not None and bool(self.truth.any())
