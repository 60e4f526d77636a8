"""`raysod check`: a job's problems and its cohort, with nothing embedded, trained or saved."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raysod.cohort import Entry
from raysod.config.jobs import Job, PredictJob
from raysod.config.mil_jobs import MilJob
from raysod.config.tiling import Tiling
from raysod.encoders.card import EncoderCard
from raysod.errors import InputError
from raysod.pipelines.predict import survey_for
from raysod.pipelines.run import Run
from raysod.pipelines.saved_model import SavedModel
from raysod.pipelines.sources import tissue_grid
from raysod.pipelines.survey import Survey, survey_cohort
from raysod.pipelines.tasks import for_each_slide, gather
from raysod.store.features import FeatureSet

_SAMPLED_SLIDES = 24
_ROW_BYTES, _VALUE_BYTES = 16, 4


@dataclass(frozen=True)
class Checked:
    problems: list[str]
    left_out: dict[str, str]
    slides: Counter[tuple[str, str]]
    """By label and split."""
    pixel_sizes: Counter[float | None]
    estimates: dict[str, tuple[int, int | None]]
    """For each set, its tiles and, if the embedding's length is known, its bytes."""
    notes: list[str] = field(default_factory=list)


def check(job: Job) -> Checked:
    if isinstance(job, MilJob) and not job.reads_slides:
        return _check_bags(job)
    if job.manifest is None:
        raise InputError("check looks at a cohort of slides; give --manifest")
    model = None
    if isinstance(job, PredictJob):
        model = SavedModel.open(job.model)
        job = model.complete(job)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        run: Run = Run(job, stack, Path(scratch) / "ray.log")
        survey = (
            survey_for(model, run, exhaustive=True)
            if model
            else survey_cohort(run, exhaustive=True)
        )
        estimates = _estimate(run, survey)
    return Checked(
        survey.problems,
        run.left_out,
        _tally(survey.entries),
        Counter(facts.mpp and round(facts.mpp, 3) for facts in survey.facts.values()),
        estimates,
        _describe_icc_profiles(job, survey),
    )


def _describe_icc_profiles(job: Job, survey: Survey) -> list[str]:
    count = sum(facts.has_icc_profile for facts in survey.facts.values())
    if not count or not survey.encoders or job.tiling.apply_icc_profile:
        return []
    return [
        f"Slides with an ICC profile: {count:,}. It is not applied, as in other tools and published"
        " features; --set tiling.apply_icc_profile=true converts their tiles to sRGB."
    ]


def _check_bags(job: MilJob) -> Checked:
    from raysod.pipelines.mil_data import read_bag_data

    return Checked([], {}, _tally(read_bag_data(job).entries), Counter(), {})


def _tally(entries: list[Entry]) -> Counter[tuple[str, str]]:
    slides = [(entry.label or "unlabelled", entry.split or "no split") for entry in entries]
    return Counter(sorted(slides, key=lambda slide: (slide[1] == "test", slide[::-1])))


def _estimate(run: Run, survey: Survey) -> dict[str, tuple[int, int | None]]:
    """Tissue is detected on an evenly spaced sample of the slides."""
    sound = [
        e for e in survey.entries if e.slide_id in survey.facts and e.slide_id not in run.left_out
    ]
    sample = sound[:: -(-len(sound) // _SAMPLED_SLIDES)] if sound and survey.encoders else []
    calls = {entry.slide_id: (entry, run.job.tiling) for entry in sample}
    counts = [len(grid) for _, grid in for_each_slide(run, "Finding tissue", tissue_grid, calls)]
    estimates = {}
    for name in survey.names:
        features = FeatureSet(run.job.store_folder / name)
        if name in survey.imports:
            found = (
                survey.facts[e.slide_id].features.get(name) or features.describe(e.slide_id)
                for e in sound
            )
            tiles = sum(slide.tiles for slide in found if slide)
            recipe = survey.recipes.get(name) or (features.record() or {}).get("recipe", {})
            values = recipe.get("imported", {}).get("values")
        else:
            tiles = sum(counts) * len(sound) // max(len(sample), 1)
            card = survey.cards.get(name)
            values = (
                card and next(gather(_count_values, [(card, run.job.tiling)])) if counts else None
            )
        estimates[name] = tiles, values and tiles * (_ROW_BYTES + _VALUE_BYTES * values)
    return estimates


def _count_values(card: EncoderCard, tiling: Tiling) -> int:
    """Loads the model, which also shows that it can be loaded."""
    from raysod.encoders.runner import Encoder

    tile = np.full((1, tiling.tile_px, tiling.tile_px, 3), 128, np.uint8)
    return Encoder(card).embed(tile)["embedding"].shape[1]
