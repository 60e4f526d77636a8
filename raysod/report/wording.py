"""What metrics and settings are called where a person reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from raysod.config.k2 import K2Grid
from raysod.config.mil import MilSettings


class Term(NamedTuple):
    title: str
    meaning: str = ""


METRICS = {
    "ap": Term(
        "Map AP",
        "Average precision: how cleanly a map puts a slide's lesion tiles before the rest.",
    ),
    "froc": Term("FROC", "The share of lesions found, averaged over ¼ to 8 false alarms a slide."),
    "slide_auroc": Term(
        "Slide AUROC", "How often a positive slide outscores a negative one. Chance is 0.5."
    ),
    "slide_macro_auroc": Term(
        "Macro AUROC",
        "The mean, over classes, of how well each is told from the rest. Chance is 0.5.",
    ),
    "slide_sensitivity": Term("Sensitivity", "The share of positive slides called positive."),
    "slide_specificity": Term("Specificity", "The share of negative slides called negative."),
    "slide_accuracy": Term("Accuracy", "The share of all calls that are right."),
    "slide_balanced_accuracy": Term(
        "Balanced accuracy", "The share of right calls in each class, averaged over the classes."
    ),
    "slide_ap": Term("Slide AP", "Average precision of the slide scores."),
    "slide_macro_ap": Term("Macro AP", "The mean, over classes, of each one's slide AP."),
    "auroc": Term("Map AUROC", "How often a lesion tile outscores another tile of its slide."),
    "dice": Term("Dice", "The overlap between marked tiles and lesion tiles."),
    "precision": Term("Precision", "The share of marked tiles that are lesion."),
    "recall": Term("Recall", "The share of lesion tiles that are marked."),
    "mcc": Term("MCC", "The correlation between marked tiles and lesion tiles."),
    "balanced_accuracy": Term(
        "Tile balanced accuracy", "The mean of the shares right among lesion and other tiles."
    ),
    "accuracy": Term("Tile accuracy", "The share of tiles that are marked rightly."),
    "agreement": Term(
        "Agreement",
        "Map AP against the lesions that `localize` finds, where there are no outlines.",
    ),
    "loss": Term("Loss", "What training minimises; lower is better."),
    "dispersal": Term(
        "Dispersal", "The mean size of the marked regions over their number; low is scattered."
    ),
}
HEADLINE = tuple(METRICS)[:7]
SPLITS = {
    "train": "training",
    "val": "validation",
    "test": "test",
    "all": "in all",
    "seen": "seen by the model",
}
_SETTINGS = {
    "k": Term("k", "motifs"),
    "r": Term("r", "window radius"),
    "alpha": Term("α", "significance level"),
    "tau": Term("τ", "least fold change"),
    "csc": Term("CSC", "sparse coding"),
    "flops": Term("FLOPs", "operations a bag"),
}
CHOSEN_SETTINGS = {"encoder", *K2Grid.model_fields, *MilSettings.model_fields}
"""Other columns, such as a model's size, follow from these."""
_RESULT_PREFIXES = ("val_", "test_", "slide_", "train_")
_NOT_SETTINGS = ("method", "selected")


def metric_term(name: str, unit: str) -> Term:
    """For runs that call bags or patients rather than slides."""
    title, meaning = METRICS[name]
    if not name.startswith("slide_"):
        return Term(title, meaning)
    one = unit.removesuffix("s")
    return Term(title.replace("Slide", one.capitalize()), meaning.replace("slide", one))


def metric_title(column: str) -> str:
    """`val_ap` is "Map AP (validation)"."""
    split, _, name = column.partition("_")
    return f"{(METRICS.get(name) or setting_term(name)).title} ({SPLITS[split]})"


def figure_text(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}.3f}".replace("-", "−")


def signed_text(value: float) -> str:
    return f"{value:+.3g}".replace("-", "−") if value else "0"


def interval_text(ends: Sequence[float | None] | None) -> str:
    return " to ".join(map(figure_text, ends)) if ends and None not in ends else ""


def setting_term(name: str) -> Term:
    return _SETTINGS.get(name) or Term(name.replace("_", " ").capitalize())


def setting_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return "-".join(map(setting_text, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def varied_settings(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The columns of results.parquet that are not results, and that differ between these rows."""
    return [
        name
        for name in dict.fromkeys(name for row in rows for name in row)
        if name not in _NOT_SETTINGS
        and not name.startswith(_RESULT_PREFIXES)
        and not name.endswith("_threshold")
        and len({str(row[name]) for row in rows if row.get(name) is not None}) > 1
    ]


def counted(count: int, noun: str) -> str:
    """`noun` is plural: "1 slide", "2 slides"."""
    return f"{count:,} {noun.removesuffix('s') if count == 1 else noun}"
