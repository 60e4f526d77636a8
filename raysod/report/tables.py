"""The page's tables, as the columns and rows that table.js sorts and filters."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from raysod.report.folder import Row, RunFolder
from raysod.report.plots import THRESHOLDED
from raysod.report.wording import (
    CHOSEN_SETTINGS,
    METRICS,
    SPLITS,
    metric_term,
    setting_term,
    setting_text,
    varied_settings,
)

_MOST_CHOICES = 16
_FIRST_FACTS = ("parameters", "features_kept")
_FIRST_METRICS = ("loss", "ap", "slide_auroc", "slide_macro_auroc", "slide_accuracy")
_SLIDE_COLUMNS = {
    "id": ("Slide", None),
    "site": ("Site", None),
    "label": ("Label", None),
    "predicted": ("Called", None),
    "outcome": ("Outcome", None),
    "score": ("Score", 3),
    "ap": ("Map AP", 3),
    "count": ("Tiles", 0),
    "area": ("Their area, mm²", 2),
    "mpp": ("µm a pixel", 3),
}


def results_table(run: RunFolder) -> Row | None:
    """Every method, the selected one first and the rest by what chose it."""
    if len(run.results) < 2:
        return None
    chooser = run.summary.get("selected_by") or ""
    sign = 1 if chooser.endswith("loss") else -1
    rows = sorted(
        run.results,
        key=lambda row: (
            row["method"] != run.selected,
            row.get(chooser) is None,
            sign * (row.get(chooser) or 0),
        ),
    )
    columns = [_column(rows, "method", "Method")]
    for name in varied_settings(rows):
        title, meaning = setting_term(name)
        column = _column(rows, name, title, group="Settings") | {"help": meaning}
        if name not in (*CHOSEN_SETTINGS, "kind", "state"):
            column |= {"extra": name not in _FIRST_FACTS, "choices": []}
        columns.append(column)
    for split, name in product(("val", "test"), METRICS):
        key, (title, meaning) = f"{split}_{name}", metric_term(name, run.unit)
        if filled := sum(row.get(key) is not None for row in rows):
            column = _column(rows, key, title, 3, SPLITS[split].capitalize())
            first = key == chooser or (name in _FIRST_METRICS and filled > 1)
            columns.append(column | {"help": meaning, "extra": not first})
    return _table(columns, rows, "methods") | {"marked": 0}


def slides_table(listed: Sequence[Row]) -> Row:
    columns = [
        _column(listed, key, title, digits)
        for key, (title, digits) in _SLIDE_COLUMNS.items()
        if any(row.get(key) is not None for row in listed)
    ]
    return _table(columns, listed, "slides")


def optimistic_table(run: RunFolder) -> Row | None:
    """The paper's table: each metric's best over configurations and thresholds, on test slides."""
    families = defaultdict(list)
    for row in run.results:
        if row.get("test_dice_optimistic") is not None:
            families[f"{row.get('encoder')}, {row.get('kind')}"].append(row)
    if sum(map(len, families.values())) < 2:
        return None
    keys = {"test_ap": "ap"} | {f"test_{name}_optimistic": name for name in THRESHOLDED}
    rows = [
        {"family": family} | {key: max(row[key] for row in own) for key in keys}
        for family, own in families.items()
    ]
    columns: list[Row] = [_column(rows, "family", "Features, method") | {"choices": []}]
    columns += [_column(rows, key, METRICS[name].title, 3) for key, name in keys.items()]
    return _table(columns, rows, "rows")


def confusion(run: RunFolder) -> Row | None:
    """How often each label was called what."""
    counts = Counter((row["label"], row["predicted"]) for row in run.labelled(run.selected))
    if not counts:
        return None
    labels = sorted({label for label, _ in counts})
    calls = sorted({*run.summary.get("classes", ()), *(call for _, call in counts)})
    if run.positive is not None and not run.is_multiclass:
        # Against the rest, several labels share one negative call.
        calls = sorted(
            {run.positive, *(call for _, call in counts)}, key=lambda c: (c == run.positive, c)
        )
        labels.sort(key=lambda label: label == run.positive)
    rows = [
        (label, [(counts[label, call], run.is_right(label, call)) for call in calls])
        for label in labels
    ]
    return {"calls": calls, "rows": rows}


def _column(
    rows: Sequence[Row], key: str, title: str, digits: int | None = None, group: str = ""
) -> Row:
    """A column without `digits` is shown as it is, and has a menu if it has few values."""
    column: Row = {"key": key, "title": title, "digits": digits, "group": group, "choices": []}
    if digits is None and key not in ("id", "method"):
        values = {_plain(row.get(key), None) for row in rows} - {None}
        if 1 < len(values) <= _MOST_CHOICES and len(values) < len(rows):
            column["choices"] = sorted(values)
    return column


def _table(columns: list[Row], rows: Sequence[Row], noun: str) -> Row:
    cells = [[_plain(row.get(c["key"]), c["digits"]) for c in columns] for row in rows]
    return {"columns": columns, "rows": cells, "noun": noun}


def _plain(value: Any, digits: int | None) -> Any:
    if isinstance(value, float):
        # Enough for sorting, and for the browser's rounding to agree with Python's.
        return float(f"{value:.4g}" if digits is None else f"{value:.9g}")
    return setting_text(value) if isinstance(value, bool | list) else value
