import pickle
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from openslide import OpenSlide, OpenSlideError
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.slides import PixelSizeError, grid_level, open_slide, slide_files
from tests.slides import writers
from tests.slides.pictures import every_tile, read_all, shrunk, tissue

IMAGE = tissue(384, 256)
LEVELS = [IMAGE, shrunk(IMAGE, 2)]
DAMAGE = {
    "blank": lambda data: bytes(len(data)),
    "lost-tail": lambda data: data[:2000] + bytes(len(data) - 2000),
    "early-end": lambda data: data[:2000] + b"\xff\xd9" + data[2002:],
    "lost-block": lambda data: data[:1500] + bytes(512) + data[2012:],
    "noise": lambda data: data[:1500] + np.random.default_rng(0).bytes(999) + data[2499:],
    "other-size": lambda data: writers.to_jpeg(IMAGE[:16, :16].copy()).ljust(len(data), b"\0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("write", [writers.write_tiff, writers.write_svs])
def test_a_corrupt_jpeg_tile_is_named_never_painted_over(tmp_path, write, damage):
    path = write(tmp_path / "a.tif", LEVELS)
    writers.damage_tile(path, 4, DAMAGE[damage])
    with pytest.raises(SlideError, match=r"a.tif: the tile at x=128, y=128 is corrupt: \w"):
        read_all(path)


def test_a_corrupt_jpeg_2000_tile(tmp_path):
    path = writers.write_svs(tmp_path / "a.svs", LEVELS, codec=33005)
    writers.damage_tile(path, 1, DAMAGE["lost-tail"])
    with pytest.raises(SlideError, match="x=128, y=0 is corrupt"):
        read_all(path)


def test_a_corrupt_tile_that_openslide_reads(tmp_path):
    path = writers.write_scn(tmp_path / "a.scn", IMAGE, (64, 64), (600, 400))
    writers.damage_tile(path, 4, DAMAGE["early-end"])
    with pytest.raises(SlideError, match=r"a.scn: cannot be read: Corrupt JPEG"):
        read_all(path)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "a.tif"


@given(st.floats(0, 0.99), st.binary(min_size=1, max_size=40))
def test_at_least_as_strict_as_openslide(scratch, where, junk):
    def spoil(data):
        at = int(where * (len(data) - len(junk)))
        return data[:at] + junk + data[at + len(junk) :]

    writers.damage_tile(writers.write_tiff(scratch, [IMAGE[:128, :128]]), 0, spoil)
    with suppress(SlideError):
        read_all(scratch)
        with OpenSlide(scratch) as oracle:
            try:
                oracle.read_region((0, 0), 0, (128, 128))
            except OpenSlideError as error:
                pytest.fail(f"only OpenSlide noticed: {error}")


@pytest.mark.parametrize(
    "encode",
    [
        lambda pixels: writers.to_jpeg(pixels)[:-2] + b"\0\0\0\0\xff\xd9",
        lambda pixels: writers.to_jpeg(pixels) + bytes(300),
        lambda pixels: imagecodecs.jpeg8_encode(pixels, optimize=True, subsampling="420"),
    ],
    ids=["spare-bytes", "padding", "optimised-flat"],
)
def test_sound_tiles_that_look_odd_are_read(tmp_path, encode):
    image = IMAGE.copy()
    image[:128] = 128
    plain = read_all(writers.write_tiff(tmp_path / "plain.tif", [image]))[1]
    odd = read_all(writers.write_tiff(tmp_path / "odd.tif", [image], encode=encode))[1]
    assert np.abs(odd.astype(int) - plain).mean() < 2


WRITERS = {
    "tiff": lambda path: writers.write_tiff(path, LEVELS),
    "svs": lambda path: writers.write_svs(path, LEVELS),
    "strips": lambda path: tifffile.imwrite(path, IMAGE),
    "directory-last": lambda path: Image.fromarray(IMAGE).save(path, compression="tiff_lzw"),
    "png": lambda path: Image.fromarray(IMAGE).save(path, "PNG"),
    "jpeg": lambda path: Image.fromarray(IMAGE).save(path, "JPEG"),
    "dicom": lambda path: writers.write_dicom(path.parent, [IMAGE])[0].rename(path),
}


@pytest.mark.parametrize("kept", [0, 0.0001, 0.002, 0.3, 0.7, 0.9, 0.98])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = tmp_path / "a.tif"
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(SlideError, match=r"a.tif: ") as caught:
        read_all(path, mpp=0.5)
    if kept > 0.1 and name not in ("png", "jpeg", "dicom"):
        assert "truncated" in str(caught.value)


def test_a_file_cut_exactly_between_levels_is_truncated(tmp_path):
    path = writers.write_svs(tmp_path / "a.svs", LEVELS)
    with tifffile.TiffFile(path) as tiff:
        end = tiff.pages[1].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path)


@given(st.integers(4, 420), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_pixels_or_a_slide_error(scratch, at, junk):
    data = writers.write_tiff(scratch, LEVELS).read_bytes()
    scratch.write_bytes(data[:at] + junk + data[at + len(junk) :])
    with suppress(SlideError):
        read_all(scratch, mpp=0.5)


def test_what_is_no_slide(tmp_path):
    (tmp_path / "notes.svs").write_text("slide,label")
    with pytest.raises(SlideError, match=r"notes.svs: it is not a TIFF"):
        open_slide(tmp_path / "notes.svs")
    for use in (open_slide, slide_files):
        with pytest.raises(SlideError, match=r"gone.svs: cannot be read: No such file"):
            use(tmp_path / "gone.svs")
        with pytest.raises(SlideError, match="no DICOM slide"):
            use(tmp_path)


def test_errors_keep_their_kind_between_processes(tmp_path):
    with pytest.raises(PixelSizeError) as caught:
        open_slide(writers.write_tiff(tmp_path / "a.tif", LEVELS, mpp=None))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (PixelSizeError, str(caught.value))


@pytest.mark.parametrize(
    ("tiling", "mpp", "cause"),
    [
        (Tiling(tile_px=300), 0.5, "384 × 256 pixels it is smaller than one tile.*tile_px"),
        (Tiling(), 2, "too coarse.*max_upsampling"),
    ],
)
def test_a_slide_that_does_not_suit_the_tiling(tmp_path, tiling, mpp, cause):
    with pytest.raises(SlideError, match=f"a.tif: .*{cause}"):
        read_all(writers.write_tiff(tmp_path / "a.tif", LEVELS), tiling, mpp)


def test_a_coarse_slide_is_enlarged_when_asked(tmp_path):
    path = writers.write_tiff(tmp_path / "a.tif", LEVELS, mpp=2)
    assert read_all(path, every_tile(224, max_upsampling=4))[0].size == 56


def test_what_must_be_decoded_whole_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(grid_level, "MAX_DECODED_PIXELS", 50_000)
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, compression="zlib", rowsperstrip=256)
    for name in ("a.png", "a.tif"):
        with pytest.raises(SlideError, match=r"50,000.*tiled TIFF"):
            open_slide(tmp_path / name, 0.5)
    tifffile.imwrite(tmp_path / "raw.tif", IMAGE, rowsperstrip=256)
    assert len(read_all(tmp_path / "raw.tif", mpp=0.5)[0]) == 24
