import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch.nn import functional as F

from raysod.config.mil import AGGREGATOR_NAMES
from raysod.errors import InputError
from raysod.mil import Bags, Classifier, MilSettings, Runtime, cross_validation, fit, read_bags
from raysod.mil.csc import DivergedError
from raysod.mil.learner import Learner
from raysod.mil.network import Network
from tests.mil.builders import QUICK, outputs, rows_of, witness_bags, write_rows


def test_the_loop_equals_plain_adam_with_cosine_annealing():
    bags, settings = witness_bags(10), QUICK.changed(weight_decay=0.01).resolved("table")
    with Runtime().seeded(3, 0):
        network = Network(settings, bags.shape, 2)
    network.mean[:] = torch.from_numpy(bags.instances.mean(0))
    network.deviation[:] = torch.from_numpy(bags.instances.std(0))
    optimiser = torch.optim.Adam(network.parameters(), 3e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 4)
    for epoch in range(4):
        for bag in np.random.default_rng((3, 0, epoch)).permutation(10):
            optimiser.zero_grad()
            logit = network(torch.from_numpy(bags[bag])).logits[0, 0]
            F.binary_cross_entropy_with_logits(
                logit, torch.tensor(1.0) * bags.labels[bag]
            ).backward()
            optimiser.step()
        schedule.step()
    ours = fit(settings, bags, seed=3, runtime=Runtime(torch.device("cpu"))).networks[0]
    torch.testing.assert_close(ours.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("changes", [{"csc": True}, {"aggregator": "dtfd", "members": 2}])
def test_a_resumed_fit_ends_exactly_as_an_unbroken_one(tmp_path, monkeypatch, changes):
    settings = QUICK.changed(dropout=0.2, noise=0.2, patience=3, epochs=5, **changes)
    data = settings, witness_bags(12), witness_bags(6, seed=1)
    resumable = {"checkpoint": tmp_path / "fit.safetensors", "checkpoint_seconds": 0}

    def crash(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(*data, **resumable, on_epoch=crash)
    whole, rates, step = fit(*data), set(), Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, rate: (rates.add(rate), step(self, rate)))
    for _ in range(2):
        seen = []
        resumed = fit(*data, **resumable, on_epoch=seen.append)
        assert len(rates) == len(whole.history) - 2
        assert seen == resumed.history == whole.history
        assert np.array_equal(outputs(resumed, data[2]), outputs(whole, data[2]))


def test_the_seed_decides_the_fit_and_the_callers_random_numbers_are_left_alone():
    bags, before = witness_bags(8), torch.get_rng_state()
    a, b, c = (outputs(fit(QUICK, bags, seed=seed), bags) for seed in (1, 1, 2))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    assert torch.equal(before, torch.get_rng_state())


def test_early_stopping_keeps_the_epoch_of_lowest_validation_loss():
    train, good = witness_bags(20), witness_bags(10, seed=1)
    opposed = Bags.of(list(good), 1 - good.labels)
    model = fit(QUICK.changed(epochs=30, patience=3), train, opposed)
    losses = [epoch.val_loss for epoch in model.history]
    assert len(losses) == np.argmin(losses) + 4 < 30
    chances = [model.probabilities(bag)[c] for bag, c in zip(opposed, opposed.labels, strict=True)]
    assert -np.log(chances).mean() == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.parametrize(("balance", "expected"), [(True, 0.5), (False, 0.1)])
def test_balance_makes_classes_count_equally(balance, expected):
    bags = Bags.of([np.ones((1, 2))] * 40, [0] * 36 + [1] * 4)
    model = fit(QUICK.changed(balance=balance, epochs=15), bags)
    assert model.probabilities(bags[0])[1] == pytest.approx(expected, abs=0.06)


def test_the_scale_of_a_feature_does_not_matter():
    bags = witness_bags(10)
    moved = Bags.of(
        [bag * np.logspace(-6, 6, 8) + np.logspace(-5, 7, 8) for bag in bags], bags.labels
    )
    np.testing.assert_allclose(*(outputs(fit(QUICK, b), b) for b in (bags, moved)), atol=1e-3)


def test_large_bags_train_in_mixed_precision_as_in_float32():
    bags = witness_bags(8, sizes=(130, 131))
    runs = (fit(QUICK, bags, runtime=Runtime(precision=p)).history for p in ("auto", "fp32"))
    np.testing.assert_allclose(*([epoch.train_loss for epoch in run] for run in runs), atol=0.02)


def test_divergence_is_an_error(monkeypatch):
    monkeypatch.setattr("raysod.mil.learner.Learner.accumulate", lambda *_: math.nan)
    with pytest.raises(DivergedError, match="lower learning_rate"):
        fit(QUICK, witness_bags(4))


def test_unusable_data_is_refused_with_every_reason():
    with pytest.raises(InputError) as error:
        fit(QUICK.changed(patience=2), Bags.of([np.ones((1, 2))] * 2, [0, -1]))
    assert len(error.value.problems) == 3


def test_a_saved_model_predicts_the_same(tmp_path):
    bags = witness_bags(9, classes=3)
    model = fit(QUICK.changed(csc=True, aggregator="dsmil", members=2), bags)
    model.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
    loaded = Classifier.load(tmp_path)
    assert np.array_equal(outputs(loaded, bags), outputs(model, bags))
    assert (loaded.classes, loaded.history) == (model.classes, model.history)
    assert not np.array_equal(*(loaded.predict(bags[0], target).scores for target in (1, 2)))
    with pytest.raises(InputError, match=r"shape \(8,\), but this bag has shape \(2, 5\)"):
        loaded.predict(np.ones((2, 5)))

    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        Classifier.load(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="99"):
        Classifier.load(tmp_path)


def test_bags_on_disk_are_mapped_and_train_the_same(tmp_path):
    bags = witness_bags(8)
    stored = Bags.write(tmp_path, iter(bags), bags.labels, bags.classes, bags.ids, bags.kind)
    assert isinstance(stored.instances.base, np.memmap)
    assert np.shares_memory(stored.take([5, 2])[1], stored.instances)
    assert np.array_equal(*(outputs(fit(QUICK, b), b) for b in (bags, stored)))


@pytest.mark.parametrize(
    ("second", "labels", "message"),
    [
        (np.ones((0, 2)), [0, 1], "bag 1 has shape"),
        (np.ones((2, 3)), [0, 1], "bag 1 has instances of shape"),
        ([[1, np.nan]], [0, 1], "bag 1 holds a value"),
        (np.ones((2, 2)), [0, 2], "one label"),
        (np.ones((2, 2)), [0], "one label"),
    ],
)
def test_bad_bags_are_named(second, labels, message):
    with pytest.raises(InputError, match=message):
        Bags.of([np.ones((2, 2)), second], labels)


@given(st.integers(2, 6), st.integers(12, 40), st.booleans(), st.integers(0, 2**32 - 1))
def test_folds_test_every_labelled_bag_once_and_never_split_a_patient(
    folds, people, validate, seed
):
    patients = np.r_[np.arange(people), np.random.default_rng(seed).integers(people, size=20)]
    labels = np.where(patients == 0, -1, patients % 2)
    plan = cross_validation(labels, patients.astype(str), folds, 2, seed, validate)
    for repeat in (plan[:folds], plan[folds:]):
        assert sorted(np.concatenate([f.test for f in repeat])) == list(np.flatnonzero(labels >= 0))
    for fold in plan:
        sides = [set(patients[part]) for part in (fold.train, fold.validation, fold.test)]
        assert sum(map(len, sides)) == len(set.union(*sides)) == people - 1
        assert bool(sides[1]) == validate


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": "gated_abmil"}, "did you mean 'gated-abmil'"),
        ({"aggregator": "mi-Net"}, "instance-net"),
        ({"csc": True, "embedding": [100]}, "multiple of 16"),
    ],
)
def test_bad_settings_say_what_to_write(settings, message):
    with pytest.raises(ValidationError, match=message):
        MilSettings(**settings)


@pytest.mark.parametrize("count", [100, 5000])
def test_every_instance_gets_fresh_noise_in_training_and_none_after(count):
    network = Network(QUICK.changed(noise=0.5).resolved("slides"), (64,), 2)
    seen, bag = [], torch.zeros(count, 64)
    network.embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for training in (True, True, False):
        network.train(training)(bag)
    first, second, after = seen
    assert first.std(1).min() > 0.25 and first.std().item() == pytest.approx(0.5, abs=0.03)
    assert (first * second).mean().abs() < 0.02
    assert not after.any() and not bag.any()


def test_str_paths_lists_and_arrays_are_accepted(tmp_path):
    bags = read_bags(str(write_rows(tmp_path / "bags.csv", rows_of(witness_bags(4))))).bags
    names = {"classes": np.array([0, 1]), "ids": np.arange(4), "kind": "table"}
    Bags.write(str(tmp_path / "bags"), bags, bags.labels, **names)
    for source in (Bags.open(str(tmp_path / "bags")), Bags.of(list(bags), bags.labels, **names)):
        model = fit(QUICK, source, checkpoint=str(tmp_path / "checkpoint"))
        model.save(str(tmp_path / "model"))
        loaded = Classifier.load(str(tmp_path / "model"))
        assert np.array_equal(outputs(loaded, bags), outputs(model, bags))
    folds = cross_validation([0, 1, 0, 1], np.arange(4), 2)
    assert sorted(np.concatenate([fold.test for fold in folds])) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", [*AGGREGATOR_NAMES, "csc"])
def test_nan_weights_are_a_divergence_after_every_step_of_the_epoch(name, monkeypatch):
    """Workers that share a fit must all reach each step, whose all-reduce waits for them."""
    steps = []
    monkeypatch.setattr(Learner, "step", lambda self, _: steps.append(self.weights.fill_(math.nan)))
    settings = QUICK.changed(csc=True) if name == "csc" else QUICK.changed(aggregator=name)
    with pytest.raises(DivergedError):
        fit(settings, witness_bags(3), witness_bags(2))
    assert len(steps) == 3
