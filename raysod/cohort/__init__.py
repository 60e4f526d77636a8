"""What a lab knows about its slides: manifests, classes, splits and annotations."""

from raysod.cohort.annotations import read_annotation
from raysod.cohort.classes import class_names, positive_class
from raysod.cohort.entries import Entry, Manifest, Split
from raysod.cohort.manifest import read_manifest
from raysod.cohort.splits import patient_folds, settle_splits
from raysod.cohort.truth import Truth, tile_truth

__all__ = [
    "Entry",
    "Manifest",
    "Split",
    "Truth",
    "class_names",
    "patient_folds",
    "positive_class",
    "read_annotation",
    "read_manifest",
    "settle_splits",
    "tile_truth",
]
