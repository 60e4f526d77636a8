"""The job `localize`: maps and slide scores from slide labels alone."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.cohort import Entry
from raysod.cohort.entries import folded
from raysod.config.jobs import LocalizeJob
from raysod.files import file_stem
from raysod.localize import Localizer
from raysod.localize.learning import ROUNDS, Example, Workers, learn
from raysod.metrics.outliers import OutlierFilter
from raysod.metrics.ranking import rank
from raysod.metrics.rules import MODEL_RULE
from raysod.pipelines.outliers import Screening, screen_study
from raysod.pipelines.outputs import Assessed, Method, assess, best, describe_choice, write_outputs
from raysod.pipelines.result import Result
from raysod.pipelines.run import open_run
from raysod.pipelines.study import Study, prepare_study
from raysod.pipelines.survey import survey_cohort
from raysod.pipelines.tasks import collect, gather, spread
from raysod.store.features import FeatureSet

_CHOOSER = "val_slide_auroc"


def localize(job: LocalizeJob) -> Result:
    """Embed what is lacking, learn on the training slides, and set thresholds on validation."""
    with open_run(job) as run:
        study = prepare_study(run, survey_cohort(run))
        if finished := run.resume(study.digest()):
            return finished
        screening = screen_study(study)
        models = {name: _fit(screening, name) for name in study.sets}
        entries = screening.study.split("val", "test", None)
        assessed = [
            assess(study, _apply(study, name, model, entries), screening.study.cases(name))
            for name, model in models.items()
        ]
        selected = assessed[best([one.row for one in assessed], _CHOOSER)]
        others = [one for one in assessed if one is not selected]
        rows = [one.row | {"selected": one is selected} for one in assessed]
        write_outputs(study, rows, [selected, *others])
        model, decision = models[name := selected.method.features], selected.decision
        model.threshold_, model.tile_threshold_ = decision.threshold, decision.tile_threshold
        model.save(
            run.staging_directory / "model",
            method=selected.method.name,
            **study.provenance(name, "train", "val"),
        )
        findings = {"configurations": len(rows), "notes": _notes(selected)} | screening.findings
        return run.finish(describe_choice(selected, others, _CHOOSER) | findings | study.describe())


def guess_lesions(screening: Screening) -> dict[str, shapely.Geometry]:
    """Stand-ins for the outlines of the positive validation slides that it is sure about.

    They come from the one feature set that ranks those slides best: judged each by its own, a poor
    encoder would agree with itself as well as a good one.
    """
    study = screening.study
    entries = study.split("val")
    positive = [entry.label == study.positive for entry in entries]
    methods = [_apply(study, name, _fit(screening, name), entries) for name in study.sets]

    def auroc(method: Method) -> float:
        return rank(list((method.model_scores or {}).values()), positive)["auroc"]

    method = max(methods, key=auroc)
    ids = [entry.slide_id for entry in compress(entries, positive)]
    # Half of the positive slides get a say, however poorly they stand out.
    level = min(np.median([method.maps[slide_id].max() for slide_id in ids]), 0.5)
    lesions = {}
    for slide_id in ids:
        if (marked := method.maps[slide_id] >= level).any():
            grid = study.sets[method.features].grid(slide_id).take(marked)
            # Points, nearly, so that on any other grid each falls in one tile.
            x, y = grid.x + grid.size / 2, grid.y + grid.size / 2
            lesions[slide_id] = shapely.multipolygons(shapely.box(x, y, x + 0.25, y + 0.25))
    return lesions


class _RayWorkers(Workers):
    def start(self, work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        return spread(work, calls)

    def collect(self, results: Sequence[Any]) -> list[Any]:
        return list(collect(results))


def _fit(screening: Screening, name: str) -> Localizer:
    """A finished fit is kept until the run ends, so that a killed run does not repeat it."""
    study, outlier_filter = screening.study, screening.filters[name]
    run, features = study.run, study.sets[name]
    if ((kept := run.work / "localizers" / file_stem(name)) / "model.json").exists():
        return Localizer.load(kept)
    examples = [
        Example(
            partial(_read_filtered, outlier_filter, features.read, entry.slide_id),
            partial(_read_filtered, outlier_filter, features.take, entry.slide_id),
            partial(features.grid, entry.slide_id),
            study.stored[name][entry.slide_id].tiles,
            entry.label == study.positive,
            folded(entry.patient),
        )
        for entry in study.split("train")
    ]
    with run.terminal.progress(f"Learning from {name}", ROUNDS + 1, "rounds") as advance:
        scorer = learn(examples, run.job.seed, _RayWorkers(), on_round=partial(advance, 1))
    classes = np.array([study.negative, study.positive])
    model = Localizer(study.positive, run.job.seed).adopt(classes, scorer, outlier_filter)
    model.save(kept)
    return model


def _read_filtered(
    outlier_filter: OutlierFilter, read: Callable[..., NDArray], *arguments: Any
) -> NDArray:
    return outlier_filter.replace_outliers(read(*arguments))


def _apply(study: Study, name: str, model: Localizer, entries: Sequence[Entry]) -> Method:
    import ray

    ids, shared = [entry.slide_id for entry in entries], ray.put(model)
    with study.run.terminal.progress(f"Maps of {name}", len(ids), "slides") as advance:
        calls = [(shared, study.sets[name], slide_id) for slide_id in ids]
        maps, scores = zip(*gather(_map, calls, advance), strict=True)
    return Method(
        f"{name}-localize",
        name,
        dict(zip(ids, maps, strict=True)),
        dict(zip(ids, scores, strict=True)),
        {"kind": "localize"},
        rule=MODEL_RULE,
        use_outlines=False,
    )


def _map(model: Localizer, features: FeatureSet, slide_id: str) -> tuple[NDArray, float]:
    return model.apply((features.read(slide_id), features.grid(slide_id)))


def _notes(selected: Assessed) -> list[str]:
    clean, marked = (selected.row.get(f"test_{n}") for n in ("clean_negatives", "marked_positives"))
    if clean is None or marked is None:
        return []
    return [
        f"The threshold for lesions aims to leave 90% of negative slides unmarked. On the test"
        f" slides it leaves {clean:.0%}, and marks {marked:.0%} of the positive ones."
    ]
