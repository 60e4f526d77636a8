"""What a prospector learned: its motifs, tiles that are typical of each, and their weights."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from matplotlib.collections import LineCollection
from numpy.typing import NDArray

from raysod.geometry import TileGrid
from raysod.report.colours import FAINT, INK, Scale, motif_colours
from raysod.report.pictures import Square
from raysod.report.style import Plot, add_colour_bar, panels, styled

STRONGEST_PAIRS = 60
_EXAMPLES, _EXAMPLES_IN_ALL = 6, 255
_TSNE_POINTS, _TSNE_AXES, _FEWEST_POINTS = 800, 30, 20


@dataclass
class Motifs:
    """Gathers what the report says of each motif from the slides that it shows."""

    centres: NDArray[np.float32]
    """[k, D]"""
    beta: NDArray[np.float64]
    """The k motifs' weights; then, unless r is 0, those of k self pairs and the pairs a < b."""
    slides: int
    """How many will be added."""
    sprites: dict[str, NDArray[np.uint8]] = field(default_factory=dict)
    """Each tile's motif, from 1 to k."""
    _typical: dict[int, list] = field(default_factory=lambda: defaultdict(list))
    _sample: list[tuple[NDArray, NDArray]] = field(default_factory=list)
    _plane: tuple[NDArray, NDArray] | None = None
    _scored: list[NDArray] = field(default_factory=list)
    _annotated: list[NDArray] = field(default_factory=list)

    @property
    def k(self) -> int:
        return len(self.centres)

    def add(
        self,
        slide_id: str,
        grid: TileGrid,
        embeddings: NDArray,
        sprite: NDArray[np.uint8],
        scores: NDArray,
        truth: NDArray[np.bool_] | None,
        has_pixels: bool,
    ) -> None:
        self.sprites[slide_id] = sprite
        rng = np.random.default_rng(len(self.sprites))
        picks = rng.choice(len(grid), min(len(grid), -(-_TSNE_POINTS // self.slides)), False)
        self._sample.append((embeddings[picks], sprite[picks]))
        counts = self._count(sprite)
        self._scored.append(np.stack([self._count(sprite, scores), counts]))
        if truth is not None:
            self._annotated.append(np.stack([self._count(sprite[truth]), counts]))
        for motif in np.unique(sprite).tolist() if has_pixels else ():
            tiles = np.flatnonzero(sprite == motif)
            distances = np.square(embeddings[tiles] - self.centres[motif - 1]).sum(axis=1)
            for place, nearest in enumerate(np.argsort(distances, kind="stable")[:_EXAMPLES]):
                square = (int(grid.x[tiles[nearest]]), int(grid.y[tiles[nearest]]), grid.size)
                self._typical[motif].append((place, distances[nearest], slide_id, square))

    def examples(self, motif: int) -> list[tuple[str, Square]]:
        """The tiles nearest to its centre. No slide gives a second until each has given one."""
        count = min(_EXAMPLES, _EXAMPLES_IN_ALL // self.k)
        return [example[2:] for example in sorted(self._typical[motif])[:count]]

    def shares(self) -> NDArray:
        """[k]: of all tiles."""
        counts = np.sum(self._scored, axis=0)[1]
        return counts / counts.sum()

    def mean_scores(self) -> list[float | None]:
        """What each motif's tiles score on the map, where their neighbours count too."""
        return self._ratios(self._scored)

    def lesion_shares(self) -> list[float | None]:
        """Of each motif's tiles on annotated slides, the share that is lesion."""
        return self._ratios(self._annotated)

    def lay_out(self) -> None:
        """After the last slide: place the sampled tiles in a plane, and drop their embeddings."""
        embeddings, sprite = map(np.concatenate, zip(*self._sample, strict=True))
        self._sample.clear()
        if len(np.unique(embeddings, axis=0)) >= _FEWEST_POINTS and embeddings.shape[1] > 1:
            self._plane = _tsne(embeddings), sprite

    def tsne(self) -> Plot | None:
        return self._plane and motif_scatter(*self._plane, self.k)

    def _count(self, sprite: NDArray, weights: NDArray | None = None) -> NDArray:
        return np.bincount(sprite, weights, minlength=self.k + 1)[1:]

    def _ratios(self, slides: list[NDArray]) -> list[float | None]:
        parts, wholes = sum(slides, np.zeros((2, self.k))).tolist()
        return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]


def _tsne(embeddings: NDArray) -> NDArray:
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from threadpoolctl import threadpool_limits

    # Threads only wait for one another on so few points, and would make the layout vary.
    with threadpool_limits(1):
        reduced = PCA(min(_TSNE_AXES, *embeddings.shape), random_state=0).fit_transform(embeddings)
        layout = TSNE(perplexity=min(30, len(reduced) / 4), max_iter=500, angle=0.6, random_state=0)
        return layout.fit_transform(reduced)


@styled
def motif_scatter(points: NDArray, motifs: NDArray, k: int) -> Plot:
    """Tiles [N, 2] in the colours of their `motifs` [N], from 1 to k."""
    plot, (axes,) = panels(1, 1, (5.4, 5.2))
    tag = {"boxstyle": "round,pad=0.2", "facecolor": "white", "alpha": 0.9}
    for motif, colour in enumerate(motif_colours(k), 1):
        if len(own := points[motifs == motif]):
            axes.plot(*own.T, "o", color=colour, ms=4.5, mew=0)
            # The median of a motif in two clumps may lie in neither; its nearest tile cannot.
            x, y = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
            axes.text(x, y, str(motif), ha="center", va="center", bbox=tag | {"edgecolor": colour})
    axes.autoscale_view()
    axes.set_axis_off()
    return plot


@styled
def motif_graph(beta: NDArray, k: int) -> Plot:
    """On a circle: a disc has a motif's weight, its rim the self pair's, a line a pair's."""
    limit = float(np.abs(beta).max()) or 1.0
    scale = Scale(-limit, limit, np.empty(0), None)
    colours = scale.colours(beta) / 255
    angles = 2 * np.pi * np.arange(k) / k
    x, y = np.sin(angles), np.cos(angles)
    places = np.stack([x, y], axis=1)
    plot, (axes,) = panels(1, 1, (5.4, 5.2))
    disc = min(20, 450 / k)
    if len(beta) > k:
        pairs, strength = np.stack(np.triu_indices(k, 1), axis=1), np.abs(beta[2 * k :]) / limit
        shown = np.argsort(strength)[-STRONGEST_PAIRS:]
        shown = shown[strength[shown] > 0]
        pen = {"colors": colours[2 * k :][shown], "linewidths": 0.7 + 2.8 * strength[shown]}
        axes.add_collection(LineCollection(list(places[pairs[shown]]), zorder=1, **pen))
        axes.scatter(x, y, (disc * 1.45) ** 2, colours[k : 2 * k], edgecolors=FAINT, lw=0.5)
    axes.scatter(x, y, disc**2, colours[:k], edgecolors=FAINT, lw=0.5)
    for motif, (x, y) in enumerate(places * 1.17, 1):
        axes.text(x, y, str(motif), ha="center", va="center", color=INK, size=min(10, 400 / k))
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    axes.set_axis_off()
    add_colour_bar(plot, scale, "Weight", ax=axes, shrink=0.6, aspect=30, pad=0.01)
    return plot
