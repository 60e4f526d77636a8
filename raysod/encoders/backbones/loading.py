"""Building the network that a card describes, importing only the library that it needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from raysod.encoders.card import EncoderCard
from raysod.errors import InputError

_MODULES = {
    "open_clip": "from_open_clip",
    "timm": "from_timm",
    "transformers": "from_transformers",
    "raysod": "own",
    "factory": "factory",
}
_LONGEST_CAUSE = 600


def library_module(card: EncoderCard) -> ModuleType:
    return import_module(f"{__package__}.{_MODULES[card.library]}")


def load_backbone(card: EncoderCard) -> nn.Module:
    """The network in float32 on the CPU, with its weights."""
    return library_module(card).load(card)


@contextmanager
def explained(card: EncoderCard) -> Iterator[None]:
    """Turn whatever a library raises about a model into an error that names the encoder."""
    try:
        yield
    except InputError as error:
        raise InputError(f"encoder '{card.alias}': {error}") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        raise InputError(
            f"encoder '{card.alias}' does not run ({type(error).__name__}: {cause}). Check its"
            f" arguments and input_px, and that the files in {card.location.folder} are whole"
        ) from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix the random weights of what is built inside, leaving the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Uninitialised(TorchFunctionMode):
    """Skips drawing random weights, which for a large model takes longer than reading real ones.

    Unlike the meta device, it keeps the buffers that a model computes and does not save. Whatever
    is built under it must then be loaded strictly.
    """

    _DRAWS = frozenset({"uniform_", "normal_", "kaiming_uniform_", "trunc_normal_", "erfinv_"})

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
