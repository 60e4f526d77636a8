"""Audits the sockets of a Ray session: what its processes listen on, and what they connect to."""

import os
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.processes.forking import SITE_DIRECTORY, list_descendants

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
POLL_INTERVAL_S = 0.2


class SocketAudit:
    def __init__(self, log):
        self.log, self.daemons, self.open_listeners = log, [], []
        self._inodes, self._log_offset = set(), 0

    def poll_listeners(self):
        """Listing every process's sockets is slow, so it happens only when a listener is new."""
        rows = (row.split() for path in Path("/proc/net").glob("tcp*") for row in read_rows(path))
        inodes = {row[9] for row in rows if row[3] == "0A" and not row[1][:-5].endswith("0100007F")}
        if inodes <= self._inodes:
            return
        self._inodes |= inodes
        for daemon in self.daemons:
            with suppress(psutil.Error):
                for process in [daemon, *list_descendants(daemon)]:
                    self.open_listeners += list_open_listeners(process)

    def collect_violations(self):
        """Return the violations since the last call."""
        lines = self.log.read_text()[self._log_offset :]
        self._log_offset += len(lines)
        listeners, self.open_listeners = self.open_listeners, []
        return listeners + [line for line in lines.splitlines() if line.startswith("OUTSIDE")]


def read_rows(path):
    return path.read_text().splitlines()[1:]


def list_open_listeners(process):
    with suppress(psutil.Error):
        return [
            f"{process.name()} listens on {connection.laddr}"
            for connection in process.net_connections()
            if connection.status == "LISTEN" and connection.laddr.ip not in LOOPBACK
        ]
    return []


def get_audit_environment(log):
    paths = filter(None, [str(SITE_DIRECTORY), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "AUDIT_LOG": str(log)}


@contextmanager
def start_audited(ray_context, log):
    """Enter `ray_context`, and yield the audit of the processes that it starts."""
    audit, stopped = SocketAudit(log), threading.Event()
    other_children = set(psutil.Process().children())

    def poll_until_stopped():
        while not stopped.wait(POLL_INTERVAL_S):
            audit.poll_listeners()

    patch = pytest.MonkeyPatch()
    for name, value in get_audit_environment(log).items():
        patch.setenv(name, value)
    with ray_context:
        patch.delenv("AUDIT_LOG")
        audit.daemons = set(psutil.Process().children()) - other_children
        thread = threading.Thread(target=poll_until_stopped, daemon=True)
        thread.start()
        try:
            yield audit
        finally:
            stopped.set()
            thread.join()
            patch.undo()
