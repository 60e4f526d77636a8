"""All that a worker must know to load an encoder, and all that a store records about it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from raysod.cohort.seen import SeenSlides
from raysod.config.encoders import Interpolation, Pooling
from raysod.files import digest

type Library = Literal["open_clip", "timm", "transformers", "raysod", "factory"]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """From a tile to the model's input. With no `input_px`, tiles keep their size."""

    input_px: int | None
    interpolation: Interpolation
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Location:
    """Where a model's files are. Those from the hub can be fetched again on another node."""

    folder: Path
    weights: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    repository: str | None = None


@dataclass(frozen=True)
class EncoderCard:
    """A resolved encoder. `config` describes the model in its own library's form."""

    alias: str
    source: str
    library: Library
    architecture: str
    config: dict[str, Any] = field(repr=False)
    fingerprint: str
    preprocessing: Preprocessing
    location: Location
    arguments: dict[str, Any] = field(default_factory=dict)
    pooling: Pooling = "model"
    trust_remote_code: bool = False
    seen: SeenSlides = field(default=SeenSlides(), repr=False)
    """The slides on which it was trained. None of them may be used to test it."""
    baselines: tuple[str, ...] = ()

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the embeddings, in JSON's types. It is the same on every machine."""
        preprocessing = asdict(self.preprocessing)
        return {
            "source": self.source,
            "library": self.library,
            "architecture": self.architecture,
            "config": digest(self.config),
            "arguments": self.arguments,
            "weights": self.fingerprint,
            "pooling": self.pooling,
            **preprocessing,
            "mean": list(preprocessing["mean"]),
            "std": list(preprocessing["std"]),
        }
