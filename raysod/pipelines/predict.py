"""The job `predict`: a saved model on new slides. With labels, it is an external validation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raysod.cohort import Entry
from raysod.cohort.entries import folded
from raysod.config.jobs import PredictJob
from raysod.files import digest
from raysod.metrics.scorecard import Row
from raysod.pipelines.embed import fill_store
from raysod.pipelines.external import validate
from raysod.pipelines.outputs import (
    Method,
    predict_slides,
    write_maps,
    write_predictions,
    write_results,
)
from raysod.pipelines.result import Result
from raysod.pipelines.run import Run, open_run
from raysod.pipelines.saved_model import Opinion, SavedModel, consult
from raysod.pipelines.study import Study
from raysod.pipelines.survey import MIL_ONLY_NOTE, Survey, survey_cohort
from raysod.pipelines.survey_annotations import find_annotated_negatives
from raysod.pipelines.tasks import gather
from raysod.store.features import FeatureSet


def predict(job: PredictJob) -> Result:
    """Score slides and map them, embedding first what the store lacks."""
    model = SavedModel.open(job.model)
    decision = model.decision(job.sensitivity)
    with open_run(model.complete(job)) as run:
        survey = survey_for(model, run)
        run.begin(survey.problems)
        study = _study(run, model, survey)
        if finished := run.resume(digest([study.digest(), model.content])):
            return finished
        (features,) = study.sets.values()
        opinions, maps = _consult(run, model, features, study.entries)
        own = {slide_id: opinion.own_score for slide_id, opinion in opinions.items()}
        method = Method(
            model.about["method"], features.name, maps, own, {"kind": model.about["kind"]}
        )
        grids = {slide_id: features.read_optional_grid(slide_id) for slide_id in maps}
        if decision and model.settled:
            labels = (model.settled["negative"], model.positive)
            rows = predict_slides(method, decision, study.entries, grids, labels)
        else:
            rows = [_most_likely(model, e, opinions[e.slide_id]) for e in study.entries]
        write_maps(
            run.staging_directory,
            method.name,
            ((id_, grids[id_], maps[id_]) for id_ in sorted(maps)),
        )
        write_predictions(
            run.staging_directory,
            [_with_origin(*pair) for pair in zip(rows, study.entries, strict=True)],
        )
        row, findings = validate(study, model, method, decision, rows)
        write_results(run.staging_directory, [row | {"selected": True}])
        findings |= {
            "selected": method.name,
            "tile_threshold": decision and decision.tile_threshold,
            "seen_slides": [entry.slide_id for entry in study.split("seen")],
            "notes": _notes(study, model, features, rows),
        }
        return run.finish(findings | study.describe() | {"classes": model.classes})


def survey_for(model: SavedModel, session: Run[PredictJob], exhaustive: bool = False) -> Survey:
    """The usual checks, and that the features and labels are ones that the model knows."""
    job = session.job
    survey = survey_cohort(session, model.choose_sets, exhaustive=exhaustive)
    if job.precision == "auto":
        survey.precision = model.about["features"]["precision"]
    if (kind := model.about["kind"]) in ("k2", "localize"):
        survey.problems += survey.describe_missing_coordinates(f"a {kind} model cannot predict")
    else:
        for message in survey.describe_missing_coordinates(MIL_ONLY_NOTE):
            session.terminal.say(message)
    (name,) = survey.names
    record = FeatureSet(job.store_folder / name).record()
    if recipe := survey.recipes.get(name) or (record and record["recipe"]):
        survey.problems += model.refusals(name, recipe)
    entries = []
    for entry in survey.entries:
        label = model.positive if entry.slide_id in survey.lesions else None
        if entry.label:
            with survey.collecting(f"{survey.where(entry)}: "):
                label = model.match_label(entry.label)
        entries.append(replace(entry, label=label))
    survey.entries = entries
    survey.problems += find_annotated_negatives(survey, model.positive)
    return survey


def _study(run: Run[PredictJob], model: SavedModel, survey: Survey) -> Study:
    """Labelled slides are test slides, but for those that the model or its encoder saw."""
    stored = fill_store(run, survey)
    ((name, slides),), entries = stored.items(), []
    seen_slides = model.seen | survey.seen[name]
    usable = [entry for entry in survey.entries if entry.slide_id in slides]
    seen_patients = {
        folded(entry.patient)
        for entry in usable
        if seen_slides.includes(entry, slides[entry.slide_id].source.content)
    }
    for entry in usable:
        seen = folded(entry.patient) in seen_patients
        split: Any = "seen" if seen else "test" if entry.label else None
        entries.append(replace(entry, split=split))
    return Study.of(run, survey, entries, model.positive, stored)


def _consult(
    run: Run[PredictJob], model: SavedModel, features: FeatureSet, entries: Sequence[Entry]
) -> tuple[dict[str, Opinion], dict[str, Any]]:
    """Opinions and maps, both by slide id."""
    bags = defaultdict(list)
    for entry in entries:
        bags[entry.patient if model.about.get("by_patient") else entry.slide_id].append(
            entry.slide_id
        )
    target = model.classes.index(model.positive) if model.positive else None
    which = (model.folder, model.content, model.about["kind"], target, features)
    run.start_ray()
    opinions: dict[str, Opinion] = {}
    maps: dict[str, Any] = {}
    with run.terminal.progress("Predicting", len(bags), "slides") as advance:
        answers = gather(consult, [(*which, bag) for bag in bags.values()], advance)
        for bag, opinion in zip(bags.values(), answers, strict=True):
            opinions |= dict.fromkeys(bag, opinion)
            maps |= dict(zip(bag, opinion.maps, strict=True))
    return opinions, maps


def _most_likely(model: SavedModel, entry: Entry, opinion: Opinion) -> Row:
    from raysod.mil.decisions import decide

    assert opinion.probabilities is not None
    predicted = model.classes[int(decide(opinion.probabilities, model.about.get("threshold", 0.5)))]
    row = {"method": model.about["method"], "slide_id": entry.slide_id}
    row |= {"score": float(opinion.own_score), "predicted": predicted, "label": entry.label}
    each = zip(model.classes, opinion.probabilities.tolist(), strict=True)
    return row | {f"score_{label}": probability for label, probability in each}


def _with_origin(row: Row, entry: Entry) -> Row:
    return row | {"patient": entry.patient, "site": entry.site, "seen": entry.split == "seen"}


def _notes(study: Study, model: SavedModel, features: FeatureSet, rows: Sequence[Row]) -> list[str]:
    called = Counter(row["predicted"] for row in rows)
    notes = ["Predicted: " + ", ".join(f"{count:,} {label}" for label, count in called.items())]
    if seen := study.split("seen"):
        notes.append(
            f"Slides that the model saw, or whose patient it saw, are in no metric: {len(seen):,}"
        )
    if model.about.get("synthetic"):
        notes.append("The model was fitted on the synthetic demo: it knows nothing of real tissue.")
    fitted, used = model.about["features"]["precision"], (features.record() or {})["precision"]
    if fitted != used:
        notes.append(f"The model was fitted on {fitted} embeddings; these are {used}.")
    return notes
