"""Inferring which slides share a patient from their names, where the manifest does not say."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from raysod.cohort.entries import Entry, folded

_BARCODE = re.compile(
    r"(?<![a-z0-9])(TCGA[-_.][a-z0-9]{2}[-_.][a-z0-9]{4}|TARGET-\d\d-[a-z0-9]{6}"
    r"|GTEX-[a-z0-9]{4,5}|C3[LN]-\d{5}|HCM-[a-z]{4}-\d{4})(?![a-z0-9])",
    re.IGNORECASE,
)
"""The patient part of a TCGA, TARGET, GTEx, CPTAC or HCMI barcode."""
_SEPARATOR = r"[-_. ]"
_PATIENT_NUMBER = re.compile(
    rf"(?<![a-z])(patient|pat|pt|case|subject|participant|donor){_SEPARATOR}?(id{_SEPARATOR}?)?"
    rf"[a-z]{{0,3}}\d+({_SEPARATOR}\d{{3,}})*",
    re.IGNORECASE,
)
_SLIDE_WORD = (
    r"(slide|section|sec|block|level|node|core|part|biopsy|specimen|scan|rescan|recut|scene|region"
    r"|roi|left|right|frozen|ffpe|dx|ts|bs|he|h&e|hne|ihc|pas|er|pr|her2|ki67)"
    rf"({_SEPARATOR}?(\d{{1,3}}|[a-z]))?"
)
_WORD_SUFFIX = re.compile(rf"({_SEPARATOR}+|(?<=\d)){_SLIDE_WORD}$", re.IGNORECASE)
_WORD_PREFIX = re.compile(rf"^({_SLIDE_WORD}{_SEPARATOR}+)+", re.IGNORECASE)
_INDEX_SUFFIX = re.compile(
    rf"({_SEPARATOR}+([a-z]?\d{{1,2}}|[a-z]|\(\d{{1,2}}\))|(?<=\d)[a-z]\d?)$", re.IGNORECASE
)
_NOT_A_PATIENT = re.compile(
    r"(?<![a-z])(batch|site|cent(er|re)|hospital|lab|scanner|fold|split|set|class|label|grade|group"
    rf"|cohort|study|run|tray|rack|box|tma|camelyon){_SEPARATOR}?\d+$"
    r"|^(19|20)\d\d$",
    re.IGNORECASE,
)
"""A stem that ends with the number of something larger than a patient, or that is a year."""
_DATE_SUFFIX = re.compile(r"(?<!\d)(19|20)\d\d([-_.]\d\d){2}([ _T]\d\d([-_.]\d\d){1,2})?$")
_MAX_SLIDES_PER_PATIENT = 50
_MAX_NAME_LENGTH = 255


def parse_patient_barcode(name: str) -> str | None:
    """Return the patient barcode in `name`. Unlike other patient ids, it holds across cohorts."""
    match = _BARCODE.search(name)
    return re.sub(_SEPARATOR, "-", match[0].upper()) if match else None


def infer_patients(entries: Sequence[Entry], explicit_rows: Collection[int] = ()) -> list[Entry]:
    """Return `entries` with one `patient` for slides whose names share a patient.

    Entries whose `row` is in `explicit_rows` keep their patient. So does a slide that shares none,
    which leaves its seeded split and its run's resume digest unchanged.
    """
    if all(entry.row in explicit_rows for entry in entries):
        return list(entries)
    result = list(entries)
    for name, indices in _group_by_patient(entries):
        explicit = {entries[i].patient for i in indices if entries[i].row in explicit_rows}
        if len(indices) > 1:
            patient = explicit.pop() if len(explicit) == 1 else name
            for index in indices:
                if entries[index].row not in explicit_rows:
                    result[index] = replace(entries[index], patient=patient)
    return result


def _parse_patient(name: str) -> str | None:
    """Return the patient that `name` states with a barcode, or with a word such as `patient`."""
    if barcode := parse_patient_barcode(name):
        return barcode
    if match := _PATIENT_NUMBER.search(name := name[:_MAX_NAME_LENGTH]):
        # The prefix stays, because site1_case3 and site2_case3 are two patients.
        return _WORD_PREFIX.sub("", name[: match.end()])
    return None


def _group_by_patient(entries: Sequence[Entry]) -> Iterator[tuple[str, list[int]]]:
    """Yield each patient's name and the indices of its entries."""
    stated: dict[int, str] = {}
    candidates: dict[int, list[str]] = {}
    for index, entry in enumerate(entries):
        path = entry.slide or next(iter(entry.features.values()))
        if patient := _parse_patient(entry.slide_id) or _parse_patient(path.name):
            stated[index] = patient
        else:
            directory_patient = _parse_patient(path.parent.name)
            candidates[index] = [*filter(None, [directory_patient]), *_list_stems(entry.slide_id)]

    # Try each slide's shortest stem first. In S21_15_A and S21_15_B that is a year, which shows in
    # a few large groups. The slides of such a group try their next stem.
    while candidates:
        groups = _group_indices(stated | {index: stems[0] for index, stems in candidates.items()})
        max_count = min((len(groups) - 1) ** 2, _MAX_SLIDES_PER_PATIENT)
        for indices in groups.values():
            for index in filter(candidates.__contains__, indices):
                stems = candidates.pop(index)
                if len(indices) <= max_count or len(stems) == 1:
                    stated[index] = stems[0]
                else:
                    candidates[index] = stems[1:]
    for indices in _group_indices(stated).values():
        yield min(stated[index] for index in indices), indices


def _list_stems(slide_id: str) -> list[str]:
    """Return `slide_id` without its trailing slide designators, shortest first, and itself last."""
    stems, stem = [slide_id], slide_id
    while len(stem) <= _MAX_NAME_LENGTH and not _DATE_SUFFIX.search(stem):
        match = _WORD_SUFFIX.search(stem) or _INDEX_SUFFIX.search(stem)
        if not match or not (stem := stem[: match.start()]):
            break
        # tumor_1 and tumor_2 are two patients, but P07_1 and P07_2 are one.
        if match.re is _INDEX_SUFFIX and not re.search(r"\d", stem):
            break
        if _NOT_A_PATIENT.search(stem):
            break
        stems.append(stem)
    return stems[::-1]


def _group_indices(names: dict[int, str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, name in names.items():
        groups[folded(name)].append(index)
    return groups
