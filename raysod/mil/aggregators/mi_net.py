"""The four max-pooling networks of Wang et al. 2018: mi-Net, MI-Net, and MI-Net with DS or RC."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import Aggregator, Output, confidence
from raysod.mil.layers import dense_stack

_WIDTHS = (256, 128, 64)


class MiNet(Aggregator):
    """MI-Net: classifies the maximum of each feature. An instance is scored as a bag of one."""

    widths = _WIDTHS

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.layers = dense_stack([width, *self.widths], settings.dropout)
        self.head = nn.Linear(self.widths[-1], outputs)

    def forward(self, instances: Tensor) -> Output:
        hidden = self.layers(instances)
        return Output(self.head(_pool(hidden)), lambda: confidence(self.head(hidden)))


class InstanceNet(MiNet):
    """mi-Net: classifies every instance, and takes the maximum."""

    def forward(self, instances: Tensor) -> Output:
        logits = self.head(self.layers(instances))
        return Output(_pool(logits), lambda: confidence(logits))


class ResidualMiNet(MiNet):
    """MI-Net with residual connections: the pooled features of three equal layers are summed."""

    widths = (128, 128, 128)

    def forward(self, instances: Tensor) -> Output:
        hidden = torch.stack(_every_layer(self.layers, instances), 1)
        return Output(self.head(_pool(hidden).sum(1)), lambda: confidence(self.head(hidden.sum(1))))


class SupervisedMiNet(Aggregator):
    """MI-Net with deep supervision: a head on the pooled features of every layer."""

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.layers = dense_stack([width, *_WIDTHS], settings.dropout)
        self.heads = nn.ModuleList(nn.Linear(hidden, outputs) for hidden in _WIDTHS)

    def forward(self, instances: Tensor) -> Output:
        levels = list(zip(self.heads, _every_layer(self.layers, instances), strict=True))
        return Output(
            torch.cat([head(_pool(hidden)) for head, hidden in levels]),
            lambda: torch.stack([confidence(head(hidden)) for head, hidden in levels]).mean(0),
        )


def _every_layer(layers: nn.Sequential, instances: Tensor) -> list[Tensor]:
    return list(accumulate(layers, lambda hidden, layer: layer(hidden), initial=instances))[1:]


def _pool(hidden: Tensor) -> Tensor:
    return hidden.amax(0, keepdim=True)
