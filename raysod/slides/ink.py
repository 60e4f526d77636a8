"""Detection of pen marks.

Hue cannot identify ink: trichrome, Alcian blue and blood have the colours of marker pens. Hue only
selects candidates. A candidate is ink if it also lacks texture at the scale of cells, because ink
lies on the coverslip and out of focus, and if it has the shape of a stroke or a dot.
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from raysod.slides.levels import Pyramid
from raysod.slides.pixels import Mask, Pixels, make_square_kernel

type TextureReader = Callable[[Mask], NDArray[np.float32]]
"""`measure_texture`, bound to one slide and one thumbnail."""

MIN_STROKE_WIDTH_UM = 80
_MAX_STROKE_WIDTH_UM, _MIN_DOT_WIDTH_UM = 3_000, 400
_MIN_STROKE_ELONGATION = 4
_MAX_INK_TEXTURE = 0.045
"""Under 0.01% of the stained area of 86 real H&E regions has less texture than this."""
_TEXTURE_MPP, _TEXTURE_WINDOW_UM, _TEXTURE_BLOCK_PX = 2, 18, 1024
_MAX_OPAQUE_INK_VALUE = 100
_GREY_DENSITY = np.log(265 / (np.arange(256, dtype=np.float32) + 10))
"""Optical density of each grey value. The offset limits the noise of nearly black pixels."""


def has_pen_hue(red: NDArray, green: NDArray, blue: NDArray) -> NDArray[np.bool_]:
    """Return where the optical densities are those of blue, green or red ink."""
    cyan = red > green + 0.25
    navy = (red > 0.9 * green) & (blue < 0.5 * green - 0.38)
    pure_green = (np.minimum(red, blue) > green + 0.08) & (red > 0.25)
    # Eosin transmits more blue than green; red ink absorbs both equally, and strongly.
    pure_red = (blue > 0.85 * green) & (blue < 1.35 * green) & (green > 3 * red + 0.65)
    return cyan | navy | pure_green | pure_red


def measure_texture(pyramid: Pyramid, downsample: float, mpp: float, region: Mask) -> NDArray:
    """Return the cell-scale variation of optical density, as a fraction of its local mean.

    `region` is a mask on a thumbnail whose pixels span `downsample` level-0 pixels and `mpp`
    microns. The result has its shape; blocks that it does not touch are not read.
    """
    zoom = max(1, min(round(mpp / _TEXTURE_MPP), int(downsample)))
    level = pyramid.select_preview(downsample / zoom)
    window = make_square_kernel(max(2, _TEXTURE_WINDOW_UM * zoom / mpp)).shape
    step = max(1, _TEXTURE_BLOCK_PX // zoom)
    texture = np.zeros(region.shape, np.float32)
    for top in range(0, region.shape[0], step):
        for left in range(0, region.shape[1], step):
            block = slice(top, top + step), slice(left, left + step)
            if not region[block].any():
                continue
            height, width = region[block].shape
            x, y = np.array([[left], [top]]) * downsample
            box = level.locate(x, y, width * downsample, height * downsample)[0]
            pixels = level.read_resized(box, width * zoom, height * zoom)
            density = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), _GREY_DENSITY)
            mean = cv2.blur(density, window)
            variation = np.abs(density - mean) / np.maximum(mean, 0.1)
            texture[block] = cv2.resize(variation, (width, height), interpolation=cv2.INTER_AREA)
    return texture


def find_pen_marks(
    image: Pixels, pen_hue: Mask, stained: Mask, mpp: float, read_texture: TextureReader
) -> Mask:
    """Return the pixels of the thumbnail `image` that coloured strokes and dots cover."""
    kernel = make_square_kernel(MIN_STROKE_WIDTH_UM / mpp)
    despeckled = cv2.medianBlur(pen_hue.view(np.uint8), 3)
    candidates = cv2.morphologyEx(despeckled, cv2.MORPH_OPEN, kernel) > 0
    marks = np.zeros_like(candidates)
    if not candidates.any():
        return marks
    # A majority vote within each window ignores the edges of a stroke, and dust on it.
    votes = np.where(read_texture(candidates) < _MAX_INK_TEXTURE, np.int8(1), np.int8(-1))
    majority = cv2.boxFilter(
        (votes * candidates).astype(np.int16), -1, kernel.shape, normalize=False
    )
    smooth = candidates & (majority > 0)
    has_other_tissue = (stained & ~_dilate(smooth, kernel)).sum() * mpp**2 > _MIN_DOT_WIDTH_UM**2
    stroke_width = 0.0
    for box, component in _iterate_components(smooth, len(kernel)):
        width = _measure_width(component)
        on_glass = _measure_glass_border(component, stained[box], kernel) > 0.5
        if component.sum() >= _MIN_STROKE_ELONGATION * width**2:
            # Mucin in a gland is smooth and elongated too, but pale.
            opaque = np.median(image[box][component], axis=0).min() < _MAX_OPAQUE_INK_VALUE
            is_ink = on_glass or opaque
        else:
            is_ink = on_glass and has_other_tissue and width * mpp >= _MIN_DOT_WIDTH_UM
        if is_ink and width * mpp <= _MAX_STROKE_WIDTH_UM:
            marks[box] |= component
            stroke_width = max(stroke_width, width)
    if not marks.any():
        return marks
    # Where a stroke continues over tissue, it has that tissue's texture and darkens it further.
    for box, component in _iterate_components(candidates & ~marks, len(kernel)):
        ink_pixels = image[box][marks[box] & _dilate(component, kernel)]
        if (
            len(ink_pixels)
            and _measure_width(component) <= 1.5 * stroke_width
            and _measure_glass_border(component, stained[box], kernel) < 0.25
            and (np.median(image[box][component], 0) < np.median(ink_pixels, 0) + 10).all()
        ):
            marks[box] |= component
    return marks


def _dilate(mask: Mask, kernel: Pixels) -> Mask:
    return cv2.dilate(mask.view(np.uint8), kernel) > 0


def _iterate_components(mask: Mask, kernel_px: int) -> Iterator[tuple[tuple[slice, slice], Mask]]:
    """Yield a padded bounding box and a mask for each component of at least 2 kernel areas."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    margin = kernel_px + 1
    for label, (left, top, width, height, area) in enumerate(stats.tolist()):
        if label and area >= 2 * kernel_px**2:
            rows = slice(max(0, top - margin), top + height + margin)
            columns = slice(max(0, left - margin), left + width + margin)
            yield (rows, columns), labels[rows, columns] == label


def _measure_width(component: Mask) -> float:
    """Return the diameter of the largest inscribed circle, in pixels."""
    padded = np.pad(component, 1).view(np.uint8)
    return 2 * float(cv2.distanceTransform(padded, cv2.DIST_L2, 5).max()) - 1


def _measure_glass_border(component: Mask, stained: Mask, kernel: Pixels) -> float:
    """Return the unstained fraction of a ring around `component`, outside its blurred edge."""
    inner = _dilate(_dilate(component, kernel), kernel)
    ring = _dilate(inner, make_square_kernel(2)) & ~inner
    return float(np.mean(~stained[ring])) if ring.any() else 0
