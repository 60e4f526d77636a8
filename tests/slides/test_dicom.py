import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.encaps import encapsulate
from pydicom.uid import JPEG2000, JPEGBaseline8Bit

from raysod.errors import SlideError
from raysod.slides import open_slide
from tests.slides import writers
from tests.slides.pictures import (
    assert_tiles_match,
    get_downsamples,
    glass,
    read_all,
    shrunk,
    tissue,
)

IMAGE = np.hstack([tissue(128, 128, grain=16), glass(128, 128)])
LEVELS = [IMAGE, shrunk(IMAGE, 2)]


def write_instance(directory, encode=None, syntax=JPEGBaseline8Bit, **attributes):
    """Write IMAGE as one level, with its frames compressed by `encode` if that is given."""
    (path,) = writers.write_dicom(directory, [IMAGE])
    dataset = dcmread(path)
    if encode:
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = encapsulate([encode(t) for _, _, t in writers.stored_tiles(IMAGE)])
    dataset.update(attributes)
    dataset.save_as(path)
    return path


def encode_rgb_jpeg(pixels):
    return imagecodecs.jpeg8_encode(pixels, level=95, colorspace="rgb", outcolorspace="rgb")


def encode_jpeg_2000(pixels, mct=False):
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", mct=mct)


def encode_ycbcr_jpeg_2000(pixels):
    return encode_jpeg_2000(np.asarray(Image.fromarray(pixels).convert("YCbCr")))


@pytest.mark.parametrize(
    ("syntax", "photometric", "encode"),
    [
        (JPEGBaseline8Bit, "YBR_FULL_422", writers.to_jpeg),
        (JPEGBaseline8Bit, "RGB", writers.to_jpeg),
        (JPEGBaseline8Bit, "RGB", writers.encode_jpeg_without_jfif),
        (JPEGBaseline8Bit, "RGB", encode_rgb_jpeg),
        (JPEG2000, "YBR_ICT", encode_ycbcr_jpeg_2000),
        (JPEG2000, "YBR_ICT", lambda pixels: encode_jpeg_2000(pixels, mct=True)),
        (JPEG2000, "RGB", lambda pixels: encode_jpeg_2000(pixels, mct=True)),
        (JPEG2000, "RGB", encode_jpeg_2000),
    ],
)
def test_colours_follow_the_codestream(tmp_path, syntax, photometric, encode):
    path = write_instance(tmp_path, encode, syntax, PhotometricInterpretation=photometric)
    assert_tiles_match(path, IMAGE, tolerance=3)


@pytest.mark.parametrize(
    ("syntax", "photometric", "encode", "cause"),
    [
        (JPEGBaseline8Bit, "YBR_FULL_422", encode_rgb_jpeg, "colours are ambiguous"),
        (JPEG2000, "RGB", encode_ycbcr_jpeg_2000, "YCbCr samples are labelled as RGB"),
        (JPEG2000, "YBR_ICT", encode_jpeg_2000, "RGB samples are labelled as YCbCr"),
    ],
)
def test_colours_that_no_header_settles_are_refused(tmp_path, syntax, photometric, encode, cause):
    with pytest.raises(SlideError, match=cause):
        read_all(write_instance(tmp_path, encode, syntax, PhotometricInterpretation=photometric))


def make_sparse_attributes(*x_positions):
    groups = []
    for x in x_positions:
        position = Dataset()
        position.ColumnPositionInTotalImagePixelMatrix = x + 1
        position.RowPositionInTotalImagePixelMatrix = 1
        groups.append(Dataset())
        groups[-1].PlanePositionSlideSequence = [position]
    return {"DimensionOrganizationType": "TILED_SPARSE", "PerFrameFunctionalGroupsSequence": groups}


def test_sparse_frames_are_placed_and_gaps_stay_white_after_conversion(tmp_path):
    attributes = make_sparse_attributes(256, 0) | {"TotalPixelMatrixColumns": 384}
    expected = np.hstack([IMAGE[:, 128:], np.full_like(IMAGE[:, 128:], 255), IMAGE[:, :128]])
    assert_tiles_match(write_instance(tmp_path, writers.to_jpeg, **attributes), expected, 3)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"TotalPixelMatrixFocalPlanes": 2}, "TotalPixelMatrixFocalPlanes=2"),
        ({"NumberOfOpticalPaths": 2}, "NumberOfOpticalPaths=2"),
        ({"TotalPixelMatrixColumns": 128}, "2 frames that overlap"),
        ({"TotalPixelMatrixColumns": 384}, "2 frames instead of 3"),
        (make_sparse_attributes(0, 0), "2 frames that overlap"),
        (make_sparse_attributes(0, 100), "not on a grid"),
        ({"PlanarConfiguration": 1}, "PlanarConfiguration"),
        ({"PhotometricInterpretation": "YBR_FULL"}, "YBR_FULL"),
    ],
)
def test_unsupported_content_is_named(tmp_path, attributes, cause):
    with pytest.raises(SlideError, match=cause):
        open_slide(write_instance(tmp_path, **attributes))


def add_tiff_personality(path, levels):
    """Put a TIFF header in the preamble, and its pages in the dataset's trailing padding."""
    dicom = path.read_bytes()
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as tiff:
        tiff.filehandle.write(bytes(len(dicom) + 4))
        for index, level in enumerate(levels):
            tiff.write(level, tile=(64, 64), subfiletype=int(index > 0), metadata=None)
    data = buffer.getvalue()
    pages = data[len(dicom) + 12 :]
    pages += bytes(len(pages) % 2)
    padding_header = struct.pack("<HH2s2xI", 0xFFFC, 0xFFFC, b"OB", len(pages))
    path.write_bytes(data[:8] + dicom[8:] + padding_header + pages)
    with tifffile.TiffFile(path) as tiff:
        np.testing.assert_array_equal(tiff.pages[-1].asarray(), levels[-1])


@pytest.mark.parametrize("suffix", [".dcm", ".tiff"])
def test_any_file_of_a_series_that_is_also_tiff_gives_the_whole_slide(tmp_path, suffix):
    paths = [p.rename(p.with_suffix(suffix)) for p in writers.write_dicom(tmp_path, LEVELS)]
    for path, level in zip(paths, LEVELS, strict=True):
        add_tiff_personality(path, [level])
    for path in (*paths, tmp_path):
        with open_slide(path) as slide:
            assert (slide.width, slide.mpp, len(slide.pyramid.levels)) == (256, 0.5, 2)
        assert_tiles_match(path, IMAGE)


def test_reduced_levels_that_only_the_tiff_personality_has_are_used(tmp_path):
    path = write_instance(tmp_path)
    add_tiff_personality(path, LEVELS)
    assert get_downsamples(path) == get_downsamples(tmp_path) == [1, 2]
    assert_tiles_match(path, IMAGE, tile_mpp=1)


def test_the_icc_profile_of_the_optical_path_is_found(tmp_path):
    optical_path = Dataset()
    optical_path.ICCProfile = writers.make_linear_icc_profile()
    with open_slide(write_instance(tmp_path, OpticalPathSequence=[optical_path])) as slide:
        assert slide.has_icc_profile
        assert slide.convert_to_srgb(np.full((1, 1, 3), 128, np.uint8)).tolist() == [[[188] * 3]]
