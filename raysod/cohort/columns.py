"""Which of a manifest's columns is which."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

from raysod.cohort.entries import folded

DEFAULT_FEATURES = "features"
_FILE = "(path|file|filename|filepath)"
_NUMBER = "(id|no|nr|num|number|code|barcode)"

# Patterns for a name without its case, spaces or punctuation. Earlier ones win, so that `label`
# can stand beside `diagnosis`, and `patient_id` beside `case_id`.
_NAMES = {
    "slide": [f"(slide|wsi|image|svs){_FILE}", "slides?", "wsi|image|svs", _FILE],
    "features": ["features", f"(features?|embeddings?|h5){_FILE}?"],
    "slide_id": ["slideid", "(slide|wsi|image)(id|name)"],
    "label": ["label", "labels|slidelabel", "class|target|groundtruth", "diagnosis"],
    "patient": [
        "patient",
        f"patients|(patient|pat){_NUMBER}|pid",
        f"(subject|participant){_NUMBER}?",
        f"case{_NUMBER}?",
        f"casesubmitterid|bcrpatientbarcode|donor{_NUMBER}|mrn",
    ],
    "split": ["split", "splits|datasplit|partition", "set|subset"],
    "annotation": ["annotation", f"annotations?{_FILE}?", f"(xml|geojson){_FILE}?"],
    "mask": [f"tissuemask{_FILE}?", f"mask{_FILE}?"],
    "mpp": ["mpp", "(microns?|um|μm)(per)?(pixel|px)|pixelsize|mppx"],
    "site": ["site", "cent(er|re)|hospital|institution"],
    "tile_size": ["(tile|patch)sizelevel0"],
}
_MISSPELT = ["features", "slide_id", "slide", "label", "patient", "patient_id", "case_id"]
_MISSPELT += ["split", "annotation", "mpp"]
_INNOCENT = {"annotator", "annotators", "labeler", "side"}
_FEATURE_SET = re.compile(r"features?\s*:\s*(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """Where each field of an entry is, and each set of features."""

    fields: dict[str, int]
    features: dict[str, int]
    problems: list[str]


def count_known(names: Sequence[str]) -> int:
    return len({known[0] for name in names if (known := _meaning(name))})


def find_columns(names: Sequence[str]) -> Columns:
    claims: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, name in enumerate(names):
        if known := _meaning(name):
            claims[known[0]].append((known[1], index))
    # Beside a column of paths, one called `slide` holds the slides' names.
    if len(claims.get("slide", [])) > 1 and min(claims["slide"])[0] == 0:
        claims["slide_id"] += [(9, index) for rank, index in claims["slide"] if rank == 1]

    places, problems = {}, []
    for role, found in claims.items():
        best = [index for rank, index in found if rank == min(found)[0]]
        if len(best) > 1:
            rivals = " and ".join(repr(names[index]) for index in best)
            problems.append(f"the columns {rivals} both mean '{role}'; rename or remove one")
        if best:
            places[role] = best[0]

    for name in names:
        close = get_close_matches(folded(name).partition(":")[0], _MISSPELT, n=1, cutoff=0.8)
        stranger = not _meaning(name) and folded(name) not in _INNOCENT
        meant = _meaning(close[0]) if close and stranger else None
        if meant and (meant[0] not in places or ":" in name):
            problems.append(
                f"unknown column '{name}'; did you mean '{close[0]}'? "
                "If not, give it a less similar name"
            )
    features = {
        role.partition(":")[2] or DEFAULT_FEATURES: places.pop(role)
        for role in list(places)
        if role.startswith("features")
    }
    return Columns(places, features, problems)


@lru_cache(maxsize=4096)
def _meaning(name: str) -> tuple[str, int] | None:
    """The field that a column's name stands for, and how weak its claim is."""
    if named := _FEATURE_SET.fullmatch(name):
        return f"features:{named[1]}", 0
    bare = re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", folded(name))
    for role, patterns in _NAMES.items():
        for rank, pattern in enumerate(patterns):
            if re.fullmatch(pattern, bare):
                return role, rank
    return None
