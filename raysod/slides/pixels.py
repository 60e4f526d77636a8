"""Turning stored samples into 8-bit RGB, and changing their size."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[np.uint8]
type Mask = NDArray[np.bool_]

# Readers run one to a core; OpenCV would start a thread for every core in each of them.
cv2.setNumThreads(0)


def resize(image: Pixels, width: int, height: int) -> Pixels:
    """Average the area under each new pixel, as a scanner does when it builds its pyramid."""
    factors = image.shape[1] / width, image.shape[0] / height
    if max(factors) < 3:
        # OpenCV averages whole blocks fifteen times faster than fractions of pixels, so first
        # stretch to a multiple. Shrinking by under a tenth needs no averaging.
        across, down = (max(1, math.ceil(factor - 0.1)) for factor in factors)
        image = _resized(image, width * across, height * down, cv2.INTER_CUBIC)
    return _resized(image, width, height, cv2.INTER_AREA)


def _resized(image: Pixels, width: int, height: int, method: int) -> Pixels:
    if image.shape[:2] == (height, width):
        return image
    return np.asarray(cv2.resize(image, (width, height), interpolation=method), np.uint8)


def make_square_kernel(width: float) -> Pixels:
    """Return the structuring element whose odd side is nearest to `width` + 1 pixels."""
    side = 2 * round(width / 2) + 1
    return np.ones((side, side), np.uint8)


def _colour_and_alpha(samples: NDArray) -> tuple[NDArray, NDArray | None]:
    if samples.shape[2] in (2, 4):
        return samples[..., :-1], samples[..., -1:]
    return samples, None


def _as_picture(samples: NDArray) -> Pixels:
    if samples.dtype == np.uint16:
        samples = (samples >> 8).astype(np.uint8)
    colour, alpha = _colour_and_alpha(samples)
    if alpha is not None and alpha.min() < 255:
        colour = (255 - ((255 - colour).astype(np.uint16) * alpha + 127) // 255).astype(np.uint8)
    elif samples.shape[2] == 4:
        return np.asarray(cv2.cvtColor(samples, cv2.COLOR_RGBA2RGB), np.uint8)
    return colour if colour.shape[2] == 3 else colour.repeat(3, axis=2)


def _as_mask(samples: NDArray) -> Pixels:
    colour, alpha = _colour_and_alpha(samples)
    marked = (colour > 0).any(axis=2, keepdims=True)
    if alpha is not None:
        marked &= alpha > 0
    return (marked * np.uint8(255)).repeat(3, axis=2)


@dataclass(frozen=True)
class Rendering:
    """How samples [H, W, 1 to 4] become RGB [H, W, 3], and the value of what was never stored."""

    convert: Callable[[NDArray], Pixels]
    blank: int


PICTURE = Rendering(_as_picture, blank=255)
"""Transparency is laid over white."""
MASK = Rendering(_as_mask, blank=0)
"""White wherever the image is neither zero nor transparent."""
