"""Figures of maps and of how well methods do, from plain arrays and rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
import shapely
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.report.colours import FAINT, INK, SERIES, Scale
from raysod.report.heatmaps import overlay
from raysod.report.lesions import find_lesions
from raysod.report.rasters import extent
from raysod.report.style import Plot, add_colour_bar, add_key, panels, styled
from raysod.report.wording import METRICS, metric_title, setting_term, setting_text

type Row = Mapping[str, Any]
type Curve = tuple[ArrayLike, ArrayLike]
Scored = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""For each method, the scores and whether each is of a positive."""

THRESHOLDED = ("dice", "precision", "recall", "mcc", "balanced_accuracy", "accuracy")
_SHARE = (-0.03, 1.03)
_MARKED = "#7a2600"
_DASHES = ("solid", (0, (5, 1.5)), (0, (1.5, 1.2)), (0, (5, 1.2, 1.2, 1.2)))
_LOSSES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "val_auroc": "Validation AUROC",
}


@styled
def slide_map(
    grid: TileGrid,
    scores: ArrayLike,
    *,
    thumbnail: NDArray | None = None,
    lesion: shapely.Geometry | None = None,
    threshold: float | None = None,
    scale: Scale | None = None,
    title: str = "",
) -> Plot:
    """A map [N] with its annotation, beside the slide if there is a `thumbnail` of all level 0.

    Tiles above `threshold` are outlined. Give a `scale`, which has its own, to compare slides.
    """
    scores = np.asarray(scores, dtype=np.float64)
    if scores.shape != (len(grid),):
        raise InputError(f"the map has shape {scores.shape}, but its slide has {len(grid)} tiles")
    scale = scale or Scale.of([scores], threshold)
    pictures = [overlay(grid, scores, scale, thumbnail, 2048)]
    pictures = pictures if thumbnail is None else [thumbnail, *pictures]
    width, height = extent(grid)
    corners = np.stack([grid.x, grid.y])
    low = np.maximum(corners.min(axis=1) - grid.size, 0)
    high = np.minimum(corners.max(axis=1) + 2 * grid.size, (width, height))
    tall = np.clip(4.6 * (high - low)[1] / (high - low)[0], 2, 6)
    plot, axes = panels(len(pictures), 2, (4.8, tall + 1.4))
    key: dict[str, Artist] = {}
    if scale.threshold is not None:
        marked = [found.shape for found in find_lesions(grid, scores, scale.threshold)]
        key["above the threshold"] = _outline(axes[-1], marked, _MARKED, 1.1)
    for panel, picture in zip(axes, pictures, strict=True):
        panel.imshow(picture, extent=(0, width, height, 0))
        if lesion is not None and not lesion.is_empty:
            _outline(panel, [lesion], "white", 2.8)
            key["annotation"] = _outline(panel, [lesion], "black", 1.2)
        panel.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]))
        panel.set_axis_off()
    plot.suptitle(title, size=10)
    add_colour_bar(plot, scale, "Tile score", ax=axes, shrink=0.8 / len(axes), aspect=30, pad=0.02)
    if key:
        add_key(plot, [(line, label) for label, line in key.items()], 2)
    return plot


@styled
def colour_key(scale: Scale) -> Plot:
    plot, (axes,) = panels(1, 1, (5, 0.75))
    line = "" if scale.threshold is None else f" (the threshold is {scale.threshold:.4g})"
    add_colour_bar(plot, scale, f"Tile score{line}", cax=axes)
    return plot


@styled
def curves(
    lines: Mapping[str, Curve], x_label: str, y_label: str, chance: Curve | None = None
) -> Plot:
    """A line for each method, of a share against another. The first stands out."""
    plot, (axes,) = panels(1, 1, (3.7, 3.2), len(lines))
    if chance is not None:
        axes.plot(*chance, color=FAINT, linewidth=0.8)
    drawn = [axes.plot(*line, **_pen(number))[0] for number, line in enumerate(lines.values())]
    axes.set(xlim=_SHARE, ylim=_SHARE, xlabel=x_label, ylabel=y_label)
    add_key(plot, list(zip(drawn, lines, strict=True)))
    return plot


def roc(scored: Scored) -> Plot:
    from sklearn.metrics import roc_curve

    lines = {name: roc_curve(truth, scores)[:2] for name, (scores, truth) in scored.items()}
    return curves(lines, "1 − specificity", "Sensitivity", ([0, 1], [0, 1]))


def precision_recall(scored: Scored) -> Plot:
    from sklearn.metrics import precision_recall_curve

    lines = {}
    for name, (scores, truth) in scored.items():
        precision, recall, _ = precision_recall_curve(truth, scores)
        # Steps, whose area is the average precision. Only where recall rises is there one.
        rises = np.append(np.diff(recall) < 0, True)
        precision, recall = precision[rises], recall[rises]
        lines[name] = np.repeat(recall, 2)[1:-1], np.repeat(precision[:-1], 2)
    prevalence = float(np.mean(np.asarray(truth)))
    return curves(lines, "Sensitivity", "Positive predictive value", ([0, 1], [prevalence] * 2))


@styled
def froc(lines: Mapping[str, Curve], rates: Sequence[float]) -> Plot:
    """Sensitivity against false positives a slide, with a dot at each of the scored `rates`."""
    plot = curves(lines, "False alarms a slide", "Share of lesions found")
    axes = plot.axes[0]
    for number, (x, y) in enumerate(lines.values()):
        colour = _pen(number)["color"]
        axes.plot(rates, np.interp(rates, np.asarray(x), np.asarray(y)), "o", ms=3.5, color=colour)
    axes.set_xlim(-0.1, max(rates) * 1.02)
    return plot


@styled
def threshold_curves(rows: Sequence[Row], split: str = "test") -> Plot:
    """From rows of results.parquet. A dot marks the threshold that validation chose."""
    plot, axes = panels(len(THRESHOLDED), 3, (3.8, 2.2), -(-len(rows) // 3), sharex=True)
    key = {}
    for (panel, name), (number, row) in product(
        zip(axes, THRESHOLDED, strict=True), enumerate(rows)
    ):
        values, pen = row[f"{split}_{name}_curve"], _pen(number)
        (key[row["method"]],) = panel.plot(np.linspace(0, 1, len(values)), values, **pen)
        panel.plot(row[f"{name}_threshold"], row[f"{split}_{name}"], "o", color=pen["color"])
        panel.set_title(METRICS[name].title)
    for panel in axes:
        panel.set_ylim(min(panel.dataLim.ymin, 0) - 0.05, 1.05)
    axes[-2].set_xlabel("Threshold, from each slide's lowest score (0) to its highest (1)")
    add_key(plot, [(line, method) for method, line in key.items()], 3)
    return plot


@styled
def grid(rows: Sequence[Row], x: str = "slide_auroc", y: str = "ap") -> Plot:
    """Classification against localisation for rows of results.parquet: a column an encoder."""
    splits = [s for s in ("val", "test") if any(_has(row, f"{s}_{x}", f"{s}_{y}") for row in rows)]
    if not splits:
        raise InputError(f"no row has both {x} and {y}; maps are measured only against annotations")
    encoders = list(dict.fromkeys(row.get("encoder") for row in rows))
    families = list(dict.fromkeys(map(_family, rows)))
    marks = dict(zip(families, zip(cycle("os^Dv"), cycle(SERIES)), strict=False))
    columns, size = (2, (5.6, 3.5)) if len(encoders) == 1 else (len(encoders), (3.2, 2.8))
    plot, axes = panels(len(splits) * len(encoders), columns, size, 1, sharex=True, sharey=True)
    for panel, (split, encoder) in zip(axes, product(splits, encoders), strict=True):
        across, up = f"{split}_{x}", f"{split}_{y}"
        own = [row for row in rows if row.get("encoder") == encoder and _has(row, across, up)]
        for family, (marker, colour) in marks.items():
            points = np.array([(r[across], r[up]) for r in own if _family(r) == family])
            alpha, side = (0.55, 6) if len(points) > 5 else (1, 9)
            panel.plot(*points.reshape(-1, 2).T, marker, color=colour, alpha=alpha, mew=0, ms=side)
        for row in (row for row in own if row.get("selected")):
            panel.plot(row[across], row[up], **_RING)
        panel.set(xlabel=metric_title(across), ylabel=metric_title(up))
        panel.tick_params(labelbottom=True)
        panel.set_title(str(encoder) if len(encoders) > 1 else "")
    key: list[tuple[Artist, str]] = [
        (Line2D([], [], marker=marker, color=colour, ls=""), family)
        for family, (marker, colour) in marks.items()
    ]
    add_key(plot, [*key, (Line2D([], [], **_RING), "selected")], 7)
    return plot


@styled
def ablations(rows: Sequence[Row], settings: Sequence[str], metric: str) -> Plot:
    """A panel a setting: the `metric` of each row against its value, and the means."""
    columns = len(settings) if len(settings) <= 5 else 4
    size = (min(11.4 / columns, 4.5), 2.8)
    plot, axes = panels(len(settings), columns, size, sharey=True)
    jitter = np.random.default_rng(0)
    for panel, name in zip(axes, settings, strict=True):
        own = [row for row in rows if _has(row, name, metric)]
        values = [_ordinal(row[name]) for row in own]
        levels, heights = sorted(set(values)), np.array([row[metric] for row in own])
        numeric = all(type(level) in (int, float) for level in levels)
        if numeric and len(levels) > 8:
            # A search that draws values at random has no levels to group by.
            places = np.array(values, dtype=float)
            panel.set_xscale("log" if 0 < 30 * levels[0] < levels[-1] else "linear")
            panel.xaxis.set_major_formatter("{x:g}")
        else:
            places = np.array([levels.index(value) for value in values], dtype=float)
            means = [heights[places == level].mean() for level in range(len(levels))]
            panel.plot(means, "_-" if numeric else "_", color=INK, ms=18, mew=1.6, lw=1, zorder=3)
            labels = [setting_text(level) for level in levels]
            slant: Any = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
            crowded = max(map(len, labels)) * len(labels) > 12 * size[0]
            panel.set_xticks(range(len(levels)), labels, **slant if crowded else {})
            panel.set_xlim(-0.6, len(levels) - 0.4)
            for level in range(len(levels)):
                tied = np.flatnonzero(places == level)
                places[tied] += jitter.permutation(np.linspace(-0.25, 0.25, len(tied) + 2)[1:-1])
        alpha = 0.3 if len(own) > 60 else 0.85
        panel.plot(places, heights, "o", color=SERIES[0], alpha=alpha, mew=0, ms=5)
        if has_intervals(rows, metric):
            low, high = ([row[f"{metric}_{end}"] for row in own] for end in ("low", "high"))
            panel.vlines(places, low, high, color=SERIES[0], alpha=0.4, lw=1)
        chosen = np.array([bool(row.get("selected")) for row in own])
        panel.plot(places[chosen], heights[chosen], **_RING)
        panel.margins(y=0.08)
        panel.set_title(": ".join(filter(None, setting_term(name))))
    for panel in axes[::columns]:
        panel.set_ylabel(metric_title(metric))
    return plot


def has_intervals(rows: Sequence[Row], metric: str) -> bool:
    return all(_has(row, f"{metric}_low", f"{metric}_high") for row in rows)


@styled
def learning_curves(history: Sequence[Row]) -> Plot:
    """From rows of history.parquet. Folds are thin lines, and their mean a thick one."""
    methods = list(dict.fromkeys(row["method"] for row in history))
    names = [name for name in _LOSSES if any(_has(row, name) for row in history)]
    plot, axes = panels(len(names), 3, (min(11.4 / len(names), 5.6), 3), -(-len(methods) // 3))
    for (panel, name), (number, method) in product(
        zip(axes, names, strict=True), enumerate(methods)
    ):
        fits, epochs = defaultdict(list), defaultdict(list)
        for row in history:
            if row["method"] == method and _has(row, name):
                fit = (row.get("repeat"), row.get("fold"), row.get("member"))
                fits[fit].append((row["epoch"], row[name]))
                epochs[row["epoch"]].append(row[name])
        pen = _pen(number)
        if len(fits) > 1 and number == 0:
            panel.add_collection(
                LineCollection(list(fits.values()), color=pen["color"], lw=0.5, alpha=0.3)
            )
        # Once some fits have stopped early, a mean of the rest would be of other data.
        whole = sorted(epoch for epoch, values in epochs.items() if len(values) == len(fits))
        means = [np.mean(epochs[epoch]) for epoch in whole]
        panel.plot(whole, means, marker="o" if len(whole) < 4 else "", **pen)
        panel.set(title=_LOSSES[name], xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    key = [(Line2D([], [], **_pen(number)), method) for number, method in enumerate(methods)]
    add_key(plot, key, min(3, len(names) + 1))
    return plot


_RING: dict[str, Any] = {"marker": "o", "ms": 14, "mfc": "none", "mec": INK, "mew": 1.6, "ls": ""}


def _pen(number: int) -> dict[str, Any]:
    """Lines differ in their dashes too, for those who print in grey."""
    dashes = _DASHES[number and 1 + (number - 1) % 3]
    width, order = (1.4, 2) if number else (2.2, 3)
    return {"color": SERIES[number % len(SERIES)], "ls": dashes, "lw": width, "zorder": order}


def _outline(axes: Axes, shapes: Sequence[shapely.Geometry], colour: str, width: float) -> Artist:
    rings = shapely.get_rings(shapely.get_parts(np.array(shapes, dtype=object)))
    lines = LineCollection(
        [shapely.get_coordinates(ring) for ring in rings], color=colour, lw=width
    )
    return axes.add_collection(lines, autolim=False)


def _has(row: Row, *names: str) -> bool:
    # A pandas table has NaN where Parquet has null, and only NaN differs from itself.
    return all((value := row.get(name)) is not None and value == value for name in names)


def _family(row: Row) -> str:
    if _has(row, "importance"):
        return f"K2, {row['importance']}"
    return str(row["aggregator"] if _has(row, "aggregator") else row.get("kind", "method"))


def _ordinal(value: Any) -> Any:
    return setting_text(value) if isinstance(value, list) else value
