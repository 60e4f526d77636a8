"""The tile classifier: small networks on whitened embeddings. Applying them needs only numpy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from raysod.errors import InputError

_HIDDEN, _BATCH, _RATE, _DECAY = 128, 256, 3e-3, 0.05
_SHRINKAGE, _MOST_AXES, _WHITENING_TILES = 2.0, 512, 12_000
_BLOCK = 2048

type Floats = NDArray[np.float32]


class Whitening(NamedTuple):
    mean: Floats
    axes: Floats
    """[D, at most 512]"""

    @classmethod
    def fit(cls, tiles: NDArray) -> Whitening:
        """Half-way: the few strong directions, such as stain, shrink; the weak ones do not grow."""
        if not np.isfinite(tiles).all():
            raise InputError("embeddings must be finite numbers")
        tiles = tiles[:: len(tiles) // _WHITENING_TILES + 1]
        mean, spread = tiles.mean(axis=0, dtype=np.float64), tiles.std(axis=0, dtype=np.float64)
        spread += 0.1 * spread.mean() or 1
        scaled = (tiles - mean) / spread
        with threadpool_limits(1):
            variances, axes = np.linalg.eigh(scaled.T @ scaled / len(tiles))
        variances, axes = variances[-_MOST_AXES:].clip(1e-12), axes[:, -_MOST_AXES:]
        gains = 1 / np.sqrt(variances + _SHRINKAGE * variances.mean())
        gains /= np.sqrt(np.mean(variances * gains**2))
        return cls(mean.astype(np.float32), (axes * gains / spread[:, None]).astype(np.float32))

    def apply(self, tiles: NDArray) -> Floats:
        return (tiles - self.mean) @ self.axes


class Scorer(NamedTuple):
    """One hidden layer, with the whitening folded in. An ensemble is a wider one."""

    mean: Floats
    hidden: Floats
    """[D, units]"""
    hidden_bias: Floats
    output: Floats
    """[units]"""
    output_bias: Floats
    """[1]"""

    @classmethod
    def averaging(cls, members: Sequence[Scorer]) -> Scorer:
        means, hidden, hidden_bias, output, output_bias = zip(*members, strict=True)
        joined = (np.concatenate(arrays, axis=-1) for arrays in (hidden, hidden_bias, output))
        hidden_, bias_, output_ = joined
        return cls(means[0], hidden_, bias_, output_ / len(members), np.mean(output_bias, axis=0))

    def logits(self, tiles: NDArray) -> Floats:
        found = np.empty(len(tiles), np.float32)
        for start in range(0, len(tiles), _BLOCK):
            units = (tiles[start : start + _BLOCK] - self.mean) @ self.hidden
            units += self.hidden_bias
            found[start : start + _BLOCK] = np.maximum(units, 0, out=units) @ self.output
        if not np.isfinite(found).all():
            raise InputError("embeddings must be finite numbers")
        return found + self.output_bias


def train(
    whitened: Floats, lesion: NDArray, whitening: Whitening, steps: int, noise: float, seed: int
) -> Scorer:
    """With `noise` on every input, which keeps a network from memorising wrongly labelled tiles."""
    import torch

    inputs, targets = torch.tensor(whitened), torch.tensor(lesion, dtype=torch.float32)
    with torch.random.fork_rng([]), threadpool_limits(1):
        torch.manual_seed(seed)
        first, last = torch.nn.Linear(inputs.shape[1], _HIDDEN), torch.nn.Linear(_HIDDEN, 1)
        network = torch.nn.Sequential(first, torch.nn.ReLU(), last)
        optimiser = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        # Drawing noise would cost more than the step, so each takes a window of one draw.
        jitter = noise * torch.randn(16 * _BATCH, inputs.shape[1])
        for step, window in enumerate(torch.randint(15 * _BATCH, (steps,)).tolist()):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            batch = torch.randint(len(inputs), (_BATCH,))
            logits = network(inputs[batch] + jitter[window : window + _BATCH])[:, 0]
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch]).backward()
            optimiser.step()
        hidden, hidden_bias, output, bias = (p.detach().numpy() for p in network.parameters())
        return Scorer(whitening.mean, whitening.axes @ hidden.T, hidden_bias, output[0], bias)
