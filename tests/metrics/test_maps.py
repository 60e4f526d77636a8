import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import metrics as sk

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.metrics import map_metrics
from raysod.metrics.maps import measure_maps
from raysod.metrics.rules import fit_threshold, slide_scores


@st.composite
def slides(draw):
    """A map with few levels (so with ties), many, or one; truth with one class or both."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    tissue = rng.random((draw(st.integers(1, 14)), draw(st.integers(1, 14)))) < 0.7
    tissue[0, 0] = True
    rows, cols = np.nonzero(tissue)
    levels = draw(st.sampled_from([1, 2, 11, 1000]))
    scores = rng.integers(levels, size=len(rows)) ** draw(st.sampled_from([1, 3])) - 2.0
    truth = rng.random(len(rows)) < draw(st.sampled_from([0.3, 0.1, 0.6, 0, 1]))
    return scores, truth, TileGrid(cols * 7, rows * 7, 7, 7)


def scaled(scores):
    return (scores - scores.min()) / np.ptp(scores) if np.ptp(scores) else np.full(len(scores), 0.5)


def decided(truth, called):
    with warnings.catch_warnings(action="ignore"):
        return {
            "accuracy": sk.accuracy_score(truth, called),
            "dice": sk.f1_score(truth, called, zero_division=0),
            "precision": sk.precision_score(truth, called, zero_division=0),
            "recall": sk.recall_score(truth, called, zero_division=0),
            "balanced_accuracy": sk.balanced_accuracy_score(truth, called),
            "mcc": sk.matthews_corrcoef(truth, called),
        }


@given(slides())
def test_ranking_metrics_equal_scikit_learn(slide):
    scores, truth, grid = slide
    found = map_metrics(scores, truth, grid)
    if not truth.any():
        assert np.isnan([found["ap"], found["auroc"], found["auprc"]]).all()
        return
    precision, recall, _ = sk.precision_recall_curve(truth, scores)
    assert found["ap"] == pytest.approx(sk.average_precision_score(truth, scores))
    assert found["auprc"] == pytest.approx(sk.auc(recall, precision))
    auroc = np.nan if truth.all() else sk.roc_auc_score(truth, scores)
    assert found["auroc"] == pytest.approx(auroc, nan_ok=True)


@given(slides(), st.integers(0, 10))
def test_thresholded_metrics_equal_scikit_learn(slide, step):
    scores, truth, grid = slide
    found, unit = map_metrics(scores, truth, grid), scaled(scores)
    for name, value in decided(truth, unit > step / 10).items():
        assert found[f"{name}_curve"][step] == pytest.approx(value)
    adaptive = 2 * unit.mean()
    if np.ptp(scores) and np.isclose(unit, adaptive).any():
        return  # A tile at the threshold falls either way with the order of the sum.
    for way, called in (("adaptive", unit > adaptive), ("adaptive_backward", unit < adaptive)):
        for name, value in decided(truth, called).items():
            assert found[f"{way}_{name}"] == pytest.approx(value)
    labels, count = ndimage.label(grid.paint(unit > adaptive), np.ones((3, 3)))
    areas = [labels[box].size for box in ndimage.find_objects(labels)]
    assert found["dispersal"] == pytest.approx(np.mean(areas) / count if count else 0)


@given(slides())
def test_maps_measured_together_equal_each_alone(slide):
    scores, truth, grid = slide
    maps = np.stack([scores, -scores, scores**2], axis=1)
    together = measure_maps(maps, truth, grid)
    for column in range(3):
        for name, value in map_metrics(maps[:, column], truth, grid).items():
            np.testing.assert_array_equal(together[name][column], value)


@given(slides())
def test_decision_rules_equal_scipy(slide):
    scores, _, grid = slide
    maps = np.stack([scores, -scores], axis=1)
    found = slide_scores(maps, grid)
    for column, values in enumerate(maps.T):
        smooth = ndimage.gaussian_filter(grid.paint(values), 1, mode="constant")[grid.cells]
        assert found["smoothed_max"][column] == pytest.approx(smooth.max(), abs=1e-6)
        assert found["top5"][column] == pytest.approx(np.sort(values)[-5:].mean())


@given(slides())
def test_the_fitted_threshold_has_the_best_balanced_accuracy(slide):
    scores, truth, _ = slide
    if truth.any() and not truth.all():
        fpr, tpr, _ = sk.roc_curve(truth, scores)
        reached = sk.balanced_accuracy_score(truth, scores > fit_threshold(scores, truth))
        assert reached == pytest.approx((1 + (tpr - fpr).max()) / 2)


def test_smoothing_does_not_need_tiles_in_lattice_order():
    grid = TileGrid(np.array([500, 0, 100, 610]), np.array([0, 30, 30, 120]), 100, 100)
    values = np.array([1.0, 5, 4, 9])
    smooth = ndimage.gaussian_filter(grid.paint(values), 1, mode="constant")[grid.cells]
    assert slide_scores(values[:, None], grid)["smoothed_max"] == pytest.approx([smooth.max()])


def test_a_constant_map_scores_the_prevalence_by_ap_and_more_by_trapezoid():
    grid = TileGrid(np.arange(10), np.zeros(10, int), 1, 1)
    found = map_metrics(np.zeros(10), np.arange(10) < 2, grid)
    assert (found["ap"], found["auprc"], found["auroc"]) == pytest.approx((0.2, 0.6, 0.5))


@pytest.mark.parametrize("scores", [[1.0, np.nan], [1.0], [[1.0, 2.0]]])
def test_a_map_that_does_not_fit_its_slide_is_refused(scores):
    with pytest.raises(InputError, match="the map"):
        map_metrics(scores, [True, False], TileGrid(np.arange(2), np.zeros(2, int), 1, 1))
