"""Models saved by transformers: image backbones, and CLIP-like pairs of towers."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from raysod.config.encoders import Pooling
from raysod.encoders.backbones.pooling import pool
from raysod.encoders.card import EncoderCard
from raysod.encoders.sources import local_folder
from raysod.errors import InputError


class TransformersBackbone(nn.Module):
    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        embeddings = getattr(getattr(model, "vision_model", model), "embeddings", None)
        special = ("cls_token", "class_embedding", "distillation_token")
        self.prefix_tokens = sum(hasattr(embeddings, name) for name in special)
        self.prefix_tokens += getattr(model.config, "num_register_tokens", 0)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        if isinstance(output, Tensor):
            return pool(output, self.pooling, self.prefix_tokens)
        if self.pooling == "model" and getattr(output, "pooler_output", None) is not None:
            return pool(output.pooler_output, "model", self.prefix_tokens)
        pooling = "cls" if self.pooling == "model" and self.prefix_tokens else self.pooling
        return pool(output.last_hidden_state, pooling, self.prefix_tokens)


def load(card: EncoderCard) -> nn.Module:
    model = _whole_model(card)
    if hasattr(model, "text_model"):
        del model.text_model
    return TransformersBackbone(model, card.pooling)


def embed_text(card: EncoderCard, texts: list[str]) -> tuple[Tensor, float]:
    """Embeddings [len(texts), D], and the factor that turns cosines into logits."""
    model = _whole_model(card)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        local_folder(card.location), trust_remote_code=card.trust_remote_code
    )
    # SigLIP reads its last position, so it needs the full length; the others ignore the padding.
    length = min(model.config.text_config.max_position_embeddings, tokenizer.model_max_length)
    tokens = tokenizer(
        texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )
    return model.get_text_features(**tokens).pooler_output, float(model.logit_scale.exp())


def _whole_model(card: EncoderCard) -> Any:
    # The report that it would print is read below instead.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModel.from_pretrained(
        local_folder(card.location),
        dtype=torch.float32,
        trust_remote_code=card.trust_remote_code,
        output_loading_info=True,
        **card.arguments,
    )
    # transformers fills what a checkpoint lacks with random numbers.
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("mask_token"))
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler = None
    elif missing:
        raise InputError(f"its checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    return model
