"""A private Ray on this machine, which talks to nobody and leaves nothing behind."""

import os
import secrets
import site
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants

# Ray keeps the first token that a process uses, so every local Ray of this process shares one.
_TOKEN = secrets.token_hex(32)
_OBJECT_STORE_SHARE, _OBJECT_STORE_MOST = 0.1, 16 << 30

LIBRARY_SETTINGS = {
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}


def is_submitted() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def connect(cpus: int | None = None) -> Iterator[None]:
    """Use the caller's Ray, or the cluster that runs this as a job; or else start a local one."""
    with _environment(LIBRARY_SETTINGS):
        if ray.is_initialized():
            yield
        elif is_submitted():
            with ray.init(address="auto"):
                yield
        else:
            with local_ray(cpus):
                yield


@contextmanager
def local_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    others = set(psutil.Process().children())
    with (
        tempfile.TemporaryDirectory(prefix="raysod-", dir=_short_temp()) as scratch,
        _environment(LIBRARY_SETTINGS | private_settings()),
    ):
        # Ray asks the cloud's metadata service where it runs unless this file is in its home.
        (Path(scratch) / "ray_bootstrap_config.yaml").write_text("{}")
        # The variable is read when Ray is imported, which the caller may have done already.
        clustered, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        daemons: set[psutil.Process] = set()
        try:
            with _environment(_caches() | {"HOME": scratch}):
                memory = psutil.virtual_memory().available * _OBJECT_STORE_SHARE
                ray.init(
                    address="local",
                    num_cpus=cpus or _usable_cpus(),
                    num_gpus=gpus,
                    object_store_memory=int(min(max(memory, 1 << 28), _OBJECT_STORE_MOST)),
                    include_dashboard=False,
                    _temp_dir=scratch,
                )
            daemons = set(psutil.Process().children()) - others
            yield
        finally:
            own = list(daemons or set(psutil.Process().children()) - others)
            for daemon in list(own):
                with suppress(psutil.NoSuchProcess):
                    own += daemon.children(recursive=True)
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = clustered
            _end(own)


def private_settings() -> dict[str, str]:
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": _TOKEN,
        "GLOO_SOCKET_IFNAME": "lo" if psutil.LINUX else "lo0",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def _caches() -> dict[str, str]:
    """Where the user's models and packages are, for workers whose home is elsewhere."""
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    return {"XDG_CACHE_HOME": cache, "PYTHONUSERBASE": site.getuserbase()}


def _usable_cpus() -> int | None:
    """Ray honours a container's quota, but not the cores that Slurm or taskset allow."""
    allowed = len(os.sched_getaffinity(0)) if psutil.LINUX else None
    return allowed if allowed != os.cpu_count() else None


def _short_temp() -> str:
    """Ray's sockets live under it, and a socket's path may be about 100 bytes at most."""
    return tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"


def _end(processes: list[psutil.Process]) -> None:
    """Workers notice only after a moment that their Ray has gone; a busy one, much later."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for _ in range(500):
        if not any(map(_alive, processes)):
            return
        time.sleep(0.01)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
