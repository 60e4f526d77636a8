"""Fits on Ray Train. One trainer serves any number of them: methods, folds and repeats."""

import io
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raysod.config.mil import MilSettings
from raysod.config.mil_jobs import MilJob
from raysod.errors import InputError
from raysod.files import atomic, write_bytes
from raysod.metrics.outliers import OutlierCount
from raysod.mil import Bags, Classifier, Runtime, fit
from raysod.mil.classifier import Epoch, Prediction
from raysod.mil.csc import DivergedError
from raysod.mil.folds import Fold
from raysod.mil.training import check_fit, check_sizes
from raysod.pipelines.board import Board
from raysod.pipelines.capacity import Node, cpus, gang_nodes, gpus, possible_nodes
from raysod.pipelines.ray_train import fitting
from raysod.pipelines.run import Run

# A smaller bag is done before a second thread has woken.
_THREADS_FROM_INSTANCES, _MOST_THREADS = 2000, 8
_RESULT_FILE, _DIVERGED_FILE = "result.npz", "diverged"


class Fitted(NamedTuple):
    predictions: dict[int, Prediction]
    """For the validation and test bags, by position."""
    history: list[list[float]]
    """For each epoch its number, training loss and validation loss, which may be NaN."""
    kept: list[float]
    """The one of those whose weights were kept."""
    outlier_counts: list[OutlierCount]
    """For every bag of the data, by position."""


@dataclass(frozen=True)
class Task:
    """One fit. Its folder is all that a restarted worker or a restarted job needs."""

    method: str
    features: str
    settings: MilSettings
    fold: Fold
    target: int | None
    bags: Path
    folder: Path

    @property
    def done(self) -> bool:
        return (self.folder / _RESULT_FILE).exists() or self.diverged

    @property
    def diverged(self) -> bool:
        return (self.folder / _DIVERGED_FILE).exists()

    def check(self, bags: Bags) -> None:
        check_sizes(self.settings.aggregator, bags)
        check_fit(self.settings, bags.take(self.fold.train), bags.take(self.fold.validation))

    def fit(self, job: MilJob, runtime: Runtime, on_epoch: Callable[[Epoch], None]) -> Classifier:
        bags = Bags.open(self.bags)
        return fit(
            self.settings,
            bags.take(self.fold.train),
            bags.take(self.fold.validation),
            seed=self.fold.seed,
            runtime=runtime,
            checkpoint=self.folder / "checkpoint.safetensors",
            checkpoint_seconds=job.checkpoint_seconds,
            on_epoch=on_epoch,
        )

    def complete(
        self, job: MilJob, runtime: Runtime, on_epoch: Callable[[Epoch], None] = lambda epoch: None
    ) -> None:
        """Fit and write the result. A fit that diverges is recorded, so that others go on."""
        try:
            model = self.fit(job, runtime, on_epoch)
            if runtime.rank == 0:
                self._write_result(model)
        except DivergedError:
            if runtime.rank == 0:
                write_bytes(self.folder / _DIVERGED_FILE, b"")
        # Shared fits keep theirs, so that workers restarted just now all still find it.
        if runtime.workers == 1:
            (self.folder / "checkpoint.safetensors").unlink(missing_ok=True)

    def _write_result(self, model: Classifier) -> None:
        bags = Bags.open(self.bags)
        predictions = [model.predict(bags[bag], self.target) for bag in self._predicted()]
        if not all(np.isfinite(values).all() for pair in predictions for values in pair):
            raise DivergedError
        if self.fold.fold is None:
            model.save(self.folder / "model")
        with atomic(self.folder / _RESULT_FILE) as scratch, scratch.open("wb") as file:
            np.savez(
                file,
                probabilities=[prediction.probabilities for prediction in predictions],
                scores=np.concatenate([np.empty(0, np.float32), *(p.scores for p in predictions)]),
                sizes=bags.sizes[self._predicted()],
                history=np.array(model.history, float),
                kept=np.array(model.kept_epoch, float),
                outlier_counts=[model.outlier_filter.count_outliers(bag) for bag in bags],
            )

    def result(self) -> Fitted:
        with np.load(io.BytesIO((self.folder / _RESULT_FILE).read_bytes())) as saved:
            scores = np.split(saved["scores"], saved["sizes"].cumsum())[:-1]
            predictions = map(Prediction, saved["probabilities"], scores, strict=True)
            return Fitted(
                dict(zip(self._predicted().tolist(), predictions, strict=True)),
                saved["history"].tolist(),
                saved["kept"].tolist(),
                [OutlierCount(*pair) for pair in saved["outlier_counts"].tolist()],
            )

    def _predicted(self) -> NDArray[np.int64]:
        return np.r_[self.fold.validation, self.fold.test]


def list_diverged(tasks: Sequence[Task]) -> list[str]:
    """Return the methods of which any fit diverged."""
    return list(dict.fromkeys(task.method for task in tasks if task.diverged))


def worker_slots(job: MilJob, nodes: Sequence[Node]) -> int:
    """How many workers these nodes have room for."""
    return max(1, sum(min(n.cpus, n.gpus) for n in nodes) if _uses_gpus(job) else cpus(nodes))


def worker_resources(job: MilJob, bags: Path, workers: int) -> dict[str, float]:
    """What each of `workers` asks Ray for: its share of a node's cores, and perhaps a GPU."""
    cores = 1
    if Bags.outline(bags).sizes.mean() >= _THREADS_FROM_INSTANCES:
        largest = max(node.cpus for node in possible_nodes() if node.gpus or not _uses_gpus(job))
        cores = int(np.clip(largest // workers, 1, _MOST_THREADS))
    return {"CPU": cores, "GPU": 1} if _uses_gpus(job) else {"CPU": cores}


def check_room(job: MilJob) -> None:
    """Ray would wait for ever for what it lacks."""
    if job.gpu and not gpus(possible_nodes()):
        raise InputError("gpu is true, but Ray has no GPU; leave it out to train on the CPU")
    if (job.workers or 1) > (room := worker_slots(job, possible_nodes())):
        raise InputError(f"workers is {job.workers}, but Ray has room for {room}")


def _uses_gpus(job: MilJob) -> bool:
    return bool(gpus(possible_nodes())) if job.gpu is None else job.gpu


def train_all(run: Run[MilJob], tasks: Sequence[Task]) -> None:
    """Finish every task. A worker that dies is replaced, and goes on from its checkpoint."""
    job, waiting = run.job, [task for task in tasks if not task.done]
    if not waiting:
        return
    run.start_ray()
    check_room(job)
    # Judged by all the tasks, so that a resumed job trains the rest as it did the first ones.
    workers = job.workers or min(worker_slots(job, gang_nodes()), len(tasks))
    shared = workers > len(tasks)
    resources = worker_resources(job, tasks[0].bags, workers)
    board = Board()
    work = partial(_work, job, waiting, shared, resources, board)
    # A new folder each time: what to resume is in the tasks' folders, not in Ray's records.
    records = run.work / "ray" / uuid.uuid4().hex
    shown, total = 0, sum(task.settings.epochs or 0 for task in waiting)
    with (
        board,
        run.terminal.progress("Training", total, "epochs") as advance,
        fitting(
            work, workers if shared else min(workers, len(waiting)), resources, records
        ) as busy,
    ):
        going = True
        while going:
            going = busy()
            now = max(shown, sum(board.read(task.folder.name) or 0 for task in waiting))
            advance(now - shown)
            shown = now


def worker_runtime(job: MilJob, resources: Mapping[str, float], device: torch.device) -> Runtime:
    """For a worker that fits alone."""
    torch.set_num_threads(int(resources["CPU"]))
    return Runtime(device if "GPU" in resources else torch.device("cpu"), job.precision)


def _work(
    job: MilJob, tasks: list[Task], shared: bool, resources: Mapping[str, float], board: Board
) -> None:
    from ray.train import get_context
    from ray.train.torch import get_device

    rank, workers = get_context().get_world_rank(), get_context().get_world_size()
    runtime = worker_runtime(job, resources, get_device())
    if shared:
        runtime = replace(runtime, rank=rank, workers=workers)
    for task in tasks if shared else tasks[rank::workers]:
        # Workers that share a fit must all enter it, whatever each of them finds on disk.
        if shared or not task.done:
            task.complete(job, runtime, partial(_post, board, task))
        board.post(task.folder.name, task.settings.epochs)


def _post(board: Board, task: Task, epoch: Epoch) -> None:
    board.post(task.folder.name, epoch.number)
