"""Excel workbooks, as the text that their cells show."""

import io
import re
import warnings
import zipfile
from datetime import datetime, time
from pathlib import Path
from typing import Any

from raysod.errors import InputError

MAX_UNPACKED_BYTES = 64 * 2**20
_MAX_CELLS = 20_000_000


def read_sheets(path: Path, data: bytes) -> dict[str, list[list[str]]]:
    """Every visible sheet, as rows of text from row 1."""
    values, formulas = (_open(path, data, results) for results in (True, False))
    return {
        sheet.title: _rows(path, sheet, formulas[sheet.title])
        for sheet in values.worksheets
        if sheet.sheet_state == "visible"
    }


def _open(path: Path, data: bytes, results: bool) -> Any:
    import openpyxl  # A fifth of a second that most runs can do without.

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"unpacked, it is over the limit of {MAX_UNPACKED_BYTES >> 20} MB")
        with warnings.catch_warnings(action="ignore"):  # About styles and other things unread.
            return openpyxl.load_workbook(io.BytesIO(data), data_only=results, keep_links=False)
    except Exception as error:  # openpyxl has no error type of its own for a damaged file.
        raise InputError(
            f"{path}: cannot be read as an Excel workbook ({error}); save it as .xlsx or CSV"
        ) from error


def _rows(path: Path, sheet: Any, formulas: Any) -> list[list[str]]:
    # Only the cells that exist: one stray format can make a sheet a million rows long.
    texts = {place: _text(cell) for place, cell in sheet._cells.items() if cell.value is not None}
    for place, cell in formulas._cells.items():
        if cell.data_type == "f" and place not in texts and sheet.cell(*place).data_type == "n":
            raise InputError(
                f"{path}, cell {cell.coordinate}: its formula has no saved result; "
                "open the workbook in a spreadsheet and save it again"
            )
    for merged in sheet.merged_cells.ranges:
        if top := texts.get((merged.min_row, merged.min_col)):
            texts.update(dict.fromkeys(merged.left, top))
    height, width = (max((place[axis] for place in texts), default=0) for axis in (0, 1))
    if height * width > _MAX_CELLS:
        raise InputError(f"{path}: the sheet '{sheet.title}' spans over {_MAX_CELLS:,} cells")
    rows = [[""] * width for _ in range(height)]
    for (row, column), text in texts.items():
        rows[row - 1][column - 1] = text
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        # An id typed as 007 is kept as the number 7 with the format 000.
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        return str(int(value)).zfill(digits)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value)
