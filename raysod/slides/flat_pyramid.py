"""PNG and JPEG images: one level, decoded whole when it is first read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from raysod.errors import SlideError
from raysod.geometry import Ints
from raysod.slides import jpeg
from raysod.slides.grid_level import check_block_size
from raysod.slides.levels import Level, Pyramid
from raysod.slides.pixels import MASK, Pixels, Rendering
from raysod.slides.samples import is_alpha_unused

_WHITE_THEN_BLACK = bytes([255, 255, 255, 0, 0, 0])


@dataclass(kw_only=True, eq=False)
class FlatLevel(Level):
    path: Path
    png: bool
    rendering: Rendering
    has_palette: bool

    @cached_property
    def _samples(self) -> NDArray:
        data = self.path.read_bytes()
        if not self.png:
            return jpeg.decode(data)
        samples = np.atleast_3d(imagecodecs.png_decode(data))
        if self.has_palette and self.rendering is MASK:
            # A mask's values are its palette indices; the colours are for display only.
            with PngImageFile(self.path) as image:
                return np.dstack([np.asarray(image), samples[..., 3:]])
        alpha_index = samples.shape[2] - 1
        if alpha_index in (1, 3) and is_alpha_unused([samples], alpha_index):
            return samples[..., :alpha_index]
        return samples

    def read(self, boxes: Ints) -> Iterator[Pixels]:
        for left, top, right, bottom in boxes.tolist():
            yield self.rendering.convert(self._samples[top:bottom, left:right])


def flat_pyramid(path: Path, png: bool, rendering: Rendering) -> Pyramid:
    if rendering is MASK and not png:
        raise SlideError("JPEG blurs a mask's zeros; save it as PNG or TIFF")
    # Image.open would apply Pillow's own, lower limit on size.
    with (PngImageFile if png else JpegImageFile)(path) as header:
        (width, height), dpi = header.size, header.info.get("dpi", (0, 0))
        bits = 16 if ";16" in str(header.tile[0][3]) else 8
        icc_profile, has_palette = header.info.get("icc_profile"), header.mode == "P"
        if (frame_count := getattr(header, "n_frames", 1)) > 1:
            raise SlideError(f"it is an animation of {frame_count} frames; save one as RGB")
        if rendering is MASK and header.palette and header.palette.palette == _WHITE_THEN_BLACK:
            # PNG optimisers write this palette for masks in which white is the tissue.
            raise SlideError(
                "its palette has white at index 0 and black at index 1, so either may be the "
                "tissue; save it as a greyscale PNG"
            )
        if header.mode == "CMYK":
            raise SlideError("its colour space is CMYK; save it as RGB")
    check_block_size(height, width)
    level = FlatLevel(
        width=width, height=height, path=path, png=png, rendering=rendering, has_palette=has_palette
    )
    return Pyramid(
        [level],
        (25_400 / float(dpi[0]), 25_400 / float(dpi[1])) if all(dpi) else None,
        mpp_from_dpi=True,
        bits=bits,
        read_icc_profile=(lambda: icc_profile) if icc_profile else None,
    )
