"""Runs first in every Python process that has this directory on its PYTHONPATH.

With AUDIT_LOG set, it logs each host that the process looks up or connects to, and blocks any but
this machine.
"""

import gc
import os
import socket
import sys

import fork_server

LOCAL_HOSTS = (None, "127.0.0.1", "::1", "localhost", socket.gethostname())


def write_line(line):
    with open(os.environ["AUDIT_LOG"], "a") as log:  # noqa: PTH123
        log.write(line + "\n")


def audit_event(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    write_line(f"{'local' if host in LOCAL_HOSTS else 'OUTSIDE'} {host}")
    if host not in LOCAL_HOSTS:
        raise OSError("outside address")


def start_audit():
    if "AUDIT_LOG" in os.environ:
        write_line("started " + " ".join(sys.orig_argv).replace("\n", " "))
        sys.addaudithook(audit_event)


# The suite starts hundreds of processes, and garbage collection is a fifth of their imports.
gc.set_threshold(200_000)
directory, arguments = os.environ.get(fork_server.DIRECTORY_VARIABLE), fork_server.parse_command()
if directory and fork_server.is_forked(arguments):
    fork_server.run_proxy(directory, arguments)
start_audit()
