"""MIL with a graph network and differentiable pooling (Tu et al. 2019)."""

import torch
from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import QUADRATIC_LIMIT, Aggregator, Output
from raysod.mil.layers import Dense

_WIDTH, _CLUSTERS = 128, 2


class GnnMil(Aggregator):
    """Near instances share an edge; the graph is softly pooled to two nodes and convolved again.

    An instance's score is its weight in the pooled nodes.
    """

    max_instances = QUADRATIC_LIMIT

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.edge_distance = settings.edge_distance
        self.embed = Dense(2 * width, _WIDTH, settings.dropout)
        self.assign = nn.Linear(_WIDTH, _CLUSTERS)
        self.coarse = Dense(2 * _WIDTH, _WIDTH, settings.dropout)
        self.head = nn.Sequential(Dense(_WIDTH, _WIDTH // 2), nn.Linear(_WIDTH // 2, outputs))

    def forward(self, instances: Tensor) -> Output:
        edges = self._edges(instances.detach())
        nodes = self.embed(torch.cat([instances, edges @ instances], 1))
        # Normalised over the instances, so that a pooled node does not grow with the bag.
        members = self.assign(nodes).T.softmax(1)
        clusters = members @ nodes
        links = members @ edges @ members.T
        neighbours = (links / links.sum(1, keepdim=True).clamp_min(1e-12)) @ clusters
        pooled = self.coarse(torch.cat([clusters, neighbours], 1)).amax(0, keepdim=True)
        return Output(self.head(pooled), lambda: members.mean(0)[:, None])

    def _edges(self, instances: Tensor) -> Tensor:
        """(n, n), each row the mean over an instance's neighbours and itself."""
        centred = instances - instances.mean(0)
        lengths = centred.square().sum(1)
        squared = torch.addmm(lengths, centred, centred.T, alpha=-2).add_(lengths[:, None])
        near = squared <= self.edge_distance**2 * 2 * lengths.mean()
        edges = near.fill_diagonal_(True).to(instances.dtype)
        return edges.div_(edges.sum(1, keepdim=True))
