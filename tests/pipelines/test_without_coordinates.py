"""Jobs on imported features that have no tile coordinates."""

import h5py
import numpy as np
import pandas as pd
import pytest

import raysod
from raysod.cohort import Entry
from raysod.config.jobs import AnyJob
from raysod.errors import InputError
from raysod.pipelines.check import check
from raysod.pipelines.sources import Origin
from raysod.store.export import export_trident
from raysod.store.features import Source
from tests.pipelines.cohorts import read_rows, write_rows
from tests.pipelines.training import in_this_process
from tests.store.feature_files import CLAM, block, save

pytestmark = pytest.mark.usefixtures("ray_session")

SETTINGS = {"report": False, "evaluation": {"resamples": 20}}
MIL_SETTINGS = SETTINGS | {"mil": {"epochs": 2}}


@pytest.fixture(scope="module")
def npy_manifest(tiny_features, tmp_path_factory):
    """The cohort `tiny_features` as bare arrays, in the same row order."""
    directory, rows = tmp_path_factory.mktemp("npy"), read_rows(tiny_features)
    for row in rows:
        with h5py.File(row["features"]) as file:
            row["features"] = str(directory / f"{row['slide_id']}.npy")
            np.save(row["features"], file["features"][()])
    return write_rows(directory / "manifest.csv", rows)


@pytest.fixture(scope="module")
def mil_result(ray_session, npy_manifest, tmp_path_factory):
    settings = MIL_SETTINGS | {"report": True, "out": tmp_path_factory.mktemp("mil")}
    with in_this_process():
        return raysod.submit("train-mil", manifest=npy_manifest, **settings)


def test_mil_results_do_not_depend_on_coordinates(mil_result, tiny_features, tmp_path, in_process):
    located = raysod.submit("train-mil", manifest=tiny_features, out=tmp_path, **MIL_SETTINGS)
    pd.testing.assert_frame_equal(mil_result.predictions, located.predictions)
    assert mil_result.maps()["score"].tolist() == located.maps()["score"].tolist()
    assert "test_ap" in located.summary["metrics"].keys() - mil_result.summary["metrics"].keys()
    assert "<html" in (mil_result.folder / "report.html").read_text("utf-8")


def test_cross_validation_takes_a_mix_of_files(npy_manifest, tiny_features, tmp_path, in_process):
    rows = read_rows(npy_manifest)[:12] + read_rows(tiny_features)[12:]
    manifest = write_rows(tmp_path / "m.csv", rows)
    result = raysod.submit("train-mil", manifest=manifest, out=tmp_path, folds=2, **MIL_SETTINGS)
    assert len(result.predictions) == 24
    maps = result.maps()
    assert set(maps["slide_id"][maps["x"].isna()]) == {row["slide_id"] for row in rows[:12]}


def test_no_output_has_coordinates(mil_result, tmp_path):
    store = mil_result.folder.parent / "embeddings" / "features"
    for table in (mil_result.maps(), pd.read_parquet(store)):
        assert table[["x", "y"]].isna().all(axis=None)
    assert export_trident(store, tmp_path) == 24
    with h5py.File(next(tmp_path.glob("*.h5"))) as file:
        assert list(file) == ["features"]
    with pytest.raises(InputError, match="without tile coordinates"):
        mil_result.heatmap(mil_result.maps()["slide_id"][0])


def test_predict_takes_a_directory_of_arrays(mil_result, npy_manifest, tmp_path):
    result = raysod.submit(
        "predict", model=mil_result.folder, manifest=npy_manifest.parent, out=tmp_path, **SETTINGS
    )
    new = result.predictions[~result.predictions["seen"]]
    expected = mil_result.predictions.query("method == @mil_result.summary['selected']")
    assert new["score"].tolist() == expected["score"].tolist()
    assert not (result.folder / "lesions.csv").exists()


@pytest.mark.parametrize(
    ("job", "settings"),
    [("grid-search", {}), ("localize", {}), ("train-mil", {"evaluation": {"select_by": "ap"}})],
)
def test_jobs_that_need_coordinates_stop_before_any_work(npy_manifest, tmp_path, job, settings):
    with pytest.raises(InputError, match=rf"{job} .*24 of the 24 .*npy: it has no tile coord"):
        raysod.submit(job, manifest=npy_manifest, out=tmp_path, **settings)
    assert not list(tmp_path.rglob("*.parquet"))


def test_stored_features_without_coordinates_are_refused_too(mil_result, npy_manifest):
    output_directory = mil_result.folder.parent
    assert check(AnyJob(manifest=npy_manifest, out=output_directory)).problems == []
    with pytest.raises(InputError, match="imported without tile coordinates"):
        raysod.submit("localize", manifest=npy_manifest, out=output_directory)


def test_a_new_or_changed_sidecar_file_is_a_difference(tmp_path):
    path = save(tmp_path / "h5_files/a.h5", block(1024))
    origin = Origin(Entry("a", features={"features": path}), "features")
    sources = [origin.source()]
    for patch_size in (256, 128):
        save(tmp_path / "patches/a.h5", block(1024), CLAM | {"patch_size": patch_size})
        sources.append(origin.source())
        assert sources[-2].stat != sources[-1].stat
        assert "sidecars" in sources[-2].differences(sources[-1])[0]
    released_source = Source(sources[0].content, {}, "")
    assert released_source.differences(sources[-1]) == []
