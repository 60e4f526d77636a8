"""One process at a time: a file lock on disk, and a lease in object storage."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from raysod.files import digest
from raysod.storage.paths import filesystem, is_remote

LEASE_S = 90
"""A lease that has not been renewed for this long belongs to a process that died."""
_RENEWALS = 6


class Busy(Exception):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Wait for the lock, after calling `on_wait` if it is taken."""
    with ExitStack() as stack:
        tries = 0
        while True:
            try:
                stack.enter_context(locked_now(path))
                break
            except Busy:
                if not tries:
                    on_wait()
                tries += 1
                time.sleep(1 if is_remote(path) else 0.05)
        yield


@contextmanager
def locked_now(path: Path) -> Iterator[None]:
    """Raises `Busy` rather than wait."""
    try:
        held = _Lease(path) if is_remote(path) else FileLock(path, timeout=0).acquire()
    except Timeout:
        raise Busy from None
    with held:
        yield


def _read(path: Path) -> bytes:
    """In one request: opening an object first fails if it is replaced before it is read."""
    system, name = filesystem(path)
    return system.cat_file(name)


class _Lease:
    """An object that only one writer can create, and that its holder keeps writing again."""

    def __init__(self, path: Path) -> None:
        self._path, self._owner = path, uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> None:
        if not self._create(self._path):
            try:
                holder, renewed = _read(self._path), self._path.stat().st_mtime
            except FileNotFoundError:
                raise Busy from None
            lapses = int((time.time() - renewed) // LEASE_S)
            # Of all who find the same dead holder, one creates this. It stays, for any latecomer.
            claim = self._path.with_name(f"{self._path.name}.{digest([holder, renewed, lapses])}")
            if lapses < 1 or not self._create(claim):
                raise Busy
            self._path.write_bytes(self._owner)
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        if self._holds(self._path):
            self._path.unlink(missing_ok=True)

    def _create(self, path: Path) -> bool:
        system, name = filesystem(path)
        try:
            system.pipe_file(name, self._owner, mode="create")
        except FileExistsError:
            # A request whose answer was lost is sent again, and then meets its own object.
            return self._holds(path)
        return True

    def _holds(self, path: Path) -> bool:
        with suppress(FileNotFoundError):
            return _read(path) == self._owner
        return False

    def _renew(self) -> None:
        while not self._released.wait(LEASE_S / _RENEWALS):
            with suppress(Exception):  # Whatever failed, the next renewal tries again.
                if self._holds(self._path):
                    self._path.write_bytes(self._owner)
