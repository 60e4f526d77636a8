"""The job `embed`, and the filling of the store that every other job starts with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from raysod.cohort import Entry
from raysod.cohort.seen import SeenSlides
from raysod.config.jobs import EmbedJob
from raysod.errors import InputError, RaysodError
from raysod.files import digest
from raysod.pipelines.leaks import find_leaks
from raysod.pipelines.parts import import_features, plan_parts
from raysod.pipelines.recipes import recipe_conflicts
from raysod.pipelines.result import Result, write_table
from raysod.pipelines.run import Run, open_run
from raysod.pipelines.sources import Origin
from raysod.pipelines.survey import Survey, survey_cohort
from raysod.pipelines.tasks import for_each_slide
from raysod.storage.locks import locked
from raysod.storage.paths import is_remote, remove
from raysod.store.features import FeatureSet, StoredSlide

type Stored = dict[str, dict[str, StoredSlide]]
"""By set, then by slide id."""


def embed(job: EmbedJob) -> Result:
    """Embed the slides that the store still lacks."""
    with open_run(job) as run:
        survey = survey_cohort(run)
        run.begin(survey.problems)
        stored = fill_store(run, survey)
        entries = [entry for entry in survey.entries if entry.slide_id not in run.left_out]
        rows = [asdict(entry) for entry in entries]
        for row in rows:
            del row["has_patient_id"]  # Digests of format version 1 lack it.
        inputs = digest([rows, stored_digest(run, stored)])
        if finished := run.resume(inputs, keep_earlier=False):
            return finished
        write_slides(run, entries, stored, {})
        return run.finish({"slides": {"all": len(entries)}, "features": describe_sets(run, stored)})


def fill_store(run: Run, survey: Survey) -> Stored:
    """Train missing encoders, then embed or import what is lacking.

    Gives the slides that every set has. The others are in `run.left_out`.
    """
    job = run.job
    if any(encoder.trainable for encoder in survey.encoders):
        from raysod.pipelines.train_encoder import trained_cards

        for card in trained_cards(run, survey):
            survey.add_card(card, job.tiling)
        # Another run may have trained the encoder since the survey.
        if leaks := find_leaks(run, survey):
            raise InputError(*leaks)
    sets = [FeatureSet(job.store_folder / name) for name in survey.names]
    wanted = {(name, entry.slide_id) for name in survey.names for entry in survey.entries}
    # A store that lacks nothing is only read, so it may be read-only, or busy with another cohort.
    if not wanted <= survey.stored:
        with _locked(run, sets):
            _recheck_store(run, survey, sets)
            _record_seen_slides(survey, sets)
            _import(run, survey, [one for one in sets if one.name in survey.imports])
            _embed(run, survey, [one for one in sets if one.name in survey.cards])
            for features in sets:
                features.sweep()
    elif conflicts := recipe_conflicts(job, survey.recipes):
        raise InputError(*conflicts)
    else:
        with suppress(OSError):
            _record_seen_slides(survey, sets)
    for name, sources in survey.verified.items():
        FeatureSet(job.store_folder / name).add_verified_sources(sources)
    kept = [entry.slide_id for entry in survey.entries if entry.slide_id not in run.left_out]
    if not kept:
        reasons = [f"{slide_id}: {reason}" for slide_id, reason in run.left_out.items()]
        raise RaysodError("\n  - ".join(["no slide could be used:", *reasons]))
    return {features.name: _committed(features, kept) for features in sets}


def describe_sets(run: Run, stored: Stored) -> dict[str, Any]:
    """For a summary: where each set is, how it was made, and how many of its tiles were used."""
    return {
        name: {
            "folder": str(run.job.store_folder / name),
            "tiles": sum(slide.tiles for slide in slides.values()),
            **(FeatureSet(run.job.store_folder / name).record() or {}),
        }
        for name, slides in stored.items()
    }


def stored_digest(run: Run, stored: Stored) -> str:
    """Names the embeddings: it changes with any slide, and with how any set is made."""
    return digest(
        {
            name: [
                FeatureSet(run.job.store_folder / name).record(),
                {
                    id_: (slide.source.version, slide.source.options)
                    for id_, slide in slides.items()
                },
            ]
            for name, slides in stored.items()
        }
    )


def write_slides(
    run: Run, entries: Sequence[Entry], stored: Stored, lesions: Mapping[str, Any]
) -> None:
    """The cohort as the run saw it, from which its report can be made without the manifest."""
    first = next(iter(stored.values()))
    rows = [
        {
            "slide_id": entry.slide_id,
            "slide": entry.slide and str(entry.slide),
            **{name: getattr(entry, name) for name in ("label", "patient", "site", "split")},
            **{name: getattr(first[entry.slide_id], name) for name in ("mpp", "width", "height")},
            **dict(zip(("offset_x", "offset_y"), first[entry.slide_id].offset, strict=True)),
            "given_mpp": entry.mpp,
            "lesion": lesions[entry.slide_id].wkb if entry.slide_id in lesions else None,
        }
        for entry in entries
    ]
    write_table(run.staging_directory / "slides.parquet", pa.Table.from_pylist(rows))


@contextmanager
def _locked(run: Run, sets: list[FeatureSet]) -> Iterator[None]:
    held: list[Path] = []
    with ExitStack() as stack:
        # Always in one order, so that two runs cannot each hold what the other waits for.
        for features in sorted(sets, key=lambda features: features.name):
            # A set that was copied as links shares its lock, and the run would wait for itself.
            if _is_among(features.lock, held):
                continue
            waiting = f"Waiting for another run that is writing to {features.folder}"
            stack.enter_context(locked(features.lock, partial(run.terminal.say, waiting)))
            held.append(features.lock)
        with run.sharing([features.lock for features in sets]):
            yield


def _is_among(lock: Path, held: list[Path]) -> bool:
    return not is_remote(lock) and lock.exists() and any(map(lock.samefile, held))


def _recheck_store(run: Run, survey: Survey, sets: list[FeatureSet]) -> None:
    """Looks at the store again, since another run may have written to it after the survey."""
    if conflicts := recipe_conflicts(run.job, survey.recipes):
        raise InputError(*conflicts)
    for features in sets:
        if features.record() is None:
            remove(features.staging)
        new = {
            e.slide_id: e
            for e in survey.entries
            if (features.name, e.slide_id) not in survey.stored
        }
        for slide_id, slide in features.describe_all(new).items():
            _refuse_namesake(features, slide, survey.origin(new[slide_id], features.name))


def _record_seen_slides(survey: Survey, sets: list[FeatureSet]) -> None:
    """Keep each encoder's training slides with its embeddings, for exports and later runs."""
    for features in sets:
        if seen := survey.seen.get(features.name):
            stored = SeenSlides.from_json(features.read_seen())
            if (merged := stored | seen) != stored:
                features.write_seen(merged.to_json())


def _refuse_namesake(features: FeatureSet, slide: StoredSlide, origin: Origin) -> None:
    if slide.source.stat != origin.stat() and slide.source.differences(origin.source()):
        raise InputError(
            f"another run has just stored a different '{slide.slide_id}' in {features.folder};"
            " give each cohort its own --store"
        )


def _lacking(run: Run, survey: Survey, sets: list[FeatureSet]) -> Iterator[tuple[Entry, list]]:
    there = {one: one.describe_all(entry.slide_id for entry in survey.entries) for one in sets}
    for entry in survey.entries:
        lacking = [features for features in sets if entry.slide_id not in there[features]]
        if lacking and entry.slide_id not in run.left_out:
            yield entry, lacking


def _import(run: Run, survey: Survey, sets: list[FeatureSet]) -> None:
    calls = {
        entry.slide_id: (entry, survey.facts[entry.slide_id], lacking)
        for entry, lacking in _lacking(run, survey, sets)
    }
    for features in sets:
        if calls and features.record() is None:
            features.start(survey.recipes[features.name], precision=None)
    list(for_each_slide(run, "Importing features", import_features, calls))


def _embed(run: Run, survey: Survey, sets: list[FeatureSet]) -> None:
    calls = {
        entry.slide_id: (entry, run.job.tiling, lacking, survey.get_source(entry, lacking[0].name))
        for entry, lacking in _lacking(run, survey, sets)
    }
    plans = dict(for_each_slide(run, "Finding tissue", plan_parts, calls))
    # Large slides first: the precision is then chosen on a full part, and workers end together.
    order = sorted(plans, key=lambda id_: (-sum(len(part.grid) for part in plans[id_]), id_))
    if parts := [part for slide_id in order for part in plans[slide_id]]:
        from raysod.pipelines.pool import embed_parts

        embed_parts(run, parts, survey.cards, survey.precision)


def _committed(features: FeatureSet, slide_ids: list[str]) -> dict[str, StoredSlide]:
    slides = features.describe_all(slide_ids)
    if lost := [slide_id for slide_id in slide_ids if slide_id not in slides]:
        raise RaysodError(f"{features.path(lost[0])} went missing during the run; run it again")
    return slides
