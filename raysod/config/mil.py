"""A multiple-instance model and how it is trained."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from raysod.config.base import Settings, suggestion

AggregatorName = Literal[
    "abmil",
    "gated-abmil",
    "dsmil",
    "transmil",
    "dtfd",
    "instance-net",
    "mi-net",
    "mi-net-ds",
    "mi-net-rc",
    "gnn-mil",
    "dp-minn",
    "nlmil",
    "anlmil",
]
AGGREGATOR_NAMES: tuple[str, ...] = get_args(AggregatorName)

BagKind = Literal["slides", "table", "images"]
"""What an instance is: a tile's embedding, a row of a table, or a 28 × 28 grey image."""

SIGNAL_SIDE = 4
"""CSC sees an embedding as channels of this many values a side."""

# These have first layers of their own, so they need an embedding only to feed CSC.
_SELF_EMBEDDING = {"transmil", "instance-net", "mi-net", "mi-net-ds", "mi-net-rc", "gnn-mil"}
_TRANSFORMER_RATE = 2e-4

DEFAULTS: dict[BagKind, dict[str, Any]] = {
    "slides": {
        "embedding": (128,),
        "dropout": 0.25,
        "noise": 0.5,
        "epochs": 20,
        "learning_rate": 5e-4,
        "weight_decay": 1e-4,
        "patience": 5,
        "members": 3,
    },
    "table": {
        "embedding": (256, 128, 64),
        "dropout": 0.0,
        "noise": 0.5,
        "epochs": 40,
        "learning_rate": 5e-4,
        "weight_decay": 5e-4,
        "patience": 0,
        "members": 5,
    },
    "images": {
        "embedding": (500,),
        "dropout": 0.25,
        "noise": 0.0,
        "epochs": 40,
        "learning_rate": 5e-4,
        "weight_decay": 1e-4,
        "patience": 0,
        "members": 1,
    },
}

Width = Annotated[int, Field(ge=1, le=8192)]


class MilSettings(Settings):
    """One method. A setting left at None takes the default for the kind of bag."""

    aggregator: AggregatorName = "gated-abmil"
    """How a bag's instances become one prediction."""
    embedding: tuple[Width, ...] | None = Field(None, max_length=16)
    """Widths of the layers that embed each instance, ahead of CSC and the aggregator."""
    attention_width: Width = 128
    """Width of the attention or query layer; TransMIL has its own."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Share of each embedding layer's units that a training step drops."""
    noise: float | None = Field(None, ge=0, le=10)
    """Gaussian noise added to each feature in training, in standard deviations of that feature."""
    shift: int = Field(2, ge=0, le=14)
    """Images: a training step moves its bag by up to this many pixels each way."""
    pseudo_bags: int = Field(4, ge=1, le=64)
    """DTFD-MIL: the random parts that a bag is split into."""
    edge_distance: float = Field(0.75, gt=0, le=100)
    """GNN-MIL: instances are joined when nearer than this share of the bag's typical distance."""

    csc: bool = False
    """Put convolutional sparse coding between the embedding and the aggregator."""
    atoms: int = Field(16, ge=1, le=256)
    """CSC: the number of 3 × 3 filters. The code has 16 values for each."""
    layers: int = Field(6, ge=1, le=64)
    """CSC: the unrolled iterations."""
    tied: bool = False
    """CSC: encode and decode with the same filters, so that the code still reconstructs."""

    epochs: int | None = Field(None, ge=1, le=10_000)
    """Passes over the training bags, along one cosine decay of the learning rate."""
    learning_rate: float | None = Field(None, gt=0, le=1)
    """Adam's rate in the first epoch."""
    weight_decay: float | None = Field(None, ge=0, le=1)
    """Adam's L2 penalty."""
    patience: int | None = Field(None, ge=0)
    """Keep the epoch of lowest validation loss, and stop after this many without a lower one.
    0 keeps the last epoch, and needs no validation bags."""
    balance: bool = True
    """Weigh each bag's loss so that every class counts equally."""
    members: int | None = Field(None, ge=1, le=100)
    """Networks trained from different seeds, whose predictions are averaged."""
    blend: bool | None = None
    """Tables: each member leaves out a fold of the training bags, which calibrates them and a set
    kernel that is averaged with them. By default on for a table with three members or more."""

    @field_validator("aggregator", mode="before")
    @classmethod
    def _known_aggregator(cls, name: Any) -> Any:
        # Case is never folded: the literature's mi-Net and MI-Net are two models.
        if name == "mi-Net":
            raise ValueError("mi-Net is called 'instance-net' here; 'mi-net' is MI-Net")
        if name not in AGGREGATOR_NAMES:
            hint = suggestion(str(name), AGGREGATOR_NAMES)
            raise ValueError(f"unknown aggregator '{name}'; {hint}")
        return name

    @model_validator(mode="after")
    def _embedding_suits_csc(self) -> Self:
        widths = self.embedding
        if self.csc and widths is not None and (not widths or widths[-1] % SIGNAL_SIDE**2):
            raise ValueError(
                f"csc needs an embedding whose last width is a multiple of {SIGNAL_SIDE**2}, "
                f"such as [128]; got {list(widths)}"
            )
        return self

    def changed(self, **changes: Any) -> Self:
        """A validated copy with other values."""
        return self.model_validate(self.model_dump() | changes)

    def resolved(self, kind: BagKind) -> Self:
        """A copy in which nothing is left at None."""
        defaults = dict(DEFAULTS[kind])
        if self.csc and kind == "images":
            defaults["embedding"] += (128,)
        if not self.csc and self.aggregator in _SELF_EMBEDDING:
            defaults["embedding"] = ()
        if self.aggregator == "transmil":
            defaults["learning_rate"] = _TRANSFORMER_RATE
        defaults["blend"] = kind == "table" and (self.members or defaults["members"]) >= 3
        return self.changed(**{k: v for k, v in defaults.items() if getattr(self, k) is None})
