"""What the cluster has, and what its autoscaler can add."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from raysod.errors import InputError

_MOST_NODES = 2000
_GANG_NODES = 4
_GROUPS_VARIABLE = "RAYSOD_NODE_GROUPS"


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int = 0
    memory: float | None = None
    """In bytes; an autoscaler's configuration need not say."""

    @classmethod
    def of(cls, resources: Any) -> Node:
        return cls(
            int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), resources.get("memory")
        )


def nodes_up() -> list[Node]:
    return [Node.of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def possible_nodes(a_group: int = _MOST_NODES) -> list[Node]:
    """The cluster at its largest, with at most `a_group` nodes of each kind."""
    nodes = [node for node, most in _groups().values() for _ in range(min(most, a_group))]
    return max(nodes_up(), nodes, key=lambda nodes: (gpus(nodes), cpus(nodes)))


def gang_nodes() -> list[Node]:
    """For workers that must all be up together: waiting for a whole spot fleet might never end."""
    return possible_nodes(_GANG_NODES)


def cpus(nodes: Sequence[Node]) -> int:
    return sum(node.cpus for node in nodes)


def gpus(nodes: Sequence[Node]) -> int:
    return sum(node.gpus for node in nodes)


def cpu_nodes() -> list[Node]:
    """Where work without a model goes: off the GPU nodes, unless they hold most of the cores."""
    nodes = possible_nodes()
    plain = [node for node in nodes if not node.gpus]
    return plain if cpus(plain) and 2 * cpus(plain) >= cpus(nodes) else nodes


def on_cpu_nodes() -> dict[str, Any]:
    """The options that keep a task on `cpu_nodes`."""
    if gpus(cpu_nodes()) or not gpus(possible_nodes()):
        return {}
    avoided = {
        "ray.io/node-group": [name for name, (node, _) in _groups().items() if node.gpus],
        "ray.io/node-id": [node["NodeID"] for node in ray.nodes() if node["Resources"].get("GPU")],
    }
    selector = {label: f"!in({','.join(names)})" for label, names in avoided.items() if names}
    return {"label_selector": selector}


def _groups() -> dict[str, tuple[Node, int]]:
    """By name, each kind of node that the autoscaler can start, and how many at most."""
    given = os.environ.get(_GROUPS_VARIABLE)
    try:
        config = _autoscaling(ray.get_runtime_context().gcs_address)
        kinds = yaml.safe_load(given) if given else config.get("available_node_types", {})
        limit = config.get("max_workers", _MOST_NODES)
        return {
            name: (
                Node.of(kind.get("resources", {})),
                min(kind.get("max_workers", limit), limit) + (name == config.get("head_node_type")),
            )
            for name, kind in kinds.items()
        }
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"the cluster's {_GROUPS_VARIABLE} is not of the form"
            " {NAME: {resources: {CPU: 4, GPU: 1}, max_workers: 10}}"
        ) from error


@lru_cache(maxsize=1)
def _autoscaling(gcs_address: str) -> dict[str, Any]:
    """Ray has no call for this. A job's driver is on the head, beside the autoscaler's process."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        if options.get("--gcs-address") == gcs_address and "--autoscaling-config" in options:
            path = process.cwd() / Path(options["--autoscaling-config"]).expanduser()
            return yaml.safe_load(path.read_bytes())
    return {}
