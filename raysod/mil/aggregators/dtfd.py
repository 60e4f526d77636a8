"""Double-tier feature distillation with maximum selection, DTFD-MIL MaxS (Zhang et al. 2022)."""

import torch
from torch import Tensor

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.abmil import GatedAbmil
from raysod.mil.aggregators.base import Aggregator, Output


class Dtfd(Aggregator):
    """Tier 1 classifies random pseudo-bags; tier 2 sees only the top instance of each.

    The first row of the logits is tier 2's, and it alone predicts. An instance's score is
    tier 1's attention over the whole bag, which does not depend on the split.
    """

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.pseudo_bags = settings.pseudo_bags
        self.first = GatedAbmil(width, outputs, settings)
        self.second = GatedAbmil(width, outputs, settings)

    def forward(self, instances: Tensor) -> Output:
        count = len(instances)
        parts = min(self.pseudo_bags, count)
        # A fixed split outside training, so that a slide always gets the same prediction.
        generator = None if self.training else torch.Generator().manual_seed(0)
        part = torch.randperm(count, generator=generator) % parts
        outside = (part != torch.arange(parts)[:, None]).to(instances.device)

        attention = self.first.attention(instances)
        weights = attention.masked_fill(outside, -torch.inf).softmax(1)
        first = self.first.head(weights @ instances)
        with torch.no_grad():
            # What each instance adds to its pseudo-bag's logits: the paper's Grad-CAM, exactly.
            evidence = weights.sum(0)[:, None] * (instances @ self.first.head.weight.T)
            if evidence.shape[1] > 1:
                evidence = evidence.float().log_softmax(1).amax(1, keepdim=True)
            top = evidence.T.masked_fill(outside, -torch.inf).argmax(1)
        second = self.second(instances.detach()[top]).logits
        return Output(torch.cat([second, first]), lambda: attention.softmax(1).T)

    def loss(self, logits: Tensor, label: int) -> Tensor:
        return super().loss(logits[:1], label) + super().loss(logits[1:], label)

    def probabilities(self, logits: Tensor) -> Tensor:
        return super().probabilities(logits[:1])
