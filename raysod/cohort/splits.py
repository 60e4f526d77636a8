"""Splits and folds: by patient, stratified, and the same whatever the order of the rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from raysod.cohort.classes import label_key
from raysod.cohort.entries import Entry, Split, folded
from raysod.errors import InputError
from raysod.files import digest, write_json

FORMAT_VERSION = 1
_SHARE = 0.2


class _Record(BaseModel):
    patient: str
    split: Split
    given: Split | None
    """What the manifest said then, which tells a change of mind from validation cut from train."""


class _Saved(BaseModel):
    format_version: int = FORMAT_VERSION
    slides: dict[str, _Record]


@dataclass
class _Patient:
    name: str
    slides: list[str] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)
    given: Split | None = None
    split: Split | None = None


def settle_splits(
    entries: Sequence[Entry], seed: int, saved: Path | None = None, *, write: bool = True
) -> list[Entry]:
    """The entries, each labelled one with its split and each unlabelled one with none.

    The assignment at `saved` is honoured and, unless `write` is false, extended.
    """
    patients = _gather(entries)
    said = {patient.given for patient in patients.values()}
    before = _load(saved) if saved and saved.exists() else {}
    labelled = [patient for patient in patients.values() if patient.classes]
    _recall(labelled, before, saved, carve="val" not in said)
    _fill(labelled, said, _test_share(list(patients.values()), said), seed)

    records = {
        slide: record.model_copy(update={"split": now.split, "given": now.given})
        if (now := patients.get(folded(record.patient))) and now.split
        else record
        for slide, record in before.items()
    }
    for patient in labelled:
        record = _Record(patient=patient.name, split=patient.split or "train", given=patient.given)
        records.update(dict.fromkeys(patient.slides, record))
    if saved and write and records != before:
        write_json(saved, _Saved(slides=dict(sorted(records.items()))).model_dump())
    return [
        replace(entry, split=None if entry.label is None else patients[folded(entry.patient)].split)
        for entry in entries
    ]


def patient_folds(
    labels: Iterable[Hashable], patients: Iterable[Hashable], folds: int, seed: int
) -> NDArray[np.int64]:
    """Each row's fold, from 0. Folds differ by one patient at most, in all and in each class."""
    names = [str(patient) for patient in patients]
    classes = defaultdict(set)
    for name, label in zip(names, labels, strict=True):
        classes[name].add(str(label))
    if not 2 <= folds <= len(classes):
        raise InputError(
            f"cannot make {folds} folds of {len(classes)} patients; "
            "ask for at least 2 and at most one a patient"
        )
    order = sorted(classes, key=lambda name: (sorted(classes[name]), digest([seed, name])))
    fold = {name: place % folds for place, name in enumerate(order)}
    return np.array([fold[name] for name in names], dtype=np.int64)


def _gather(entries: Sequence[Entry]) -> dict[str, _Patient]:
    patients: dict[str, _Patient] = {}
    for entry in entries:
        patient = patients.setdefault(folded(entry.patient), _Patient(entry.patient))
        if entry.split and patient.given not in (None, entry.split):
            raise InputError(
                f"the patient '{entry.patient}' is in both {patient.given} and {entry.split}"
            )
        patient.given = patient.given or entry.split
        if entry.label is not None:
            patient.slides.append(entry.slide_id)
            patient.classes.add(label_key(entry.label))
    return patients


def _load(path: Path) -> dict[str, _Record]:
    try:
        saved = _Saved.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{path}: the saved split cannot be read; restore it, or delete it to split afresh"
        ) from error
    if saved.format_version != FORMAT_VERSION:
        raise InputError(f"{path}: has format version {saved.format_version}; upgrade raysod")
    return saved.slides


def _recall(
    patients: list[_Patient], records: dict[str, _Record], saved: Path | None, carve: bool
) -> None:
    """Place the patients whom the manifest or the saved split has placed already.

    With `carve`, the manifest names no validation slides, so its new `train` patients stay free.
    """
    by_patient = defaultdict(list)
    for record in records.values():
        by_patient[folded(record.patient)].append(record)
    problems, moved = [], []
    for patient in patients:
        # Slides count too, so that renaming a patient cannot bring a test slide into training.
        past = [records[slide] for slide in patient.slides if slide in records]
        past += by_patient[folded(patient.name)]
        splits = sorted({record.split for record in past})
        if patient.given is None:
            patient.split = splits[0] if splits else None
            if len(splits) > 1:
                problems.append(
                    f"{saved}: the slides of patient '{patient.name}' were put in "
                    f"{' and '.join(splits)} as other patients', which inflates the scores; delete "
                    "this file to split again, use another --out, or give the manifest's split"
                )
        elif patient.given != "train" or not carve:
            patient.split = patient.given
        elif len(splits) == 1 and all(record.given == "train" for record in past):
            patient.split = splits[0]
        elif past:
            patient.split = "train"
            if splits != ["train"]:
                moved.append(patient)
    if problems:
        raise InputError(*problems)
    if not any(patient.split == "val" for patient in patients):
        for patient in moved:
            patient.split = None


def _test_share(patients: list[_Patient], said: set[Split | None]) -> float:
    """The share of the open patients that goes to test.

    A manifest that marks test slides and no training slides means "and the rest": its own count
    towards the fifth, so that an external test set is not diluted. Only their number is used.
    """
    free = sum(patient.given is None and bool(patient.classes) for patient in patients)
    if "train" in said or not free:
        return _SHARE
    marked = sum(patient.given == "test" for patient in patients)
    return max(0, _SHARE - (1 - _SHARE) * marked / free)


def _fill(patients: list[_Patient], said: set[Split | None], test_share: float, seed: int) -> None:
    """Top up test and validation class by class, rarest first; the rest train."""
    classes = defaultdict(list)
    # Open patients come first, so that a given `train` gives way only where they are too few.
    for patient in sorted(patients, key=lambda p: (bool(p.given), digest([seed, folded(p.name)]))):
        if patient.given != "test":
            for name in patient.classes:
                classes[name].append(patient)

    for name in sorted(classes, key=lambda name: (len(classes[name]), name)):
        members = classes[name]
        pool = [patient for patient in members if patient.given is None]
        _top_up("test", test_share, pool, members, "test" not in said and len(members) >= 3)
        members = [patient for patient in members if patient.split != "test"]
        # Where both are marked they stand as given, and only the open patients are shared out.
        pool = [p for p in members if p.given is None or not {"train", "val"} <= said]
        _top_up("val", _SHARE, pool, members, len(members) >= 2)
        for patient in members:
            patient.split = patient.split or "train"


def _top_up(
    split: Split, share: float, pool: list[_Patient], members: list[_Patient], needed: bool
) -> None:
    """Bring `split` up to its share of `pool` and, if `needed`, to one of the class's `members`."""
    present = {patient.split for patient in members}
    wanted = round(share * len(pool)) - sum(patient.split == split for patient in pool)
    wanted = max(wanted, needed and split not in present)
    spare = sum(patient.split is None for patient in members) - ("train" not in present)
    free = [patient for patient in pool if patient.split is None]
    for patient in free[: max(0, min(wanted, spare))]:
        patient.split = split
