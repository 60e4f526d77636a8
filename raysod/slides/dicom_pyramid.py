"""DICOM slides. OpenSlide reads the frames; this module checks what OpenSlide takes on trust."""

import math
import mmap
import re
import struct
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tifffile import TiffFile

from raysod.errors import SlideError
from raysod.slides import codestreams
from raysod.slides.levels import Pyramid
from raysod.slides.members import slide_files
from raysod.slides.pixels import PICTURE
from raysod.slides.scanner_pyramid import OpenSlideLevel, scanner_pyramid
from raysod.slides.tiff_pyramid import TIFF_MAGIC, tiff_pyramid

_PER_FRAME_GROUPS_TAG = 0x52009230
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\x00O[BW]\0\0")
_FRAME_POSITION = re.compile(rb"\x48\0\x1e\x02SL\x04\0(.{4})\x48\0\x1f\x02SL\x04\0(.{4})", re.S)
_FRAME_PREFIX_BYTES = 65_536


@dataclass(frozen=True)
class _Instance:
    header: Any
    frame_positions: np.ndarray
    """The zero-based x and y [N, 2] of the frames, where the file lists them."""
    first_frame: bytes
    """The start of the first compressed frame; empty for uncompressed frames."""


def open_dicom_pyramid(path: Path, resources: ExitStack) -> Pyramid:
    """Open the series that the file `path` belongs to."""
    paths = slide_files(path)
    instances_by_size = defaultdict(list)
    for instance in map(_read_instance, paths):
        header = instance.header
        if "VOLUME" in header.get("ImageType", ()):
            size = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
            instances_by_size[size].append(instance)
    for instances in instances_by_size.values():
        _check_frame_layout(instances)
    entry_path = path
    if path.suffix in (".tif", ".tiff"):
        # OpenSlide does not treat a file with these suffixes as DICOM.
        link_directory = Path(resources.enter_context(TemporaryDirectory(prefix="raysod-")))
        for index, member in enumerate(paths):
            (entry_path := link_directory / f"{index}.dcm").symlink_to(member.absolute())
    pyramid = scanner_pyramid(entry_path, resources)
    for level in pyramid.levels:
        assert isinstance(level, OpenSlideLevel)
        level.returns_ycbcr = _is_left_as_ycbcr(instances_by_size[level.width, level.height][0])
    return _add_tiff_levels(pyramid, path, resources) if len(pyramid.levels) == 1 else pyramid


def _read_instance(path: Path) -> _Instance:
    from pydicom.filereader import read_partial

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # pydicom builds a dataset for each frame's functional groups, and a level has up to a
        # million frames. Only two elements of each are needed, so they are found by their tags.
        header = read_partial(file, stop_when=lambda tag, *_: tag >= _PER_FRAME_GROUPS_TAG)
        if not (match := _PIXEL_DATA.search(data, file.tell())):
            raise SlideError(f"{path.name} is truncated, or has no explicit-VR PixelData element")
        positions = _FRAME_POSITION.findall(data, file.tell(), match.start())
        length, _, table_length = struct.unpack_from("<III", data, match.end())
        frame_offset = match.end() + 12 + table_length + 8
        is_compressed = length == 0xFFFFFFFF
        return _Instance(
            header,
            np.frombuffer(b"".join(map(b"".join, positions)), "<i4").reshape(-1, 2) - 1,
            data[frame_offset : frame_offset + _FRAME_PREFIX_BYTES] if is_compressed else b"",
        )


def _check_frame_layout(level_instances: list[_Instance]) -> None:
    """Require one frame at most for each cell of the level's tile grid."""
    # A duplicated file has the same UID, and OpenSlide ignores it.
    instances = {i.header.SOPInstanceUID: i for i in level_instances}.values()
    header = level_instances[0].header
    for keyword in ("TotalPixelMatrixFocalPlanes", "NumberOfOpticalPaths"):
        if (count := header.get(keyword) or 1) > 1:
            raise SlideError(f"it has {keyword}={count}; export one brightfield plane as RGB")
    width, height = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
    cell_count = math.ceil(width / header.Columns) * math.ceil(height / header.Rows)
    frame_count = sum(int(instance.header.get("NumberOfFrames", 1)) for instance in instances)
    positions = np.concatenate([instance.frame_positions for instance in instances])
    description = f"its level of {width:,} × {height:,} pixels has {frame_count:,} frames"
    if (positions % (header.Columns, header.Rows)).any():
        raise SlideError(f"{description} whose positions are not on a grid; export it TILED_FULL")
    if frame_count > cell_count or len(np.unique(positions, axis=0)) < len(positions):
        raise SlideError(
            f"{description} that overlap, so it has several focal planes or optical paths; "
            "export one brightfield plane as RGB"
        )
    if frame_count < cell_count and not len(positions):
        raise SlideError(f"{description} instead of {cell_count:,}; a file may be missing")


def _is_left_as_ycbcr(instance: _Instance) -> bool:
    """Return whether OpenSlide returns this level's YCbCr samples without converting them."""
    photometric = instance.header.PhotometricInterpretation
    if jpeg_2000 := codestreams.parse_jpeg_2000_header(instance.first_frame):
        is_ycbcr = photometric.startswith("YBR") or jpeg_2000.is_subsampled
        return is_ycbcr and not jpeg_2000.has_colour_transform
    if not instance.first_frame.startswith(b"\xff\xd8"):
        return False
    codestream_is_ycbcr = codestreams.infer_jpeg_ycbcr(instance.first_frame)
    if photometric != "RGB" and codestream_is_ycbcr is False:
        raise SlideError(
            f"its colours are ambiguous: PhotometricInterpretation is {photometric}, but its JPEG "
            "frames declare RGB; convert it again from the scanner's file"
        )
    return photometric == "RGB" and bool(codestream_is_ycbcr)


def _add_tiff_levels(pyramid: Pyramid, path: Path, resources: ExitStack) -> Pyramid:
    """Add the reduced levels that a file which is also a TIFF stores outside its DICOM dataset."""
    with path.open("rb") as file:
        if file.read(4) not in TIFF_MAGIC:
            return pyramid
    tiff = resources.enter_context(TiffFile(path))
    if len(tiff.pages) < 2 and not (tiff.pages and tiff.pages.first.subifds):
        return pyramid
    base, *reduced = tiff_pyramid(tiff, PICTURE).levels
    if (base.width, base.height) != (pyramid.levels[0].width, pyramid.levels[0].height):
        raise SlideError(
            f"its TIFF image of {base.width:,} × {base.height:,} pixels differs in size from its "
            "DICOM image; convert it again from the scanner's file"
        )
    return replace(pyramid, levels=[*pyramid.levels, *reduced])
