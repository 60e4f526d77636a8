"""Ray Train's torch backend, with a rendezvous store that listens on the node's address only.

torch binds its store to every interface unless it is given a socket. Ray's backend gives it none.
"""

import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig

_RayBackend: Any = TorchConfig().backend_cls
_stores: list[dist.TCPStore] = []
"""Keeps the server alive for the lifetime of the first worker."""


@dataclass
class NodeBoundTorchConfig(TorchConfig):
    """Requires `backend`, which Ray's own config would infer."""

    @property
    def backend_cls(self) -> type:
        return _NodeBoundBackend


class _NodeBoundBackend(_RayBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        host, port = worker_group.execute_single(0, _start_store)
        size = len(worker_group)
        arguments = (size, host, port, backend_config.backend, backend_config.timeout_s)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join_process_group, rank, *arguments)
                for rank in range(size)
            ]
        )


def _start_store() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    _stores.append(dist.TCPStore(host, port, is_master=True, **options))
    return host, port


def _join_process_group(
    rank: int, world_size: int, host: str, port: int, backend: str, timeout_s: int
) -> None:
    timeout = timedelta(seconds=timeout_s)
    store = dist.TCPStore(host, port, timeout=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
