"""One look for every figure, in the report and in a notebook."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from raysod.report.colours import FAINT, INK, Scale

_KEY_CHARACTERS = 44
_STYLE: Any = {
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": INK,
    "text.color": INK,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "raysod",
    # Labels and slide ids are the user's text, in which `$` is only a dollar.
    "text.parse_math": False,
}

styled = mpl.rc_context(_STYLE)
"""A decorator for whatever draws. The user's own matplotlib settings stay as they are."""


class Plot(Figure):
    """A figure that a notebook shows without pyplot or `%matplotlib`."""

    def png(self, dpi: int = 150) -> bytes:
        return self._bytes(format="png", dpi=dpi)

    def svg(self) -> bytes:
        with warnings.catch_warnings():
            # The text stays text, and the browser has fonts for every script.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            return self._bytes(format="svg", metadata={"Date": None})

    def _repr_png_(self) -> bytes:
        return self.png(110)

    @styled
    def _bytes(self, **options: Any) -> bytes:
        file = io.BytesIO()
        self.savefig(file, **options)
        return file.getvalue()


def panels(
    count: int, columns: int, size: tuple[float, float], key_lines: int = 0, **sharing: Any
) -> tuple[Plot, list[Axes]]:
    """`size` is one panel's, in inches. Room is left below for a key of `key_lines`."""
    columns = min(count, columns)
    rows = -(-count // columns)
    inches = (columns * size[0], rows * size[1] + 0.2 * key_lines)
    plot = Plot(figsize=inches, layout="constrained")
    axes = list(np.ravel(plot.subplots(rows, columns, squeeze=False, **sharing)))
    for spare in axes[count:]:
        spare.remove()
    return plot, axes[:count]


def add_key(plot: Plot, entries: Sequence[tuple[Artist, str]], columns: int = 1) -> None:
    handles, labels = zip(*entries, strict=True)
    wrapped = [textwrap.fill(label, _KEY_CHARACTERS) for label in labels]
    plot.legend(handles, wrapped, loc="outside lower center", ncols=columns, labelspacing=0.3)


def add_colour_bar(plot: Plot, scale: Scale, label: str, **placing: Any) -> None:
    colours = LinearSegmentedColormap.from_list("map", scale.stops)
    shown = ScalarMappable(Normalize(scale.low, scale.high), colours)
    bar = plot.colorbar(shown, orientation="horizontal", label=label, **placing)
    bar.ax.spines["outline"].set_visible(False)
    if scale.threshold is not None and scale.low <= scale.threshold <= scale.high:
        bar.ax.axvline(scale.threshold, color=INK, linewidth=1.5)
