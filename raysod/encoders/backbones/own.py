"""The networks that raysod trains."""

from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn, stack

from raysod.encoders.backbones.loading import Uninitialised, seeded
from raysod.encoders.card import EncoderCard
from raysod.encoders.sources import local_folder
from raysod.encoders.vit import VisionTransformer

RESNET_WIDTH = 512


class ResNet18(nn.Module):
    """To `dimensions` values, or with none to the pooled 512."""

    def __init__(self, dimensions: int | None) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.resnet = resnet18(zero_init_residual=True)
        self.resnet.fc = nn.Linear(RESNET_WIDTH, dimensions) if dimensions else nn.Identity()

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"embedding": self.resnet(pixels)}


class TileClassifier(VisionTransformer):
    """The embedding is the mean of all tokens, and `head` takes it to one logit a class."""

    def __init__(self, settings: dict[str, Any], classes: int) -> None:
        names = ("input_px", "patch_px", "width", "depth", "heads", "mlp_width")
        sizes = {name: settings[name] for name in names}
        super().__init__(**sizes, activation=nn.GELU(), patch_bias=True)
        self.head = nn.Linear(settings["width"], classes)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        if self.training:
            return {"embedding": self.tokens(pixels).float().mean(1)}
        attention: list[Tensor] = []
        embedding = self.tokens(pixels, attention=attention).float().mean(1)
        return {"embedding": embedding, "attention": stack(attention).mean(0)}


def build(recipe: str, settings: dict[str, Any], classes: int, seed: int = 0) -> nn.Module:
    """The network with the weights from which its training begins."""
    with seeded(seed):
        if recipe == "vit":
            return TileClassifier(settings, classes)
        return ResNet18(settings["dimensions"] if recipe == "tile2vec" else None)


def load(card: EncoderCard) -> nn.Module:
    with Uninitialised():
        model = build(card.architecture, card.config["settings"], len(card.config["classes"]))
    state = load_file(local_folder(card.location) / card.location.weights[0])
    model.load_state_dict(state, assign=True)
    return model
