"""Self-training, cross-fitted: each slide is judged by a network that never saw it.

The steps are handed to `Workers`, so that the same code runs in a notebook and on a cluster, where
the embeddings never leave the workers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from raysod.cohort import patient_folds
from raysod.geometry import TileGrid
from raysod.localize.context import Belief, in_context
from raysod.localize.guessing import sampling_weights
from raysod.localize.scorer import Scorer, Whitening, train

ROUNDS = 2
_FOLDS, _STEPS, _LAST_STEPS = 3, 200, 600
_EXAMPLES = {True: 12_000, False: 24_000}
_NOISE, _MOST_NOISE, _AMPLE_SLIDES = 0.5, 1.2, 90
_SLIDES_A_CALL = 8
_MOST_SLIDES = 1000
"""Of each class: beyond this, more slides would only thin out the same number of examples."""


class Example(NamedTuple):
    """A training slide."""

    read: Callable[[], NDArray]
    take: Callable[[NDArray], NDArray]
    """Its embeddings at some sorted rows."""
    grid: Callable[[], TileGrid]
    tiles: int
    positive: bool
    patient: str


class Workers:
    """Does every step in this process."""

    def start(self, work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A stand-in for each call's result, which later calls may take as an argument."""
        # As on Ray. With more threads sums round otherwise, and other examples get drawn.
        with threadpool_limits(1):
            return [work(*arguments) for arguments in calls]

    def collect(self, results: Sequence[Any]) -> list[Any]:
        return list(results)


def learn(
    slides: Sequence[Example],
    seed: int,
    workers: Workers,
    on_round: Callable[[], object] = lambda: None,
) -> Scorer:
    """First every tile has its slide's label; each further round redraws the examples."""
    random = np.random.default_rng(seed)
    slides = _at_most(slides, random)
    positive, patients = np.array([s.positive for s in slides]), [s.patient for s in slides]
    count = min(_FOLDS, len(set(patients)))
    folds = patient_folds(positive, patients, count, seed) if count > 1 else positive * 0
    groups = [
        (fold, part)
        for fold in range(count)
        for members in [np.flatnonzero(folds == fold)]
        for part in np.array_split(members, -(-len(members) // _SLIDES_A_CALL))
    ]
    # The fewer the slides, the easier they are to learn by heart.
    scarcity = max(1, _AMPLE_SLIDES / min(positive.sum(), (~positive).sum()))
    noise = min(_NOISE * scarcity ** (1 / 3), _MOST_NOISE)
    weights: list[NDArray] = [np.ones(slide.tiles, np.float32) for slide in slides]
    for number in range(ROUNDS + 1):
        rows, last = _draw(weights, positive, random), number == ROUNDS
        picks = [([(slides[s], rows[s]) for s in part], fold) for fold, part in groups]
        pieces = workers.start(_take, picks)
        if not number:
            (whitening,) = workers.start(_whiten, [tuple(pieces)])
        (sample,) = workers.start(_join, [(whitening, *pieces)])
        steps = _LAST_STEPS if last else _STEPS
        fits = [
            (sample, -1 if last else f, whitening, steps, noise, seed + f) for f in range(_FOLDS)
        ]
        members = workers.start(_train, fits)
        if not last:
            calls = [([slides[s] for s in part], members[fold]) for fold, part in groups]
            judged = workers.collect(workers.start(_judge, calls))
            order = np.argsort(np.concatenate([part for _, part in groups]))
            beliefs = [belief for group in judged for belief in group]
            weights = sampling_weights([beliefs[place] for place in order], positive)
            on_round()
    scorer = Scorer.averaging(workers.collect(members))
    on_round()
    return scorer


class _Sample(NamedTuple):
    tiles: NDArray[np.float32]
    lesion: NDArray[np.bool_]
    folds: NDArray[np.int64]


def _at_most(slides: Sequence[Example], random: np.random.Generator) -> list[Example]:
    order = random.permutation(len(slides))
    sides = ([s for s in order if slides[s].positive == side] for side in (True, False))
    return [slides[s] for s in sorted(s for side in sides for s in side[:_MOST_SLIDES])]


def _draw(weights: list[NDArray], positive: NDArray, random: np.random.Generator) -> list[NDArray]:
    """Each slide's rows, with replacement."""
    mass, counts = np.array([w.sum(dtype=float) for w in weights]), np.zeros(len(weights), int)
    for side, total in _EXAMPLES.items():
        own = mass[positive == side]
        counts[positive == side] = random.multinomial(total, own / own.sum())
    return [
        np.sort(random.choice(len(w), count, p=w.astype(float) / whole))
        for w, whole, count in zip(weights, mass, counts, strict=True)
    ]


def _take(picks: list[tuple[Example, NDArray]], fold: int) -> _Sample | None:
    if not (picks := [(slide, rows) for slide, rows in picks if len(rows)]):
        return None
    tiles = np.concatenate([slide.take(rows) for slide, rows in picks], dtype=np.float32)
    lesion = np.concatenate([np.full(len(rows), slide.positive) for slide, rows in picks])
    return _Sample(tiles, lesion, np.full(len(tiles), fold))


def _whiten(*pieces: _Sample | None) -> Whitening:
    return Whitening.fit(np.concatenate([piece.tiles for piece in pieces if piece]))


def _join(whitening: Whitening, *pieces: _Sample | None) -> _Sample:
    whitened = (piece._replace(tiles=whitening.apply(piece.tiles)) for piece in pieces if piece)
    return _Sample(*map(np.concatenate, zip(*whitened, strict=True)))


def _train(sample: _Sample, left_out: int, *training: Any) -> Scorer:
    kept = sample.folds != left_out
    # With very few slides, one fold may hold all the examples of a class.
    for side in (sample.lesion, ~sample.lesion):
        kept |= side & ~(kept & side).any()
    return train(sample.tiles[kept], sample.lesion[kept], *training)


def _judge(slides: list[Example], scorer: Scorer) -> list[Belief]:
    return [in_context(scorer.logits(slide.read()), slide.grid()) for slide in slides]
