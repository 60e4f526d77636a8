"""The meaning of stored samples in TIFF, OME-TIFF and PNG: order, alpha, depth and profile."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.slides import open_slide
from tests.slides import writers
from tests.slides.pictures import (
    assert_tiles_match,
    every_tile,
    get_downsamples,
    glass,
    read_all,
    shrunk,
    tissue,
    worst_tile,
)

IMAGE = np.hstack([tissue(128, 128, grain=16), glass(128, 128)])
PLANES = np.moveaxis(IMAGE, 2, 0)
RED, GREEN, BLUE, WHITE = -16776961, 16711935, 65535, -1


def add_channel(image, value):
    return np.dstack([image, np.broadcast_to(np.uint8(value), image.shape[:2])])


def write_planes(path, planes, **channel):
    metadata = {"axes": "CYX", "Channel": channel}
    tifffile.imwrite(path, planes, ome=True, photometric="minisblack", metadata=metadata)
    return path


@pytest.mark.parametrize(
    ("order", "channel"),
    [
        ([2, 1, 0], {"Name": ["Blue", "Green", "Red"]}),
        ([1, 2, 0], {"Name": ["TL g", "TL b", "TL r"], "Color": [RED, GREEN, BLUE]}),
        ([2, 0, 1], {"Color": [BLUE, RED, GREEN]}),
        ([0, 1, 2], {"Name": ["Channel 1", "Channel 2", "Channel 3"], "Color": [WHITE] * 3}),
    ],
)
def test_ome_planes_are_ordered_by_name_and_then_by_colour(tmp_path, order, channel):
    assert_tiles_match(write_planes(tmp_path / "a.tif", PLANES[order], **channel), IMAGE)


@pytest.mark.parametrize(
    ("channel", "cause"),
    [
        ({"Name": ["DAPI", "FITC", "TRITC"], "Color": [BLUE, GREEN, RED]}, "DAPI"),
        ({"Name": ["CD3", "CD4", "CD8"]}, "CD3"),
        ({"Name": ["Red", "Red", "Blue"]}, "not red, green and blue"),
        ({"Color": [RED, GREEN, WHITE]}, "#FFFFFF"),
        ({"IlluminationType": ["Epifluorescence"] * 3}, "Epifluorescence"),
    ],
)
def test_ome_planes_that_are_not_rgb_are_named(tmp_path, channel, cause):
    with pytest.raises(SlideError, match=cause):
        open_slide(write_planes(tmp_path / "a.tif", PLANES, **channel), 0.5)


def write_without_tiff_data(path, pages, channel_xml="", **attributes):
    """Write an OME-TIFF as the libvips recipe does: pages with sub-levels, and no <TiffData>."""
    attributes = {"SizeX": 256, "SizeY": 128, "SizeC": 3, "PhysicalSizeX": 0.5} | attributes
    xml = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        '<Pixels Type="uint8" DimensionOrder="XYCZT" '
        + " ".join(f'{key}="{value}"' for key, value in attributes.items())
        + f">{channel_xml}</Pixels></Image></OME>"
    )
    with tifffile.TiffWriter(path, ome=False) as tiff:
        for page in pages:
            tiff.write(page, tile=(64, 64), subifds=1, description=xml, metadata=None)
            tiff.write(shrunk(page, 2), tile=(64, 64), subfiletype=1, metadata=None)
    return path


@pytest.mark.parametrize(
    ("pages", "channel_xml"),
    [
        (PLANES, ""),
        ([IMAGE], ""),
        ([IMAGE[..., ::-1]], '<Channel Name="B"/><Channel Name="G"/><Channel Name="R"/>'),
    ],
)
def test_ome_xml_without_tiff_data(tmp_path, pages, channel_xml):
    path = write_without_tiff_data(tmp_path / "a.tif", pages, channel_xml)
    with open_slide(path) as slide:
        assert (slide.mpp, len(slide.pyramid.levels)) == (0.5, 2)
    assert_tiles_match(path, IMAGE)
    assert_tiles_match(path, IMAGE, tile_mpp=1)


@pytest.mark.parametrize(
    ("plane_count", "attributes", "cause"),
    [
        (3, {"SizeC": 1, "SizeZ": 3}, "SizeZ=3"),
        (3, {"SizeC": 1, "SizeT": 3}, "SizeT=3"),
        (3, {"SizeC": 1}, "3 planes with SizeC=1"),
        (1, {}, "planes are missing"),
        (3, {"SizeX": 512}, "no such page"),
    ],
)
def test_pages_that_are_not_the_declared_rgb_are_refused(tmp_path, plane_count, attributes, cause):
    with pytest.raises(SlideError, match=cause):
        open_slide(write_without_tiff_data(tmp_path / "a.tif", PLANES[:plane_count], **attributes))


def test_a_small_second_scene_is_not_taken_for_a_label(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as tiff:
        for scene in (IMAGE, IMAGE[:, :64]):
            tiff.write(scene, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    with pytest.raises(SlideError, match="several images"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("extra_sample", "value"), [("unspecified", 0), ("unspecified", 77), ("unassalpha", 0)]
)
def test_an_unused_fourth_sample_is_ignored(tmp_path, extra_sample, value):
    options = {"photometric": "rgb", "extrasamples": [extra_sample], "tile": (64, 64)}
    tifffile.imwrite(tmp_path / "a.tif", add_channel(IMAGE, value), **options)
    assert_tiles_match(tmp_path / "a.tif", IMAGE)


def test_an_unused_alpha_in_a_png_is_ignored(tmp_path):
    Image.fromarray(add_channel(IMAGE, 0)).save(tmp_path / "a.png")
    assert_tiles_match(tmp_path / "a.png", IMAGE)


def test_levels_that_an_unused_alpha_emptied_are_not_used(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(add_channel(IMAGE, 0), tile=(64, 64))
        tiff.write(np.zeros((64, 128, 4), np.uint8), tile=(64, 64), subfiletype=1)
    assert_tiles_match(tmp_path / "a.tif", IMAGE, tolerance=1, tile_mpp=1)


@pytest.mark.parametrize(("extra_sample", "mode"), [("unassalpha", "RGBA"), ("assocalpha", "RGBa")])
def test_straight_and_premultiplied_alpha_are_composited_over_white(tmp_path, extra_sample, mode):
    straight = Image.fromarray(add_channel(IMAGE, np.arange(256) // 64 * 85))
    options = {"photometric": "rgb", "extrasamples": [extra_sample], "tile": (64, 64)}
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(straight.convert(mode)), **options)
    expected = Image.alpha_composite(Image.new("RGBA", straight.size, "white"), straight)
    assert_tiles_match(tmp_path / "a.tif", np.asarray(expected.convert("RGB")), tolerance=1)


@pytest.mark.parametrize(
    "options", [{"bitspersample": 12}, {"ome": True, "metadata": {"SignificantBits": 12}}]
)
def test_a_declared_bit_depth_is_scaled(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE * np.uint16(16), photometric="rgb", **options)
    assert_tiles_match(tmp_path / "a.tif", IMAGE, tolerance=1)


def test_a_palette_with_8_bit_entries_is_not_black(tmp_path):
    colour_map = np.tile(np.arange(256, dtype=np.uint16), (3, 1))
    tifffile.imwrite(tmp_path / "a.tif", PLANES[1], photometric="palette", colormap=colour_map)
    assert_tiles_match(tmp_path / "a.tif", np.dstack([PLANES[1]] * 3))


def test_subsampled_jpeg_is_ycbcr_whatever_the_photometric_tag_says(tmp_path):
    path = writers.write_tiff(tmp_path / "a.tif", [IMAGE], encode=writers.encode_jpeg_without_jfif)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(2)
    assert_tiles_match(path, IMAGE, tolerance=3)


def convert_to_ycbcr(image):
    return np.asarray(Image.fromarray(image).convert("YCbCr"))


@pytest.mark.parametrize(
    ("compression", "convert"),
    [(33003, convert_to_ycbcr), (33004, convert_to_ycbcr), (33004, np.asarray)],
)
def test_ycbcr_jpeg_2000_in_a_plain_tiff(tmp_path, compression, convert):
    # libvips 8.14 converts the reduced level twice.
    levels = [convert(IMAGE), convert(convert(shrunk(IMAGE, 2)))]
    path = writers.write_tiff(
        tmp_path / "a.tif",
        levels if compression == 33004 else levels[:1],
        encode=lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", mct=False),
        compression=compression,
        photometric="rgb",
        subsampling=None,
    )
    assert_tiles_match(path, IMAGE, tolerance=2, tile_mpp=1)


def test_wrong_colours_are_refused_during_tissue_detection(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", convert_to_ycbcr(IMAGE))
    with pytest.raises(SlideError, match="YCbCr samples are labelled as RGB"):
        read_all(tmp_path / "a.tif", Tiling(tile_px=64), 0.5)


def test_orientation_tags_do_not_change_coordinates(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, extratags=[(274, "H", 1, 3, True)])
    assert_tiles_match(tmp_path / "a.tif", IMAGE)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, profile: writers.write_tiff(path, [IMAGE], iccprofile=profile),
        lambda path, profile: writers.write_svs(path, [IMAGE], iccprofile=profile),
        lambda path, profile: Image.fromarray(IMAGE).save(path, "PNG", icc_profile=profile),
    ],
    ids=["tiff", "svs", "png"],
)
def test_an_icc_profile_is_reported_and_applied_only_on_request(tmp_path, write):
    plain_path, profiled_path = tmp_path / "plain", tmp_path / "profiled"
    write(plain_path, None)
    write(profiled_path, writers.make_linear_icc_profile())
    with open_slide(plain_path, 0.5) as plain, open_slide(profiled_path, 0.5) as profiled:
        assert (plain.has_icc_profile, profiled.has_icc_profile) == (False, True)
    tiling = every_tile(apply_icc_profile=True)
    stored = read_all(plain_path, tiling, 0.5)[1]
    np.testing.assert_array_equal(read_all(profiled_path, mpp=0.5)[1], stored)
    srgb = 255 * (1.055 * (stored / 255) ** (1 / 2.4) - 0.055)
    assert worst_tile(read_all(profiled_path, tiling, 0.5)[1], srgb) < 1


def test_an_invalid_icc_profile_is_an_error_only_when_applied(tmp_path):
    path = writers.write_tiff(tmp_path / "a.tif", [IMAGE], iccprofile=b"not a profile")
    assert get_downsamples(path) == [1]
    with pytest.raises(SlideError, match=r"a.tif: its ICC profile .*apply_icc_profile"):
        read_all(path, every_tile(apply_icc_profile=True))


def write_focal_planes(path):
    writers.write_svs(path, [IMAGE, IMAGE])


def write_imagej_stack(path):
    tifffile.imwrite(path, np.stack([IMAGE] * 2), imagej=True, truncate=True)


def write_animation(path):
    Image.fromarray(IMAGE).save(path, save_all=True, append_images=[Image.fromarray(~IMAGE)])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.svs", write_focal_planes, "2 focal planes"),
        ("a.tif", write_imagej_stack, "ImageJ stack of 2"),
        ("a.png", write_animation, "2 frames"),
        ("a.jpg", lambda path: Image.fromarray(IMAGE).convert("CMYK").save(path), "CMYK"),
        ("a.tif", lambda path: tifffile.imwrite(path, PLANES[0].astype("i2")), "int16"),
        ("a.VSI", lambda path: tifffile.imwrite(path, IMAGE), "Olympus VSI .*bioformats2raw"),
        ("a.isyntax", lambda path: path.write_bytes(b"\4"), "iSyntax .*isyntax2raw"),
        ("a.tif", lambda path: path.write_text('<DataObject ObjectType="DPUfsImport">'), "iSyntax"),
    ],
)
def test_unsupported_files_are_named(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(SlideError, match=f"{name}: .*{cause}"):
        open_slide(tmp_path / name, 0.5)
