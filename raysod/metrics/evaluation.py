"""The full evaluation of one method: every metric, FROC, and intervals over patients."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raysod.config.evaluation import Evaluation
from raysod.errors import InputError
from raysod.metrics.cases import Case
from raysod.metrics.confusion import THRESHOLDED
from raysod.metrics.decision import Decision, fit_calibration, fit_tile_threshold
from raysod.metrics.froc import Froc, Lesions, detections
from raysod.metrics.maps import THRESHOLDS, as_map
from raysod.metrics.ranking import RANKING
from raysod.metrics.scorecard import (
    SPLITS,
    Measured,
    Row,
    decision_metrics,
    defined_mean,
    measure,
    summarise,
)

_SHARES = {
    "slide_sensitivity": (True,),
    "slide_specificity": (False,),
    "slide_accuracy": (True, False),
}
"""The metrics that are a share of slides, and the classes that each is taken over."""
_OF_SLIDES = re.compile("slide_|marked_|clean_")
_Z = 1.959964


@dataclass(frozen=True)
class Evaluated:
    row: Row
    """The method's columns of results.parquet: `val_ap`, `test_ap`, `test_froc` and so on."""
    slides: list[Measured]
    resampled: dict[str, NDArray]
    """Each headline test metric on every bootstrap resample of the patients."""
    decision: Decision | None
    """What validation settles; None unless it has positive and negative slides."""

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """A 95% percentile interval for each headline test metric.

        Four right out of four stay right in every resample, so the interval of a share of slides
        is never narrower than Wilson's for that many patients.
        """
        intervals = {name: _interval(values) for name, values in self.resampled.items()}
        tested = [slide.case for slide in self.slides if slide.case.split == "test"]
        for name, sides in _SHARES.items():
            patients = {c.patient or c.slide_id for c in tested if c.positive in sides}
            if name in intervals and patients:
                ends = (*intervals[name], *_wilson(self.row[f"test_{name}"], len(patients)))
                intervals[name] = float(np.min(ends)), float(np.max(ends))
        return intervals

    def of_tiles(self) -> Evaluated:
        """Without what it says of whole slides, for a model that judges them in its own way."""
        row, resampled = (
            {name: value for name, value in values.items() if not _OF_SLIDES.search(name)}
            for values in (self.row, self.resampled)
        )
        return Evaluated(row, self.slides, resampled, None)


def evaluate(
    cases: Sequence[Case],
    maps: Mapping[str, ArrayLike],
    model_scores: Mapping[str, float] | None = None,
    *,
    absolute: bool = False,
    rule: str | None = None,
    fixed: Row | None = None,
    use_outlines: bool = True,
    settings: Evaluation | None = None,
    seed: int = 0,
) -> Evaluated:
    """Evaluate anyone's maps: for each slide id, a score for each tile of its grid.

    `model_scores` are the method's own slide scores, if it has any. `absolute` is for attention,
    whose sign means nothing. `rule` fixes the decision rule instead of choosing it on validation.
    `fixed` gives thresholds (`slide_threshold`, `dice_threshold` and so on) where there are no
    validation slides to fit them on. Without `use_outlines`, outlines only measure: the threshold
    for lesions is set as if there were none.
    """
    settings = settings or Evaluation()
    if missing := [case.slide_id for case in cases if case.slide_id not in maps]:
        raise InputError(*(f"there is no map for slide {slide_id}" for slide_id in missing))
    slides, checked = [], {}
    for case in cases:
        scores = as_map(maps[case.slide_id], case.grid, f"the map of {case.slide_id}")
        checked[case.slide_id] = scores = np.abs(scores) if absolute else scores
        own = np.nan if model_scores is None else model_scores[case.slide_id]
        slides.append(measure(case, scores[:, None], np.array([own], dtype=np.float64)))
    row = summarise(slides, rule, fixed)[0]
    resampled: dict[str, NDArray] = {}
    for split in SPLITS:
        members = [slide for slide in slides if slide.case.split == split]
        # A positive slide without outlines would make its true detections false.
        judged = np.array([not s.case.positive or s.case.lesion is not None for s in members], bool)
        froc = _froc([s.case for s in compress(members, judged)], checked, settings)
        if froc is not None:
            row[f"{split}_froc"] = froc.score()
        if lost := [s.case.lost for s in members if s.case.positive and s.case.lost is not None]:
            row[f"{split}_lesion_lost"] = float(np.mean(lost))
        if split == "test" and members:
            patients = [s.case.patient or s.case.slide_id for s in members]
            draws = list(patient_draws(patients, settings.resamples, seed))
            resampled = _resample(members, row, draws)
            if froc is not None:
                weights = (np.bincount(draw, minlength=len(members))[judged] for draw in draws)
                resampled["froc"] = np.array([froc.score(counts) for counts in weights])
    decision = _decide(slides, checked, row, absolute, use_outlines)
    if (
        threshold := decision.tile_threshold if decision else (fixed or {}).get("tile_threshold")
    ) is not None:
        row |= _marking(cases, checked, threshold)
    return Evaluated(row, slides, resampled, decision)


def compare(method: Evaluated, baseline: Evaluated) -> dict[str, dict[str, float]]:
    """The method's test metrics less the baseline's, with 95% intervals from paired resamples.

    Both must have been evaluated on the same slides with the same seed.
    """
    if [s.case.slide_id for s in method.slides] != [s.case.slide_id for s in baseline.slides]:
        raise InputError("methods can be compared only on the same slides, in the same order")
    compared = {}
    for name in (name for name in method.resampled if name in baseline.resampled):
        low, high = _interval(method.resampled[name] - baseline.resampled[name])
        difference = method.row[f"test_{name}"] - baseline.row[f"test_{name}"]
        compared[name] = {"difference": difference, "low": low, "high": high}
    return compared


def _decide(
    slides: list[Measured],
    maps: Mapping[str, NDArray],
    row: Row,
    absolute: bool,
    use_outlines: bool,
) -> Decision | None:
    members = [slide for slide in slides if slide.case.split == "val"]
    scores, positive = _slide_scores(members, row)
    if positive.all() or not positive.any():
        return None
    return Decision(
        row["slide_rule"],
        absolute,
        row["slide_threshold"],
        *fit_calibration(scores, positive),
        fit_tile_threshold([slide.case for slide in members], maps, use_outlines),
        sorted(scores[positive].tolist()),
    )


def _marking(cases: Sequence[Case], maps: Mapping[str, NDArray], threshold: float) -> Row:
    """What the threshold for lesions does to whole slides."""
    shares = defaultdict(list)
    for case in cases:
        marked = maps[case.slide_id].astype(np.float64) > threshold
        name = "marked_positives" if case.positive else "clean_negatives"
        shares[f"{case.split}_{name}"].append(marked.any() == case.positive)
        if case.has_lesion_tiles:
            shares[f"{case.split}_marked_on_lesion"].append(marked[case.truth].any())
    return {name: float(np.mean(values)) for name, values in shares.items()}


def _slide_scores(slides: list[Measured], row: Row) -> tuple[NDArray, NDArray[np.bool_]]:
    scores = np.array([slide.scores[row["slide_rule"]][0] for slide in slides])
    return scores, np.array([slide.case.positive for slide in slides], dtype=bool)


def _froc(cases: list[Case], maps: Mapping[str, NDArray], settings: Evaluation) -> Froc | None:
    """None without outlines, or without the pixel size that FROC's distances need."""
    if not any(case.positive for case in cases):
        return None
    findings = []
    for case in cases:
        if case.grid is None or (mpp := case.grid.mpp) is None:
            return None
        found = detections(maps[case.slide_id], case.grid, settings.suppression_um / mpp)
        findings.append(Lesions.of(case.lesion if case.positive else None, mpp).judge(*found))
    return Froc(findings)


def patient_draws(patients: Sequence[str], resamples: int, seed: int) -> Iterator[NDArray]:
    """Indices of the slides of patients drawn with replacement, given each slide's patient."""
    numbers = np.unique(patients, return_inverse=True)[1]
    count, rng = numbers.max() + 1, np.random.default_rng(seed)
    for _ in range(resamples):
        times = np.bincount(rng.integers(count, size=count), minlength=count)
        yield np.repeat(np.arange(len(numbers)), times[numbers])


def _resample(slides: list[Measured], row: Row, draws: list[NDArray]) -> dict[str, NDArray]:
    scores, positive = _slide_scores(slides, row)
    decided = [decision_metrics(scores[d], positive[d], row["slide_threshold"]) for d in draws]
    resampled = {name: np.array([metrics[name] for metrics in decided]) for name in decided[0]}
    if any(slide.tiles for slide in slides):
        names = (*RANKING, "dispersal", *THRESHOLDED)
        values = np.array([[_tile_metric(slide, name, row) for name in names] for slide in slides])
        means = np.array([defined_mean(values[draw]) for draw in draws])
        resampled |= dict(zip(names, means.T, strict=True))
    return resampled


def _tile_metric(slide: Measured, name: str, row: Row) -> float:
    if not slide.tiles:
        return np.nan
    if name in THRESHOLDED:
        return slide.tiles[f"{name}_curve"][0, THRESHOLDS.searchsorted(row[f"{name}_threshold"])]
    return slide.tiles[name][0]


def _wilson(share: float, count: int) -> NDArray:
    reach = _Z * np.sqrt(count * share * (1 - share) + _Z**2 / 4) * np.array([-1, 1])
    return ((count * share + _Z**2 / 2 + reach) / (count + _Z**2)).clip(0, 1)


def _interval(values: NDArray) -> tuple[float, float]:
    """Resamples in which the metric is undefined, as with one class only, are passed over."""
    defined = values[~np.isnan(values)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return float(low), float(high)
