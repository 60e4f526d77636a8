"""The files that raysod wrote into a run directory. No other file there is moved or deleted."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError, deserialize

from raysod.errors import InputError
from raysod.files import PARTIAL_SUFFIX, file_stem, hash_files, read_json, stat_files
from raysod.storage.paths import each, is_remote, list_files, make_folder, source

SUMMARY, REPORT, ARCHIVE = "summary.json", "report.html", "earlier"
_EXPORTS = ("lesions.csv", "lesions/", "heatmaps/", "detections/")

type FileRecords = dict[str, dict[str, str]]
"""`checksum` and `stat` by path relative to the run directory. Both may be unknown."""


def is_export(name: str) -> bool:
    return name.startswith(_EXPORTS)


class Inventory:
    def __init__(self, directory: Path, records: FileRecords) -> None:
        self.directory, self.records = directory, dict(records)

    def find_damaged(self) -> list[str]:
        """Return the names of the files that are missing or differ from what was written."""
        intact = each(self.is_intact, self.records, is_remote(self.directory))
        return [name for name, ok in zip(self.records, intact, strict=True) if not ok]

    def is_intact(self, name: str) -> bool:
        path, record = self.directory / name, self.records[name]
        try:
            if not record:
                _parse_file(path)
                return True
            return stat_files([path]) == record["stat"] or (
                hash_files([path]).checksum == record["checksum"]
            )
        except OSError, ValueError, pa.ArrowException, SafetensorError:
            return False

    def find_inputs(self, input_paths: Iterable[Path]) -> list[Path]:
        """Return those of `input_paths` that are recorded files, or directories with some."""
        recorded = {_resolve_path(self.directory / name) for name in self.records}
        recorded |= {path.rpartition("/")[0] for path in recorded}
        recorded.discard(_resolve_path(self.directory))
        return [path for path in input_paths if recorded and _resolve_path(path) in recorded]

    def discard(self, names: Collection[str]) -> Path | None:
        """Delete the files whose checksums match, and archive the rest, which may hold edits."""
        verified = [name for name in names if self.records[name] and self.is_intact(name)]
        for name in verified:
            (self.directory / name).unlink(missing_ok=True)
        return self.archive(names)

    def archive(self, names: Collection[str]) -> Path | None:
        """Move files to a numbered directory, in order. Return it, or None if none exists."""
        existing = [name for name in names if (self.directory / name).exists()]
        # A directory without a summary is that of an interrupted call, and is filled up.
        candidates = (self.directory / ARCHIVE / str(number) for number in count(1))
        target = next(
            candidate
            for candidate in candidates
            if not any((candidate / name).exists() for name in (SUMMARY, *existing))
        )
        for name in existing:
            _move_file(self.directory / name, target / name)
        self._forget(names)
        return target if existing else None

    def reserve(self, staging_directory: Path) -> list[str]:
        """Record the staged files in place of their predecessors, and return their names."""
        names = [n for n in list_files(staging_directory) if not n.endswith(PARTIAL_SUFFIX)]
        unrecorded = (self.directory / name for name in names if name not in self.records)
        if foreign := [path for path in unrecorded if path.exists()]:
            advice = "move it, and run the same command"
            raise InputError(
                *(
                    f"{path} is in the way of a result, and is not raysod's; {advice}"
                    for path in foreign
                )
            )
        self.discard([name for name in names if name in self.records])

        def describe_file(name: str) -> dict[str, str]:
            return {"checksum": hash_files([staging_directory / name]).checksum, "stat": ""}

        records = each(describe_file, names, is_remote(self.directory))
        self.records |= zip(names, records, strict=True)
        return names

    def commit(self, staging_directory: Path, names: list[str]) -> None:
        """Move reserved files into the run directory."""

        def commit_file(name: str) -> None:
            _move_file(staging_directory / name, self.directory / name)
            self.records[name]["stat"] = stat_files([self.directory / name])

        each(commit_file, names, is_remote(self.directory))

    def _forget(self, names: Collection[str]) -> None:
        for name in list(names):
            self.records.pop(name, None)
        if not is_remote(self.directory):
            parents = {parent for name in names for parent in Path(name).parents[:-1]}
            for parent in sorted(parents, reverse=True):
                with suppress(OSError):
                    (self.directory / parent).rmdir()


def infer_records(directory: Path, job_kind: str) -> FileRecords:
    """Identify by name the files of a run whose run.json lists none, as in format version 1."""
    from raysod.report.exports import file_names

    required = [] if job_kind in ("train-encoder", "train-mil", "tune-mil") else ["slides.parquet"]
    optional = [REPORT, "slides.parquet"]
    if job_kind not in ("embed", "train-encoder"):
        required += ["results.parquet", "predictions.csv", "predictions.parquet"]
        methods = _read_column(directory / "predictions.parquet", "method")
        optional += [f"maps/{file_stem(method)}.parquet" for method in methods]
        stems = file_names(_read_column(directory / "predictions.parquet", "slide_id")).values()
        patterns = ("lesions/{}.geojson", "heatmaps/{}.png", "heatmaps/{}.tif", "detections/{}.csv")
        optional += [pattern.format(stem) for pattern in patterns for stem in stems]
        optional += ["lesions.csv", "heatmaps/_scale.png"]
        if job_kind == "predict":
            optional.append("patients.csv")
        else:
            required += ["model/model.json", "model/model.safetensors"]
            optional += ["model/encoder/encoder.json", "model/encoder/model.safetensors"]
            (optional if job_kind.endswith("-mil") else required).append("model/decision.json")
    if job_kind.endswith("-mil"):
        optional += ["history.parquet", "instances.csv", "attention.png"]
    existing = set(list_files(directory))
    return {name: {} for name in [*required, *existing.intersection(optional)]}


def _read_column(path: Path, column: str) -> set[Any]:
    with suppress(OSError, pa.ArrowException), source(path) as file:
        return set(pq.read_table(file, columns=[column])[column].to_pylist())
    return set()


def _parse_file(path: Path) -> None:
    """Raise an error if a file without a checksum is missing or truncated."""
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix == ".safetensors":
        deserialize(path.read_bytes())
    elif path.suffix == ".parquet":
        with source(path) as file:
            pq.read_metadata(file)
    else:
        path.stat()


def _resolve_path(path: Path) -> str:
    return str(path) if is_remote(path) else os.path.realpath(path)


def _move_file(path: Path, target: Path) -> None:
    make_folder(target.parent)
    path.rename(target)
