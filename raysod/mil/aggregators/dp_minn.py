"""MIL with dynamic pooling (Yan et al. 2018)."""

from torch import Tensor, nn

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import Aggregator, Output

_CAPSULE, _ROUNDS = 64, 3
_PRESENT, _ABSENT = 0.9, 0.1


class DpMinn(Aggregator):
    """Routing by agreement; a class's score is the length of its squashed pooled vector.

    An instance's score is its last routing weight.
    """

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.votes = nn.Linear(width, outputs * _CAPSULE)

    def forward(self, instances: Tensor) -> Output:
        votes = self.votes(instances).view(len(instances), -1, _CAPSULE).transpose(0, 1)
        agreement = votes.new_zeros(len(votes), 1, len(instances))
        pooled = votes.mean(1, keepdim=True)
        for _ in range(_ROUNDS - 1):
            length = pooled.norm(dim=2, keepdim=True)
            agreement = agreement + (pooled * (length / (1 + length.square()))) @ votes.mT
            weights = agreement.softmax(2)
            pooled = weights @ votes
        # The squashed length is |v|² / (1 + |v|²), whose logit is log |v|².
        logits = pooled.square().sum(2).clamp_min(1e-12).log().T
        return Output(logits, lambda: weights[:, 0].T)

    def loss(self, logits: Tensor, label: int) -> Tensor:
        """The margin loss."""
        lengths = logits[0].sigmoid()
        shortfall = lengths - _ABSENT
        if label or len(lengths) > 1:
            own = min(label, len(lengths) - 1)
            shortfall[own] = _PRESENT - lengths[own]
        return shortfall.relu().square().sum()
