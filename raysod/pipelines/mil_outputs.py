"""From finished fits to a run's results, maps, predictions, model and summary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysod.cohort.tables import write_csv
from raysod.config.mil_jobs import MilJob
from raysod.errors import RaysodError
from raysod.files import atomic
from raysod.metrics import Evaluated
from raysod.metrics.outliers import OutlierCount
from raysod.metrics.rules import MODEL_RULE, fit_threshold
from raysod.metrics.scorecard import Row
from raysod.mil import Bags, Classifier
from raysod.mil.bags import UNLABELLED
from raysod.mil.classifier import Prediction
from raysod.mil.csc import DivergedError
from raysod.mil.decisions import bag_metrics, decide, resample_bag_metrics
from raysod.mil.network import Network
from raysod.mil.nines import attention_on_nines, draw_attention
from raysod.pipelines.mil_data import BagData
from raysod.pipelines.mil_trainer import Task, list_diverged
from raysod.pipelines.outliers import (
    OutlierCounts,
    describe_outliers,
    exclude_entries,
    exclude_slides,
    list_excluded,
)
from raysod.pipelines.outputs import (
    Assessed,
    Method,
    assess,
    best,
    describe_choice,
    selection_metric,
    write_maps,
    write_outputs,
    write_predictions,
    write_results,
)
from raysod.pipelines.result import write_table
from raysod.pipelines.run import Run
from raysod.pipelines.study import Study


class _Answer(NamedTuple):
    bag: int
    split: str | None
    """`val` or `test`; None for an unlabelled bag."""
    repeat: int | None
    fold: int | None
    prediction: Prediction


@dataclass(frozen=True)
class _Outcome:
    """One method's fits, and all that they say."""

    tasks: list[Task]
    answers: list[_Answer]
    threshold: float
    assessed: Assessed


def write_run(
    run: Run[MilJob], data: BagData, tasks: Sequence[Task], trials: Sequence[Row] = ()
) -> dict[str, Any]:
    """Write everything but the summary, whose contents it returns. `trials` are a search's rows."""
    job, methods, diverged = run.job, defaultdict(list), list_diverged(tasks)
    # A method's other folds are dropped too: figures from those alone would be biased.
    failed = {task.method: task for task in tasks if task.method in diverged}
    if not (tasks := [task for task in tasks if task.method not in diverged]):
        raise RaysodError(f"{', '.join(diverged)}: {DivergedError()}")
    for task in tasks:
        methods[task.method].append(task)
    outlier_counts = _merge_outlier_counts(data, tasks)
    excluded = list_excluded(outlier_counts)
    if not job.fold_count:
        # Raises if validation is left without a class.
        exclude_entries(data.entries, data.positive, excluded)
    outcomes = [_outcome(run, data, own, excluded) for own in methods.values()]
    rows = [outcome.assessed.row | {"state": "finished"} for outcome in outcomes]
    # Folds have no validation bags in common, and the test folds may not choose: the first stands.
    chosen = bool(len(tasks[0].fold.validation)) and not job.fold_count
    metric = selection_metric(job.evaluation.select_by, rows) if chosen else "val_slide_auroc"
    selected = outcomes[best(rows, metric)]
    others = [outcome.assessed for outcome in outcomes if outcome is not selected]
    rows = [row | {"selected": o is selected} for row, o in zip(rows, outcomes, strict=True)]
    tried = {row["method"]: row | {"selected": False} for row in trials}
    rows = [tried.pop(row["method"], {}) | row for row in rows]
    rows += tried.values()
    rows += [
        {"method": task.method, "encoder": task.features, **settings_columns(task)}
        | {"state": "diverged", "selected": False}
        for task in failed.values()
    ]

    if study := _plain_study(job, data):
        write_outputs(study, rows, [selected.assessed, *others])
        choice = describe_choice(selected.assessed, others, metric)
    else:
        write_results(run.staging_directory, rows)
        write_predictions(
            run.staging_directory, [row for o in outcomes for row in _predictions(job, data, o)]
        )
        _write_scores(run, data, outcomes)
        choice = {"selected": selected.assessed.method.name, **selected.assessed.describe()}
        choice["baselines"] = {other.method.name: other.describe() for other in others}
    history = pa.Table.from_pylist([row for task in tasks for row in _history(task)])
    write_table(run.staging_directory / "history.parquet", history)
    _write_model(run, data, selected)
    if chosen:
        choice |= {"selected_by": metric, "configurations": len(rows)}
    findings = describe_outliers(outlier_counts) | {"diverged_methods": diverged}
    return choice | findings | data.describe(run)


def _merge_outlier_counts(data: BagData, tasks: Sequence[Task]) -> OutlierCounts:
    """Each fold has its own filter, so a bag gets the highest count of any fit."""
    counts: dict[str, dict[str, OutlierCount]] = defaultdict(dict)
    for task in tasks:
        merged = counts[task.features]
        for entry, count in zip(data.entries, task.result().outlier_counts, strict=True):
            merged[entry.slide_id] = max(count, merged.get(entry.slide_id, count))
    return counts


def _plain_study(job: MilJob, data: BagData) -> Study | None:
    """Slides of two classes on a split are K2's case too, and take exactly its path."""
    plain = len(data.classes) == 2 and not job.by_patient and not job.fold_count
    return data.study if plain else None


def settings_columns(task: Task) -> Row:
    """A method's settings and size, for its row. FLOPs are for one bag of the mean size."""
    bags = Bags.outline(task.bags)
    network = Network(task.settings, bags.shape, len(bags.classes))
    members = task.settings.members or 1
    return {"kind": "mil", **task.settings.model_dump(mode="json")} | {
        "parameters": members * network.parameter_count(),
        "flops": members * network.flops(round(bags.sizes.mean())),
    }


def _outcome(run: Run[MilJob], data: BagData, tasks: list[Task], excluded: set[str]) -> _Outcome:
    """`excluded` has the ids of the bags that may not take part in validation."""
    labels, answers, facts = data.labels, [], []
    for task in tasks:
        fold, fitted = task.fold, task.result()
        facts.append({"kept_epoch": fitted.kept[0], "val_loss": fitted.kept[2]})
        # Under cross-validation, validation bags only stop a fit; each is tested in another fold.
        validation: list[int] = (
            fold.validation.tolist() if task is tasks[0] and fold.fold is None else []
        )
        validation = [bag for bag in validation if data.entries[bag].slide_id not in excluded]
        for side, bags in (("val", validation), ("test", fold.test.tolist())):
            for bag in bags:
                split = None if labels[bag] == UNLABELLED else side
                answers.append(_Answer(bag, split, fold.repeat, fold.fold, fitted.predictions[bag]))
    answers.sort(key=lambda answer: (answer.repeat or 0, answer.bag))

    val, threshold = [answer for answer in answers if answer.split == "val"], 0.5
    if val and len(data.classes) == 2:
        threshold = fit_threshold(_probabilities(val)[0, :, 1], labels[[a.bag for a in val]] == 1)
    mean_facts = {name: float(np.mean([own[name] for own in facts])) for name in facts[0]}
    method = _method(data, tasks[0], answers, settings_columns(tasks[0]) | mean_facts)
    if study := _plain_study(run.job, data):
        assessed = assess(study, method, exclude_slides(study, excluded).cases(method.features))
        return _Outcome(tasks, answers, threshold, assessed)
    maps = _evaluate_maps(data, method, answers)
    row, resampled = _evaluate_bags(run.job, data, answers, threshold)
    if data.digits:
        tested = [answer for answer in answers if answer.split == "test"]
        nines = attention_on_nines([data.digits[a.bag] for a in tested], _scores(tested))
        row |= {f"test_{name}": value for name, value in nines.items()}
    evaluated = Evaluated(maps.row | row, maps.slides, maps.resampled | resampled, None)
    return _Outcome(tasks, answers, threshold, Assessed(method, evaluated))


def _probabilities(answers: Sequence[_Answer]) -> NDArray:
    """(repeats, bags, classes)"""
    values = np.array([answer.prediction.probabilities for answer in answers])
    return values.reshape(len({answer.repeat for answer in answers}), -1, values.shape[1])


def _scores(answers: Sequence[_Answer]) -> list[NDArray]:
    return [answer.prediction.scores for answer in answers]


def _method(data: BagData, task: Task, answers: list[_Answer], columns: Row) -> Method:
    """The maps, cut into slides. Under cross-validation they are the first repeat's."""
    maps: dict[str, NDArray] = {}
    scores: dict[str, float] = {}
    for answer in answers:
        if data.study and not answer.repeat:
            ids = [slide.slide_id for slide in data.slides[answer.bag]]
            ends = np.cumsum([data.study.stored[task.features][id_].tiles for id_ in ids])
            maps |= dict(zip(ids, np.split(answer.prediction.scores, ends[:-1]), strict=True))
            scores |= dict.fromkeys(ids, _score(data, answer))
    return Method(task.method, task.features, maps, scores, columns, rule=MODEL_RULE)


def _score(data: BagData, answer: _Answer) -> float:
    probabilities = answer.prediction.probabilities
    return float(probabilities.max() if data.target is None else probabilities[data.target])


def _evaluate_maps(data: BagData, method: Method, answers: list[_Answer]) -> Evaluated:
    """The evaluation that K2's maps get, less what it says of slides: here the unit is the bag."""
    if data.study is None or data.positive is None:
        return Evaluated({}, [], {}, None)
    features = data.study.sets[method.features]
    cases = [
        data.study.case(slide, features.read_optional_grid(slide.slide_id), answer.split)
        for answer in answers
        if answer.split and not answer.repeat
        for slide in data.slides[answer.bag]
    ]
    return assess(data.study, method, cases).evaluated.of_tiles()


def _evaluate_bags(
    job: MilJob, data: BagData, answers: list[_Answer], threshold: float
) -> tuple[Row, dict[str, NDArray]]:
    """Each repeat's folds are pooled; the figures are means over the repeats."""
    row: Row = {"slide_rule": MODEL_RULE}
    row["slide_threshold"] = threshold if len(data.classes) == 2 else np.nan
    resampled = {}
    for split in ("val", "test"):
        if not (own := [answer for answer in answers if answer.split == split]):
            continue
        repeats, bags = _probabilities(own), [answer.bag for answer in own if not answer.repeat]
        labels = data.labels[bags]
        for name, values in bag_metrics(repeats, labels, data.target, threshold).items():
            row[f"{split}_{name}"] = float(values.mean())
            if len(values) > 1:
                row[f"{split}_{name}_sd"] = float(values.std(ddof=1))
        if split == "test":
            patients = [data.entries[bag].patient for bag in bags]
            resampled = resample_bag_metrics(
                repeats,
                labels,
                patients,
                data.target,
                threshold,
                job.evaluation.resamples,
                job.seed,
            )
    return row, resampled


def _predictions(job: MilJob, data: BagData, outcome: _Outcome) -> Iterator[Row]:
    for answer in (answer for answer in outcome.answers if answer.split != "val"):
        entry, probabilities = data.entries[answer.bag], answer.prediction.probabilities
        row: Row = {
            "score": _score(data, answer),
            "predicted": data.classes[decide(probabilities, outcome.threshold)],
            "label": entry.label,
        }
        if job.fold_count:
            row |= {"fold": answer.fold, "repeat": answer.repeat}
        if job.by_patient:
            row["patient"] = entry.patient
        if len(data.classes) > 2:
            row |= {f"score_{c}": p for c, p in zip(data.classes, probabilities, strict=True)}
        for slide in data.slides[answer.bag] if data.study else [entry]:
            yield {"method": outcome.assessed.method.name, "slide_id": slide.slide_id} | row


def _history(task: Task) -> Iterator[Row]:
    cut = {"method": task.method, "repeat": task.fold.repeat, "fold": task.fold.fold}
    for number, train_loss, val_loss in task.result().history:
        yield cut | {"epoch": int(number), "train_loss": train_loss, "val_loss": val_loss}


def _write_scores(run: Run[MilJob], data: BagData, outcomes: list[_Outcome]) -> None:
    """Slides get maps; other bags, a table of their instances."""
    shown = {
        outcome.assessed.method.name: [
            a for a in outcome.answers if a.split != "val" and not a.repeat
        ]
        for outcome in outcomes
    }
    if data.study:
        for method in (outcome.assessed.method for outcome in outcomes):
            ids = sorted(s.slide_id for a in shown[method.name] for s in data.slides[a.bag])
            grid = data.study.sets[method.features].read_optional_grid
            write_maps(
                run.staging_directory, method.name, ((i, grid(i), method.maps[i]) for i in ids)
            )
        return
    rows = (
        (name, data.entries[answer.bag].slide_id, place, score)
        for name, answers in shown.items()
        for answer in answers
        for place, score in enumerate(answer.prediction.scores)
    )
    write_csv(run.staging_directory / "instances.csv", ("method", "bag", "instance", "score"), rows)
    if data.table and data.digits:
        bags = [answer.bag for answer in next(iter(shown.values()))]
        figure = draw_attention(
            list(data.table.take(bags)),
            [data.digits[bag] for bag in bags],
            {name: _scores(answers) for name, answers in shown.items()},
        )
        with atomic(run.staging_directory / "attention.png") as scratch:
            figure.save(scratch, "PNG")


def _write_model(run: Run[MilJob], data: BagData, outcome: _Outcome) -> None:
    task = outcome.tasks[-1]
    context: dict[str, Any] = {
        "method": task.method,
        "positive": data.positive,
        "by_patient": run.job.by_patient,
        "has_decision": _plain_study(run.job, data) is not None,
    }
    context["thresholds"] = outcome.assessed.map_thresholds
    if len(data.classes) == 2:
        context["threshold"] = outcome.threshold
    if data.study:
        context |= data.study_of(task.fold).provenance(task.features, "train", "val")
    else:
        seen = (data.entries[bag] for bag in sorted([*task.fold.train, *task.fold.validation]))
        context["seen"] = [{"slide_id": e.slide_id, "patient": e.patient} for e in seen]
    Classifier.load(task.folder / "model").save(run.staging_directory / "model", **context)
