"""An open slide: its size, its pixel size and a thumbnail."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from raysod.config.tiling import Tiling
from raysod.geometry import Microns, SlidePx
from raysod.slides.colour import build_srgb_converter
from raysod.slides.faults import PixelSizeError, blaming
from raysod.slides.formats import open_pyramid
from raysod.slides.levels import Pyramid
from raysod.slides.pixels import Pixels
from raysod.storage.paths import as_path

if TYPE_CHECKING:
    from raysod.slides.stain import Macenko

MIN_MPP, MAX_MPP = 0.075, 64
"""A 100× scan has about 0.1 µm/px. A 20× scan whose resolution unit is off by ten states 0.05."""
MAX_MPP_FROM_DPI = 10
"""2,400 dpi, the finest of the usual print and flatbed settings, is 10.6 µm/px."""
_REMEDY = "give its microns a pixel in the manifest's `mpp` column (about 0.5 at 20×, 0.25 at 40×)"


@dataclass(eq=False)
class Slide:
    """Made by `open_slide`. Use it from one thread at a time."""

    path: Path
    mpp: Microns
    """The size of a level-0 pixel."""
    pyramid: Pyramid = field(repr=False)
    _resources: ExitStack = field(repr=False)
    stains: dict[Tiling, Macenko] = field(default_factory=dict, repr=False)
    """Stain estimates, kept while the slide is open."""

    @property
    def width(self) -> SlidePx:
        return SlidePx(self.pyramid.levels[0].width)

    @property
    def height(self) -> SlidePx:
        return SlidePx(self.pyramid.levels[0].height)

    @property
    def offset(self) -> tuple[int, int]:
        """Where the scanned area starts, as x and y. QuPath counts from here."""
        return self.pyramid.offset

    @property
    def has_icc_profile(self) -> bool:
        """Whether the file embeds an ICC profile, which `Tiling.apply_icc_profile` applies."""
        return self.pyramid.read_icc_profile is not None

    @cached_property
    def convert_to_srgb(self) -> Callable[[Pixels], Pixels]:
        """Apply the slide's ICC profile to RGB [H, W, 3]. Without one, RGB is taken to be sRGB."""
        if self.pyramid.read_icc_profile is None:
            return np.asarray
        return build_srgb_converter(self.pyramid.read_icc_profile())

    def thumbnail(self, max_px: int) -> Pixels:
        """All of level 0 as RGB [H, W, 3], with neither side over `max_px`."""
        scale = max(1, max(self.width, self.height) / max_px)
        width, height = (max(1, round(side / scale)) for side in (self.width, self.height))
        with blaming(self.path):
            return self.pyramid.overview((self.width, self.height), width, height)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_slide(path: Path | str, mpp: float | None = None) -> Slide:
    """Read a slide's headers. A given `mpp` is trusted over the file's."""
    path = as_path(path)
    with blaming(path), ExitStack() as resources:
        if mpp is not None and not 0 < mpp < math.inf:
            raise PixelSizeError(f"its `mpp` is {mpp}, and must be a number above zero")
        pyramid = open_pyramid(path, resources)
        return Slide(path, Microns(mpp or _believable_mpp(pyramid)), pyramid, resources.pop_all())


def _believable_mpp(pyramid: Pyramid) -> float:
    if pyramid.mpp is None:
        raise PixelSizeError(f"it does not state its pixel size; {_REMEDY}")
    across, down = pyramid.mpp
    if not MIN_MPP <= across <= (MAX_MPP_FROM_DPI if pyramid.mpp_from_dpi else MAX_MPP):
        raise PixelSizeError(
            f"it states a pixel size of {across:.5g} µm ({25_400 / across:.0f} dpi), "
            f"which is not a slide scanner's; {_REMEDY}"
        )
    if not abs(down / across - 1) < 0.03:
        raise PixelSizeError(
            f"its pixels are not square ({across:.4g} × {down:.4g} µm); resample it, or {_REMEDY}"
        )
    return across
