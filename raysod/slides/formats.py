"""Choosing a reader by what a file holds, whatever it is called."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from openslide import OpenSlide
from tifffile import TiffFile

from raysod.errors import SlideError
from raysod.slides.dicom_pyramid import open_dicom_pyramid
from raysod.slides.flat_pyramid import flat_pyramid
from raysod.slides.levels import Pyramid
from raysod.slides.members import (
    HEADER_BYTES,
    dicom_entry,
    has_dicom_slide_header,
    is_zarr_directory,
    mirax_folder,
    slide_files,
)
from raysod.slides.pixels import MASK, PICTURE, Rendering
from raysod.slides.scanner_pyramid import aperio_pyramid, scanner_pyramid
from raysod.slides.tiff_pyramid import TIFF_MAGIC, tiff_pyramid
from raysod.storage.cache import copied
from raysod.storage.paths import is_remote, opened, source

_FLAT_MAGIC = (b"\x89PNG", b"\xff\xd8\xff")
_ZIPPED_ZARR = (".ozx", ".zarr.zip")
_SCANNER_TAGS = (271, 700, 65000, 65420)
"""Make, XMP, and ARGOS's and Hamamatsu's own: OpenSlide may know such a TIFF by them."""


def open_pyramid(path: Path, resources: ExitStack, rendering: Rendering = PICTURE) -> Pyramid:
    """Read the headers. Whatever has to stay open is left in `resources`."""
    header = b""
    if not (is_directory := path.is_dir()):
        with opened(path) as file:
            header = file.read(HEADER_BYTES)
    _reject_proprietary_format(path, header)
    if rendering is MASK and not header.startswith(TIFF_MAGIC + _FLAT_MAGIC):
        raise SlideError("a mask must be a PNG or TIFF file")
    # czifile and zarr are imported on first use, which keeps them out of every worker's start-up.
    if header.startswith(b"ZISRAWFILE"):
        from raysod.slides.czi_pyramid import open_czi_pyramid

        return open_czi_pyramid(path, resources)
    # A DICOM file may also be a TIFF, which then shows only that file's level of the series.
    is_dicom = rendering is PICTURE and has_dicom_slide_header(header)
    # tifffile cannot walk the pages of an NDPI over 4 GB unless it is told what it is.
    ranged = header.startswith(TIFF_MAGIC) and not is_dicom and path.suffix.lower() != ".ndpi"
    if ranged and (pyramid := _by_range(path, resources, rendering)):
        return pyramid
    if is_remote(path):
        copy = resources.enter_context(copied(path.parent, slide_files(path))) / path.name
        return replace(open_pyramid(copy, resources, rendering), copied=True)
    if is_zarr_directory(path) if is_directory else path.name.lower().endswith(_ZIPPED_ZARR):
        from raysod.slides.zarr_pyramid import open_zarr_pyramid

        return open_zarr_pyramid(path, resources)
    if is_dicom or is_directory:
        return open_dicom_pyramid(dicom_entry(path) if is_directory else path, resources)
    # OpenSlide reads a generic TIFF too, but sees only the first level of an OME-TIFF.
    if rendering is PICTURE and OpenSlide.detect_format(path) not in (None, "generic-tiff"):
        return scanner_pyramid(path, resources)
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"OpenSlide does not recognise it and {mirax_folder(path)} as MIRAX")
    if header.startswith(TIFF_MAGIC):
        return _unbranded(resources.enter_context(TiffFile(path)), rendering)
    if header.startswith(_FLAT_MAGIC):
        return flat_pyramid(path, header.startswith(b"\x89PNG"), rendering)
    if header[128:132] == b"DICM":
        raise SlideError("its DICOM SOP class is not VL Whole Slide Microscopy Image")
    raise SlideError("it is not a TIFF, a PNG, a JPEG, a CZI or a slide that OpenSlide knows")


def _reject_proprietary_format(path: Path, header: bytes) -> None:
    suffix = path.suffix.lower()
    # A VSI file is a valid TIFF, but holds only previews; the slide is in ETS files beside it.
    if suffix in (".vsi", ".ets") or header.startswith(b"SIS\0"):
        raise SlideError(
            "Olympus VSI is not supported; convert the .vsi file to OME-Zarr with bioformats2raw, "
            "or export it as OME-TIFF from QuPath"
        )
    is_philips_xml = header.lstrip().startswith(b"<") and b"DPUfsImport" in header
    if suffix in (".isyntax", ".i2syntax") or is_philips_xml:
        raise SlideError(
            "Philips iSyntax is not supported; convert it to OME-TIFF with isyntax2raw and "
            "raw2ometiff, or to DICOM with wsidicomizer"
        )


def _by_range(path: Path, resources: ExitStack, rendering: Rendering) -> Pyramid | None:
    """Aperio's and plain TIFFs need no OpenSlide, and so no whole file on this machine."""
    with ExitStack() as own:
        tiff = own.enter_context(TiffFile(own.enter_context(source(path, scattered=True))))
        if not tiff.pages:
            return None
        first = tiff.pages.first
        if rendering is PICTURE and first.is_tiled and first.description.startswith("Aperio"):
            pyramid = aperio_pyramid(tiff)
        elif first.is_scn or first.software.startswith(("Philips", "MedScan")):
            pyramid = None
        else:
            plain = not any(tag in first.tags for tag in _SCANNER_TAGS)
            pyramid = _unbranded(tiff, rendering) if plain else None
        if pyramid:
            resources.enter_context(own.pop_all())
        return pyramid


def _unbranded(tiff: TiffFile, rendering: Rendering) -> Pyramid:
    pyramid = tiff_pyramid(tiff, rendering)
    if tiff.is_ndpi or tiff.is_scn or tiff.is_bif:
        # Their pages overlap or are offset, so reading them as plain TIFF would misplace tiles.
        raise SlideError("it is a scanner's TIFF that OpenSlide does not accept; it may be damaged")
    return pyramid
