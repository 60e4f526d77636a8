import numpy as np
import pytest
from scipy.spatial.distance import cdist

from raysod.errors import InputError
from raysod.metrics.outliers import OutlierFilter

LABELS = np.arange(40) % 2


def fit_filter(slides, mixed_units=False):
    return OutlierFilter.fit([slide.view for slide in slides], LABELS, mixed_units)


def list_outliers(slides, mixed_units=False):
    fitted = fit_filter(slides, mixed_units)
    return [(i, row) for i, slide in enumerate(slides) for row in fitted.find_outliers(slide)]


@pytest.fixture
def slides():
    return np.random.default_rng(0).normal(size=(40, 300, 6)).astype(np.float32)


def test_distances_are_euclidean_from_the_median(slides):
    fitted = fit_filter(slides + 50)
    assert fitted.center == pytest.approx(50, abs=0.1)
    expected = cdist(slides[0], fitted.center[None])[:, 0]
    assert fitted.compute_distances(slides[0]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("value", [100, -65_000, 3e38])
def test_exactly_the_corrupt_tiles_are_replaced_in_a_copy(slides, value):
    slides[3, 299, 2] = slides[8, 0] = value
    assert list_outliers(slides) == [(3, 299), (8, 0)]
    fitted = fit_filter(slides)
    np.testing.assert_array_equal(
        fitted.replace_outliers(slides[8]), [fitted.center, *slides[8, 1:]]
    )
    assert slides[8, 0, 0] == np.float32(value)


def test_an_extreme_value_that_marks_a_class_is_signal(slides):
    slides[LABELS == 1, 0] = 1000
    assert list_outliers(slides) == []


def test_a_heavy_tail_and_constant_features_are_not_outliers(slides):
    assert list_outliers(np.exp(slides)) == []
    assert list_outliers(np.zeros_like(slides)) == []


def test_a_column_of_a_table_is_judged_in_its_own_unit(slides):
    slides *= np.logspace(-4, 4, 6)
    slides[5, 7, 3] = 1000
    assert list_outliers(slides, mixed_units=True) == [(5, 7)]


def test_a_rare_value_in_a_nearly_constant_column_is_not_an_outlier(slides):
    slides[..., 0] *= 1e-3
    slides[5, 7, 0] = 3
    assert list_outliers(slides, mixed_units=True) == []


def test_non_finite_values_are_not_hidden(slides):
    fitted = fit_filter(slides)
    slides[0, 0, 0] = np.inf
    assert np.isinf(fitted.replace_outliers(slides[0])).any()
    with pytest.raises(InputError, match="finite"):
        fit_filter(slides)
