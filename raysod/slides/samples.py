"""The meaning of stored samples: channel order, alpha, bit depth and colour space."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError

_MAX_CHROMA = 30
_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])
_YCBCR_TO_RGB_AFFINE = np.column_stack([_YCBCR_TO_RGB, -128 * _YCBCR_TO_RGB[:, 1:].sum(axis=1)])


@dataclass(frozen=True)
class SampleFormat:
    """How to turn stored samples into grey or RGB, followed by straight alpha if there is any."""

    channel_indices: tuple[int, ...] | None = None
    """The stored channels to use, in output order. None keeps all of them."""
    premultiplied: bool = False
    """Whether the last selected channel is an alpha by which the others were multiplied."""
    is_ycbcr: bool = False
    significant_bits: int | None = None
    """The declared bit depth. None means the whole range of the data type."""

    def normalize_samples(self, samples: NDArray) -> NDArray:
        """Convert `samples` [H, W, S], keeping their data type."""
        if self.is_ycbcr:
            samples = convert_ycbcr_to_rgb(samples)
        if self.channel_indices is not None:
            samples = samples.take(self.channel_indices, axis=2)
        bit_count = self.significant_bits
        if bit_count and samples.dtype.kind == "u" and bit_count < 8 * samples.itemsize:
            # A lossy codec overshoots the declared range slightly.
            if samples.max() >> bit_count > 1:
                raise SlideError(
                    f"it declares {bit_count} significant bits but contains the sample value "
                    f"{samples.max()}; save it as 8-bit RGB"
                )
            declared_max = 2**bit_count - 1
            gain = np.float32(np.iinfo(samples.dtype).max / declared_max)
            samples = np.rint(np.minimum(samples, declared_max) * gain).astype(samples.dtype)
        if self.premultiplied and samples.dtype.kind == "u":
            max_value, alpha = np.iinfo(samples.dtype).max, samples[..., -1:]
            if alpha.min() < max_value:
                colour = samples[..., :-1] * (np.float32(max_value) / np.maximum(alpha, 1))
                colour = np.rint(colour).clip(0, max_value).astype(samples.dtype)
                samples = np.concatenate([colour, alpha], axis=2)
        return samples


def is_alpha_unused(blocks: Iterable[NDArray], alpha_index: int) -> bool:
    """Return whether `blocks` [H, W, S] contain an image although their alpha is zero throughout.

    Writers that pad RGB to four samples often declare the padding as alpha. Areas that are really
    transparent are filled with black or white.
    """
    has_content = False
    for block in blocks:
        if block[..., alpha_index].any():
            return False
        colour = block[..., :alpha_index]
        has_content |= bool(((colour > 0) & (colour != _get_max_value(block))).any())
    return has_content


def infer_ycbcr_from_samples(blocks: Iterable[NDArray]) -> bool:
    """Return whether `blocks` [H, W, 3] of a brightfield image hold YCbCr and not RGB.

    The brightest pixels are nearly white: high in all of R, G and B, but near 128 in Cb and Cr.
    """
    if not (pixel_rows := [block[::4, ::4].reshape(-1, 3) for block in blocks]):
        return False
    pixels = np.concatenate(pixel_rows)
    first, *others = measure_background(pixels) * 255 / _get_max_value(pixels)
    return bool(first > 128 + _MAX_CHROMA and np.abs(np.subtract(others, 128)).max() < _MAX_CHROMA)


def measure_background(pixels: NDArray) -> NDArray:
    """Return the median of the 5% of `pixels` [N, 3] that are brightest in the first channel."""
    return np.median(pixels[pixels[:, 0] >= np.percentile(pixels[:, 0], 95)], axis=0)


def _get_max_value(samples: NDArray) -> float:
    return np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1


def convert_ycbcr_to_rgb(samples: NDArray) -> NDArray:
    """Invert the full-range BT.601 transform of JPEG and JPEG 2000 on 8-bit samples [H, W, 3]."""
    if samples.dtype != np.uint8:
        raise SlideError(f"its YCbCr samples are {samples.dtype}; save it as 8-bit RGB")
    return cv2.transform(samples, _YCBCR_TO_RGB_AFFINE)


def check_data_type(dtype: np.dtype | None) -> None:
    if dtype is None or dtype.kind != "u" or dtype.itemsize > 2:
        raise SlideError(f"its samples are {dtype}; save it as 8-bit or 16-bit RGB")
