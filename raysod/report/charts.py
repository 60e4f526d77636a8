"""Which figures a run has the data for, and the words that go beside each."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from raysod.metrics.froc import RATES, SMALLEST_LESION
from raysod.report import plots
from raysod.report.colours import SERIES
from raysod.report.figures import slide_scores
from raysod.report.folder import RunFolder
from raysod.report.localisation import STEPS, Localisation
from raysod.report.style import Plot
from raysod.report.wording import CHOSEN_SETTINGS, counted, metric_title, varied_settings

_YARDSTICKS = (
    "val_ap",
    "val_slide_auroc",
    "val_slide_macro_auroc",
    "test_slide_accuracy",
    "test_slide_auroc",
)


class Chart(NamedTuple):
    title: str
    words: str
    plot: Plot


def slide_charts(run: RunFolder) -> Iterator[Chart]:
    if not (scored := slide_scores(run)):
        return
    pooled = " All folds and repeats are pooled." if run.cross_validated else ""
    yield Chart(
        "ROC",
        f"As the threshold falls, more “{run.positive}” {run.unit} are found and more others are"
        f" flagged. Nearer the top left is better; the grey line is chance.{pooled}",
        plots.roc(scored),
    )
    yield Chart(
        "Precision and recall",
        f"Of the {run.unit} that are flagged, the share that really are “{run.positive}”. It"
        f" holds only for a cohort with this share of them, which is the grey line.{pooled}",
        plots.precision_recall(scored),
    )


def map_charts(localised: Mapping[str, Localisation]) -> Iterator[Chart]:
    methods = list(localised.items())[: len(SERIES)]
    if measured := {method: own for method, own in methods if own.ap}:
        first = next(iter(measured.values()))
        lines = {method: (STEPS, np.mean(own.precisions, 0)) for method, own in measured.items()}
        yield Chart(
            "Precision and recall of tiles",
            "Of the tiles that are marked, the share that is lesion, as more of the lesion is"
            f" covered: the mean of {counted(len(first.ap), 'annotated slides')}. The area under a"
            " line is its Map AP; the grey line is chance.",
            plots.curves(lines, "Recall", "Precision", ([0, 1], [first.chance] * 2)),
        )
    if lines := {
        method: (np.append(0, STEPS), np.append(0, np.mean(own.sensitivities, 0)))
        for method, own in methods
        if own.sensitivities
    }:
        yield Chart(
            "ROC of tiles",
            "Lesion tiles marked against other tiles marked, on the same slides. Where lesions are"
            " small, this looks better than the map does.",
            plots.curves(lines, "Share of other tiles marked", "Recall", ([0, 1], [0, 1])),
        )
    if found := {method: curve for method, own in methods if (curve := own.froc(max(RATES)))}:
        yield Chart(
            "FROC",
            "Lesions hit by a peak of the map, against peaks that hit none. The score is the mean"
            f" height of the dots. Lesions under {SMALLEST_LESION}\u00a0µm do not count.",
            plots.froc(found, RATES),
        )


def threshold_charts(run: RunFolder) -> Iterator[Chart]:
    rows = {row["method"]: row for row in run.results if row.get("test_dice_curve")}
    if shown := [rows[method] for method in run.methods if method in rows][: len(SERIES)]:
        yield Chart(
            "How much the threshold matters",
            "Each map is scaled from 0 to 1 over its own slide, and tiles above the threshold"
            " are marked. A flat line forgives a poor threshold. Dots mark the thresholds that"
            " were chosen on validation slides, or 0.5 where none could be.",
            plots.threshold_curves(shown),
        )


def search_charts(run: RunFolder) -> Iterator[Chart]:
    both = [
        row
        for row in run.results
        if row.get("test_ap") is not None or row.get("val_ap") is not None
    ]
    if len(both) > 1:
        yield Chart(
            "Classification against localisation",
            "Each mark is one method. Further right, it tells slides apart better; further up, it"
            " finds lesions better. A method can do one without the other.",
            plots.grid(both),
        )
    rivals = [row for row in run.results if row.get("kind") == run.chosen.get("kind")]
    for metric in (run.summary.get("selected_by"), *_YARDSTICKS):
        rows = [row for row in rivals if row.get(metric or "") is not None]
        if metric and (settings := [s for s in varied_settings(rows) if s in CHOSEN_SETTINGS]):
            ranged = " Upright lines are 95% intervals." * plots.has_intervals(rows, metric)
            yield Chart(
                "What each setting does",
                f"{metric_title(metric)} of every configuration, against one setting at a time."
                f" Bars are means, and the ring is the model at the top of this page.{ranged}",
                plots.ablations(rows, settings, metric),
            )
            return


def training_charts(run: RunFolder) -> Iterator[Chart]:
    trained = list(dict.fromkeys(row["method"] for row in run.history))
    if not trained:
        return
    # Encoders minimise different things, so their losses share no axis.
    if not run.selected:
        for alias in trained:
            words = "The loss should fall and then level off. If it still falls, train for longer."
            rows = [row for row in run.history if row["method"] == alias]
            yield Chart(alias, words, plots.learning_curves(rows))
        return
    shown = sorted(trained, key=lambda method: method != run.selected)[: len(SERIES)]
    some = f" These are {len(shown)} of {len(trained)} methods." * (len(shown) < len(trained))
    folds = " Thin lines are single folds of the first method." * run.cross_validated
    words = "The loss should fall and then level off."
    if any(row.get("val_loss") is not None for row in run.history):
        words += f" If it rises on validation, the model is learning its {run.unit} by heart."
    yield Chart(
        "Learning curves",
        words + folds + some,
        plots.learning_curves(
            [r for method in shown for r in run.history if r["method"] == method]
        ),
    )
