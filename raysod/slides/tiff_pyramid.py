"""Finding the levels of a TIFF or OME-TIFF, their true scales, and the pixel size."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage, TiffPages

from raysod.errors import SlideError
from raysod.slides import ome
from raysod.slides.levels import Pyramid
from raysod.slides.ome_tiff import TiffImage, find_ome_image
from raysod.slides.pixels import MASK, Rendering
from raysod.slides.tiff_level import Pages, TiffLevel, layout

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ICC_PROFILE_TAG = 34675
_MICRONS_IN_RESUNIT = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1_000,
    RESUNIT.MICROMETER: 1,
}


def tiff_pyramid(tiff: TiffFile, rendering: Rendering) -> Pyramid:
    check_whole(tiff)
    image = find_ome_image(tiff, rendering is MASK) or TiffImage(_plain_levels(tiff))
    base = layout(image.levels[0][0])
    scales = level_scales(
        [_size(layout(pages[0])) for pages in image.levels],
        (base.tilewidth, base.tilelength),
    )
    levels = [
        TiffLevel.of(pages, scale, rendering, image.rgb_order, image.significant_bits)
        for pages, scale in zip(image.levels, scales, strict=True)
        if scale
    ]
    if levels[0].detect_untagged_ycbcr():
        # libvips 8.14 converts each reduced level once more than the one before; skip those.
        usable = [levels[0], *(level for level in levels[1:] if level.detect_untagged_ycbcr())]
        levels = [replace(level, is_ycbcr=True) for level in usable]
    if levels[0].has_unused_alpha:
        # A writer that took the padding for transparency has left its reduced levels empty.
        levels = [level for level in levels if level.has_unused_alpha]
    return Pyramid(
        [*levels],
        image.mpp or _tagged_mpp(tiff, base),
        mpp_from_dpi=image.mpp is None,
        bits=base.bitspersample,
        read_icc_profile=make_icc_reader(base),
    )


def make_icc_reader(page: TiffPage) -> Callable[[], bytes] | None:
    """Return None if `page` has no ICC profile. A profile can be megabytes, so it is read late."""
    tag = page.tags.get(_ICC_PROFILE_TAG)
    return (lambda: bytes(tag.value)) if tag is not None and tag.count else None


def check_whole(tiff: TiffFile) -> None:
    """Refuse a file that was cut short, even if its first levels would still read."""
    file = tiff.filehandle
    if not len(tiff.pages):
        raise SlideError("it is truncated or damaged: it holds no image")
    for page in tiff.pages:
        if np.add(page.dataoffsets, page.databytecounts).max(initial=0) > file.size:
            raise SlideError(f"it is truncated: its tiles run past its {file.size:,} bytes")
    file.seek(tiff.pages.next_page_offset or 0)
    (following,) = struct.unpack(tiff.tiff.offsetformat, file.read(tiff.tiff.offsetsize))
    if following >= file.size:
        raise SlideError(f"it is truncated: a level starts past its {file.size:,} bytes")


def level_scales(
    sizes: Sequence[tuple[int, int]], tile: tuple[int, int]
) -> list[tuple[float, float] | None]:
    """Each level's scale across and down, or None where the sizes cannot tell it.

    The ratio of two sizes is the scale only if the level was resized to fit. Scanners reduce by a
    whole number and then round the size, or pad it to whole tiles: that reads as 1.995 and is 2.
    """
    full = np.array(sizes[0])
    whole = [round(full.max() / size[full.argmax()]) for size in sizes]
    rounded = [(abs(full / k - size) < 1).all() for k, size in zip(whole, sizes, strict=True)]
    if all(tile) and not all(rounded):
        powers = [(1 << n, np.ceil(full / (1 << n) / tile) * tile) for n in range(1, 20)]
        fits = [[k for k, padded in powers if (padded == size).all()] for size in sizes[1:]]
        if all(fits):
            return [(1, 1), *((ks[0], ks[0]) if len(ks) == 1 else None for ks in fits)]
    scales: list[tuple[float, float] | None] = []
    for k, exact, size in zip(whole, rounded, sizes, strict=True):
        across, down = (k, k) if exact else (full / size).tolist()
        # Resizing keeps the shape to within rounding, and hardly ever lands on whole tiles.
        same_shape = abs(across / down - 1) < 1 / size[0] + 1 / size[1]
        resized = same_shape and not (all(tile) and not np.mod(size, tile).any())
        scales.append((across, down) if exact or resized else None)
    return scales


def _size(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _plain_levels(tiff: TiffFile) -> list[Pages]:
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not page.is_mask]
    base = max(pages, key=_area)
    ome.select_main_image(
        [ome.ImageExtent(*_size(p)) for p in pages if p is base or not p.is_reduced]
    )
    # ImageJ writes one page for a whole stack of over 4 GB.
    if (plane_count := (tiff.imagej_metadata or {}).get("images", 1)) > 1:
        raise SlideError(f"it is an ImageJ stack of {plane_count} planes; save one plane as RGB")
    reduced = [page for page in pages if page.is_reduced and page.is_tiled == base.is_tiled]
    if base.subifds:
        reduced += [page.aspage() for page in TiffPages(base)]
    smaller = [
        page for page in reduced if _area(page) < _area(base) and page.shaped[-1] == base.shaped[-1]
    ]
    return [[page] for page in [base, *sorted(smaller, key=_area, reverse=True)]]


def _tagged_mpp(tiff: TiffFile, page: TiffPage) -> tuple[float, float] | None:
    unit: float = _MICRONS_IN_RESUNIT.get(RESUNIT(page.resolutionunit), 0)
    if tiff.is_imagej:
        name = (tiff.imagej_metadata or {}).get("unit", "").replace("\\u00B5", "µ")
        unit = ome.MICRONS_PER_UNIT.get(name, unit)
    across, down = (page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY")
    if not (unit and all(across) and all(down)):
        return None
    return unit * across[1] / across[0], unit * down[1] / down[0]
