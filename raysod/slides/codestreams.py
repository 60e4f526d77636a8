"""What the header of a JPEG or JPEG 2000 codestream says about its colour space.

Converters often copy or re-encode tiles without updating the container's photometric tag.
"""

from dataclasses import dataclass

_BASELINE_FRAME_OF_3_COMPONENTS = b"\xff\xc0\0\x11"
_JPEG_2000_START, _CODING_STYLE = b"\xff\x4f\xff\x51", b"\xff\x52"


def infer_ycbcr_from_frame_header(data: bytes) -> bool | None:
    """Return True for a JPEG with subsampled chroma, False if its components are named R, G, B."""
    offset = data.find(_BASELINE_FRAME_OF_3_COMPONENTS, 0, 1024)
    components = data[offset + 10 : offset + 19]
    if offset < 0 or len(components) < 9:
        return None
    if components[::3] == b"RGB":
        return False
    return True if components[1] != components[4] else None


def infer_jpeg_ycbcr(data: bytes) -> bool | None:
    """Return whether a JPEG holds YCbCr by its JFIF, Adobe or frame header; None if none says."""
    header = data[: data.find(b"\xff\xda")]
    if b"JFIF\0" in header:
        return True
    if (offset := header.find(b"\xff\xee\0\x0eAdobe")) >= 0:
        return header[offset + 15] == 1
    return infer_ycbcr_from_frame_header(data)


@dataclass(frozen=True)
class Jpeg2000Header:
    has_colour_transform: bool
    """Whether the decoder itself converts the components to RGB."""
    is_subsampled: bool


def parse_jpeg_2000_header(data: bytes) -> Jpeg2000Header | None:
    """Parse a raw codestream of three components; return None for any other data."""
    if not data.startswith(_JPEG_2000_START) or data[40:42] != b"\0\3":
        return None
    offset = 2
    while data[offset : offset + 2] != _CODING_STYLE:
        if offset >= len(data):
            return None
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return Jpeg2000Header(data[offset + 8 : offset + 9] != b"\0", data[43:45] != data[46:48])
