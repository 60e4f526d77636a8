"""Accounting for every array and attribute of a container."""

import re

import numpy as np

from raysod.errors import SlideError
from raysod.store.foreign.contents import (
    Container,
    LazyArray,
    MissingLayout,
    parse_text,
    validate_coordinates,
    validate_features,
)

_DESCRIPTIVE_ARRAYS = frozenset(
    {"annots", "attention_scores", "contour_index", "coords_patching", "imgs", "label", "labels"}
    | {"tile_id", "tile_index", "tissue_fraction", "tissue_fractions", "tissue_id"}
)
"""Per-tile arrays that change neither a tile's features nor its position."""
_KNOWN_FRAME_NAMES = frozenset(
    {"coords", "coords_patching", "custom_downsample", "downsample", "downsampled_level_dim"}
    | {"level_dim", "n_coords", "patch_level"}
)
_FRAME_NAME = re.compile(
    r"(?<![a-z])(coord(inate)?s?|units?|origin|anchor|offsets?|cent(er|re)(s|e?d)?(?!.?crop)"
    r"|level(?!.?0)|downsample[sd]?|scale[sd]?|ax[ie]s|xy|yx|affine|flip(ped)?|rotat(ed|ion))"
    r"(?![a-z])"
)
"""Words in the name of an attribute that could redefine the coordinate frame."""


def select_features(container: Container) -> LazyArray:
    """Return the feature matrix. Raise SlideError if another array could change its meaning."""
    arrays = container.arrays
    feature_type = parse_text(container.attributes, "feat_type")
    if feature_type not in (None, "tile"):
        raise SlideError(f"its feat_type is '{feature_type}'; expected tile-level features")
    name = "features" if "features" in arrays else "feats"
    if name not in arrays:
        raise SlideError(
            "it needs an array of numbers called 'features' (or 'feats'), "
            f"but holds {', '.join(map(repr, arrays)) or 'no array':.300}"
        )
    tile_count = validate_features(arrays[name])
    if "coords" in arrays:
        validate_coordinates(arrays["coords"], tile_count)
    # STAMP 1 appends the features of augmented copies of the tiles.
    if "augmented" in arrays and np.any(arrays["augmented"].read()):
        raise SlideError("its array 'augmented' marks augmented tiles; extract it without them")
    unknown_names = [
        repr(other_name)
        for other_name, array in arrays.items()
        if other_name not in {name, "coords", "augmented", *_DESCRIPTIVE_ARRAYS}
        and tile_count in (array.shape[0], array.unbatched_shape[0])
    ]
    if unknown_names:
        raise SlideError(
            f"it has unknown per-tile arrays ({', '.join(unknown_names)}), which could select or "
            f"locate its tiles; save only '{name}' and 'coords'"
        )
    return arrays[name]


def find_unknown_frame(container: Container, *known_names: str) -> MissingLayout | None:
    """Return a MissingLayout if unknown metadata could redefine the coordinates."""
    unknown_names = [
        repr(name)
        for name in [*container.attributes, *container.arrays]
        if name not in {*_KNOWN_FRAME_NAMES, *known_names}
        and _FRAME_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    ]
    if not unknown_names:
        return None
    return MissingLayout(
        f"its unknown metadata ({', '.join(unknown_names)}) could change what its coords mean; "
        "remove it if they are top-left corners, as x and y in level-0 pixels"
    )
