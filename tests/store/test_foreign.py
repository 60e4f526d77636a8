import re

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysod.errors import SlideError
from raysod.geometry import TileGrid
from raysod.store.foreign import (
    FeatureFile,
    contents,
    describe_feature_file,
    list_feature_files,
    read_feature_file,
    write_trident,
)
from tests.store.feature_files import CLAM, TRIDENT, block, read, read_missing_cause, save


def test_trident(tmp_path):
    path = save(tmp_path / "a.h5", block(512), TRIDENT)
    with h5py.File(path, "a") as file:
        file["features"].attrs["encoder"] = np.bytes_("uni_v2")
    grid = read(path, 0.25)
    assert (grid.size, grid.stride, grid.mpp, grid.width, grid.height) == (
        512,
        512,
        0.25,
        9000,
        8000,
    )
    about = FeatureFile("TRIDENT", 16, 2, 512, (9000, 8000), "uni_v2", None)
    assert describe_feature_file(path, None) == about


@pytest.mark.parametrize(
    ("pitch", "overlap"), [(384, 64), (768, 64), (1024, 0), (515, 0), (256, 0), (512, 128)]
)
def test_trident_coordinates_take_precedence_over_its_overlap(tmp_path, pitch, overlap):
    grid = read(save(tmp_path / "a.h5", block(pitch), TRIDENT | {"overlap": overlap}))
    assert (grid.size, grid.stride) == (512, pitch)


def test_an_older_trident_file_with_a_batch_axis_and_one_tile(tmp_path):
    attrs = {"patch_size": 256, "level0_magnification": 40, "target_magnification": 10}
    grid = read(save(tmp_path / "a.h5", np.array([[[2048, 0]]]), attrs))
    assert (len(grid), grid.size, grid.stride, grid.width) == (1, 1024, 1024, None)


def clam(folder, coords, attrs=CLAM):
    save(folder / "patches/a.h5", coords, attrs)
    return save(folder / "h5_files/a.h5", coords)


def test_clam_pieces_off_one_lattice_are_all_kept(tmp_path):
    coords = np.concatenate([block(1024, (37, 11)), block(1024, (3400, 3300))])
    path = clam(tmp_path, coords)
    grid = read(path)
    assert (len(grid), grid.size, grid.stride) == (32, 1024, 1024)
    about = describe_feature_file(path, None)
    assert (about.tool, about.slide_size) == ("CLAM", (20_000, 16_000))


@pytest.mark.parametrize(("downsample", "pitch", "size"), [(4, 512, 1024), (3.99, 768, 1021)])
def test_clam_overlap_asked_for_or_from_a_truncated_downsample(tmp_path, downsample, pitch, size):
    grid = read(clam(tmp_path, block(pitch), CLAM | {"downsample": (downsample, downsample)}))
    assert (grid.size, grid.stride) == (size, pitch)


def test_clam_without_its_patches_needs_the_tile_size(tmp_path):
    path = save(tmp_path / "a.h5", block(256))
    assert re.search("patches/a.h5.*tile_size_level0", read_missing_cause(path))
    grid = read(path, None, 512)
    assert (grid.size, grid.stride) == (512, 256)


def test_clam_patches_of_another_run_are_refused(tmp_path):
    path = clam(tmp_path, block(1024))
    save(tmp_path / "patches/a.h5", block(512), CLAM)
    with pytest.raises(SlideError, match="lists other tiles"):
        read(path)


@pytest.mark.parametrize("key", ["tile_size_um", "tile_size"])
def test_stamp_microns_become_pixels(tmp_path, key):
    order = np.random.default_rng(0).permutation(16)
    microns = block(256.0)[order].astype(np.float32)
    root = {key: 256.0, "tile_size_px": 224, "unit": "um", "extractor": "ctranspath"}
    path = save(tmp_path / "a.h5", microns, (), microns.astype(np.float16), "feats", root)
    grid, features = read_feature_file(path, 0.2522)
    assert (grid.size, grid.stride, features.dtype) == (1015, 1015, np.float32)
    assert np.abs(np.stack([grid.x, grid.y], axis=1) - features / 0.2522).max() <= 0.5
    assert grid.paint(np.arange(16)).tolist() == np.arange(16).reshape(4, 4).tolist()
    assert describe_feature_file(path, 0.2522).encoder == "ctranspath"
    assert re.search("microns.*mpp column", read_missing_cause(path))


def test_stamp_in_unknown_units_has_no_grid(tmp_path):
    path = save(tmp_path / "a.h5", block(224), name="feats", root={"tile_size": 224})
    assert "as STAMP does from version 2" in read_missing_cause(path)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_features_that_are_not_finite_are_refused(tmp_path, value):
    features = np.ones((16, 3))
    features[5, 1] = value
    with pytest.raises(SlideError, match=r"a.h5.*NaN or infinite"):
        read(save(tmp_path / "a.h5", block(512), TRIDENT, features))


@pytest.mark.parametrize(
    ("coords", "change", "words"),
    [
        (np.array([[0, 0], [512, 0], [0, 0]]), {}, r"more than one tile at \(0, 0\)"),
        (np.array([[0, np.nan]]), {}, "not on the slide"),
        (np.array([[0, 8000]]), {}, "not on the slide"),
        (np.zeros((0, 2)), {}, "no tiles"),
        (block(512), {"features": np.ones((15, 3))}, "one row a tile"),
        (block(512), {"features": np.ones(16)}, "one row a tile"),
        (block(512), {"name": "embeddings"}, "holds 'coords', 'embeddings'"),
        (block(512), {"attrs": {"patch_size_level0": "large"}}, "not a size"),
        (np.random.default_rng(0).permutation(400)[:80].reshape(-1, 2), {}, "overlap too much"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, coords, change, words):
    with pytest.raises(SlideError, match=f"a.h5: .*{words}"):
        read(save(tmp_path / "a.h5", coords, **{"attrs": TRIDENT} | change))


def test_files_that_cannot_be_opened_or_are_too_large(tmp_path, monkeypatch):
    path = save(tmp_path / "a.h5", block(512), TRIDENT)
    monkeypatch.setattr(contents, "MAX_TILES", 15)
    with pytest.raises(SlideError, match="over the limit"):
        describe_feature_file(path, None)
    path.write_bytes(path.read_bytes()[:-100])
    for name, words in [("a.h5", "HDF5"), ("none.h5", "HDF5"), ("a.pt", "No such file")]:
        with pytest.raises(SlideError, match=words):
            read(tmp_path / name)


@given(
    st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1),
    st.sampled_from([(448, 448), (461, 461), (1021, 767)]),
    st.sampled_from([(None, None, None), (0.2431, 9000, 8000)]),
)
def test_an_export_reads_back_equal(tmp_path_factory, cells, tile, slide):
    path = tmp_path_factory.getbasetemp() / "export.h5"
    y, x = np.array(sorted(cells)).T * tile[1]
    features = np.random.default_rng(0).normal(size=(len(x), 5)).astype(np.float32)
    write_trident(path, "Zoë", TileGrid(x, y, *tile, *slide), features, 224, "clip")
    grid, values = read_feature_file(path, None)
    assert (grid.x.tolist(), grid.y.tolist()) == (x.tolist(), y.tolist())
    assert (grid.size, grid.stride, grid.mpp, grid.width, grid.height) == (*tile, *slide)
    assert (values == features).all()
    assert describe_feature_file(path, None).encoder == "clip"


def test_an_export_has_tridents_attributes_and_no_nan(tmp_path):
    grid = TileGrid(np.array([0]), np.array([0]), 512, 512, 0.2431, 9000, 8000)
    with pytest.raises(SlideError, match="NaN"):
        write_trident(tmp_path / "a.h5", "a", grid, np.full((1, 3), np.nan), 256, "clip")
    assert not list(tmp_path.iterdir())
    write_trident(tmp_path / "a.h5", "a", grid, np.ones((1, 3)), 256, "clip")
    with h5py.File(tmp_path / "a.h5") as file:
        assert TRIDENT.items() <= dict(file["coords"].attrs).items()


@pytest.mark.parametrize("provenance", [None, {}, {"seen": [f"Zoë-{i}" for i in range(20_000)]}])
def test_provenance_survives_an_export(tmp_path, provenance):
    grid = TileGrid(np.array([0]), np.array([0]), 512, 512)
    write_trident(tmp_path / "a.h5", "a", grid, np.ones((1, 3)), 256, "clip", provenance)
    assert describe_feature_file(tmp_path / "a.h5", None).provenance == provenance


@pytest.mark.parametrize("value", ['{"seen": [', "[1]", 3])
def test_malformed_provenance_is_refused(tmp_path, value):
    path = save(tmp_path / "a.h5", block(512), TRIDENT, root={"raysod": value})
    with pytest.raises(SlideError, match=r"a.h5: .*'raysod' is not a JSON object"):
        describe_feature_file(path, None)


@pytest.mark.parametrize("name", ["mask", "feats", "qc/keep"])
def test_unknown_per_tile_arrays_are_refused_by_name(tmp_path, name):
    path = save(
        tmp_path / "a.h5", block(512), TRIDENT, root={"created_by": "Zoë", "center_crop": 1}
    )
    with h5py.File(path, "a") as file:
        file["annots"], file["thumbnail"] = np.zeros((1, 16, 1)), np.zeros((5, 5, 3))
    assert len(read(path)) == 16
    with h5py.File(path, "a") as file:
        file[name] = np.ones(16)
    with pytest.raises(SlideError, match=f"a.h5: .*unknown per-tile arrays .'{name}'"):
        read(path)


@pytest.mark.parametrize("name", ["coords_level", "unit", "tileOrigin", "x_offset", "is_centered"])
def test_unknown_metadata_about_the_coordinate_frame_is_named(tmp_path, name):
    path = save(tmp_path / "a.h5", block(512), TRIDENT | {name: 1})
    assert f"unknown metadata ('{name}')" in read_missing_cause(path)


def test_slide_level_and_augmented_features_are_refused(tmp_path):
    path = save(tmp_path / "a.h5", block(512), name="feats", root={"feat_type": "patient"})
    with pytest.raises(SlideError, match="feat_type is 'patient'"):
        read(path)
    with h5py.File(save(path, block(512), TRIDENT), "a") as file:
        file["augmented"] = np.arange(16) > 7
    with pytest.raises(SlideError, match="'augmented' marks"):
        read(path)


def test_values_in_another_file_are_refused(tmp_path):
    layout = h5py.VirtualLayout((16, 2), "f4")
    layout[:] = h5py.VirtualSource("absent.h5", "features", (16, 2))
    with h5py.File(save(tmp_path / "a.h5", block(512), TRIDENT), "a") as file:
        del file["features"]
        file.create_virtual_dataset("features", layout)
    with pytest.raises(SlideError, match="'features' are in another file"):
        read(tmp_path / "a.h5")


def test_custom_downsample_needs_an_explicit_tile_size(tmp_path):
    path = save(tmp_path / "a.h5", block(2048), CLAM | {"custom_downsample": 2})
    assert re.search("custom_downsample.*tile_size_level0", read_missing_cause(path))
    assert read(path, None, 2048).size == 2048


def test_a_patch_file_is_listed_only_where_it_is_read(tmp_path):
    path = clam(tmp_path, block(1024))
    assert list_feature_files(path) == [path, tmp_path / "patches/a.h5"]
    assert list_feature_files(path, 1024) == [path]
    assert list_feature_files(save(path, block(512), TRIDENT)) == [path]
