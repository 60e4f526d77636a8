"""A model's folder, of any kind: what it needs of a slide, and what it says of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysod.cohort import Manifest
from raysod.cohort.classes import label_key, may_mean_label
from raysod.cohort.seen import SeenSlides
from raysod.config.encoders import EncoderSpec, parse_source
from raysod.config.jobs import Job, PredictJob
from raysod.config.tiling import Tiling
from raysod.errors import InputError
from raysod.files import differences, fingerprint, read_versioned_json
from raysod.metrics.decision import Decision
from raysod.model_files import DESCRIPTION, WEIGHTS, read_model
from raysod.pipelines.outputs import DECISION
from raysod.pipelines.recipes import Recipe, recipe_differences
from raysod.pipelines.result import FORMAT_VERSION
from raysod.storage.paths import reach
from raysod.store.features import FeatureSet


class Opinion(NamedTuple):
    """What a model says of one bag: a slide, or all of a patient's."""

    maps: list[NDArray[np.float32]]
    own_score: float
    probabilities: NDArray[np.float64] | None
    """For each class; MIL models only."""


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    about: dict[str, Any]
    """model.json"""
    settled: dict[str, Any] | None
    """decision.json, which models of two classes have if they had validation slides."""
    content: str

    @classmethod
    def open(cls, folder: Path) -> SavedModel:
        reach(folder)
        folder = folder / "model" if (folder / "model").is_dir() else folder
        about, _ = read_model(folder)
        settled = None
        if (folder / DECISION).exists():
            settled = read_versioned_json(folder / DECISION, FORMAT_VERSION, "decision", "positive")
        files = [folder / DESCRIPTION, folder / WEIGHTS, *[folder / DECISION] * bool(settled)]
        if "features" not in about:
            raise InputError(f"{folder} was not fitted on slides by a raysod job")
        if about.get("has_decision", about["kind"] != "mil") and not settled:
            raise InputError(f"{folder} is incomplete: it has no {DECISION}")
        return cls(folder, about, settled, fingerprint(*files))

    @property
    def classes(self) -> list[str]:
        return self.about["classes"]

    @property
    def positive(self) -> str | None:
        return self.settled["positive"] if self.settled else self.about["positive"]

    @property
    def recipe(self) -> Recipe:
        return self.about["features"]["recipe"]

    def decision(self, sensitivity: float | None) -> Decision | None:
        if self.settled is None and sensitivity:
            raise InputError(
                f"{self.folder} has no threshold to move: --sensitivity needs a model of two"
                " classes, fitted slide by slide with validation slides"
            )
        decision = self.settled and Decision(**self.settled["decision"])
        return (
            decision.at_sensitivity(sensitivity) if decision and sensitivity else decision or None
        )

    def complete(self, job: PredictJob) -> PredictJob:
        """The job with the model's tiling and encoder. Only the encoder's place can be given."""
        update: dict[str, Any] = {"model": self.folder}
        if "tiling" in self.recipe:
            update["tiling"] = tiling = Tiling(**self.recipe["tiling"])
            given = job.tiling.model_dump(exclude_unset=True)
            own = tiling.model_dump(include=set(given))
            if changed := [d for d in differences(own, given, "tiling") if "null now" not in d]:
                raise InputError(f"{self.folder} was fitted on other tiles ({'; '.join(changed)})")
            update["encoders"] = job.encoders[:1] or (self._encoder(),)
        return job.model_copy(update=update)

    def choose_sets(self, job: Job, manifest: Manifest) -> tuple[list[EncoderSpec], list[str]]:
        if "tiling" in self.recipe:
            return list(job.encoders), []
        name = self.about["features"]["name"]
        offered = list(dict.fromkeys(key for entry in manifest.entries for key in entry.features))
        if name not in offered and len(offered) != 1:
            column = name if name == "features" else f"features:{name}"
            raise InputError(
                f"{self.folder} was fitted on imported features, which raysod cannot make from"
                f" slides; {manifest.path} needs a `{column}` column"
            )
        return [], [name] if name in offered else offered

    def refusals(self, name: str, recipe: Recipe) -> list[str]:
        changed = "; ".join(recipe_differences(self.recipe, recipe))
        return [f"'{name}' is not made as the features of {self.folder} were ({changed})"] * bool(
            changed
        )

    @property
    def seen(self) -> SeenSlides:
        return SeenSlides.from_records(self.about["seen"])

    def match_label(self, label: str) -> str:
        """Return the model's spelling of `label`. Raise InputError if it is not a known class."""
        known = list(dict.fromkeys([*self.classes, *self.about.get("labels", ())]))
        for name in known:
            if label_key(name) == label_key(label):
                return name
        advice = ""
        if (rest := f"not {self.positive}") in known:
            # Format version 1 does not list the other classes of a one-against-the-rest model.
            if "labels" not in self.about and not may_mean_label(label, self.positive or ""):
                return label
            advice = f"; correct the label, or write '{rest}' for any other class"
        raise InputError(f"the model knows {', '.join(map(repr, known))}, not '{label}'{advice}")

    def _encoder(self) -> EncoderSpec:
        spec = EncoderSpec(**self.about["features"]["encoder"]).anchored(self.folder)
        # A model's folder may come from anyone, so it never decides that code is run.
        if spec.trust_remote_code or parse_source(spec.source)[0] == "factory":
            raise InputError(
                f"the encoder of {self.folder} runs Python code from '{spec.source}'; if you trust"
                " that, give the encoder yourself, with --encoder or in a job file"
            )
        if spec.folder and not spec.folder.is_dir():
            raise InputError(
                f"the encoder of {self.folder} was in {spec.folder}, which is not on this machine;"
                " give a copy of it with --encoder"
            )
        return spec


def consult(
    folder: Path,
    content: str,
    kind: str,
    target: int | None,
    features: FeatureSet,
    bag: Sequence[str],
) -> Opinion:
    """Runs in a worker, which keeps the model loaded from one bag to the next."""
    model = _load(folder, content, kind)
    if kind == "k2":
        maps, logits = model.apply((features.read(bag[0]), features.grid(bag[0])))
        return Opinion([maps[:, 0]], float(logits[0]), None)
    if kind == "localize":
        scores, own = model.apply((features.read(bag[0]), features.grid(bag[0])))
        return Opinion([scores], own, None)
    slides = [features.read(slide_id) for slide_id in bag]
    probabilities, scores = model.predict(np.concatenate(slides), target)
    own = probabilities.max() if target is None else probabilities[target]
    return Opinion(np.split(scores, np.cumsum(list(map(len, slides)))[:-1]), own, probabilities)


@lru_cache(maxsize=1)
def _load(folder: Path, content: str, kind: str) -> Any:
    if kind == "k2":
        from raysod.k2 import Prospector

        return Prospector.load(folder)
    if kind == "localize":
        from raysod.localize import Localizer

        return Localizer.load(folder)
    from raysod.mil import Classifier

    return Classifier.load(folder)
