"""A labelled cohort that is checked, split and embedded: what every learning job starts from."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raysod.cohort import Entry, class_names, tile_truth
from raysod.cohort.seen import describe_seen_slide
from raysod.config.encoders import EncoderSpec
from raysod.config.jobs import LabelledJob
from raysod.encoders.card import EncoderCard
from raysod.errors import RaysodError
from raysod.files import digest, fingerprint, write_bytes
from raysod.geometry import TileGrid
from raysod.metrics.cases import Case
from raysod.pipelines.embed import Stored, describe_sets, fill_store, stored_digest, write_slides
from raysod.pipelines.run import Run
from raysod.pipelines.splits import split_cohort
from raysod.pipelines.survey import Survey, find_cohort_shortages
from raysod.store.features import FeatureSet

if TYPE_CHECKING:
    import shapely


@dataclass(frozen=True)
class Study:
    run: Run[LabelledJob]
    entries: list[Entry]
    """The slides that are in every feature set, sorted by id. Unlabelled ones have no split."""
    positive: str | None
    stored: Stored
    cards: dict[str, EncoderCard]
    """For the sets that raysod embedded."""
    lesions: dict[str, shapely.Geometry]

    @classmethod
    def of(
        cls,
        run: Run[LabelledJob],
        survey: Survey,
        entries: list[Entry],
        positive: str | None,
        stored: Stored,
    ) -> Study:
        """Outlines count on positive slides only."""
        outlined = (
            e.slide_id for e in entries if e.slide_id in survey.lesions and e.label == positive
        )
        lesions = {slide_id: survey.lesions[slide_id] for slide_id in outlined}
        entries = sorted(entries, key=lambda entry: entry.slide_id)
        return cls(run, entries, positive, stored, survey.cards, lesions)

    @cached_property
    def classes(self) -> list[str]:
        return class_names(self.entries)

    @property
    def negative(self) -> str:
        """What to call a slide that is not positive."""
        others = [label for label in self.classes if label != self.positive]
        return others[0] if len(others) == 1 else f"not {self.positive}"

    @cached_property
    def sets(self) -> dict[str, FeatureSet]:
        return {name: FeatureSet(self.run.job.store_folder / name) for name in self.stored}

    def split(self, *splits: str | None) -> list[Entry]:
        """`split("test", None)` is what gets maps and predictions: test and unlabelled slides."""
        return [entry for entry in self.entries if entry.split in splits]

    def case(self, entry: Entry, grid: TileGrid | None, split: str | None = None) -> Case:
        """The truth about a slide, on a set's grid. Cross-validation gives its own `split`."""
        known: dict[str, Any] = {}
        if grid is not None and (lesion := self.lesions.get(entry.slide_id)) is not None:
            truth = tile_truth(lesion, grid, self.run.job.annotations)
            known = {"truth": truth.positive, "lesion": lesion, "lost": truth.lost}
        side: Any = split or entry.split
        positive = entry.label == self.positive
        return Case(entry.slide_id, side, positive, grid, patient=entry.patient, **known)

    def cases(self, name: str) -> list[Case]:
        """The validation and test slides, for `raysod.metrics.evaluate`."""
        read_grid = self.sets[name].read_optional_grid
        return [self.case(e, read_grid(e.slide_id)) for e in self.split("val", "test")]

    def digest(self) -> str:
        """Names the data: it changes with any slide, label, split, annotation or embedding."""
        slides = [
            (
                e.slide_id,
                e.label,
                e.patient,
                e.site,
                e.split,
                e.annotation and fingerprint(e.annotation),
            )
            for e in self.entries
        ]
        return digest([slides, stored_digest(self.run, self.stored)])

    def describe(self) -> dict[str, Any]:
        """Write the cohort's table, and give its part of the summary."""
        write_slides(self.run, self.entries, self.stored, self.lesions)
        positives = [e for e in self.split("val", "test") if e.label == self.positive]
        return {
            "positive": self.positive,
            "classes": self.classes,
            "slides": dict(Counter(entry.split or "unlabelled" for entry in self.entries)),
            "positive_slides_without_annotation": [
                entry.slide_id for entry in positives if entry.slide_id not in self.lesions
            ],
            "features": describe_sets(self.run, self.stored),
        }

    def provenance(self, name: str, *splits: str) -> dict[str, Any]:
        """For a saved model: how its features are made, and the slides of `splits` that it saw.

        An encoder that raysod trained exists nowhere else, so it is copied into the model's folder.
        """
        seen = [
            describe_seen_slide(entry, self.stored[name][entry.slide_id].source.content)
            for entry in self.split(*splits)
        ]
        features = {"name": name, **(self.sets[name].record() or {})}
        if card := self.cards.get(name):
            features["encoder"] = self._portable(card).model_dump(
                mode="json", exclude_defaults=True
            )
        return {
            "features": features,
            "seen": seen,
            "labels": self.classes,
            "synthetic": self.run.job.is_demo,
        }

    def _portable(self, card: EncoderCard) -> EncoderSpec:
        """What finds the same weights from the model's folder, on any machine."""
        if card.library == "raysod":
            for name in (*card.location.weights, *card.location.extras):
                copy = self.run.staging_directory / "model" / "encoder" / name
                write_bytes(copy, (card.location.folder / name).read_bytes())
            return EncoderSpec(source="./encoder", alias=card.alias)
        given = {encoder.alias: encoder for encoder in self.run.job.encoders}
        spec = given.get(card.alias) or EncoderSpec.model_validate(card.alias)
        # The hub's cache names a snapshot's folder after its commit.
        pinned = {"revision": card.location.folder.name} if card.location.repository else {}
        return spec.model_copy(update=pinned)


def prepare_study(run: Run[LabelledJob], survey: Survey) -> Study:
    """Unless the survey found problems: claim the folder, split, train encoders, and embed."""
    run.begin(survey.problems)
    if survey.is_split:
        survey.entries = split_cohort(run.job, survey.manifest.entries)
    stored = fill_store(run, survey)
    entries = [entry for entry in survey.entries if entry.slide_id not in run.left_out]
    if problems := find_cohort_shortages(run, survey):
        raise RaysodError("\n  - ".join(["too few slides could be used:", *problems]))
    return Study.of(run, survey, entries, survey.positive, stored)
