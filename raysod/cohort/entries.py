"""A cohort as the rest of raysod sees it, whatever form it was given in."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

type Split = Literal["train", "val", "test"]

MAX_SLIDES = 200_000
"""Slides a manifest. All of TCGA is about 30,000."""


@dataclass(frozen=True)
class Entry:
    """One slide. Paths are absolute; `row` is None where there is no table."""

    slide_id: str
    row: int | None = None
    slide: Path | None = None
    features: Mapping[str, Path] = field(default_factory=dict, hash=False)
    label: str | None = None
    patient: str = ""
    split: Split | None = None
    annotation: Path | None = None
    mask: Path | None = None
    """The user's own tissue mask."""
    mpp: float | None = None
    site: str | None = None
    tile_size: int | None = None
    """The side of an imported tile in level-0 pixels, for feature files that do not say."""
    has_patient_id: bool = field(default=True, repr=False, compare=False)
    """False if `patient` comes from the slide's name, and so means nothing in another cohort."""

    def __post_init__(self) -> None:
        if not self.patient:
            object.__setattr__(self, "patient", self.slide_id)
            object.__setattr__(self, "has_patient_id", False)


@dataclass(frozen=True)
class Manifest:
    """A cohort with all that is wrong in it. No work should start while there are `problems`."""

    path: Path
    entries: list[Entry]
    ignored: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def folded(text: str) -> str:
    """What is left of a name once case, spacing and the encoding of accents are set aside."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
