"""A MIL job's data, whether slides, a table or a benchmark, as bags that workers can map."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.cohort import Entry, class_names, settle_splits
from raysod.cohort.entries import folded
from raysod.config.mil import BagKind
from raysod.config.mil_jobs import MilJob
from raysod.errors import InputError
from raysod.files import digest, file_stem
from raysod.mil import Bags, read_bags
from raysod.mil.bags import UNLABELLED
from raysod.mil.folds import Fold
from raysod.mil.public import mnist_bags, musk
from raysod.pipelines.run import Run
from raysod.pipelines.splits import split_problems
from raysod.pipelines.study import Study, prepare_study
from raysod.pipelines.survey import survey_cohort
from raysod.pipelines.tasks import gather
from raysod.store.features import FeatureSet

TABLE = ""
"""The name of the one feature set of bags that are not slides."""


@dataclass(frozen=True)
class BagData:
    entries: list[Entry]
    """One for each bag: its id, label, patient and split."""
    classes: list[str]
    """Of two, the second is the positive one."""
    positive: str | None
    study: Study | None = None
    slides: list[list[Entry]] = field(default_factory=list)
    """Each bag's slides, if there is a study."""
    table: Bags | None = None
    """The bags themselves, if there is none."""
    digits: list[NDArray] = field(default_factory=list)
    """For MNIST-bags, what each instance shows."""
    _packed: set[str] = field(default_factory=set)

    @property
    def kind(self) -> BagKind:
        return self.table.kind if self.table else "slides"

    @property
    def sets(self) -> list[str]:
        return list(self.study.sets) if self.study else [TABLE]

    @property
    def labels(self) -> NDArray[np.int64]:
        index = {name: place for place, name in enumerate(self.classes)}
        return np.array([index.get(entry.label or "", UNLABELLED) for entry in self.entries])

    @property
    def patients(self) -> list[str]:
        return [folded(entry.patient) for entry in self.entries]

    @property
    def target(self) -> int | None:
        """The class that scores are for; with none named, each bag's likeliest."""
        return None if self.positive is None else self.classes.index(self.positive)

    def split(self, seed: int) -> Fold:
        """The settled split. Unlabelled bags are predicted along with the test bags."""
        sides = (["train"], ["val"], ["test", None])
        train, val, test = (np.flatnonzero([e.split in s for e in self.entries]) for s in sides)
        return Fold(None, None, seed, train, val, test)

    def study_of(self, fold: Fold) -> Study:
        """The study, with its slides split as in `fold`."""
        assert self.study
        sides: Any = {"train": fold.train, "val": fold.validation, "test": fold.test}
        entries = [
            replace(slide, split=side if slide.label else None)
            for side, bags in sides.items()
            for bag in bags
            for slide in self.slides[bag]
        ]
        return replace(self.study, entries=sorted(entries, key=lambda entry: entry.slide_id))

    def digest(self) -> str:
        if self.study:
            return self.study.digest()
        assert self.table
        values = hashlib.sha256(self.table.instances.data).hexdigest()
        return digest([values, self.table.sizes.tolist(), self.entries])

    def pack(self, run: Run, name: str) -> Path:
        """Write one set's bags for the workers, once: epochs then parse nothing."""
        if name not in self._packed and not Bags.written(folder := self._folder(run, name)):
            ids = [entry.slide_id for entry in self.entries]
            about = self.labels, self.classes, ids, self.kind, self.patients
            if self.study:
                bags = [[slide.slide_id for slide in slides] for slides in self.slides]
                run.start_ray()
                run.terminal.hint(f"Packing {name}")
                list(gather(_pack, [(folder, self.study.sets[name], bags, about)]))
            else:
                Bags.write(folder, self.table or (), *about)
        self._packed.add(name)
        return self._folder(run, name)

    @staticmethod
    def _folder(run: Run, name: str) -> Path:
        return run.work / "bags" / file_stem(name)

    def describe(self, run: Run[MilJob]) -> dict[str, Any]:
        """For the summary."""
        study, labelled = self.study, None
        if run.job.fold_count:
            labelled, everything = "cross-validated", np.arange(len(self.entries))
            # Each slide is a test slide of some fold.
            study = study and self.study_of(
                Fold(None, None, 0, everything[:0], everything[:0], everything)
            )
        described = study.describe() if study else {}
        sides = (labelled or e.split if e.label else "unlabelled" for e in self.entries)
        unit = "patients" if run.job.by_patient else "slides" if study else "bags"
        counts = {"slides": dict(Counter(sides)), "unit": unit}
        return described | counts | {"positive": self.positive, "classes": self.classes}


def _pack(folder: Path, features: FeatureSet, bags: list[list[str]], about: tuple) -> None:
    Bags.write(folder, (np.concatenate(list(map(features.read, ids))) for ids in bags), *about)


def prepare_data(run: Run[MilJob]) -> BagData:
    """Check the data and claim the run's folder; for slides, also embed what is lacking."""
    job = run.job
    if not job.reads_slides:
        data = read_bag_data(job)
        run.begin()
        return data
    survey = survey_cohort(run)
    if job.by_patient:
        with survey.collecting():
            _by_patient(survey.entries)
    study = prepare_study(run, survey)
    classes = study.classes
    if len(classes) == 2:
        classes = sorted(classes, key=lambda name: name == study.positive)
    if not job.by_patient:
        slides = [[entry] for entry in study.entries]
        return BagData(study.entries, classes, study.positive, study, slides)
    slides = _by_patient(study.entries)
    entries = [
        replace(max(own, key=lambda e: e.label == study.positive), slide_id=own[0].patient)
        for own in slides
    ]
    return BagData(entries, classes, study.positive, study, slides)


def read_bag_data(job: MilJob) -> BagData:
    """The data of a job that does not read slides."""
    if job.benchmark == "mnist-bags":
        return _mnist(job)
    if job.bags:
        bags, patients = read_bags(job.bags, job.positive)
    else:
        bags, patients = musk(str(job.benchmark), job.data)
    classes = list(bags.classes)
    entries = [
        Entry(name, label=None if label == UNLABELLED else classes[label], patient=patient)
        for name, label, patient in zip(bags.ids, bags.labels, patients, strict=True)
    ]
    if not job.fold_count:
        entries = settle_splits(entries, job.seed)
        if problems := split_problems(entries, None):
            raise InputError(*problems)
    named = len(classes) == 2 or job.positive is not None
    return BagData(entries, classes, classes[-1] if named else None, table=bags)


def _mnist(job: MilJob) -> BagData:
    counts = job.mnist
    train, seen = mnist_bags("train", counts.train + counts.val, job.seed, job.data)
    test, unseen = mnist_bags("t10k", counts.test, job.seed, job.data)
    labels, ids = np.r_[train.labels, test.labels], train.ids + test.ids
    splits: Any = ["train"] * counts.train + ["val"] * counts.val + ["test"] * counts.test
    entries = [
        Entry(name, label=str(label), split=split)
        for name, label, split in zip(ids, labels, splits, strict=True)
    ]
    bags = Bags.of([*train, *test], labels, ids=ids, kind="images")
    return BagData(entries, list(bags.classes), "1", table=bags, digits=seen + unseen)


def _by_patient(entries: Sequence[Entry]) -> list[list[Entry]]:
    """A patient's unlabelled slides are a bag of their own, so that they are never trained on.

    Of two classes, a patient has the positive one if any slide does. Of more, they must agree.
    """
    groups = defaultdict(list)
    for entry in entries:
        groups[folded(entry.patient), entry.label is None].append(entry)
    mixed = [own for own in groups.values() if len({entry.label for entry in own}) > 1]
    if mixed and len(class_names(entries)) > 2:
        raise InputError(
            *(
                f"by_patient: the slides of patient '{own[0].patient}' are labelled "
                f"{' and '.join(class_names(own))}; give them one label"
                for own in mixed
            )
        )
    return list(groups.values())
