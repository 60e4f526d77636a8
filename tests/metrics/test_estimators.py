"""What `Prospector` and `Localizer` have in common: scikit-learn's conventions and outliers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer

from raysod.errors import InputError
from raysod.files import read_json, write_json
from raysod.geometry import TileGrid
from raysod.k2 import Prospector
from raysod.localize import Localizer
from tests.localize.training import shorten_training

GRID = TileGrid(*np.mgrid[:8, :8][::-1].reshape(2, -1), 1, 1)
LESION = (GRID.x < 4) & (GRID.y < 4)
LABELS = np.array(["normal", "carcinoma"] * 6)


def make_slides(seed):
    random = np.random.default_rng(seed)
    shifts = [4 * LESION[:, None] * (label == "carcinoma") for label in LABELS]
    return [((random.normal(size=(64, 8)) + shift).astype(np.float32), GRID) for shift in shifts]


def set_tiles(slides, indices, value):
    slides = [(embeddings.copy(), grid) for embeddings, grid in slides]
    for index in indices:
        slides[index][0][-1] = value
    return slides


def fit_model(name, training, validation, training_labels=LABELS, validation_labels=LABELS):
    model = Prospector(k=2, positive="carcinoma") if name == "k2" else Localizer("carcinoma")
    with shorten_training(8):
        model.fit(training, training_labels)
    set_threshold = model.fit_threshold if name == "k2" else model.fit_thresholds
    return set_threshold(validation, validation_labels)


@pytest.fixture(scope="module", params=["k2", "localize"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return fit_model(name, make_slides(0), make_slides(1))


def test_scorers_are_right_when_the_positive_label_sorts_first(model):
    slides = make_slides(2)
    assert get_scorer("roc_auc")(model, slides, LABELS) == 1
    assert model.classes_.tolist() == ["carcinoma", "normal"]
    assert model.predict(slides).tolist() == LABELS.tolist()
    (scores,) = model.transform(slides[1:2])
    assert scores[LESION].mean() > scores[~LESION].mean()


def test_a_clone_has_the_parameters_and_is_not_fitted(model):
    copy = clone(model)
    assert copy.get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        copy.predict(make_slides(2))


def test_a_model_is_saved_to_a_str_path_with_its_outlier_filter(model, tmp_path):
    model.save(str(tmp_path))
    loaded, slides = type(model).load(str(tmp_path)), set_tiles(make_slides(2), [0], 1000)
    np.testing.assert_array_equal(loaded.decision_function(slides), model.decision_function(slides))
    metadata = read_json(tmp_path / "model.json")
    assert metadata["classes"] == ["normal", "carcinoma"]

    del metadata["outlier_filter"]
    write_json(tmp_path / "model.json", metadata)
    assert type(model).load(tmp_path).read_embeddings(slides[0]).max() == 1000


def test_numpy_parameters_survive_saving(tmp_path):
    slides, labels = make_slides(0), (LABELS == "normal").astype(int)
    model = Prospector(k=np.int64(5), positive=labels[1]).fit(slides, labels)
    model.save(tmp_path)
    assert Prospector.load(tmp_path).get_params() == model.get_params()


@shorten_training(1)
def test_patients_may_be_any_array_like():
    slides, patients = make_slides(0), np.arange(12) // 2
    forms = [list(map(str, patients)), patients, pd.Series(patients, index=range(50, 62))]
    expected, *others = (Localizer().fit(slides, LABELS, patients=form) for form in forms)
    for other in others:
        np.testing.assert_array_equal(other.scorer_.hidden, expected.scorer_.hidden)
    with pytest.raises(InputError, match="expected 12 patients"):
        Localizer().fit(slides, LABELS, patients=patients[1:])


@pytest.mark.parametrize("value", [1000, 65_000])
def test_four_extreme_tiles_change_no_map_and_no_prediction(name, model, value):
    training = set_tiles(make_slides(0), [0, 2, 4, 7], value)
    corrupted = fit_model(name, training, set_tiles(make_slides(1), [0, 1], value))
    slides = make_slides(2)
    expected, actual = (np.concatenate(m.transform(slides)) for m in (model, corrupted))
    assert np.corrcoef(expected, actual)[0, 1] > 0.95
    assert corrupted.predict(set_tiles(slides, range(12), value)).tolist() == LABELS.tolist()
    assert np.flatnonzero(corrupted.outlier_counts_).tolist() == [0, 2, 4, 7]


def test_a_scaled_slide_has_the_effect_of_no_slide(name, model):
    training, validation = (
        [*slides, (100 * slides[1][0], GRID)] for slides in (make_slides(0), make_slides(1))
    )
    labels = [*LABELS, "normal"]
    corrupted, slides = fit_model(name, training, validation, labels, labels), make_slides(2)
    np.testing.assert_array_equal(corrupted.transform(slides), model.transform(slides))
    assert corrupted.threshold_ == model.threshold_
