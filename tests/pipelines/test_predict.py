import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

import raysod
from raysod.errors import InputError
from raysod.files import read_json, write_json
from raysod.mil import Classifier
from tests.encoders.cohorts import small_training
from tests.pipelines.cohorts import read_rows, write_features, write_rows
from tests.pipelines.training import in_this_process

pytestmark = pytest.mark.usefixtures("ray_session")

QUIET = {"report": False, "evaluation": {"resamples": 50}}
GRID = {"k": 7, "r": 1, "alpha": 1, "tau": 0}
COLUMNS = ["method", "slide_id", "score", "predicted", "label"]


def predict(model, manifest, out, **changes):
    usual = QUIET | {"exports": None}
    return raysod.submit("predict", model=model, manifest=manifest, out=out, **usual | changes)


@pytest.fixture(scope="module")
def fitted(ray_session, tiny_features, tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    with in_this_process():
        return raysod.submit("grid-search", manifest=tiny_features, out=out, grid=GRID, **QUIET)


def assert_repeats(again, first):
    new = again.predictions[~again.predictions["seen"]].reset_index(drop=True)
    own = first.predictions[first.predictions["method"] == first.summary["selected"]]
    pd.testing.assert_frame_equal(new[COLUMNS], own[COLUMNS], check_exact=True)
    maps = again.maps()
    pd.testing.assert_frame_equal(
        maps[maps["slide_id"].isin(new["slide_id"])].reset_index(drop=True),
        first.maps(),
        check_exact=True,
    )
    tested = {k: v for k, v in first.summary["metrics"].items() if k.startswith("test_")}
    assert (
        again.summary["metrics"].items()
        >= {
            k: v for k, v in tested.items() if "slide_auroc_" not in k and "slide_auprc_" not in k
        }.items()
    )


def test_the_same_store_repeats_the_job_exactly_and_seen_slides_count_for_nothing(
    fitted, tiny_features
):
    again = predict(fitted.folder, tiny_features, fitted.folder.parent)
    assert_repeats(again, fitted)
    seen = [row["slide_id"] for row in read_rows(tiny_features) if row["split"] != "test"]
    assert again.summary["seen_slides"] == seen


@pytest.mark.parametrize("classes", [2, 3])
def test_a_mil_model_repeats_its_job_too(tiny_features, tmp_path, classes, in_process):
    rows = read_rows(tiny_features)
    for row in rows[:8:2] + rows[8:16:2] if classes == 3 else ():
        row["label"] = "other"
    manifest = write_rows(tmp_path / "m.csv", rows)
    settings = {"mil": {"epochs": 2}, "positive": "tumor"}
    first = raysod.submit("train-mil", manifest=manifest, out=tmp_path, **settings, **QUIET)
    assert_repeats(predict(first.folder / "model", manifest, tmp_path), first)
    if classes == 2:
        (first.folder / "model/decision.json").unlink()
        with pytest.raises(InputError, match=r"incomplete: it has no decision\.json"):
            predict(first.folder / "model", manifest, tmp_path)
    weights = first.folder / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        Classifier.load(weights.parent)


def test_external_validation_by_site_and_patient(fitted, tiny_features, tmp_path):
    rows = [row for row in read_rows(tiny_features) if row["split"] == "test"]
    # A training slide is known by its contents, whatever it is now called.
    rows.append(read_rows(tiny_features)[0] | {"slide_id": "renamed"})
    for number, row in enumerate(rows):
        row |= {"site": "AAAABBB"[number], "patient": f"p{(0, 0, 1, 2, 3, 4, 5)[number]}"}
        row |= {"split": "", "label": row["label"].upper()}
    result = predict(fitted.folder, write_rows(tmp_path / "m.csv", rows), tmp_path, sensitivity=1)
    table, summary = result.predictions, result.summary
    assert summary["seen_slides"] == ["renamed"]
    assert set(table["label"]) == {"normal", "tumor"}
    site = table[table["site"] == "A"]
    auroc = roc_auc_score(site["label"], site["score"])
    assert summary["by_site"]["A"]["metrics"]["test_slide_auroc"] == auroc
    assert [summary["by_site"][name]["slides"] for name in "AB"] == [4, 2]

    patients = pd.read_csv(result.folder / "patients.csv", index_col="patient")
    np.testing.assert_allclose(patients["score"], table.groupby("patient")["score"].max())
    assert (patients.loc["p0", "label"], summary["by_patient"]["patients"]) == ("tumor", 5)
    weakest = min(read_json(fitted.folder / "model" / "decision.json")["decision"]["positives"])
    assert ((table["raw_score"] >= weakest) == (table["predicted"] == "tumor")).all()


def test_what_the_model_does_not_know_is_refused(fitted, tiny_features, tiny_slides, tmp_path):
    write_features(tmp_path / "wide.h5", np.ones((1, 20)), np.zeros((1, 2), int))
    manifest = write_rows(tmp_path / "m.csv", [{"features": "wide.h5", "label": "benign"}])
    with pytest.raises(InputError, match=r"(?s)values: 16 there, 20 now.*not 'benign'"):
        predict(fitted.folder, manifest, tmp_path)
    with pytest.raises(InputError, match="needs a `features` column"):
        predict(fitted.folder, tiny_slides, tmp_path)
    with pytest.raises(InputError, match="not a model's folder"):
        predict(tmp_path, tiny_features, tmp_path)


def test_a_copied_model_brings_its_trained_encoder_and_maps_a_folder_of_slides(
    tiny_slides, tmp_path, monkeypatch, in_process
):
    settings = {"encoders": "vit", "tiling": {"tile_px": 64}, "training": small_training()}
    first = raysod.submit(
        "grid-search", manifest=tiny_slides, out=tmp_path / "old", grid=GRID, **settings, **QUIET
    )
    results, summary = first.results.set_index("method"), first.summary
    assert results["kind"].value_counts().to_dict() == {"k2": 2, "probability": 1, "attention": 1}
    assert set(first.predictions["method"]) == {summary["selected"], *summary["baselines"]}
    assert first.maps("vit-probability")["score"].between(0, 1).all()
    assert first.maps("vit-attention")["score"].nunique() > 1
    rival = summary["best_baseline"]
    assert results.loc[rival, "val_ap"] == results.loc[list(summary["baselines"]), "val_ap"].max()
    gain = results.loc[summary["selected"], "test_ap"] - results.loc[rival, "test_ap"]
    assert summary["difference_from_best_baseline"]["test_ap"]["difference"] == pytest.approx(gain)

    model, maps = shutil.copytree(first.folder / "model", tmp_path / "model"), first.maps()
    shutil.rmtree(tmp_path / "old")
    about = read_json(model / "model.json")
    about["features"]["precision"] = "bf16"
    write_json(model / "model.json", about)
    folder = Path(read_rows(tiny_slides)[0]["slide"]).parent
    with pytest.raises(InputError, match=r"tiling\.tile_px: 64 there, 32 now"):
        predict(model, folder, tmp_path, tiling={"tile_px": 32})
    with pytest.raises(InputError, match="is not made as the features of"):
        predict(model, folder, tmp_path, encoders="tests.pipelines.factories:colours")

    monkeypatch.setattr("raysod.devices.supports", lambda precision, _: precision == "fp32")
    again = predict(model, folder, tmp_path, exports={}, report=True)
    assert again.summary["features"]["vit"]["precision"] == "fp32"
    assert "fitted on bf16 embeddings; these are fp32" in again.summary["notes"][-1]
    both = maps.merge(again.maps(), on=["slide_id", "x", "y"])
    assert len(both) == len(maps)
    assert spearmanr(both["score_x"], both["score_y"]).statistic > 0.9
    assert len(list((again.folder / "heatmaps").glob("synthetic*.png"))) == 12
    assert (again.folder / "lesions.csv").exists() and (again.folder / "report.html").exists()
    assert again.plot_slide(maps["slide_id"][0]).axes

    about["features"]["encoder"]["source"] = "tests.pipelines.factories:colours"
    write_json(model / "model.json", about)
    with pytest.raises(InputError, match="runs Python code"):
        predict(model, folder, tmp_path, name="untrusted")


def test_a_k2_model_refuses_features_without_coordinates(fitted, tmp_path):
    value_count = fitted.summary["features"]["features"]["recipe"]["imported"]["values"]
    np.save(tmp_path / "a.npy", np.ones((5, value_count)))
    with pytest.raises(InputError, match=r"a k2 model cannot predict.*a.npy: it has no tile coord"):
        predict(fitted.folder, tmp_path / "a.npy", tmp_path / "out")
