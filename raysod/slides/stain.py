"""Macenko's stain normalisation (Macenko et al., ISBI 2009)."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.slides.pixels import Pixels
from raysod.slides.tissue import density_table

TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
"""The optical densities of haematoxylin and eosin [RGB, 2] that most implementations aim at."""
TARGET_STRENGTHS = np.array([1.9705, 1.0308])
"""The 99th percentile of each stain's concentration there."""
TARGET_GLASS = 240
_MIN_DENSITY, _MIN_PIXELS, _MIN_DEGREES = 0.15, 200, 3


@dataclass(frozen=True, eq=False)
class Macenko:
    table: NDArray[np.float32]
    """Optical density [256, 1, 3] for each stored value."""
    matrix: NDArray[np.float32]
    """[3, 3]: from this slide's optical density to the target's."""

    @classmethod
    def fit(cls, pixels: Pixels, glass: NDArray[np.float32]) -> Self:
        """Find the two stains in RGB `pixels` [N, 3], given the RGB of empty glass."""
        table = density_table(glass)
        density = table[pixels, np.arange(3)].astype(np.float64)
        # Eosin absorbs next to no red, so asking this of every channel would discard it.
        density = density[(density.mean(axis=1) > _MIN_DENSITY) & (pixels.min(axis=1) > 5)]
        # Both stains absorb green most. Green or blue margin ink would be taken for haematoxylin.
        density = density[density[:, 0] < 1.05 * density[:, 1]]
        if len(density) < _MIN_PIXELS:
            raise _refusal("it is too pale")
        plane = np.linalg.eigh(density.T @ density)[1][:, [2, 1]]
        plane *= np.where(plane[1] < 0, -1, 1)
        along, across = (density @ plane).T
        angles = np.percentile(np.arctan2(across, along), [1, 99])
        if np.degrees(angles[1] - angles[0]) < _MIN_DEGREES:
            raise _refusal("it shows only one stain")
        stains = plane @ np.stack([np.cos(angles), np.sin(angles)])
        stains = stains[:, np.argsort(-stains[0])]  # haematoxylin absorbs more red
        unmix = np.linalg.pinv(stains)
        strengths = np.percentile(density @ unmix.T, 99, axis=0)
        matrix = TARGET_STAINS * (TARGET_STRENGTHS / strengths) @ unmix
        return cls(np.ascontiguousarray(table[:, None]), matrix.astype(np.float32))

    def normalise(self, tile: Pixels) -> Pixels:
        """RGB [H, W, 3] as it would look with the target's stains."""
        exponent = cv2.transform(cv2.LUT(tile, self.table), -self.matrix)
        return np.asarray(cv2.convertScaleAbs(cv2.exp(exponent), alpha=TARGET_GLASS), np.uint8)


def _refusal(cause: str) -> SlideError:
    return SlideError(
        f"its stains cannot be normalised: {cause}; set `tiling.stain.method` to none"
    )
