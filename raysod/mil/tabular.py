"""Bags from a table that has one row an instance."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysod.cohort import Entry, class_names, positive_class
from raysod.cohort.classes import label_key
from raysod.cohort.entries import folded
from raysod.cohort.manifest import NO_LABEL
from raysod.cohort.tables import Row, Table, parse_number, read_table
from raysod.errors import InputError
from raysod.mil.bags import UNLABELLED, Bags
from raysod.storage.paths import as_path

_ROLES = {
    "bag": r"(bag|molecule)(id|name|no|number)?",
    "label": r"(bag)?(label|class)|target",
    "patient": r"(patient|group|subject)(id)?",
    # Row numbers follow the labels in a sorted table, so as features they would leak them.
    "ignored": r"(instance|conformation|row)(id|name|no|number|index|label)?|id|index|unnamed\d*|",
    "refused": r"split|fold",
}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_MAX_PROBLEMS = 20
_FORMS = (
    "give a header with the columns 'bag' and 'label', or no header and rows of "
    "label, bag, features, or UCI's rows of bag, instance, features, label"
)


class TabularBags(NamedTuple):
    bags: Bags
    patients: tuple[str, ...]
    """For each bag; its own id where the table has no such column."""


class _Layout(NamedTuple):
    bag: int
    label: int
    patient: int
    features: list[int]
    names: list[str]


def read_bags(path: Path | str, positive: str | None = None) -> TabularBags:
    """Bags in the order in which the table first names them. An empty label means unlabelled."""
    path = as_path(path)
    table = read_table(path, lambda cells: len(set(map(_role, cells)) & {"bag", "label"}) // 2)
    if not table.rows:
        raise InputError(f"{path}: has a header and no rows")
    layout = _named_layout(path, table.header) if table.header else _bare_layout(table)
    if not layout.features:
        raise InputError(f"{path}: has no feature columns; {_FORMS}")

    problems: list[str] = []
    values = _features(table.rows, layout, problems)
    members = defaultdict(list)
    for place, row in enumerate(table.rows):
        members[row.cells[layout.bag]].append(place)
    problems += [f"row {table.rows[place].number}: names no bag" for place in members.pop("", [])]
    problems += [
        f"row {table.rows[places[0]].number}: '{name}' is a summary, not a bag; delete the row"
        for name, places in members.items()
        if name.casefold().rstrip(":") in _SUMMARIES
    ]
    entries = [
        _entry(name, [table.rows[place] for place in places], layout, problems)
        for name, places in members.items()
    ]
    if problems:
        extra = len(problems) - _MAX_PROBLEMS
        shown = [f"{path}, {problem}" for problem in problems[:_MAX_PROBLEMS]]
        raise InputError(*shown, *[f"{path}: and {extra:,} more"] * (extra > 0))

    spelling = {label_key(entry.label): entry for entry in reversed(entries) if entry.label}
    if len(spelling) < 2:
        raise InputError(f"{path}: its bags need two labels or more, and have {len(spelling)}")
    classes = class_names(spelling.values())
    if len(classes) == 2 or positive is not None:
        classes.sort(key=positive_class(spelling.values(), positive).__eq__)
    index = {label_key(name): place for place, name in enumerate(classes)}
    labels = [index[label_key(entry.label)] if entry.label else UNLABELLED for entry in entries]
    arrays, patients = [values[rows] for rows in members.values()], [e.patient for e in entries]
    bags = Bags.of(arrays, labels, classes, list(members), patients=patients)
    return TabularBags(bags, bags.patients)


def _role(name: str) -> str | None:
    word = re.sub(r"[\s_.:-]", "", name.casefold())
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, word)), None)


def _named_layout(path: Path, header: Row) -> _Layout:
    columns = defaultdict(list)
    for column, name in enumerate(header.cells):
        columns[_role(name)].append(column)
    problems = [
        f"has no '{role}' column; {_FORMS}" for role in ("bag", "label") if not columns[role]
    ]
    for role in ("bag", "label", "patient"):
        if len(columns[role]) > 1:
            both = " and ".join(f"'{header.cells[column]}'" for column in columns[role])
            problems.append(f"{both} could each be the {role} column; rename all but one")
    problems += [
        f"remove the column '{header.cells[column]}': raysod cuts the folds of tabular bags itself"
        for column in columns["refused"]
    ]
    if problems:
        raise InputError(*(f"{path}, row {header.number}: {problem}" for problem in problems))
    bag, label = columns["bag"][0], columns["label"][0]
    names = [f"column '{name}'" for name in header.cells]
    return _Layout(bag, label, (columns["patient"] or [bag])[0], columns[None], names)


def _bare_layout(table: Table) -> _Layout:
    width = len(table.rows[0].cells)
    names = [f"column {column + 1}" for column in range(width)]
    if width > 3:
        first, second, last = ({row.cells[at] for row in table.rows} for at in (0, 1, width - 1))
        # In UCI's form the second column names instances, and labels are fewer than bags.
        if len(last) < len(first) <= len(second) and None in map(parse_number, second):
            return _Layout(0, width - 1, 0, list(range(2, width - 1)), names)
    return _Layout(1, 0, 1, list(range(2, width)), names)


def _features(rows: Sequence[Row], layout: _Layout, problems: list[str]) -> NDArray[np.float32]:
    cells = [[row.cells[at] for at in layout.features] for row in rows]
    numbers = {text: parse_number(text) for text in dict.fromkeys(chain.from_iterable(cells))}
    values = np.array([[numbers[text] for text in row] for row in cells], float)
    commas, points = ([text for text in numbers if mark in text] for mark in ",.")
    if commas and (points or all(map(_THOUSANDS.fullmatch, commas))):
        number = next(row.number for row, own in zip(rows, cells, strict=True) if commas[0] in own)
        problems.append(
            f"row {number}: in {' and '.join(map(repr, commas[:1] + points[:1]))}, a mark may "
            "separate thousands or decimals; write decimals with a point, and thousands with none"
        )
    unusable = ~(np.abs(values) < 1e30)
    for place in np.flatnonzero(unusable.any(0)):
        first, *others = np.flatnonzero(unusable[:, place]).tolist()
        row, column = rows[first], layout.features[place]
        found = f"'{row.cells[column]}' is not a usable number" if row.cells[column] else "is empty"
        more = f" (and {len(others):,} more rows)" if others else ""
        problems.append(
            f"row {row.number}, {layout.names[column]}: {found}{more}; "
            "every feature needs a number in every row"
        )
    problems += [
        f"row {row.number}: has {len(row.cells)} values for {len(layout.names)} columns"
        for row in rows
        if len(row.cells) > len(layout.names)
    ]
    return np.where(unusable, 0, values).astype(np.float32)


def _entry(name: str, rows: list[Row], layout: _Layout, problems: list[str]) -> Entry:
    first = rows[0].cells
    for what, column, key in (
        ("label", layout.label, label_key),
        ("patient", layout.patient, folded),
    ):
        other = next((row for row in rows if key(row.cells[column]) != key(first[column])), None)
        if other:
            problems.append(
                f"row {other.number}: bag '{name}' has the {what} '{other.cells[column]}' here and "
                f"'{first[column]}' in row {rows[0].number}; a bag has one {what}"
            )
    patient = folded(first[layout.patient] or name)
    return Entry(slide_id=name, patient=patient, label=_label(first[layout.label]))


def _label(text: str) -> str | None:
    if text.casefold() in NO_LABEL:
        return None
    # numpy's savetxt writes the class 1 as 1.000000000000000000e+00.
    number = parse_number(text) if "e" in text.lower() else None
    return text if number is None else f"{number:g}"
