import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from raysod.errors import InputError
from raysod.mil import Classifier, MilSettings, fit, read_bags
from raysod.mil.blend import Blend
from tests.mil.builders import QUICK, witness_bags, write_rows

BLENDED = QUICK.changed(members=3, epochs=8)


def test_the_kernel_expert_is_ridge_regression_on_a_normalised_set_kernel():
    train, new = witness_bags(20), witness_bags(4, seed=1)
    blend = Blend.fit(train, np.full((20, 2), 0.5), balance=False, seed=0)
    mean, deviation = train.instances.mean(0), train.instances.std(0)
    bags = [(bag - mean) / deviation for bag in [*train, *new]]
    gamma = blend.sharpness[0] / 8
    sums = np.array([[rbf_kernel(a, b, gamma=gamma).sum() for b in bags] for a in bags])
    kernel = sums / np.sqrt(np.outer(sums.diagonal(), sums.diagonal())) + 1
    # With slope 2 and the networks silenced, the blend's log odds are the kernel's own score.
    blend.lines[:] = np.array([[0, 0], [2, 0]])[..., None]
    ours = np.array([blend.probabilities(bag, np.zeros(2)) for bag in new])
    theirs = [
        KernelRidge(alpha=ridge, kernel="precomputed")
        .fit(kernel[:20, :20], 2 * train.labels - 1)
        .predict(kernel[20:, :20])
        for ridge in (0.03, 0.1, 0.3, 1)
    ]
    assert min(np.abs(np.log(ours[:, 1] / ours[:, 0]) - one).max() for one in theirs) < 1e-4


@pytest.mark.parametrize("classes", [2, 3])
def test_a_blended_model_learns_ignores_order_and_is_saved_whole(tmp_path, classes):
    model, test = fit(BLENDED, witness_bags(36, classes)), witness_bags(30, classes, seed=1)
    found = np.array([model.probabilities(bag) for bag in test])
    assert model.blend and np.mean(found.argmax(1) == test.labels) >= 0.9
    model.save(tmp_path)
    loaded = Classifier.load(tmp_path)
    assert np.array_equal([loaded.predict(bag).probabilities for bag in test], found)
    large = np.concatenate(list(test))
    assert model.probabilities(large[::-1]) == pytest.approx(model.probabilities(large), abs=1e-5)


def test_labels_without_signal_give_modest_probabilities():
    bags = witness_bags(40)
    bags.labels[:] = np.random.default_rng(0).permutation(bags.labels)
    settings, new = BLENDED.changed(epochs=20, learning_rate=1e-2), witness_bags(30, seed=1)
    sureness = [
        np.mean([model.probabilities(bag).max() for bag in new])
        for model in (fit(settings.changed(blend=blend), bags) for blend in (True, False))
    ]
    assert sureness[0] < 0.65 < 0.75 < sureness[1]


def test_only_an_ensemble_on_a_table_is_blended():
    assert MilSettings().resolved("table").blend
    assert not MilSettings(members=1).resolved("table").blend
    assert not MilSettings().resolved("slides").blend
    with pytest.raises(InputError, match="two members"):
        fit(QUICK.changed(blend=True), witness_bags(6))


def test_calibration_holds_out_whole_patients(tmp_path):
    """Each patient's four bags are near copies, and labels are noise: nothing can be learned."""
    random = np.random.default_rng(0)
    rows = [["patient", "bag", "label", *"abcdefgh"]]
    for patient, features in enumerate(random.normal(size=(16, 8))):
        copies = features + random.normal(scale=0.01, size=(4, 8))
        rows += [[patient, f"{patient}-{i}", patient % 2, *x] for i, x in enumerate(copies)]
    bags = read_bags(write_rows(tmp_path / "bags.csv", rows)).bags
    model = fit(BLENDED.changed(epochs=3, learning_rate=1e-2), bags)
    network_slopes, kernel_slopes = model.blend.lines[:, 0]
    assert network_slopes.max() < 1 and kernel_slopes.max() < 1
