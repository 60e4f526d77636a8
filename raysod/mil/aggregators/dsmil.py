"""Dual-stream MIL (Li et al. 2021)."""

import torch
from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import Aggregator, Output


class Dsmil(Aggregator):
    """One head is each class's top instance; the other attends to the instances that resemble it.

    An instance's score is that attention.
    """

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.scorer = nn.Linear(width, outputs)
        self.query = nn.Linear(width, settings.attention_width)
        self.head = nn.Linear(outputs * width, outputs)

    def forward(self, instances: Tensor) -> Output:
        with torch.no_grad():
            top = self.scorer(instances).argmax(0)
        critical = instances[top]
        # (W x + b) · q = x · (Wᵀ q) + a constant that the softmax ignores, so only the critical
        # instances' queries are ever computed.
        probes = self.query(critical) @ self.query.weight * self.query.out_features**-0.5
        weights = (instances @ probes.T).T.softmax(1)
        bag = self.head((weights @ instances).view(1, -1))
        return Output(torch.cat([bag, self.scorer(critical).diagonal()[None]]), lambda: weights.T)
