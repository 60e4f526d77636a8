"""Runs the fork server of site/fork_server.py, and finds the processes that it has started."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.processes.site.fork_server import DIRECTORY_VARIABLE

SITE_DIRECTORY = Path(__file__).with_name("site")
PARENT_CHECK_VARIABLE = "RAY_enable_pipe_based_agent_to_parent_health_check"
"""Without it, a forked agent exits because its parent is not the raylet."""
# A process that forks must have started no thread.
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


@contextmanager
def run_fork_server():
    """Within the block, child processes load site/sitecustomize.py and Ray's are forked."""
    from raysod.pipelines.local_ray import LIBRARY_SETTINGS, private_settings

    with (
        tempfile.TemporaryDirectory(prefix="fork-", dir="/tmp") as directory,
        socket.socket(socket.AF_UNIX) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        listener.bind(f"{directory}/socket")
        listener.listen()
        patch.setenv("PYTHONPATH", str(SITE_DIRECTORY), prepend=os.pathsep)
        patch.setenv(DIRECTORY_VARIABLE, directory)
        patch.setenv(PARENT_CHECK_VARIABLE, "1")
        patch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "kernel_cache.CheckoutCacheLocator")
        # No test reads the node statistics, which cost each node a twentieth of a core.
        patch.setenv("REPORTER_UPDATE_INTERVAL_MS", "600000")
        script, descriptor = SITE_DIRECTORY / "fork_server.py", listener.fileno()
        with subprocess.Popen(
            [sys.executable, "-u", script, directory, str(descriptor)],
            env=os.environ | LIBRARY_SETTINGS | private_settings() | SINGLE_THREADED,
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
        ):
            yield


def list_descendants(process):
    """Return the descendants of `process`, with the forked process of each that is a proxy."""
    descendants = process.children(recursive=True)
    directory = os.environ.get(DIRECTORY_VARIABLE)
    for proxy in [process, *descendants] if directory else ():
        with suppress(OSError, ValueError, psutil.Error):
            forked = psutil.Process(int(Path(directory, str(proxy.pid)).read_text()))
            descendants += [forked, *list_descendants(forked)]
    return descendants
