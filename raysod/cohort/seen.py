"""The slides and patients that a model or an encoder was fitted on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from raysod.cohort.entries import Entry, folded
from raysod.cohort.patients import parse_patient_barcode
from raysod.files import digest


@dataclass(frozen=True)
class SeenSlides:
    """Identifies slides by content and by patient. Ids are digests, so that exports hold none."""

    fingerprints: frozenset[str] = frozenset()
    patients: frozenset[str] = frozenset()
    slides_without_patient: frozenset[str] = frozenset()
    """Their names. These match a later patient id, but never another slide's name."""

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Any]]) -> Self:
        """Build it from the values of `describe_seen_slide`."""
        patients: set[str] = set()
        slides: set[str] = set()
        fingerprints = set()
        for record in records:
            # Records of format version 1 may lack the flag.
            has_id = record.get("has_patient_id", record["patient"] != record["slide_id"])
            (patients if has_id else slides).add(_hash_id(record["patient"]))
            if barcode := parse_patient_barcode(record["slide_id"]):
                patients.add(_hash_id(barcode))
            fingerprints.add(record["fingerprint"])
        return cls(frozenset(fingerprints), frozenset(patients), frozenset(slides))

    @classmethod
    def from_json(cls, value: Mapping[str, list[str]]) -> Self:
        keys = ("fingerprints", "patients", "slides_without_patient")
        return cls(*(frozenset(value.get(key, ())) for key in keys))

    def to_json(self) -> dict[str, list[str]]:
        return {
            "fingerprints": sorted(self.fingerprints),
            "patients": sorted(self.patients),
            "slides_without_patient": sorted(self.slides_without_patient),
        }

    def includes(self, entry: Entry, fingerprint: str | None) -> bool:
        """Return whether the slide's content, or its patient, was seen."""
        key, barcode = _hash_id(entry.patient), parse_patient_barcode(entry.slide_id)
        return (
            fingerprint in self.fingerprints
            or key in self.patients
            or (barcode is not None and _hash_id(barcode) in self.patients)
            or (entry.has_patient_id and key in self.slides_without_patient)
        )

    def __or__(self, other: SeenSlides) -> SeenSlides:
        return SeenSlides(
            self.fingerprints | other.fingerprints,
            self.patients | other.patients,
            self.slides_without_patient | other.slides_without_patient,
        )

    def __bool__(self) -> bool:
        return bool(self.fingerprints)


def describe_seen_slide(entry: Entry, fingerprint: str) -> dict[str, Any]:
    """Return the record that a saved model or encoder keeps of a slide that it was fitted on."""
    return {
        "slide_id": entry.slide_id,
        "patient": entry.patient,
        "has_patient_id": entry.has_patient_id,
        "fingerprint": fingerprint,
    }


def _hash_id(identifier: str) -> str:
    return digest(folded(identifier))
