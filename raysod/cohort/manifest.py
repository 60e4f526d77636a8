"""Reading a manifest, and finding all that is wrong with it in one pass."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from raysod.cohort.classes import label_key, slips
from raysod.cohort.columns import DEFAULT_FEATURES, Columns, count_known, find_columns
from raysod.cohort.entries import MAX_SLIDES, Entry, Manifest, Split, folded
from raysod.cohort.feature_paths import FEATURE_SUFFIXES, is_feature_path, split_feature_files
from raysod.cohort.folders import SLIDE_SUFFIXES, UNSUPPORTED_SUFFIXES, default_id, find_slides
from raysod.cohort.patients import infer_patients
from raysod.cohort.tables import Row, parse_number, read_table
from raysod.errors import InputError
from raysod.storage.paths import SCHEMES, as_path, each, exists, is_remote, reach

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# What R, pandas, databases and spreadsheets write for nothing. `None` and `-` can be classes.
NO_LABEL = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}
_DASHES = {"-", "–", "—", "--"}
_NOTHING = NO_LABEL | _DASHES | {"none"}
_SPREADSHEET_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|#+)")
_MANY_CLASSES = 200
"""Past this the labels are free text, too many to compare in pairs."""
_INFERRED_PATIENT_HINT = " (inferred from the slides' names; a patient column overrides that)"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_THOUSANDS = re.compile(r"\d{1,2}[.,]\d{3}(?!\d)")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d\d")


def read_manifest(path: Path | str) -> Manifest:
    """The cohort in a table, in a directory of slides or of feature files, or in one such file.

    Raises InputError only when nothing can be read; all else goes into `problems`.
    """
    reach(path := _absolute(as_path(path)))
    slides: list[Path] = []
    features: list[Path] = []
    ignored: list[Path] = []
    if is_feature_path(path) and path.exists():
        features = [path]
    elif path.is_dir() and path.suffix.lower() != ".zarr":
        slides, ignored = find_slides(path)
        features, ignored = split_feature_files(path, slides, ignored)
        if not slides and not features:
            raise InputError(
                f"{path}: holds no slides ({', '.join(sorted(SLIDE_SUFFIXES))}) and no feature "
                f"files ({', '.join(sorted(FEATURE_SUFFIXES))}) among its {len(ignored)} files"
            )
    elif path.suffix.lower() in (*SLIDE_SUFFIXES, *UNSUPPORTED_SUFFIXES, ".zarr") and path.exists():
        slides = [path]
    else:
        return _from_table(path)
    files = features or slides
    if len(files) > MAX_SLIDES:
        raise InputError(f"{path}: is over the limit of {MAX_SLIDES:,} slides")
    entries = [
        Entry(default_id(file), features={DEFAULT_FEATURES: file})
        if features
        else Entry(default_id(file), slide=file)
        for file in files
    ]
    problems = [f"{f}: the link leads nowhere" for f in files if not (is_remote(f) or f.exists())]
    return Manifest(path, infer_patients(entries), ignored, [*problems, *_conflicts(path, entries)])


def _from_table(path: Path) -> Manifest:
    table = read_table(path, count_known, MAX_SLIDES)
    if table.header is None or not count_known(table.header.cells):
        raise InputError(
            f"{path}: no row names the columns; a manifest starts with a header such as slide,label"
        )
    header = table.header
    columns = find_columns(header.cells)
    if "slide" not in columns.fields and not columns.features:
        missing = "no 'slide' or 'features' column gives the files; the columns are "
        problems = [*columns.problems, missing + ", ".join(map(repr, header.cells))]
        raise InputError(*(f"{path}, row {header.number}: {problem}" for problem in problems))

    problems = [f"{path}, row {header.number}: {problem}" for problem in columns.problems]
    problems += [
        f"{path}, row {row.number}: lists a file above the header, which is in row {header.number}"
        for row in table.titles
        if any(
            cell.lower().endswith((*SLIDE_SUFFIXES, *FEATURE_SUFFIXES, ".zarr"))
            for cell in row.cells
        )
    ]
    readers = [_RowReader(path.parent, columns, row, len(header.cells)) for row in table.rows]
    # One file of each bucket, so that one which cannot be reached is a single, quick error.
    named = {tuple(text.split("/")[:3]): text for reader in readers for text in reader.addresses()}
    for text in named.values():
        reach(as_path(text))
    remote = is_remote(path) or bool(named)
    entries = list(filter(None, each(_RowReader.entry, readers, remote)))
    problems += [
        f"{path}, row {r.row.number}: {problem}" for r in readers for problem in r.problems
    ]
    if not table.rows:
        problems.append(f"{path}: lists no slides under its header")
    explicit_rows = {reader.row.number for reader in readers if reader.has_patient}
    entries = _one_spelling(infer_patients(entries, explicit_rows))
    problems += [*_slips(path, entries), *_conflicts(path, entries, explicit_rows)]
    return Manifest(path, entries, [], problems)


class _RowReader:
    def __init__(self, folder: Path, columns: Columns, row: Row, width: int) -> None:
        self.folder, self.columns, self.row, self.width = folder, columns, row, width
        self.cells = {field: row.cells[index] for field, index in columns.fields.items()}
        self.problems: list[str] = []

    @property
    def has_patient(self) -> bool:
        return self.cells.get("patient", "").casefold() not in _NOTHING

    def addresses(self) -> list[str]:
        cells = [self.cells.get(field, "") for field in ("slide", "annotation", "mask")]
        cells += [self.row.cells[index] for index in self.columns.features.values()]
        return [cell for cell in cells if cell.lower().startswith(SCHEMES)]

    def entry(self) -> Entry | None:
        if len(self.row.cells) > self.width:
            self.problems.append(
                f"has {len(self.row.cells)} cells but the header has {self.width}; "
                "put quotation marks around a value that holds the separator"
            )
            return None
        slide = self._file("slide", self.cells.get("slide", ""))
        features = {
            name: file
            for name, index in self.columns.features.items()
            if (file := self._file("feature file", self.row.cells[index]))
        }
        source = slide or next(iter(features.values()), None)
        if source is None:
            self.problems.append("names no slide or feature file; give one or remove the row")
            return None
        if slide and is_feature_path(slide):
            self.problems.append(f"{slide.name} is not a slide; call its column 'features'")
        tile_size = self._positive("tile_size", "level-0 pixels, such as 512")
        return Entry(
            slide_id=self._text("slide_id") or default_id(source),
            row=self.row.number,
            slide=slide,
            features=features,
            label=self._text("label", NO_LABEL),
            patient=self._text("patient") or "",
            split=self._split(),
            annotation=self._file("annotation", self.cells.get("annotation", "")),
            mask=self._file("mask", self.cells.get("mask", "")),
            mpp=self._positive("mpp", "microns a pixel, such as 0.25"),
            site=self._text("site"),
            tile_size=None if tile_size is None else round(tile_size),
        )

    def _text(self, field: str, nothing: set[str] = _NOTHING) -> str | None:
        text = self.cells.get(field, "")
        rounded = field in ("slide_id", "patient") and _ROUNDED_ID.fullmatch(text)
        if rounded or _SPREADSHEET_ERROR.fullmatch(text):
            self.problems.append(f"a spreadsheet has turned the {field} into '{text}'; restore it")
            return None
        if match := _CONTROL_CHARACTER.search(text):
            self.problems.append(f"the {field} {text!r} has the control character {match[0]!r}")
            return None
        return None if text.casefold() in nothing else unicodedata.normalize("NFC", text)

    def _split(self) -> Split | None:
        text = self._text("split")
        if text and folded(text) not in _SPLITS:
            self.problems.append(f"the split '{text}' is not train, val, test or empty")
        return _SPLITS.get(folded(text or ""))

    def _positive(self, field: str, unit: str) -> float | None:
        text = self._text(field)
        if text is None:
            return None
        if field == "tile_size" and _THOUSANDS.match(text):
            self.problems.append(f"the {field} '{text}' is ambiguous; write it without a separator")
            return None
        number = parse_number(re.sub(r"\s?([uµμ]m(/px|/pixel)?|px)$", "", text))
        if number is None or not 0 < number < 1e6:
            self.problems.append(f"the {field} '{text}' is not a positive number of {unit}")
            return None
        return number

    def _file(self, kind: str, text: str) -> Path | None:
        if text.casefold() in _NOTHING:
            return None
        # Explorer's "Copy as path" adds quotation marks, and macOS stores accents its own way.
        typed = text.strip('"').replace("\\", "/")
        forms = [typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))]
        try:
            paths = [as_path(form, self.folder) for form in dict.fromkeys(forms)]
        except InputError:
            paths = []
        for path in paths:
            if exists(path):
                return _absolute(path)
        if PureWindowsPath(text).drive or not paths:
            self.problems.append(
                f"the {kind} {text} is not on this machine; give a path relative to the manifest,"
                " or an s3:// or gs:// address"
            )
        else:
            self.problems.append(f"the {kind} {paths[0]} does not exist")
        return paths[0] if paths else Path(typed)


def _absolute(path: Path) -> Path:
    """Keeps the last name even if it is a link, since it gives the id and the format."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def _one_spelling(entries: list[Entry]) -> list[Entry]:
    labels = _commonest((entry.label for entry in entries), label_key)
    if "+" not in labels:
        labels = {key: name for key, name in labels.items() if key not in _DASHES}
    patients = _commonest((entry.patient for entry in entries), folded)
    sites = _commonest((entry.site for entry in entries), folded)
    return [
        replace(
            entry,
            label=labels.get(label_key(entry.label or "")),
            patient=patients[folded(entry.patient)],
            site=sites.get(folded(entry.site or "")),
        )
        for entry in entries
    ]


def _commonest(texts: Iterable[str | None], key: Callable[[str], str]) -> dict[str, str]:
    counts = Counter(text for text in texts if text)
    # Ties go to the shorter and then to lower case, never to the earlier row.
    ranked = sorted(counts, key=lambda text: (counts[text], -len(text), text))
    return {key(text): text for text in ranked}


def _slips(path: Path, entries: list[Entry]) -> Iterator[str]:
    counts = Counter(entry.label for entry in entries if entry.label)
    if len(counts) > _MANY_CLASSES:
        return
    for slip, meant in slips(counts, counts):
        if (counts[slip], meant) < (counts[meant], slip):
            rows = ", ".join(str(entry.row) for entry in entries if entry.label == slip)
            yield (
                f"{path}, row {rows}: the label '{slip}' looks like another spelling of "
                f"'{meant}'; use one spelling, or names that differ more"
            )


def _conflicts(
    path: Path, entries: list[Entry], explicit_rows: Collection[int] = ()
) -> Iterator[str]:
    def where(group: list[Entry]) -> str:
        if group[0].row is None:
            return " and ".join(
                str(entry.slide or entry.features[DEFAULT_FEATURES]) for entry in group
            )
        return f"{path}, rows {', '.join(str(entry.row) for entry in group)}"

    ids, patients = defaultdict(list), defaultdict(list)
    files: dict[Hashable, list[tuple[Entry, Path]]] = defaultdict(list)
    for entry in entries:
        ids[entry.slide_id].append(entry)
        if entry.split:
            patients[entry.patient].append(entry)
        for file in {entry.slide, *entry.features.values()}:
            if file and (is_remote(file) or exists(file)):
                files[file.resolve()].append((entry, file))

    repeated = set()
    for uses in files.values():
        group = [entry for entry, _ in uses]
        if len(group) > 1 and where(group) not in repeated:
            repeated.add(where(group))
            yield f"{where(group)}: the file {uses[0][1].name} is listed more than once; keep one"
    for slide_id, group in ids.items():
        if len(group) > 1 and where(group) not in repeated:
            yield (
                f"{where(group)}: these slides share the id '{slide_id}'; "
                "give each its own in a manifest's slide_id column"
                + (", or give one subdirectory" if group[0].row is None else "")
            )
    for patient, group in patients.items():
        if len(splits := sorted({str(entry.split) for entry in group})) > 1:
            is_inferred = any(entry.row not in explicit_rows for entry in group)
            yield (
                f"{where(group)}: the patient '{patient}' is in {' and '.join(splits)}, "
                "which would inflate the scores; keep a patient in one split"
                + (_INFERRED_PATIENT_HINT if is_inferred else "")
            )
