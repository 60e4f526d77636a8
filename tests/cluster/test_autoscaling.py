"""Ray's real autoscaler, with nodes that are processes on this machine."""

import json

import pandas as pd
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from raysod.errors import InputError
from raysod.pipelines import capacity
from tests.cluster.nodes import ROOT, finish, flags, local_cluster, wait_for

GROUPS = {"cpu": ({"CPU": 2}, 1), "gpu": ({"CPU": 1, "GPU": 1}, 2)}


def test_a_job_brings_up_workers_puts_encoders_on_gpus_and_lets_them_go(tiny_slides, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    (seen / "hold").touch()
    encoder = {"source": "tests.pipelines.factories:watched", "arguments": {"folder": str(seen)}}
    settings = flags(encoders=[encoder], grid={"k": 4, "r": [0, 1]}, report=False)
    with local_cluster(GROUPS) as cluster:

        def gpu_nodes():
            assert cluster.nodes[0].poll() is None
            assert process.poll() is None, finish(process)[1]
            return {n["node_id"] for n in cluster.alive() if n["resources_total"].get("GPU")}

        assert len(cluster.alive()) == 1
        where = ("--address", cluster.address, "--manifest", tiny_slides, "--out", tmp_path)
        process = cluster.start("submit", "grid-search", *where, "--tile-px", 64, *settings)
        # While the first encoder is held up, the backlog brings a second.
        wait_for(lambda: len(gpu_nodes()) == 2 and len(list(seen.glob("*.json"))) == 2)
        with_gpus = gpu_nodes()
        (seen / "hold").unlink()
        status, output = finish(process)
        assert status == 0, output
        wait_for(lambda: len(cluster.alive()) == 1)
        tasks = cluster.get("/api/v0/tasks?limit=5000").json()["data"]["result"]["result"]

    encoders = [json.loads(path.read_text()) for path in seen.glob("*.json")]
    assert {encoder["node"] for encoder in encoders} == with_gpus
    assert all(encoder["gpus"] for encoder in encoders)
    readers = {task["node_id"] for task in tasks if "read_parts" in task["name"]}
    assert readers and not readers & with_gpus
    assert pd.read_parquet(tmp_path / "embeddings" / "watched")["slide_id"].nunique() == 12
    assert len(pd.read_parquet(tmp_path / "grid-search" / "results.parquet")) == 26


def test_groups_can_be_described_where_the_autoscaler_has_no_file(ray_session, monkeypatch):
    assert capacity.possible_nodes() == capacity.nodes_up() and not capacity.on_cpu_nodes()
    groups = "{big: {resources: {CPU: 4, GPU: 1}, max_workers: 9}, plain: {resources: {CPU: 8}}}"
    monkeypatch.setenv("RAYSOD_NODE_GROUPS", groups)
    assert capacity.gpus(capacity.possible_nodes()) == 9
    assert capacity.gpus(capacity.gang_nodes()) == 4
    assert capacity.on_cpu_nodes() == {"label_selector": {"ray.io/node-group": "!in(big)"}}
    monkeypatch.setenv("RAYSOD_NODE_GROUPS", "100 GPUs")
    with pytest.raises(InputError, match="RAYSOD_NODE_GROUPS"):
        capacity.possible_nodes()


def test_cluster_yaml_is_valid_closed_pinned_and_scales_from_zero(monkeypatch):
    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    commands = " ".join(c for key, value in config.items() if "commands" in key for c in value)
    assert "--dashboard-host=127.0.0.1" in commands and "ray==" in commands
    assert not any(word in commands for word in ("0.0.0.0", "dev0", "latest"))
    for name, group in config["available_node_types"].items():
        # Without this, Ray makes a group that opens SSH to the world.
        assert group["node_config"]["SecurityGroupIds"]
        assert group.get("min_workers", 0) == 0
        assert name == "head" or group["labels"] == {"ray.io/node-group": name}
