"""Real Ray clusters on loopback, made of child processes, and the command that talks to them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from raysod.pipelines.local_ray import private_settings
from tests.processes.forking import PARENT_CHECK_VARIABLE, list_descendants

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MEMORY = 200 << 20
# `ray start` will join a head only from an outside address.
WORKER = f"""
import signal, sys
from ray._private import node, parameter
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
size = dict(num_cpus=int(sys.argv[2]), object_store_memory={MEMORY})
joined = node.Node(parameter.RayParams(gcs_address=sys.argv[1], **ports, **size), head=False)
signal.pause()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return found


class LocalCluster:
    """Each node has its own home, temporary folder and cache, and no cloud credentials."""

    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        self.gcs, self.dashboard = free_port(), free_port()
        self.address = f"http://127.0.0.1:{self.dashboard}"
        self.token = private_settings()["RAY_AUTH_TOKEN"]

    def start_head(self, groups=None):
        words = ["--head", f"--port={self.gcs}", f"--dashboard-port={self.dashboard}"]
        words += [f"--temp-dir={self.folder}", "--num-cpus=0"]
        words += [f"--ray-client-server-port={free_port()}"]
        words += ["--block", "--node-ip-address=127.0.0.1", f"--object-store-memory={MEMORY}"]
        words += [f"--dashboard-agent-listen-port={free_port()}"]
        words += ["--min-worker-port=0", "--max-worker-port=0"]
        environment = {}
        if groups:
            words.append(f"--autoscaling-config={self._autoscaling(groups)}")
            head = ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")
            environment = dict.fromkeys(head, fake.FAKE_HEAD_NODE_ID)
            environment |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
            environment["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
        self._start([BIN / "ray", "start", *words], environment)

    def add_node(self, cpus=1):
        self._start([sys.executable, "-c", WORKER, f"127.0.0.1:{self.gcs}", str(cpus)], {})

    def lose_node_of(self, pid):
        """As a spot instance goes: all at once, and without a word."""
        (node,) = [node for node in self.nodes if psutil.Process(pid) in list_descendants(node)]
        self.nodes.remove(node)
        kill(node)

    def workers(self, title):
        return [
            process.pid
            for node in self.nodes
            for process in list_descendants(node)
            if title in command_of(process)
        ]

    def get(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        return requests.get(self.address + path, headers=headers, timeout=30)

    def alive(self):
        with suppress(requests.RequestException, KeyError, TypeError):
            nodes = self.get("/api/v0/nodes?detail=true").json()["data"]["result"]["result"]
            return [node for node in nodes if node["state"] == "ALIVE"]
        return []

    def start(self, *words, **environment):
        """The `raysod` command, as on a user's laptop."""
        own = {"RAY_AUTH_TOKEN": self.token, "XDG_STATE_HOME": str(self.folder / "laptop")}
        return subprocess.Popen(
            [BIN / "raysod", *map(str, words)],
            env=os.environ | own | environment,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *words, **environment):
        return finish(self.start(*words, **environment))

    def _start(self, command, environment):
        before = {node["node_id"] for node in self.alive()}
        home = Path(tempfile.mkdtemp(dir=self.folder, prefix="node"))
        # Without this file Ray asks the cloud's metadata service where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RAY"))}
        own = {"HOME": str(home), "TMPDIR": str(home), "XDG_CACHE_HOME": str(home)}
        own |= {"PATH": os.defpath, "AWS_EC2_METADATA_DISABLED": "true"}
        own |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        own |= {"RAY_worker_niceness": "0", PARENT_CHECK_VARIABLE: "1"}
        with (home / "start.log").open("w") as log:
            variables = inherited | private_settings() | own | environment
            self.nodes.append(
                psutil.Popen(command, env=variables, cwd=home, stdout=log, stderr=log)
            )

        def joined():
            assert self.nodes[-1].poll() is None, (home / "start.log").read_text()
            return {node["node_id"] for node in self.alive()} - before

        wait_for(joined, 90)

    def _autoscaling(self, groups):
        provider = {
            "type": "external",
            "module": f"{fake.__name__}.FakeMultiNodeProvider",
            "head_node_id": fake.FAKE_HEAD_NODE_ID,
            "gcs_address": f"127.0.0.1:{self.gcs}",
        }
        switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check")
        provider |= dict.fromkeys([*switches, "launch_multiple"], True)
        types = {fake.FAKE_HEAD_NODE_TYPE: {"resources": {}, "node_config": {}, "max_workers": 0}}
        for name, (resources, most) in groups.items():
            types[name] = {"node_config": {}, "min_workers": 0, "max_workers": most}
            types[name]["resources"] = resources | {"object_store_memory": MEMORY}
            types[name]["labels"] = {"ray.io/node-group": name}
        config = {"cluster_name": "test", "max_workers": 8, "idle_timeout_minutes": 0.15}
        config |= {"provider": provider, "available_node_types": types}
        config |= {f"{role}setup_commands": [] for role in ("", "head_", "worker_")}
        config |= {f"{role}_start_ray_commands": [] for role in ("head", "worker")}
        config |= {"file_mounts": {}, "cluster_synced_files": [], "initialization_commands": []}
        config |= {"auth": {}, "upscaling_speed": 1, "file_mounts_sync_continuously": False}
        config["head_node_type"] = fake.FAKE_HEAD_NODE_TYPE
        (path := self.folder / "autoscaling.yaml").write_text(yaml.safe_dump(config))
        return path


def command_of(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def finish(process):
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def flags(**settings):
    return [
        word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")
    ]


def kill(node):
    for process in [node, *list_descendants(node)] if node.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()


@contextmanager
def local_cluster(groups=None):
    """`groups` gives each kind of node that the autoscaler may start: its resources and number."""
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        cluster = LocalCluster(Path(folder))
        try:
            cluster.start_head(groups)
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                kill(node)
