"""Random views of a batch of tiles, float [N, 3, S, S] in 0..255, on the device that holds it.

Each function takes `draw`, which gives `count` uniform numbers in 0..1 for each tile, [N, count].
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

type Draw = Callable[[int], Tensor]

_LUMA = (0.299, 0.587, 0.114)
_LEAST_CROP = 0.2
"""As a share of the area. SimCLR's 0.08 of a tile is often a single cell."""


def mild_view(images: Tensor, draw: Draw) -> Tensor:
    """The same tissue, as another laboratory might have mounted and stained it."""
    return recolour(reorient(images, draw), draw, strength=0.1)


def strong_view(images: Tensor, draw: Draw) -> Tensor:
    """SimCLR's crop, colour distortion, grey and blur, in any orientation."""
    images = reorient(crop(images, draw), draw)
    images = torch.where(_chance(draw, 0.8), recolour(images, draw, strength=0.4), images)
    images = torch.where(_chance(draw, 0.2), _grey(images), images)
    return torch.where(_chance(draw, 0.5), blur(images, draw), images)


def reorient(images: Tensor, draw: Draw) -> Tensor:
    """One of a square's eight orientations: tissue has no up."""
    count, _, side, _ = images.shape
    places = torch.arange(side * side, device=images.device).view(side, side)
    turns = torch.stack([each.rot90(turn) for each in (places, places.T) for turn in range(4)])
    starts = side * side * torch.arange(count, device=images.device)
    sources = turns[(8 * draw(1)[:, 0]).long()] + starts[:, None, None]
    pixels = images.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, sources.flatten())
    return pixels.view(count, side, side, 3).permute(0, 3, 1, 2)


def recolour(images: Tensor, draw: Draw, strength: float) -> Tensor:
    """Scale brightness, contrast and saturation by 1 ± `strength`; turn hue by a quarter of it."""
    brightness, contrast, saturation, hue = (strength * (2 * draw(4) - 1)).T[..., None, None]
    # All but contrast is linear in RGB, so one 3 × 3 matrix a tile does it in one pass.
    identity = torch.eye(3, device=images.device)
    to_grey = images.new_tensor(_LUMA).expand(3, 3)
    across = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
    angle = 2 * math.pi * hue / 4
    about_grey = identity + angle.sin() * across + (1 - angle.cos()) * (across @ across)
    matrix = (1 + brightness) * about_grey @ (identity + saturation * (identity - to_grey))
    level = (1 + brightness) * _grey(images.mean((2, 3), keepdim=True))[..., 0]
    rows = images.permute(0, 2, 3, 1).flatten(1, 2)
    rows = torch.baddbmm(-contrast * level, rows, ((1 + contrast) * matrix).mT).clamp_(0, 255)
    return rows.unflatten(1, images.shape[2:]).permute(0, 3, 1, 2)


def crop(images: Tensor, draw: Draw) -> Tensor:
    """A box of random area, shape and place, stretched to the whole tile."""
    area, shape, left, top = draw(4).T
    area = _LEAST_CROP + (1 - _LEAST_CROP) * area
    ratio = (4 / 3) ** (2 * shape - 1)
    width, height = (area * ratio).sqrt().clamp(max=1), (area / ratio).sqrt().clamp(max=1)
    zero = torch.zeros_like(width)
    across = torch.stack([width, zero, (1 - width) * (2 * left - 1)], dim=1)
    down = torch.stack([zero, height, (1 - height) * (2 * top - 1)], dim=1)
    grid = F.affine_grid(torch.stack([across, down], 1), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def blur(images: Tensor, draw: Draw) -> Tensor:
    """A Gaussian with σ from 0.1 to 2 pixels in 224."""
    side = images.shape[3]
    sigma = (0.1 + 1.9 * draw(1))[..., None] * side / 224
    position = torch.arange(side, device=images.device)
    weights = (-0.5 * ((position[:, None] - position) / sigma) ** 2).clamp(min=-30).softmax(2)
    return weights[:, None] @ images @ weights[:, None].mT


def _grey(images: Tensor) -> Tensor:
    return (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)


def _chance(draw: Draw, probability: float) -> Tensor:
    return (draw(1) < probability)[..., None, None]
