"""slide2vec's output directory, where coordinates and metadata are in sidecar files.

From version 3, `tile_embeddings/<id>.pt` or `.npz` has `<id>.meta.json` beside it, which names
the coordinate file. Earlier versions write `features/<id>.pt` and `coordinates/<id>.npy`.
"""

import json
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.storage.paths import exists, is_remote
from raysod.store.foreign.contents import (
    Container,
    FeatureContents,
    LazyArray,
    MissingLayout,
    TileLayout,
    parse_size,
    parse_text,
    prefix_errors,
    translate_errors,
)
from raysod.store.foreign.numpy_files import open_npy, open_npz

_MAX_METADATA_BYTES = 16 << 20


@dataclass(frozen=True)
class Slide2vecSidecars:
    """The sidecar files that exist."""

    metadata: Path | None
    coordinates: Path | None
    tiling: Path | None

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, [self.metadata, self.coordinates, self.tiling]))


def find_slide2vec_sidecars(path: Path) -> Slide2vecSidecars | None:
    """Return None if `path` is not slide2vec's. Raise SlideError if it is not tile-level."""
    path = path.absolute()
    if "slide_latents" in path.parts[-3:-1]:
        raise SlideError("it holds slide2vec's slide_latents; give the file in tile_embeddings")
    metadata_path = path.with_name(f"{path.stem}.meta.json")
    metadata = _read_metadata(metadata_path) if exists(metadata_path) else {}
    if (artifact_type := metadata.get("artifact_type")) not in (None, "tile_embeddings"):
        raise SlideError(
            f"its artifact_type in {metadata_path.name} is '{artifact_type}'; "
            "expected slide2vec's tile_embeddings"
        )
    coordinates = next(filter(exists, _list_coordinate_candidates(path, metadata)), None)
    if not artifact_type and not coordinates:
        return None
    tiling = coordinates and coordinates.with_name(f"{coordinates.stem}.meta.json")
    return Slide2vecSidecars(
        metadata_path if artifact_type else None,
        coordinates,
        tiling if tiling and exists(tiling) else None,
    )


def _list_coordinate_candidates(path: Path, metadata: dict[str, Any]) -> list[Path]:
    """The recorded path is absolute and goes last, because the directory may be a copy."""
    root, subdirectory = path.parent.parent, ""
    if root.name == "tile_embeddings":  # One subdirectory for each annotation class.
        root, subdirectory = root.parent, path.parent.name
    candidates = [root / "tiles" / subdirectory / f"{path.stem}.coordinates.npz"]
    if path.parent.name == "features" and path.suffix == ".pt":
        candidates.append(root / "coordinates" / f"{path.stem}.npy")
    recorded = str(metadata.get("coordinates_npz_path") or metadata.get("tiles_npz_path") or "")
    if recorded.endswith(".npz"):
        recorded_path = PureWindowsPath(recorded)  # Splits at both kinds of slash.
        candidates.append(root / recorded_path.parent.name / recorded_path.name)
        if not is_remote(path) and Path(recorded).is_absolute():
            candidates.append(Path(recorded))
    return candidates


def parse_slide2vec(
    sidecars: Slide2vecSidecars,
    container: Container,
    features: LazyArray,
    mpp: float | None,
    tile_size: int | None,
) -> FeatureContents:
    metadata = _read_metadata(sidecars.metadata) if sidecars.metadata else {}
    stated_shape = metadata.get("num_tiles"), metadata.get("feature_dim")
    if all(stated_shape) and stated_shape != features.unbatched_shape:
        raise SlideError(
            f"its features have shape {features.shape}, but num_tiles and feature_dim in "
            f"{sidecars.metadata} are {stated_shape}; extract the features again"
        )
    tiling = _read_tiling(sidecars.tiling) if sidecars.tiling else {}
    layout = _parse_layout(sidecars, container, features, metadata, tiling, tile_size)
    variant = (metadata.get("compatibility") or {}).get("output_variant")
    encoder = parse_text(metadata, "encoder_name")
    if encoder and variant not in (None, "default"):
        encoder += f"-{variant}"
    width, height = tiling.get("dimensions") or (None, None)
    mpp = mpp or parse_size(tiling, "base_spacing_um")
    slide_size = (width, height) if width and height else None
    return FeatureContents("slide2vec", features, layout, mpp, slide_size, encoder)


def _parse_layout(
    sidecars: Slide2vecSidecars,
    container: Container,
    features: LazyArray,
    metadata: dict[str, Any],
    tiling: dict[str, Any],
    tile_size: int | None,
) -> TileLayout | MissingLayout:
    if sidecars.coordinates is None:
        return MissingLayout(
            "it has no tile coordinates; put slide2vec's tiles directory beside tile_embeddings"
        )
    if (space := tiling.get("coordinate_space", "level0_px")) != "level0_px":
        return MissingLayout(f"coordinate_space in {sidecars.tiling} is '{space}', not level0_px")
    with prefix_errors(sidecars.coordinates):
        coordinates, column_size = _read_coordinates(sidecars.coordinates)
        tile_count = features.unbatched_shape[0]
        sizes = {parse_size(source, "tile_size_lv0") for source in (metadata, tiling)}
        sizes = (sizes | {column_size}) - {None}
        if len(coordinates) != tile_count or len(sizes) > 1:
            raise SlideError(
                f"lists other tiles ({len(coordinates)}, for {tile_count} rows of features, with "
                f"tile_size_lv0 in {sizes}); give the tiling that was embedded"
            )
    if "tile_index" in container.arrays:
        tile_index = container.arrays["tile_index"].read()
        if not np.array_equal(np.sort(tile_index), np.arange(tile_count)):
            raise SlideError(f"its tile_index is not a permutation of 0 to {tile_count - 1}")
        coordinates = coordinates[tile_index]
    if not (size := next(iter(sizes), tile_size)):
        return MissingLayout(
            "no .meta.json file gives its tile_size_lv0; give it in a tile_size_level0 column"
        )
    return TileLayout(lambda: coordinates, size, parse_size(tiling, "step_px_lv0"))


def _read_coordinates(path: Path) -> tuple[NDArray, float | None]:
    """Return the (N, 2) coordinates, and the tile size if the file has a column for it."""
    if path.suffix == ".npy":
        with open_npy(path) as container:
            table = container.arrays["features"].read()
            if not {"x", "y", "tile_size_lv0"} <= set(table.dtype.names or ()):
                raise SlideError("expected slide2vec's fields x, y and tile_size_lv0")
            return np.stack([table["x"], table["y"]], axis=1), float(table["tile_size_lv0"][0])
    with open_npz(path) as container:
        arrays = container.arrays
        x, y = (arrays.get(axis) or arrays[f"{axis}_lv0"] for axis in "xy")
        if "tile_index" in arrays and (arrays["tile_index"].read() != np.arange(x.shape[0])).any():
            raise SlideError("its tile_index does not count up from 0")
        return np.stack([x.read(), y.read()], axis=1), None


def _read_tiling(path: Path) -> dict[str, Any]:
    """Flatten the sections of the tiling metadata, which earlier versions do not have."""
    tiling = _read_metadata(path)
    for section in ("slide", "tiling", "artifact"):
        tiling |= tiling.get(section, {})
    return tiling


def _read_metadata(path: Path) -> dict[str, Any]:
    with prefix_errors(path), translate_errors("JSON"):
        if path.stat().st_size > _MAX_METADATA_BYTES:
            raise SlideError(f"is over the limit of {_MAX_METADATA_BYTES >> 20} MB")
        if not isinstance(metadata := json.loads(path.read_bytes()), dict):
            raise SlideError("is not a JSON object")
        return metadata
