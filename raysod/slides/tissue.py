"""Telling stained tissue from glass, shadow and ink on a thumbnail.

The test is colour against the slide's own glass, with a fixed threshold. Otsu's threshold splits
whatever it is given in two, and so loses pale tissue whenever dark tissue or ink lies beside it.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from raysod.config.tiling import Tissue
from raysod.slides.ink import MIN_STROKE_WIDTH_UM, TextureReader, find_pen_marks, has_pen_hue
from raysod.slides.pixels import Mask, Pixels, make_square_kernel

_BAND_AREA = 1 << 20
_CLEAR = 3
_WALL_CONTRAST = 4
_SQUARE = np.ones((3, 3), np.uint8)


def find_tissue(image: Pixels, mpp: float, settings: Tissue, read_texture: TextureReader) -> Mask:
    """Which pixels of a thumbnail [H, W, 3], at `mpp` microns each, are tissue."""
    table = density_table(glass_colour(image))
    strength = np.zeros(image.shape[:2], np.uint8)
    black, pen_hue, tint = np.zeros((3, *image.shape[:2]), bool)
    rows = max(1, _BAND_AREA // image.shape[1])
    for top in range(0, len(image), rows):
        band = slice(top, top + rows)
        density = [cv2.LUT(plane, table[:, n]) for n, plane in enumerate(cv2.split(image[band]))]
        darker = np.maximum.reduce(density) > settings.min_colour
        red, green, blue = (plane[darker] for plane in density)
        strength[band][darker] = _stain_strength(red, green, blue, settings.min_colour)
        black[band][darker] = _is_black(red, green, blue)
        if settings.remove_pen:
            pen_hue[band][darker] = has_pen_hue(red, green, blue)
            tint[band][darker] = (red > 0.9 * green) | (blue > 0.85 * green)
    # A very dark stain is still coloured; black ink and unscanned borders are not.
    black &= strength == 0
    # JPEG and resizing smear colour into the glass; an edge lies where most of it has faded.
    strength[strength <= cv2.dilate(strength, _SQUARE) // 4] = 0
    stroke_kernel = make_square_kernel(MIN_STROKE_WIDTH_UM / mpp)
    marks = cv2.morphologyEx(black.view(np.uint8), cv2.MORPH_OPEN, stroke_kernel) > 0
    marks |= find_pen_marks(image, pen_hue, strength >= _CLEAR, mpp, read_texture)
    marks = _add_margins(marks, tint | pen_hue | black, mpp)
    strength[marks] = 0
    tissue = _with_walls(strength, image)
    bridge = make_square_kernel(settings.max_gap_um / mpp)
    tissue |= cv2.morphologyEx(tissue.view(np.uint8), cv2.MORPH_CLOSE, bridge, borderValue=0) > 0
    return _fill_holes(tissue, settings.max_hole_um2 / mpp**2) & ~marks


def glass_colour(image: Pixels) -> NDArray[np.float32]:
    """The RGB of empty glass: the brightest flat, nearly neutral colour, or white if none."""
    step = max(1, round((image.size / 3 / _BAND_AREA) ** 0.5))
    image = np.ascontiguousarray(image[::step, ::step])
    planes = cv2.split(image)
    low, high = np.minimum.reduce(planes), np.maximum.reduce(planes)
    flat = cv2.morphologyEx(low, cv2.MORPH_GRADIENT, _SQUARE) <= 6
    # Pure white is either unscanned or overexposed glass. In the second case whatever else is
    # bright may be pale tissue, so it must be closer to neutral to pass for glass.
    white = flat & (low >= 254)
    glass = flat & ~white & (low >= 150) & (high - low <= (9 if white.mean() > 0.02 else 30))
    if glass.sum() <= 0.01 * (~white).sum():
        return np.full(3, 255, np.float32)
    brightest = np.percentile(low[glass], 90)
    colour = np.median(image[glass & (low >= brightest - 5)], axis=0).astype(np.float32)
    # A crop of pale tissue has no glass at all. Lamps and mountants tint, but not pink.
    return (
        colour if colour[0] - colour[1] < 9 or colour[2] < colour[1] else np.full_like(colour, 255)
    )


def density_table(glass: NDArray[np.float32]) -> NDArray[np.float32]:
    """The optical density [256, 3] of each value of red, green and blue, where glass has none."""
    values = np.arange(256, dtype=np.float32).clip(1)[:, None]
    return np.log(glass / values).clip(0)


def _stain_strength(red: NDArray, green: NDArray, blue: NDArray, least: float) -> NDArray:
    """Zero for what is not stained; otherwise its colour, where `least` gives _CLEAR."""
    low, high = np.minimum.reduce([red, green, blue]), np.maximum.reduce([red, green, blue])
    colour = high - low
    # Shadows, dust and black ink have a cast too, but it is slight for their darkness. Both
    # haematoxylin and eosin absorb green most, so that cast needs less to be believed.
    pink = (green == high) & (green > 1.08 * red)
    stained = colour > np.where(pink, 0.1 * high, np.maximum(least, 0.25 * high))
    return np.where(stained & (low < 2.3), np.minimum(_CLEAR * colour / least, 255), 0)


def _is_black(red: NDArray, green: NDArray, blue: NDArray) -> NDArray[np.bool_]:
    return (np.minimum(red, blue) > 1.2) & (green < 1.1 * np.minimum(red, blue))


def _add_margins(marks: Mask, tint: Mask, mpp: float) -> Mask:
    """Extend `marks` over their blurred edges: the nearby pixels in `tint`."""
    nearby = cv2.dilate(marks.view(np.uint8), make_square_kernel(2 * MIN_STROKE_WIDTH_UM / mpp + 2))
    return cv2.dilate(np.minimum(nearby, tint.view(np.uint8)), _SQUARE) > 0


def _with_walls(strength: Pixels, image: Pixels) -> Mask:
    """Clear colour, and the faintly pink lines that run out from it: the walls of fat cells."""
    clear = strength >= _CLEAR
    lines = cv2.morphologyEx(cv2.extractChannel(image, 1), cv2.MORPH_BLACKHAT, _SQUARE)
    joined = clear | ((lines >= _WALL_CONTRAST) & (strength > 0))
    labels, areas = pieces(joined)
    anchored = np.zeros(len(areas), bool)
    for row, seeds in zip(labels, clear, strict=True):
        anchored[row[seeds]] = True
    return look_up(anchored, labels)


def _fill_holes(tissue: Mask, largest: float) -> Mask:
    labels, areas = pieces(~tissue, connectivity=4)
    small = areas <= largest
    for border in (labels[0], labels[-1], labels[:, 0], labels[:, -1]):
        small[border] = False
    return tissue | look_up(small, labels)


def pieces(mask: Mask, connectivity: int = 8) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """A number for each connected piece, 0 being all that is outside them, and their areas."""
    found = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=connectivity)
    return np.asarray(found[1], np.int32), np.asarray(found[2][:, cv2.CC_STAT_AREA], np.int32)


def look_up(table: NDArray, labels: NDArray) -> NDArray:
    """`table[labels]` row by row, which spares a 64-bit copy of the labels."""
    return np.stack([table[row] for row in labels])
