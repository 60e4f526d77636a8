"""The job `train-encoder`, and the training of the encoders that any other job lacks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from raysod.cohort import Entry, class_names
from raysod.cohort.seen import describe_seen_slide
from raysod.config.base import fill_defaults
from raysod.config.encoders import DEMO_TRAINING, TRAINABLE, EncoderSpec, Recipe
from raysod.config.jobs import TrainEncoderJob
from raysod.encoders.card import EncoderCard
from raysod.encoders.resolve import resolve_encoder
from raysod.encoders.trained import read_record
from raysod.errors import InputError, SlideError
from raysod.files import differences, digest
from raysod.geometry import TileGrid
from raysod.pipelines.inventory import SUMMARY
from raysod.pipelines.recipes import recipe_conflicts
from raysod.pipelines.result import Result
from raysod.pipelines.run import open_run
from raysod.pipelines.session import Session
from raysod.pipelines.sources import Origin, tissue_grid
from raysod.pipelines.splits import split_cohort
from raysod.pipelines.survey import Survey, survey_cohort
from raysod.pipelines.tasks import for_each_slide
from raysod.storage.locks import locked
from raysod.storage.paths import remove
from raysod.store.features import FeatureSet, Source

type Record = dict[str, Any]

_PAPERS_ENCODERS = ("tile2vec", "vit")
_MOST_LISTED = 3


def train_encoder(job: TrainEncoderJob) -> Result:
    """Train the job's encoders into OUT/encoders; by default, `tile2vec` and `vit`."""
    asked = job.encoders or tuple(map(EncoderSpec.model_validate, _PAPERS_ENCODERS))
    if not (encoders := tuple(encoder for encoder in asked if encoder.trainable)):
        raise InputError(
            f"'{asked[0].source}' is not an encoder that raysod trains; those are"
            f" {', '.join(TRAINABLE)}"
        )
    with open_run(job.model_copy(update={"encoders": encoders})) as run:
        survey = survey_cohort(run)
        run.begin(survey.problems)
        records, notes = {}, []
        for card in trained_cards(run, survey):
            record = read_record(folder := card.location.folder) or {}
            run.left_out.update(record["left_out"])
            records[card.alias] = {"folder": str(folder), **record}
            first, last = record["losses"][0], record["losses"][-1]
            notes.append(
                f"{card.alias}: loss {first:.3f} at first, {last:.3f} at last; in {folder}"
            )
        used = {slide for record in records.values() for slide in record["slides"]}
        slides = {"train": len(used - run.left_out.keys())}
        return run.finish({"slides": slides, "encoders": records, "notes": notes})


def check_trainable_encoders(session: Session, survey: Survey) -> None:
    """Add to `survey` the card of each reusable encoder, and why any other cannot be trained."""
    trainings, job = _Trainings(session, survey), session.job
    for encoder in trainings.encoders:
        with survey.collecting():
            if not trainings.must_train(encoder):
                survey.add_card(resolve_encoder(encoder, trainings.root), job.tiling)
                if not isinstance(job, TrainEncoderJob):
                    recipe = {encoder.alias: survey.recipes[encoder.alias]}
                    survey.problems += recipe_conflicts(job, recipe)


def trained_cards(session: Session, survey: Survey) -> list[EncoderCard]:
    """The cards of the job's trainable encoders, training first those that need it."""
    trainings = _Trainings(session, survey)
    cards = []
    for encoder in trainings.encoders:
        lock = trainings.checkpoints(encoder).with_name(f"{encoder.alias}.lock")
        waiting = f"Waiting for another run that is training '{encoder.alias}'"
        with locked(lock, partial(session.terminal.say, waiting)):
            if trainings.must_train(encoder):
                trainings.train(encoder)
            elif other := trainings.other_slides(encoder):
                session.terminal.say(
                    f"Using '{encoder.alias}' as it is, though it was trained on other slides than"
                    f" this cohort's training slides ({other}); --encoder"
                    f" ALIAS={encoder.source} would train another"
                )
            cards.append(resolve_encoder(encoder, trainings.root))
    return cards


class _Trainings:
    """A job's trainable encoders, set against those in its output folder."""

    def __init__(self, session: Session, survey: Survey) -> None:
        self._session, self._survey, self._job = session, survey, session.job
        self._is_the_job = isinstance(self._job, TrainEncoderJob)
        self._unusable = set(session.left_out)
        self.encoders = [encoder for encoder in survey.encoders if encoder.trainable]
        self.root = self._job.out / "encoders"

    def checkpoints(self, encoder: EncoderSpec) -> Path:
        """Not under a run's folder, so that whichever job next needs the encoder carries on."""
        return self.root / ".training" / encoder.alias

    def must_train(self, encoder: EncoderSpec) -> bool:
        """False if the one that is there will do. Raises InputError if neither is allowed."""
        folder = self.root / encoder.alias
        if (record := read_record(folder)) is not None:
            wanted = self._method(encoder)
            stored = {key: record[key] for key in wanted}
            stored["tiling"] = fill_defaults(stored["tiling"], wanted["tiling"], self._job.tiling)
            changed = differences(stored, wanted)
            # Other jobs may apply an encoder to a new cohort; they check held-out slides for leaks.
            if self._is_the_job:
                changed += filter(None, [self.other_slides(encoder)])
            if not changed:
                return False
            users = self._find_users(record["weights"])
            if users or not (self._is_the_job and self._job.overwrite):
                replacement = (
                    f"It is not replaced, because {users[0]} depends on it"
                    if users
                    else "`raysod submit train-encoder --overwrite` replaces it"
                )
                raise InputError(
                    f"{folder} was trained another way ({'; '.join(changed)}). Use it as it is"
                    f" with --encoder {folder}, or train another beside it with --encoder"
                    f" ALIAS={encoder.source}. {replacement}"
                )
        if problems := list(self._obstacles(encoder)):
            raise InputError(*(f"cannot train '{encoder.alias}': {why}" for why in problems))
        return True

    def _find_users(self, weights: str) -> list[Path]:
        """Return the other runs and the feature sets that were made with these `weights`."""
        summaries = set(self._job.out.glob(f"*/{SUMMARY}"))
        if self._is_the_job:
            summaries.discard(self._job.folder / SUMMARY)
        records = sorted(summaries) + sorted(self._job.store_folder.glob("*/_store.json"))
        return [path.parent for path in records if weights.encode() in path.read_bytes()]

    def other_slides(self, encoder: EncoderSpec) -> str:
        """How the slides that it was trained on differ from this cohort's; empty if they do not."""
        then = (read_record(self.root / encoder.alias) or {})["slides"]
        now = {entry.slide_id for entry in self._entries}
        changes = {"added": now - then.keys(), "gone": then.keys() - now}
        if not any(changes.values()):
            slides = self._slides(encoder, then)
            changes["changed"] = {key for key in slides if _has_changed(then[key], slides[key])}
        return ", ".join(
            f"training slides {change}: {', '.join(sorted(ids)[:_MOST_LISTED])}"
            + f" and {len(ids) - _MOST_LISTED:,} more" * (len(ids) > _MOST_LISTED)
            for change, ids in changes.items()
            if ids
        )

    def train(self, encoder: EncoderSpec) -> None:
        self._session.start_ray()
        from raysod.encoders.training.examples import TrainingSlide
        from raysod.encoders.training.plan import Plan
        from raysod.pipelines.encoder_workers import Assignment, train_on_ray

        job, left_out = self._job, self._session.left_out
        split_cohort(job, self._survey.manifest.entries)
        classes = class_names(self._entries) if encoder.recipe == "vit" else []
        record = self._method(encoder)
        record.update(classes=classes, slides=self._slides(encoder, {}))
        slides = [
            TrainingSlide(
                entry.slide_id,
                Origin(entry).path,
                entry.mpp,
                self._grids[entry.slide_id],
                classes.index(entry.label) if entry.label in classes else 0,
            )
            for entry in self._entries
            if entry.slide_id in self._grids and entry.slide_id in record["slides"]
        ]
        used = {slide.slide_id: _decisive(record["slides"][slide.slide_id]) for slide in slides}
        record["left_out"] = {key: left_out[key] for key in record["slides"] if key not in used}
        assignment = Assignment(
            Plan(record["recipe"], self._settings(encoder), slides, job.tiling, classes, job.seed),
            record,
            self.root / encoder.alias,
            self.checkpoints(encoder) / digest([self._method(encoder), classes, used]),
            job.training.checkpoint_every_s,
        )
        train_on_ray(assignment, job.training.workers, self._session.terminal)
        remove(self.checkpoints(encoder))
        left_out.update((read_record(assignment.folder) or {})["left_out"])

    def _settings(self, encoder: EncoderSpec) -> Recipe:
        """On the demo, sizes that were left alone are scaled down to take about a minute."""
        recipe = str(encoder.recipe)
        given = getattr(self._job.training, recipe)
        if self._job.is_demo and given == type(given)():
            return type(given)(**DEMO_TRAINING[recipe])
        return given

    def _method(self, encoder: EncoderSpec) -> Record:
        """All that decides a training, but for its slides."""
        return {
            "source": encoder.source.lower(),
            "recipe": encoder.recipe,
            "settings": self._settings(encoder).model_dump(mode="json"),
            "tiling": self._job.tiling.model_dump(mode="json"),
            "seed": self._job.seed,
        }

    def _obstacles(self, encoder: EncoderSpec) -> Iterator[str]:
        job = self._job
        if encoder.recipe == "vit" and len(class_names(self._entries)) < 2:
            yield "it needs training slides with two or more labels"
        elif not self._entries:
            yield (
                "the manifest has no labelled training slides; to train it without labels, run"
                " `raysod submit train-encoder`"
            )
        batch_size = self._settings(encoder).batch_size
        if batch_size % (job.training.workers or 1):
            yield (
                f"training.workers ({job.training.workers}) must divide"
                f" training.{encoder.recipe}.batch_size ({batch_size})"
            )
        # The store would otherwise refuse the new weights only after hours of training.
        features = FeatureSet(job.store_folder / encoder.alias)
        if not self._is_the_job and features.record():
            yield (
                f"{features.folder} holds the embeddings of other weights; give another --store,"
                f" or another alias with --encoder ALIAS={encoder.source}"
            )

    @cached_property
    def _entries(self) -> list[Entry]:
        """The training slides, in order of id."""
        entries = self._survey.manifest.entries
        if any(entry.label is not None for entry in entries):
            entries = split_cohort(self._job, entries, save=False)
        elif not self._is_the_job:
            entries = []
        # With no label there is nothing to hold out, unless the manifest says otherwise.
        wanted = "train" if any(entry.split for entry in entries) else None
        usable = (e for e in entries if e.split == wanted and e.slide_id not in self._unusable)
        return sorted(usable, key=lambda entry: entry.slide_id)

    @cached_property
    def _grids(self) -> dict[str, TileGrid]:
        calls = {entry.slide_id: (entry, self._job.tiling) for entry in self._entries}
        return dict(for_each_slide(self._session, "Finding tissue to train on", tissue_grid, calls))

    def _slides(self, encoder: EncoderSpec, known: dict[str, Record]) -> dict[str, Record]:
        """The record of each training slide. Files untouched since `known` are not read again."""
        sources, calls = {}, {}
        for entry in self._entries:
            if (source := self._survey.get_source(entry, encoder.alias)) and source.checksum:
                sources[entry.slide_id] = _describe_source(source)
                continue
            with suppress(KeyError, OSError, SlideError):
                if known[entry.slide_id]["stat"] == Origin(entry).stat():
                    sources[entry.slide_id] = known[entry.slide_id]
                    continue
            calls[entry.slide_id] = (entry,)
        sources.update(for_each_slide(self._session, "Identifying slides", _source, calls))
        return {
            entry.slide_id: sources[entry.slide_id]
            | describe_seen_slide(entry, sources[entry.slide_id]["fingerprint"])
            | {"label": entry.label if encoder.recipe == "vit" else None}
            for entry in self._entries
            if entry.slide_id in sources
        }


def _decisive(slide: Record) -> Record:
    """A file's size and time only say when to look at its content again."""
    return {key: value for key, value in slide.items() if key != "stat"}


def _has_changed(stored: Record, current: Record) -> bool:
    """Compare two records of a slide. One of format version 1 has fewer keys."""
    return any(current.get(key) != value for key, value in _decisive(stored).items())


def _source(entry: Entry) -> Record:
    return _describe_source(Origin(entry).source())


def _describe_source(source: Source) -> Record:
    record = asdict(source)
    return {"fingerprint": record.pop("content"), **record}
