"""Which encoders a job uses, and how those that raysod trains are trained."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, field_validator, model_validator

from raysod.config.base import Settings, suggestion
from raysod.storage.paths import SCHEMES, as_path

Kind = Literal["trainable", "preset", "timm", "open_clip", "hf", "folder", "factory"]
Pooling = Literal["model", "cls", "mean", "cls+mean"]
Interpolation = Literal["bilinear", "bicubic"]

TRAINABLE = {"tile2vec": "tile2vec", "vit": "vit", "resnet18-simclr": "simclr"}
"""The encoders that raysod trains, each with its key under `training`."""

HUB_PREFIX = "hf-hub:"
"""How timm and open_clip spell a repository on the hub."""

_ALIAS = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9_])?"
_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_PREFIXES: dict[Kind, tuple[str, str]] = {
    "timm": (rf"\w[\w.-]*|hf[-_]hub:{_REPOSITORY}", "timm:resnet50.a1_in1k"),
    "open_clip": (
        rf"{_REPOSITORY}|hf[-_]hub:{_REPOSITORY}",
        "open_clip:ViT-B-16/laion2b_s34b_b88k",
    ),
    "hf": (_REPOSITORY, "hf:facebook/dinov2-small"),
}


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Well-known models by name: for each, the keys of an EncoderSpec."""
    return json.loads(Path(__file__).with_name("encoder_presets.json").read_bytes())


def parse_source(source: str) -> tuple[Kind, str]:
    """What sort of thing a source names, and its name without any prefix."""
    if source.lower() in TRAINABLE:
        return "trainable", source.lower()
    if source.lower() in presets():
        return "preset", source.lower()
    if source.startswith(("/", ".", "~", *SCHEMES)):
        return "folder", source
    prefix, colon, name = source.partition(":")
    for kind, (pattern, example) in _PREFIXES.items():
        if colon and prefix == kind:
            if not re.fullmatch(pattern, name):
                raise ValueError(f"encoder '{source}' is not of the form {example}")
            return kind, name.replace("hf_hub:", HUB_PREFIX)
    if re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", source):
        return "factory", source
    if re.fullmatch(_REPOSITORY, source):
        return "hf", source
    if colon:
        raise ValueError(f"unknown prefix in encoder '{source}'; {suggestion(prefix, _PREFIXES)}")
    raise ValueError(
        f"unknown encoder '{source}'; {suggestion(source, [*TRAINABLE, *presets()])} (other models"
        " are given as timm:NAME, open_clip:ARCH/TAG, hf:ORG/NAME, ./FOLDER or module:factory)"
    )


def _default_alias(source: str) -> str:
    kind, name = parse_source(source)
    whole = kind == "open_clip" and not name.startswith(HUB_PREFIX)
    last = name if whole else re.split(r"[/:]", name.rstrip("/"))[-1]
    return re.sub(r"[^a-z0-9_.-]+", "-", last.lower())[:64].strip("._-") or "encoder"


class EncoderSpec(Settings):
    """One encoder. The text `SOURCE` or `ALIAS=SOURCE` is short for the mapping."""

    source: str
    """A built-in name, timm:NAME, open_clip:ARCH/TAG, hf:ORG/NAME, ./FOLDER or module:factory."""
    alias: str
    """Its name in results and in the store; by default the last part of `source`."""
    preset: str | None = None
    """Load a folder or repository as this preset is loaded: for a copy of its weights."""
    revision: str | None = None
    """The hub branch, tag or commit; by default the copy already downloaded, or else `main`."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the model's constructor, or for the factory."""
    pooling: Pooling | None = None
    """The model's own output, the class token, the mean patch token, or those two joined."""
    input_px: int | None = Field(default=None, ge=16, le=4096)
    """The side to which tiles are resized; by default the model's own."""
    interpolation: Interpolation | None = None
    """How tiles are resized; by default as the model's own transform does."""
    mean: tuple[float, float, float] | None = None
    """Subtracted from RGB values in 0..1; by default the model's own."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """What RGB values are then divided by; by default the model's own."""
    trust_remote_code: bool = False
    """Let transformers run the Python code that comes with the model."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if isinstance(data, str):
            # A folder's name may hold "=", but then a slash comes before it.
            named = re.fullmatch(r"([^/=]*)=(.*)", data)
            data = {"alias": named[1].strip(), "source": named[2]} if named else {"source": data}
        if isinstance(data, dict) and isinstance(data.get("source"), str):
            source = data["source"].strip()
            alias = data.get("alias")
            return data | {
                "source": source,
                "alias": _default_alias(source) if alias is None else alias,
            }
        return data

    @field_validator("alias")
    @classmethod
    def _alias_names_a_folder(cls, alias: str) -> str:
        if not re.fullmatch(_ALIAS, alias):
            raise ValueError(
                f"alias '{alias}' cannot name a folder: use up to 64 letters, digits, '.', '_' and"
                " '-', with a letter or digit at each end"
            )
        return alias

    @model_validator(mode="after")
    def _options_suit_the_source(self) -> Self:
        kind, _ = parse_source(self.source)
        if kind == "trainable" and self.options():
            raise ValueError(
                f"'{self.source}' takes no {', '.join(self.options())}; its settings go under"
                f" training.{self.recipe}"
            )
        if self.preset is not None:
            if self.preset not in presets():
                raise ValueError(
                    f"unknown preset '{self.preset}'; {suggestion(self.preset, presets())}"
                )
            if kind not in ("folder", "hf"):
                raise ValueError("'preset' goes with a source that is a folder or hf:ORG/NAME")
        if self.revision is not None and kind in ("folder", "factory"):
            raise ValueError(f"'revision' is for models on the hub, and '{self.source}' is not one")
        return self

    @property
    def recipe(self) -> str | None:
        """Its key under `training`, if raysod trains it."""
        return TRAINABLE.get(self.source.lower())

    @property
    def trainable(self) -> bool:
        return self.recipe is not None

    @property
    def folder(self) -> Path | None:
        """The folder that `source` names, if it names one."""
        return as_path(self.source) if parse_source(self.source)[0] == "folder" else None

    def anchored(self, base: Path) -> Self:
        """The same encoder, with a relative folder taken from `base`."""
        if self.folder is None:
            return self
        return self.model_copy(update={"source": str(as_path(self.source, base).resolve())})

    def options(self) -> dict[str, Any]:
        """The keys, beyond source and alias, that were given a value."""
        return {
            name: getattr(self, name)
            for name in type(self).model_fields
            if name not in ("source", "alias") and getattr(self, name)
        }


class Recipe(Settings):
    """What the training of every encoder has. An example is a tile, or for tile2vec a triplet."""

    epochs: int = Field(ge=1, le=10_000)
    """Passes over the training slides."""
    examples_per_epoch: int | None = Field(default=None, ge=2)
    """A cap on an epoch, drawn afresh each time; by default all tiles, or half as many triplets."""
    batch_size: int = Field(ge=2, le=65_536)
    """Examples a step, over all workers together."""
    learning_rate: float = Field(gt=0, le=1)
    """AdamW's peak rate, reached after a twentieth of the steps; then it falls along a cosine."""
    weight_decay: float = Field(default=0.05, ge=0, le=1)
    """AdamW's decay, on matrices and filters only."""
    input_px: int = Field(default=224, ge=32, le=1024)
    """The side to which tiles are resized, in training and ever after."""


class Tile2VecTraining(Recipe):
    """A ResNet-18 that puts a tile nearer to its neighbour than to a distant tile."""

    epochs: int = Field(default=20, ge=1, le=10_000)
    """Passes over the training slides."""
    batch_size: int = Field(default=64, ge=2, le=65_536)
    """Triplets a step, over all workers together."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """AdamW's peak rate."""
    dimensions: int = Field(default=128, ge=2, le=4096)
    """Values in an embedding."""
    neighbourhood: int = Field(default=1, ge=1, le=16)
    """A neighbour is at most this many rows and columns away; every other tile is distant."""
    margin: float = Field(default=1.0, gt=0)
    """How much farther than the neighbour the distant tile should be."""
    norm_penalty: float = Field(default=0.01, ge=0)
    """The weight of the three embeddings' lengths in the loss."""


class VitTraining(Recipe):
    """A vision transformer that classifies tiles by their slide's label."""

    epochs: int = Field(default=30, ge=1, le=10_000)
    """Passes over the training slides."""
    batch_size: int = Field(default=128, ge=2, le=65_536)
    """Tiles a step, over all workers together."""
    learning_rate: float = Field(default=1e-4, gt=0, le=1)
    """AdamW's peak rate."""
    patch_px: int = Field(default=16, ge=2, le=128)
    """A patch's side."""
    width: int = Field(default=1024, ge=8, le=4096)
    """Values in a token, and so in an embedding."""
    depth: int = Field(default=6, ge=1, le=64)
    """Transformer blocks."""
    heads: int = Field(default=16, ge=1, le=64)
    """Attention heads."""
    mlp_width: int = Field(default=2048, ge=8, le=16_384)
    """Hidden units in each block's MLP."""

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.input_px % self.patch_px:
            raise ValueError(f"patch_px {self.patch_px} must divide input_px {self.input_px}")
        if self.width % self.heads:
            raise ValueError(f"heads {self.heads} must divide width {self.width}")
        return self


class SimclrTraining(Recipe):
    """A ResNet-18 that recognises two augmented views of one tile."""

    epochs: int = Field(default=100, ge=1, le=10_000)
    """Passes over the training slides."""
    batch_size: int = Field(default=256, ge=2, le=65_536)
    """Tiles a step, over all workers together; each is the others' negative."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """AdamW's peak rate."""
    temperature: float = Field(default=0.5, gt=0)
    """Cosine similarities are divided by this."""
    projection: int = Field(default=128, ge=2, le=4096)
    """The width of the head on which the loss is taken. The embedding is the 512 values before."""


class EncoderTraining(Settings):
    """The job key `training`. The defaults are the papers' sizes, and want a GPU."""

    tile2vec: Tile2VecTraining = Field(default_factory=Tile2VecTraining)
    """For the encoder `tile2vec`."""
    vit: VitTraining = Field(default_factory=VitTraining)
    """For the encoder `vit`."""
    simclr: SimclrTraining = Field(default_factory=SimclrTraining)
    """For the encoder `resnet18-simclr`."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Processes that share each batch; by default one for each GPU, or one that has every core."""
    checkpoint_every_s: float = Field(default=60, ge=0)
    """Seconds between checkpoints: the most work that a killed training loses."""


_DEMO = {"epochs": 4, "examples_per_epoch": 1024, "batch_size": 32, "learning_rate": 1e-3}
DEMO_TRAINING: dict[str, dict[str, Any]] = {
    "tile2vec": _DEMO | {"input_px": 32, "examples_per_epoch": 512},
    "vit": _DEMO | {"input_px": 64, "width": 96, "depth": 3, "heads": 3, "mlp_width": 192},
    "simclr": _DEMO | {"input_px": 32},
}
"""Sizes for the synthetic demo cohort."""
