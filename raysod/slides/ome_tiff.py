"""Which pages of an OME-TIFF are the slide, and what its OME-XML says about them."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from defusedxml import ElementTree
from tifffile import PHOTOMETRIC, TiffFile, TiffPages

from raysod.errors import SlideError
from raysod.slides import ome
from raysod.slides.tiff_level import Pages, layout


@dataclass(frozen=True)
class TiffImage:
    levels: list[Pages]
    mpp: tuple[float, float] | None = None
    rgb_order: tuple[int, ...] | None = None
    significant_bits: int | None = None


def find_ome_image(tiff: TiffFile, is_mask: bool) -> TiffImage | None:
    """Return None if the file has no OME-XML that describes an image."""
    # Parsed here first, so that XML entities are refused before tifffile can expand them.
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image") if tiff.is_ome else []
    if not images:
        return None
    extents = [_parse_extent(image) for image in images]
    index = ome.select_main_image(extents)
    pixels, extent = images[index].find("{*}Pixels"), extents[index]
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "ZTC"}
    if sizes["Z"] * sizes["T"] > 1:
        raise SlideError(
            f"it is a stack with SizeZ={sizes['Z']} and SizeT={sizes['T']}; save one plane as RGB"
        )
    levels = _find_levels(tiff, extent, has_page_map=pixels.find("{*}TiffData") is not None)
    page = layout(levels[0][0])
    plane_count = len(levels[0])
    if plane_count > 1 and (not plane_count == sizes["C"] == 3 or page.samplesperpixel > 1):
        raise SlideError(
            f"it has {plane_count} planes with SizeC={sizes['C']}, so it is a stack or a "
            "fluorescence image; save one brightfield plane as RGB"
        )
    if plane_count * page.samplesperpixel < sizes["C"] or any(
        len(pages) != plane_count for pages in levels
    ):
        raise SlideError("its planes are missing or in other files; save it as one OME-TIFF")
    if is_mask:
        return TiffImage(levels)
    is_grey = page.photometric == PHOTOMETRIC.MINISBLACK
    order = _find_channel_order(pixels, is_grey, plane_count * page.samplesperpixel)
    return TiffImage(levels, extent.mpp, order, int(pixels.get("SignificantBits", 0)) or None)


def _parse_extent(image: Element) -> ome.ImageExtent:
    pixels = image.find("{*}Pixels")
    if pixels is None:
        raise SlideError("its OME-XML has an Image without Pixels")
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * ome.MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    width, height = int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])
    return ome.ImageExtent(width, height, (x, y or x) if x else None, image.get("Name", ""))


def _find_levels(tiff: TiffFile, extent: ome.ImageExtent, has_page_map: bool) -> list[Pages]:
    def has_extent(pages: Pages) -> bool:
        page = layout(pages[0])
        return (page.imagewidth, page.imagelength) == (extent.width, extent.height)

    levels: list[Pages] = []
    if has_page_map:
        for series in tiff.series:
            if series.kind == "ome" and has_extent([series.keyframe]):
                levels = [[p for p in level if p and p.parent is tiff] for level in series.levels]
    if not levels:
        # Without <TiffData>, as libvips writes it, the planes are the pages in file order.
        planes = [page.aspage() for page in tiff.pages if has_extent([page.aspage()])]
        pyramids = [[page, *(TiffPages(page) if page.subifds else ())] for page in planes]
        levels = [list(pages) for pages in zip(*pyramids, strict=False)]
    if not levels or not levels[0]:
        raise SlideError(
            f"its OME-XML declares SizeX={extent.width} and SizeY={extent.height}, but the file "
            "has no such page; save it as one OME-TIFF"
        )
    return levels


def _find_channel_order(pixels: Element, is_grey: bool, count: int) -> tuple[int, ...] | None:
    """`is_grey` means that the TIFF tags do not say which colour each of `count` samples is."""
    elements = pixels.findall("{*}Channel")
    channels = [
        # OME stores a colour as RGBA in a signed 32-bit integer.
        ome.Channel(e.get("Name", ""), int(e.attrib["Color"]) >> 8 & 0xFFFFFF)
        if "Color" in e.attrib
        else ome.Channel(e.get("Name", ""))
        for e in elements
    ]
    if not is_grey:
        return ome.find_named_order(channels) if count >= 3 else None
    for element in elements:
        for key, value in element.attrib.items():
            if re.search("Fluor|Wavelength", key) or "fluorescence" in value.lower():
                raise SlideError(
                    f"it is a fluorescence image: a channel has {key}={value!r}; "
                    "save a brightfield image as RGB"
                )
    if count != 3 or len(channels) < 2:
        return None
    return ome.find_rgb_order(channels)
