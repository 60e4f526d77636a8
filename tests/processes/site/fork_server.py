"""Starts Ray's processes by forking one that has already imported the large libraries.

A job starts a worker for each actor, and importing takes each of them several seconds. A launched
process therefore becomes a proxy, which sends its arguments, environment and open descriptors to
the server. The server's child runs the command. If either of the two ends, so does the other.
"""

# pathlib would add to the start-up time of every proxy.
# ruff: noqa: PTH109, PTH110, PTH120, PTH123, PTH208
import json
import os
import signal
import socket
import sys

DIRECTORY_VARIABLE = "FORK_SERVER_DIRECTORY"
LIBRARIES = (
    *("torch", "torch._dynamo", "numba", "pandas", "pyarrow.dataset", "pyarrow.parquet", "h5py"),
    *("scipy.stats", "scipy.ndimage", "sklearn.cluster", "sklearn.linear_model", "sklearn.metrics"),
    *("matplotlib.figure", "pydantic.main", "rich.progress", "shapely", "tifffile", "cv2", "s3fs"),
    *("optuna", "ray.data", "ray.tune", "ray.train.torch", "ray.job_submission", "aiohttp.web"),
)
FORKED_COMMANDS = (
    *("default_worker.py", "setup_worker.py", "dashboard/agent.py", "runtime_env/agent/main.py"),
    *("log_monitor.py", "--multiprocessing-fork", "raysod", "raysod.cli.submitted"),
)
MAX_DESCRIPTORS = 200


def parse_command():
    """Return this process's arguments without the interpreter and its options."""
    arguments = sys.orig_argv[1:]
    while arguments and arguments[0] in ("-u", "-B"):
        arguments.pop(0)
    return arguments


def is_forked(arguments):
    words = arguments[:2] if arguments[:1] == ["-m"] else arguments[:1]
    words += arguments[2:] if arguments[:1] == ["-c"] else []
    return any(word.endswith(FORKED_COMMANDS) for word in words)


def run_proxy(directory, arguments):
    """Have the server run `arguments`, forward signals to it, and exit with its status."""
    descriptors = [
        n for n in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/dev/fd/{n}")
    ]
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{directory}/socket")
    request = [arguments, dict(os.environ), sys.path, os.getcwd(), os.getpid(), descriptors]
    socket.send_fds(connection, [b"\0"], descriptors)
    connection.sendall(json.dumps(request).encode() + b"\n")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    outcome = json.loads(connection.makefile("rb").readline() or "1")
    if isinstance(outcome, list):
        os.execvpe(*outcome)
    os._exit(outcome)


def serve_requests(listener):
    """Return only in a child, with the connection to its proxy."""
    import gc
    import importlib
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Standard input closes when the test session ends.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        for name in LIBRARIES:
            importlib.import_module(name)
        gc.freeze()
        connection = listener.accept()[0]
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def adopt_proxy(directory, connection):
    """Take over the proxy's state. Return its arguments and the connection's new descriptor."""
    import fcntl
    import tempfile

    import sitecustomize

    # Ray kills a worker's process group, which must not be the server's.
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    received = socket.recv_fds(connection, 1, MAX_DESCRIPTORS)[1]
    with connection.makefile("rb") as stream:
        arguments, environment, path, working_directory, pid, targets = json.loads(
            stream.readline()
        )
    # Above the targets first, so that no descriptor replaces one that is still needed.
    originals = [connection.detach(), *received]
    channel, *copies = (fcntl.fcntl(n, fcntl.F_DUPFD_CLOEXEC, max(targets) + 1) for n in originals)
    for descriptor in originals:
        os.close(descriptor)
    for descriptor, target in zip(copies, targets, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    # The server's own streams remember whether its descriptors were seekable.
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = os.fdopen(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    first = working_directory if arguments[0].startswith("-") else os.path.dirname(arguments[0])
    sys.path[:] = dict.fromkeys([first, *path, *sys.path[1:]])
    tempfile.tempdir = None
    with open(f"{directory}/{pid}", "w") as file:
        file.write(str(os.getpid()))
    sitecustomize.start_audit()
    return arguments, channel


def receive_signals(channel):
    while number := os.read(channel, 1):
        os.kill(os.getpid(), number[0])
    os.kill(os.getpid(), signal.SIGKILL)


def run_command(arguments):
    """Run what `python ARGUMENTS` would, and return its exit status."""
    import runpy
    import traceback

    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = [module, *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-c", code, *rest]:
                sys.argv = ["-c", *rest]
                exec(code, {})
            case [script, *_]:
                sys.argv = arguments
                runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        return request.code if isinstance(request.code, int) else int(bool(request.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def exit_process(channel, outcome):
    """End this process. The proxy exits with `outcome`, or executes it if it is a command."""
    try:
        sys.__stdout__.flush()
        sys.__stderr__.flush()
        os.write(channel, json.dumps(outcome).encode() + b"\n")
    finally:
        os._exit(0)


def main():
    import atexit
    import threading

    directory, status = sys.argv[1], 1
    # Registered first, so it runs last, and skips only the slow teardown of the libraries.
    atexit.register(lambda: exit_process(channel, status))
    connection = serve_requests(socket.socket(fileno=int(sys.argv[2])))
    arguments, channel = adopt_proxy(directory, connection)
    threading.Thread(target=receive_signals, args=[channel], daemon=True).start()
    # Ray's setup_worker.py replaces itself with the worker, which must have the proxy's process id.
    os.execvp = lambda file, args: exit_process(channel, [file, args, dict(os.environ)])
    status = run_command(arguments)


if __name__ == "__main__":
    main()
