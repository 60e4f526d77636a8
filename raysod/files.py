"""Writing files so that a crash leaves the old one or the new one, and telling files apart."""

import hashlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from raysod.errors import DamagedFileError, InputError
from raysod.storage.paths import filesystem, is_remote, opened

_WHOLE_BYTES, _PROBES, _PROBE_BYTES = 256 << 20, 256, 65_536
_PIECE_BYTES = 8 << 20
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path on this machine that becomes `path` only if the block ends well."""
    if is_remote(path):
        # An object appears whole or not at all, so the upload is the commit.
        with tempfile.TemporaryDirectory(prefix="raysod-") as folder:
            yield (scratch := Path(folder, f"upload{PARTIAL_SUFFIX}"))
            system, name = filesystem(path)
            system.put_file(str(scratch), name)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The leading dot hides it from anyone who reads the folder as a Parquet dataset.
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, default=str)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: it is not valid JSON ({error})") from None


def read_versioned_json(path: Path, max_version: int, *required_keys: str) -> dict[str, Any]:
    """Read a JSON object that has a `format_version` up to `max_version`, and `required_keys`."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise DamagedFileError(f"{path} is damaged: it has no format_version")
    check_format(record, max_version, path)
    if missing := [key for key in required_keys if key not in record]:
        raise DamagedFileError(f"{path} is damaged: it has no {', '.join(missing)}")
    return record


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Where two JSON values differ, a line each."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line
            for name in {**old, **new}
            for line in differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
        ]
    return [] if old == new else [f"{key}: {json.dumps(old)} there, {json.dumps(new)} now"]


def check_format(record: dict[str, Any], newest: int, path: Path) -> None:
    """Refuse what a later raysod stored, rather than misread it."""
    if record["format_version"] > newest:
        raise InputError(
            f"{path} has format version {record['format_version']}, and this raysod reads up to"
            f" {newest}; upgrade raysod"
        )


class FileHashes(NamedTuple):
    fingerprint: str
    """Identifies a slide. Of a file over 256 MiB it covers the size and 256 sampled blocks."""
    checksum: str
    """Covers every byte. It equals `fingerprint` unless a file is over 256 MiB."""


def hash_files(paths: Iterable[Path], *, sample_only: bool = False) -> FileHashes:
    """Hash the contents of `paths`. With `sample_only`, a large file makes `checksum` empty."""
    sampled, complete, is_complete = hashlib.sha256(), hashlib.sha256(), True
    for path in paths:
        size = path.stat().st_size
        prefix, is_large = str(size).encode(), size > _WHOLE_BYTES
        is_complete &= not (is_large and sample_only)
        with opened(path) as file:
            content = b"" if is_large and sample_only else sha256(file).digest()
            complete.update(prefix + content)
            sampled.update(prefix if is_large else prefix + content)
            for probe in range(_PROBES if is_large else 0):
                file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
                sampled.update(file.read(_PROBE_BYTES))
    return FileHashes(sampled.hexdigest()[:16], complete.hexdigest()[:16] if is_complete else "")


def fingerprint(*paths: Path) -> str:
    """Identify files by content, so that a copy matches and a rescan does not."""
    return hash_files(paths, sample_only=True).fingerprint


def stat_files(paths: Iterable[Path]) -> str:
    """Return a digest that changes whenever a file is written, without reading the file.

    Programs can restore a modification time, but not a change time or an object's version.
    """
    return digest([_read_version(path) for path in paths])


def _read_version(path: Path) -> list[Any]:
    if not is_remote(path):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    system, name = filesystem(path)
    metadata = system.info(name)
    return [metadata.get(key) for key in ("size", "ETag", "generation")]


def sha256(file: BinaryIO) -> Any:
    """In pieces large enough for object storage, where each is a request."""
    hasher = hashlib.sha256()
    while piece := file.read(_PIECE_BYTES):
        hasher.update(piece)
    return hasher


def file_stem(text: str) -> str:
    """A file name for any text: readable, inside its folder, and unique where case is ignored."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("._-")[:100]
    return f"{readable or 'x'}~{digest(text)[:10]}"
