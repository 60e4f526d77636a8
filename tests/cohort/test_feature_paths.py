import json

import pytest

from raysod.cohort import read_manifest
from tests.cohort.files import touch


def write_zarr_group(path, attributes, version=3):
    touch(path, "tables/uni_tiles/X/0.0")
    if version == 3:
        (path / "zarr.json").write_text(json.dumps({"attributes": attributes}))
    else:
        (path / ".zattrs").write_text(json.dumps(attributes))


def map_feature_paths(manifest, root):
    assert manifest.problems == []
    assert all(entry.slide is None for entry in manifest.entries)
    return {e.slide_id: str(e.features["features"].relative_to(root)) for e in manifest.entries}


@pytest.mark.parametrize(
    ("expected", "other_files"),
    [
        ("pt_files/{}.pt", []),
        ("pt_files/{}.pt", ["h5_files/{}.h5", "patches/{}.h5", "masks/{}.jpg", "stitches/{}.jpg"]),
        (
            "20x/features_uni/{}.h5",
            ["20x/patches/{}_patches.h5", "20x/slide_features_titan/{}.h5", "thumbnails/{}.jpg"],
        ),
        ("uni-4f2a/{}.h5", ["uni-4f2a/{}.jpg"]),
        (
            "tile_embeddings/{}.npz",
            [
                "tile_embeddings/{}.meta.json",
                "tiles/{}.coordinates.npz",
                "slide_embeddings/{}.npz",
                "preview/mask/{}.jpg",
            ],
        ),
        ("features/{}.pt", ["coordinates/{}.npy"]),
        ("{}.npy", []),
    ],
)
def test_a_tools_output_directory_gives_one_row_per_slide(tmp_path, expected, other_files):
    slide_ids = ["a.1", "007"]
    touch(tmp_path, "log.txt")
    touch(tmp_path, *(name.format(id_) for name in [expected, *other_files] for id_ in slide_ids))
    manifest = read_manifest(tmp_path)
    assert map_feature_paths(manifest, tmp_path) == {id_: expected.format(id_) for id_ in slide_ids}
    assert manifest.ignored == [tmp_path / "log.txt"]
    single_file = read_manifest(tmp_path / expected.format("a.1"))
    assert map_feature_paths(single_file, tmp_path) == {"a.1": expected.format("a.1")}


@pytest.mark.parametrize("slide", ["a.svs", "a.png"])
def test_slides_take_precedence_over_feature_files(tmp_path, slide):
    touch(tmp_path, slide, "features/a.h5")
    manifest = read_manifest(tmp_path)
    assert [(e.slide, e.features) for e in manifest.entries] == [(tmp_path / slide, {})]
    assert manifest.ignored == [tmp_path / "features/a.h5"]


def test_two_encoders_in_one_directory_are_a_problem(tmp_path):
    touch(tmp_path, "features_uni/a.h5", "features_conch/a.h5")
    [problem] = read_manifest(tmp_path).problems
    assert all(text in problem for text in ("uni/a.h5", "conch/a.h5", "one subdirectory"))


@pytest.mark.parametrize("version", [2, 3])
def test_lazyslide_stores_differ_from_ome_zarr_slides_by_content(tmp_path, version):
    write_zarr_group(tmp_path / "a.1.zarr", {"spatialdata_attrs": {}}, version)
    for path in (tmp_path, tmp_path / "a.1.zarr"):
        assert map_feature_paths(read_manifest(path), tmp_path) == {"a.1": "a.1.zarr"}
    table = "a.1.zarr/tables/uni_tiles"
    assert map_feature_paths(read_manifest(tmp_path / table), tmp_path) == {"a.1": table}

    write_zarr_group(tmp_path / "b.ome.zarr", {"multiscales": []}, version)
    for path in (tmp_path, tmp_path / "b.ome.zarr"):
        entries = read_manifest(path).entries
        assert [(e.slide_id, e.slide) for e in entries] == [("b", tmp_path / "b.ome.zarr")]

    (tmp_path / "m.csv").write_text("slide\na.1.zarr\nb.ome.zarr")
    [problem] = read_manifest(tmp_path / "m.csv").problems
    assert "row 2: a.1.zarr is not a slide; call its column 'features'" in problem
