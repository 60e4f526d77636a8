"""The few lines that a job ends with."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from raysod.pipelines.result import Result
from raysod.report.notices import list_outlier_slides, list_warnings
from raysod.report.wording import figure_text

if TYPE_CHECKING:
    from raysod.pipelines.check import Checked

_COLUMNS = {
    "val_ap": "val\nAP",
    "test_ap": "test\nAP",
    "test_froc": "test\nFROC",
    "val_slide_auroc": "val\nslide\nAUROC",
    "test_slide_auroc": "test\nslide\nAUROC",
    "val_slide_macro_auroc": "val\nmacro\nAUROC",
    "test_slide_macro_auroc": "test\nmacro\nAUROC",
    "test_slide_accuracy": "test\naccuracy",
}
_OUTPUTS = (
    *("report.html", "results.parquet", "predictions.csv", "lesions.csv"),
    *("heatmaps", "maps", "model", "summary.json"),
)
_MOST_LISTED = 20


def show_result(result: Result) -> None:
    console, summary = _console(), result.summary
    cohort = "synthetic slides" if summary["synthetic"] else summary.get("unit", "slides")
    if slides := summary.get("slides"):
        splits = [f"{count:,} {split}" for split, count in slides.items() if split != "all"]
        total = sum(slides.values())
        counted = f"{total:,} {cohort.removesuffix('s') if total == 1 else cohort}"
        console.print(f"\n{counted}: {', '.join(splits)}" if splits else f"\n{counted}")
    for name, features in summary.get("features", {}).items():
        precision = features["precision"] or "imported"
        console.print(f"{name}: {features['tiles']:,} tiles ({precision}) in {features['folder']}")
    if "selected" in summary:
        _show_methods(console, summary)
    for line in summary.get("notes", ()):
        console.print(line)
    for warning in list_warnings(summary):
        console.print(warning, style="bold yellow")
    _show_slides(console, list_outlier_slides(summary), is_in_summary=True)
    _show_left_out(console, result.left_out)
    written = [name for name in _OUTPUTS if (result.folder / name).exists()]
    console.print(f"\nIn {result.folder}: {', '.join(written)}")


def show_check(checked: Checked) -> None:
    console = _console()
    splits = list(dict.fromkeys(split for _, split in checked.slides))
    rows = {
        label: [f"{checked.slides[label, split]:,}" for split in splits]
        for label, _ in checked.slides
    }
    _show_table(console, "class", splits, rows)
    sizes = [f"{mpp or 'unknown'} ({count:,})" for mpp, count in checked.pixel_sizes.most_common(8)]
    if sizes:
        console.print(f"Pixel sizes in µm (slides): {', '.join(sizes)}")
    for name, (tiles, size) in checked.estimates.items():
        disk = f", {decimal(size)} on disk" if size else ""
        console.print(f"{name}: about {tiles:,} tiles{disk}")
    for note in checked.notes:
        console.print(note)
    _show_left_out(console, checked.left_out, "would be")
    if not checked.problems and not checked.left_out:
        console.print("No problems found.")


def _show_methods(console: Console, summary: dict[str, Any]) -> None:
    methods = {summary["selected"]: summary, **summary.get("baselines", {})}
    shown = [key for key in _COLUMNS if summary["metrics"].get(key) is not None]
    if not shown:
        return
    rows = {
        name: [figure_text(method["metrics"].get(key)) for key in shown]
        for name, method in methods.items()
    }
    _show_table(console, "method", [_COLUMNS[key] for key in shown], rows, first_row_style="bold")
    if summary.get("configurations", 1) > 1:
        console.print(
            f"The first row is the best of {summary['configurations']:,} configurations by"
            f" {summary['selected_by']}."
        )
    intervals = [
        "{} {:.2f}–{:.2f}".format(_COLUMNS[key].replace("\n", " ").removeprefix("test "), *ends)
        for key in shown
        if None not in (ends := summary.get("intervals", {}).get(key, [None]))
    ]
    if intervals:
        console.print(f"Its 95% intervals over test patients: {', '.join(intervals)}.")
    if bare := summary.get("positive_slides_without_annotation"):
        console.print(f"Positive slides with no annotation, so not in map metrics: {len(bare):,}")


def _show_left_out(console: Console, left_out: dict[str, str], verb: str = "were") -> None:
    if left_out:
        console.print(f"\nSlides that {verb} left out: {len(left_out):,}", style="bold yellow")
    _show_slides(console, list(left_out.items()), is_in_summary=verb == "were")


def _show_slides(console: Console, slides: list[tuple[str, str]], is_in_summary: bool) -> None:
    for slide_id, description in slides[:_MOST_LISTED]:
        console.print(f"  {slide_id}: {description}")
    if len(slides) > _MOST_LISTED and is_in_summary:
        console.print("  and more; summary.json lists them all")


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _show_table(
    console: Console,
    name_header: str,
    headers: list[str],
    rows: dict[str, list[str]],
    first_row_style: str | None = None,
) -> None:
    """Print `rows` without wrapping a name: if they do not fit, the names become footnotes."""

    def build_table(names: Iterable[str]) -> Table:
        columns = (Column(header, justify="right", overflow="fold") for header in headers)
        table = Table(
            name_header, *columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
        )
        for index, (name, cells) in enumerate(zip(names, rows.values(), strict=True)):
            table.add_row(name, *cells, style=None if index else first_row_style)
        return table

    table, unbounded = build_table(rows), console.options.update_width(sys.maxsize)
    if console.measure(table, options=unbounded).maximum <= console.width:
        console.print(table)
        return
    markers = [f"[{number}]" for number in range(1, len(rows) + 1)]
    console.print(build_table(markers))
    for marker, name in zip(markers, rows, strict=True):
        console.print(f"{marker} {name}")
