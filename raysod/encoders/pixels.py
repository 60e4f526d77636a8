"""From uint8 tiles to a model's input, on whichever device holds them."""

from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from raysod.encoders.card import Preprocessing


def resize(tiles: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [N, H, W, 3] to uint8 [N, 3, S, S], channels last, as Pillow would resize each."""
    images = tiles.permute(0, 3, 1, 2)
    side = preprocessing.input_px
    if side is None or images.shape[2:] == (side, side):
        return images
    scale = partial(F.interpolate, mode=preprocessing.interpolation, antialias=True)
    # Only the CPU has kernels for bytes, and they are both the fastest and the nearest to Pillow.
    if images.device.type == "cpu":
        return scale(images, (side, side))
    # Pillow rounds and clips between its two passes, which shows at sharp edges.
    values = images.to(torch.float32, memory_format=torch.contiguous_format)
    for size in ((images.shape[2], side), (side, side)):
        values = scale(values, size).round_().clamp_(0, 255)
    return values.to(torch.uint8, memory_format=torch.channels_last)


def normalise(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """[N, 3, H, W] in 0..255 to float32, channels last, by the model's statistics."""
    mean, std = _statistics(preprocessing, images.shape[3], images.device)
    rows = images.permute(0, 2, 3, 1).flatten(2).to(torch.float32, copy=True)
    return rows.sub_(mean).div_(std).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _statistics(preprocessing: Preprocessing, width: int, device: torch.device) -> Tensor:
    """Made once, since sending them would make every batch wait for the GPU.

    For whole rows of pixels, because a loop over three channels cannot use vector instructions.
    """
    return 255 * torch.tensor([preprocessing.mean, preprocessing.std], device=device).repeat(
        1, width
    )
