"""The job `tune-mil`: search on Ray Tune with validation bags, and test only the best."""

from functools import partial
from typing import Any

import numpy as np
import torch
from ray import tune

from raysod.config.mil_jobs import TuneMilJob
from raysod.errors import RaysodError
from raysod.files import read_json, write_json
from raysod.metrics.ranking import RANKING
from raysod.metrics.scorecard import Row
from raysod.mil import Bags
from raysod.mil.classifier import Epoch
from raysod.mil.csc import DivergedError
from raysod.mil.decisions import bag_metrics
from raysod.pipelines.capacity import possible_nodes
from raysod.pipelines.mil_data import BagData, prepare_data
from raysod.pipelines.mil_outputs import settings_columns, write_run
from raysod.pipelines.mil_search import Proposer, Trial
from raysod.pipelines.mil_trainer import (
    check_room,
    train_all,
    worker_resources,
    worker_runtime,
    worker_slots,
)
from raysod.pipelines.ray_tune import persist, run_trials
from raysod.pipelines.result import Result, without_nan
from raysod.pipelines.run import Run, open_run
from raysod.pipelines.train_mil import make_task


def tune_mil(job: TuneMilJob) -> Result:
    """Only the best settings meet the test bags."""
    with open_run(job) as run:
        data = prepare_data(run)
        if finished := run.resume(data.digest()):
            return finished
        task_for = partial(make_task, run, data, fold=data.split(job.seed))
        for features in data.sets:
            for aggregator in job.search.space.get("aggregator", [job.mil.aggregator]):
                task = task_for(features, "", job.mil.changed(aggregator=aggregator))
                task.check(Bags.outline(task.bags))

        proposer = persist(
            lambda: _search(run, data, Proposer(job, data.sets, run.work / "trials", task_for))
        )
        # Optuna may propose the same settings again; the trial that got furthest speaks for them.
        rows: dict[str, Row] = {}
        for trial in sorted(proposer.trials, key=lambda t: len(read_json(t.record)["losses"])):
            rows[trial.task.method] = _row(trial)
        ended = [row for row in rows.values() if row["state"] == "finished"]
        if not ended:
            raise RaysodError("no trial finished, as they diverged; search lower learning rates")
        winner = min(ended, key=lambda row: (row["val_loss"], row["trial"]))
        best = proposer.trials[winner["trial"]]
        # One worker would only repeat the trial, so it takes up that trial's last checkpoint.
        task = best.task if (job.workers or 1) > 1 else best.own_task
        train_all(run, [task])
        trials = sorted(rows.values(), key=lambda row: row["trial"])
        choice = {"selected_by": "val_loss", "configurations": len(rows)}
        return run.finish(write_run(run, data, [task], trials) | choice)


def _row(trial: Trial) -> Row:
    record, task = read_json(trial.record), trial.task
    described = {"method": task.method, "encoder": task.features, "trial": trial.number}
    return described | settings_columns(task) | {k: v for k, v in record.items() if k != "losses"}


def _search(run: Run[TuneMilJob], data: BagData, proposer: Proposer) -> Proposer:
    run.start_ray()
    check_room(run.job)
    resources = worker_resources(
        run.job, data.pack(run, data.sets[0]), worker_slots(run.job, possible_nodes())
    )
    trainable = partial(_run_trial, job=run.job, resources=resources)
    with run.terminal.progress("Searching", proposer.total, "trials") as proposer.advance:
        run_trials(
            tune.with_resources(trainable, resources),
            finished=lambda: sum(t.record.exists() for t in proposer.trials) >= proposer.total,
            search_alg=proposer,
            num_samples=-1,
        )
    return proposer


class _StoppedError(Exception):
    """ASHA ends the trial."""


def _run_trial(config: dict[str, Trial], job: TuneMilJob, resources: dict[str, float]) -> None:
    trial = config["trial"]
    if trial.record.exists():
        return
    task = trial.own_task
    losses: list[float] = []

    def report(epoch: Epoch) -> None:
        losses.append(epoch.val_loss or 0)
        tune.report({"val_loss": losses[-1]})
        if epoch.number != task.settings.epochs and min(losses) > trial.cutoffs.get(
            epoch.number, np.inf
        ):
            raise _StoppedError

    record: dict[str, Any]
    try:
        model = task.fit(job, worker_runtime(job, resources, torch.device("cuda")), report)
    except _StoppedError:
        record = {"state": "stopped", "val_loss": min(losses)}
    except DivergedError:
        record = {"state": "diverged", "val_loss": None}
    else:
        bags = Bags.open(task.bags).take(task.fold.validation).remove_outliers(model.outlier_filter)
        probabilities = np.array([[model.probabilities(bag) for bag in bags]])
        metrics = bag_metrics(probabilities, bags.labels, task.target)
        record = {"state": "finished", "val_loss": model.kept_epoch.val_loss}
        record |= {"kept_epoch": model.kept_epoch.number}
        record |= {
            f"val_{name}": metrics[name].item() for name in metrics if name.endswith(RANKING)
        }
    write_json(trial.record, without_nan(record | {"losses": losses}))
