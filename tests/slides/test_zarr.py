import json
import shutil

import numpy as np
import pytest
import zarr
from PIL import Image

from raysod.errors import SlideError
from raysod.slides import PixelSizeError, open_slide, slide_files
from raysod.storage.paths import as_path
from tests.slides.pictures import assert_tiles_match, get_downsamples, read_all, shrunk, tissue

IMAGE = tissue(128, 64)
CHUNK_SIZES = {"x": 80, "y": 64}


def make_scale(axes, size):
    return {"type": "scale", "scale": [size if axis in "xy" else 1 for axis in axes]}


def write_ome_zarr(
    path, image=IMAGE, axes="cyx", version="0.4", channels=(), unit="micrometer", edit=None
):
    """Write two levels at 0.5 and 1 unit a pixel. `edit` changes the multiscale metadata."""
    group = zarr.open_group(path, mode="w", zarr_format=2 if version < "0.5" else 3)
    datasets = []
    for index, level in enumerate([image, shrunk(image, 2)]):
        all_axes = "".join(axis for axis in axes if axis not in "yxc") + "yxc"
        level = level.reshape((1,) * (len(axes) - 3) + level.shape)
        data = level.transpose([all_axes.index(axis) for axis in axes])
        group.create_array(str(index), data=data, chunks=[CHUNK_SIZES.get(a, 1) for a in axes])
        transformations = [make_scale(axes, 0.5 * 2**index)]
        if version == "0.6":
            steps = {"type": "sequence", "transformations": transformations}
            transformations = [steps | {"output": {"name": "physical"}}]
        datasets.append({"path": str(index), "coordinateTransformations": transformations})
    described_axes = [{"name": a} | ({"unit": unit} if a in "xy" else {}) for a in axes]
    multiscale = {"datasets": datasets, "version": version, "axes": described_axes}
    if version == "0.6":
        multiscale["coordinateSystems"] = [{"name": "physical", "axes": multiscale.pop("axes")}]
    if version == "0.2":
        multiscale = {"datasets": [{"path": "0"}, {"path": "1"}], "version": version}
    if edit:
        edit(multiscale)
    metadata = {"multiscales": [multiscale], "omero": {"channels": list(channels)}}
    group.attrs.update(metadata if version < "0.5" else {"ome": metadata | {"version": version}})
    return path


@pytest.mark.parametrize(
    ("version", "axes"), [("0.2", "tczyx"), ("0.4", "cxy"), ("0.5", "yxc"), ("0.6", "czyx")]
)
def test_every_version_and_axis_order_is_read_exactly(tmp_path, version, axes):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", axes=axes, version=version)
    assert get_downsamples(path) == [1, 2]
    assert_tiles_match(path, IMAGE)
    assert_tiles_match(path, IMAGE, tile_mpp=1)


def test_pixel_size_combines_both_transformations_and_needs_a_unit(tmp_path):
    def add_scale(multiscale):
        multiscale["coordinateTransformations"] = [make_scale("cyx", 500)]

    with open_slide(write_ome_zarr(tmp_path / "a", unit="nanometer", edit=add_scale)) as slide:
        assert slide.mpp == pytest.approx(0.25)
    with pytest.raises(PixelSizeError, match="does not state"):
        open_slide(write_ome_zarr(tmp_path / "b", unit=None))


@pytest.mark.parametrize(
    "channels",
    [
        [{"label": name} for name in ("Blue", "Green", "Red")],
        [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")],
    ],
)
def test_channel_order_is_applied(tmp_path, channels):
    assert_tiles_match(write_ome_zarr(tmp_path, IMAGE[..., ::-1], channels=channels), IMAGE)


@pytest.mark.parametrize(
    "transformation", [make_scale("cyx", 2), {"type": "translation", "translation": [0, 9, 0]}]
)
def test_a_level_that_is_not_aligned_with_level_0_is_not_used(tmp_path, transformation):
    def misalign(multiscale):
        multiscale["datasets"][1]["coordinateTransformations"].append(transformation)

    assert get_downsamples(write_ome_zarr(tmp_path, edit=misalign)) == [1]


def test_the_bioformats2raw_layout_gives_the_slide_and_not_its_label(tmp_path):
    zarr.open_group(tmp_path, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ome_zarr(tmp_path / "0", IMAGE[:16, :16], unit=None)
    write_ome_zarr(tmp_path / "1")
    assert_tiles_match(tmp_path, IMAGE)
    write_ome_zarr(tmp_path / "2", IMAGE[:, :48])
    with pytest.raises(SlideError, match="several images"):
        open_slide(tmp_path)


def add_affine(multiscale):
    multiscale["coordinateTransformations"] = [{"type": "affine", "affine": [[0, 1, 0]]}]


def rename_channel_axis(multiscale):
    multiscale["axes"][0]["name"] = "z"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"channels": [{"label": name} for name in ("DAPI", "FITC", "Cy5")]}, "DAPI"),
        ({"image": IMAGE[..., :2]}, "2 channels"),
        ({"edit": rename_channel_axis}, "axis 'z' has size 3"),
        ({"edit": add_affine}, "affine"),
        ({"edit": lambda multiscale: multiscale["datasets"].reverse()}, "not ordered"),
        ({"version": "1.0"}, "version is 1.0"),
    ],
)
def test_unsupported_content_is_named(tmp_path, options, cause):
    with pytest.raises(SlideError, match=f"a.zarr: .*{cause}"):
        open_slide(write_ome_zarr(tmp_path / "a.zarr", **options))


@pytest.mark.parametrize(("attributes", "cause"), [({"plate": {}}, "plate"), ({}, "multiscales")])
def test_a_group_that_is_no_image_is_named(tmp_path, attributes, cause):
    zarr.open_group(tmp_path, mode="w").attrs.update(attributes)
    with pytest.raises(SlideError, match=cause):
        open_slide(tmp_path)


def set_compressor(path, codec_id):
    metadata = json.loads((path / "0/.zarray").read_text())
    (path / "0/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": codec_id}}))


def test_jpeg_chunks_are_read_and_pickled_chunks_are_refused(tmp_path):
    path = write_ome_zarr(tmp_path)
    for channel, column in np.ndindex(3, 2):
        plane = np.pad(IMAGE[..., channel], [(0, 0), (0, 32)])[:, 80 * column :][:, :80]
        Image.fromarray(plane).save(path / f"0/{channel}.0.{column}", "JPEG", quality=95)
    set_compressor(path, "imagecodecs_jpeg")
    assert_tiles_match(path, IMAGE, tolerance=2)
    set_compressor(path, "pickle")
    with pytest.raises(SlideError, match="'pickle'"):
        open_slide(path)


def test_missing_and_corrupt_chunks(tmp_path):
    path = write_ome_zarr(tmp_path)
    (path / "0/0.0.1").write_bytes(b"not a chunk")
    with pytest.raises(SlideError, match="x=80, y=0 is corrupt"):
        read_all(path)
    (path / "0/0.0.1").unlink()
    with pytest.raises(SlideError, match="one channel is missing"):
        read_all(path)
    for channel in (1, 2):
        (path / f"0/{channel}.0.1").unlink()
    assert_tiles_match(path, np.where(np.arange(128)[:, None] < 80, IMAGE, np.uint8(255)))


def test_slide_files_are_metadata_and_chunks_only(tmp_path):
    path = write_ome_zarr(tmp_path)
    expected = {file for file in path.rglob("*") if file.is_file()}
    zarr.open_group(path / "labels", mode="w", zarr_format=2)
    (path / ".DS_Store").touch()
    assert set(slide_files(path)) == expected


def test_a_zip_file_and_a_bucket_give_the_same_pixels(s3, tmp_path):
    path = write_ome_zarr(tmp_path / "a.zarr", axes="yxc", version="0.5")
    assert_tiles_match(shutil.make_archive(path, "zip", path), IMAGE)
    assert_tiles_match(as_path(s3.upload(path, "s3://lab/zarr/a.zarr")), IMAGE)
