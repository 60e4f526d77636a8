import json
import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

from raysod.errors import SlideError
from raysod.storage.paths import as_path
from raysod.store.foreign import FeatureFile, describe_feature_file, list_feature_files
from tests.store.feature_files import CLAM, TRIDENT, block, read, read_missing_cause, save


def save_torch(path, value, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def save_patches(path, coordinates, attributes):
    with h5py.File(save(path, coordinates, attributes), "a") as file:
        del file["features"]
    return path


@pytest.mark.parametrize(
    ("dtype", "is_zip"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.float64, True), (torch.float16, False)],
)
def test_clam_pt_files_take_coordinates_from_h5_files(tmp_path, dtype, is_zip):
    # A transposed view with an offset into its storage.
    tensor = torch.tensor(np.vstack([np.ones(16), *block(1024).T]), dtype=dtype)[1:].T
    tensor.requires_grad_()
    path = save_torch(tmp_path / "pt_files/a.1.pt", tensor, _use_new_zipfile_serialization=is_zip)
    h5_file = save(tmp_path / "h5_files/a.1.h5", block(1024))
    assert read(path, None, 512).size == 512
    patch_file = save_patches(tmp_path / "patches/a.1.h5", block(1024), CLAM)
    assert list_feature_files(path) == [path, h5_file, patch_file]
    expected = FeatureFile("CLAM", 16, 2, 1024, (20_000, 16_000), None, None)
    assert describe_feature_file(path, None) == expected
    assert read(path).stride == 1024
    h5_file.unlink()
    assert read(path).stride == 1024


@pytest.mark.parametrize(
    ("rows", "message"), [(slice(1, None), "lists other tiles"), ([1, 0, *range(2, 16)], "values")]
)
def test_an_h5_file_of_another_run_is_refused(tmp_path, rows, message):
    path = save_torch(tmp_path / "pt_files/a.pt", torch.tensor(block(1024)[rows]).float())
    save(tmp_path / "h5_files/a.h5", block(1024))
    with pytest.raises(SlideError, match=f"a.pt: .*h5_files/a.h5: .*{message}"):
        read(path, None, 1024)


@pytest.mark.parametrize(("dtype", "order"), [("<f4", "C"), (">f8", "F")])
def test_trident_pt_files_hold_numpy_arrays(tmp_path, dtype, order):
    path = save_torch(tmp_path / "features_uni/a.pt", block(512).astype(dtype, order=order))
    save_patches(tmp_path / "patches/a_patches.h5", block(512), TRIDENT)
    assert (read(path).size, describe_feature_file(path, None).tool) == (512, "TRIDENT")


def test_archives_with_their_own_coordinates(tmp_path):
    members = {"features": 1.0 * block(512), "coords": block(512), "patch_size_level0": 512}
    np.savez(tmp_path / "a.npz", **members)
    save_torch(tmp_path / "a.pt", {name: torch.tensor(value) for name, value in members.items()})
    assert [read(tmp_path / name).size for name in ("a.npz", "a.pt")] == [512, 512]
    np.savez(tmp_path / "a.npz", **members, valid=np.ones(16, bool))
    with pytest.raises(SlideError, match=r"a.npz: .*unknown per-tile arrays .'valid'"):
        read(tmp_path / "a.npz")


class MakeDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)


def test_pickled_code_is_not_executed(tmp_path):
    payload = MakeDirectory(tmp_path / "executed")
    save_torch(tmp_path / "a.pt", payload)
    save_torch(tmp_path / "b.pt", np.array([1, "text"], dtype=object))
    np.save(tmp_path / "c.npy", np.array([payload]))
    np.savez(tmp_path / "d.npz", features=np.array([payload]))
    save_torch(tmp_path / "e.pt", payload, _use_new_zipfile_serialization=False)
    (tmp_path / "f.pt").write_bytes(pickle.dumps(payload))
    messages = {"a.pt": "os.makedirs", "b.pt": "dtype 'O8'", "c.npy": "pickled", "d.npz": "pickled"}
    for name, message in (messages | dict.fromkeys(["e.pt", "f.pt"], "os.makedirs")).items():
        with pytest.raises(SlideError, match=f"{name}: .*{message}"):
            read(tmp_path / name)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(8), "slide-level embedding"),
        (torch.ones(3, 4, 8), r"shape \(3, 4, 8\)"),
        (torch.ones(0, 8), "no tiles"),
        (torch.ones(3, 8, dtype=torch.complex64), "complex64"),
        (torch.ones(3, 2, dtype=torch.int64), "coordinates, not features"),
        (torch.eye(3).to_sparse(), "sparse"),
        ([torch.ones(3, 8)], "a list"),
        ({"fc.weight": torch.ones(3, 8)}, "holds 'fc.weight'"),
        (torch.ones(1, 1).expand(10**7, 8), "over the limit"),
    ],
)
def test_other_tensors_are_refused_with_the_cause(tmp_path, value, message):
    with pytest.raises(SlideError, match=f"a.pt: .*{message}"):
        describe_feature_file(save_torch(tmp_path / "a.pt", value), None)


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz"])
def test_truncated_files_are_refused(tmp_path, suffix):
    path = tmp_path / f"features/a{suffix}"
    save_patches(tmp_path / "patches/a.h5", block(1024), CLAM)
    save_torch(path, torch.tensor(1.0 * block(1024)))
    if suffix != ".pt":
        {".npy": np.save, ".npz": np.savez}[suffix](path, 1.0 * block(1024))
    assert len(read(path)) == 16
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(SlideError, match=f"a{suffix}: cannot be read"):
        read(path)


def test_a_truncated_legacy_file_is_refused(tmp_path):
    path = save_torch(tmp_path / "a.pt", torch.ones(16, 4), _use_new_zipfile_serialization=False)
    save_patches(tmp_path / "patches/a.h5", block(1024), CLAM)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(SlideError, match=r"a.pt: its storage has 252 bytes"):
        read(path)


def write_slide2vec(root, suffix=".pt", annotation="", order=slice(None), **overrides):
    coordinates, tiles = block(336), root / "tiles" / annotation
    tiles.mkdir(parents=True)
    x, y = coordinates.T
    np.savez(tiles / "a.1.coordinates.npz", tile_index=np.arange(16), x=x, y=y)
    tiling = {
        "slide": {"dimensions": [9000, 8000], "base_spacing_um": 0.25},
        "tiling": {"tile_size_lv0": 448, "step_px_lv0": 336},
        "artifact": {"coordinate_space": overrides.pop("coordinate_space", "level0_px")},
    }
    (tiles / "a.1.coordinates.meta.json").write_text(json.dumps(tiling))
    path = root / "tile_embeddings" / annotation / f"a.1{suffix}"
    save_torch(path, torch.tensor(coordinates).half())
    if suffix == ".npz":
        np.savez(path, features=1.0 * coordinates[order], tile_index=np.arange(16)[order])
    metadata = {
        "artifact_type": "tile_embeddings",
        "num_tiles": 16,
        "feature_dim": 2,
        "tile_size_lv0": 448,
        "encoder_name": "virchow2",
        "compatibility": {"output_variant": "cls"},
        "coordinates_npz_path": str(tiles / "a.1.coordinates.npz"),
    }
    path.with_name("a.1.meta.json").write_text(json.dumps(metadata | overrides))
    return path


@pytest.mark.parametrize(
    "options", [{}, {"annotation": "tumor"}, {"suffix": ".npz", "order": slice(None, None, -1)}]
)
def test_slide2vec_output_is_read_after_a_move(tmp_path, options):
    relative_path = write_slide2vec(tmp_path / "old", **options).relative_to(tmp_path / "old")
    path = shutil.move(tmp_path / "old", tmp_path / "new") / relative_path
    expected = FeatureFile("slide2vec", 16, 2, 448, (9000, 8000), "virchow2-cls", 0.25)
    assert describe_feature_file(path, None) == expected
    assert read(path).stride == 336
    assert sorted(list_feature_files(path)) == sorted((tmp_path / "new").rglob("a.1.*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"artifact_type": "hierarchical_embeddings"}, "'hierarchical_embeddings'"),
        ({"num_tiles": 15}, "num_tiles"),
        ({"tile_size_lv0": 224}, "lists other tiles"),
    ],
)
def test_inconsistent_slide2vec_output_is_refused(tmp_path, overrides, message):
    with pytest.raises(SlideError, match=f"a.1.pt: .*{message}"):
        read(write_slide2vec(tmp_path, **overrides))


def test_slide2vec_output_without_usable_coordinates_has_no_grid(tmp_path):
    path = write_slide2vec(tmp_path, coordinate_space="um")
    assert "is 'um', not level0_px" in read_missing_cause(path)
    shutil.rmtree(tmp_path / "tiles")
    assert "put slide2vec's tiles directory" in read_missing_cause(path)


def test_slide2vec_before_version_3_has_a_structured_coordinate_array(tmp_path):
    path = save_torch(tmp_path / "features/a.pt", torch.tensor(1.0 * block(448)))
    (tmp_path / "coordinates").mkdir()
    table = np.rec.fromarrays([*block(448).T, np.full(16, 448)], names="x,y,tile_size_lv0")
    np.save(tmp_path / "coordinates/a.npy", table)
    assert (read(path).size, describe_feature_file(path, None).tool) == (448, "slide2vec")


@pytest.mark.parametrize("suffix", [".pt", ".npz"])
def test_files_and_their_sidecars_in_object_storage(tmp_path, s3, suffix):
    root = as_path(f"s3://lab/slide2vec{suffix}")
    for file in list_feature_files(write_slide2vec(tmp_path / "out", suffix)):
        (root / str(file.relative_to(tmp_path / "out"))).write_bytes(file.read_bytes())
    assert read(root / f"tile_embeddings/a.1{suffix}").stride == 336


def test_manifests_and_hdf5_files_are_read_without_torch(tmp_path):
    save(tmp_path / "a.h5", block(512), TRIDENT)
    save_torch(tmp_path / "b.pt", torch.ones(3, 8))
    code = f"""
import sys
from raysod.cohort import read_manifest
from raysod.storage.paths import as_path
from raysod.store.foreign import list_feature_files, read_feature_file
h5_file, pt_file = (entry.features["features"] for entry in read_manifest("{tmp_path}").entries)
read_feature_file(h5_file, None), list_feature_files(pt_file)
print(sorted({{"torch", "zarr"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
