"""What commit 4b417f5 stored opens, resumes and predicts as it did. See write_version_1.py."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import raysod
from raysod.errors import InputError
from raysod.store.export import export_trident
from raysod.store.features import FeatureSet
from tests.encoders.cohorts import small_training
from tests.pipelines.cohorts import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("in_process", "short_localize")

GRID = {"k": 4, "r": 1, "alpha": 1, "tau": 0}
MIL = {"epochs": 2, "embedding": [16], "attention_width": 8, "members": 1}
ENCODER = {"encoders": "vit", "tiling": {"tile_px": 32}, "training": small_training()}
MANIFESTS = {
    "slides-out": "slides/manifest.csv",
    "features-out": "features/manifest.csv",
    "three-out": "features/three-classes.csv",
}
RUNS = {
    "slides-out/k2": ("grid-search", ENCODER | {"grid": GRID, "report": True}),
    "features-out/localize": ("localize", {"exports": {"png_px": 64}}),
    "features-out/mil": ("train-mil", {"mil": MIL}),
    "features-out/folds": ("train-mil", {"mil": MIL | {"csc": True}, "folds": 2}),
    "three-out/k2": ("grid-search", {"grid": GRID, "positive": "tumor"}),
    "three-out/mil": ("train-mil", {"mil": MIL, "positive": "tumor"}),
}


@pytest.fixture
def lab(tmp_path):
    with tarfile.open(Path(__file__).with_name("version_1.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def submit_job(job, lab, run, **settings):
    out, name = run.split("/")
    paths = {"manifest": lab / MANIFESTS[out], "out": lab / out, "name": name}
    usual = {"report": False, "evaluation": {"resamples": 20}}
    return raysod.submit(job, **paths | usual | settings)


@pytest.mark.parametrize("run", RUNS)
def test_a_result_opens_and_resumes_unchanged(lab, run):
    stored = json.loads((lab / run / "summary.json").read_text())
    maps = pd.read_parquet(lab / run / "maps").query("method == @stored['selected']")
    slide_id = maps["slide_id"].iloc[0]
    opened = raysod.open_result(lab / run)
    heatmap = opened.heatmap(slide_id)
    np.testing.assert_array_equal(
        heatmap[~np.isnan(heatmap)], maps.loc[maps["slide_id"] == slide_id, "score"]
    )
    assert opened.plot_slide(slide_id).axes and len(opened.results) and len(opened.predictions)

    paths = [*lab.glob(f"{run}/**/*.*"), *lab.glob("*/e*/*/*.*"), *lab.glob("*/split.json")]
    before = {p: p.read_bytes() for p in paths if p.name not in ("run.json", "summary.json")}
    job, settings = RUNS[run]
    assert submit_job(job, lab, run, **settings).summary["metrics"] == stored["metrics"]
    assert {path: path.read_bytes() for path in before} == before
    assert not (lab / run / "earlier").exists()


@pytest.mark.parametrize("run", RUNS)
def test_a_model_predicts_as_it_did(lab, run):
    expected = raysod.open_result(lab / run.replace("/", "/predict-"))
    model = shutil.copytree(lab / run / "model", lab / "model")
    actual = submit_job("predict", lab, run, model=model, out=lab / "new", exports=None)
    columns = expected.predictions.columns
    pd.testing.assert_frame_equal(actual.predictions[columns], expected.predictions, atol=1e-3)
    pd.testing.assert_frame_equal(actual.maps(), expected.maps(), atol=1e-3)


def test_a_store_is_extended_with_its_trained_encoder(lab, in_process):
    features = FeatureSet(lab / "slides-out/embeddings/vit")
    slide_id = features.slide_ids()[0]
    expected = features.read(slide_id).copy()
    raysod.delete_embeddings(lab / "slides-out/embeddings", "vit", [slide_id])
    paths = {"manifest": lab / MANIFESTS["slides-out"], "out": lab / "slides-out"}
    raysod.submit("embed", report=False, **paths, **ENCODER)
    np.testing.assert_allclose(features.read(slide_id), expected, atol=1e-4)
    assert not in_process
    assert export_trident(features.folder, lab / "h5") == 8


def test_a_missing_model_is_rebuilt_and_nothing_is_lost(lab):
    run = "features-out/localize"
    predictions = (lab / run / "predictions.csv").read_bytes()
    (lab / run / "notes.txt").write_text("mine")
    shutil.rmtree(lab / run / "model")
    submit_job("localize", lab, run, **RUNS[run][1])
    assert (lab / run / "model/model.safetensors").exists()
    assert (lab / run / "earlier/1/predictions.csv").read_bytes() == predictions
    assert len(list(lab.glob(f"{run}/earlier/1/heatmaps/*.png"))) == 5
    assert (lab / run / "notes.txt").read_text() == "mine"


def test_a_one_against_the_rest_model_refuses_another_spelling_of_its_class(lab):
    rows = read_rows(lab / MANIFESTS["three-out"])
    rows[1]["label"] = "tumour"
    settings = {"manifest": write_rows(lab / "m.csv", rows), "model": lab / "three-out/k2"}
    with pytest.raises(InputError, match="not 'tumour'"):
        submit_job("predict", lab, "three-out/spelling", **settings)
