"""Small CZI files: a file header, subblock segments, a metadata segment and a directory."""

import struct
from dataclasses import dataclass, field
from uuid import UUID

import imagecodecs
import numpy as np

COMPRESSION_CODES = {"raw": 0, "jpegxr": 4, "zstd0": 5, "zstd1": 6, "camera-specific": 100}
_PIXEL_TYPES = {("uint8", 1): 0, ("float32", 1): 2, ("uint8", 3): 3, ("uint16", 3): 4}
_FILE_HEADER_BYTES = 512
_VALID_MASK_GUID = UUID("CBE3EA67-5BFC-492B-A16A-ECE378031448")


@dataclass
class Subblock:
    pixels: np.ndarray
    """RGB or grey [H, W, S]."""
    x: int = 0
    y: int = 0
    downsample: int = 1
    indices: dict[str, int] = field(default_factory=dict)
    valid_mask: np.ndarray | None = None


def _pack_segment(name, body):
    padded = body + bytes(-len(body) % 32)
    return struct.pack("<16sqq", name, len(padded), len(body)) + padded


def _encode_pixels(pixels, compression):
    if compression == "jpegxr":
        return imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels), level=1.0)
    bgr = pixels[..., ::-1].tobytes()
    if compression.startswith("zstd"):
        return (b"\1" if compression == "zstd1" else b"") + imagecodecs.zstd_encode(bgr)
    return bgr


def _pack_valid_mask(mask):
    bits = np.packbits(mask, axis=1)
    chunk = struct.pack("<4I", *mask.shape[::-1], 0, bits.shape[1]) + bits.tobytes()
    return _VALID_MASK_GUID.bytes_le + struct.pack("<i", len(chunk)) + chunk


def _pack_entry(subblock, position, compression):
    height, width, sample_count = subblock.pixels.shape
    dimensions = [
        ("X", subblock.x, width * subblock.downsample, width),
        ("Y", subblock.y, height * subblock.downsample, height),
        *((name, index, 1, 1) for name, index in ({"C": 0, "S": 0} | subblock.indices).items()),
    ]
    pixel_type = _PIXEL_TYPES[subblock.pixels.dtype.name, sample_count]
    fields = pixel_type, position, 0, COMPRESSION_CODES[compression], subblock.downsample > 1
    return struct.pack("<2siqiiB5xi", b"DV", *fields, len(dimensions)) + b"".join(
        struct.pack("<4siifi", name.encode(), start, size, 0, stored_size)
        for name, start, size, stored_size in dimensions
    )


def write_czi(path, subblocks, compression="raw", image_xml="", size=(0, 0), mpp=(0.5, 0.5)):
    body, entries = b"", []
    for subblock in subblocks:
        entries.append(_pack_entry(subblock, 32 + _FILE_HEADER_BYTES + len(body), compression))
        data = _encode_pixels(subblock.pixels, compression)
        mask = b"" if subblock.valid_mask is None else _pack_valid_mask(subblock.valid_mask)
        header = struct.pack("<iiq", 0, len(mask), len(data)) + entries[-1]
        body += _pack_segment(b"ZISRAWSUBBLOCK", header.ljust(256, b"\0") + data + mask)
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{microns * 1e-6}</Value></Distance>'
        for axis, microns in zip("XY", mpp, strict=True)
    )
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{size[0]}</SizeX>"
        f"<SizeY>{size[1]}</SizeY>{image_xml}</Image></Information>"
        f"<Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata_position = 32 + _FILE_HEADER_BYTES + len(body)
    body += _pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    directory_position = 32 + _FILE_HEADER_BYTES + len(body)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    body += _pack_segment(b"ZISRAWDIRECTORY", directory)
    attachments_position = 32 + _FILE_HEADER_BYTES + len(body)
    body += _pack_segment(b"ZISRAWATTDIR", bytes(256))
    positions = directory_position, metadata_position, attachments_position
    header = struct.pack("<ii44xqq4xq", 1, 0, *positions)
    path.write_bytes(_pack_segment(b"ZISRAWFILE", header.ljust(_FILE_HEADER_BYTES, b"\0")) + body)
    return path
