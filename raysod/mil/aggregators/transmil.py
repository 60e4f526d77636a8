"""TransMIL (Shao et al. 2021): two Nyström attention layers around a positional convolution."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raysod.config.mil import MilSettings
from raysod.mil.aggregators.base import Aggregator, Output
from raysod.mil.layers import Dense

WIDTH, HEADS, LANDMARKS = 512, 8, 256
# With fewer tokens than this for each landmark, inverting their kernel is most of the work.
_TOKENS_A_LANDMARK = 16
_INVERSE_ITERATIONS = 6
_SCALE = (WIDTH // HEADS) ** -0.5


class TransMil(Aggregator):
    """Classifies a class token. An instance's score is the size of that token's last attention.

    The result depends on the order of the instances; a slide's tiles are sorted by y, then x.
    """

    def __init__(self, width: int, outputs: int, settings: MilSettings) -> None:
        super().__init__()
        self.project = Dense(width, WIDTH, settings.dropout)
        self.token = nn.Parameter(torch.randn(1, WIDTH))
        self.first, self.second = NystromLayer(), NystromLayer()
        self.position = PositionEncoder()
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, instances: Tensor) -> Output:
        count = len(instances)
        side = math.isqrt(count - 1) + 1
        tiles = self.project(instances)
        tokens = torch.cat([self.token.to(tiles.dtype), tiles, tiles[: side * side - count]])
        token, tiles = self.first(tokens).split([1, side * side])
        tokens = torch.cat([token, self.position(tiles, side)])
        # Only the class token is read from the last layer, so only its row is computed.
        logits = self.head(self.norm(self.second(tokens, rows=1)))
        return Output(logits, lambda: self.second.first_row(tokens)[1 : count + 1, None].abs())


class NystromLayer(nn.Module):
    """Residual self-attention through landmarks, the means of runs of tokens (Xiong et al. 2021).

    Attention is softmax(Q K̃ᵀ) · softmax(Q̃ K̃ᵀ)⁺ · softmax(Q̃ Kᵀ), where a tilde marks the landmarks.
    Multiplied from the right, nothing is ever tokens × tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, rows: int | None = None) -> Tensor:
        """(n, 512) to (n, 512), or to the first `rows` of that."""
        normed = self.norm(tokens)
        queries, keys, inverse = self._landmarks(normed)
        summary = F.scaled_dot_product_attention(
            queries, _heads(self.key(normed)), _heads(self.value(normed))
        )
        if rows is not None:
            tokens, normed = tokens[:rows], normed[:rows]
        mixed = F.scaled_dot_product_attention(_heads(self.query(normed)), keys, inverse @ summary)
        return tokens + self.out(mixed.transpose(1, 2).reshape(-1, WIDTH))

    def first_row(self, tokens: Tensor) -> Tensor:
        """The first token's attention to every token, averaged over the heads: (n,)."""
        normed = self.norm(tokens)
        queries, keys, inverse = self._landmarks(normed)
        to_landmarks = _kernel(_heads(self.query(normed[:1])), keys) @ inverse
        # A head at a time: all eight kernels of a large slide would be gigabytes.
        heads = zip(to_landmarks[0], queries[0], _heads(self.key(normed))[0], strict=True)
        return torch.cat([row @ _kernel(query, key) for row, query, key in heads]).mean(0)

    def _landmarks(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = min(LANDMARKS, math.ceil(len(normed) / _TOKENS_A_LANDMARK))
        column = normed.view(1, -1, 1, WIDTH).permute(0, 3, 1, 2)
        means = F.adaptive_avg_pool2d(column, (count, 1)).permute(0, 2, 3, 1).reshape(count, WIDTH)
        queries, keys = _heads(self.query(means)), _heads(self.key(means))
        # The iteration amplifies rounding, so it stays in the weights' own precision.
        with torch.autocast(normed.device.type, enabled=False):
            exact = self.key.weight.dtype
            inverse = pseudo_inverse(_kernel(queries[0].to(exact), keys[0].to(exact)))
        return queries, keys, inverse


class PositionEncoder(nn.Module):
    """Adds depthwise 7, 5 and 3 convolutions to tokens laid out as a square."""

    def __init__(self) -> None:
        super().__init__()
        self.wide, self.middle, self.narrow = (
            nn.Conv2d(WIDTH, WIDTH, size, groups=WIDTH) for size in (7, 5, 3)
        )

    def forward(self, tiles: Tensor, side: int) -> Tensor:
        # A sum of convolutions is one convolution with the sum of their kernels.
        kernel = (
            self.wide.weight
            + F.pad(self.middle.weight, [1] * 4)
            + F.pad(self.narrow.weight, [2] * 4)
        )
        bias = torch.stack([conv.get_parameter("bias") for conv in self.children()]).sum(0)
        square = tiles.view(1, side, side, WIDTH).permute(0, 3, 1, 2)
        encoded = _Depthwise.apply(square, kernel.to(tiles.dtype))
        return tiles + encoded.permute(0, 2, 3, 1).reshape(-1, WIDTH) + bias.to(tiles.dtype)


class _Depthwise(torch.autograd.Function):
    """A depthwise convolution whose gradients are forward convolutions too.

    On a CPU, torch's own gradient for a 7 × 7 kernel takes 10 to 40 times as long.
    """

    @staticmethod
    def forward(ctx: Any, square: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(square, kernel)
        return _convolve(square, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        square, kernel = ctx.saved_tensors
        to_kernel = _convolve(square, gradient.transpose(0, 1)).transpose(0, 1)
        return _convolve(gradient, kernel.flip(2, 3)), to_kernel


def _convolve(square: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(square, kernel, padding=3, groups=len(kernel))


def pseudo_inverse(kernel: Tensor, iterations: int = _INVERSE_ITERATIONS) -> Tensor:
    """Approach the Moore-Penrose inverse of matrices (heads, m, m) whose rows sum to 1."""
    inverse = kernel.mT / kernel.sum(1, keepdim=True).amax(2, keepdim=True)
    eye = torch.eye(kernel.shape[1], dtype=kernel.dtype, device=kernel.device)
    for _ in range(iterations):
        product = kernel @ inverse
        # Z ← Z (13 − P (15 − P (7 − P))) / 4, where P = A Z
        inner = torch.baddbmm(eye, product, 7 * eye - product, beta=15, alpha=-1)
        inverse = inverse @ torch.baddbmm(eye, product, inner, beta=13 / 4, alpha=-1 / 4)
    return inverse


def _heads(tokens: Tensor) -> Tensor:
    """(n, 512) to (1, 8, n, 64)."""
    return tokens.view(1, -1, HEADS, WIDTH // HEADS).transpose(1, 2)


def _kernel(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries * _SCALE @ keys.mT).softmax(-1)
