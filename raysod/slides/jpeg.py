"""JPEG decoding that refuses damaged data.

libjpeg only warns about most damage and paints the rest of the picture grey. imagecodecs hides
those warnings; simplejpeg wraps the same library and raises them.
"""

import re

import simplejpeg

from raysod.slides.pixels import Pixels

_START, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_STANDARD_AC_TABLE = bytes.fromhex("0002010303020403050504040000017d01020300")
_ZEROED = bytes(128)
_FEW_SPARE_BYTES = re.compile(r": [1-8] extraneous bytes before marker 0xd9")


def tiff_prefix(tables: bytes | None, ycbcr: bool | None) -> bytes:
    """What replaces the first two bytes of a TIFF's tile to make it a JPEG file of its own.

    TIFF keeps the shared tables and the colour space in tags; Adobe's marker carries the latter.
    """
    adobe = b"" if ycbcr is None else b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([ycbcr])
    return _START + adobe + (tables[2 : tables.rindex(_END)] if tables else b"")


def standalone(tile: bytes, prefix: bytes) -> bytes:
    if not tile.startswith(_START):
        raise ValueError("it does not start as JPEG data does")
    return prefix + tile[2:]


def decode(data: bytes, channels: int = 3, at_least: tuple[int, int] = (0, 0)) -> Pixels:
    """Pixels [H, W, channels]. With `at_least` (height, width), the decoder shrinks by up to 8."""
    # A lost disk block often decodes without complaint. Under the standard table, so many zeros
    # would mean blocks in which every coefficient is -1, which no picture gives.
    if (
        _ZEROED in data
        and _STANDARD_AC_TABLE in data
        and data.find(_ZEROED, data.rfind(_SCAN), data.rfind(_END)) >= 0
    ):
        raise ValueError("part of its JPEG data is overwritten with zeros")
    space = {1: "GRAY", 3: "RGB", 4: "CMYK"}[channels]
    options = {"min_height": at_least[0], "min_width": at_least[1]}
    try:
        return simplejpeg.decode_jpeg(data, space, **options)
    except ValueError as error:
        # Some encoders pad the end of a sound picture.
        if not _FEW_SPARE_BYTES.search(str(error)):
            raise
    return simplejpeg.decode_jpeg(data, space, strict=False, **options)
