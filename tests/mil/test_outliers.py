from dataclasses import replace

import numpy as np
import pytest

from raysod.config.mil import AGGREGATOR_NAMES
from raysod.mil import Bags, Classifier, fit
from tests.mil.builders import QUICK, outputs, witness_bags

BLENDED = QUICK.changed(members=3, epochs=2)


def append_scaled_bag(bags):
    return Bags.of([*bags, 100 * bags[1]], [*bags.labels, 0], kind=bags.kind)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        *((QUICK.changed(aggregator=name, epochs=1), "slides") for name in AGGREGATOR_NAMES),
        (QUICK.changed(csc=True, epochs=1), "table"),
        (BLENDED, "table"),
    ],
    ids=[*AGGREGATOR_NAMES, "csc", "blend"],
)
def test_a_scaled_bag_has_the_effect_of_no_bag(settings, kind):
    train, validation = (replace(witness_bags(n, seed=n), kind=kind) for n in (4, 2))
    expected = fit(settings, train, validation)
    actual = fit(settings, append_scaled_bag(train), append_scaled_bag(validation))
    assert actual.history == expected.history
    np.testing.assert_array_equal(outputs(actual, validation), outputs(expected, validation))


@pytest.mark.parametrize(("settings", "kind"), [(QUICK, "slides"), (BLENDED, "table")])
def test_four_extreme_instances_change_no_scaling_and_no_probability(settings, kind, tmp_path):
    train, test = (replace(witness_bags(20, seed=s, sizes=(8, 12)), kind=kind) for s in (0, 1))
    model = fit(settings, train)
    expected = [model.probabilities(bag)[1] for bag in test]
    expected_deviation = train.instances.std(0)
    for bags in (train, test):
        bags.instances[bags.spans[[0, 3, 6, 9], 1] - 1] = 65_000
    fit(settings, train).save(tmp_path)
    model = Classifier.load(tmp_path)
    deviation = model.blend.moments[1] if model.blend else model.networks[0].deviation.numpy()
    assert deviation == pytest.approx(expected_deviation, rel=0.05)
    assert [model.predict(bag).probabilities[1] for bag in test] == pytest.approx(expected, abs=0.1)
