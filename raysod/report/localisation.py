"""Maps against annotations, slide by slide: what results.parquet holds only as means."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from raysod.cohort import tile_truth
from raysod.metrics.froc import Findings, Froc, Lesions, detections
from raysod.metrics.ranking import rank
from raysod.report.folder import RunFolder

STEPS = np.linspace(0, 1, 201)
"""The recalls, and the false-positive rates, at which slides' curves are averaged."""


@dataclass
class Localisation:
    """Of one method. All but `findings` are of the positive slides that have lesion tiles."""

    ap: dict[str, float] = field(default_factory=dict)
    truths: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    precisions: list[NDArray] = field(default_factory=list)
    sensitivities: list[NDArray] = field(default_factory=list)
    findings: list[Findings] = field(default_factory=list)

    @property
    def chance(self) -> float:
        """The mean AP of a map that knows nothing."""
        return float(np.mean([truth.mean() for truth in self.truths.values()]))

    def add_tiles(self, slide_id: str, scores: NDArray, truth: NDArray[np.bool_]) -> None:
        order = np.argsort(-scores)
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        hits = np.cumsum(truth[order])[ends]
        recall, false_alarms = hits / hits[-1], ends + 1 - hits
        self.ap[slide_id] = rank(scores, truth)["ap"]
        self.truths[slide_id] = truth
        reached = np.searchsorted(recall, np.maximum(STEPS, recall[hits > 0][0]))
        self.precisions.append((hits / (ends + 1))[reached])
        if false_alarms[-1]:
            rates = np.append(0, false_alarms / false_alarms[-1])
            self.sensitivities.append(np.interp(STEPS, rates, np.append(0, recall)))

    def froc(self, most: float) -> tuple[NDArray, NDArray] | None:
        """The curve up to `most` false positives a slide; None if no lesion counts."""
        if not any(len(slide.lesions) for slide in self.findings):
            return None
        rates, found = Froc(self.findings).curve()
        kept = rates <= most
        return np.append(rates[kept], most), np.append(found[kept], np.interp(most, rates, found))


def localise(run: RunFolder) -> dict[str, Localisation]:
    """By method; empty if no slide with a map is annotated."""
    judged = [
        slide
        for slide in run.slides.values()
        if slide.label is not None
        and run.judges(slide.slide_id)
        and any(slide.slide_id in maps for maps in run.maps.values())
        # A positive slide without outlines would make its true detections false.
        and (slide.label != run.positive or slide.lesion is not None)
    ]
    if not any(slide.label == run.positive for slide in judged):
        return {}
    measured = {method: Localisation() for method in run.maps}
    sized = True
    for slide in judged:
        outline = slide.outline() if slide.label == run.positive else None
        truths, lesions = {}, None
        for method, maps in run.maps.items():
            grid, scores = maps.read(slide.slide_id)
            if outline is not None:
                if maps.features not in truths:
                    truths[maps.features] = tile_truth(outline, grid, run.annotations).positive
                if truths[maps.features].any():
                    measured[method].add_tiles(slide.slide_id, scores, truths[maps.features])
            sized = sized and grid.mpp is not None
            if sized and grid.mpp:
                lesions = lesions or Lesions.of(outline, grid.mpp)
                found = detections(scores, grid, run.evaluation.suppression_um / grid.mpp)
                measured[method].findings.append(lesions.judge(*found))
    if not sized:
        for localisation in measured.values():
            localisation.findings.clear()
    return measured
