"""Manifests for public cohorts, from their files as they are distributed."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from raysod.cohort import annotations
from raysod.cohort.folders import walk
from raysod.cohort.tables import read_table, write_csv
from raysod.errors import InputError
from raysod.files import atomic

type ManifestRow = dict[str, str | Path | None]

_CAMELYON = re.compile(r"(normal|tumor|test)_\d{3}", re.IGNORECASE)
# A duplicate, and the slide that was found to hold tumour and became tumor_111.
_WITHDRAWN = {"test_049", "normal_086"}
# Its annotation omits some tumour, which would be scored as false positives.
_PARTLY_ANNOTATED = {"test_114"}
_DIAGNOSTIC = re.compile(r"(TCGA-(\w\w)-\w{4})-(\d\d)[A-Z]-\w\w-DX\w+", re.IGNORECASE)


def camelyon16_rows(folder: Path, unpack_to: Path | None = None) -> list[ManifestRow]:
    """A row for each CAMELYON16 slide at any depth under `folder`, with its official split.

    Annotations that are still zipped are unpacked into `unpack_to`, by default beside the archive.
    """
    files = _files(folder)
    slides = _by_name(files, ".tif")
    if not slides:
        raise InputError(f"{folder}: holds no slide named like tumor_001.tif or test_001.tif")
    outlines = _by_name(files, ".xml")
    for archive in files:
        if archive.suffix.lower() == ".zip" and "annotation" in archive.name.lower():
            outlines |= _unpack(archive, unpack_to or archive.with_suffix(""), set(outlines))
    reference = _reference(files)

    rows: list[ManifestRow] = []
    unknown = []
    for name in sorted(slides.keys() - _WITHDRAWN):
        kind = name.partition("_")[0]
        label = reference.get(name) if kind == "test" else kind
        if label is None:
            unknown.append(name)
        rows.append(
            {
                "slide_id": name,
                "slide": slides[name],
                "label": label,
                "split": "test" if kind == "test" else "train",
                "annotation": None if name in _PARTLY_ANNOTATED else outlines.get(name),
            }
        )
    if unknown:
        raise InputError(
            f"{folder}: no reference.csv gives the label of {len(unknown)} test slides, such as "
            f"{unknown[0]}; put CAMELYON16's own anywhere in this folder"
        )
    return rows


def tcga_nsclc_rows(folder: Path) -> list[ManifestRow]:
    """A row for each diagnostic slide of a tumour, labelled by its LUAD or LUSC folder."""
    rows: list[ManifestRow] = []
    problems = []
    for path in _files(folder):
        barcode = _DIAGNOSTIC.match(path.name)
        # Sample types from 10 up are normal tissue and controls.
        if not barcode or path.suffix.lower() != ".svs" or int(barcode[3]) >= 10:
            continue
        named = [set(re.findall("LUAD|LUSC", parent.name.upper())) for parent in path.parents]
        project = next(filter(None, named), set())
        if len(project) != 1:
            problems.append(f"{path}: put it under a folder named for its project, LUAD or LUSC")
            continue
        rows.append(
            {
                "slide_id": path.stem,
                "slide": path,
                "label": project.pop(),
                "patient": barcode[1].upper(),
                "site": barcode[2].upper(),
            }
        )
    if problems:
        raise InputError(*problems)
    if not rows:
        raise InputError(f"{folder}: holds no slide named like TCGA-05-4244-01Z-00-DX1.svs")
    return sorted(rows, key=lambda row: str(row["slide_id"]))


def write_manifest(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """Paths are written relative to the manifest, so that the two can move together."""
    home = path.parent.resolve()

    def cell(value: object) -> object:
        if isinstance(value, Path):
            return Path(os.path.relpath(value.parent.resolve() / value.name, home)).as_posix()
        return value

    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([cell(row.get(name)) for name in header] for row in rows))


def _files(folder: Path) -> list[Path]:
    return [parent / name for parent, _, names in walk(folder.resolve()) for name in names]


def _by_name(files: list[Path], suffix: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in files:
        if path.suffix.lower() == suffix and _CAMELYON.fullmatch(path.stem):
            other = found.setdefault(path.stem.lower(), path)
            if other != path:
                raise InputError(f"{other} and {path}: have the same name; keep one in this folder")
    return found


def _unpack(archive: Path, target: Path, present: set[str]) -> dict[str, Path]:
    found = {}
    try:
        with zipfile.ZipFile(archive) as zipped:
            for member in zipped.infolist():
                # Only a checked name is used, so no member can land outside `target`.
                path = target.resolve() / Path(member.filename).name.lower()
                if path.suffix != ".xml" or not _CAMELYON.fullmatch(path.stem):
                    continue
                if member.file_size > annotations.MAX_BYTES:
                    raise InputError(f"{archive}: {path.name} is too large to be an annotation")
                if path.stem not in present:
                    with atomic(path) as scratch:
                        scratch.write_bytes(zipped.read(member))
                    found[path.stem] = path
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{archive}: cannot be unpacked into {target}: {error}") from error
    return found


def _reference(files: list[Path]) -> dict[str, str]:
    """The test labels. The file has a header in one distribution and none in the other."""
    labels = {}
    for path in files:
        if path.name.lower().endswith("reference.csv"):
            table = read_table(path)
            for row in filter(None, [table.header, *table.rows]):
                name, label, *_ = (cell.lower() for cell in [*row.cells, ""])
                if label in ("normal", "tumor"):
                    labels[name.removesuffix(".tif")] = label
    return labels
