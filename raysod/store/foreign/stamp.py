"""STAMP's files, whose coordinates are in microns."""

import math

from raysod.store.foreign.contents import (
    NO_COORDINATES,
    Container,
    FeatureContents,
    LazyArray,
    MissingLayout,
    TileLayout,
    parse_size,
    parse_text,
)
from raysod.store.foreign.members import find_unknown_frame


def is_stamp(container: Container) -> bool:
    return "feats" in container.arrays or "tile_size_um" in container.attributes


def parse_stamp(container: Container, features: LazyArray, mpp: float | None) -> FeatureContents:
    encoders = (parse_text(container.attributes, name) for name in ("extractor", "tile_extractor"))
    encoder = "-".join(filter(None, encoders)) or None
    return FeatureContents("STAMP", features, _parse_layout(container, mpp), mpp, encoder=encoder)


def _parse_layout(container: Container, mpp: float | None) -> TileLayout | MissingLayout:
    if (coordinates := container.arrays.get("coords")) is None:
        return NO_COORDINATES
    unit = parse_text(container.attributes, "unit")
    tile_um = parse_size(container.attributes, "tile_size_um")
    if unit == "um":
        tile_um = tile_um or parse_size(container.attributes, "tile_size")  # STAMP 2.0's name.
    if not tile_um or unit not in (None, "um"):
        return MissingLayout(
            "it does not give its coordinates in microns (attributes unit and tile_size_um), "
            "as STAMP does from version 2; extract the features again"
        )
    if not mpp:
        return MissingLayout(
            "STAMP's coordinates are in microns, so the slide's pixel size is needed; "
            "give it in the manifest's mpp column"
        )
    # STAMP rounds the tile size up to whole pixels. The inner rounding removes float error.
    tile_size = math.ceil(round(tile_um / mpp, 6))
    return find_unknown_frame(container, "unit") or TileLayout(
        lambda: coordinates.read().astype(float) / mpp, tile_size
    )
