"""Probability maps from stored embeddings. Using a head needs only numpy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from raysod.cohort.classes import label_key
from raysod.config.base import suggestion
from raysod.encoders.card import EncoderCard
from raysod.encoders.sources import local_folder
from raysod.errors import InputError


@dataclass(frozen=True, eq=False)
class ProbabilityHead:
    """A softmax over `weight` [C, D] and `bias` [C], of which one class is kept."""

    weight: NDArray[np.float32]
    bias: NDArray[np.float32]
    positive: int
    unit_length: bool

    def probabilities(self, embedding: NDArray) -> NDArray[np.float32]:
        """[N, D] to the positive class's probability, [N]."""
        embedding = np.asarray(embedding, dtype=np.float32)
        logits = (embedding @ self.weight.T).astype(np.float64)
        if self.unit_length:
            lengths = np.sqrt(np.einsum("nd,nd->n", embedding, embedding))
            logits /= np.maximum(lengths, 1e-12)[:, None]
        logits += self.bias
        log_total = np.logaddexp.reduce(logits, axis=1)
        return np.exp(logits[:, self.positive] - log_total).astype(np.float32)


def probability_head(
    card: EncoderCard, prompts: tuple[str, str] | None, positive: str
) -> ProbabilityHead:
    """A trained ViT's classifier for class `positive`, or a CLIP's (negative, positive) prompts."""
    if "probability" not in card.baselines:
        raise InputError(f"encoder '{card.alias}' has neither a classifier nor a text tower")
    if card.library == "raysod":
        return _classifier(card, positive)
    if prompts is None:
        raise InputError(f"the probability map of encoder '{card.alias}' needs `prompts`")
    return _zero_shot(card, prompts)


def _classifier(card: EncoderCard, positive: str) -> ProbabilityHead:
    classes = card.config["classes"]
    keys = [label_key(label) for label in classes]
    wanted = label_key(positive)
    if wanted not in keys:
        raise InputError(
            f"encoder '{card.alias}' was trained without a class '{positive}';"
            f" {suggestion(positive, classes)}"
        )
    with safe_open(local_folder(card.location) / card.location.weights[0], "numpy") as file:
        weight, bias = file.get_tensor("head.weight"), file.get_tensor("head.bias")
    return ProbabilityHead(weight, bias, keys.index(wanted), unit_length=False)


def _zero_shot(card: EncoderCard, prompts: tuple[str, str]) -> ProbabilityHead:
    import torch

    from raysod.encoders.backbones.loading import explained, library_module

    with explained(card), torch.no_grad():
        text, scale = library_module(card).embed_text(card, list(prompts))
        weight = scale * torch.nn.functional.normalize(text.float(), dim=1)
    return ProbabilityHead(weight.numpy(), np.zeros(2, np.float32), 1, unit_length=True)
