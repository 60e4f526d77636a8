import numpy as np
import pytest

from raysod.errors import SlideError
from raysod.slides import PixelSizeError, open_slide
from raysod.storage.paths import as_path
from tests.slides.czi_writer import Subblock, write_czi
from tests.slides.pictures import (
    assert_tiles_match,
    get_downsamples,
    openslide_tiles,
    read_all,
    shrunk,
    tissue,
)

IMAGE = tissue(256, 128)
STAGE_X, STAGE_Y = -9001, 403


def make_mosaic():
    """Return two overlapping subblocks, the upper one listed first, and a pyramid layer."""
    covered = IMAGE[:, :150].copy()
    covered[:, 110:] = 0
    return [
        Subblock(IMAGE[:, 110:], STAGE_X + 110, STAGE_Y, indices={"M": 1}),
        Subblock(covered, STAGE_X, STAGE_Y, indices={"M": 0}),
        Subblock(shrunk(IMAGE, 2), STAGE_X, STAGE_Y, downsample=2),
    ]


@pytest.mark.parametrize("compression", ["raw", "jpegxr", "zstd0", "zstd1"])
def test_a_mosaic_is_read_exactly_at_both_levels(tmp_path, compression):
    path = write_czi(tmp_path / "a.czi", make_mosaic(), compression)
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(0.5)
    assert get_downsamples(path) == [1, 2]
    assert_tiles_match(path, IMAGE)
    assert_tiles_match(path, IMAGE, tile_mpp=1)


def test_pixels_and_coordinates_equal_openslides(tmp_path):
    subblocks = make_mosaic()
    # In an overlap, OpenSlide does not put the higher M index on top as Zeiss's libCZI does.
    subblocks[1].pixels = IMAGE[:, :150]
    path = write_czi(tmp_path / "a.czi", subblocks, "zstd1", "<SizeS>1</SizeS>", (256, 128))
    grid, tiles = read_all(path)
    np.testing.assert_array_equal(tiles, openslide_tiles(path, grid))


def test_scenes_keep_their_positions_and_need_not_have_the_same_layers(tmp_path):
    subblocks = [
        Subblock(IMAGE[:, :128], STAGE_X, STAGE_Y),
        Subblock(shrunk(IMAGE[:, :128], 2), STAGE_X, STAGE_Y, downsample=2),
        Subblock(IMAGE[64:, 192:], STAGE_X + 192, STAGE_Y + 64, indices={"S": 1}),
    ]
    expected = IMAGE.copy()
    expected[:, 128:192] = expected[:64, 192:] = 255
    path = write_czi(tmp_path / "a.czi", subblocks)
    assert_tiles_match(path, expected)
    assert_tiles_match(path, expected, tolerance=1, tile_mpp=1)


def test_a_layer_that_covers_part_of_its_scene_is_not_used(tmp_path):
    subblocks = make_mosaic()
    subblocks[2].pixels = subblocks[2].pixels[:, :64]
    assert_tiles_match(write_czi(tmp_path / "a.czi", subblocks), IMAGE, tolerance=1, tile_mpp=1)


def test_invalid_pixels_do_not_cover_the_subblock_below(tmp_path):
    valid = np.indices(IMAGE.shape[:2]).sum(axis=0) < 100
    upper = Subblock(IMAGE * valid[..., None], indices={"M": 1}, valid_mask=valid)
    lower = Subblock(IMAGE * ~valid[..., None], indices={"M": 0})
    assert_tiles_match(write_czi(tmp_path / "a.czi", [lower, upper]), IMAGE)


def test_samples_are_scaled_by_component_bit_count(tmp_path):
    xml = "<ComponentBitCount>12</ComponentBitCount>"
    path = write_czi(tmp_path / "a.czi", [Subblock(IMAGE * np.uint16(16))], image_xml=xml)
    assert_tiles_match(path, IMAGE, tolerance=1)
    write_czi(path, [Subblock(IMAGE * np.uint16(257))], image_xml=xml)
    with pytest.raises(SlideError, match="declares 12 significant bits"):
        read_all(path)


FLUORESCENCE_XML = (
    "<Dimensions><Channels><Channel><IlluminationType>Epifluorescence</IlluminationType>"
    "</Channel></Channels></Dimensions>"
)


@pytest.mark.parametrize(
    ("subblocks", "options", "cause"),
    [
        ([Subblock(IMAGE, indices={"Z": z}) for z in (0, 1)], {}, "2 focal planes"),
        ([Subblock(IMAGE, indices={"T": t}) for t in (0, 1)], {}, "2 time points"),
        ([Subblock(IMAGE, indices={"H": h}) for h in (0, 1)], {}, "dimension H"),
        ([Subblock(IMAGE[..., :1], indices={"C": c}) for c in range(3)], {}, "3 channels"),
        ([Subblock(IMAGE[..., :1])], {"image_xml": FLUORESCENCE_XML}, "Epifluorescence"),
        ([Subblock(IMAGE[..., :1].astype("f4"))], {}, "float32"),
        ([Subblock(IMAGE), Subblock(IMAGE[..., :1], 256)], {}, "mixes the pixel types"),
        ([Subblock(IMAGE)], {"compression": "camera-specific"}, "compression"),
        ([Subblock(IMAGE, downsample=2)], {}, "no subblock at full resolution"),
    ],
)
def test_unsupported_content_is_named(tmp_path, subblocks, options, cause):
    with pytest.raises(SlideError, match=f"a.czi: .*{cause}"):
        open_slide(write_czi(tmp_path / "a.czi", subblocks, **options))


@pytest.mark.parametrize(("mpp", "cause"), [((0, 0), "does not state"), ((0.5, 1), "not square")])
def test_an_unusable_pixel_size_is_refused(tmp_path, mpp, cause):
    with pytest.raises(PixelSizeError, match=cause):
        open_slide(write_czi(tmp_path / "a.czi", make_mosaic(), mpp=mpp))


def test_damage_is_named(tmp_path):
    path = write_czi(tmp_path / "a.czi", make_mosaic(), "zstd0")
    data = path.read_bytes()
    path.write_bytes(data[:832] + bytes(64) + data[896:])
    with pytest.raises(SlideError, match="subblock at x=110, y=0 is corrupt"):
        read_all(path)
    count_offset = data.index(b"DV", data.index(b"ZISRAWDIRECTORY")) + 28
    path.write_bytes(data[:count_offset] + b"\xe8\3\0\0" + data[count_offset + 4 :])
    with pytest.raises(SlideError, match="1,000 dimensions"):
        open_slide(path)
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(SlideError, match="truncated"):
        open_slide(path)


def test_a_czi_in_a_bucket_is_read_without_a_copy(s3, tmp_path):
    write_czi(tmp_path / "a.czi", make_mosaic())
    path = as_path(s3.upload(tmp_path, "s3://lab/czi") + "/a.czi")
    assert_tiles_match(path, IMAGE)
    assert not (tmp_path / "cache").exists()
