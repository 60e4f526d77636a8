import numpy as np
import pytest
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import f1_score

from raysod.geometry import TileGrid
from raysod.metrics import Case
from raysod.metrics.decision import Decision, fit_calibration, fit_tile_threshold

GRID = TileGrid(np.arange(50), np.zeros(50, int), 1, 1)


def decision(slope=1.0, intercept=0.0, positives=(1.0,)):
    return Decision("top5", False, 0, slope, intercept, 0, positives)


def test_calibration_is_platt_scaling():
    positive = np.arange(60) % 3 == 0
    scores = 500 + 40 * (positive + np.random.default_rng(0).normal(size=60))
    slope, intercept = _sigmoid_calibration(scores, positive)
    found = decision(*fit_calibration(scores, positive)).probability(scores)
    np.testing.assert_allclose(found, 1 / (1 + np.exp(slope * scores + intercept)), atol=1e-3)


def test_probabilities_keep_the_order_of_scores_that_are_backwards_or_far_out():
    slope, _ = fit_calibration(np.arange(10.0), np.arange(10) < 5)
    assert slope > 0
    assert (np.diff(decision().probability([-1e4, -900, 0, 40, 50, 900, 1e4])) > 0).all()


@pytest.mark.parametrize(("wanted", "found"), [(1, 10), (0.9, 9), (0.85, 9), (0.3, 3)])
def test_the_threshold_for_a_sensitivity_is_the_highest_that_reaches_it(wanted, found):
    threshold = decision(positives=list(range(10))).at_sensitivity(wanted).threshold
    assert (np.arange(10) > threshold).sum() == found


def test_the_tile_threshold_has_the_best_dice_or_keeps_negatives_clean():
    rng, truth = np.random.default_rng(0), np.arange(50) < 10
    cases = [Case(str(n), "val", n < 5, GRID, truth if n < 5 else None) for n in range(25)]
    maps = {c.slide_id: (rng.normal(size=50) + 2 * c.positive * truth).round(1) for c in cases}
    scores = np.concatenate(list(maps.values()))
    lesion = np.concatenate([truth & case.positive for case in cases])
    best = max(f1_score(lesion, scores >= level) for level in np.unique(scores))
    assert f1_score(lesion, scores > fit_tile_threshold(cases, maps)) == best

    bare = [Case(case.slide_id, "val", case.positive, GRID) for case in cases]
    threshold = fit_tile_threshold(bare, maps)
    assert sum(maps[str(n)].max() > threshold for n in range(5, 25)) in (1, 2)


@pytest.mark.parametrize("extreme_score", [1e4, -1e4])
def test_one_extreme_slide_does_not_flatten_the_calibration(extreme_score):
    positive = np.arange(60) % 2 == 0
    scores = 2 * positive + np.random.default_rng(0).normal(size=60)
    expected_slope = -_sigmoid_calibration(scores, positive)[0]
    scores[1] = extreme_score
    assert 0.4 < fit_calibration(scores, positive)[0] / expected_slope < 1.2
