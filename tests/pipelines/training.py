"""Runs the stages that need Ray actors in the test's own process.

Starting an actor, which imports torch again, is most of a small job. Tasks still run on Ray.
"""

import json
import pickle
from contextlib import contextmanager
from itertools import product

import pyarrow as pa
import pytest

from raysod.encoders.trained import save_trained
from raysod.encoders.training.trainer import Trainer
from raysod.mil import Runtime
from raysod.pipelines import pool
from raysod.pipelines.k2_trials import trial_rows
from raysod.pipelines.parts import bundle
from raysod.pipelines.tasks import settle


def embed_parts(run, parts, cards, precision):
    embedder = pool.Embedder(cards, run.job.tiling, precision, run.work / "marks", 1)
    for row in bundle(parts):
        for report in embedder(pa.Table.from_pylist([row]))["report"].to_pylist():
            slide_id, _, error = pickle.loads(report)
            settle(run, slide_id, error)


def search_k2(run, sprites):
    trials = product(sprites, run.job.grid.k, run.job.grid.r)
    rows = [row for trial in trials for row in trial_rows(sprites[trial[0]], run.job, trial)]
    return json.loads(json.dumps(rows))


def train_all(run, tasks):
    for task in tasks:
        task.complete(run.job, Runtime())


@contextmanager
def in_this_process():
    """Yields the list of the encoder trainings that were started."""
    assignments = []

    def train_encoder(assignment, *_):
        assignments.append(assignment)
        trainer = Trainer(assignment.plan)
        list(trainer.run())
        record = assignment.record | {"losses": trainer.losses}
        save_trained(assignment.folder, trainer.weights(), record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raysod.pipelines.pool.embed_parts", embed_parts)
        patch.setattr("raysod.pipelines.grid_search.search", search_k2)
        patch.setattr("raysod.pipelines.encoder_workers.train_on_ray", train_encoder)
        patch.setattr("raysod.pipelines.train_mil.train_all", train_all)
        patch.setattr("raysod.pipelines.tune_mil.train_all", train_all)
        yield assignments
