"""Convolutional sparse coding of each instance's embedding, by unrolled accelerated ISTA."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.linalg import vector_norm
from torch.nn import functional as F

from raysod.config.mil import SIGNAL_SIDE
from raysod.errors import RaysodError

_CELLS, _KERNEL = SIGNAL_SIDE**2, 3
_MAX_HALVINGS = 30
# Left free, training drives the penalty to nothing and the code stops being sparse.
_LEAST_SHARE, _GREATEST_SHARE = 0.1, 0.5


class DivergedError(RaysodError):
    def __init__(self, message: str = "training diverged; lower learning_rate") -> None:
        super().__init__(message)


class Coding(NamedTuple):
    code: Tensor
    """(instances, 16 × atoms)"""
    penalty: float
    """The bag's λ."""
    steps: list[float]
    """The step that each layer took, after backtracking."""


class SparseCoder(nn.Module):
    """Maps embeddings (instances, width) to sparse codes (instances, 16 × atoms).

    An embedding is read as width / 16 channels of 4 × 4. At that size a zero-padded convolution
    is quickest as one product with its Toeplitz matrix, which `matrices` builds from the filters.
    """

    taps: Tensor

    def __init__(self, width: int, atoms: int = 16, layers: int = 6, tied: bool = False) -> None:
        super().__init__()
        self.code_width = atoms * _CELLS
        self.register_buffer("taps", _taps(), persistent=False)
        filters = torch.randn(atoms, width // _CELLS, _KERNEL, _KERNEL)
        filters /= torch.linalg.matrix_norm(self._toeplitz(filters), ord=2)
        self.encoder = nn.Parameter(filters)
        self.decoder = None if tied else nn.Parameter(filters.clone())
        self.log_steps = nn.Parameter(torch.zeros(layers))
        self.sparsity = nn.Sequential(
            nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1)
        )

    def _toeplitz(self, filters: Tensor) -> Tensor:
        """(atoms, channels, 3, 3) to (16 × atoms, width)."""
        atoms, channels = filters.shape[:2]
        blocks = (filters.view(-1, _KERNEL**2) @ self.taps).view(atoms, channels, _CELLS, _CELLS)
        return blocks.transpose(1, 2).reshape(atoms * _CELLS, channels * _CELLS)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Both (16 × atoms, width): `x @ encode.T` correlates, and `z @ decode` reconstructs."""
        encode = self._toeplitz(self.encoder)
        return encode, encode if self.decoder is None else self._toeplitz(self.decoder)

    def solve(self, signals: Tensor) -> Coding:
        encode, decode = self.matrices()
        level = self.sparsity(signals).mean().sigmoid()
        share = _LEAST_SHARE + (_GREATEST_SHARE - _LEAST_SHARE) * level
        # Under autocast the matrices come out in the lower precision, and the signals follow.
        signals = signals.to(encode.dtype)
        return Coding(*_Fista.apply(signals, encode, decode, self.log_steps.exp(), share))

    def forward(self, signals: Tensor) -> Tensor:
        return self.solve(signals).code


def _taps() -> Tensor:
    """(9, 16 × 16): 1 where a filter's tap joins an output cell to an input cell."""
    cells = torch.eye(_CELLS).view(_CELLS, 1, SIGNAL_SIDE, SIGNAL_SIDE)
    return F.unfold(cells, _KERNEL, padding=1).permute(1, 2, 0).reshape(_KERNEL**2, -1)


def _momenta(layers: int) -> list[float]:
    """FISTA's extrapolation weight after each layer."""
    weights, t = [], 1.0
    for _ in range(layers):
        following = (1 + math.sqrt(1 + 4 * t * t)) / 2
        weights.append((t - 1) / following)
        t = following
    return weights


def _inner(a: Tensor, b: Tensor) -> float:
    # torch.dot takes ten times as long in bfloat16.
    return (a * b).sum().item()


class _Fista(torch.autograd.Function):
    """All the layers as one node of the graph, which halves the cost of a training step.

    The residual `signals - point @ decode` is linear in the point, so it is carried along by the
    same momentum, and the product that backtracking needs is the only decoding in a layer.
    """

    @staticmethod
    def forward(
        ctx: Any, signals: Tensor, encode: Tensor, decode: Tensor, steps: Tensor, share: Tensor
    ) -> tuple[Tensor, float, list[float]]:
        signals = signals.contiguous()
        drive = signals @ encode.T
        peaks = drive.abs().amax(1, keepdim=True)
        scale = peaks.mean(dtype=steps.dtype).item()
        penalty, learned = share.item() * scale, steps.tolist()
        if not penalty * sum(learned) < 1e30:
            raise DivergedError

        point = last_code = torch.zeros_like(drive)
        residual = last_residual = signals
        taken: list[float] = []
        saved: list[Tensor] = []
        for step, momentum in zip(learned, _momenta(len(learned)), strict=True):
            for halvings in range(_MAX_HALVINGS + 1):
                moved = (
                    torch.addmm(point, residual, encode.T, alpha=step) if taken else drive * step
                )
                code = F.softshrink(moved, step * penalty)
                change = code - point
                decoded = change @ decode
                fits = step * vector_norm(decoded).item() ** 2 <= vector_norm(change).item() ** 2
                if fits or halvings == _MAX_HALVINGS:
                    break
                step /= 2
            taken.append(step)
            if any(ctx.needs_input_grad):
                saved += [point, residual, code]
            if len(taken) < len(learned):
                code_residual = residual - decoded
                point = torch.lerp(code, last_code, -momentum)
                residual = torch.lerp(code_residual, last_residual, -momentum)
                last_code, last_residual = code, code_residual

        ctx.save_for_backward(encode, decode, steps, share, drive, peaks, *saved)
        ctx.taken, ctx.scale, ctx.penalty = taken, scale, penalty
        return code, penalty, taken

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, to_code: Tensor, *_: None) -> tuple[Tensor, ...]:
        """Each `to_x` is the loss's gradient with respect to x."""
        encode, decode, steps, share, drive, peaks, *saved = ctx.saved_tensors
        momenta = _momenta(len(ctx.taken))
        to_signals = torch.zeros_like(saved[1])
        to_encode, to_decode = torch.zeros_like(encode), torch.zeros_like(decode)
        to_steps, to_penalty, to_next_point = [], 0.0, None
        for layer, step in reversed(list(enumerate(ctx.taken))):
            point, residual, code = saved[3 * layer : 3 * layer + 3]
            signs = code.sign()
            to_moved = to_code * signs
            to_threshold = -to_moved.sum(dtype=steps.dtype).item()
            to_moved *= signs
            to_penalty += step * to_threshold
            if layer == 0:
                break
            to_residual = to_moved @ encode
            to_steps.append(_inner(to_residual, residual) + ctx.penalty * to_threshold)
            to_signals.add_(to_residual, alpha=step)
            to_encode.addmm_(to_moved.T, residual, alpha=step)
            to_decode.addmm_(point.T, to_residual, alpha=-step)
            to_point = to_moved.addmm_(to_residual, decode.T, alpha=-step)
            # The code before fed this layer's point, and through the momentum the next one's.
            to_code = to_point * (1 + momenta[layer - 1])
            if to_next_point is not None:
                to_code.add_(to_next_point, alpha=-momenta[layer])
            to_next_point = to_point

        # The first layer starts from zero, and its drive also sets the scale of the penalty.
        to_steps.append(_inner(to_moved, drive) + ctx.penalty * to_threshold)
        at_peak = (drive.abs() - peaks).sign_().add_(1)
        at_peak *= to_penalty * share.item() / len(drive) / at_peak.sum(1, keepdim=True)
        to_drive = to_moved.mul_(step).addcmul_(at_peak, drive.sign())
        to_signals.addmm_(to_drive, encode)
        to_encode.addmm_(to_drive.T, residual)
        # A halving is a constant factor between the learned step and the one taken.
        to_learned = [to * step for to, step in zip(reversed(to_steps), ctx.taken, strict=True)]
        return (
            to_signals,
            to_encode,
            to_decode,
            steps.new_tensor(to_learned) / steps,
            share.new_tensor(to_penalty * ctx.scale),
        )
