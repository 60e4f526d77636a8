"""Files with level-0 coordinates as CLAM and TRIDENT write them, and files with none."""

from pathlib import Path

from raysod.store.foreign import clam, trident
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


def find_patch_sidecars(
    path: Path, container: Container | None, tile_size: int | None
) -> list[Path]:
    """Return the HDF5 files that have the coordinates or the tile size that `path` lacks.

    `container` is None for a file that is not HDF5, whose sidecars are listed without opening it.
    """
    if container is None:
        h5_file = clam.find_h5_sidecar(path)
        patch_file = None if h5_file and tile_size else clam.find_patch_file(path)
        return list(filter(None, [h5_file, patch_file]))
    attributes = container.attributes
    has_size = tile_size or "patch_size" in attributes or trident.has_trident_attributes(attributes)
    if "coords" in container.arrays and has_size:
        return []
    return list(filter(None, [clam.find_patch_file(path)]))


def parse_patch_layout(
    path: Path, container: Container, features: LazyArray, mpp: float | None, tile_size: int | None
) -> FeatureContents:
    attributes = container.attributes
    mpp = mpp or parse_size(attributes, "level0_mpp")
    width, height = parse_size(attributes, "level0_width"), parse_size(attributes, "level0_height")
    slide_size = (width, height) if width and height else None
    if trident.has_trident_attributes(attributes):
        tool = "TRIDENT"
        stated_size, stride = trident.parse_trident_lengths(attributes)
    else:
        tool = "CLAM" if "coords" in container.arrays else "unknown"
        stated_size, stride = clam.parse_clam_tile_size(attributes), None
        slide_size = slide_size or clam.parse_clam_slide_size(attributes)

    layout: TileLayout | MissingLayout
    size = stated_size or tile_size
    if "coords" not in container.arrays:
        layout = NO_COORDINATES
    elif not size or round(size) < 1:
        cause = "it does not say how large its tiles are"
        if "custom_downsample" in attributes:
            cause = "its attribute custom_downsample leaves the size of its tiles ambiguous"
        layout = MissingLayout(
            f"{cause}; put CLAM's patches/{path.stem}.h5 beside its directory, or give their side "
            "in level-0 pixels in a tile_size_level0 column"
        )
    else:
        exact_stride = parse_size(attributes, "stride_level0")
        layout = find_unknown_frame(container) or TileLayout(
            container.arrays["coords"].read, size, exact_stride or stride, bool(exact_stride)
        )
    encoder = parse_text(attributes, "encoder") or parse_text(attributes, "extractor")
    return FeatureContents(tool, features, layout, mpp, slide_size, encoder)
