"""External validation: how a saved model does on labelled slides, by site and by patient too.

Nothing is fitted here. Rule and thresholds are the model's own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raysod.cohort import Entry
from raysod.cohort.tables import write_csv
from raysod.metrics import Evaluated, evaluate
from raysod.metrics.decision import Decision
from raysod.metrics.outliers import OutlierFilter
from raysod.metrics.patients import pool_labels
from raysod.metrics.rules import MODEL_RULE
from raysod.metrics.scorecard import Row, decision_metrics
from raysod.pipelines.outliers import count_slide_outliers, describe_outliers
from raysod.pipelines.outputs import Assessed, Method
from raysod.pipelines.saved_model import SavedModel
from raysod.pipelines.study import Study


def validate(
    study: Study, model: SavedModel, method: Method, decision: Decision | None, rows: Sequence[Row]
) -> tuple[Row, dict[str, Any]]:
    """The method's row of results, and its part of the summary. `rows` are its predictions."""
    predictions, tested = {row["slide_id"]: row for row in rows}, study.split("test")

    def assess(entries: Sequence[Entry]) -> Assessed:
        maps = _evaluate(study, model, method, decision, entries)
        if decision or not entries:
            return Assessed(method, maps)
        row, resampled = _evaluate_classes(study, model, entries, predictions)
        tiles = maps.of_tiles()
        return Assessed(
            method, replace(tiles, row=tiles.row | row, resampled=tiles.resampled | resampled)
        )

    whole, sites = assess(tested), defaultdict(list)
    for entry in (entry for entry in tested if entry.site):
        sites[entry.site].append(entry)
    findings = whole.describe()
    findings["by_site"] = {
        site: {"slides": len(entries), **assess(entries).describe()}
        for site, entries in sorted(sites.items())
    }
    if len(model.classes) == 2:
        findings["by_patient"] = _by_patient(study, model, decision, predictions)
    outlier_filter = OutlierFilter.deserialize(model.about)
    counts = {method.features: count_slide_outliers(study, method.features, outlier_filter)}
    return whole.row, findings | describe_outliers(counts)


def _evaluate(
    study: Study,
    model: SavedModel,
    method: Method,
    decision: Decision | None,
    entries: Sequence[Entry],
) -> Evaluated:
    if not entries or study.positive is None:
        return Evaluated({}, [], {}, None)
    fixed = (model.settled or model.about)["thresholds"]
    if decision:
        fixed = fixed | {
            "slide_threshold": decision.threshold,
            "tile_threshold": decision.tile_threshold,
        }
    grid = study.sets[method.features].read_optional_grid
    return evaluate(
        [study.case(entry, grid(entry.slide_id)) for entry in entries],
        method.maps,
        method.model_scores,
        absolute=bool(decision and decision.absolute),
        rule=decision.rule if decision else MODEL_RULE,
        fixed=fixed,
        settings=study.run.job.evaluation,
        seed=study.run.job.seed,
    )


def _evaluate_classes(
    study: Study, model: SavedModel, entries: Sequence[Entry], predictions: dict[str, Row]
) -> tuple[Row, dict[str, Any]]:
    """For MIL models of more classes, or of patients, whose unit is the bag."""
    from raysod.mil.decisions import bag_metrics, resample_bag_metrics

    if model.about["by_patient"]:
        patient_labels = {
            patient: _get_patient_label(model, slides)
            for patient, slides in _group_by_patient(study.entries).items()
            if not any(slide.split == "seen" for slide in slides)
        }
        entries = [
            replace(slides[0], label=label)
            for patient, slides in _group_by_patient(entries).items()
            if (label := patient_labels.get(patient))
        ]
    if not entries:
        return {}, {}
    scores = np.array(
        [[[predictions[e.slide_id][f"score_{c}"] for c in model.classes] for e in entries]]
    )
    labels = np.array([model.classes.index(entry.label or "") for entry in entries])
    job, threshold = study.run.job, model.about.get("threshold", 0.5)
    target = model.classes.index(model.positive) if model.positive else None
    found, patients = bag_metrics(scores, labels, target, threshold), [e.patient for e in entries]
    resampled = resample_bag_metrics(
        scores, labels, patients, target, threshold, job.evaluation.resamples, job.seed
    )
    return {f"test_{name}": float(values[0]) for name, values in found.items()}, resampled


def _group_by_patient(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    patients = defaultdict(list)
    for entry in entries:
        patients[entry.patient].append(entry)
    return patients


def _get_patient_label(model: SavedModel, slides: Sequence[Entry]) -> str | None:
    return pool_labels((slide.label for slide in slides), model.positive, len(model.classes) > 2)


def _by_patient(
    study: Study, model: SavedModel, decision: Decision | None, predictions: dict[str, Row]
) -> Row:
    """A patient has the highest score of their slides, and is positive if any slide is."""
    column = "raw_score" if decision else "score"
    threshold = decision.threshold if decision else model.about["threshold"]
    rows, scores, positive = [], [], []
    for patient, entries in sorted(_group_by_patient(study.entries).items()):
        top = max((predictions[entry.slide_id] for entry in entries), key=lambda p: p[column])
        label = _get_patient_label(model, entries)
        rows.append((patient, len(entries), top["score"], top["predicted"], label))
        if label and not any(entry.split == "seen" for entry in entries):
            scores.append(top[column])
            positive.append(label == study.positive)
    header = ("patient", "slides", "score", "predicted", "label")
    write_csv(study.run.staging_directory / "patients.csv", header, rows)
    if not scores:
        return {}
    metrics = decision_metrics(np.array(scores), np.array(positive), threshold)
    return {"patients": len(scores), **{f"test_{name}": value for name, value in metrics.items()}}
