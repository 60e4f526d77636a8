"""Copies of objects on this machine's disk, for readers that need real files.

The cache is shared by the machine's processes, so each object is fetched once. When it outgrows
its limit, the copies that were used longest ago go, but never one that is in use.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from raysod.errors import InputError
from raysod.files import digest
from raysod.storage.paths import each, filesystem, is_remote

_DEFAULT_GB = 50
_IN_USE, _WHOLE, _FILES = "in-use", "whole", "files"
_for_good = ExitStack()


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("RAYSOD_CACHE") or home / "raysod")


@contextmanager
def copied(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """A folder on this machine that holds `files` as `folder` does. One on disk is its own copy."""
    if not is_remote(folder):
        yield folder
        return
    import fcntl

    root = cache_folder() / "objects"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    system = filesystem(folder)[0]
    objects = each(lambda file: system.info(filesystem(file)[1]), files, remote=True)
    versions = [(o["name"], o["size"], o.get("ETag") or o.get("generation")) for o in objects]
    size = sum(found["size"] for found in objects)
    # The size is in the name, so that a copy counts in full while it is still arriving.
    entry = root / f"{digest([str(folder), versions])}-{size}"
    with ExitStack() as stack:
        with FileLock(root / ".lock"):
            entry.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context((entry / _IN_USE).open("a")), fcntl.LOCK_SH)
            os.utime(entry)
            _make_room(root)
        with FileLock(entry / ".lock"):
            if not (entry / _WHOLE).exists():
                for file in files:
                    target = entry / _FILES / _inside(folder, file)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    system.get_file(filesystem(file)[1], str(target))
                (entry / _WHOLE).touch()
        yield entry / _FILES


def copied_for_good(folder: Path, files: Sequence[Path]) -> Path:
    """Like `copied`, for as long as this process lives."""
    return _for_good.enter_context(copied(folder, files))


def _inside(folder: Path, file: Path) -> Path:
    relative = Path(str(file).removeprefix(str(folder).rstrip("/") + "/"))
    if relative.is_absolute() or ".." in relative.parts or ":" in relative.parts[0]:
        raise InputError(f"{file} is not inside {folder}")
    return relative


def _make_room(root: Path) -> None:
    import fcntl

    entries = sorted(root.glob("*-*"), key=lambda entry: entry.stat().st_mtime_ns)
    sizes = [int(entry.name.rpartition("-")[2]) for entry in entries]
    excess = sum(sizes) - float(os.environ.get("RAYSOD_CACHE_GB") or _DEFAULT_GB) * 1e9
    for entry, size in zip(entries, sizes, strict=True):
        if excess > 0:
            with suppress(BlockingIOError), (entry / _IN_USE).open("a") as use:
                fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (entry / _WHOLE).unlink(missing_ok=True)
                shutil.rmtree(entry)
                excess -= size
