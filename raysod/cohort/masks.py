"""Mask images, as exact outlines of their lesion pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.cohort.mask_images import GRAY_STEP, TIFF_SUFFIXES, WHITE, MaskImage, decode_mask
from raysod.cohort.outlines import AnnotationError

MAX_PIXELS = 80_000_000
"""Pixels a mask. Of a pyramid, the finest level within this is read."""
MAX_CORNERS = 1_000_000
"""Corners in the outline of a mask's lesion. Only noise has more."""
_MAX_LISTED_VALUES = 32

MASK_SUFFIXES = (".png", ".bmp", ".gif", ".jpg", ".jpeg", *TIFF_SUFFIXES)


def read_mask(
    path: Path, values: Sequence[int | str] | None, size: tuple[int, int] | None
) -> shapely.Geometry:
    """The lesion in level-0 pixels, for a mask of the whole slide at any scale."""
    if size is None:
        raise AnnotationError(
            "is a mask, whose scale cannot be told without the slide's size; "
            "give the slide in the manifest too"
        )
    image = decode_mask(path, MAX_PIXELS)
    height, width = image.pixels.shape
    scale = np.divide(size, (width, height))
    # A pixel of rounding on each side, and the padding of a pyramid's level.
    if abs(scale[0] / scale[1] - 1) > 0.01 + 1 / width + 1 / height:
        raise AnnotationError(
            f"is {width} × {height} px, which is not the shape of its slide, "
            f"{size[0]} × {size[1]}; a mask must show the whole slide"
        )
    return shapely.transform(_trace(_select_lesion(image, values)), lambda xy: xy * scale)


def _select_lesion(image: MaskImage, mask_values: Sequence[int | str] | None) -> NDArray[np.bool_]:
    pixels, opaque = image.pixels, image.opaque
    if mask_values is not None and (lesion := _match_values(image, mask_values)) is not None:
        return lesion if opaque is None else lesion & opaque
    if mask_values is None and not image.ambiguity:
        if opaque is not None and not pixels.any():
            return opaque  # Black on a transparent layer shows in the alpha channel alone.
        visible = pixels if opaque is None else pixels * opaque
        maximum = visible.max()
        is_white = image.palette is not None and image.palette[int(maximum)] == WHITE
        if not image.is_rgb and (maximum in (0, 1, 255, 65535) or is_white):
            lesion = visible != 0
            if (visible[lesion] == maximum).all():
                return lesion
    values = np.unique(pixels)
    if len(values) > _MAX_LISTED_VALUES:
        raise AnnotationError(
            f"holds {len(values)} different values, as after JPEG or smooth resizing; save it "
            "as PNG with one value a class, or list the lesion's in annotations.mask_values"
        )
    names = ", ".join(f"'#{value:06x}'" if image.is_rgb else f"{value:g}" for value in values)
    raise AnnotationError(
        f"holds the values {names}{image.ambiguity}; say which mean lesion with "
        '--set "annotations.mask_values=[VALUE]"'
    )


def _match_values(image: MaskImage, mask_values: Sequence[int | str]) -> NDArray[np.bool_] | None:
    """Return None if `mask_values` cannot apply: they are all numbers and `image` is RGB."""
    colors = [int(value[1:], 16) for value in mask_values if isinstance(value, str)]
    numbers = [value for value in mask_values if isinstance(value, int)]
    if image.is_rgb:
        grays = [number * GRAY_STEP for number in numbers if 0 <= number <= 255]
        return np.isin(image.pixels, colors + grays) if colors else None
    if image.palette is None:
        white = 65535 if image.pixels.dtype == np.uint16 and image.pixels.max() > 255 else 255
        grays = [color // GRAY_STEP * white // 255 for color in colors if color % GRAY_STEP == 0]
        return np.isin(image.pixels, numbers + grays)
    indices = np.unique(image.pixels)
    used_colors = image.palette[indices]
    if (used_colors % GRAY_STEP == 0).all():
        # An encoder may store a gray image with a palette or in 1 bit: 255 is then its white.
        colors += [number * GRAY_STEP for number in numbers if number not in indices.tolist()]
    return np.isin(image.pixels, [*numbers, *indices[np.isin(used_colors, colors)].tolist()])


def _trace(mask: NDArray[np.bool_]) -> shapely.Geometry:
    """Cut the plane along the edges between unlike pixels, and keep the faces that are lesion."""
    padded = np.pad(mask, 1)
    flat, upright = padded[1:] != padded[:-1], padded[:, 1:] != padded[:, :-1]
    if np.count_nonzero((flat[:, 1:] | flat[:, :-1]) & (upright[1:] | upright[:-1])) > MAX_CORNERS:
        raise AnnotationError(
            f"has an outline over the limit of {MAX_CORNERS:,} corners; save it at a smaller scale"
        )
    across, down = _runs(flat), _runs(upright.T)[..., ::-1]
    if not len(across):
        return shapely.MultiPolygon()
    lines = shapely.multilinestrings(shapely.linestrings(np.concatenate([across, down])))
    faces = shapely.get_parts(shapely.polygonize([shapely.node(lines)]))
    x, y = shapely.get_coordinates(shapely.point_on_surface(faces)).astype(int).T
    return shapely.multipolygons(faces[mask[y, x]])


def _runs(edges: NDArray[np.bool_]) -> NDArray:
    """Each run of True along a padded row, as [N, 2 ends, (position, row)]."""
    return np.argwhere(edges[:, 1:] != edges[:, :-1])[:, ::-1].reshape(-1, 2, 2)
