"""The survey's checks of slide and feature files, and their comparison with the store."""

import shlex
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from raysod.cohort import (
    Entry,
)
from raysod.cohort.seen import SeenSlides
from raysod.config.jobs import Job, LabelledJob
from raysod.errors import SlideError
from raysod.files import digest
from raysod.pipelines.recipes import (
    import_recipe,
    recipe_differences,
)
from raysod.pipelines.session import Session
from raysod.pipelines.sources import Facts, Origin, inspect
from raysod.pipelines.tasks import for_each_slide
from raysod.storage.paths import each, exists, is_remote
from raysod.store.features import FeatureSet, Source
from raysod.store.foreign import describe_feature_file

if TYPE_CHECKING:
    from raysod.pipelines.survey import Survey

_SHOWN_TO_WORKERS = 4


def inspect_files(session: Session, survey: Survey) -> None:
    """Slides that are in the store and untouched are not opened, so a rerun needs no Ray."""
    sets = [FeatureSet(session.job.store_folder / name) for name in survey.names]
    entries = [entry for entry in survey.entries if _has_files(survey, entry)]
    origins = {(name, e.slide_id): survey.origin(e, name) for e in entries for name in survey.names}
    files = {(o.imported, o.entry.slide_id): o for o in origins.values()}
    remote = any(is_remote(origin.path) for origin in files.values())
    stats = dict(zip(files, each(_stat, files.values(), remote), strict=True))
    # The manifest has already reported files that do not exist.
    absent = {slide_id for (_, slide_id), stat in stats.items() if stat is None}
    entries = [entry for entry in entries if entry.slide_id not in absent]
    sampled = entries[:: len(entries) // _SHOWN_TO_WORKERS + 1]
    session.share([survey.origin(entry, name).path for entry in sampled for name in survey.names])
    stored = {f.name: f.describe_all(entry.slide_id for entry in entries) for f in sets}
    verified = {features.name: features.read_verified_sources() for features in sets}
    expected: dict[tuple[str, str], Source] = {}
    unchanged, calls = {}, {}
    for entry in entries:
        unknown, touched = {}, {}
        for name in survey.names:
            origin = origins[name, entry.slide_id]
            if (slide := stored[name].get(entry.slide_id)) is None:
                unknown[origin.imported] = origin
                continue
            size = (slide.width, slide.height) if slide.width and slide.height else None
            survey.facts[entry.slide_id] = Facts(slide.mpp, size, slide.offset)
            versions = [slide.source]
            if (latest := verified[name].get(entry.slide_id)) and not versions[0].differences(
                latest
            ):
                versions.insert(0, latest)
            expected[name, entry.slide_id] = versions[0]
            if current := [v for v in versions if v.stat == stats[origin.imported, entry.slide_id]]:
                unchanged[origin.imported, entry.slide_id] = current[0]
            else:
                unknown[origin.imported] = touched[origin.imported] = origin
        if unknown:
            identify = isinstance(session.job, LabelledJob)
            calls[entry.slide_id] = (entry, [*unknown.values()], [*touched.values()], identify)
    survey.stored = set(expected)
    survey.facts.update(for_each_slide(session, "Checking files", inspect, calls))
    for (imported, slide_id), source in unchanged.items():
        if not (known := survey.facts[slide_id].sources.get(imported)) or not known.checksum:
            survey.facts[slide_id].sources[imported] = source
    for (name, slide_id), source in expected.items():
        _compare_with_store(session.job, survey, origins[name, slide_id], name, source)
    for (name, slide_id), origin in origins.items():
        header = survey.facts.get(slide_id, Facts()).features.get(name)
        cause = header and header.missing_coordinates
        if (slide := stored[name].get(slide_id)) and slide.size is None:
            cause = cause or "it was imported without tile coordinates"
        if cause:
            survey.missing_coordinates.setdefault(name, {})[slide_id] = f"{origin.path}: {cause}"


def _compare_with_store(
    job: Job, survey: Survey, origin: Origin, name: str, stored: Source
) -> None:
    slide_id, current = origin.entry.slide_id, survey.get_source(origin.entry, name)
    if current is None or current.stat == stored.stat:
        return
    if changed := "; ".join(stored.differences(current)):
        flags = [f"--store={job.store_folder}", f"--encoder={name}", f"--slide={slide_id}"]
        survey.problems.append(
            f"{survey.where(origin.entry)}: {origin.path} is not what the store's '{name}' has as"
            f" '{slide_id}' ({changed}); give another --store or slide_id, or first run `raysod"
            f" delete-embeddings {shlex.join(flags)}`"
        )
    else:
        survey.verified.setdefault(name, {})[slide_id] = current


def collect_seen_slides(job: Job, survey: Survey) -> None:
    """Merge the training slides that the store and the feature files name for imported sets."""
    for name in survey.imports:
        seen = SeenSlides.from_json(FeatureSet(job.store_folder / name).read_seen())
        examples, fingerprints = {}, set()
        for entry in survey.entries:
            if (facts := survey.facts.get(entry.slide_id)) and name in facts.provenance_digests:
                examples[facts.provenance_digests[name]] = entry, facts
                if name in facts.training_sets:
                    fingerprints.add(facts.sources[name].content)
        for entry, facts in examples.values():
            header = describe_feature_file(entry.features[name], facts.mpp, entry.tile_size)
            seen |= SeenSlides.from_json((header.provenance or {})["seen"])
        survey.seen[name] = seen | SeenSlides(frozenset(fingerprints))


def _stat(origin: Origin) -> str | None:
    """None if it is not there, and empty if it is there but cannot be looked at."""
    with suppress(OSError, SlideError):
        return origin.stat()
    return "" if exists(origin.path) else None


def _has_files(survey: Survey, entry: Entry) -> bool:
    lacking = [f"features for '{name}'" for name in survey.imports if name not in entry.features]
    if survey.encoders and entry.slide is None:
        lacking.append(f"slide for the encoder '{survey.encoders[0].alias}'")
    survey.problems += [f"{survey.where(entry)}: it has no {thing}" for thing in lacking]
    return not lacking


def check_imports(survey: Survey) -> None:
    """The files of one set must come from one encoder and one tiling."""
    for name in survey.imports:
        found = [
            (entry, import_recipe(facts.features[name]))
            for entry in survey.entries
            if (facts := survey.facts.get(entry.slide_id)) and name in facts.features
        ]
        if not found:
            continue
        keys = [digest(recipe) for _, recipe in found]
        usual = found[keys.index(Counter(keys).most_common(1)[0][0])][1]
        survey.recipes[name] = usual
        for entry, recipe in found:
            if changed := recipe_differences(usual, recipe):
                survey.problems.append(
                    f"{survey.where(entry)}: {entry.features[name]} was made another way than the"
                    f" other files of '{name}' ({'; '.join(changed)})"
                )
