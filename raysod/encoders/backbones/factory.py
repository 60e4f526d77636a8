"""A user's own model: `module:factory` names a function that returns a torch module."""

import hashlib
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raysod.config.encoders import EncoderSpec, Pooling
from raysod.encoders.backbones.loading import seeded
from raysod.encoders.backbones.pooling import pool
from raysod.encoders.card import EncoderCard, Location
from raysod.encoders.formats import Checkpoint, timm_preprocessing
from raysod.errors import InputError

_UNCHANGED = {"interpolation": "bilinear", "mean": (0, 0, 0), "std": (1, 1, 1)}


class FactoryBackbone(nn.Module):
    def __init__(self, model: nn.Module, pooling: Pooling) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        output = self.model(pixels)
        if not isinstance(output, Tensor):
            raise InputError(f"its model must return a tensor, not a {type(output).__name__}")
        return pool(output, self.pooling, getattr(self.model, "num_prefix_tokens", 0))


def describe_factory(spec: EncoderSpec) -> tuple[Checkpoint, str]:
    """The model that the factory makes, and its fingerprint."""
    folder = Path.cwd()
    model, fingerprint = _call(spec.source, spec.arguments, folder)
    pretrained = getattr(model, "pretrained_cfg", None)
    preprocessing = timm_preprocessing(pretrained) if pretrained else _UNCHANGED
    checkpoint = Checkpoint("factory", type(model).__name__, {}, Location(folder), preprocessing)
    return checkpoint, fingerprint


def load(card: EncoderCard) -> nn.Module:
    model, fingerprint = _call(card.source, card.arguments, card.location.folder)
    if fingerprint != card.fingerprint:
        raise InputError(f"{card.source} made another model than it did when the job began")
    return FactoryBackbone(model.to("cpu", torch.float32), card.pooling)


def _call(source: str, arguments: dict[str, Any], folder: Path) -> tuple[nn.Module, str]:
    module_name, _, name = source.partition(":")
    # An installed command, unlike `python`, does not look for modules where it was started.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = import_module(module_name)
        # Seeded, so that every worker agrees on any weights that are left random.
        with seeded(0):
            model = getattr(module, name)(**arguments)
    except Exception as error:
        unknown = isinstance(error, ModuleNotFoundError) and error.name == module_name
        raise InputError(
            f"calling {source} failed ({type(error).__name__}: {error})"
            + ("; a library's models are given as timm:, open_clip: or hf:" if unknown else "")
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} returned a {type(model).__name__}, not a torch.nn.Module")
    hasher = hashlib.sha256(Path(module.__file__).read_bytes() if module.__file__ else b"")
    for key, values in model.state_dict().items():
        hasher.update(key.encode())
        hasher.update(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return model, hasher.hexdigest()[:16]
