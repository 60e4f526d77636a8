"""Where attention falls in MNIST-bags: a good model spreads it evenly over a bag's nines."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from raysod.mil.public import KEY_DIGIT

_CELL, _LINE, _BAGS_DRAWN = 56, 14, 3


def attention_on_nines(digits: Sequence[NDArray], scores: Sequence[NDArray]) -> dict[str, float]:
    """The nines' share of a positive bag's attention and, in bags that have several, the mean and
    standard deviation of their weights. Each is averaged over the bags."""
    weights = [s[d == KEY_DIGIT] / s.sum() for d, s in zip(digits, scores, strict=True)]
    several = [nines for nines in weights if len(nines) > 1]
    figures = {
        "share": [nines.sum() for nines in weights if len(nines)],
        "mean": [nines.mean() for nines in several],
        "spread": [nines.std() for nines in several],
    }
    return {
        f"nines_{name}": float(np.mean(values)) if values else np.nan
        for name, values in figures.items()
    }


def draw_attention(
    bags: Sequence[NDArray], digits: Sequence[NDArray], scores: Mapping[str, Sequence[NDArray]]
) -> Image.Image:
    """The bags with the most nines; under each, one line of weights for each method."""
    chosen = sorted(range(len(bags)), key=lambda bag: -(digits[bag] == KEY_DIGIT).sum())
    chosen, height = chosen[:_BAGS_DRAWN], _CELL + _LINE * (len(scores) + 1)
    margin = 7 * max(map(len, scores))
    width = margin + _CELL * max(len(bags[bag]) for bag in chosen)
    figure = Image.new("L", (width, height * len(chosen)), "white")
    pen = ImageDraw.Draw(figure)
    for row, bag in enumerate(chosen):
        strip = Image.fromarray((255 * np.hstack(list(bags[bag]))).astype(np.uint8))
        figure.paste(strip.resize((_CELL * len(bags[bag]), _CELL)), (margin, row * height))
        for line, (method, weights) in enumerate(scores.items()):
            top = row * height + _CELL + line * _LINE
            pen.text((2, top), method, "black")
            for place, weight in enumerate(weights[bag]):
                pen.text((margin + place * _CELL + _LINE, top), f"{weight:.3f}", "black")
    return figure
