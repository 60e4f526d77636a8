from itertools import pairwise

import numpy as np
import pyarrow.dataset as ds
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysod.errors import InputError, SlideError
from raysod.files import file_stem, fingerprint, read_json, write_json
from raysod.geometry import TileGrid
from raysod.store.features import FeatureSet, Source, StoredSlide, tile_table
from raysod.store.staging import Staging

GRID = TileGrid(np.arange(10) * 7, np.zeros(10, int), 7, 7, 0.25, 100, 50)
VALUES = np.arange(30, dtype=np.float32).reshape(10, 3)
SLIDE = StoredSlide.of("007", Source("content", {"mpp": 0.25}, "stat"), GRID, (3, 4))


def part(rows):
    return tile_table("007", GRID.take(rows), {"embedding": VALUES[rows], "a": VALUES[rows, 0]})


@pytest.fixture
def features(tmp_path):
    features = FeatureSet(tmp_path / "clip")
    features.start({"encoder": "x"}, "fp32")
    return features


def test_parts_in_any_order_and_repeated_commit_once_and_whole(features):
    staging, cuts = Staging(features, SLIDE, 3), [slice(0, 4), slice(4, 5), slice(5, 10)]
    for index in (2, 0, 2):
        staging.add(index, part(cuts[index]))
    assert (staging.missing(), features.describe("007")) == ([1], None)
    assert ds.dataset(features.folder).count_rows() == 0
    for index in (1, 0):
        staging.add(index, part(cuts[index]))
    assert features.describe("007") == SLIDE
    np.testing.assert_array_equal(features.read("007"), VALUES)
    np.testing.assert_array_equal(features.read("007", "a"), VALUES[:, 0])
    assert features.grid("007").x.tolist() == GRID.x.tolist()
    assert ds.dataset(features.folder).to_table()["slide_id"].to_pylist() == ["007"] * 10
    assert not staging.folder.exists()


@given(st.lists(st.integers(1, 700), min_size=1, max_size=4), st.randoms())
def test_blocks_and_rows_are_those_of_the_whole_slide(tmp_path_factory, sizes, random):
    features, ends = FeatureSet(tmp_path_factory.mktemp("set")), np.cumsum([0, *sizes])
    values = np.arange(ends[-1] * 3, dtype=np.float32).reshape(-1, 3)
    grid = TileGrid(np.arange(ends[-1]), np.zeros(ends[-1], int), 1, 1)
    table = tile_table("007", grid, {"embedding": values})
    features.write(SLIDE, [table[start:stop] for start, stop in pairwise(ends)])
    np.testing.assert_array_equal(np.concatenate(list(features.blocks("007"))), values)
    rows = np.sort(random.choices(range(ends[-1]), k=random.randrange(30))).astype(int)
    np.testing.assert_array_equal(features.take("007", rows), values[rows])


def test_a_write_that_fails_halfway_leaves_what_was_there(features):
    def tables():
        yield part(slice(0, 5))
        raise OSError("disk full")

    features.write(SLIDE, [part(slice(None))])
    with pytest.raises(OSError, match="disk full"):
        features.write(SLIDE, tables())
    np.testing.assert_array_equal(features.read("007"), VALUES)
    assert sorted(path.name for path in features.folder.iterdir()) == ["007.parquet", "_store.json"]


def test_a_file_cut_short_counts_as_missing(features):
    features.write(SLIDE, [part(slice(None))])
    features.path("007").write_bytes(features.path("007").read_bytes()[:-50])
    assert features.describe("007") is None


def test_nan_is_refused():
    with pytest.raises(SlideError, match="NaN"):
        tile_table("007", GRID, {"embedding": VALUES * np.nan})


def test_a_later_format_is_refused(features):
    path = features.folder / "_store.json"
    write_json(path, read_json(path) | {"format_version": 2})
    with pytest.raises(InputError, match="upgrade raysod"):
        features.record()


@given(st.lists(st.text(max_size=300) | st.text("aA._/", max_size=3), unique=True, max_size=8))
def test_any_ids_give_distinct_visible_file_names(ids):
    stems = [file_stem(slide_id) for slide_id in ids]
    assert len({stem.lower() for stem in stems}) == len(ids)
    assert all(stem[0].isalnum() and "/" not in stem and len(stem.encode()) < 200 for stem in stems)


def test_a_fingerprint_sees_one_changed_byte_and_not_the_name(tmp_path):
    data = bytearray(3_000_000)
    for name in "ab":
        (tmp_path / name).write_bytes(data)
    data[1_234_567] = 1
    (tmp_path / "c").write_bytes(data)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")
