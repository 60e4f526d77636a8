"""What an image file can contain is read, refused by name, or without effect."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image

from raysod.cohort import read_annotation
from raysod.config.annotations import AnnotationSettings
from raysod.errors import InputError

LABELS = np.zeros((16, 32), dtype=np.uint8)
LABELS[2:6, 8:24] = 1
WHITE, BLANK = LABELS * 255, LABELS * 0
LESION = shapely.box(80, 20, 240, 60)
RED_ON_WHITE = [255, 255, 255, 200, 0, 0]


def read_mask(path, mask_values=None):
    return read_annotation(path, AnnotationSettings(mask_values=mask_values), size=(320, 160))


def write_image(path, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    image.convert(mode or image.mode).save(path, **options)


def write_indexed(path, palette, **options):
    image = Image.fromarray(LABELS)
    image.putpalette(palette)
    image.save(path, **options)


def write_gray_png(path, bit_depth, pixels=LABELS, interlace=False):
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    scanlines = b""
    for top, left, y_step, x_step in [*adam7, (1, 0, 2, 1)] if interlace else [(0, 0, 1, 1)]:
        samples = pixels[top::y_step, left::x_step, None]
        bits = np.unpackbits(samples, axis=2)[..., -bit_depth:].reshape(len(samples), -1)
        scanlines += np.pad(np.packbits(bits, axis=1), [(0, 0), (1, 0)]).tobytes()
    header = struct.pack(">IIBBBBB", 32, 16, bit_depth, 0, 0, 0, interlace)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_png16(path, *channels):
    path.write_bytes(imagecodecs.png_encode(np.dstack(channels).astype(np.uint16)))


def write_tiff(path, *pages, **options):
    with tifffile.TiffWriter(path) as tiff:
        for page in pages:
            tiff.write(page, **options)


def write_rotated(path):
    exif = Image.Exif()
    exif[274] = 3
    write_image(path, LABELS, exif=exif)


def write_frames(path):
    write_image(path, BLANK, save_all=True, append_images=[Image.fromarray(WHITE)])


def write_corrupt_png(path):
    write_image(path, LABELS)
    data = bytearray(path.read_bytes())
    data[-13] ^= 1  # The checksum of the pixel data.
    path.write_bytes(data)


def write_tiff_without_strips(path):
    write_tiff(path, LABELS, rowsperstrip=2, compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("StripOffsets", "StripByteCounts"):
            tag = tiff.pages[0].tags[name]
            tag.overwrite(tag.value[:2])


@pytest.mark.parametrize("suffix", ["png", "tif", "gif", "bmp"])
@pytest.mark.parametrize("mask_values", [None, 1, "#C80000"])
def test_a_palette_is_selected_by_index_or_color(tmp_path, suffix, mask_values):
    write_indexed(tmp_path / f"m.{suffix}", RED_ON_WHITE)
    assert read_mask(tmp_path / f"m.{suffix}", mask_values).equals(LESION)


READABLE = {
    "1 bit.png": (lambda p: write_image(p, WHITE, "1"), [None, 1, 255, "#ffffff"]),
    "1 bit.tif": (lambda p: write_image(p, WHITE, "1"), [None, 1, 255]),
    "boolean.tif": (lambda p: write_tiff(p, LABELS > 0), [None, 1]),
    "2 bits.png": (lambda p: write_gray_png(p, 2), [None, 1]),
    "2-bit white.png": (lambda p: write_gray_png(p, 2, LABELS * 3), [None, 3, 255]),
    "interlaced.png": (lambda p: write_gray_png(p, 4, interlace=True), [None, 1]),
    "4 bits.png": (lambda p: write_gray_png(p, 4), [None, 1, 17]),
    "16 bits.png": (lambda p: write_png16(p, LABELS * np.uint16(65535)), [None, "#ffffff"]),
    "16-bit rgb.png": (lambda p: write_png16(p, LABELS, LABELS, LABELS), [None, 1]),
    "16-bit gray and alpha.png": (lambda p: write_png16(p, LABELS, BLANK + 9), [None]),
    "gray palette.png": (lambda p: write_indexed(p, [0] * 3 + [255] * 3), [None, 1, 255]),
    "renumbered.gif": (lambda p: write_image(p, LABELS * 2), [2]),
    "clear background.png": (lambda p: write_indexed(p, RED_ON_WHITE, transparency=0), [None]),
    "color key.png": (lambda p: write_image(p, WHITE, "RGB", transparency=(0, 0, 0)), [None]),
    "unused alpha.png": (lambda p: write_image(p, np.dstack([WHITE] * 3 + [BLANK])), [None]),
    "black ink.png": (lambda p: write_image(p, np.dstack([BLANK, WHITE])), [None, "#000000"]),
    "padding.tif": (
        lambda p: write_tiff(p, np.dstack([WHITE] * 3 + [BLANK]), extrasamples=[0]),
        [None],
    ),
    "planar.tif": (
        lambda p: write_tiff(p, np.stack([WHITE, BLANK, BLANK]), photometric="rgb", planarconfig=2),
        ["#ff0000"],
    ),
    "float.tif": (lambda p: write_tiff(p, LABELS.astype(np.float32)), [None, 1]),
    "thumbnail.tif": (lambda p: write_tiff(p, LABELS, BLANK[:3, :5]), [None]),
    "white is zero.tif": (lambda p: write_tiff(p, LABELS > 0, metadata=None), [1]),
}


@pytest.mark.parametrize("name", READABLE)
def test_encodings_that_are_read(tmp_path, name):
    write_file, choices = READABLE[name]
    write_file(tmp_path / name)
    for mask_values in choices:
        assert read_mask(tmp_path / name, mask_values).equals(LESION), mask_values


REFUSED = {
    "frames.png": (write_frames, "2 frames"),
    "frames.gif": (write_frames, "2 frames"),
    "frames.tif": (write_frames, "2 frames"),
    "series.tif": (lambda p: write_tiff(p, BLANK, LABELS.astype(np.uint16)), "2 frames"),
    "stack.tif": (lambda p: tifffile.imwrite(p, np.stack([BLANK, LABELS]), ome=True), "2 frames"),
    "rotated.png": (write_rotated, "orientation tag 3"),
    "rotated.tif": (write_rotated, "orientation tag 3"),
    "lossy.jpg": (lambda p: write_image(p, WHITE), "JPEG"),
    "lossy.tif": (lambda p: write_tiff(p, WHITE, compression="jpeg"), "JPEG"),
    "cmyk.tif": (lambda p: write_image(p, WHITE, "CMYK"), "color space SEPARATED"),
    "one-hot.tif": (
        lambda p: write_tiff(p, np.dstack([1 - LABELS, LABELS]), photometric=1, planarconfig=1),
        "2 channels",
    ),
    "16-bit color.png": (lambda p: write_png16(p, LABELS, BLANK, BLANK), "colors of type uint16"),
    "probabilities.tif": (lambda p: write_tiff(p, LABELS * 0.9), "fractions"),
    "soft alpha.png": (
        lambda p: write_image(p, np.dstack([BLANK, LABELS * 100 + 100])),
        "levels of opacity",
    ),
    "checksum.png": (write_corrupt_png, "checksum"),
    "strips.tif": (write_tiff_without_strips, "strips or tiles are missing"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_encodings_that_are_refused_by_name(tmp_path, name):
    write_file, cause = REFUSED[name]
    write_file(tmp_path / name)
    for mask_values in (None, 1):
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_mask(tmp_path / name, mask_values)


AMBIGUOUS = {
    "key.png": (lambda p: write_image(p, WHITE, transparency=255), "255 is transparent"),
    "index.png": (lambda p: write_indexed(p, RED_ON_WHITE, transparency=1), "1 is transparent"),
    "quantized.png": (lambda p: write_indexed(p, [255] * 3 + [0] * 3), "white and black"),
    "hidden.png": (lambda p: write_image(p, np.dstack([WHITE, ~WHITE])), "only 0 is opaque"),
    "inverted.tif": (lambda p: write_tiff(p, LABELS > 0, metadata=None), "WhiteIsZero"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_foregrounds_need_mask_values(tmp_path, name):
    write_file, cause = AMBIGUOUS[name]
    write_file(tmp_path / name)
    with pytest.raises(InputError, match=f"{cause}.*annotations.mask_values"):
        read_mask(tmp_path / name)
