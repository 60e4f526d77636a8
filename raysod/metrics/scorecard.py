"""From the maps of a cohort to rows of results. Every choice is made on validation slides."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.metrics.cases import Case
from raysod.metrics.confusion import THRESHOLDED, confusion_metrics
from raysod.metrics.maps import THRESHOLDS, measure_maps
from raysod.metrics.ranking import rank
from raysod.metrics.rules import MODEL_RULE, fit_threshold, slide_scores

type Row = dict[str, Any]
SPLITS = ("val", "test")


@dataclass(frozen=True)
class Measured:
    """M methods on one slide."""

    case: Case
    scores: dict[str, NDArray]
    """[M] slide scores by each rule. The model's own is NaN for a method that has none."""
    tiles: dict[str, NDArray]
    """What `measure_maps` gives; empty where the slide has no lesion tiles."""


def measure(case: Case, maps: NDArray, model_scores: NDArray) -> Measured:
    """Measure M methods' maps [N, M] and own slide scores [M] on one slide."""
    if case.grid is None:
        return Measured(case, {MODEL_RULE: model_scores}, {})
    scores = {MODEL_RULE: model_scores} | slide_scores(maps, case.grid)
    if case.truth is None or not case.has_lesion_tiles:
        return Measured(case, scores, {})
    return Measured(case, scores, measure_maps(maps, case.truth, case.grid))


def summarise(
    slides: list[Measured], rule: str | None = None, fixed: Row | None = None
) -> list[Row]:
    """A row for each method. Without a `rule`, each gets the one that ranks validation best.

    Thresholds that no validation slide can settle come from `fixed`. Failing that, maps are cut at
    0.5, and slides are only ranked.
    """
    fixed = fixed or {}
    splits = {split: [s for s in slides if s.case.split == split] for split in SPLITS}
    means = {split: _tile_means(members) for split, members in splits.items()}
    rule_names = min((slide.scores for slide in slides), key=len)
    cohorts = {
        split: (
            np.array([slide.case.positive for slide in members]),
            {name: np.stack([s.scores[name] for s in members]) for name in rule_names},
        )
        for split, members in splits.items()
        if members
    }
    return [
        _map_columns(means, method, fixed) | _slide_columns(cohorts, method, rule, fixed)
        for method in range(len(slides[0].scores[MODEL_RULE]))
    ]


def decision_metrics(scores: NDArray, positive: NDArray[np.bool_], threshold: float) -> Row:
    """How well slide scores rank, and how well they decide at the threshold."""
    ranked = {f"slide_{name}": value for name, value in rank(scores, positive).items()}
    if np.isnan(threshold):
        return ranked
    called = scores > threshold
    counts = (called[positive].sum(), called[~positive].sum(), positive.sum(), (~positive).sum())
    decided = confusion_metrics(*counts)
    return ranked | {
        "slide_accuracy": float(decided["accuracy"]),
        "slide_balanced_accuracy": float(decided["balanced_accuracy"]),
        "slide_sensitivity": float(decided["recall"]) if positive.any() else np.nan,
        "slide_specificity": float(decided["specificity"]) if not positive.all() else np.nan,
    }


def defined_mean(values: NDArray) -> NDArray:
    """The mean over slides (axis 0) of the values that are defined; NaN where none is."""
    defined = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(defined, values, 0).sum(axis=0) / defined.sum(axis=0)


def _tile_means(slides: list[Measured]) -> dict[str, NDArray]:
    measured = [slide.tiles for slide in slides if slide.tiles]
    names = measured[0] if measured else ()
    return {name: defined_mean(np.stack([tiles[name] for tiles in measured])) for name in names}


def _map_columns(means: dict[str, dict[str, NDArray]], method: int, fixed: Row) -> Row:
    row: Row = {}
    for split, mean in means.items():
        row |= {f"{split}_{name}": values[method].tolist() for name, values in mean.items()}
        for name in THRESHOLDED if mean else ():
            curve = mean[f"{name}_curve"][method]
            best = THRESHOLDS.searchsorted(fixed.get(f"{name}_threshold", 0.5))
            if means["val"]:
                best = means["val"][f"{name}_curve"][method].argmax()
            row[f"{name}_threshold"] = float(THRESHOLDS[best])
            row[f"{split}_{name}"] = float(curve[best])
            row[f"{split}_{name}_stability"] = float(np.ptp(curve))
            if split == "test":
                row[f"test_{name}_optimistic"] = float(curve.max())
    return row


def _slide_columns(
    cohorts: dict[str, tuple[NDArray, dict[str, NDArray]]],
    method: int,
    rule: str | None,
    fixed: Row,
) -> Row:
    row: Row = {}
    for split, (positive, scores) in cohorts.items():
        rules = [name for name in scores if not np.isnan(scores[name][0, method])]
        for name in rules:
            ranked = rank(scores[name][:, method], positive)
            row[f"{split}_slide_auroc_{name}"] = ranked["auroc"]
            row[f"{split}_slide_auprc_{name}"] = ranked["auprc"]
    rule = rule or max(rules, key=lambda name: row.get(f"val_slide_auroc_{name}", 0))
    threshold = fixed.get("slide_threshold", np.nan)
    if "val" in cohorts:
        positive, scores = cohorts["val"]
        threshold = fit_threshold(scores[rule][:, method], positive)
    for split, (positive, scores) in cohorts.items():
        for name, value in decision_metrics(scores[rule][:, method], positive, threshold).items():
            row[f"{split}_{name}"] = value
    return row | {"slide_rule": rule, "slide_threshold": threshold}
