"""The warnings about a run's figures, worded once for the terminal and the report."""

from typing import Any

from raysod.report.wording import counted, interval_text

_CHANCE_AUROC = 0.5
_AUROC_METRICS = {
    "slide_auroc": ("AUROC", "the labels"),
    "slide_macro_auroc": ("macro AUROC", "the labels"),
    "auroc": ("map AUROC", "where lesions are"),
}
"""For each metric, its title and the ground truth that it is measured against."""


def list_warnings(summary: dict[str, Any]) -> list[str]:
    """Return what a reader must know before reading the figures of `summary`."""
    warnings = _list_chance_warnings(summary.get("intervals", {}))
    if methods := summary.get("diverged_methods"):
        warnings.append(
            f"Training diverged for {', '.join(methods)}, which the comparison therefore omits."
            " Lower learning_rate to include it."
        )
    if slides := {slide["slide_id"] for slide in summary.get("outlier_slides", ())}:
        count = counted(len(slides), summary.get("unit", "slides"))
        warnings.append(
            f"Feature values far outside the training range were found in {count}, and replaced"
            " by the training median."
        )
    return warnings


def list_outlier_slides(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the id and a description of each slide with outliers, the excluded ones first."""
    slides = sorted(summary.get("outlier_slides", ()), key=lambda slide: not slide["excluded"])
    return [
        (
            slide["slide_id"],
            f"outliers in {slide['outlier_count']:,} of {slide['tile_count']:,} "
            + (f"tiles of {slide['features']}" if slide["features"] else "instances")
            + "; not used to train or validate, and any prediction for it is unreliable"
            * slide["excluded"],
        )
        for slide in slides
    ]


def _list_chance_warnings(intervals: dict[str, Any]) -> list[str]:
    warnings = []
    for metric, (title, subject) in _AUROC_METRICS.items():
        bounds = intervals.get(f"test_{metric}", ())
        if not interval_text(bounds) or bounds[0] > _CHANCE_AUROC:
            continue
        interval = f"the 95% interval of its test {title}, {interval_text(bounds)},"
        warnings.append(
            f"The model is worse than chance at predicting {subject}: {interval} lies below 0.5."
            if bounds[1] < _CHANCE_AUROC
            else f"The model may have learned nothing about {subject}: {interval} includes"
            " chance (0.5)."
        )
    return warnings
