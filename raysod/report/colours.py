"""Colours that colour-blind readers can tell apart, and the scale that a method's maps share.

Evidence is orange wherever it is shown: red would be lost on eosin.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

INK, FAINT = "#1d2630", "#8b95a1"
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#777777")
"""For lines and points; the first six are Okabe and Ito's."""

_AGAINST = ("#0b4580", "#3a86c0", "#a3cde6")
_FOR = ("#f7f5f0", "#fdce72", "#f08714", "#9e3a03")
_MOTIFS = "#332288 #88ccee #117733 #ddcc77 #882255 #44aa99 #cc6677 #999933 #aa4499 #e69f00"
"""Paul Tol's muted scheme, and an orange."""
_SAMPLE, _UNSATURATED, _HEADROOM = 4096, 0.995, 1.25
_EVEN_EDGES, _TAIL_EDGES = 201, 52


@dataclass(frozen=True, eq=False)
class Scale:
    """From scores to one byte each, and from there to colours.

    Code 0 is kept for "no tile". A score is above `edges[i]` exactly when its code is above
    `i + 1`, and the threshold is one of the edges, so pictures and exports mark the same tiles.
    """

    low: float
    high: float
    """Scores beyond the ends take their colours. A signed scale has `low == -high`."""
    edges: NDArray[np.float64]
    threshold: float | None

    @classmethod
    def of(cls, maps: Iterable[NDArray], threshold: float | None = None) -> Scale:
        picked, lowest = [], 0.0
        for scores in maps:
            picked.append(scores[:: len(scores) // _SAMPLE + 1].astype(np.float64))
            lowest = min(lowest, scores.min())
        sample = np.concatenate(picked)
        typical = float(np.quantile(np.abs(sample), _UNSATURATED)) or float(np.abs(sample).max())
        high = max(typical, min(abs(threshold or 0) * _HEADROOM, np.abs(sample).max())) or 1.0
        low = -high if lowest < 0 else 0.0
        # Lesions are in the upper tail, so that is where a slider needs its stops.
        tail = np.quantile(sample, 1 - np.geomspace(1, 1e-5, _TAIL_EDGES), method="nearest")
        own = [] if threshold is None else [threshold]
        edges = np.unique(np.concatenate([np.linspace(low, high, _EVEN_EDGES), tail, own]))
        return cls(low, high, edges, threshold)

    @property
    def stops(self) -> tuple[str, ...]:
        """Evenly spaced colours from `low` to `high`."""
        return _AGAINST + _FOR if self.low < 0 else _FOR

    def codes(self, scores: NDArray) -> NDArray[np.uint8]:
        return (np.searchsorted(self.edges, scores) + 1).astype(np.uint8)

    def colours(self, scores: ArrayLike) -> NDArray[np.uint8]:
        """RGB [..., 3]."""
        places = np.linspace(self.low, self.high, len(self.stops))
        values = np.asarray(scores)
        channels = [np.interp(values, places, channel) for channel in _rgb(self.stops).T]
        return np.rint(np.stack(channels, axis=-1)).astype(np.uint8)

    @cached_property
    def palette(self) -> NDArray[np.uint8]:
        """RGBA [256, 4] for each code."""
        palette = np.zeros((256, 4), np.uint8)
        ends = np.pad(self.edges, 1, mode="edge")
        palette[1 : len(ends), :3] = self.colours((ends[:-1] + ends[1:]) / 2)
        palette[1:, 3] = 255
        return palette


def motif_colours(k: int) -> list[str]:
    """For motifs 1 to k: ten hues, then darker, then lighter. Numbers go beside them."""
    hues = _rgb(_MOTIFS.split())
    shades = np.concatenate([hues, hues * 0.55, hues + (255 - hues) * 0.45]).astype(np.uint8)
    return [f"#{shades[motif % len(shades)].tobytes().hex()}" for motif in range(k)]


def _rgb(colours: Iterable[str]) -> NDArray[np.float64]:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours], dtype=np.float64)
