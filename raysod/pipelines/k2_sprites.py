"""The grid search's one pass over the embeddings: motifs, sprites, and the baselines' maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import ray
import shapely
from numpy.typing import NDArray

from raysod.cohort import tile_truth
from raysod.config.annotations import AnnotationSettings
from raysod.config.jobs import GridSearchJob
from raysod.encoders.baselines import ProbabilityHead, probability_head
from raysod.encoders.card import EncoderCard
from raysod.geometry import TileGrid
from raysod.k2.motifs import fit_motifs, quantise, sample_rows
from raysod.metrics.cases import Case
from raysod.metrics.outliers import OutlierCount, OutlierFilter
from raysod.metrics.ranking import rank
from raysod.metrics.scorecard import Row
from raysod.pipelines.outliers import Screening
from raysod.pipelines.tasks import gather, spread
from raysod.store.features import FeatureSet

_MOST_PIECES = 256


@dataclass(frozen=True)
class Sprites:
    """One feature set, reduced to what every trial needs."""

    codebooks: dict[int, NDArray]
    grids: dict[str, TileGrid]
    motifs: dict[str, NDArray[np.uint8]]
    """[codebooks, N] for each slide."""
    training: dict[str, bool]
    """The training slides, and whether each is positive."""
    cases: list[Case]
    guessed: dict[str, NDArray[np.bool_]]
    """In place of outlines, the tiles of validation slides that `localize` takes for lesion."""
    outlier_counts: dict[str, OutlierCount]

    def agreement(self, maps: Mapping[str, NDArray]) -> Row:
        """A method's column of results: its mean AP against the guessed lesions, if any."""
        found = [rank(maps[id_], lesion)["ap"] for id_, lesion in self.guessed.items()]
        return {"val_agreement": float(np.mean(found))} if found else {}

    def of(self, slide_id: str, k: int) -> tuple[NDArray[np.uint8], TileGrid]:
        return self.motifs[slide_id][list(self.codebooks).index(k)], self.grids[slide_id]

    def for_trials(self) -> Sprites:
        """Without the outlines, which only FROC needs and which are slow to unpack."""
        return replace(self, cases=[replace(case, lesion=None) for case in self.cases])


def make_sprites(
    screening: Screening, job: GridSearchJob, name: str, lesions: Mapping[str, shapely.Geometry]
) -> tuple[Sprites, dict[str, dict[str, NDArray]]]:
    """Also gives the set's baseline maps, by kind and then by slide id."""
    study, outlier_filter = screening.study, screening.filters[name]
    features, card = study.sets[name], study.cards.get(name)
    baselines = list_baselines(card, job) if card else []
    training = {entry.slide_id: entry.label == study.positive for entry in study.split("train")}
    rows = sample_rows(
        [study.stored[name][id_].tiles for id_ in training], job.grid.sample_size, job.seed
    )
    picks = list(zip(training, rows, strict=True))
    step = -(-len(picks) // _MOST_PIECES)
    with study.run.terminal.progress(f"Motifs of {name}", len(picks), "slides") as advance:
        groups = [picks[start : start + step] for start in range(0, len(picks), step)]
        pieces = spread(_sample, [(features, group, outlier_filter) for group in groups])
        for group, piece in zip(groups, pieces, strict=True):
            ray.wait([piece], fetch_local=False)
            advance(len(group))
        (sample,) = spread(_joined, [tuple(pieces)])
        fitted = gather(fit_motifs, [(sample, k, job.seed) for k in job.grid.k])
        codebooks = dict(zip(job.grid.k, fitted, strict=True))
    head = None
    if "probability" in baselines:
        (head,) = gather(probability_head, [(card, job.prompts, study.positive)])
    shared = ray.put((list(codebooks.values()), head, "attention" in baselines, outlier_filter))
    calls = [(features, e.slide_id, e.slide_id not in training, shared) for e in study.entries]
    grids, motifs, counts = {}, {}, {}
    maps: dict[str, dict[str, NDArray]] = {kind: {} for kind in baselines}
    with study.run.terminal.progress(f"Sprites of {name}", len(calls), "slides") as advance:
        for entry, passed in zip(study.entries, gather(_reduce, calls, advance), strict=True):
            grids[entry.slide_id], motifs[entry.slide_id], own, outlier_count = passed
            counts[entry.slide_id] = OutlierCount(outlier_count, len(grids[entry.slide_id]))
            for kind, scores in own.items():
                maps[kind][entry.slide_id] = scores
    cases = [study.case(entry, grids[entry.slide_id]) for entry in study.split("val", "test")]
    truths = {id_: tile_truth(lesions[id_], grids[id_], AnnotationSettings()) for id_ in lesions}
    guessed = {id_: truth.positive for id_, truth in truths.items() if truth.positive.any()}
    return Sprites(codebooks, grids, motifs, training, cases, guessed, counts), maps


def list_baselines(card: EncoderCard, job: GridSearchJob) -> list[str]:
    """Return the kinds of baseline map to compute. A zero-shot map requires `job.prompts`."""
    has_classifier = card.library == "raysod" or job.prompts is not None
    kinds = card.baselines if job.baselines else ()
    return [kind for kind in kinds if kind != "probability" or has_classifier]


def _sample(
    features: FeatureSet, picks: Sequence[tuple[str, NDArray]], outlier_filter: OutlierFilter
) -> NDArray:
    sample = np.concatenate([features.take(slide_id, rows) for slide_id, rows in picks])
    return outlier_filter.replace_outliers(sample)


def _joined(*pieces: NDArray) -> NDArray:
    return np.concatenate(pieces)


def _reduce(
    features: FeatureSet,
    slide_id: str,
    held_out: bool,
    shared: tuple[Sequence[NDArray], ProbabilityHead | None, bool, OutlierFilter],
) -> tuple[TileGrid, NDArray[np.uint8], dict[str, NDArray], int]:
    codebooks, head, attention, outlier_filter = shared
    motifs, probabilities, outlier_count = [], [], 0
    for stored_block in features.blocks(slide_id):
        outliers = outlier_filter.find_outliers(stored_block)
        block = outlier_filter.replace_rows(stored_block, outliers)
        outlier_count += len(outliers)
        motifs.append(quantise(block, codebooks))
        if held_out and head:
            probabilities.append(head.probabilities(block))
    maps = {"probability": np.concatenate(probabilities)} if probabilities else {}
    if held_out and attention:
        maps["attention"] = features.read(slide_id, "attention")
    grid = features.grid(slide_id)
    _ = grid.cells  # Worked out once here, and not in every trial.
    return grid, np.concatenate(motifs, axis=1), maps, outlier_count
