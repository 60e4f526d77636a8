import numpy as np
import pandas as pd
import pytest

import raysod
from raysod.localize import Localizer
from raysod.store.features import FeatureSet
from tests.pipelines.cohorts import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.fixture(scope="module")
def found(ray_session, tiny_features, tmp_path_factory):
    return raysod.submit("localize", manifest=tiny_features, out=tmp_path_factory.mktemp("out"))


def test_it_finds_the_lesions_and_says_what_its_threshold_does(found):
    metrics, maps = found.summary["metrics"], found.maps()
    assert metrics["test_ap"] > 0.95 and metrics["test_slide_auroc"] == 1
    marked = maps.groupby("slide_id")["score"].max().astype(float) > found.summary["tile_threshold"]
    labels = found.predictions.set_index("slide_id")["label"]
    assert metrics["test_clean_negatives"] == pytest.approx(1 - marked[labels == "normal"].mean())
    assert metrics["test_marked_positives"] == marked[labels == "tumor"].mean() == 1
    page = (found.folder / "report.html").read_text()
    assert "slide labels alone" in page and "90% of negative slides" in page


def test_no_outline_and_no_test_label_changes_the_model(found, tiny_features, tmp_path):
    rows = read_rows(tiny_features)
    for row in rows:
        row["annotation"] = ""
        if row["split"] == "test":
            row["label"] = "normal" if row["label"] == "tumor" else "tumor"
    manifest = write_rows(tmp_path / "m.csv", rows)
    blind = raysod.submit("localize", manifest=manifest, out=tmp_path, report=False)
    pd.testing.assert_frame_equal(blind.maps(), found.maps(), check_exact=True)
    assert blind.summary["tile_threshold"] == found.summary["tile_threshold"]
    assert blind.predictions["score"].equals(found.predictions["score"])


def test_ray_the_estimator_and_predict_agree(found, tiny_features):
    out, rows = found.folder.parent, read_rows(tiny_features)
    store = FeatureSet(out / "embeddings" / "features")
    slides = {r["slide_id"]: (store.read(r["slide_id"]), store.grid(r["slide_id"])) for r in rows}
    ids, labels = zip(
        *((r["slide_id"], r["label"]) for r in rows if r["split"] == "train"), strict=True
    )
    alone = Localizer().fit([slides[name] for name in ids], labels, patients=ids)
    expected = found.maps(slide_id="s07")["score"]
    np.testing.assert_allclose(alone.apply(slides["s07"])[0], expected, atol=1e-5)

    again = raysod.submit(
        "predict",
        model=found.folder,
        manifest=tiny_features,
        out=out,
        report=False,
        exports={"png": False},
    )
    assert again.maps(slide_id="s07")["score"].equals(expected)
    for name in ("test_ap", "test_clean_negatives", "test_slide_accuracy"):
        assert again.summary["metrics"][name] == found.summary["metrics"][name]
    assert "s07" in pd.read_csv(again.folder / "lesions.csv")["slide_id"].tolist()


def test_without_outlines_the_search_chooses_about_as_well_as_with_them(
    tiny_features, tmp_path, in_process
):
    rows = read_rows(tiny_features)
    for row in rows:
        row["annotation"] *= row["split"] == "test"
    grid = {"k": [3, 8], "r": [0, 1, 8]}
    manifest = write_rows(tmp_path / "m.csv", rows)
    search = raysod.submit("grid-search", manifest=manifest, out=tmp_path, grid=grid)
    table = search.results
    assert search.summary["selected_by"] == "val_agreement" and "val_ap" not in table
    assert table.loc[table["selected"], "val_agreement"].item() == table["val_agreement"].max()
    assert search.summary["metrics"]["test_ap"] > 0.85 * table["test_ap"].max()
    assert table["val_agreement"].corr(table["test_ap"]) > 0.9
