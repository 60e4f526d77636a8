"""Pieces that the embedding and several aggregators are built from."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


class Dense(nn.Linear):
    """A linear layer, ReLU and dropout."""

    def __init__(self, width_in: int, width_out: int, dropout: float | None = None) -> None:
        super().__init__(width_in, width_out)
        self.dropout = dropout

    def forward(self, input: Tensor) -> Tensor:
        hidden = super().forward(input).relu_()
        return F.dropout(hidden, self.dropout) if self.training and self.dropout else hidden


def dense_stack(widths: Sequence[int], dropout: float | None) -> nn.Sequential:
    """Layers from `widths[0]` to `widths[-1]`."""
    return nn.Sequential(*(Dense(a, b, dropout) for a, b in pairwise(widths)))


class Attention(nn.Module):
    """Maps instances (n, width) to attention logits (1, n): tanh, or tanh × sigmoid if gated."""

    def __init__(self, width: int, hidden: int, gated: bool) -> None:
        super().__init__()
        self.content = nn.Linear(width, hidden)
        self.gate = nn.Linear(width, hidden) if gated else None
        self.score = nn.Linear(hidden, 1, bias=False)

    def forward(self, instances: Tensor) -> Tensor:
        hidden = self.content(instances).tanh_()
        if self.gate is not None:
            hidden = hidden * self.gate(instances).sigmoid_()
        return self.score(hidden).T
