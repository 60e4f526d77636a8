"""Scanners' own formats: OpenSlide says what the levels are, and reads those that we cannot."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from openslide import OpenSlide
from tifffile import COMPRESSION, TiffFile, TiffPage

from raysod.errors import SlideError
from raysod.geometry import Ints
from raysod.slides.levels import Level, Pyramid
from raysod.slides.pixels import PICTURE, Pixels
from raysod.slides.samples import convert_ycbcr_to_rgb
from raysod.slides.tiff_level import TiffLevel
from raysod.slides.tiff_pyramid import check_whole, level_scales, make_icc_reader

_DIRECT_CODECS = {COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_RGB}


@dataclass(kw_only=True, eq=False)
class OpenSlideLevel(Level):
    reader: OpenSlide
    number: int
    returns_ycbcr: bool = False
    """Whether OpenSlide returns YCbCr samples as if they were RGB."""

    def read(self, boxes: Ints) -> Iterator[Pixels]:
        # OpenSlide divides by its own downsample, whether or not that is the true scale.
        downsample = self.reader.level_downsamples[self.number]
        for left, top, right, bottom in boxes.tolist():
            corner = round(left * downsample), round(top * downsample)
            region = self.reader.read_region(corner, self.number, (right - left, bottom - top))
            samples = np.asarray(region)
            if self.returns_ycbcr:
                samples = np.dstack([convert_ycbcr_to_rgb(samples[..., :3]), samples[..., 3]])
            yield PICTURE.convert(samples)


def aperio_pyramid(tiff: TiffFile) -> Pyramid | None:
    """From the TIFF alone; None if any level needs OpenSlide."""
    pages = _tiled(tiff)
    sizes = [(page.imagewidth, page.imagelength) for page in pages]
    if (plane_count := sizes.count(sizes[0])) > 1:
        raise SlideError(f"it is a stack of {plane_count} focal planes; export one plane")
    if not all(_is_direct(page, number, "aperio") for number, page in enumerate(pages)):
        return None
    scales = level_scales(sizes, (pages[0].tilewidth, pages[0].tilelength))
    levels: list[Level] = [
        TiffLevel.of([page], scale, PICTURE)
        for page, scale in zip(pages, scales, strict=True)
        if scale
    ]
    stated = re.findall(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][+-]?\d+)?)", pages[0].description)
    mpp = float(stated[-1].replace(",", ".")) if stated else 0
    return Pyramid(
        levels,
        (mpp, mpp) if mpp else None,
        bits=pages[0].bitspersample,
        read_icc_profile=make_icc_reader(pages[0]),
    )


def scanner_pyramid(path: Path, resources: ExitStack) -> Pyramid:
    reader = resources.enter_context(OpenSlide(path))
    properties = reader.properties
    vendor = properties["openslide.vendor"]
    sizes = reader.level_dimensions
    scales: list[tuple[float, float] | None] = [(d, d) for d in reader.level_downsamples]
    if vendor in ("aperio", "dicom"):
        # For these, OpenSlide's downsamples are only the mean ratios of the sizes.
        tile = [int(properties[f"openslide.level[0].tile-{side}"]) for side in ("width", "height")]
        scales = level_scales(sizes, (tile[0], tile[1]))
    levels: list[Level | None] = [
        scale and OpenSlideLevel(width=w, height=h, scale=scale, reader=reader, number=number)
        for number, ((w, h), scale) in enumerate(zip(sizes, scales, strict=True))
    ]
    if vendor in ("aperio", "philips"):
        _read_directly(levels, resources.enter_context(TiffFile(path)), vendor)
    across, down = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
    left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    mpp = (across, down or across) if across else None
    has_icc_profile = "openslide.icc-size" in properties
    return Pyramid(
        [level for level in levels if level],
        mpp,
        offset=(left, top),
        read_icc_profile=partial(_read_icc_profile, reader) if has_icc_profile else None,
    )


def _read_icc_profile(reader: OpenSlide) -> bytes:
    return reader.read_region((0, 0), 0, (1, 1)).info["icc_profile"]


def _read_directly(levels: list[Level | None], tiff: TiffFile, vendor: str) -> None:
    """Swap in the fast reader. These vendors store each level as one page, with no overlaps."""
    if len(pages := _tiled(tiff)) != len(levels):
        return
    for number, (page, level) in enumerate(zip(pages, levels, strict=True)):
        if level and _is_direct(page, number, vendor):
            levels[number] = TiffLevel.of([page], level.scale, PICTURE)


def _tiled(tiff: TiffFile) -> list[TiffPage]:
    check_whole(tiff)
    return [page for page in (page.aspage() for page in tiff.pages) if page.is_tiled]


def _is_direct(page: TiffPage, number: int, vendor: str) -> bool:
    # Aperio sometimes loses a reduced tile, which OpenSlide redraws from the level above.
    redrawn = vendor == "aperio" and number > 0 and 0 in page.databytecounts
    return page.compression in _DIRECT_CODECS and not redrawn
