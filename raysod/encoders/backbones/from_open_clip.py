"""open_clip's models. A plain ViT tower, the usual kind, loads without importing open_clip."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from raysod.encoders.backbones.loading import Uninitialised
from raysod.encoders.backbones.pooling import pool
from raysod.encoders.card import EncoderCard
from raysod.encoders.formats import OPEN_CLIP_CONFIG
from raysod.encoders.sources import local_folder
from raysod.encoders.vit import VisionTransformer
from raysod.errors import InputError
from raysod.files import write_json

_PLAIN_DEFAULTS = {
    "image_size": 224,
    "patch_size": 16,
    "width": 768,
    "layers": 12,
    "head_width": 64,
    "mlp_ratio": 4.0,
}
_QUICK_GELU = 1.702
_OUR_NAMES = {
    "conv1.": "patches.",
    "class_embedding": "class_token",
    "positional_embedding": "positions",
    "ln_pre.": "first_norm.",
    "transformer.resblocks.": "blocks.",
    "ln_1.": "norm1.",
    "attn.in_proj_": "qkv.",
    "attn.out_proj.": "merge.",
    "ln_2.": "norm2.",
    "mlp.c_fc.": "expand.",
    "mlp.c_proj.": "contract.",
    "ln_post.": "last_norm.",
}


class PlainTower(VisionTransformer):
    def __init__(self, config: dict[str, Any], card: EncoderCard) -> None:
        sizes: dict[str, Any] = _PLAIN_DEFAULTS | config["vision_cfg"]
        width = sizes["width"]
        super().__init__(
            input_px=sizes["image_size"],
            patch_px=sizes["patch_size"],
            width=width,
            depth=sizes["layers"],
            heads=width // sizes["head_width"],
            mlp_width=int(width * sizes["mlp_ratio"]),
            activation=nn.SiLU(inplace=True) if config.get("quick_gelu") else nn.GELU(),
            patch_bias=False,
        )
        self.proj = nn.Parameter(torch.empty(width, config["embed_dim"]))
        self.pooling = card.pooling

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        tokens = self.tokens(pixels, class_only=self.pooling in ("model", "cls"))
        if self.pooling == "model":
            return {"embedding": tokens[:, 0] @ self.proj}
        return pool(tokens, self.pooling, prefix_tokens=1)


class AnyTower(nn.Module):
    def __init__(self, visual: nn.Module) -> None:
        super().__init__()
        self.visual = visual

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        output = self.visual(pixels)
        # Towers that also feed a captioner give their tokens second.
        return pool(output[0] if isinstance(output, tuple) else output, "model", prefix_tokens=0)


def load(card: EncoderCard) -> nn.Module:
    config, weights = card.config | card.arguments, _weights(card)
    vision = config["vision_cfg"]
    plain = (
        weights.suffix == ".safetensors"
        and vision.keys() <= _PLAIN_DEFAULTS.keys()
        and not any(isinstance(size, list) for size in vision.values())
        and vision.get("image_size", 224) == card.preprocessing.input_px
    )
    if not plain:
        if card.pooling != "model":
            raise InputError("this open_clip model has only its own pooling; remove 'pooling'")
        return AnyTower(_whole_model(card).visual)
    with Uninitialised():
        tower = PlainTower(config, card)
    theirs = re.compile("|".join(map(re.escape, _OUR_NAMES)))
    with safe_open(weights, "pt") as file:
        state = {
            theirs.sub(lambda part: _OUR_NAMES[part[0]], name.removeprefix("visual.")): (
                file.get_tensor(name).float()
            )
            for name in file.offset_keys()
            if name.startswith("visual.")
        }
    tower.load_state_dict(state, assign=True)
    if config.get("quick_gelu"):
        # QuickGELU is silu(a·x) / a. With a moved into the weights, it is one pass and not three.
        for name, values in tower.state_dict().items():
            if ".expand." in name:
                values *= _QUICK_GELU
            elif name.endswith(".contract.weight"):
                values /= _QUICK_GELU
    return tower


def embed_text(card: EncoderCard, texts: list[str]) -> tuple[Tensor, float]:
    """Embeddings [len(texts), D], and the factor that turns cosines into logits."""
    model, tokenizer = _whole_model(card), _tokenizer(card.config | card.arguments)
    return model.eval().encode_text(tokenizer(texts)), float(model.logit_scale.exp())


def _weights(card: EncoderCard) -> Path:
    return local_folder(card.location) / card.location.weights[0]


def _whole_model(card: EncoderCard) -> Any:
    import open_clip

    # open_clip takes a configuration only by name or from a folder.
    with TemporaryDirectory() as folder:
        weights = _weights(card)
        write_json(Path(folder, OPEN_CLIP_CONFIG), {"model_cfg": card.config | card.arguments})
        Path(folder, weights.name).symlink_to(weights)
        with Uninitialised():
            return open_clip.create_model(
                f"local-dir:{folder}",
                force_image_size=card.preprocessing.input_px,
                require_pretrained=True,
            )


def _tokenizer(config: dict[str, Any]) -> Any:
    from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

    text = config.get("text_cfg", {})
    options = {"context_length": text.get("context_length", 77), **text.get("tokenizer_kwargs", {})}
    if name := text.get("hf_tokenizer_name"):
        return HFTokenizer(name, **options | {"trust_remote_code": False})
    return SimpleTokenizer(**options)
