"""One encoder's embeddings: a folder with a Parquet file for each slide.

Whatever else is in the folder starts with `_` or `.`, which pyarrow skips, so the folder is also
one plain dataset.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raysod.errors import DamagedFileError, InputError, SlideError
from raysod.files import (
    PARTIAL_SUFFIX,
    atomic,
    check_format,
    differences,
    file_stem,
    read_versioned_json,
    write_json,
)
from raysod.geometry import Microns, SlidePx, TileGrid
from raysod.storage.paths import each, is_remote, remove, source

FORMAT_VERSION = 1
ROW_GROUP = 16_384
_BLOCK = 512
_RECORD, _KEY = "_store.json", b"raysod"
_VERIFIED, _SEEN = "_verified.json", "_seen.json"


@dataclass(frozen=True)
class Source:
    """What a slide's embeddings were made from."""

    content: str
    """A fingerprint of the slide's files, or of the imported one."""
    options: dict[str, Any]
    """What the manifest adds: its `mpp`, and fingerprints of its mask and sidecar files."""
    stat: str
    """A digest of those files' versions. While it holds, they need not be read again."""
    checksum: str = ""
    """A hash of every byte, where `content` samples a large file. Empty if it is unknown."""

    @property
    def version(self) -> str:
        """The most exact hash that is known."""
        return self.checksum or self.content

    def differences(self, now: Source) -> list[str]:
        is_edited = bool(self.checksum and now.checksum) and self.checksum != now.checksum
        contents = ["its contents"] if is_edited or now.content != self.content else []
        # Stores from raysod 0.1 have no record of a feature file's sidecar files.
        options = {k: v for k, v in now.options.items() if k != "sidecars" or k in self.options}
        return contents + differences(self.options, options)


@dataclass(frozen=True)
class StoredSlide:
    """What a slide's file says about itself."""

    slide_id: str
    source: Source
    tiles: int
    size: SlidePx | None
    """None, like `stride`, for imported features without coordinates."""
    stride: SlidePx | None
    mpp: Microns | None
    width: SlidePx | None
    height: SlidePx | None
    offset: tuple[int, int]
    """The origin of the slide's bounds, from which QuPath counts."""

    @classmethod
    def of(
        cls, slide_id: str, source: Source, grid: TileGrid, offset: tuple[int, int] = (0, 0)
    ) -> StoredSlide:
        geometry = (grid.size, grid.stride, grid.mpp, grid.width, grid.height)
        return cls(slide_id, source, len(grid), *geometry, offset)


def build_coordinate_columns(grid: TileGrid | None, row_count: int) -> list[pa.Array]:
    """Return the columns x and y, which are null without a `grid`."""
    if grid is None:
        return [pa.nulls(row_count, pa.int64())] * 2
    return [pa.array(grid.x), pa.array(grid.y)]


def tile_table(slide_id: str, grid: TileGrid | None, columns: Mapping[str, NDArray]) -> pa.Table:
    """Rows for the store. `columns` holds "embedding" [N, D] and any others of shape [N]."""
    row_count = len(columns["embedding"])
    x, y = build_coordinate_columns(grid, row_count)
    arrays = {"slide_id": pa.repeat(slide_id, row_count), "x": x, "y": y}
    for name, values in columns.items():
        values = np.ascontiguousarray(values, dtype=np.float32)
        if not np.isfinite(values).all():
            raise SlideError(f"its {name} values include NaN or infinity")
        arrays[name] = values if values.ndim == 1 else _lists(values)
    return pa.table(arrays)


def _lists(values: NDArray[np.float32]) -> pa.Array:
    # Where a value may be null, Parquet spends more on saying that it is not than on writing it.
    kind = pa.list_(pa.field("element", pa.float32(), nullable=False), values.shape[1])
    return pa.FixedSizeListArray.from_arrays(values.ravel(), type=kind)


def _as_array(values: pa.Array) -> NDArray[np.float32]:
    if pa.types.is_fixed_size_list(values.type):
        return values.flatten().to_numpy().reshape(len(values), -1)
    return values.to_numpy()


@dataclass(frozen=True)
class FeatureSet:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    def path(self, slide_id: str) -> Path:
        return self.folder / f"{file_stem(slide_id)}.parquet"

    def record(self) -> dict[str, Any] | None:
        """How the set is made (`recipe`, `precision`), or None if it has not been started."""
        path = self.folder / _RECORD
        if not path.exists():
            return None
        try:
            return read_versioned_json(path, FORMAT_VERSION, "recipe", "precision")
        except DamagedFileError as error:
            # Every slide's file has a copy.
            for stamp in filter(None, map(_read_stamp, self.folder.glob("*.parquet"))):
                check_format(stamp["made_by"], FORMAT_VERSION, path)
                with suppress(OSError):
                    write_json(path, stamp["made_by"])
                return stamp["made_by"]
            raise DamagedFileError(f"{error}; the set has no embeddings, so delete it") from None

    def read_verified_sources(self) -> dict[str, Source]:
        """Return, by slide id, the latest state of the files that were hashed after storing."""
        with suppress(FileNotFoundError, DamagedFileError):
            sources = read_versioned_json(self.folder / _VERIFIED, FORMAT_VERSION, "slides")
            return {slide_id: Source(**source) for slide_id, source in sources["slides"].items()}
        return {}

    def add_verified_sources(self, sources: Mapping[str, Source]) -> None:
        """Save later runs from hashing these files again, unless the store is read-only."""
        slides = {k: asdict(v) for k, v in {**self.read_verified_sources(), **sources}.items()}
        with suppress(OSError):
            write_json(
                self.folder / _VERIFIED, {"format_version": FORMAT_VERSION, "slides": slides}
            )

    def read_seen(self) -> dict[str, list[str]]:
        """Return the slides that the encoder was trained on, as `SeenSlides` serializes them."""
        path = self.folder / _SEEN
        return read_versioned_json(path, FORMAT_VERSION, "seen")["seen"] if path.exists() else {}

    def write_seen(self, seen: dict[str, list[str]]) -> None:
        write_json(self.folder / _SEEN, {"format_version": FORMAT_VERSION, "seen": seen})

    def start(self, recipe: dict[str, Any], precision: str | None) -> dict[str, Any]:
        record = {"format_version": FORMAT_VERSION, "recipe": recipe, "precision": precision}
        write_json(self.folder / _RECORD, record)
        return record

    def clear(self) -> int:
        """Delete the files that raysod wrote, and return the number of slides among them."""
        paths, remote = list(self.folder.glob("*.parquet")), is_remote(self.folder)
        paths = list(compress(paths, each(_read_stamp, paths, remote)))
        remove(self.staging)
        each(remove, paths, remote)
        # The record is deleted last, so that no embedding outlives it.
        for name in (_VERIFIED, _SEEN, _RECORD):
            (self.folder / name).unlink(missing_ok=True)
        return len(paths)

    def sweep(self) -> None:
        """Delete what a killed writer left: half-written files, and parts of finished slides."""
        for parts in self.staging.glob("*"):
            if (self.folder / f"{parts.name.rpartition('.')[0]}.parquet").exists():
                remove(parts)
        if is_remote(self.folder):
            return
        for path in self.folder.rglob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.staging.rmdir()

    @property
    def lock(self) -> Path:
        """Held by the one run that writes to the set."""
        return self.folder / ".lock"

    @property
    def staging(self) -> Path:
        return self.folder / "_parts"

    def slide_ids(self) -> list[str]:
        slides = each(_describe, self.folder.glob("*.parquet"), is_remote(self.folder))
        return sorted(slide.slide_id for slide in slides)

    def describe_all(self, slide_ids: Iterable[str]) -> dict[str, StoredSlide]:
        """Those of the slides that are there."""
        there = {path.name for path in self.folder.glob("*.parquet")}
        ids = [slide_id for slide_id in slide_ids if f"{file_stem(slide_id)}.parquet" in there]
        slides = each(self.describe, ids, is_remote(self.folder))
        return {slide_id: slide for slide_id, slide in zip(ids, slides, strict=True) if slide}

    def describe(self, slide_id: str) -> StoredSlide | None:
        """None if the slide is not there, or if its file was cut short, as by a failed copy."""
        try:
            return _describe(self.path(slide_id))
        except FileNotFoundError, _CorruptParquetError:
            return None

    def grid(self, slide_id: str) -> TileGrid:
        if (grid := self.read_optional_grid(slide_id)) is None:
            raise InputError(f"'{slide_id}' in {self.folder} was imported without tile coordinates")
        return grid

    def read_optional_grid(self, slide_id: str) -> TileGrid | None:
        """Return None for imported features without coordinates."""
        with _parquet(path := self.path(slide_id)) as file:
            slide, table = _described(file.metadata, path), file.read(["x", "y"], use_threads=False)
        if slide.size is None or slide.stride is None:
            return None
        x, y = table["x"].to_numpy(), table["y"].to_numpy()
        return TileGrid(x, y, slide.size, slide.stride, slide.mpp, slide.width, slide.height)

    def read(self, slide_id: str, column: str = "embedding") -> NDArray[np.float32]:
        """A read-only array in the grid's order: [N, D] for the embedding, [N] for the others."""
        with _parquet(self.path(slide_id)) as file:
            chunks = file.read([column], use_threads=False)[column]
        return _as_array(chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks())

    def blocks(self, slide_id: str) -> Iterator[NDArray[np.float32]]:
        """The embeddings, a few rows at a time. These stay in the cache, which halves the time."""
        with _parquet(self.path(slide_id)) as file:
            for batch in file.iter_batches(_BLOCK, columns=["embedding"], use_threads=False):
                yield _as_array(batch[0])

    def take(self, slide_id: str, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """The embeddings at `rows`, which are sorted."""
        start, taken = 0, []
        for block in self.blocks(slide_id):
            first, last = rows.searchsorted([start, start + len(block)])
            taken.append(block[rows[first:last] - start])
            start += len(block)
        return np.concatenate(taken)

    def write(self, slide: StoredSlide, tables: Iterable[pa.Table]) -> None:
        """Commit a slide from its `tile_table`s, in order: it is there whole, or not at all."""
        stamp: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "made_by": self.record(),
            "slide": asdict(slide),
        }
        # Outside `source`, whose keys are fixed in this format version.
        stamp["checksum"] = stamp["slide"]["source"].pop("checksum")
        pending = iter(tables)
        first = next(pending)
        with (
            atomic(self.path(slide.slide_id)) as scratch,
            # Embeddings do not compress, and are read far more often than written.
            pq.ParquetWriter(
                scratch,
                first.schema,
                compression="none",
                use_dictionary=["slide_id"],
                write_statistics=["slide_id", "x", "y"],
                write_page_checksum=True,
            ) as writer,
        ):
            for table in chain([first], pending):
                writer.write_table(table, row_group_size=ROW_GROUP)
            writer.add_key_value_metadata({_KEY: json.dumps(stamp)})


class _CorruptParquetError(DamagedFileError):
    """The file is truncated, or a page does not match its checksum."""


@contextmanager
def _parquet(path: Path) -> Iterator[pq.ParquetFile]:
    options = {"memory_map": True, "pre_buffer": False, "page_checksum_verification": True}
    try:
        with source(path) as stream, pq.ParquetFile(stream, **options) as file:
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        # pyarrow reports a corrupt page or footer as a plain OSError without a number or a cause.
        if isinstance(error, OSError) and (
            type(error) is not OSError or error.errno or error.__cause__
        ):
            raise
        raise _CorruptParquetError(
            f"{path} is damaged ({error}); delete that file, and the job embeds its slide again"
        ) from error


def _read_stamp(path: Path) -> dict[str, Any] | None:
    """Return raysod's metadata, or None if the file is unreadable or another program's."""
    with suppress(_CorruptParquetError), _parquet(path) as file:
        return json.loads((file.metadata.metadata or {}).get(_KEY, "null"))
    return None


def _describe(path: Path) -> StoredSlide:
    with _parquet(path) as file:
        return _described(file.metadata, path)


def _described(metadata: pq.FileMetaData, path: Path) -> StoredSlide:
    if _KEY not in (metadata.metadata or {}):
        raise DamagedFileError(f"{path} was not written by raysod; move it out of the store")
    stamp = json.loads(metadata.metadata[_KEY])
    slide = stamp["slide"]
    slide_source = Source(**slide["source"], checksum=stamp.get("checksum", ""))
    return StoredSlide(**slide | {"source": slide_source, "offset": tuple(slide["offset"])})
