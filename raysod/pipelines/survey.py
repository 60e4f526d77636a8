"""Looking at everything before any long work, so that all problems are listed at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysod.cohort import (
    Entry,
    Manifest,
    class_names,
    positive_class,
    read_manifest,
)
from raysod.cohort.seen import SeenSlides
from raysod.config.encoders import EncoderSpec
from raysod.config.jobs import Job, LabelledJob, PredictJob
from raysod.config.tiling import Tiling
from raysod.encoders.card import EncoderCard
from raysod.encoders.resolve import resolve_encoder
from raysod.errors import InputError
from raysod.pipelines.leaks import find_leaks
from raysod.pipelines.recipes import (
    encoder_recipe,
    recipe_conflicts,
)
from raysod.pipelines.run import Run
from raysod.pipelines.session import Session
from raysod.pipelines.sources import Facts, Origin
from raysod.pipelines.splits import split_cohort, split_problems
from raysod.pipelines.survey_annotations import read_annotations
from raysod.pipelines.survey_files import check_imports, collect_seen_slides, inspect_files
from raysod.store.features import Source

if TYPE_CHECKING:
    import shapely

MIL_ONLY_NOTE = "Only MIL is possible, with no heatmaps and no metrics against annotations"


@dataclass
class Survey:
    manifest: Manifest
    entries: list[Entry]
    encoders: list[EncoderSpec]
    imports: list[str]
    problems: list[str]
    precision: str
    """For sets that are new to the store: `auto`, or one to use if the hardware has it."""
    cards: dict[str, EncoderCard] = field(default_factory=dict)
    """By alias. Those that raysod trains are added once they are trained."""
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """How each set is to be made, by name."""
    facts: dict[str, Facts] = field(default_factory=dict)
    stored: set[tuple[str, str]] = field(default_factory=set)
    """Sets and ids of the slides that the store had."""
    verified: dict[str, dict[str, Source]] = field(default_factory=dict)
    """By set and id, the stored slides whose files have a new version with the same content."""
    seen: dict[str, SeenSlides] = field(default_factory=dict)
    """By set, the slides that its encoder was trained on."""
    positive: str | None = None
    """None if the job can do without, and the classes are no plain pair."""
    is_split: bool = False
    """Whether the job settles a split, which `entries` then have."""
    lesions: dict[str, shapely.Geometry] = field(default_factory=dict)
    missing_coordinates: dict[str, dict[str, str]] = field(default_factory=dict)
    """By set and id, why a slide's imported tiles cannot be located."""

    @property
    def names(self) -> list[str]:
        """The feature sets, as they are called in the store and in results."""
        return self.imports + [encoder.alias for encoder in self.encoders]

    def origin(self, entry: Entry, name: str) -> Origin:
        return Origin(entry, name if name in self.imports else None)

    def get_source(self, entry: Entry, name: str) -> Source | None:
        """Return the hashes of a slide's files for the set `name`, if they were computed."""
        facts = self.facts.get(entry.slide_id)
        return facts.sources.get(self.origin(entry, name).imported) if facts else None

    def add_card(self, card: EncoderCard, tiling: Tiling) -> None:
        self.cards[card.alias], self.seen[card.alias] = card, card.seen
        self.recipes[card.alias] = encoder_recipe(card, tiling)

    def describe_missing_coordinates(self, consequence: str) -> list[str]:
        """Return a message for each set that has slides without coordinates."""
        return [
            f"{consequence}, because {len(causes):,} of the {len(self.entries):,} files of"
            f" '{name}' give no tile positions. The first is {next(iter(causes.values()))}"
            for name, causes in self.missing_coordinates.items()
        ]

    def where(self, entry: Entry) -> str:
        return f"{self.manifest.path}, row {entry.row}" if entry.row else entry.slide_id

    @contextmanager
    def collecting(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems += [prefix + problem for problem in error.problems]


def survey_cohort(
    session: Run,
    choose_sets: Callable[[Job, Manifest], tuple[list[EncoderSpec], list[str]]] | None = None,
    *,
    exhaustive: bool = False,
) -> Survey:
    """Nothing is written, but for the demo's slides. The caller decides what `problems` mean.

    Labels, splits and annotations are looked at only for a `LabelledJob`. Opening the slides takes
    minutes, so a problem in the settings or the manifest returns early, unless `exhaustive`.
    """
    job = session.job
    manifest = read_manifest(job.manifest or _demo_cohort(session))
    for path in manifest.ignored:
        session.terminal.say(f"Not a slide, so passed over: {path}")
    sets = (choose_sets or _choose_sets)(job, manifest)
    survey = Survey(manifest, manifest.entries, *sets, [*manifest.problems], job.precision)
    is_blocked = _check_settings(session, survey)
    if is_blocked or (survey.problems and not exhaustive):
        return survey
    inspect_files(session, survey)
    if isinstance(job, LabelledJob) and job.needs_coordinates():
        select_by = job.evaluation.select_by
        subject = f"{job.kind} with evaluation.select_by={select_by}" if select_by else job.kind
        survey.problems += survey.describe_missing_coordinates(f"{subject} cannot run")
    elif not isinstance(job, PredictJob):
        for message in survey.describe_missing_coordinates(MIL_ONLY_NOTE):
            session.terminal.say(message)
    check_imports(survey)
    collect_seen_slides(job, survey)
    imported = {name: recipe for name, recipe in survey.recipes.items() if name in survey.imports}
    survey.problems += recipe_conflicts(job, imported)
    if isinstance(job, LabelledJob):
        read_annotations(job, survey, session.terminal.say)
    survey.problems += find_cohort_shortages(session, survey)
    if not survey.problems and any(encoder.trainable for encoder in survey.encoders):
        from raysod.pipelines.train_encoder import check_trainable_encoders

        check_trainable_encoders(session, survey)
    survey.problems += find_leaks(session, survey)
    return survey


def find_cohort_shortages(session: Session, survey: Survey) -> list[str]:
    """Return why the slides that are not left out are too few, with the cause for each other."""
    if not session.left_out:
        return []
    usable = [entry for entry in survey.entries if entry.slide_id not in session.left_out]
    shortages = split_problems(usable, survey.positive) if usable and survey.is_split else []
    if usable and not shortages:
        return []
    return shortages + [
        f"{survey.where(entry)}: {session.left_out[entry.slide_id]}"
        for entry in survey.entries
        if entry.slide_id in session.left_out
    ]


def _check_settings(run: Run, survey: Survey) -> bool:
    """Run the checks that open no slide. Return True if an encoder cannot be used."""
    job, is_blocked = run.job, False
    if isinstance(job, LabelledJob):
        _look_at_labels(job, survey)
    files = (
        path
        for entry in survey.entries
        for path in (entry.slide, entry.annotation, entry.mask, *entry.features.values())
    )
    survey.problems += run.conflicts() + run.check_inputs(filter(None, files))
    for encoder in (encoder for encoder in survey.encoders if not encoder.trainable):
        with survey.collecting():
            survey.add_card(resolve_encoder(encoder, job.out / "encoders"), job.tiling)
        is_blocked |= encoder.alias not in survey.cards
    survey.problems += recipe_conflicts(job, survey.recipes)
    return is_blocked


def _demo_cohort(session: Session) -> Path:
    from raysod.slides.synthetic import write_cohort

    folder = session.job.out / "synthetic-cohort"
    session.terminal.say(
        f"No manifest was given: running the demo on synthetic slides, in {folder}"
    )
    return write_cohort(folder)


def _choose_sets(job: Job, manifest: Manifest) -> tuple[list[EncoderSpec], list[str]]:
    """Imported features take the place of the default encoder, and of any with the same name."""
    imports = list(dict.fromkeys(name for entry in manifest.entries for name in entry.features))
    asked = job.encoders or ([] if imports else [EncoderSpec.model_validate("clip")])
    taken = {name.lower() for name in imports}
    return [encoder for encoder in asked if encoder.alias.lower() not in taken], imports


def _look_at_labels(job: LabelledJob, survey: Survey) -> None:
    classes = len(class_names(survey.entries))
    needed = job.needs_positive(classes) or job.positive
    with survey.collecting() if needed else suppress(InputError):
        survey.positive = positive_class(survey.entries, job.positive)
    survey.is_split = job.needs_splits(classes)
    if survey.is_split and not survey.manifest.problems:
        with survey.collecting():
            survey.entries = split_cohort(job, survey.entries, save=False)
            survey.problems += split_problems(survey.entries, survey.positive)
