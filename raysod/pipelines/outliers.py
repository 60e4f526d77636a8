"""Finding a study's slides with outlier tiles, before anything is fitted or chosen on them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

from raysod.cohort import Entry
from raysod.errors import RaysodError
from raysod.metrics.outliers import NO_FILTER, OutlierCount, OutlierFilter
from raysod.pipelines.splits import split_problems
from raysod.pipelines.study import Study
from raysod.pipelines.tasks import gather
from raysod.store.features import FeatureSet

_SLIDES_PER_TASK = 16

type OutlierCounts = Mapping[str, Mapping[str, OutlierCount]]
"""By feature set name and then by slide id."""


class Screening(NamedTuple):
    study: Study
    """Without the training and validation slides that any feature set excludes."""
    filters: dict[str, OutlierFilter]
    """By feature set name."""
    findings: dict[str, Any]
    """The entry for summary.json."""


def screen_study(study: Study) -> Screening:
    """Fit each feature set's filter on the training slides, and apply it to every slide."""
    filters = fit_filters(study)
    counts = {name: count_slide_outliers(study, name, filters[name]) for name in study.sets}
    return apply_counts(study, filters, counts)


def fit_filters(study: Study) -> dict[str, OutlierFilter]:
    """Return each feature set's filter, fitted on the training slides."""
    study.run.start_ray()
    training = study.split("train")
    labels = [entry.label == study.positive for entry in training]
    calls = [
        ([partial(features.read, entry.slide_id) for entry in training], labels)
        for features in study.sets.values()
    ]
    return dict(zip(study.sets, gather(OutlierFilter.fit, calls), strict=True))


def apply_counts(
    study: Study, filters: dict[str, OutlierFilter], counts: OutlierCounts
) -> Screening:
    """Return the screening that follows from the outlier `counts` of every slide of `study`."""
    remaining = exclude_slides(study, list_excluded(counts))
    return Screening(remaining, filters, describe_outliers(counts))


def count_slide_outliers(
    study: Study, name: str, outlier_filter: OutlierFilter
) -> dict[str, OutlierCount]:
    """Count the outliers of every slide of `study` in the feature set `name`."""
    if outlier_filter is NO_FILTER:
        return {}
    slide_ids = [entry.slide_id for entry in study.entries]
    batches = batched(slide_ids, _SLIDES_PER_TASK, strict=False)
    calls = [(study.sets[name], batch, outlier_filter) for batch in batches]
    study.run.terminal.hint(f"Looking for outliers in {name}")
    return dict(zip(slide_ids, chain.from_iterable(gather(_count_batch, calls)), strict=True))


def list_excluded(counts: OutlierCounts) -> set[str]:
    """Return the ids of the slides that have too many outliers in any feature set."""
    pairs = chain.from_iterable(slides.items() for slides in counts.values())
    return {slide_id for slide_id, count in pairs if count.is_excluded}


def exclude_slides(study: Study, slide_ids: Collection[str]) -> Study:
    return replace(study, entries=exclude_entries(study.entries, study.positive, slide_ids))


def exclude_entries(
    entries: Sequence[Entry], positive: str | None, slide_ids: Collection[str]
) -> list[Entry]:
    """Remove `slide_ids` from training and validation. Test slides always count."""
    removed = {e.slide_id for e in entries if e.split in ("train", "val")} & set(slide_ids)
    remaining = [entry for entry in entries if entry.slide_id not in removed]
    if removed and (problems := split_problems(remaining, positive)):
        cause = f"too few slides remain without the outliers {', '.join(sorted(removed))}:"
        raise RaysodError("\n  - ".join([cause, *problems]))
    return remaining


def describe_outliers(counts: OutlierCounts) -> dict[str, Any]:
    """Return the entry for summary.json."""
    return {
        "outlier_slides": [
            {"slide_id": slide_id, "features": name or None}
            | count._asdict()
            | {"excluded": count.is_excluded}
            for name, slides in counts.items()
            for slide_id, count in sorted(slides.items())
            if count.outlier_count
        ]
    }


def _count_batch(
    features: FeatureSet, slide_ids: Sequence[str], outlier_filter: OutlierFilter
) -> list[OutlierCount]:
    # Blocks stay in the CPU cache, which makes this faster than reading whole slides.
    slides = (map(outlier_filter.count_outliers, features.blocks(id_)) for id_ in slide_ids)
    return [OutlierCount(*map(sum, zip(*counts, strict=True))) for counts in slides]
