"""One network: standardisation, an embedding, CSC if asked for, and an aggregator."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from raysod.config.mil import MilSettings
from raysod.errors import InputError
from raysod.mil.aggregators.abmil import Abmil, GatedAbmil
from raysod.mil.aggregators.base import Aggregator, Output
from raysod.mil.aggregators.dp_minn import DpMinn
from raysod.mil.aggregators.dsmil import Dsmil
from raysod.mil.aggregators.dtfd import Dtfd
from raysod.mil.aggregators.gnn_mil import GnnMil
from raysod.mil.aggregators.mi_net import InstanceNet, MiNet, ResidualMiNet, SupervisedMiNet
from raysod.mil.aggregators.nlmil import AnlMil, NlMil
from raysod.mil.aggregators.transmil import TransMil
from raysod.mil.csc import SparseCoder
from raysod.mil.layers import dense_stack

AGGREGATORS: dict[str, type[Aggregator]] = {
    "abmil": Abmil,
    "gated-abmil": GatedAbmil,
    "dsmil": Dsmil,
    "transmil": TransMil,
    "dtfd": Dtfd,
    "instance-net": InstanceNet,
    "mi-net": MiNet,
    "mi-net-ds": SupervisedMiNet,
    "mi-net-rc": ResidualMiNet,
    "gnn-mil": GnnMil,
    "dp-minn": DpMinn,
    "nlmil": NlMil,
    "anlmil": AnlMil,
}
_NOISE_ROWS = 2048
"""A larger bag repeats its noise: drawing it all would take a quarter of the step."""


def check_bag_size(aggregator: str, instances: int, bag: str = "a bag") -> None:
    limit = AGGREGATORS[aggregator].max_instances
    if limit is not None and instances > limit:
        raise InputError(
            f"{bag} has {instances:,} instances, but {aggregator} compares every pair and takes at "
            f"most {limit:,}; use gated-abmil, dsmil, transmil or dtfd, which have no limit"
        )


class Network(nn.Module):
    """Maps a bag, (n, features) or (n, height, width), to an `Output`. `settings` are resolved."""

    mean: Tensor
    deviation: Tensor
    stem: nn.Module | None

    def __init__(self, settings: MilSettings, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.settings, self.shape = settings, shape
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.ones(shape))
        self.stem, width = _convolutions(*shape) if len(shape) == 2 else (None, shape[0])
        widths = [width, *(settings.embedding or ())]
        self.embedding = dense_stack(widths, settings.dropout)
        width, self.coder = widths[-1], None
        if settings.csc:
            self.coder = SparseCoder(width, settings.atoms, settings.layers, settings.tied)
            width = self.coder.code_width
        build: Callable[..., Aggregator] = AGGREGATORS[settings.aggregator]
        self.aggregator = build(width, 1 if classes == 2 else classes, settings)

    def forward(self, bag: Tensor) -> Output:
        check_bag_size(self.settings.aggregator, len(bag))
        instances = (bag - self.mean).div_(self.deviation)
        if self.training and self.settings.noise:
            noise = torch.randn_like(instances[:_NOISE_ROWS])
            for block in instances.split(_NOISE_ROWS):
                block.add_(noise[: len(block)], alpha=self.settings.noise)
        if self.stem is not None:
            if self.training and (reach := self.settings.shift):
                instances = instances.roll(torch.randint(-reach, reach + 1, (2,)).tolist(), (1, 2))
            instances = self.stem(instances[:, None])
        instances = self.embedding(instances)
        if self.coder is not None:
            instances = self.coder(instances)
        return self.aggregator(instances)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def flops(self, instances: int) -> int:
        """Operations in the products and convolutions that classify one bag of this size."""
        noise = torch.randn(instances, *self.shape, generator=torch.Generator().manual_seed(0))
        bag = self.mean + self.deviation * noise.to(self.mean.device)
        # The counter does not see inside the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.eval()(bag)
        return counter.get_total_flops()


def _convolutions(height: int, width: int) -> tuple[nn.Module, int]:
    """LeNet's two stages, and how many values they give."""
    stages = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU())
        for inputs, outputs in ((1, 20), (20, 50))
    ]
    rows, cols = (((side - 4) // 2 - 4) // 2 for side in (height, width))
    return nn.Sequential(*stages, nn.Flatten()), 50 * rows * cols
