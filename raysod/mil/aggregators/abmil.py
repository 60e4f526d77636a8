"""Attention-based MIL, plain and gated (Ilse et al. 2018)."""

from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import Aggregator, Output
from raysod.mil.layers import Attention


class Abmil(Aggregator):
    """Classifies the attention-weighted mean. An instance's score is its weight."""

    gated = False

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.attention = Attention(width, settings.attention_width, self.gated)
        self.head = nn.Linear(width, outputs)

    def forward(self, instances: Tensor) -> Output:
        weights = self.attention(instances).softmax(1)
        return Output(self.head(weights @ instances), lambda: weights.T)


class GatedAbmil(Abmil):
    gated = True
