"""Jobs sent to a head with no cores of its own and two workers, which share no cache with it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import raysod
from tests.cluster.nodes import finish, flags, local_cluster, wait_for
from tests.mil.builders import QUICK
from tests.storage.server import SECRET

HUB_TOKEN = "hf_a_token_that_must_not_leak"
GRID = {"k": [4, 6], "r": [0, 1, 2]}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as running:
        running.add_node()
        running.add_node()
        yield running


def watched(folder):
    folder.mkdir(exist_ok=True)
    return {"source": "tests.pipelines.factories:watched", "arguments": {"folder": str(folder)}}


def assert_same(here, there, *names):
    for name in names:
        ours, theirs = pd.read_parquet(here / name), pd.read_parquet(there / name)
        assert len(ours) > 0
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


def test_the_main_job_on_failing_s3_loses_two_nodes_and_equals_a_local_run(
    cluster, s3, ray_session, tiny_slides, tmp_path
):
    settings = {"encoders": [watched(tmp_path / "seen")], "tiling": {"tile_px": 64}, "grid": GRID}
    cohort = s3.upload(tiny_slides.parent, "s3://lab/cohort")
    kept, searching, lost = set(), threading.Event(), threading.Event()

    def hold_the_second_trial(request):
        if request.method == "PUT" and request.get_data().startswith(b'[{"method"'):
            kept.add(request.path)
            if len(kept) == 2:
                searching.set()
                lost.wait(50)

    s3.failing, s3.before = 0.02, hold_the_second_trial
    (tmp_path / "seen" / "hold").touch()
    where = ("--manifest", f"{cohort}/manifest.csv", "--out", "s3://lab/run")
    words = ("submit", "grid-search", "--address", cluster.address, *where, *flags(**settings))
    process = cluster.start(*words, HF_TOKEN=HUB_TOKEN)

    def running(condition):
        assert process.poll() is None, finish(process)[1]
        return condition

    encoding = wait_for(lambda: running(list(tmp_path.glob("seen/*.json"))))
    cluster.lose_node_of(int(encoding[0].stem))
    (tmp_path / "seen" / "hold").unlink()
    cluster.add_node()
    wait_for(lambda: running(searching.is_set()))
    cluster.lose_node_of(cluster.workers("ray::_Trainable")[0])
    lost.set()
    cluster.add_node()
    status, output = finish(process)
    s3.failing = 0
    there = s3.download("s3://lab/run", tmp_path / "there")
    assert status == 0, output + (there / "grid-search" / "ray.log").read_text()[-5000:]
    assert "best of 78 configurations" in output
    assert "Embedding: " in output and "In s3://lab/run/grid-search: report.html" in output
    assert s3.failed > 5
    assert HUB_TOKEN in [
        json.loads(path.read_text())["token"] for path in tmp_path.glob("seen/*.json")
    ]

    here = raysod.submit(
        "grid-search", manifest=tiny_slides, out=tmp_path / "here", report=False, **settings
    )
    tables = ("results.parquet", "predictions.parquet", "maps")
    assert_same(here.folder, there / "grid-search", *tables)
    assert_same(tmp_path / "here", there, "embeddings/watched")
    assert not [*there.glob("*/work"), *there.glob("*/*/_parts"), *there.rglob("*.lock")]
    opened = raysod.open_result("s3://lab/run/grid-search")
    slide_id = here.predictions["slide_id"][0]
    np.testing.assert_array_equal(opened.heatmap(slide_id), here.heatmap(slide_id))

    logs = [path for path in cluster.folder.glob("session_latest/logs/**/*") if path.is_file()]
    texts = [path.read_bytes() for path in [*logs, *there.rglob("*")] if path.is_file()]
    texts += [output.encode(), cluster.get("/api/jobs/").content]
    for kind in ("runtime_envs", "actors"):
        texts.append(cluster.get(f"/api/v0/{kind}?detail=true").content)
    assert len(logs) > 20
    assert not any(secret.encode() in text for secret in (SECRET, HUB_TOKEN) for text in texts)


def test_both_mil_jobs_equal_local_runs(
    cluster, s3, in_process, tiny_features, tmp_path, monkeypatch
):
    common = {"manifest": tiny_features, "report": False, "workers": 1}
    common["mil"] = QUICK.changed(patience=2).model_dump(mode="json")
    search = {"space": {"learning_rate": [1e-3, 1e-2]}, "algorithm": "grid"}
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    for job, own in {"train-mil": {}, "tune-mil": {"search": search}}.items():
        with ThreadPoolExecutor() as pool:
            remote = {"out": "s3://lab/mil", "address": cluster.address}
            sent = pool.submit(raysod.submit, job, **remote, **common, **own)
            here = raysod.submit(job, out=tmp_path, **common, **own)
        there = sent.result()
        pd.testing.assert_frame_equal(there.results, here.results, check_exact=True)
        pd.testing.assert_frame_equal(there.maps(), here.maps(), check_exact=True)
        weights = "model/model.safetensors"
        assert (there.folder / weights).read_bytes() == (here.folder / weights).read_bytes()


def test_a_detached_job_is_followed_stopped_and_carried_on(
    cluster, ray_session, tiny_slides, tmp_path
):
    (tmp_path / "broken.svs").write_text("not a slide")
    slides = [*sorted(tiny_slides.parent.rglob("*.tif"))[:2], tmp_path / "broken.svs"]
    (tmp_path / "m.csv").write_text("\n".join(map(str, ["slide", *slides])))
    settings = {"encoders": [watched(tmp_path / "seen")], "tiling": {"tile_px": 64}}
    settings |= {"manifest": str(tmp_path / "m.csv"), "report": False}
    words = ("submit", "embed", "--address", cluster.address, "--out", tmp_path / "there")
    (tmp_path / "seen" / "hold").touch()
    status, output = cluster.run(*words, *flags(**settings), "--no-wait")
    name = output.split()[-1]
    assert status == 0 and name.startswith("raysod-embed-"), output
    wait_for(lambda: list(tmp_path.glob("seen/*.json")))
    assert "  running  " in cluster.run("status", name)[1]
    assert cluster.run("stop") == (0, f"{name}: stopped\n")
    assert "Finding tissue: 2/2" in cluster.run("logs")[1]

    (tmp_path / "seen" / "hold").unlink()
    status, output = cluster.run(*words, *flags(**settings))
    assert status == 3 and "broken.svs" in output, output
    assert "done, with slides left out" in cluster.run("status")[1]
    raysod.submit("embed", out=tmp_path / "here", **settings)
    assert_same(tmp_path / "here", tmp_path / "there", "embeddings/watched")


def test_a_path_that_the_cluster_cannot_see_is_refused(cluster, tiny_features, tmp_path):
    words = ("submit", "embed", "--address", cluster.address)
    status, output = cluster.run(*words, "--manifest", tmp_path / "m.csv", "--out", tmp_path)
    assert status == 2 and f"cannot see the manifest {tmp_path}" in output, output
    # Each process has its own /proc/self, as each node would have its own disk.
    own_disk = "/proc/self/cwd/run"
    status, output = cluster.run(*words, "--manifest", tiny_features, "--out", own_disk)
    assert status == 2 and f"workers cannot see {own_disk}/embed" in output, output


def test_another_token_is_refused(cluster):
    status, output = cluster.run("status", "--address", cluster.address, RAY_AUTH_TOKEN="0" * 64)
    assert status == 2 and "needs the cluster's token" in output, output
