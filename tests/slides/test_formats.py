import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.files import fingerprint
from raysod.geometry import TileGrid
from raysod.slides import PixelSizeError, open_slide, plan_tiles, read_tiles, slide_files
from raysod.slides.tiff_level import TiffLevel
from raysod.storage.paths import as_path
from tests.slides import writers
from tests.slides.pictures import (
    cut,
    every_tile,
    openslide_tiles,
    read_all,
    shrunk,
    tissue,
    worst_tile,
)

IMAGE = tissue(512, 256)
LEVELS = [IMAGE, shrunk(IMAGE, 2)]
PLANES = np.moveaxis(IMAGE, 2, 0)
MICRONS = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
SCANNERS = {
    "generic": lambda folder: writers.write_tiff(folder / "a.tif", LEVELS),
    "generic-deflate": lambda folder: writers.write_tiff(
        folder / "a.tif",
        LEVELS,
        encode=imagecodecs.zlib_encode,
        compression="zlib",
        photometric="rgb",
        subsampling=None,
    ),
    "aperio": lambda folder: writers.write_svs(folder / "a.svs", LEVELS),
    "aperio-j2k": lambda folder: writers.write_svs(folder / "a.svs", LEVELS, codec=33005),
    "aperio-j2k-ycbcr": lambda folder: writers.write_svs(folder / "a.svs", LEVELS, codec=33003),
    "philips": lambda folder: writers.write_philips(folder / "a.tif", LEVELS, 0.5, {(1, 1)}),
    "mirax": lambda folder: writers.write_mrxs(folder / "a.mrxs", IMAGE),
    "dicom": lambda folder: writers.write_dicom(folder, LEVELS)[1],
}


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("name", SCANNERS)
def test_tiles_are_openslides_pixels(tmp_path, name, level):
    path = SCANNERS[name](tmp_path)
    assert OpenSlide.detect_format(path).split("-")[0] == name.split("-")[0]
    grid, tiles = read_all(path, every_tile(48, 0.5 * 2**level))
    np.testing.assert_array_equal(tiles, openslide_tiles(path, grid, level))


@pytest.mark.parametrize("name", [*SCANNERS, "dicom-folder"])
def test_a_slide_in_a_bucket_has_the_same_pixels_and_fingerprint(s3, tmp_path, name):
    (folder := tmp_path / "case").mkdir()
    path = SCANNERS[name.removesuffix("-folder")](folder)
    address = s3.upload(folder, f"s3://lab/{name}/case") + f"/{path.name}"
    here, there = path, as_path(address)
    if name == "dicom-folder":
        here, there = here.parent, there.parent
    np.testing.assert_array_equal(*(read_all(p, every_tile(48, 0.5))[1] for p in (here, there)))
    assert fingerprint(*slide_files(here)) == fingerprint(*slide_files(there))
    with open_slide(there) as slide:
        assert slide.pyramid.copied == (
            name.startswith(("philips", "mirax", "dicom")) or "ycbcr" in name
        )


def test_a_few_tiles_of_a_tiff_in_a_bucket_cost_a_few_blocks(s3, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(4096, 4096, 3), dtype=np.uint8)
    path = writers.write_tiff(tmp_path / "large.tif", [noise])
    with open_slide(s3.upload(tmp_path, "s3://lab/large") + "/large.tif") as slide:
        read_tiles(slide, TileGrid(np.array([0, 224]), np.array([2048, 2048]), 224, 224), Tiling())
    assert s3.sent("large.tif") < path.stat().st_size / 3


@pytest.mark.parametrize("name", ["generic", "aperio", "aperio-j2k", "philips"])
def test_tiff_jpeg_and_jpeg_2000_take_the_fast_path(tmp_path, name):
    with open_slide(SCANNERS[name](tmp_path)) as slide:
        assert [type(level) for level in slide.pyramid.levels] == [TiffLevel, TiffLevel]


@pytest.mark.parametrize(
    ("name", "mpp"), [("CMU-1-Small-Region.svs", None), ("tcga-cr-7395-01a-01-ts1.svs", 0.5)]
)
def test_real_aperio_slides_give_openslides_pixels(shared, name, mpp):
    path = shared / "data/slides" / name
    with open_slide(path, mpp) as slide:
        grid = plan_tiles(slide, Tiling()).take(slice(62))
        tiles = read_tiles(slide, grid, Tiling())
    np.testing.assert_array_equal(tiles, openslide_tiles(path, grid))


def test_real_dicom_gives_openslides_pixels(shared):
    path = shared / "data/slides/camelyon-overview.dcm"
    grid, tiles = read_all(path, Tiling(tile_px=32, mpp=28.969))
    np.testing.assert_array_equal(tiles, openslide_tiles(path, grid))


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (IMAGE, {}),
        (IMAGE, {"rowsperstrip": 50}),
        (IMAGE, {"rowsperstrip": 50, "compression": "lzw", "predictor": True}),
        (IMAGE, {"rowsperstrip": 256, "compression": "packbits"}),
        (IMAGE, {"tile": (80, 112), "compression": "zstd", "bigtiff": True}),
        (IMAGE, {"tile": (80, 112)}),
        (IMAGE, {"tile": (64, 64), "compression": "jpeg2000"}),
        (PLANES, {"planarconfig": "separate"}),
        (PLANES, {"planarconfig": "separate", "tile": (96, 96), "compression": "zlib"}),
        (IMAGE * np.uint16(257), {"byteorder": ">"}),
        (np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)]), {"compression": "zlib"}),
    ],
)
def test_plain_tiff_is_read_exactly(tmp_path, samples, options):
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", **options)
    grid, tiles = read_all(tmp_path / "a.tif", mpp=0.5)
    np.testing.assert_array_equal(tiles, cut(IMAGE, grid, 64))


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (IMAGE, {"rowsperstrip": 48}),
        (IMAGE, {"tile": (96, 96), "compressionargs": {"outcolorspace": "rgb"}}),
        (IMAGE, {"tile": (96, 96), "subsampling": (2, 1)}),
        (PLANES, {"tile": (96, 96), "planarconfig": "separate"}),
    ],
)
def test_kinds_of_jpeg_in_tiff(tmp_path, samples, options):
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", compression="jpeg", **options)
    grid, tiles = read_all(tmp_path / "a.tif", mpp=0.5)
    assert worst_tile(tiles, cut(IMAGE, grid, 64)) < 4


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "YCbCr", "L"])
def test_libtiffs_jpeg(tmp_path, mode):
    picture = Image.fromarray(IMAGE).convert(mode)
    picture.save(tmp_path / "a.tif", compression="jpeg", quality=95)
    grid, tiles = read_all(tmp_path / "a.tif", mpp=0.5)
    assert worst_tile(tiles, cut(np.asarray(picture.convert("RGB")), grid, 64)) < 2


def test_16_bit_png(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(IMAGE * np.uint16(257)))
    grid, tiles = read_all(tmp_path / "a.png", mpp=0.5)
    np.testing.assert_array_equal(tiles, cut(IMAGE, grid, 64))
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(IMAGE * np.uint16(16)))
    with pytest.raises(SlideError, match="12-bit"):
        read_all(tmp_path / "a.png", mpp=0.5)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_pillows_modes(tmp_path, mode, suffix):
    picture = Image.fromarray(IMAGE).convert(mode)
    picture.save(tmp_path / f"a{suffix}")
    grid, tiles = read_all(tmp_path / f"a{suffix}", mpp=0.5)
    np.testing.assert_array_equal(tiles, cut(np.asarray(picture.convert("RGB")), grid, 64))


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False)])
def test_jpeg_is_known_by_content_not_name(tmp_path, mode, progressive):
    path = tmp_path / "é 1.svs"
    Image.fromarray(IMAGE).convert(mode).save(path, "JPEG", progressive=progressive)
    grid, tiles = read_all(path, mpp=0.5)
    assert worst_tile(tiles, cut(np.asarray(Image.open(path).convert("RGB")), grid, 64)) < 0.5


@pytest.mark.parametrize("separate", [False, True])
def test_ome_tiff_with_its_sub_levels(tmp_path, separate):
    path = tmp_path / "a.ome.tif"
    layout = {"tile": (64, 64), "photometric": "minisblack" if separate else "rgb"}
    metadata = {"axes": "CYX" if separate else "YXS", "PhysicalSizeY": 0.5}
    metadata |= {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    # The reduced level is unlike the first, to show which one is read.
    levels = [IMAGE, tissue(256, 128, seed=5)]
    stored = [np.moveaxis(level, 2, 0) if separate else level for level in levels]
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(stored[0], subifds=1, metadata=metadata, **layout)
        tiff.write(stored[1], subfiletype=1, **layout)
        tiff.write(tissue(40, 30), photometric="rgb", metadata={"Name": "label"})
    grid, tiles = read_all(path)
    np.testing.assert_array_equal(tiles, cut(IMAGE, grid, 64))
    np.testing.assert_array_equal(read_all(path, every_tile(64, 1))[1][0], levels[1][:64, :64])


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (np.stack([IMAGE, IMAGE]), {"photometric": "rgb"}, "several images or planes"),
        (np.stack([IMAGE, IMAGE]), {"ome": True, "metadata": {"axes": "ZYXS"}}, "stack"),
        (
            PLANES,
            {
                "ome": True,
                "photometric": "minisblack",
                "metadata": {"axes": "CYX", "Channel": {"EmissionWavelength": [460, 520, 600]}},
            },
            "fluorescence",
        ),
        (np.dstack([IMAGE, IMAGE[..., 0]]), {"photometric": "separated"}, "4 SEPARATED channels"),
        (IMAGE.astype(np.float32), {"photometric": "rgb"}, "float32"),
        (IMAGE * np.uint16(16), {"photometric": "rgb"}, "12"),
    ],
)
def test_what_is_not_one_brightfield_picture_is_refused(tmp_path, samples, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    with pytest.raises(SlideError, match=f"a.tif: .*{cause}"):
        read_all(tmp_path / "a.tif", mpp=0.5)


def test_dicom_folder_and_any_of_its_files_are_one_slide(tmp_path):
    files = writers.write_dicom(tmp_path / "case", LEVELS)
    (tmp_path / "case/notes.txt").write_text("not part of it")
    for path in (tmp_path / "case", *files):
        assert slide_files(path) == files
        grid, tiles = read_all(path)
        np.testing.assert_array_equal(tiles, cut(IMAGE, grid, 64))


def test_two_dicom_slides_in_one_folder(tmp_path):
    first = writers.write_dicom(tmp_path, LEVELS, "1.2.3")
    second = writers.write_dicom(tmp_path, LEVELS, "1.2.34")
    assert (slide_files(first[1]), slide_files(second[0])) == (first, second)
    with pytest.raises(SlideError, match="several DICOM slides"):
        open_slide(tmp_path)


def test_mrxs_is_its_data_folder_and_never_its_preview(tmp_path):
    path = writers.write_mrxs(tmp_path / "a.1.mrxs", IMAGE)
    (tmp_path / "a.1/Thumbs.db").touch()
    names = [file.name for file in slide_files(path)]
    assert names == ["a.1.mrxs", "Data0000.dat", "Index.dat", "Slidedat.ini"]
    shutil.rmtree(tmp_path / "a.1")
    for use in (slide_files, lambda path: open_slide(path, 0.5)):
        with pytest.raises(SlideError, match=r"a.1.mrxs: its data folder"):
            use(path)


def test_files_of_other_slides(tmp_path):
    (tmp_path / "a.svs").write_bytes(b"never parsed")
    assert slide_files(tmp_path / "a.svs") == [tmp_path / "a.svs"]
    (tmp_path / "a.vms").write_text(
        "[Virtual Microscope Specimen]\nNoLayers=1\n"
        "ImageFile=a.jpg\nImageFile(1,0)=a(1,0).jpg\nMapFile=map.jpg\n"
    )
    names = [file.name for file in slide_files(tmp_path / "a.vms")]
    assert names == ["a.vms", "a.jpg", "a(1,0).jpg", "map.jpg"]


def _plain(path, **options):
    tifffile.imwrite(path, IMAGE, photometric="rgb", **options)


def write_jpeg_with_exif_resolution(path):
    exif = Image.Exif()
    exif.update({282: 50_800, 283: 50_800, 296: 2})
    Image.fromarray(IMAGE).save(path, "JPEG", exif=exif)


def _dpi(across, down=None):
    return lambda path: _plain(path, resolution=(across, down or across), resolutionunit="INCH")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (_plain, "does not state"),
        (lambda path: _plain(path, ome=True), "does not state"),
        (lambda path: writers.write_svs(path, LEVELS, mpp=None), "does not state"),
        (lambda path: Image.fromarray(IMAGE).save(path, "PNG"), "does not state"),
        (_dpi(96), r"264\.58 µm \(96 dpi\)"),
        (_dpi(72), "72 dpi"),
        (_dpi(600), "600 dpi"),
        (_dpi(25_400_000), "0.001 µm"),
        (_dpi(508_000), "0.05 µm"),
        (lambda path: writers.write_svs(path, LEVELS, mpp=0.055), "0.055 µm"),
        (_dpi(50_800, 25_400), "not square"),
        (lambda path: writers.write_svs(path, LEVELS, mpp=264.58), "96 dpi"),
        (lambda path: Image.fromarray(IMAGE).save(path, "JPEG", dpi=(300, 300)), "300 dpi"),
    ],
)
def test_a_missing_or_absurd_pixel_size_is_refused_unless_given(tmp_path, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(PixelSizeError, match=f"a.tif: .*{cause}.*manifest's `mpp`"):
        open_slide(tmp_path / "a.tif")
    with open_slide(tmp_path / "a.tif", mpp=0.3) as slide:
        assert (slide.mpp, slide.width, slide.height) == (0.3, 512, 256)


@pytest.mark.parametrize(
    "write",
    [
        _dpi(50_800),
        lambda path: _plain(path, ome=True, metadata=MICRONS, resolution=(72, 72)),
        lambda path: _plain(path, imagej=True, resolution=(2, 2), metadata={"unit": "um"}),
        lambda path: Image.fromarray(IMAGE).save(path, "PNG", dpi=(50_800, 50_800)),
        write_jpeg_with_exif_resolution,
    ],
)
def test_a_stated_pixel_size_is_used_and_a_given_one_wins(tmp_path, write):
    write(tmp_path / "a.tif")
    with open_slide(tmp_path / "a.tif") as stated, open_slide(tmp_path / "a.tif", 100) as given:
        assert (stated.mpp, given.mpp) == (pytest.approx(0.5), 100)
        assert type(stated.mpp) is float


@pytest.mark.parametrize("mpp", [0, -1, float("nan"), float("inf")])
def test_a_given_pixel_size_must_be_a_size(tmp_path, mpp):
    with pytest.raises(PixelSizeError, match="above zero"):
        open_slide(writers.write_tiff(tmp_path / "a.tif", LEVELS), mpp)


def test_readers_import_nothing_heavy():
    heavy = {"ray", "torch", "scipy", "numba", "zarr", "czifile", "pydicom"}
    code = f"import sys, raysod.slides; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
