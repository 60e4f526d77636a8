"""Proposing MIL settings for Ray Tune, the same ones however the trials are timed.

Tune's own Optuna searcher and ASHA scheduler act on whichever results have come in, so a search
that is killed and resumed, or run on more cores, goes another way. Here trial n knows the trials
up to n − `parallel` and no others, and waits for those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from ray.tune.search import Searcher

from raysod.config.mil import MilSettings
from raysod.config.mil_jobs import TuneMilJob, vary
from raysod.files import read_json
from raysod.pipelines.mil_trainer import Task
from raysod.storage.paths import remove

type Proposal = tuple[str, str, MilSettings]


@dataclass(frozen=True, repr=False)
class Trial:
    number: int
    task: Task
    cutoffs: dict[int, float]
    """ASHA: for each rung, the validation loss that the trial must have reached by that epoch."""
    record: Path
    """Written when it ends: its `losses` by epoch, its `val_loss` and its `state`."""

    @property
    def own_task(self) -> Task:
        """In a folder of its own, since another trial may have the same settings."""
        return replace(self.task, folder=self.record.with_suffix(""))


class Proposer(Searcher):
    """`task_for` makes a task of a feature set, a name and settings."""

    def __init__(
        self, job: TuneMilJob, sets: Sequence[str], folder: Path, task_for: Callable[..., Task]
    ) -> None:
        super().__init__(metric="val_loss", mode="min")
        self._job, self._sets, self._folder, self._task_for = job, sets, folder, task_for
        self._grid = self._grid_points() if job.search.algorithm == "grid" else []
        self.total = len(self._grid) or job.search.trials
        self.trials: list[Trial] = []
        self.advance: Callable[[int], None] = lambda count: None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=job.seed))
        self._curves: list[list[float]] = []
        self._broken = False
        self._started: dict[str, Trial] = {}
        self._leader: Trial | None = None
        self._lowest_loss = np.inf

    def suggest(self, trial_id: str) -> Any:
        """A trial's settings; None to be asked again later; or FINISHED."""
        while (number := len(self.trials)) < self.total and not self._broken:
            if not self._grid and not self._learn(number - self._job.search.parallel):
                return None
            task = self._task_for(*(self._grid[number] if self._grid else self._ask()))
            trial = Trial(number, task, self._cutoffs(), self._folder / f"{number}.json")
            self.trials.append(trial)
            # A trial that ended before the job was killed is only replayed.
            if not trial.record.exists():
                self._started[trial_id] = trial
                return {"trial": trial}
            self._ended(trial)
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._broken |= error
        if (trial := self._started[trial_id]).record.exists():
            self._ended(trial)

    def _ended(self, trial: Trial) -> None:
        """Only the best trial so far keeps its checkpoint."""
        record = read_json(trial.record)
        beaten: Trial | None = trial
        if record["state"] == "finished" and record["val_loss"] <= self._lowest_loss:
            beaten, self._leader, self._lowest_loss = self._leader, trial, record["val_loss"]
        if beaten:
            remove(beaten.own_task.folder)
        self.advance(1)

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher for a restore that is never used: the records are the state."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        """As above."""

    def _grid_points(self) -> list[Proposal]:
        space = self._job.search.space
        points = (dict(zip(space, values, strict=True)) for values in product(*space.values()))
        # By name, which leaves out CSC's settings where it is off.
        methods = dict(vary(self._job.mil, point) for point in points)
        return [(name, *method) for name in self._sets for method in methods.items()]

    def _learn(self, number: int) -> bool:
        """Take in that trial's result; False if it has none yet."""
        if number < len(self._curves):
            return True
        if not self.trials[number].record.exists():
            return False
        record = read_json(self.trials[number].record)
        self._study.tell(number, np.inf if record["val_loss"] is None else record["val_loss"])
        self._curves.append(record["losses"])
        return True

    def _ask(self) -> Proposal:
        trial, search = self._study.ask(), self._job.search
        changes: dict[str, Any] = {}
        for key, values in search.space.items():
            if (span := search.range_of(key)) is None:
                changes[key] = values[trial.suggest_categorical(key, range(len(values)))]
            elif isinstance(getattr(self._job.mil.changed(**{key: span.low}), key), int):
                changes[key] = trial.suggest_int(key, int(span.low), int(span.high), log=span.log)
            else:
                value = trial.suggest_float(key, span.low, span.high, log=span.log)
                changes[key] = min(max(float(f"{value:.3g}"), span.low), span.high)
        features = trial.suggest_categorical("features", self._sets)
        return features, *vary(self._job.mil, changes)

    def _cutoffs(self) -> dict[int, float]:
        search, cutoffs = self._job.search, {}
        rung = search.grace_epochs
        while reached := [min(curve[:rung]) for curve in self._curves if len(curve) >= rung]:
            cutoffs[rung] = float(np.quantile(reached, 1 / search.reduction))
            rung *= search.reduction
        return cutoffs
