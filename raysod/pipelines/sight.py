"""Making sure that workers see the files that the driver sees.

A worker without the shared mount would otherwise write its results to its own disk, and lose them.
"""

import socket
from collections.abc import Sequence
from pathlib import Path

from raysod.config.jobs import Job
from raysod.errors import InputError
from raysod.storage.paths import exists, is_remote, reach

_REMEDY = "put it on a mount that every node has at that path, or at an s3:// or gs:// address"


def check_inputs(job: Job) -> None:
    """Run on the cluster, with a job that was written elsewhere."""
    for key in ("manifest", "bags", "model"):
        if (path := getattr(job, key, None)) and not is_remote(path) and not exists(path):
            raise InputError(f"the cluster cannot see the {key} {path}; {_REMEDY}")


def check_sight(paths: Sequence[Path]) -> None:
    """Run on a worker, with files that the driver has."""
    for path in paths:
        if is_remote(path):
            reach(path)
        if not exists(path):
            shown = path.parent if path.name == ".lock" else path
            raise InputError(
                f"the cluster's workers cannot see {shown} (tried on {socket.gethostname()});"
                f" {_REMEDY}"
            )


def check_nodes(paths: Sequence[Path]) -> None:
    """On every other node that is up and does work; if none is, on the first that comes."""
    import ray

    from raysod.pipelines.capacity import cpus, nodes_up, on_cpu_nodes

    here = ray.get_runtime_context().get_node_id()
    places = [
        {"num_cpus": 0, "label_selector": {"ray.io/node-id": node["NodeID"]}}
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and {"CPU", "GPU"} & node["Resources"].keys()
    ]
    if not cpus(nodes_up()):
        places.append(on_cpu_nodes())
    for looking in [ray.remote(check_sight).options(**place).remote(paths) for place in places]:
        try:
            ray.get(looking)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            continue  # That node has just gone.
