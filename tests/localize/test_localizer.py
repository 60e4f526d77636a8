import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score

from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.localize import Localizer
from raysod.localize.context import KERNEL, in_context, neighbour_mean
from raysod.localize.guessing import lesion_shares
from raysod.metrics.decision import clean_threshold
from tests.localize.training import shorten_training

CENTRES = np.random.default_rng(0).normal(size=(8, 16))


def lattice(tissue):
    rows, cols = np.nonzero(tissue)
    return TileGrid(cols * 10, rows * 10, 10, 10)


def cohort(count, seed, subtypes=False):
    """Six kinds of normal tile. Positive slides have a square of kind 6; with `subtypes`, the
    others have one of kind 7."""
    random, slides, truths = np.random.default_rng(seed), [], []
    for number in range(count):
        tissue, square = random.random((16, 16)) < 0.9, np.zeros((16, 16), bool)
        top, left, side = *random.integers(9, size=2), random.integers(3, 8)
        square[top : top + side, left : left + side] = number % 2 or subtypes
        kinds = np.where(square[tissue], 7 - number % 2, random.integers(6, size=tissue.sum()))
        slides.append((CENTRES[kinds] + random.normal(0, 2, (len(kinds), 16)), lattice(tissue)))
        truths.append(kinds == 6)
    return slides, np.arange(count) % 2, truths


def mean_ap(maps, truths):
    return np.mean(
        [average_precision_score(t, m) for m, t in zip(maps, truths, strict=True) if t.any()]
    )


@pytest.fixture(scope="module")
def model():
    return Localizer().fit(*cohort(20, 0)[:2]).fit_thresholds(*cohort(40, 1)[:2])


@given(st.integers(0, 1000))
def test_the_neighbour_mean_is_a_convolution_over_tissue_only(seed):
    random = np.random.default_rng(seed)
    tissue = random.random((9, 11)) < random.uniform(0.05, 1)
    tissue[0, 0] = True
    values = np.where(tissue, random.random(tissue.shape), 0)
    sums, weights = (ndimage.convolve(v, KERNEL, mode="constant") for v in (values, tissue * 1.0))
    expected = np.divide(sums, weights, out=values.copy(), where=weights > 0)[tissue]
    assert neighbour_mean(values[tissue], lattice(tissue), KERNEL) == pytest.approx(
        expected, abs=1e-6
    )


def test_context_knows_nothing_of_the_shape_of_tissue():
    tissue = np.random.default_rng(0).random((20, 20)) < 0.6
    assert np.ptp(in_context(np.full(tissue.sum(), 0.7), lattice(tissue)).total) < 1e-4


def test_the_share_of_lesion_at_each_score_is_that_of_a_known_mixture():
    random = np.random.default_rng(0)
    positives = random.normal(size=200_000) + 3 * (random.random(200_000) < 0.2)
    scores, shares = lesion_shares(positives, random.normal(size=200_000))
    lesion = 0.2 * norm.pdf(scores, 3)
    assert shares[1:] == pytest.approx((lesion / (lesion + 0.8 * norm.pdf(scores)))[1:], abs=0.08)


def test_ten_slides_a_class_beat_the_best_possible_judge_of_single_tiles(model):
    slides, labels, truths = cohort(40, 2)
    likelihoods = [np.exp(-np.square(x[:, None] - CENTRES).sum(2) / 8) for x, _ in slides]
    bayes = [each[:, 6] / each[:, :6].sum(1) for each in likelihoods]
    assert mean_ap(model.transform(slides), truths) > mean_ap(bayes, truths) + 0.1
    assert np.mean(model.predict(slides) == labels) >= 0.85


@shorten_training(60)
def test_with_signal_in_both_classes_it_marks_the_positive_ones_alone():
    slides, labels, truths = cohort(30, 4, subtypes=True)
    model = Localizer(positive="a").fit(cohort(20, 3, True)[0], ["b", "a"] * 10)
    assert (model.classes_.tolist(), model.positive_) == (["a", "b"], "a")
    assert roc_auc_score(labels, model.score_slides(slides)) > 0.9
    assert mean_ap(model.transform(slides), truths) > 0.85


@pytest.mark.parametrize("count", [9, 19, 32])
def test_nine_new_negative_slides_in_ten_stay_under_the_threshold(count):
    peaks = np.random.default_rng(0).random((4000, count))
    assert 0.895 < np.mean([clean_threshold(row) for row in peaks]) < 0.915


def test_a_saved_model_gives_the_same_maps(model, tmp_path):
    model.save(tmp_path)
    loaded, slides = Localizer.load(tmp_path), cohort(2, 5)[0]
    assert np.array_equal(*(np.concatenate(m.transform(slides)) for m in (model, loaded)))
    assert (loaded.threshold_, loaded.tile_threshold_) == (model.threshold_, model.tile_threshold_)


@shorten_training(5)
def test_one_tile_a_class_and_constant_features_give_finite_maps():
    slides = [(np.ones((1, 3)), lattice(np.ones((1, 1))))] * 2
    scores, own = Localizer().fit(slides, [0, 1], patients=["p", "p"]).apply(slides[0])
    assert 0 < scores[0] < 1 and np.isfinite(own)


def test_bad_input_is_refused(model):
    slides, labels, _ = cohort(4, 6)
    with pytest.raises(InputError, match="two classes"):
        Localizer(positive=2).fit(slides, labels)
    with pytest.raises(InputError, match="16 values"):
        model.apply((slides[0][0][:, :5], slides[0][1]))
    with pytest.raises(InputError, match="finite"):
        model.apply((slides[0][0] * np.nan, slides[0][1]))
