import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from raysod.cohort import masks, read_annotation
from raysod.config.annotations import AnnotationSettings
from raysod.errors import InputError

SPOT = np.zeros((20, 40), dtype=np.uint8)
SPOT[5:10, 8:24] = 1
LESION = shapely.box(80, 50, 240, 100)


def read(path, pixels=None, size=(400, 200), **settings):
    if pixels is not None:
        Image.fromarray(pixels).save(path)
    return read_annotation(path, AnnotationSettings(**settings), size=size)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_the_outline_is_exactly_the_pixels(tmp_path_factory, mask):
    size = (3 * mask.shape[1], 3 * mask.shape[0])
    lesion = read(tmp_path_factory.getbasetemp() / "mask.png", mask, size)
    y, x = 3 * np.argwhere(mask).T
    assert lesion.is_valid
    assert lesion.symmetric_difference(shapely.union_all(shapely.box(x, y, x + 3, y + 3))).area == 0


@pytest.mark.parametrize(
    "pixels",
    [
        SPOT,
        SPOT * 255,
        SPOT.astype(np.uint16),
        np.dstack([SPOT * 255] * 3),
        np.dstack([SPOT * 0 + 255] * 3 + [SPOT * 255]),
        np.dstack([SPOT * 0] * 3 + [SPOT * 255]),
    ],
    ids=["ones", "white", "16 bits", "rgb", "white on clear", "black on clear"],
)
@pytest.mark.parametrize("suffix", ["png", "TIF"])
def test_binary_masks_need_no_setting(tmp_path, pixels, suffix):
    assert read(tmp_path / f"m.{suffix}", pixels).equals(LESION)


def test_other_values_are_asked_about(tmp_path):
    with pytest.raises(InputError, match=r"values 1, 2.*annotations.mask_values"):
        read(tmp_path / "m.png", SPOT + 1)
    assert read(tmp_path / "m.png", mask_values=2).equals(LESION)
    assert read(tmp_path / "m.png", mask_values=[7]).is_empty
    with pytest.raises(InputError, match="different values"):
        read(tmp_path / "m.png", np.arange(800).reshape(20, 40).astype(np.uint8))


def test_colours(tmp_path):
    pixels = np.dstack([SPOT * 200, 1 - SPOT, SPOT * 0])
    for values in (None, [1]):
        with pytest.raises(InputError, match="'#000100', '#c80000'"):
            read(tmp_path / "m.png", pixels, mask_values=values)
    assert read(tmp_path / "m.png", mask_values=["#C80000"]).equals(LESION)


def test_a_large_mask_is_read_from_its_pyramid_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "MAX_PIXELS", SPOT.size)
    large = SPOT.repeat(2, axis=0).repeat(2, axis=1)
    with tifffile.TiffWriter(tmp_path / "m.tif") as tiff:
        tiff.write(large, tile=(16, 16), metadata=None)
        tiff.write(SPOT, tile=(16, 16), subfiletype=1, metadata=None)
    assert read(tmp_path / "m.tif").equals(LESION)
    for name in ("flat.tif", "flat.png"):
        with pytest.raises(InputError, match="over the limit"):
            read(tmp_path / name, large)


@pytest.mark.parametrize(("size", "words"), [((200, 400), "not the shape"), (None, "slide's size")])
def test_a_mask_must_fit_its_slide(tmp_path, size, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path / "m.png", SPOT, size)


@pytest.mark.parametrize("name", ["m.png", "m.tif"])
@pytest.mark.parametrize("length", [0, 6, 60])
def test_a_truncated_mask(tmp_path, name, length):
    read(tmp_path / name, SPOT)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    with pytest.raises(InputError, match="cannot be read as an image"):
        read(tmp_path / name)


def test_a_real_mask(shared):
    path = shared / "data/annotations/idc-14082-mask.png"
    lesion = read(path, size=(2900, 2350), mask_values=[255])
    assert lesion.area == (np.asarray(Image.open(path)) == 255).sum()


def test_a_mask_of_noise_is_refused(tmp_path):
    noise = np.indices((1100, 1100)).sum(axis=0) % 2 == 0
    with pytest.raises(InputError, match="corners"):
        read(tmp_path / "m.png", noise, size=noise.shape)
