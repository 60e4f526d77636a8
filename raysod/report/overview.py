"""The page's first screen: which model won, how good it is, against what, and on which slides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raysod.report.folder import Row, RunFolder
from raysod.report.localisation import Localisation
from raysod.report.notices import list_outlier_slides, list_warnings
from raysod.report.wording import (
    HEADLINE,
    SPLITS,
    counted,
    figure_text,
    interval_text,
    metric_term,
    metric_title,
)

_FEW, _MOST_CARDS = 30, 5


def overview(run: RunFolder, localised: Mapping[str, Localisation]) -> Row:
    summary = run.summary
    metrics = summary.get("metrics") or {}
    shown = [name for name in HEADLINE if metrics.get(f"test_{name}") is not None][:_MOST_CARDS]
    cards = [_card(run, name, localised.get(run.selected)) for name in shown]
    cohort = [
        (count, SPLITS.get(split, split)) for split, count in summary.get("slides", {}).items()
    ]
    order = list(SPLITS.values())
    cohort.sort(key=lambda part: order.index(part[1]) if part[1] in order else len(order))
    return {
        "warnings": list_warnings(summary),
        "outliers": list_outlier_slides(summary),
        "headline": _headline(run),
        "story": [line for line in (_model(run), _choice(run), _tested(run)) if line],
        "cards": cards,
        "counts": [] if cards else _counts(run),
        "compared": _compared(run, shown),
        "differences": _differences(run, shown),
        "groups": _groups(run),
        "unit": _counted_unit(run),
        "cohort": cohort,
        "notes": [*summary.get("notes", ()), *_caveats(run)],
    }


def _counted_unit(run: RunFolder) -> str:
    """`predict` counts slides even where its model judges patients."""
    return run.summary.get("unit", "slides")


def _headline(run: RunFolder) -> str:
    slides = counted(sum(run.summary.get("slides", {}).values()), _counted_unit(run))
    if run.summary["job"] == "predict":
        return f"Predictions for {slides}"
    if encoders := run.summary.get("encoders"):
        return f"{' and '.join(encoders)}, trained on {slides}"
    return run.selected or f"Tissue found on {slides}"


def _model(run: RunFolder) -> str:
    row = run.chosen
    source = f" on the feature set “{row['encoder']}”" if row.get("encoder") else ""
    if run.summary["job"] == "predict":
        return f"The model is {run.selected}."
    if row.get("kind") == "k2":
        window = f"their pairs up to {counted(row['r'], 'tiles')} apart" if row["r"] else "no pairs"
        return (
            f"A K2 prospector{source}, with {row['k']} motifs, {window}, and"
            f" {row['importance']} importance."
        )
    if row.get("kind") == "localize":
        return (
            f"A tile classifier{source}, learned from slide labels alone, whose scores take in"
            " each tile's neighbours."
        )
    if aggregator := row.get("aggregator"):
        coding = " after convolutional sparse coding" if row.get("csc") else ""
        return f"A multiple-instance model{source}, which pools with {aggregator}{coding}."
    return ""


def _choice(run: RunFolder) -> str:
    count, metric = run.summary.get("configurations", 1), run.summary.get("selected_by")
    if count < 2 or not metric:
        return ""
    return f"It is the best of {count:,} configurations by {metric_title(metric)}."


def _tested(run: RunFolder) -> str:
    labels = Counter(row["label"] for row in run.labelled(run.selected) if not row.get("repeat"))
    if not labels:
        return ""
    classes = ", ".join(f"{count:,} “{label}”" for label, count in sorted(labels.items()))
    tested = counted(labels.total(), run.unit)
    if run.cross_validated:
        return f"The figures below are from {tested} ({classes}), each held out in its turn."
    return f"The figures below are from {tested} that it did not learn from ({classes})."


def _card(run: RunFolder, name: str, localised: Localisation | None) -> Row:
    metrics, ends = run.summary["metrics"], run.summary.get("intervals", {}).get(f"test_{name}")
    title, meaning = metric_term(name, run.unit)
    # Results that predate `slide_macro_auroc` hold the mean over classes as `slide_auroc`.
    if name == "slide_auroc" and run.is_multiclass and "test_slide_macro_auroc" not in metrics:
        title, meaning = metric_term("slide_macro_auroc", run.unit)
    if name == "ap" and localised and localised.ap:
        meaning += (
            f" Chance is {localised.chance:.2f}; over {counted(len(localised.ap), 'slides')}."
        )
    if (spread := metrics.get(f"test_{name}_sd")) is not None:
        meaning += f" Standard deviation over repeats: {spread:.3f}."
    return {
        "title": title,
        "meaning": meaning,
        "value": metrics[f"test_{name}"],
        "ends": ends if interval_text(ends) else None,
    }


def _counts(run: RunFolder) -> list[tuple[str, str]]:
    """In place of metrics, where there is nothing to measure."""
    if run.calls:
        calls = Counter(row["predicted"] for row in run.calls.values())
        return [(f"{count:,}", f"called “{label}”") for label, count in calls.most_common()]
    counts = []
    for name, features in run.summary.get("features", {}).items():
        made = "imported"
        if tiling := features.get("recipe", {}).get("tiling"):
            made = f"{tiling['tile_px']} px at {tiling['mpp']:g} µm/px, in {features['precision']}"
        counts.append((f"{features['tiles']:,}", f"tiles in “{name}” ({made})"))
    return counts


def _compared(run: RunFolder, names: list[str]) -> Row | None:
    baselines = run.summary.get("baselines")
    return _table(run, {run.selected: run.summary} | baselines, names) if baselines else None


def _groups(run: RunFolder) -> Row | None:
    groups = {
        f"{site} ({counted(described['slides'], 'slides')})": described
        for site, described in (run.summary.get("by_site") or {}).items()
    }
    if metrics := run.summary.get("by_patient"):
        groups[f"By patient ({counted(metrics['patients'], 'patients')})"] = {"metrics": metrics}
    return _table(run, groups, HEADLINE)


def _table(run: RunFolder, described: Mapping[str, Row], names: Sequence[str]) -> Row | None:
    """Test metrics with their intervals. A column that is empty in every row is left out."""
    names = [
        name
        for name in names
        if any(row["metrics"].get(f"test_{name}") is not None for row in described.values())
    ]
    rows = [(title, [_cell(row, f"test_{n}") for n in names]) for title, row in described.items()]
    titles = [metric_term(name, run.unit).title for name in names]
    return {"titles": titles, "rows": rows} if names else None


def _cell(described: Row, column: str) -> tuple[str, str]:
    ends = described.get("intervals", {}).get(column)
    return figure_text(described["metrics"].get(column)), interval_text(ends)


def _differences(run: RunFolder, names: list[str]) -> list[str]:
    lines = []
    for name in (name for name in names if name in ("ap", "slide_auroc")):
        gap: Any = run.summary.get("difference_from_best_baseline", {}).get(f"test_{name}")
        if gap and None not in gap.values():
            clear = gap["low"] > 0 or gap["high"] < 0
            verdict = "unlikely to be chance" if clear else "which could be chance"
            lines.append(
                f"{metric_term(name, run.unit).title} {figure_text(gap['difference'], '+')}"
                f" ({interval_text([gap['low'], gap['high']])}), {verdict}"
            )
    return lines


def _caveats(run: RunFolder) -> list[str]:
    summary = run.summary
    lines = [
        f"Maps are not shown, because the embeddings are no longer in {directory}."
        for directory in run.missing_feature_directories
    ]
    tested = sum(not row.get("repeat") for row in run.labelled(run.selected))
    if 0 < tested < _FEW:
        lines.append(
            f"With only {counted(tested, run.unit)} to test on, the figures are rough, and their"
            " intervals may be too narrow."
        )
    intervals = [summary.get("intervals", {}).get(f"test_{name}") for name in HEADLINE]
    if any(interval_text(ends) and ends[0] == ends[1] for ends in intervals):
        lines.append(
            "An interval with no width means that every resample gave the same figure, not that"
            " the figure is certain."
        )
    if bare := summary.get("positive_slides_without_annotation"):
        lines.append(
            f"Map figures leave out {counted(len(bare), 'positive slides')} with no annotation."
        )
    if (lost := (summary.get("metrics") or {}).get("test_lesion_lost") or 0) >= 0.005:
        lines.append(
            f"On average {lost:.0%} of a slide's annotated area lies outside its tiles. Map AP does"
            " not count that area."
        )
    return lines
