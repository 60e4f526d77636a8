"""TRIDENT's attributes, which raysod's exports also have."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.files import atomic
from raysod.geometry import TileGrid
from raysod.store.foreign.contents import parse_size


def has_trident_attributes(attributes: dict[str, Any]) -> bool:
    return "patch_size_level0" in attributes or "target_magnification" in attributes


def parse_trident_lengths(attributes: dict[str, Any]) -> tuple[float | None, float | None]:
    """Return the tile size and the nominal stride in level-0 pixels."""
    patch_size, scanned, target, overlap = (
        parse_size(attributes, name)
        for name in ("patch_size", "level0_magnification", "target_magnification", "overlap")
    )
    tile_size = parse_size(attributes, "patch_size_level0")
    if not tile_size and patch_size and scanned and target:
        tile_size = patch_size * scanned / target
    if not tile_size:
        return None, None
    return tile_size, tile_size * (1 - (overlap or 0) / (patch_size or tile_size))


def parse_provenance(attributes: dict[str, Any]) -> dict[str, Any] | None:
    if "raysod" not in attributes:
        return None
    try:
        provenance = json.loads(attributes["raysod"])
    except TypeError, ValueError, RecursionError:
        provenance = None
    if not isinstance(provenance, dict):
        raise SlideError("the root attribute 'raysod' is not a JSON object; export the file again")
    return provenance


def write_trident(
    path: Path,
    slide_id: str,
    grid: TileGrid | None,
    features: NDArray,
    tile_px: int | None,
    encoder: str,
    provenance: dict[str, Any] | None = None,
) -> None:
    """Write `features`, [N, D], of tiles that the encoder saw at `tile_px` pixels a side.

    `tile_px` defaults to the grid's tile size. Without a `grid`, the file has no `coords`.
    `provenance` is stored as JSON in the root attribute `raysod`.
    """
    if features.ndim != 2 or (grid is not None and len(features) != len(grid)):
        raise ValueError(f"features of shape {features.shape} are not one row for each tile")
    if not np.isfinite(features).all():
        raise SlideError(f"{slide_id}: its features are NaN or infinite")
    with atomic(path) as scratch, h5py.File(scratch, "w") as file:
        file["features"] = features.astype(np.float32, copy=False)
        file["features"].attrs.update(name=slide_id, encoder=encoder)
        if grid is not None:
            file["coords"] = np.stack([grid.x, grid.y], axis=1)
            file["coords"].attrs.update(_format_attributes(slide_id, grid, tile_px or grid.size))
        if provenance is not None:
            file.attrs["raysod"] = json.dumps(provenance, allow_nan=False)


def _format_attributes(slide_id: str, grid: TileGrid, tile_px: int) -> dict[str, Any]:
    # Scanners call 0.25 µm/px 40×, give or take; the ratio of the two magnifications is exact.
    magnification = 10 * 2.0 ** round(-np.log2(grid.mpp)) if grid.mpp else None
    attributes = {
        "name": slide_id,
        "patch_size": tile_px,
        "patch_size_level0": grid.size,
        "overlap": max(0, round((grid.size - grid.stride) * tile_px / grid.size)),
        "level0_magnification": magnification,
        "target_magnification": magnification and magnification * tile_px / grid.size,
        "level0_width": grid.width,
        "level0_height": grid.height,
        # TRIDENT keeps neither of these, and ignores them.
        "level0_mpp": grid.mpp,
        "stride_level0": grid.stride,
    }
    return {name: value for name, value in attributes.items() if value is not None}
