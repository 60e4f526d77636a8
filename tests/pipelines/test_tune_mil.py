from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from raysod.config.loading import load_job
from raysod.config.mil_jobs import TuneMilJob
from raysod.errors import InputError
from raysod.files import read_json, write_json
from raysod.mil import Runtime
from raysod.mil.learner import Learner
from raysod.pipelines.mil_search import Proposer
from raysod.pipelines.mil_trainer import Task
from raysod.pipelines.tune_mil import tune_mil
from tests.mil.builders import QUICK, rows_of, witness_bags, write_rows

RATES = {"low": 1e-6, "high": 1e-2, "log": True}


def job(out, search, mil=QUICK, **settings):
    return TuneMilJob(
        out=out, mil=mil, search=search, evaluation={"resamples": 20}, report=False, **settings
    )


def rows(result):
    return pq.read_table(result.folder / "results.parquet").to_pylist()


def test_a_grid_is_tried_whole_and_only_its_best_meets_the_test_slides(
    in_process, tmp_path, tiny_features
):
    space = {"csc": [False, True], "atoms": [2, 4], "learning_rate": [1e-5, 3e-3]}
    result = tune_mil(job(tmp_path, {"algorithm": "grid", "space": space}, manifest=tiny_features))
    winner, *others = rows(result)
    assert len(others) == 5
    assert (winner["selected"], winner["state"]) == (True, "finished")
    assert winner["val_loss"] <= min(row["val_loss"] for row in others)
    assert winner["test_ap"] is not None
    assert all(v is None for row in others for k, v in row.items() if k.startswith("test_"))
    assert all(row["val_slide_auroc"] is not None for row in others)
    assert read_json(result.folder / "model/model.json")["method"] == result.summary["selected"]


def test_asha_stops_poor_trials_and_neither_the_search_nor_its_best_is_run_again(
    ray_session, tmp_path, monkeypatch
):
    path = write_rows(tmp_path / "bags.csv", rows_of(witness_bags(40)))
    search = {"space": {"learning_rate": RATES}, "trials": 8, "parallel": 2, "grace_epochs": 1}

    def interrupt(run, tasks):
        raise KeyboardInterrupt

    monkeypatch.setattr("raysod.pipelines.tune_mil.train_all", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune_mil(job(tmp_path, search, bags=path))
    records = {p: p.stat().st_mtime_ns for p in tmp_path.glob("tune-mil/work/*/trials/*.json")}
    assert len(records) == 8

    def in_process(run, tasks):
        assert all(path.stat().st_mtime_ns == time for path, time in records.items())
        (task,) = tasks
        assert list(tmp_path.rglob("checkpoint.*")) == [task.folder / "checkpoint.safetensors"]
        afresh = replace(task, folder=tmp_path / "afresh")
        afresh.complete(run.job, Runtime())
        monkeypatch.delattr(Learner, "step")
        task.complete(run.job, Runtime())
        np.testing.assert_allclose(task.result().history, afresh.result().history, rtol=1e-3)

    monkeypatch.setattr("raysod.pipelines.tune_mil.train_all", in_process)
    winner, *others = rows(tune_mil(job(tmp_path, search, bags=path)))
    stopped = [row for row in others if row["state"] == "stopped"]
    assert stopped
    assert winner["learning_rate"] > max(row["learning_rate"] for row in stopped)


def simulate(folder, seed):
    """A search whose trials end in a random order."""
    space = {"learning_rate": RATES, "layers": {"low": 1, "high": 8}, "csc": [True]}
    settings = job(folder, {"space": space, "trials": 16})

    def task_for(features, name, settings):
        return Task(name, features, settings, None, None, folder, folder)

    proposer = Proposer(settings, ["clip"], folder, task_for)
    random, running = np.random.default_rng(seed), []
    while (proposal := proposer.suggest("id")) != Proposer.FINISHED:
        if proposal:
            running.append(proposal["trial"])
        assert len(running) <= 4
        if not proposal or random.random() < 0.4:
            trial = running.pop(random.integers(len(running)))
            loss = abs(np.log10(trial.task.settings.learning_rate) + 3)
            write_json(trial.record, {"losses": [loss] * 6, "val_loss": loss, "state": "finished"})
    return [(trial.task.settings, trial.cutoffs) for trial in proposer.trials]


def test_proposals_depend_on_neither_timing_nor_a_restart(tmp_path):
    first = simulate(tmp_path / "a", seed=0)
    assert first == simulate(tmp_path / "b", seed=1) == simulate(tmp_path / "a", seed=2)
    assert [list(cutoffs) for _, cutoffs in first] == [[]] * 4 + [[2, 6]] * 12


def test_the_default_space_leaves_out_what_the_user_fixed():
    space = load_job(TuneMilJob, flags={"aggregator": "dsmil"}).search.space
    assert "aggregator" not in space
    assert "atoms" in space


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["search.algorithm=grid"], "a grid needs a list of values for learning_rate"),
        (["search.space={atoms: [0, 4]}"], "atoms: Input should be greater"),
        (["search.space={layer: [2]}"], "did you mean 'layers'"),
        (["search.space={noise: {low: 0, high: 1, log: true}}"], "over 0 with log"),
        (["search.space={csc: [true], embedding: [[100]]}"], "multiple of 16"),
        (["benchmark=mnist-bags"], "needs validation bags"),
    ],
)
def test_a_bad_search_is_refused_when_it_is_read(assignments, message):
    with pytest.raises(InputError, match=message):
        load_job(TuneMilJob, assignments=assignments)
