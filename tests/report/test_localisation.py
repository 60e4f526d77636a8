from dataclasses import replace

import numpy as np
import pytest
import shapely
from sklearn.metrics import average_precision_score

from raysod.files import write_json
from raysod.metrics.froc import RATES
from raysod.pipelines.outputs import write_predictions
from raysod.report.folder import RunFolder
from raysod.report.localisation import STEPS, localise
from tests.report.runs import cohort, write_run


def test_the_curves_give_back_the_figures_in_the_summary(tmp_path):
    slides = cohort(12)
    slides[1].lesion = None
    slides[3].lesion = shapely.MultiPolygon()
    slides[4].split = slides[5].split = "seen"
    slides[6].label = None
    run = write_run(tmp_path, slides)
    found, metrics = localise(run)["model"], run.summary["metrics"]

    assert list(found.ap) == ["s7", "s9", "s11"]
    assert found.ap["s7"] == pytest.approx(
        average_precision_score(found.truths["s7"], slides[7].scores)
    )
    assert np.mean(list(found.ap.values())) == pytest.approx(metrics["test_ap"])
    for curves, name in ((found.precisions, "test_ap"), (found.sensitivities, "test_auroc")):
        area = np.trapezoid(np.mean(curves, axis=0), STEPS)
        assert area == pytest.approx(metrics[name], abs=0.005)
    assert np.interp(RATES, *found.froc(8)).mean() == pytest.approx(metrics["test_froc"])


def test_there_is_no_froc_if_one_slide_lacks_a_pixel_size(tmp_path):
    slides = cohort(4)
    slides[2].grid = replace(slides[2].grid, mpp=None)
    found = localise(write_run(tmp_path, slides))["model"]
    assert len(found.ap) == 2 and found.froc(8) is None


def test_a_patients_bag_counts_once_and_seen_slides_never(tmp_path):
    slides = cohort(4)
    slides[3].split = "seen"
    run = write_run(tmp_path, slides)
    rows = [row | {"patient": "pq"[n // 2]} for n, row in enumerate(run.predictions["model"])]
    write_predictions(run.folder, rows)
    assert len(RunFolder(run.folder, run.summary).labelled("model")) == 3
    write_json(run.folder / "model" / "model.json", {"kind": "mil", "by_patient": True})
    assert len(RunFolder(run.folder, run.summary).labelled("model")) == 2


def test_nothing_is_measured_without_annotations(tmp_path):
    assert localise(write_run(tmp_path, [replace(s, lesion=None) for s in cohort(4)])) == {}
