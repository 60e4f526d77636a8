import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
import zarr

from raysod.cohort import read_manifest
from raysod.errors import SlideError
from raysod.storage.paths import as_path
from raysod.store.foreign import FeatureFile, describe_feature_file, list_feature_files
from tests.store.feature_files import block, read, read_missing_cause

CORNERS = block(384, (51, 7))
TILE_IDS = np.arange(16) * 3


def write_store(path, version=3, height=512, transformation="identity", shape_ids=TILE_IDS):
    tile_spec = {"width": 256, "stride_width": 192, "stride_height": 192}
    attributes = {
        "slide_properties": {"shape": [8000, 9000], "mpp": 0.25},
        "tile_spec": {"tiles": tile_spec | {"mpp": 0.5, "base_downsample": 2.0}},
    }
    root = zarr.create_group(path, zarr_format=version, attributes=attributes)
    shapes = root.create_group("shapes/tiles")
    shapes.attrs["coordinateTransformations"] = [{"type": transformation}]
    x, y = CORNERS.T
    geometry = shapely.to_wkb(shapely.box(x, y, x + 512, y + height))
    table = pa.table({"tile_id": shape_ids, "geometry": geometry})
    pq.write_table(table, path / "shapes/tiles/shapes.parquet")
    return root


def add_table(root, name, row_ids=TILE_IDS[::-1], columns=("0", "1")):
    """The rows are in the reverse order of the shapes."""
    table = root.create_group(f"tables/{name}")
    table.attrs.update(region="tiles", instance_key="tile_id")
    table.create_array("X", data=CORNERS[::-1].astype(np.float32), chunks=(8, 2))
    table.create_array("obs/tile_id", data=row_ids)
    variables = table.create_group("var", attributes={"_index": "_index"})
    variables.create_array("_index", shape=(2,), dtype=str)[:] = np.array(columns)


@pytest.mark.parametrize("version", [2, 3])
def test_rows_are_matched_to_tiles_by_id(tmp_path, version):
    root = write_store(path := tmp_path / "tables/a.zarr", version)
    add_table(root, "uni_tiles")
    add_table(root, "uni_tiles_text_similarity", columns=("tumor", "stroma"))
    root.create_group("tables/tiles_graph")
    expected = FeatureFile("LazySlide", 16, 2, 512, (9000, 8000), "uni", 0.25)
    assert describe_feature_file(path, None) == expected
    assert read(path).stride == 384
    assert sorted(list_feature_files(path)) == sorted(f for f in path.rglob("*") if f.is_file())


def test_one_of_several_tables_is_selected_by_its_path(tmp_path):
    root = write_store(path := tmp_path / "a.zarr")
    with pytest.raises(SlideError, match=r"a.zarr: it has no tile features"):
        read(path)
    add_table(root, "uni_tiles")
    add_table(root, "conch_tiles")
    with pytest.raises(SlideError, match=r"a.zarr: .*\(conch_tiles, uni_tiles\).*zarr/tables/"):
        read(path)
    assert describe_feature_file(path / "tables/conch_tiles", None).encoder == "conch"
    assert not any("uni_tiles" in f.parts for f in list_feature_files(path / "tables/conch_tiles"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 256}, "not squares"),
        ({"transformation": "scale"}, "'scale' transformation"),
    ],
)
def test_tiles_that_cannot_be_located_have_no_grid(tmp_path, options, message):
    add_table(write_store(tmp_path / "a.zarr", **options), "uni_tiles")
    assert message in read_missing_cause(tmp_path / "a.zarr")


def test_a_table_of_other_tiles_is_refused(tmp_path):
    add_table(write_store(tmp_path / "a.zarr", shape_ids=TILE_IDS + 1), "uni_tiles")
    with pytest.raises(SlideError, match=r"a.zarr: the tile ids"):
        read(tmp_path / "a.zarr")


def test_a_missing_chunk_file_is_not_read_as_zeros(tmp_path):
    add_table(write_store(path := tmp_path / "a.zarr"), "uni_tiles")
    (path / "tables/uni_tiles/X/c/1/0").unlink()
    with pytest.raises(SlideError, match=r"a.zarr: chunk files .* are missing"):
        read(path)


def test_a_store_in_object_storage(tmp_path, s3):
    add_table(write_store(path := tmp_path / "a.zarr"), "uni_tiles")
    for file in list_feature_files(path):
        as_path(f"s3://lab/lazyslide/{file.relative_to(tmp_path)}").write_bytes(file.read_bytes())
    [entry] = read_manifest("s3://lab/lazyslide").entries
    assert (entry.slide_id, len(read(entry.features["features"]))) == ("a", 16)
