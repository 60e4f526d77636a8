"""The job `train-mil`: fit one or more MIL methods on a split, or cross-validate them."""

from dataclasses import replace
from pathlib import Path

from raysod.config.mil import MilSettings
from raysod.config.mil_jobs import MilJob, TrainMilJob
from raysod.files import digest
from raysod.mil import Bags, cross_validation
from raysod.mil.folds import Fold, final_fold
from raysod.pipelines.mil_data import BagData, prepare_data
from raysod.pipelines.mil_outputs import write_run
from raysod.pipelines.mil_trainer import Task, list_diverged, train_all
from raysod.pipelines.result import Result
from raysod.pipelines.run import Run, open_run


def train_mil(job: TrainMilJob) -> Result:
    """Embed what is lacking, train on Ray Train, and evaluate."""
    with open_run(job) as run:
        data = prepare_data(run)
        if finished := run.resume(data.digest()):
            return finished
        tasks: list[Task] = []
        for features in data.sets:
            bags = Bags.outline(data.pack(run, features))
            for name, settings in job.methods().items():
                for fold in _folds(job, data, settings.resolved(data.kind)):
                    tasks.append(make_task(run, data, features, name, settings, fold))
                    tasks[-1].check(bags)
        tasks = _train_tasks(run, data, tasks)
        return run.finish(write_run(run, data, tasks) | {"notes": _notes(job, data)})


def make_task(
    run: Run[MilJob], data: BagData, features: str, name: str, settings: MilSettings, fold: Fold
) -> Task:
    method = f"{features}-{name}" if features else name
    folder = _get_fit_directory(run, method, fold)
    bags = data.pack(run, features)
    return Task(method, features, settings.resolved(data.kind), fold, data.target, bags, folder)


def _train_tasks(run: Run[TrainMilJob], data: BagData, tasks: list[Task]) -> list[Task]:
    """Train `tasks`, and return them with any that had to be added.

    Folds give no model to save, so the first method that does not diverge gets a final fit.
    """
    if not run.job.fold_count:
        train_all(run, tasks)
        return tasks
    diverged: list[str] = []
    for task in {task.method: task for task in tasks}.values():
        if task.method in diverged:
            continue
        fold = final_fold(data.labels, data.patients, run.job.seed, bool(task.settings.patience))
        final = replace(task, fold=fold, folder=_get_fit_directory(run, task.method, fold))
        final.check(Bags.outline(final.bags))
        tasks = [*tasks, final]
        train_all(run, tasks)
        if task.method not in (diverged := list_diverged(tasks)):
            break
    return tasks


def _get_fit_directory(run: Run[MilJob], method: str, fold: Fold) -> Path:
    return run.work / "fits" / digest([method, fold.repeat, fold.fold])


def _folds(job: TrainMilJob, data: BagData, settings: MilSettings) -> list[Fold]:
    if not job.fold_count:
        return [data.split(job.seed)]
    labels, patients, validate = data.labels, data.patients, bool(settings.patience)
    return cross_validation(labels, patients, job.fold_count, job.repeats, job.seed, validate)


def _notes(job: TrainMilJob, data: BagData) -> list[str]:
    if not job.fold_count:
        return []
    notes = [
        f"Test figures are from {job.fold_count} folds"
        + f", repeated {job.repeats} times" * (job.repeats > 1)
        + ". The saved model is the first method, fitted again on all the labelled data."
    ]
    if any(entry.split for entry in data.entries):
        notes.append("The folds cover every labelled slide: the manifest's `split` was not used.")
    return notes
