"""A network with its optimiser, held in a few flat buffers."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from raysod.mil.network import Network
from raysod.mil.runtime import Runtime


class Learner:
    """Takes Adam steps, one bag a worker.

    The parameters are views of one buffer and so are their gradients. A step is then one fused
    kernel and at most one all-reduce, and a worker with no bag left can join it with zeros.
    """

    def __init__(self, network: Network, runtime: Runtime) -> None:
        self.network, self.runtime = network.to(runtime.device), runtime
        parameters = list(network.parameters())
        self.weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self.gradient = torch.zeros_like(self.weights)
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, weights, gradient in zip(
            parameters, self.weights.split(sizes), self.gradient.split(sizes), strict=True
        ):
            parameter.data = weights.view_as(parameter)
            parameter.grad = gradient.view_as(parameter)
        self.state = {
            "weights": self.weights,
            "best": self.weights.clone(),
            "mean": torch.zeros_like(self.weights),
            "variance": torch.zeros_like(self.weights),
            "steps": self.weights.new_zeros(()),
        }
        """All that a checkpoint must hold."""

    def accumulate(self, bag: Tensor, label: int, weight: float) -> Tensor:
        """Add the gradient of one bag's weighted loss, and return that loss."""
        with self.runtime.autocast(len(bag)):
            logits = self.network(bag).logits
        loss = self.network.aggregator.loss(logits.float(), label) * weight
        loss.backward()
        return loss.detach()

    def step(self, rate: float) -> None:
        adam(
            [self.weights],
            [self.runtime.total(self.gradient)],
            [self.state["mean"]],
            [self.state["variance"]],
            [],
            [self.state["steps"]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self.network.settings.weight_decay or 0.0,
            eps=1e-8,
            maximize=False,
        )
        self.gradient.zero_()
