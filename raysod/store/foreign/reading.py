"""Selecting the reader for a feature file, and validating what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.geometry import Microns, SlidePx, TileGrid
from raysod.store.foreign.clam import find_patch_file, merge_sidecar
from raysod.store.foreign.contents import (
    MAX_COORDINATE,
    FeatureContents,
    MissingLayout,
    TileLayout,
    prefix_errors,
    translate_errors,
)
from raysod.store.foreign.hdf5_files import open_hdf5
from raysod.store.foreign.lattice import infer_stride
from raysod.store.foreign.lazyslide import list_store_files, open_lazyslide
from raysod.store.foreign.members import select_features
from raysod.store.foreign.numpy_files import open_npy, open_npz
from raysod.store.foreign.patch_layouts import find_patch_sidecars, parse_patch_layout
from raysod.store.foreign.slide2vec import find_slide2vec_sidecars, parse_slide2vec
from raysod.store.foreign.stamp import is_stamp, parse_stamp
from raysod.store.foreign.torch_files import open_torch
from raysod.store.foreign.trident import parse_provenance

_TENSOR_OPENERS = {".pt": open_torch, ".pth": open_torch, ".npy": open_npy, ".npz": open_npz}
"""A file with any other extension is read as HDF5."""


@dataclass(frozen=True)
class FeatureFile:
    """What a feature file's headers say. Lengths are in level-0 pixels."""

    tool: str
    tiles: int
    dim: int
    tile_size: SlidePx | None
    """None if the tiles cannot be located."""
    slide_size: tuple[SlidePx, SlidePx] | None
    """Width and height."""
    encoder: str | None
    mpp: Microns | None
    provenance: dict[str, Any] | None = None
    """The `provenance` that was passed to `write_trident`."""
    missing_coordinates: str | None = None
    """Why `tile_size` is None."""


def describe_feature_file(
    path: Path, mpp: float | None, tile_size: int | None = None
) -> FeatureFile:
    """Read the headers, but not the features. `tile_size` is for a file that does not state it."""
    with _open_contents(path, mpp, tile_size) as (contents, provenance):
        layout = contents.layout
        tile_count, dim = contents.features.unbatched_shape
        return FeatureFile(
            contents.tool,
            tile_count,
            dim,
            SlidePx(round(layout.tile_size)) if isinstance(layout, TileLayout) else None,
            _round_slide_size(contents),
            contents.encoder,
            Microns(contents.mpp) if contents.mpp else None,
            provenance,
            layout.cause if isinstance(layout, MissingLayout) else None,
        )


def read_feature_file(
    path: Path, mpp: float | None, tile_size: int | None = None
) -> tuple[TileGrid | None, NDArray[np.float32]]:
    """Return the tiles, sorted by y and then x, and their features, [N, D].

    If the tiles cannot be located, return None and the features in the file's row order.
    """
    with _open_contents(path, mpp, tile_size) as (contents, _):
        if isinstance(contents.layout, MissingLayout):
            return None, _read_features(contents)
        grid, order = _build_grid(contents, contents.layout)
        features = _read_features(contents)
        return grid, features if (np.diff(order) > 0).all() else features[order]


def list_feature_files(path: Path, tile_size: int | None = None) -> list[Path]:
    """Return the files that decide what is read from `path`, in an order that survives a copy.

    A single file is followed by its sidecar files. Neither torch nor zarr is imported.
    """
    with prefix_errors(path), translate_errors("a feature file"):
        if _is_store(path):
            return list_store_files(path)
        if path.suffix.lower() in _TENSOR_OPENERS:
            if sidecars := find_slide2vec_sidecars(path):
                return [path, *sidecars.paths]
            return [path, *find_patch_sidecars(path, None, tile_size)]
        # Opening every file of a cohort is slow, and few have a patch file.
        if not find_patch_file(path):
            return [path]
        with open_hdf5(path) as container:
            if is_stamp(container):
                return [path]
            return [path, *find_patch_sidecars(path, container, tile_size)]


def _is_store(path: Path) -> bool:
    return path.suffix.lower() not in (".h5", *_TENSOR_OPENERS) and path.is_dir()


@contextmanager
def _open_contents(
    path: Path, mpp: float | None, tile_size: int | None
) -> Iterator[tuple[FeatureContents, dict[str, Any] | None]]:
    """Yield the contents and the provenance. Every error in the block names `path`."""
    with prefix_errors(path), translate_errors("a feature file"):
        if _is_store(path):
            with open_lazyslide(path, mpp) as contents:
                yield contents, None
            return
        open_tensors = _TENSOR_OPENERS.get(path.suffix.lower())
        slide2vec_sidecars = find_slide2vec_sidecars(path) if open_tensors else None
        with (open_tensors or open_hdf5)(path) as container:
            features = select_features(container)
            if slide2vec_sidecars:
                contents = parse_slide2vec(slide2vec_sidecars, container, features, mpp, tile_size)
            elif is_stamp(container):
                contents = parse_stamp(container, features, mpp)
            else:
                for sidecar in find_patch_sidecars(
                    path, None if open_tensors else container, tile_size
                ):
                    container = merge_sidecar(container, features, sidecar)
                contents = parse_patch_layout(path, container, features, mpp, tile_size)
            yield contents, parse_provenance(container.attributes)


def _round_slide_size(contents: FeatureContents) -> tuple[SlidePx, SlidePx] | None:
    if contents.slide_size is None:
        return None
    width, height = contents.slide_size
    return SlidePx(round(width)), SlidePx(round(height))


def _read_features(contents: FeatureContents) -> NDArray[np.float32]:
    values = contents.features.read().reshape(contents.features.unbatched_shape)
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(values, dtype=np.float32)
    if not np.isfinite(features).all():
        row_count = (~np.isfinite(features)).any(axis=1).sum()
        raise SlideError(
            f"the features of {row_count} tiles are NaN or infinite; extract them again"
        )
    return features


def _build_grid(contents: FeatureContents, layout: TileLayout) -> tuple[TileGrid, NDArray]:
    """Return the grid, and the file's row index for each of its tiles."""
    coordinates = layout.read_coordinates().reshape(-1, 2).astype(np.float64)
    tile_size, slide_size = round(layout.tile_size), _round_slide_size(contents)
    limit = slide_size or (MAX_COORDINATE, MAX_COORDINATE)
    is_outside = ~((coordinates > -tile_size) & (coordinates < limit)).all(axis=1)
    if is_outside.any():
        x, y = coordinates[is_outside][0]
        raise SlideError(f"its tile at ({x:g}, {y:g}) is not on the slide")
    x, y = np.rint(coordinates).astype(np.int64).T
    order = np.lexsort((x, y))
    x, y = x[order], y[order]
    if len(repeated := np.flatnonzero((np.diff(x) == 0) & (np.diff(y) == 0))):
        raise SlideError(f"it has more than one tile at ({x[repeated[0]]}, {y[repeated[0]]})")
    nominal_stride = max(1, round(layout.nominal_stride or tile_size))
    stride = infer_stride(x, y, tile_size, nominal_stride, layout.exact_stride)
    # Tools round the size in their metadata differently from the one with which they tile.
    if abs(stride - tile_size) == 1 and stride != nominal_stride:
        tile_size = stride
    mpp = Microns(contents.mpp) if contents.mpp else None
    width, height = slide_size or (None, None)
    grid = TileGrid(x, y, SlidePx(tile_size), SlidePx(stride), mpp, width, height)
    _ = grid.cells  # Tiles that fit no lattice are refused now, not in the middle of a search.
    return grid, order
