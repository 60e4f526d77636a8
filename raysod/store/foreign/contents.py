"""The types that all feature readers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError, reason
from raysod.geometry import MAX_TILES

MAX_DIM = 65_536
"""Values per tile. The widest pathology encoders give about 5,000."""
MAX_COORDINATE = 2**31


@dataclass(frozen=True)
class LazyArray:
    """An array's header, and a function that reads its values while its file is open."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], NDArray]

    @classmethod
    def from_array(cls, values: NDArray) -> LazyArray:
        return cls(values.shape, values.dtype, lambda: values)

    @property
    def unbatched_shape(self) -> tuple[int, ...]:
        """The shape without the leading batch axis of length 1 that some published sets have."""
        return self.shape[1:] if len(self.shape) == 3 and self.shape[0] == 1 else self.shape


@dataclass(frozen=True)
class Container:
    """The named arrays and the scalar attributes of an HDF5, NumPy or PyTorch file."""

    arrays: dict[str, LazyArray]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TileLayout:
    """Tile positions and lengths, in level-0 pixels."""

    read_coordinates: Callable[[], NDArray]
    """Return the x and y of each tile's top-left corner, in the row order of the features."""
    tile_size: float
    nominal_stride: float | None = None
    """The stride that the metadata states. The coordinates take precedence over it."""
    exact_stride: bool = False
    """Whether raysod wrote `nominal_stride`, so that it holds even if no two tiles are adjacent."""


@dataclass(frozen=True)
class MissingLayout:
    """Why a file's tiles cannot be located. Its features are still valid as a bag."""

    cause: str


@dataclass(frozen=True)
class FeatureContents:
    """A feature file and its sidecar files, as its writer defines them."""

    tool: str
    features: LazyArray
    layout: TileLayout | MissingLayout
    mpp: float | None = None
    slide_size: tuple[float, float] | None = None
    encoder: str | None = None


NO_COORDINATES = MissingLayout("it has no tile coordinates")


def validate_features(features: LazyArray) -> int:
    """Return the tile count. Raise SlideError unless `features` is a numeric (N, D) matrix."""
    shape = features.unbatched_shape
    if features.dtype.kind not in "fiu":
        raise SlideError(f"its features have dtype {features.dtype}; expected real numbers")
    if 0 in shape:
        raise SlideError("it has no tiles")
    if len(shape) != 2:
        hint = "; a single vector is a slide-level embedding" if len(shape) == 1 else ""
        raise SlideError(
            f"its features have shape {features.shape}; expected (N, D), one row a tile{hint}"
        )
    if shape[0] > MAX_TILES or shape[1] > MAX_DIM:
        raise SlideError(
            f"its features are {shape}, over the limit of {MAX_TILES:,} tiles of {MAX_DIM:,} values"
        )
    if features.dtype.kind != "f" and shape[1] == 2:
        raise SlideError(f"it holds integers of shape {shape}, which are coordinates, not features")
    return shape[0]


def validate_coordinates(coordinates: LazyArray, tile_count: int) -> None:
    if coordinates.dtype.kind not in "fiu" or coordinates.unbatched_shape != (tile_count, 2):
        raise SlideError(
            f"its coords are {coordinates.dtype} of shape {coordinates.shape}; "
            f"expected numbers of shape ({tile_count}, 2), one row a tile"
        )


def parse_size(attributes: dict[str, Any], name: str) -> float | None:
    """Return the non-negative number `attributes[name]`, or None if it is absent."""
    if attributes.get(name) is None:
        return None
    try:
        value = float(np.ravel(attributes[name])[0])
    except TypeError, ValueError, IndexError:
        value = np.nan
    if not 0 <= value < MAX_COORDINATE:
        raise SlideError(f"its attribute {name} is {attributes[name]!s:.80}, which is not a size")
    return value


def parse_text(attributes: dict[str, Any], name: str) -> str | None:
    value = attributes.get(name)
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return None if text in ("", "None") else text


@contextmanager
def translate_errors(format_name: str) -> Iterator[None]:
    """Convert a parser's exception to a SlideError."""
    try:
        yield
    except SlideError:
        raise
    except Exception as error:  # h5py, NumPy, torch and zarr raise many types for corrupt input.
        raise SlideError(f"cannot be read as {format_name}: {reason(error):.300}") from error


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Put `path` in front of a SlideError's message."""
    try:
        yield
    except SlideError as error:
        raise SlideError(f"{path}: {error}") from error
