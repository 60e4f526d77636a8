"""The CPU is the oracle here. None needs Ray."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from raysod.config.mil import AGGREGATOR_NAMES
from raysod.mil import Bags, Classifier, MilSettings, Runtime, fit
from tests.mil.builders import QUICK, outputs, witness_bags

CPU = Runtime(torch.device("cpu"), "fp32")


@pytest.mark.parametrize("csc", [False, True])
@pytest.mark.parametrize("name", AGGREGATOR_NAMES)
def test_a_fit_follows_the_cpus_and_predicts_the_same_there(gpu, tmp_path, name, csc):
    settings = QUICK.changed(aggregator=name, csc=csc, epochs=1, learning_rate=1e-4)
    bags = witness_bags(6, sizes=(1, 200))
    model = fit(settings, bags, runtime=Runtime(gpu, "fp32"))
    expected = fit(settings, bags, runtime=CPU).history[0].train_loss
    assert model.history[0].train_loss == pytest.approx(expected, rel=2e-3)
    model.save(tmp_path)
    elsewhere = Classifier.load(tmp_path, CPU)
    np.testing.assert_allclose(outputs(model, bags), outputs(elsewhere, bags), atol=1e-4)


def slide_bags():
    return replace(witness_bags(6, features=64, sizes=(3000, 9000)), kind="slides")


def image_bags():
    images = np.random.default_rng(0).random((6, 200, 28, 28))
    return Bags.of(list(images), [0, 1] * 3, kind="images")


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        *((slide_bags, {"aggregator": name}) for name in ("abmil", "dsmil", "dtfd")),
        (slide_bags, {"csc": True}),
        (image_bags, {}),
    ],
)
def test_a_resumed_fit_ends_exactly_as_an_unbroken_one(gpu, tmp_path, make, changes):
    bags = make()
    data = MilSettings(epochs=3, members=1, patience=3, **changes), bags, bags
    resumable = {"checkpoint": tmp_path / "fit.safetensors", "checkpoint_seconds": 0}

    def crash(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(*data, runtime=Runtime(gpu), **resumable, on_epoch=crash)
    resumed, whole = fit(*data, runtime=Runtime(gpu), **resumable), fit(*data, runtime=Runtime(gpu))
    assert resumed.history == whole.history
    assert np.array_equal(outputs(resumed, bags), outputs(whole, bags))


def test_bags_that_are_sent_ahead_arrive_whole_and_in_order(gpu):
    bags = [np.full((1000 * size, 512), size, np.float32) for size in range(40, 0, -1)]
    found = [torch.stack(bag.aminmax()) for bag in Runtime(gpu).tensors(bags)]
    assert torch.stack(found).tolist() == [[size, size] for size in range(40, 0, -1)]
