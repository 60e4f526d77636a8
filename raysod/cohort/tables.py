"""Tables as people save them, as rows of text; and tables that are safe to open."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from raysod.cohort.workbooks import read_sheets
from raysod.errors import InputError, reason
from raysod.files import atomic

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
_LOOK_AHEAD = 100
# Ties go to the first, as decimal commas cut a table of semicolons into equal rows too.
_SEPARATORS = "\t;|, "
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_FORMULA = re.compile(r"\s*[=+\-@].", re.DOTALL)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a\x00"))

type Recognise = Callable[[Sequence[str]], int]


class Row(NamedTuple):
    number: int
    """As a spreadsheet or an editor shows it, from 1."""
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Trimmed cells, without empty rows. A row may be longer than the first, but never shorter."""

    header: Row | None
    rows: list[Row]
    titles: list[Row]
    """What stood above the table."""


def parse_number(text: str) -> float | None:
    """The value of a plain decimal number, with a point or a comma; None for anything else."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def read_table(path: Path, recognise: Recognise | None = None, max_rows: int = MAX_ROWS) -> Table:
    """Read delimited text or an Excel workbook.

    `recognise` counts the column names that it knows in a row, and the best row is the header.
    Without it, or where it knows none, the table is taken to hold numbers: it starts at the first
    row of full width, which is a header if most of its cells are not numbers.
    """
    recognise = recognise or (lambda cells: 0)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {reason(error)}") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES >> 20} MB for a table")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: is an old or encrypted Excel file; save it as .xlsx or CSV")
    if data.startswith(b"PK\x03\x04"):
        records = _best_sheet(path, data, recognise)
    else:
        records = _text_rows(path, data, recognise)
    rows = list(islice(records, max_rows + _LOOK_AHEAD + 1))
    if not rows:
        raise InputError(f"{path}: is empty")
    table = _arrange(rows, recognise)
    if len(table.rows) > max_rows:
        raise InputError(f"{path}: is over the limit of {max_rows:,} rows")
    return table


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 atomically. Text that a spreadsheet would run as a formula gets a leading '."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    text = str(cell) if isinstance(cell, Path) else cell
    if isinstance(text, str) and _FORMULA.match(text) and parse_number(text) is None:
        return f"'{text}"
    return cell


def _tidy(records: Iterable[tuple[int, list[str]]]) -> Iterable[Row]:
    for number, raw in records:
        cells = [(cell if cell.isalnum() else _clean(cell)) for cell in raw]
        if any(cells):
            yield Row(number, cells)


def _filled(row: Row) -> int:
    """The row's length without the empty cells at its end."""
    return next(n for n in range(len(row.cells), 0, -1) if row.cells[n - 1])


def _clean(cell: str) -> str:
    if not (cell.isascii() and cell.isprintable()):
        cell = cell.translate(_INVISIBLE)
    cell = cell.strip()
    # The two ways to keep text from a spreadsheet's parser: ours, and ="007".
    if cell.startswith("'") and _FORMULA.match(cell, 1):
        return cell[1:]
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _best_sheet(path: Path, data: bytes, recognise: Recognise) -> Iterable[Row]:
    sheets = {
        name: list(_tidy(enumerate(cells, 1))) for name, cells in read_sheets(path, data).items()
    }
    merit = {
        name: (_header(rows, recognise)[0] > 0, _header(rows, recognise)[0] > 1, len(rows) > 1)
        for name, rows in sheets.items()
        if rows
    }
    best = [name for name in merit if merit[name] == max(merit.values())]
    if len(best) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(map(repr, best))} could each be the table; "
            "hide the others, or save the right one as CSV"
        )
    return sheets[best[0]] if best else []


def _text_rows(path: Path, data: bytes, recognise: Recognise) -> Iterable[Row]:
    # With its default threshold, the library takes a table of odd names for binary data.
    readings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
    # Its own ranking can prefer Windows-1252, in which valid UTF-8 hardly ever arises by chance.
    text = max(readings, key=lambda one: "utf_8" in one.could_be_from_charset, default=None)
    if text is None:
        raise InputError(f"{path}: is not text in UTF-8, UTF-16 or Windows-1252; save it as CSV")
    lines = io.StringIO(str(text), newline=None).readlines()
    line = 1

    def merit(separator: str) -> tuple[int, int]:
        reader = csv.reader(lines[:_LOOK_AHEAD], delimiter=separator, skipinitialspace=True)
        rows = list(_tidy(enumerate(reader)))
        known, start = _header(rows, recognise)
        # Cut at its spaces, a title such as "Slide list with label" would pass for a header.
        if known and separator != " ":
            return known, -sum(_filled(row) > len(rows[start].cells) for row in rows[start:])
        widths = Counter(width for width in map(_filled, rows) if width > 1)
        return 0, max(widths.values(), default=0)

    def records(separator: str) -> Iterable[tuple[int, list[str]]]:
        nonlocal line
        # Strict, or one stray quotation mark would swallow the rows after it in silence.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1

    try:
        yield from _tidy(records(max(_SEPARATORS, key=merit)))
    except csv.Error as error:
        raise InputError(
            f"{path}, row {line}: {error}; look for a stray quotation mark from there on"
        ) from error


def _header(rows: Sequence[Row], recognise: Recognise) -> tuple[int, int]:
    """The most column names known in one row, and the first row that has as many."""
    known = [recognise(row.cells) for row in rows[:_LOOK_AHEAD]] or [0]
    return max(known), known.index(max(known))


def _arrange(rows: list[Row], recognise: Recognise) -> Table:
    known, start = _header(rows, recognise)
    if not known:
        widths = Counter(map(_filled, rows[:_LOOK_AHEAD]))
        usual = max(widths, key=lambda width: (widths[width], width))
        # A first row that lacks a value or two is still data; a title is far shorter.
        start = next(i for i, row in enumerate(rows) if 2 * _filled(row) > usual)
    first, *rest = rows[start:]
    words = sum(parse_number(cell) is None for cell in first.cells if cell)
    named = known or 2 * words > sum(map(bool, first.cells))
    width = min(len(first.cells), max(map(_filled, rows[start:])))
    for row in rows[start:]:
        filled = _filled(row)
        row.cells[filled:] = [""] * (width - filled)
    if named:
        # Tables pasted one under another repeat their header.
        return Table(first, [row for row in rest if row.cells != first.cells], rows[:start])
    return Table(None, [first, *rest], rows[:start])
