"""timm's models, which include most pathology foundation models."""

from typing import Any

import timm
from torch import Tensor, nn

from raysod.config.encoders import Pooling
from raysod.encoders.backbones.loading import Uninitialised
from raysod.encoders.backbones.pooling import pool
from raysod.encoders.card import EncoderCard
from raysod.encoders.sources import local_folder


class TimmBackbone(nn.Module):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = self.model.forward_features(pixels)
        if self.pooling == "model":
            features = self.model.forward_head(features, pre_logits=True)
        elif getattr(self.model, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        return pool(features, self.pooling, getattr(self.model, "num_prefix_tokens", 0))


def load(card: EncoderCard) -> nn.Module:
    weights = local_folder(card.location) / card.location.weights[0]
    with Uninitialised():
        return build(card, pretrained=True, pretrained_cfg_overlay={"file": str(weights)})


def build(card: EncoderCard, **loading: Any) -> nn.Module:
    pretrained_cfg = {"architecture": card.architecture, **card.config["pretrained_cfg"]}
    saved = dict(card.config["model_args"])
    # A model that is built for one size is built for ours; timm resamples its position embedding.
    if pretrained_cfg.get("fixed_input_size") or "img_size" in saved:
        saved["img_size"] = card.preprocessing.input_px
    arguments = saved | card.arguments
    if isinstance(arguments.get("mlp_layer"), str):
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    # The configuration names no classifier, so timm loads every tensor strictly. Told to drop the
    # classifier, it would also pass over any other tensor that the network has no place for.
    model = timm.create_model(
        card.architecture, pretrained_cfg=pretrained_cfg, **loading, **arguments
    )
    return TimmBackbone(model, card.pooling)
