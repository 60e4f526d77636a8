"""The contract that every aggregator keeps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

QUADRATIC_LIMIT = 10_000
"""Instances a bag, for aggregators that compare every pair: one such matrix is then 400 MB."""


class Output(NamedTuple):
    logits: Tensor
    """(heads, outputs): one row for each classifier that the aggregator has."""
    scores: Callable[[], Tensor]
    """Gives a score for each instance, never negative: (n, outputs), or (n, 1) if the classes
    share it. It is a function because training never needs it."""


class Aggregator(nn.Module):
    """Built as `Aggregator(width, outputs, settings)`; maps instances (n, width) to an `Output`.

    Two classes have one output, the second class's logit, so that a maximum over instances means
    "any instance is positive". More classes have one output each.
    """

    max_instances: int | None = None

    def forward(self, instances: Tensor) -> Output:
        raise NotImplementedError

    def loss(self, logits: Tensor, label: int) -> Tensor:
        """Cross-entropy, with every head counting equally."""
        if logits.shape[1] == 1:
            return F.softplus(-logits if label else logits).mean()
        return -logits.log_softmax(1)[:, label].mean()

    def probabilities(self, logits: Tensor) -> Tensor:
        """(classes,), averaged over the heads."""
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return logits.softmax(1).mean(0)


def confidence(logits: Tensor) -> Tensor:
    """Logits (n, outputs) as probabilities of the same shape."""
    return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
