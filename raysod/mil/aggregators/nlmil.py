"""Non-local pooling: self-attention among the instances, in full or through a few anchors."""

from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import QUADRATIC_LIMIT, Aggregator, Output

_ANCHORS = 8


class NlMil(Aggregator):
    """One residual non-local block, then the mean. An instance's score is the attention it gets."""

    max_instances: int | None = QUADRATIC_LIMIT

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.query = nn.Linear(width, settings.attention_width)
        self.key = nn.Linear(width, settings.attention_width, bias=False)
        self.value = nn.Linear(width, width)
        self.head = nn.Linear(width, outputs)

    def forward(self, instances: Tensor) -> Output:
        # Values are linear, so the mean of the block's outputs needs only the mean attention.
        received = self._received(instances)
        pooled = instances.mean(0, keepdim=True) + self.value(received @ instances)
        return Output(self.head(pooled), lambda: received.T)

    def _attend(self, instances: Tensor, sources: Tensor) -> Tensor:
        """The instances' mean attention to each source: (1, sources)."""
        keys = self.key(sources) * self.key.out_features**-0.5
        return (self.query(instances) @ keys.T).softmax(1).mean(0, keepdim=True)

    def _received(self, instances: Tensor) -> Tensor:
        return self._attend(instances, instances)


class AnlMil(NlMil):
    """The asymmetric block, whose keys and values are pooled first.

    A bag has no layout to pool over, so the anchors are learned weighted means of the instances.
    """

    max_instances = None

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__(width, outputs, settings)
        self.anchors = nn.Linear(width, _ANCHORS, bias=False)

    def _received(self, instances: Tensor) -> Tensor:
        pooling = self.anchors(instances).T.softmax(1)
        return self._attend(instances, pooling @ instances) @ pooling
