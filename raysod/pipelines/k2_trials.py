"""The K2 grid on Ray Tune. A trial is one (encoder, k, r): its configurations share work."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune

from raysod.config.jobs import GridSearchJob
from raysod.files import digest, read_json, write_bytes
from raysod.k2.importance import Variant
from raysod.k2.search import Heads, variants
from raysod.metrics.scorecard import Row, measure, summarise
from raysod.pipelines.capacity import cpu_nodes, cpus
from raysod.pipelines.k2_sprites import Sprites
from raysod.pipelines.ray_tune import persist, run_trials
from raysod.pipelines.run import Run

type Trial = tuple[str, int, int]


def method_name(encoder: str, k: int, r: int, variant: Variant) -> str:
    name = f"{encoder}-k{k}-r{r}-{variant.importance}"
    return name if variant.alpha is None else f"{name}-a{variant.alpha:.12g}-t{variant.tau:.12g}"


def fit_heads(
    sprites: Sprites, job: GridSearchJob, k: int, r: int, choices: Sequence[Variant]
) -> Heads:
    training = [sprites.of(slide_id, k) for slide_id in sprites.training]
    positive = np.array(list(sprites.training.values()))
    return Heads.fit(training, positive, k, r, choices, job.grid.pseudocount, job.seed)


def trial_rows(sprites: Sprites, job: GridSearchJob, trial: Trial) -> list[Row]:
    encoder, k, r = trial
    choices = variants(job.grid)
    heads, which = fit_heads(sprites, job, k, r, choices).distinct()
    measured, kept = [], {}
    for case in sprites.cases:
        maps, logits = heads.apply(*sprites.of(case.slide_id, k))
        measured.append(measure(case, maps, logits))
        if case.slide_id in sprites.guessed:
            kept[case.slide_id] = maps
    rows = [
        row | sprites.agreement({slide_id: maps[:, head] for slide_id, maps in kept.items()})
        for head, row in enumerate(summarise(measured))
    ]
    return [
        {"method": method_name(*trial, variant), "kind": "k2", "encoder": encoder, "k": k, "r": r}
        | asdict(variant)
        | {"features_kept": int(np.count_nonzero(heads.betas[head]))}
        | rows[head]
        for variant, head in zip(choices, which, strict=True)
    ]


def search(run: Run[GridSearchJob], sprites: Mapping[str, Sprites]) -> list[Row]:
    """Every configuration's row. Each trial's rows are kept, so a rerun does only the rest."""
    job = run.job
    trials = [(name, k, r) for name in sprites for k in job.grid.k for r in job.grid.r]
    paths = {trial: run.work / f"{digest(trial)}.json" for trial in trials}
    each = len(variants(job.grid))

    def waiting() -> list[Trial]:
        """The costliest first, so that the workers end together."""
        return sorted((t for t in trials if not paths[t].exists()), key=lambda t: (-t[2], -t[1]))

    if total := len(waiting()) * each:
        with run.terminal.progress("Searching", total, "configurations") as advance:
            shared = {name: ray.put(one.for_trials()) for name, one in sprites.items()}
            persist(
                lambda: run_trials(
                    tune.with_parameters(_Trainable, sprites=shared, job=job),
                    finished=lambda: not waiting(),
                    space={"trial": tune.grid_search(waiting())},
                    callbacks=[_Keeper(paths, lambda: advance(each))],
                    max_concurrent_trials=max(1, cpus(cpu_nodes())),
                )
            )
    return [row for trial in trials for row in read_json(paths[trial])]


class _Trainable(tune.Trainable):
    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self._references, self._job = shared["sprites"], shared["job"]
        self._sprites: dict[str, Sprites] = {}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        trial = self.config["trial"]
        if trial[0] not in self._sprites:
            self._sprites[trial[0]] = ray.get(self._references[trial[0]])
        # As text, because Tune flattens and copies whatever structure it is given.
        rows = json.dumps(trial_rows(self._sprites[trial[0]], self._job, trial))
        return {"rows": rows, "done": True}


class _Keeper(tune.Callback):
    def __init__(self, paths: Mapping[Trial, Path], kept: Callable[[], None]) -> None:
        self._paths, self._kept = paths, kept

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        write_bytes(self._paths[tuple(trial.config["trial"])], result.pop("rows").encode())
        self._kept()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks for a restore that is never used; a progress bar cannot be."""
        return {}
