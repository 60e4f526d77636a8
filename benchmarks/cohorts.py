"""A finished run's slides, with their embeddings and truth, for methods that run outside a job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from raysod.cohort import tile_truth
from raysod.metrics import Case
from raysod.metrics.ranking import rank
from raysod.pipelines.result import Result
from raysod.report.folder import RunFolder


@dataclass(frozen=True)
class Slide:
    split: str
    case: Case
    truth: np.ndarray
    read: Callable[[], np.ndarray]


def read_slides(result: Result) -> list[Slide]:
    run, slides = RunFolder(result.folder, result.summary), []
    (features,) = run.sets.values()
    for name, record in run.slides.items():
        grid, lesion = features.grid(name), record.outline()
        truth = np.zeros(len(grid), bool)
        if lesion is not None:
            truth = tile_truth(lesion, grid, run.annotations).positive
        case = Case(name, record.split, record.label == run.positive, grid, truth, lesion)
        slides.append(Slide(record.split, case, truth, partial(features.read, name)))
    return slides


def mean_ap(slides: list[Slide], maps: list[np.ndarray]) -> float:
    return np.nanmean([rank(m, slide.truth)["ap"] for m, slide in zip(maps, slides, strict=True)])
