"""One vector a tile, from whatever a network gives."""

import torch
from torch import Tensor

from raysod.config.encoders import Pooling
from raysod.errors import InputError


def pool(features: Tensor, pooling: Pooling, prefix_tokens: int) -> dict[str, Tensor]:
    """`features` is a vector [N, D], tokens [N, T, D] or a map [N, D, H, W].

    The first `prefix_tokens` are the class token and any registers, which are not patches.
    """
    if features.ndim == 4 and (pooling == "mean" or features.shape[2:] == (1, 1)):
        return {"embedding": features.float().mean((2, 3))}
    if features.ndim == 2 and pooling == "model":
        return {"embedding": features}
    if features.ndim == 3 and (pooling == "mean" or (prefix_tokens and pooling != "model")):
        parts = [features[:, 0].float()] if "cls" in pooling else []
        if "mean" in pooling:
            parts.append(features[:, prefix_tokens:].float().mean(1))
        return {"embedding": torch.cat(parts, dim=1)}
    tokens = "cls, mean or cls+mean" if prefix_tokens else "mean"
    choices = {2: "model", 3: tokens, 4: "mean"}.get(features.ndim)
    raise InputError(
        f"with pooling '{pooling}' it gives values of shape {list(features.shape[1:])} for a tile"
        + (f"; set pooling to {choices}" if choices else "")
    )
