"""Zeiss CZI: a mosaic of subblocks at stage positions, which czifile decodes."""

import struct
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from czifile import CziDirectoryEntryDV, CziFile, CziSegment, CziSubBlockSegmentData
from defusedxml import ElementTree
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.geometry import Ints
from raysod.slides.grid_level import check_block_size, intersect_spans
from raysod.slides.levels import Level, Pyramid
from raysod.slides.pixels import PICTURE, Pixels, resize
from raysod.slides.samples import SampleFormat, check_data_type
from raysod.storage.paths import source

_CACHE_BYTES = 256 << 20
_DIMENSION_NAMES = {"Z": "focal planes", "T": "time points", "C": "channels"}
_MAX_SUPPORTED_COMPRESSION, _MAX_DIMENSION_COUNT = 7, 32
_ZEN_DOWNSAMPLES = [base**exponent for base in (2, 3) for exponent in range(12)]

type _Subblock = tuple[Pixels, NDArray[np.bool_] | None]
"""RGB at a level's resolution, and which of its pixels are valid if not all are."""


@dataclass(kw_only=True, eq=False)
class CziLevel(Level):
    czi: CziFile
    entries: list[CziDirectoryEntryDV]
    """In drawing order: a later subblock covers an earlier one."""
    origin: Ints
    """The stage position of level-0 pixel (0, 0)."""
    sample_format: SampleFormat

    @cached_property
    def _boxes(self) -> Ints:
        """The left, top, right and bottom [N, 4] of each subblock in this level's pixels."""
        boxes = np.rint((_get_boxes(self.entries) - np.tile(self.origin, 2)) / self.scale[0])
        for box, entry in zip(boxes, self.entries, strict=True):
            if _get_downsample(entry) == self.scale[0]:
                box[2:] = box[:2] + _get_xy(entry, entry.stored_shape)
        return boxes.astype(np.int64)

    def read(self, boxes: Ints) -> Iterator[Pixels]:
        decoded: OrderedDict[int, _Subblock] = OrderedDict()
        starts, stops = self._boxes[:, :2], self._boxes[:, 2:]
        for box in boxes:
            left, top, right, bottom = box.tolist()
            image = np.full((bottom - top, right - left, 3), PICTURE.blank, np.uint8)
            overlaps = np.maximum(starts, box[:2]) < np.minimum(stops, box[2:])
            for index in np.flatnonzero(overlaps.all(axis=1)).tolist():
                if index not in decoded:
                    decoded[index] = self._read_subblock(index)
                decoded.move_to_end(index)
                pixels, valid = decoded[index]
                while len(decoded) > max(1, _CACHE_BYTES // pixels.nbytes):
                    decoded.popitem(last=False)
                x, y = starts[index].tolist()
                rows, source_rows = intersect_spans(top, bottom, y, pixels.shape[0])
                columns, source_columns = intersect_spans(left, right, x, pixels.shape[1])
                where = True if valid is None else valid[source_rows, source_columns, None]
                np.copyto(image[rows, columns], pixels[source_rows, source_columns], where=where)
            yield image

    def _read_subblock(self, index: int) -> _Subblock:
        entry = self.entries[index]
        try:
            segment = entry.read_segment_data(self.czi)
            if not isinstance(segment, CziSubBlockSegmentData):
                raise ValueError("the directory lists a deleted subblock")
            samples, valid = segment.data(), segment.mask()
            width, height = _get_xy(entry, samples.shape)
            # ZEN rounds the size of a reduced subblock either way.
            if np.abs(np.subtract((width, height), _get_xy(entry, entry.stored_shape))).max() > 1:
                raise ValueError("it is not of the size that the file declares")
            axes = [entry.dims.index(name) for name in "YXS"]
            samples = np.moveaxis(samples, axes, (-3, -2, -1)).reshape(height, width, -1)
        except (ValueError, RuntimeError) as error:
            x, y = _get_xy(entry, entry.start) - self.origin
            raise SlideError(f"the subblock at x={x}, y={y} is corrupt: {error}") from error
        # The fourth sample of Bgra32 is padding.
        pixels = PICTURE.convert(self.sample_format.normalize_samples(samples[..., :3]))
        width, height = (self._boxes[index, 2:] - self._boxes[index, :2]).tolist()
        if valid is not None:
            valid = resize(valid * np.uint8(255), width, height) == 255
        return resize(pixels, width, height), valid


def open_czi_pyramid(path: Path, resources: ExitStack) -> Pyramid:
    """Open all scenes as one slide, with the origin at the corner of their bounding box."""
    czi = resources.enter_context(CziFile(resources.enter_context(source(path, scattered=True))))
    _check_complete(czi, path.stat().st_size)
    entries = sorted(czi.subblock_directory, key=lambda e: (e.scene_index, e.mosaic_index))
    metadata = ElementTree.fromstring(czi.metadata() or "<ImageDocument/>")
    scenes: dict[int, dict[int, list[CziDirectoryEntryDV]]] = defaultdict(dict)
    for entry in entries:
        scenes[entry.scene_index].setdefault(_get_downsample(entry), []).append(entry)
    base_entries = [entry for scene in scenes.values() for entry in scene.get(1, ())]
    if not base_entries:
        raise SlideError("it has no subblock at full resolution")
    _check_single_plane(entries)
    _check_pixel_format(entries, metadata)
    boxes = _get_boxes(base_entries)
    origin = boxes[:, :2].min(axis=0)
    width, height = (boxes[:, 2:].max(axis=0) - origin).tolist()
    bit_count = metadata.findtext("Metadata/Information/Image/ComponentBitCount")
    sample_format = SampleFormat(significant_bits=int(bit_count) if bit_count else None)
    levels: list[Level] = [
        CziLevel(
            width=max(1, width // downsample),
            height=max(1, height // downsample),
            scale=(downsample, downsample),
            czi=czi,
            entries=[e for scene in scenes.values() for e in _select_entries(scene, downsample)],
            origin=origin,
            sample_format=sample_format,
        )
        for downsample in sorted({d for scene in scenes.values() for d in scene})
    ]
    # The values are in metres, whatever DefaultUnitFormat says.
    x, y = (
        1e6 * float(metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{a}']/Value") or 0)
        for a in "XY"
    )
    return Pyramid(levels, (x, y or x) if x else None, bits=8 * entries[0].dtype.itemsize)


def _select_entries(
    scene: dict[int, list[CziDirectoryEntryDV]], downsample: int
) -> list[CziDirectoryEntryDV]:
    """Return the scene's coarsest layer that is fine enough and covers all of the scene.

    A small scene has fewer pyramid layers than a large one.
    """
    if 1 not in scene:
        return scene.get(downsample, [])
    boxes = _get_boxes(scene[1])
    centres = (boxes[:, :2] + boxes[:, 2:]) // 2
    for candidate in sorted((d for d in scene if 1 < d <= downsample), reverse=True):
        covered = np.zeros(len(centres), bool)
        for box in _get_boxes(scene[candidate]):
            covered |= ((box[:2] <= centres) & (centres < box[2:])).all(axis=1)
        if covered.all():
            return scene[candidate]
    return scene[1]


def _get_xy(entry: CziDirectoryEntryDV, values: Sequence[int]) -> tuple[int, int]:
    return values[entry.dims.index("X")], values[entry.dims.index("Y")]


def _get_boxes(entries: Sequence[CziDirectoryEntryDV]) -> Ints:
    return np.array([(*_get_xy(e, e.start), *_get_xy(e, e.stop)) for e in entries], np.int64)


def _get_downsample(entry: CziDirectoryEntryDV) -> int:
    return _infer_downsample(_get_xy(entry, entry.shape), _get_xy(entry, entry.stored_shape))


@cache
def _infer_downsample(size: tuple[int, int], stored_size: tuple[int, int]) -> int:
    """Allow for the rounding of `stored_size`, which distorts the ratio of a small subblock."""
    for downsample in _ZEN_DOWNSAMPLES:
        if np.abs(np.divide(size, downsample) - stored_size).max() < 1:
            return downsample
    return max(1, round(max(size) / max(stored_size)))


def _check_complete(czi: CziFile, file_size: int) -> None:
    """czifile would otherwise recover the subblocks that are left, without an error."""
    header = czi.header
    if header.update_pending:
        raise SlideError("it is incomplete: its header has UpdatePending set")
    if max(header.directory_position, header.metadata_position) + 32 > file_size:
        raise SlideError(f"it is truncated: its directory is past its {file_size:,} bytes")
    directory = CziSegment(czi, header.directory_position)
    if directory.sid != "ZISRAWDIRECTORY":
        raise SlideError("it is damaged: it has no subblock directory")
    if directory.data_offset + directory.used_size > file_size:
        raise SlideError(f"it is truncated: its directory ends past its {file_size:,} bytes")
    czi.filehandle.seek(directory.data_offset)
    _check_dimension_counts(czi.filehandle.read(directory.used_size))
    if header.file_part or any(entry.file_part for entry in czi.subblock_directory):
        raise SlideError("it is a CZI in several parts; save it from ZEN as a single file")


def _check_dimension_counts(directory: bytes) -> None:
    """czifile allocates by each entry's DimensionCount, so a damaged one exhausts the memory."""
    offset = 128
    for _ in range(struct.unpack_from("<i", directory)[0]):
        (count,) = struct.unpack_from("<28xi", directory, offset)
        if not 2 <= count <= _MAX_DIMENSION_COUNT:
            raise SlideError(f"it is damaged: a subblock declares {count:,} dimensions")
        offset += 32 + 20 * count


def _check_single_plane(entries: Sequence[CziDirectoryEntryDV]) -> None:
    spans = defaultdict(set)
    for dimensions, starts, stops in ((e.dims, e.start, e.stop) for e in entries):
        for dimension, start, stop in zip(dimensions, starts, stops, strict=True):
            # S is czifile's name for the samples of a pixel; B numbers the acquisition blocks.
            if dimension not in "XYSB":
                spans[dimension].add((start, stop))
    for dimension, dimension_spans in spans.items():
        if (count := sum(stop - start for start, stop in dimension_spans)) > 1:
            raise SlideError(
                f"it has {count} {_DIMENSION_NAMES.get(dimension, 'planes')} (dimension "
                f"{dimension}); export one brightfield plane, as with ZEN's Create Image Subset"
            )


def _check_pixel_format(entries: Sequence[CziDirectoryEntryDV], metadata: Element) -> None:
    if len(pixel_types := {entry.pixel_type.name for entry in entries}) > 1:
        raise SlideError(f"it mixes the pixel types {sorted(pixel_types)}; save it as Bgr24")
    check_data_type(entries[0].dtype)
    for entry in entries:
        check_block_size(*_get_xy(entry, entry.stored_shape)[::-1])
        if entry.compression > _MAX_SUPPORTED_COMPRESSION:
            raise SlideError(
                f"its compression {entry.compression.name} is specific to a camera or system; "
                "save it from ZEN with JPEG XR or zstd"
            )
    if entries[0].pixel_type.samples == 1:
        for element in metadata.iterfind("Metadata/Information/Image/Dimensions/Channels/*/*"):
            if "fluorescence" in (element.text or "").lower():
                raise SlideError(f"it is a fluorescence image: {element.tag} is {element.text}")
