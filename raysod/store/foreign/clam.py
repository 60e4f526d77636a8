"""CLAM's attributes and directory layout, which TRIDENT extends.

`patches/<slide>.h5` has coordinates and attributes, `h5_files/<slide>.h5` has coordinates and
features, and `pt_files/<slide>.pt` has features only. All three have the same row order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.storage.paths import exists
from raysod.store.foreign.contents import (
    Container,
    LazyArray,
    parse_size,
    prefix_errors,
    validate_coordinates,
)
from raysod.store.foreign.hdf5_files import open_hdf5


def find_h5_sidecar(path: Path) -> Path | None:
    """Return the file in `h5_files` from which the file `path` in `pt_files` was written."""
    for directory in list(path.absolute().parents)[:2]:
        if directory.name == "pt_files":
            # Some forks add a directory for each encoder.
            subdirectories = path.absolute().parts[len(directory.parts) : -1]
            sidecar = directory.parent.joinpath("h5_files", *subdirectories, f"{path.stem}.h5")
            return sidecar if exists(sidecar) else None
    return None


def find_patch_file(path: Path) -> Path | None:
    """Return CLAM's or TRIDENT's patch file for the feature file `path`."""
    for directory in list(path.absolute().parents)[:3]:
        for name in (f"{path.stem}.h5", f"{path.stem}_patches.h5"):
            if exists(patch_file := directory / "patches" / name) and patch_file != path.absolute():
                return patch_file
    return None


def merge_sidecar(container: Container, features: LazyArray, sidecar_path: Path) -> Container:
    """Return `container` with the coordinates and attributes of the HDF5 file `sidecar_path`."""
    tile_count = features.unbatched_shape[0]
    with _open_sidecar(sidecar_path, tile_count) as sidecar:
        attributes, dtype = sidecar.attributes, sidecar.arrays["coords"].dtype

    def read_coordinates() -> NDArray:
        previous = container.arrays["coords"].read() if "coords" in container.arrays else None
        with _open_sidecar(sidecar_path, tile_count) as sidecar:
            coordinates = sidecar.arrays["coords"].read().reshape(-1, 2)
            if previous is not None and not np.array_equal(previous.reshape(-1, 2), coordinates):
                raise SlideError("lists other tiles; give the patches that were embedded")
            if "features" in sidecar.arrays and not _are_close(
                sidecar.arrays["features"], features
            ):
                raise SlideError(
                    "has other feature values, so its coordinates may be those of other tiles; "
                    "move it away, or list it in the manifest instead"
                )
        return coordinates

    coordinates = LazyArray((tile_count, 2), dtype, read_coordinates)
    return Container(container.arrays | {"coords": coordinates}, attributes | container.attributes)


@contextmanager
def _open_sidecar(path: Path, tile_count: int) -> Iterator[Container]:
    with prefix_errors(path), open_hdf5(path) as sidecar:
        if (coordinates := sidecar.arrays.get("coords")) is None:
            raise SlideError("has no array 'coords'")
        if (row_count := coordinates.unbatched_shape[0]) != tile_count:
            raise SlideError(
                f"lists other tiles ({row_count}, for {tile_count} rows of features); "
                "give the patches that were embedded"
            )
        validate_coordinates(coordinates, tile_count)
        yield sidecar


def _are_close(first: LazyArray, second: LazyArray) -> bool:
    """The tolerance allows for a copy that was cast to 16 bits."""
    return first.unbatched_shape == second.unbatched_shape and np.allclose(
        first.read(), second.read(), rtol=1e-2, atol=1e-4, equal_nan=True
    )


def parse_clam_tile_size(attributes: dict[str, Any]) -> float | None:
    """Return the tile size in level-0 pixels, or None if the attributes do not determine it."""
    patch_size, downsample = parse_size(attributes, "patch_size"), _parse_downsample(attributes)
    # Forks disagree on whether patch_size is measured before or after this resizing.
    if parse_size(attributes, "custom_downsample") not in (None, 1):
        return None
    return patch_size * downsample if patch_size and downsample else None


def parse_clam_slide_size(attributes: dict[str, Any]) -> tuple[float, float] | None:
    # Both are the size of the patch level in CLAM; in some forks level_dim is that of level 0.
    level_size = attributes.get("downsampled_level_dim", attributes.get("level_dim", ()))
    if np.size(level_size) != 2 or not _parse_downsample(attributes):
        return None
    width, height = np.ravel(level_size) * np.ravel(attributes.get("downsample", 1))
    return width, height


def _parse_downsample(attributes: dict[str, Any]) -> float | None:
    is_level0 = parse_size(attributes, "patch_level") == 0
    return parse_size(attributes, "downsample") or (1 if is_level0 else None)
