"""The one training loop: notebooks, folds, Ray Train workers and Ray Tune trials all call `fit`."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from raysod.config.mil import MilSettings
from raysod.devices import computing
from raysod.errors import InputError
from raysod.files import atomic
from raysod.mil.bags import UNLABELLED, Bags
from raysod.mil.blend import Blend, assign_member_folds
from raysod.mil.classifier import Classifier, Epoch
from raysod.mil.csc import DivergedError
from raysod.mil.learner import Learner
from raysod.mil.network import Network, check_bag_size
from raysod.mil.runtime import Runtime
from raysod.storage.cache import copied
from raysod.storage.paths import as_path


def fit(
    settings: MilSettings,
    train: Bags,
    validation: Bags | None = None,
    *,
    seed: int = 0,
    runtime: Runtime | None = None,
    checkpoint: Path | str | None = None,
    checkpoint_seconds: float = 10,
    on_epoch: Callable[[Epoch], object] = lambda epoch: None,
) -> Classifier:
    """Train on `train`; `validation` only decides when to stop and which epoch to keep.

    A fit that finds its `checkpoint` goes on from there, and ends with the weights that it would
    have had without the break. The caller names the file after the settings and the data.
    Outliers are replaced, and bags with too many are not used: see `raysod.metrics.outliers`.
    `on_epoch` hears of every epoch, the restored ones too, and may end the fit by raising.
    """
    settings, runtime = settings.resolved(train.kind), runtime or Runtime()
    check_fit(settings, train, validation)
    assert settings.epochs and settings.members and settings.learning_rate
    checkpoint = as_path(checkpoint) if checkpoint else None
    outlier_filter = train.fit_outlier_filter()
    train = train.remove_outliers(outlier_filter)
    validation = validation.remove_outliers(outlier_filter) if validation else None
    if settings.patience and not validation:
        raise InputError("early stopping needs validation bags, and all of them are outliers")

    learners = _learners(settings, train, seed, runtime)
    classifier = Classifier([learner.network for learner in learners], train.classes, train.kind)
    folds = assign_member_folds(train, settings.members, seed)
    shares = [train.take(folds != m) if settings.blend else train for m in range(len(learners))]
    history = classifier.history
    if checkpoint and checkpoint.exists():
        history += _restore(checkpoint, learners)
    for past in history:
        on_epoch(past)
    saved_at = time.monotonic()
    while not _finished(settings, history):
        epoch = len(history)
        rate = settings.learning_rate * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        with _without_denormals(), computing(runtime.device):
            losses = [
                _train_epoch(learner, shares[member], rate, (seed, member, epoch))
                for member, learner in enumerate(learners)
            ]
            val_loss = _validation_loss(classifier, validation, runtime) if validation else None
        # The loss precedes each step, so only the weights show that the last step diverged.
        weights_are_finite = all(learner.weights.isfinite().all() for learner in learners)
        if not (weights_are_finite and math.isfinite(sum(losses) + (val_loss or 0))):
            raise DivergedError
        history.append(Epoch(epoch + 1, float(np.mean(losses)), val_loss))
        if classifier.kept_epoch is history[-1]:
            for learner in learners:
                learner.state["best"].copy_(learner.weights)
        due = time.monotonic() - saved_at >= checkpoint_seconds or _finished(settings, history)
        if checkpoint and due and runtime.rank == 0:
            _save(checkpoint, learners, history)
            saved_at = time.monotonic()
        on_epoch(history[-1])
    for learner in learners:
        learner.weights.copy_(learner.state["best"])
        learner.network.zero_grad()
    if settings.blend:
        alone = [Classifier([net], train.classes, train.kind) for net in classifier.networks]
        held_out = [alone[fold].probabilities(bag) for fold, bag in zip(folds, train, strict=True)]
        classifier.blend = Blend.fit(train, np.array(held_out), settings.balance, seed)
    classifier.outlier_filter = outlier_filter
    return classifier


def check_fit(settings: MilSettings, train: Bags, validation: Bags | None) -> None:
    """Refuse what `fit` could not train on. `settings` are resolved."""
    problems = [
        f"no training bag has the label '{name}'; every class needs at least one"
        for label, name in enumerate(train.classes)
        if label not in train.labels
    ]
    if len(train.classes) < 2:
        problems.append("the bags have one class; a classifier needs two or more")
    if settings.blend and (train.kind != "table" or settings.members == 1):
        problems.append("blend is for a table of bags, and needs two members or more")
    if settings.patience and not validation:
        problems.append("early stopping needs validation bags; give some, or set patience to 0")
    if validation and (validation.shape, validation.classes) != (train.shape, train.classes):
        problems.append("the validation bags have other features or classes than the training bags")
    if any(UNLABELLED in bags.labels for bags in (train, validation) if bags):
        problems.append("every training and validation bag needs a label")
    if problems:
        raise InputError(*problems)
    for bags in filter(None, (train, validation)):
        check_sizes(settings.aggregator, bags)


def check_sizes(aggregator: str, bags: Bags) -> None:
    largest = bags.sizes.argmax()
    check_bag_size(aggregator, bags.sizes[largest], f"bag {bags.ids[largest]}")


def _learners(settings: MilSettings, train: Bags, seed: int, runtime: Runtime) -> list[Learner]:
    mean, deviation = map(torch.from_numpy, train.moments())
    learners = []
    for member in range(settings.members or 1):
        with runtime.seeded(seed, member):
            network = Network(settings, train.shape, len(train.classes))
        network.mean, network.deviation = mean.clone(), deviation.clone()
        learners.append(Learner(network, runtime))
    return learners


def _finished(settings: MilSettings, history: list[Epoch]) -> bool:
    if not history:
        return False
    waited = len(history) - Epoch.kept(history, settings).number
    return len(history) == settings.epochs or 0 < (settings.patience or 0) <= waited


def _bag_weights(bags: Bags, balance: bool) -> np.ndarray:
    """One for each bag, with a mean of 1."""
    weights = 1 / np.bincount(bags.labels)[bags.labels] if balance else np.ones(len(bags))
    return weights / weights.mean()


def _train_epoch(learner: Learner, bags: Bags, rate: float, key: tuple[int, ...]) -> float:
    runtime = learner.runtime
    learner.network.train()
    weights = _bag_weights(bags, learner.network.settings.balance).tolist()
    labels = bags.labels.tolist()
    order = np.random.default_rng(key).permutation(len(bags)).tolist()
    mine = order[runtime.rank :: runtime.workers]
    # Summed on the device, so that no step waits for it.
    total = torch.zeros((), dtype=torch.float64, device=runtime.device)
    with runtime.seeded(*key, runtime.rank + 1):
        for bag, instances in zip(mine, runtime.tensors(bags[bag] for bag in mine), strict=True):
            with _record_divergence(total):
                total += learner.accumulate(instances, labels[bag], weights[bag] / runtime.workers)
            learner.step(rate)
        # A worker with no bag left joins the last step, or the others would wait for ever.
        if len(mine) * runtime.workers < len(order):
            learner.step(rate)
    return runtime.total(total).item() * runtime.workers / len(bags)


def _validation_loss(classifier: Classifier, bags: Bags, runtime: Runtime) -> float:
    """Cross-entropy of the predictions, so that it compares across aggregators."""
    weights = _bag_weights(bags, classifier.settings.balance)
    losses = torch.zeros(len(bags), device=runtime.device)
    for bag in range(runtime.rank, len(bags), runtime.workers):
        with _record_divergence(losses), runtime.autocast(len(bags[bag])):
            probability = classifier.probabilities(bags[bag])[bags.labels[bag]]
            losses[bag] = -weights[bag] * np.log(np.maximum(probability, 1e-12))
    return runtime.total(losses).mean().item()


@contextmanager
def _record_divergence(loss: torch.Tensor) -> Iterator[None]:
    """Turn a DivergedError into a NaN `loss`, which the all-reduce gives to every worker.

    A worker that raised alone would leave the others waiting in the next all-reduce.
    """
    try:
        yield
    except DivergedError:
        loss.fill_(math.nan)


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Weight decay shrinks unused weights into the denormal range, where a CPU crawls."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _state(learners: list[Learner]) -> dict[str, torch.Tensor]:
    return {
        f"{member}.{name}": tensor
        for member, learner in enumerate(learners)
        for name, tensor in learner.state.items()
    }


def _save(path: Path, learners: list[Learner], history: list[Epoch]) -> None:
    with atomic(path) as scratch:
        save_file(_state(learners), scratch, {"history": json.dumps(history)})


def _restore(path: Path, learners: list[Learner]) -> list[Epoch]:
    with copied(path.parent, [path]) as folder, safe_open(folder / path.name, "pt") as file:
        for name, tensor in _state(learners).items():
            tensor.copy_(file.get_tensor(name))
        return [Epoch(*row) for row in json.loads(file.metadata()["history"])]
