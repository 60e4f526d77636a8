"""The survey's reading of annotations, and their comparison with the labels."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from raysod.cohort import (
    read_annotation,
)
from raysod.cohort.classes import is_negative_label
from raysod.config.jobs import LabelledJob, PredictJob

if TYPE_CHECKING:
    from raysod.pipelines.survey import Survey


def find_annotated_negatives(survey: Survey, positive: str | None) -> list[str]:
    """Return an error message for each slide whose label contradicts its lesion annotation.

    Subtypes have lesions of their own. A class has none if its name says so, as `normal` does, or
    if it is one of two classes and is annotated less than half as often as the positive one.
    """
    slide_counts = Counter(entry.label for entry in survey.entries if entry.label)
    annotated = [e for e in survey.entries if e.label and e.slide_id in survey.lesions]
    rates = {k: n / slide_counts[k] for k, n in Counter(e.label or "" for e in annotated).items()}
    is_binary = positive is not None and len(slide_counts) == 2
    min_rate = (rates[positive] / 2 if positive in rates else 1) if is_binary else 0
    lesion_free = {
        label
        for label, rate in rates.items()
        if label != positive and (is_negative_label(label, positive or "") or rate < min_rate)
    }
    return [
        f"{survey.where(entry)}: '{entry.slide_id}' is labelled '{entry.label}', but"
        f" {entry.annotation} outlines a lesion; correct the label or the annotation, or name the"
        " lesion classes with annotations.classes"
        for entry in annotated
        if entry.label in lesion_free
    ]


def read_annotations(job: LabelledJob, survey: Survey, on_warning: Callable[[str], object]) -> None:
    """Fill in `survey.lesions`."""
    empty = []
    for entry in survey.entries:
        facts = survey.facts.get(entry.slide_id)
        if facts and entry.annotation and entry.annotation.exists():
            with survey.collecting(f"{survey.where(entry)}: "):
                lesion = read_annotation(
                    entry.annotation,
                    job.annotations,
                    size=facts.size,
                    offset=facts.offset,
                    mpp=facts.mpp,
                    on_warning=on_warning,
                )
                empty.append(lesion.is_empty)
                if not lesion.is_empty:
                    survey.lesions[entry.slide_id] = lesion
    if empty and all(empty) and (job.annotations.classes or job.annotations.mask_values):
        survey.problems.append(
            f"none of the {len(empty)} annotation files has anything that annotations.classes or"
            " annotations.mask_values names"
        )
    if not isinstance(job, PredictJob):
        survey.problems += find_annotated_negatives(survey, survey.positive)
    asked = job.evaluation.select_by
    annotated = any(e.split == "val" and e.slide_id in survey.lesions for e in survey.entries)
    if (
        asked
        and not asked.startswith(("slide_", "agreement"))
        and not annotated
        and not survey.problems
    ):
        survey.problems.append(f"evaluation.select_by: {asked} needs annotated validation slides")
