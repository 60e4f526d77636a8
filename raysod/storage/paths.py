"""Paths on disk and in object storage, and the operations in which the two differ.

An address becomes a `UPath`, which has `Path`'s methods and is annotated as one. It is no
`os.PathLike`, so handing it to a library that wants a real file is an error, never a stray folder:
such a library gets `source(path)`, or a copy from `raysod.storage.cache`.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raysod.errors import InputError

SCHEMES = ("s3://", "gs://")
_ATTEMPTS, _REQUESTS_AT_ONCE = 10, 32


def as_path(text: str | Path, base: Path | None = None) -> Path:
    """An address or a path, which if relative is taken from `base`."""
    if str(text).lower().startswith(SCHEMES):
        return _address(str(text), _ATTEMPTS)
    # pathlib folds the two slashes into one.
    if re.match(r"[A-Za-z]\w+://|(?i:s3|gs):/", str(text)):
        raise InputError(f"{text} is not a path, nor text that starts with {' or '.join(SCHEMES)}")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser can raise
    if base is None or path.is_absolute():
        return path
    return _address(f"{base}/{path.as_posix()}", _ATTEMPTS) if is_remote(base) else base / path


def _address(text: str, attempts: int, **options: Any) -> Any:
    from upath import UPath

    scheme, _, rest = text.partition("://")
    bucket, _, key = rest.partition("/")
    if not bucket:
        raise InputError(f"{text} names no bucket")
    # Other processes write to the same folders, so no listing may be remembered.
    options["use_listings_cache"] = False
    if scheme.lower() == "s3":
        retries = {"mode": "standard", "total_max_attempts": attempts}
        options["config_kwargs"] = {"retries": retries, "max_pool_connections": _REQUESTS_AT_ONCE}
    key = os.path.normpath(f"/{key}").lstrip("/")
    return UPath(f"{scheme.lower()}://{bucket}/{key}", **options)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def filesystem(path: Any) -> tuple[Any, str]:
    """An address's fsspec file system, and its name there."""
    return path.fs, path.path


def reach(path: Path) -> None:
    """Refuse at once a bucket that cannot be used: every later request would retry for minutes."""
    if is_remote(path):
        system, name = filesystem(_address(str(path), 1, skip_instance_cache=True))
        try:
            if not system.exists(name):
                system.ls(path.drive if name.strip("/") == path.drive else f"{name}/")
        except FileNotFoundError:
            if not system.exists(path.drive):
                raise InputError(f"{path}: there is no bucket '{path.drive}'") from None
        except Exception as error:  # The clients' errors share no narrower class.
            if not _answers_in_the_end(error):
                raise InputError(f"{path}: cannot be reached: {error}") from error


def _answers_in_the_end(error: Exception) -> bool:
    """A server that is there, but failed or throttled this request."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500


def exists(path: Path) -> bool:
    """False too for a name that the system cannot hold, where `Path.exists` raises."""
    return path.exists() if is_remote(path) else os.path.exists(path)  # noqa: PTH110


@contextmanager
def source(path: Path, *, scattered: bool = False) -> Iterator[Any]:
    """For libraries that take a path or a file. An object is read by byte range.

    `scattered` suits many small reads that come back to the same places, as of a TIFF's tiles.
    """
    if not is_remote(path):
        yield path
        return
    system, name = filesystem(path)
    caching = {"block_size": 1 << 16, "cache_type": "readahead"}
    if scattered:
        caching = {"block_size": 1 << 19, "cache_type": "blockcache"}
        caching["cache_options"] = {"maxblocks": 256}
    with system.open(name, "rb", **caching) as file:
        yield file


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A binary file to read from."""
    with source(path) if is_remote(path) else path.open("rb") as file:
        yield file


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the folders in a folder, and of its files, in order."""
    if is_remote(folder):
        system, name = filesystem(folder)
        rows = [row for row in system.ls(name, detail=True) if row["name"].strip("/") != name]
        found = {row["name"].rpartition("/")[2]: row["type"] == "directory" for row in rows}
    else:
        found = {path.name: os.path.isdir(path) for path in folder.iterdir()}  # noqa: PTH112
    names = sorted(filter(None, found))
    return [name for name in names if found[name]], [name for name in names if not found[name]]


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files under `directory`, which need not exist."""
    if is_remote(directory):
        system, name = filesystem(directory)
        return sorted(path.removeprefix(f"{name}/") for path in system.find(name))
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def make_folder(folder: Path) -> None:
    """Object storage has no folders, and asking it for one would create the bucket."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def remove(path: Path) -> None:
    """Delete a file, or a folder with all that is in it. Another process may be doing the same."""
    if is_remote(path):
        system, name = filesystem(path)
        with suppress(FileNotFoundError):
            if found := system.find(name):
                system.rm(found)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def each[T, R](work: Callable[[T], R], items: Iterable[T], remote: bool) -> list[R]:
    """`work` on every item, in order; if `remote`, many at once, since each mostly waits."""
    if not remote:
        return list(map(work, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, items))
