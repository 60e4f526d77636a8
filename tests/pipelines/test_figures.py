"""The figures that jobs report, against values that are computed from their predictions."""

import math
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import raysod
from raysod.cli.printing import show_result
from raysod.errors import RaysodError
from raysod.files import read_json
from raysod.mil.learner import Learner
from raysod.report.folder import RunFolder
from raysod.report.overview import overview
from raysod.report.tables import confusion
from raysod.report.viewer import Viewer
from tests.localize.training import shorten_training
from tests.mil.builders import QUICK, rows_of, witness_bags
from tests.mil.builders import write_rows as write_table
from tests.pipelines.cohorts import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("in_process")

COMMON_SETTINGS = {"report": False, "exports": None, "evaluation": {"resamples": 50}}
JOB_SETTINGS = {
    "grid-search": {"grid": {"k": 7, "r": 1, "importance": "linear"}},
    "train-mil": {"mil": QUICK.changed(epochs=8)},
}


def submit_job(job, directory, rows=None, **settings):
    if rows:
        settings["manifest"] = write_rows(directory / f"{job}.csv", rows)
    settings = COMMON_SETTINGS | JOB_SETTINGS.get(job, {}) | settings
    with shorten_training(15):
        return raysod.submit(job, out=directory, **settings)


def corrupt_slide(row, directory, transform):
    row["features"] = shutil.copy(row["features"], directory)
    with h5py.File(row["features"], "r+") as file:
        file["features"][:] = transform(file["features"][:])


def test_slide_auroc_is_the_positive_class_against_the_rest(tmp_path, tiny_features):
    rows = read_rows(tiny_features)
    for row in rows[:8:2] + rows[8:16:2]:
        row["label"] = "other"
    trained = submit_job(
        "train-mil", tmp_path, rows, positive="tumor", mil=QUICK.changed(epochs=12)
    )
    for result in (trained, submit_job("predict", tmp_path, rows, model=trained.folder)):
        table, metrics = result.predictions, result.summary["metrics"]
        table = table[table["slide_id"].isin(trained.predictions["slide_id"])]
        against_rest = table["label"] == "tumor", table["score"]
        assert metrics["test_slide_auroc"] == pytest.approx(roc_auc_score(*against_rest))
        assert metrics["test_slide_ap"] == pytest.approx(average_precision_score(*against_rest))
        scores = table[["score_normal", "score_other", "score_tumor"]]
        macro_auroc = roc_auc_score(table["label"], scores, multi_class="ovr")
        assert metrics["test_slide_macro_auroc"] == pytest.approx(macro_auroc)

        run = RunFolder(result.folder, result.summary)
        is_correct = dict(zip(table["slide_id"], table["label"] == table["predicted"], strict=True))
        outcomes = {row["id"]: row["outcome"] for row in Viewer.of(run, {}).listed}
        assert "wrong" in outcomes.values(), "no slide is confused between the other classes"
        assert {key: outcomes[key] == "right" for key in is_correct} == is_correct
        cells = [cell for _, cells in confusion(run)["rows"] for cell in cells]
        assert sum(count for count, is_right in cells if is_right) == sum(is_correct.values())


def test_without_a_positive_class_only_macro_figures_exist_and_select(tmp_path, tiny_features):
    rows = read_rows(tiny_features)
    for row in rows[:8:2]:
        row["label"] = "other"
    result = submit_job("train-mil", tmp_path, rows, variants=[{"learning_rate": 1e-9}, {}])
    results = result.results.set_index("method")
    assert not {"test_slide_auroc", "val_slide_auroc"} & set(results)
    assert result.summary["selected_by"] == "val_slide_macro_auroc"
    assert result.summary["selected"] == results["val_slide_macro_auroc"].idxmax()


def test_a_patient_is_positive_if_any_slide_is(tmp_path, tiny_features):
    rows = read_rows(tiny_features)
    training = [row for row in rows if row["split"] != "test"]
    trained = submit_job("train-mil", tmp_path, training, by_patient=True)
    # s07 and s15 are tumours, and the last slide of each patient is normal.
    patients = {"s06": "a", "s07": "b", "s14": "b", "s15": "c", "s22": "c", "s23": "d"}
    external = [
        row | {"patient": patients[row["slide_id"]], "split": ""}
        for row in rows
        if row["split"] == "test"
    ]
    result = submit_job("predict", tmp_path, external, model=trained.folder)
    expected_labels = {"a": "normal", "b": "tumor", "c": "tumor", "d": "tumor"}
    table = result.predictions.groupby("patient").first()
    labels, metrics = list(expected_labels.values()), result.summary["metrics"]
    assert metrics["test_slide_auroc"] == pytest.approx(roc_auc_score(labels, table["score"]))
    assert metrics["test_slide_accuracy"] == np.mean(table["predicted"] == labels)
    run = RunFolder(result.folder, result.summary)
    assert {row["patient"]: row["label"] for row in run.labelled(run.selected)} == expected_labels
    assert {
        patients[row["id"]]: row["label"] for row in Viewer.of(run, {}).listed
    } == expected_labels
    assert pd.read_csv(result.folder / "patients.csv")["label"].tolist() == labels


@pytest.mark.parametrize("job", ["localize", "grid-search", "train-mil"])
def test_outliers_steer_nothing_and_are_named(job, tmp_path, tiny_features, capsys):
    rows = read_rows(tiny_features)
    for index in (1, 4):
        corrupt_slide(rows[index], tmp_path, lambda x: 100 * x)
    for index in (0, 12):
        corrupt_slide(rows[index], tmp_path, lambda x: np.r_[x[:2] + 65_000, x[2:]])
    result = submit_job(job, tmp_path, rows)
    assert result.summary["metrics"]["test_ap"] > 0.45
    reported = {s["slide_id"]: s["excluded"] for s in result.summary["outlier_slides"]}
    assert reported == {"s00": False, "s01": True, "s04": True, "s12": False}
    assert result.summary["slides"] == {"train": 12, "val": 6, "test": 6}
    if job == "localize":
        again = submit_job("predict", tmp_path, rows, model=result.folder)
        assert again.summary["outlier_slides"] == result.summary["outlier_slides"]
    show_result(result)
    output, page = capsys.readouterr().out, overview(RunFolder(result.folder, result.summary), {})
    assert "s00: outliers in 2 of" in output and all(slide_id in output for slide_id in reported)
    assert dict(page["outliers"]).keys() == reported.keys()


def test_an_excluded_validation_slide_sets_no_threshold(tmp_path, tiny_features):
    rows = read_rows(tiny_features)
    expected = submit_job("train-mil", tmp_path, rows[:5] + rows[6:], name="without")
    corrupt_slide(rows[5], tmp_path, lambda x: 100 * x)
    actual = submit_job("train-mil", tmp_path, rows)
    assert actual.summary["metrics"] == expected.summary["metrics"]
    assert len({(r.folder / "model/decision.json").read_text() for r in (actual, expected)}) == 1

    for index in (13, 21):
        corrupt_slide(rows[index], tmp_path, lambda x: 100 * x)
    with pytest.raises(RaysodError, match="without the outliers s05, s13, s21"):
        submit_job("train-mil", tmp_path, rows, name="too-few", store=tmp_path / "other")


def test_folds_with_shuffled_labels_say_that_nothing_was_learned(tmp_path, capsys):
    bags = witness_bags(20)
    bags.labels[:] = np.arange(20) // 2 % 2
    path = write_table(tmp_path / "bags.csv", rows_of(bags))
    show_result(submit_job("train-mil", tmp_path, bags=path, folds=2))
    assert "may have learned nothing" in capsys.readouterr().out


def test_a_diverged_method_is_reported_and_the_next_one_is_saved(tmp_path, monkeypatch, capsys):
    accumulate = Learner.accumulate

    def diverge_with_abmil(learner, *arguments):
        is_abmil = learner.network.settings.aggregator == "abmil"
        return accumulate(learner, *arguments) * (math.nan if is_abmil else 1)

    monkeypatch.setattr(Learner, "accumulate", diverge_with_abmil)
    path = write_table(tmp_path / "bags.csv", rows_of(witness_bags(12)))
    settings = {"bags": path, "folds": 2, "mil": QUICK.changed(epochs=1)}
    alone = submit_job("train-mil", tmp_path, name="alone", **settings)
    result = submit_job("train-mil", tmp_path, variants=[{"aggregator": "abmil"}, {}], **settings)
    states = result.results.set_index("method")["state"].to_dict()
    assert states == {"gated-abmil": "finished", "abmil": "diverged"}
    assert result.predictions.equals(alone.predictions)
    assert len(read_json(result.folder / "model/model.json")["seen"]) == 12
    show_result(result)
    assert "Training diverged for abmil," in capsys.readouterr().out
