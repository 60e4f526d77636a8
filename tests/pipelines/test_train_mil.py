import csv
import os
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from sklearn.metrics import roc_auc_score

from raysod.config.loading import load_job
from raysod.config.mil_jobs import TrainMilJob
from raysod.errors import InputError, RaysodError
from raysod.files import read_json
from raysod.mil import Classifier, cross_validation, fit, read_bags
from raysod.pipelines.catalogue import job_class
from raysod.pipelines.train_mil import train_mil
from raysod.store.features import FeatureSet
from tests.mil.builders import QUICK, rows_of, witness_bags, write_mnist
from tests.mil.builders import write_rows as write_table
from tests.pipelines.cohorts import read_rows, write_rows
from tests.processes.forking import list_descendants

pytestmark = pytest.mark.usefixtures("ray_session")
JOBS = Path(__file__).parents[2] / "jobs"


def job(out, mil=QUICK, **settings):
    return TrainMilJob(out=out, mil=mil, evaluation={"resamples": 20}, report=False, **settings)


def table(result, name):
    return pq.read_table(result.folder / name).to_pylist()


def predictions(result):
    with (result.folder / "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_slides_get_the_outputs_that_k2_gets(tmp_path, tiny_features, in_process):
    rows = read_rows(tiny_features)
    rows[-1] |= {"label": "", "split": "", "annotation": ""}
    manifest = write_rows(tmp_path / "manifest.csv", rows)
    settings = job(
        tmp_path, QUICK.changed(epochs=12), manifest=manifest, variants=[{}, {"csc": True}]
    )
    result = train_mil(settings)
    results = table(result, "results.parquet")
    chosen = max(results, key=lambda row: row["val_ap"])
    assert [row["method"] for row in results if row["selected"]] == [chosen["method"]]
    assert result.summary["selected"] == chosen["method"]
    assert chosen["test_ap"] > 0.5
    assert chosen["test_ap_low"] <= chosen["test_ap"] <= chosen["test_ap_high"]
    assert results[0]["parameters"] < results[1]["parameters"]
    assert results[0]["flops"] < results[1]["flops"]
    assert len(table(result, "history.parquet")) == 24

    saved = read_json(result.folder / "model/model.json")
    new = {row["slide_id"] for row in rows if row["split"] in ("test", "")}
    assert {slide["slide_id"] for slide in saved["seen"]} == {r["slide_id"] for r in rows} - new
    own = [row for row in predictions(result) if row["method"] == chosen["method"]]
    assert {row["slide_id"] for row in own} == new
    model, maps = Classifier.load(result.folder / "model"), table(result, "maps")
    features = FeatureSet(tmp_path / "embeddings" / chosen["encoder"])
    for row in own:
        probabilities, scores = model.predict(features.read(row["slide_id"]))
        assert float(row["raw_score"]) == probabilities[1]
        assert (row["predicted"] == "tumor") == (probabilities[1] > saved["threshold"])
        key = row["method"], row["slide_id"]
        assert [t["score"] for t in maps if (t["method"], t["slide_id"]) == key] == list(scores)

    assert train_mil(settings).summary == result.summary
    with pytest.raises(InputError, match="other settings"):
        train_mil(job(tmp_path, manifest=manifest))


def test_test_labels_change_no_weight_and_no_score(tmp_path, tiny_features, in_process):
    rows, other = read_rows(tiny_features), {"tumor": "normal", "normal": "tumor"}
    flipped = [
        row | {"label": other[row["label"]], "annotation": ""} if row["split"] == "test" else row
        for row in rows
    ]
    results = [
        train_mil(
            job(
                tmp_path,
                QUICK.changed(patience=2),
                name=name,
                manifest=write_rows(tmp_path / f"{name}.csv", own),
            )
        )
        for name, own in (("plain", rows), ("flipped", flipped))
    ]
    assert len({(r.folder / "model/model.safetensors").read_bytes() for r in results}) == 1
    a, b = ([(row["score"], row["predicted"]) for row in predictions(r)] for r in results)
    assert a == b


def test_folds_on_ray_train_equal_the_plain_loop(tmp_path):
    path = write_table(tmp_path / "bags.csv", rows_of(witness_bags(15)))
    result = train_mil(job(tmp_path, bags=path, folds=3, repeats=2))
    bags, patients = read_bags(path)
    found = {(row["repeat"], row["slide_id"]): row for row in predictions(result)}
    assert len(found) == 30
    scores = np.zeros((2, 15))
    for fold in cross_validation(bags.labels, patients, 3, 2):
        model = fit(QUICK, bags.take(fold.train), seed=fold.seed)
        for bag in fold.test:
            row = found[str(fold.repeat), bags.ids[bag]]
            scores[fold.repeat, bag] = model.probabilities(bags[bag])[1]
            assert float(row["score"]) == pytest.approx(scores[fold.repeat, bag], abs=1e-6)
            assert row["fold"] == str(fold.fold)
    metrics = result.summary["metrics"]
    assert metrics["test_slide_accuracy"] == pytest.approx(((scores > 0.5) == bags.labels).mean())
    aucs = [roc_auc_score(bags.labels, repeat) for repeat in scores]
    assert metrics["test_slide_auroc"] == pytest.approx(np.mean(aucs))
    assert metrics["test_slide_auroc_sd"] == pytest.approx(np.std(aucs, ddof=1))
    assert "selected_by" not in result.summary
    assert len(read_json(result.folder / "model/model.json")["seen"]) == 15


def test_a_patients_slides_form_one_bag_and_stay_in_one_fold(tmp_path, tiny_features, in_process):
    rows = read_rows(tiny_features)
    for number, row in enumerate(rows):
        # Half of the patients have a tumour slide and a normal one.
        row |= {"patient": f"p{number // 2 if number < 12 else number % 6 + 6}", "split": ""}
    manifest = write_rows(tmp_path / "manifest.csv", rows)
    settings = job(tmp_path, QUICK.changed(patience=2), manifest=manifest, by_patient=True, folds=3)
    result = train_mil(settings)
    found = predictions(result)
    assert len(found) == 24
    assert len({(row["patient"], row["score"], row["fold"]) for row in found}) == 12
    assert {row["label"] for row in found if row["patient"] == "p0"} == {"tumor"}
    assert result.summary["slides"] == {"cross-validated": 12}
    attention = [t["score"] for t in table(result, "maps") if t["slide_id"] in ("s00", "s01")]
    assert sum(attention) == pytest.approx(1, abs=1e-5)
    assert 0 < result.summary["metrics"]["test_ap"] <= 1


def test_copies_of_a_slide_may_not_fall_in_two_folds(tmp_path, tiny_features):
    rows = [row | {"split": ""} for row in read_rows(tiny_features)[:4]]
    for row in rows[:2]:
        copy = tmp_path / f"copy-{row['slide_id']}.h5"
        copy.write_bytes(Path(row["features"]).read_bytes())
        rows.append(row | {"slide_id": copy.stem, "features": copy})
    with pytest.raises(InputError, match="copies of one file"):
        train_mil(job(tmp_path, manifest=write_rows(tmp_path / "manifest.csv", rows), folds=6))


@pytest.mark.parametrize("positive", [None, "tumor"])
def test_three_classes(tmp_path, tiny_features, in_process, positive):
    rows = read_rows(tiny_features)
    for row in rows[:8:2]:
        row["label"] = "other"
    manifest = write_rows(tmp_path / "manifest.csv", rows)
    result = train_mil(job(tmp_path, manifest=manifest, positive=positive))
    found, classes = predictions(result), ["normal", "other", "tumor"]
    scores = np.array([[float(row[f"score_{name}"]) for name in classes] for row in found])
    assert [row["predicted"] for row in found] == [classes[best] for best in scores.argmax(1)]
    shown = scores[:, 2] if positive else scores.max(1)
    assert [float(row["score"]) for row in found] == pytest.approx(shown)
    expected = roc_auc_score([row["label"] for row in found], scores, multi_class="ovr")
    assert result.summary["metrics"]["test_slide_macro_auroc"] == pytest.approx(expected)
    assert ("test_slide_auroc" in result.summary["metrics"]) == bool(positive)
    assert ("test_ap" in result.summary["metrics"]) == bool(positive)


def test_mnist_bags_draw_their_attention(tmp_path, in_process):
    data = {"benchmark": "mnist-bags", "data": write_mnist(tmp_path / "mnist")}
    result = train_mil(job(tmp_path, mnist={"train": 30, "test": 12}, **data))
    assert result.summary["metrics"]["test_nines_share"] > 0.5
    assert (result.folder / "attention.png").read_bytes().startswith(b"\x89PNG")


def training_workers():
    return [p for p in list_descendants(psutil.Process()) if "RayTrainWorker" in title(p)]


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def test_two_workers_share_a_fit_and_one_that_is_killed_resumes(tmp_path, tiny_features):
    # Eleven training slides and five for validation: the shards are uneven.
    rows = [row for row in read_rows(tiny_features) if row["slide_id"] not in ("s00", "s04")]
    settings = {"manifest": write_rows(tmp_path / "manifest.csv", rows), "workers": 2}
    settings |= {"mil": QUICK.changed(epochs=30, dropout=0.1), "checkpoint_seconds": 0}
    whole = train_mil(job(tmp_path, name="whole", **settings))
    assert whole.summary["metrics"]["val_ap"] > 0.5

    killed, saves, ended = [], {}, threading.Event()

    def kill_after_some_epochs():
        while not ended.wait(0.002):
            for path in (tmp_path / "broken/work").glob("*/fits/*/checkpoint.safetensors"):
                with safe_open(path, "np") as file:
                    saves[path.stat().st_mtime_ns] = epochs = (
                        file.metadata()["history"].count("]") - 1
                    )
                if epochs >= 5 and not killed:
                    killed.append(training_workers()[-1])
                    os.kill(killed[0].pid, signal.SIGKILL)

    watcher = threading.Thread(target=kill_after_some_epochs)
    watcher.start()
    try:
        broken = train_mil(job(tmp_path, name="broken", **settings))
    finally:
        ended.set()
        watcher.join()
    assert killed
    assert list(saves.values()) == sorted(saves.values()), "training started again from nothing"
    assert predictions(broken) == predictions(whole)
    assert table(broken, "history.parquet") == table(whole, "history.parquet")


def test_a_fit_that_diverges_fails_with_its_name(tmp_path, tiny_features, in_process):
    settings = QUICK.changed(csc=True, layers=64, learning_rate=1, noise=10, epochs=50)
    with pytest.raises(RaysodError, match="gated-abmil-csc: training diverged"):
        train_mil(job(tmp_path, settings, manifest=tiny_features))


def test_what_cannot_work_is_refused_before_training(tmp_path):
    path = write_table(tmp_path / "bags.csv", rows_of(witness_bags(8)))
    with pytest.raises(InputError, match="workers is 9, but Ray has room for 2"):
        train_mil(job(tmp_path, bags=path, folds=2, workers=9, name="a"))
    write_table(path, [*rows_of(witness_bags(8)), *[[0, "big", *[1] * 8]] * 10_001])
    with pytest.raises(InputError, match="bag big has 10,001 instances"):
        train_mil(job(tmp_path, QUICK.changed(aggregator="nlmil"), bags=path, folds=2, name="b"))


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["bags=a.csv", "manifest=b.csv"], "each name the data"),
        (["repeats=2"], "give --folds too"),
        (["variants=[{atom: 4}]"], "did you mean 'atoms'"),
        (["variants=[{atoms: 4}, {atoms: 8}]"], "lists gated-abmil twice"),
        (["folds=3", "encoders=[vit]"], "would have seen the test folds"),
        (["benchmark=mnist-bags", "folds=3"], "its own test bags"),
    ],
)
def test_contradictory_settings_are_refused(assignments, message):
    with pytest.raises(InputError, match=message):
        load_job(TrainMilJob, assignments=assignments)


@pytest.mark.parametrize("path", sorted(JOBS.glob("csc-mil-*.yaml")), ids=lambda path: path.stem)
def test_the_papers_job_files_load(path):
    text = path.read_text()
    kind = job_class("tune-mil" if "job: tune-mil" in text else "train-mil")
    loaded = load_job(kind, path, {} if "benchmark:" in text else {"manifest": "slides.csv"})
    assert kind.model_validate(loaded.model_dump(mode="json")).decisive() == loaded.decisive()
