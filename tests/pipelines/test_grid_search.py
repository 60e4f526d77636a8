import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.metrics import average_precision_score, roc_auc_score

from raysod.cohort import read_annotation
from raysod.config.annotations import AnnotationSettings
from raysod.config.jobs import GridSearchJob
from raysod.errors import InputError
from raysod.k2 import Prospector
from raysod.pipelines.grid_search import grid_search
from raysod.pipelines.terminal import Terminal
from raysod.store.features import FeatureSet
from tests.pipelines.cohorts import TILE, read_rows, write_box, write_rows
from tests.pipelines.training import in_this_process

pytestmark = pytest.mark.usefixtures("ray_session")

GRID = {"k": [4, 7], "r": [0, 1], "alpha": [0.05, 1], "tau": [0, 1]}
ONE = {"k": 7, "r": 1, "alpha": 1, "tau": 0}


def job(manifest, out, **changes):
    usual = {"grid": GRID, "evaluation": {"resamples": 50}, "report": False}
    return GridSearchJob(manifest=manifest, out=out, **usual | changes)


@pytest.fixture(scope="module")
def searched(ray_session, tiny_features, tmp_path_factory):
    return grid_search(job(tiny_features, tmp_path_factory.mktemp("searched")))


def slides_of(result, manifest, split):
    """Slides, labels and, by plain geometry, truth."""
    features = FeatureSet(result.folder.parent / "embeddings" / "features")
    rows = [row for row in read_rows(manifest) if row["split"] == split]
    slides = [(features.read(row["slide_id"]), features.grid(row["slide_id"])) for row in rows]
    truths = [
        shapely.contains_xy(lesion_of(row), grid.x + TILE / 2, grid.y + TILE / 2)
        for row, (_, grid) in zip(rows, slides, strict=True)
    ]
    return slides, np.array([row["label"] for row in rows]), truths


def lesion_of(row):
    if not row["annotation"]:
        return shapely.Polygon()
    return read_annotation(Path(row["annotation"]), AnnotationSettings(), size=None)


def mean_ap(maps, truths):
    # scikit-learn computes in the scores' own precision.
    pairs = zip(maps, truths, strict=True)
    return np.mean([average_precision_score(t, m.astype(float)) for m, t in pairs if t.any()])


def test_every_configuration_gives_the_numbers_of_a_prospector_fitted_alone(
    searched, tiny_features
):
    train, test = (slides_of(searched, tiny_features, split) for split in ("train", "test"))
    results = searched.results
    assert len(results) == results["method"].nunique() == 2 * 2 * 5
    for row in results.to_dict("records"):
        settings = {key: row[key] for key in ("k", "r", "importance", "alpha", "tau")}
        alone = Prospector(**settings, rule=row["slide_rule"]).fit(*train[:2])
        assert row["test_ap"] == pytest.approx(
            mean_ap(alone.transform(test[0]), test[2]), abs=1e-12
        )
        auroc = roc_auc_score(test[1], alone.decision_function(test[0]))
        assert row["test_slide_auroc"] == pytest.approx(auroc, abs=1e-12)


def test_the_outputs_are_the_chosen_models(searched, tiny_features):
    results, summary = searched.results.set_index("method"), searched.summary
    assert results.loc[summary["selected"], "val_ap"] == results["val_ap"].max()
    assert results.index[results["selected"]].tolist() == [summary["selected"]]
    assert summary["metrics"]["test_ap"] > 0.4  # Chance is about 0.1.
    low, high = summary["intervals"]["test_ap"]
    assert low <= summary["metrics"]["test_ap"] <= high

    slides, labels, _ = slides_of(searched, tiny_features, "test")
    model = Prospector.load(searched.folder / "model")
    maps = pd.read_parquet(searched.folder / "maps")
    assert maps.columns.tolist() == ["method", "slide_id", "x", "y", "score"]
    np.testing.assert_array_equal(maps["score"], np.concatenate(model.transform(slides)))
    np.testing.assert_array_equal(maps["x"], np.concatenate([grid.x for _, grid in slides]))
    image = searched.heatmap(maps["slide_id"][0])
    np.testing.assert_array_equal(image[~np.isnan(image)], model.transform(slides[:1])[0])

    predictions = pd.read_csv(searched.folder / "predictions.csv")
    assert predictions["label"].tolist() == labels.tolist()
    assert predictions["predicted"].tolist() == model.predict(slides).tolist()
    np.testing.assert_allclose(predictions["raw_score"], model.decision_function(slides))
    assert predictions["score"].between(0, 1).all()
    assert predictions["score"].rank().equals(predictions["raw_score"].rank())


def test_the_test_slides_labels_and_outlines_decide_nothing(
    searched, tiny_features, tmp_path, in_process
):
    rows = read_rows(tiny_features)
    write_box(tmp_path / "other.xml", 0, 0, 500)
    for row in (row for row in rows if row["split"] == "test"):
        flipped = row["label"] == "normal"
        row |= {"label": "tumor" if flipped else "normal", "annotation": "other.xml" * flipped}
    other = grid_search(job(write_rows(tmp_path / "m.csv", rows), tmp_path))
    assert other.summary["selected"] == searched.summary["selected"]
    assert other.summary["metrics"]["test_ap"] < 0.3
    chosen = [c for c in searched.results if not c.startswith("test_")]
    pd.testing.assert_frame_equal(other.results[chosen], searched.results[chosen])
    pd.testing.assert_frame_equal(*(r.predictions.drop(columns="label") for r in (other, searched)))


def test_with_no_annotations_no_splits_and_an_unlabelled_slide(tiny_features, tmp_path, in_process):
    names = {"normal": "Lobular", "tumor": "Ductal"}
    rows = [
        {"features": r["features"], "label": names[r["label"]]} for r in read_rows(tiny_features)
    ]
    rows[0]["label"] = ""
    manifest = write_rows(tmp_path / "m.csv", rows)
    with pytest.raises(InputError, match="--positive"):
        grid_search(job(manifest, tmp_path))
    with pytest.raises(InputError, match="needs annotated validation slides"):
        grid_search(job(manifest, tmp_path, positive="ductal", evaluation={"select_by": "dice"}))
    result = grid_search(job(manifest, tmp_path, positive="ductal", grid=ONE))
    assert result.summary["selected_by"] == "val_agreement"
    assert result.summary["slides"] == {"train": 15, "val": 4, "test": 4, "unlabelled": 1}
    predictions = result.predictions.set_index("slide_id")
    assert pd.isna(predictions.loc["s00", "label"])
    assert set(predictions["predicted"]) <= set(names.values())
    assert set(result.maps()["slide_id"]) == set(predictions.index)


def test_a_run_is_resumed_refused_set_aside_or_overwritten(
    searched, tiny_features, tmp_path, monkeypatch, capsys
):
    rows = read_rows(tiny_features)
    manifest, progress = write_rows(tmp_path / "m.csv", rows), Terminal.progress

    @contextmanager
    def interrupted(terminal, title, *arguments):
        stops = iter([lambda: signal.raise_signal(signal.SIGINT)])
        with progress(terminal, title, *arguments) as advance:
            yield (lambda _: next(stops, list)()) if title == "Searching" else advance

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Terminal, "progress", interrupted)
        grid_search(job(manifest, tmp_path, overwrite=True))
    result = grid_search(job(manifest, tmp_path, overwrite=True))
    assert re.search("Searching: (5/5|10/10|15/15) ", capsys.readouterr().err)
    pd.testing.assert_frame_equal(result.results, searched.results)
    again = grid_search(job(manifest, tmp_path)).summary
    assert again == result.summary | {"settings": result.summary["settings"] | {"overwrite": False}}
    assert "Sprites" not in capsys.readouterr().err

    with pytest.raises(InputError, match=r"other settings \(seed: 0 there, 1 now\)"):
        grid_search(job(manifest, tmp_path, seed=1))

    bare = next(row for row in rows if row["split"] == "test" and row["annotation"])
    bare["annotation"] = ""
    with in_this_process():
        changed = grid_search(job(write_rows(manifest, rows), tmp_path))
    assert changed.summary["positive_slides_without_annotation"] == [bare["slide_id"]]
    earlier = pd.read_parquet(result.folder / "earlier" / "1" / "results.parquet")
    pd.testing.assert_frame_equal(earlier, searched.results)

    with in_this_process():
        replaced = grid_search(job(manifest, tmp_path, grid=ONE, overwrite=True))
    assert len(replaced.results) == 2
    assert len(list((result.folder / "maps").iterdir())) == 1


def test_a_copy_of_a_training_slide_among_the_test_slides_is_refused(tiny_features, tmp_path):
    rows = read_rows(tiny_features)
    copy = shutil.copy(rows[0]["features"], tmp_path / "copy.h5")
    rows.append(rows[0] | {"slide_id": "copy", "features": copy, "split": "test"})
    with pytest.raises(InputError, match=r"'copy' \(test\) and 's00' \(train\) are copies"):
        grid_search(job(write_rows(tmp_path / "m.csv", rows), tmp_path))
