"""Seconds for a training step on a bag of 8,000 × 512, and for an epoch, beside torchmil.

    pip install torchmil
    python -m benchmarks.mil_speed

Both run on a GPU if there is one, or else on one thread, timed in CPU seconds. The architecture is
equal (the parameter counts are printed). A step is the forward pass, the loss, the backward pass
and Adam. An epoch loads bags of unequal size from disk.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmil.data import collate_fn
from torchmil.datasets import ProcessedMILDataset
from torchmil.models import ABMIL, DSMIL, TransMIL

from raysod.devices import best_device, supports
from raysod.mil import Bags, MilSettings, Runtime, fit
from raysod.mil.learner import Learner
from raysod.mil.network import Network

TILES, WIDTH, ROUNDS = 8000, 512, 7
DEVICE = torch.device(best_device())
BAG = torch.randn(TILES, WIDTH, device=DEVICE)


def peer_model(aggregator: str) -> nn.Module:
    shared = {"in_shape": (WIDTH,), "feat_ext": nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())}
    if aggregator == "gated-abmil":
        return ABMIL(att_dim=128, gated=True, **shared)
    if aggregator == "dsmil":
        return DSMIL(att_dim=128, **shared)
    model = TransMIL(att_dim=WIDTH, n_heads=8, n_landmarks=256, **shared)
    # torchmil drops the output projection when the widths agree; the TransMIL paper has it.
    for layer in model.layers:
        layer.att_module.out_proj = nn.Linear(WIDTH, WIDTH)
    return model


def peer_step(aggregator: str, mixed: bool) -> tuple[Callable[[], None], int]:
    model, label = peer_model(aggregator).to(DEVICE), torch.ones(1, device=DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mixed):
            _, losses = model.compute_loss(label, BAG[None])
        sum(losses.values()).backward()
        optimiser.step()

    return step, sum(parameter.numel() for parameter in model.parameters())


def like_the_peer(aggregator: str) -> MilSettings:
    embedding = () if aggregator == "transmil" else (WIDTH,)
    plain = {"dropout": 0, "noise": 0, "members": 1, "patience": 0, "epochs": 2}
    return MilSettings(aggregator=aggregator, embedding=embedding, **plain)


def own_step(settings: MilSettings, mixed: bool) -> tuple[Callable[[], None], int]:
    network = Network(settings.resolved("slides"), (WIDTH,), 2)
    learner = Learner(network, Runtime(DEVICE, "auto" if mixed else "fp32"))

    def step() -> None:
        learner.accumulate(BAG, 1, 1.0)
        learner.step(1e-4)

    return step, network.parameter_count()


def clock() -> float:
    if DEVICE.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def seconds(step: Callable[[], None]) -> float:
    start = clock()
    step()
    return clock() - start


def epochs(aggregator: str, count: int, folder: Path) -> tuple[float, float]:
    """torchmil's second epoch and raysod's, each from its own form on disk."""
    random, names = np.random.default_rng(0), [str(number) for number in range(count)]
    sizes, labels = TILES * random.lognormal(-0.125, 0.5, count), np.arange(count) % 2
    arrays = [random.standard_normal((int(size), WIDTH), np.float32) for size in sizes]
    for kind, values in {"features": arrays, "labels": labels[:, None]}.items():
        (folder / kind).mkdir()
        for name, array in zip(names, values, strict=True):
            np.save(folder / kind / f"{name}.npy", array)
    paths = {f"{kind}_path": str(folder / kind) for kind in ("features", "labels")}
    dataset = ProcessedMILDataset(**paths, bag_keys=["X", "Y"], load_at_init=False)
    model = peer_model(aggregator).to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def epoch() -> None:
        for bag in DataLoader(dataset, shuffle=True, collate_fn=collate_fn):
            optimiser.zero_grad()
            label, instances = bag["Y"].flatten().float().to(DEVICE), bag["X"].to(DEVICE)
            sum(model.compute_loss(label, instances)[1].values()).backward()
            optimiser.step()

    theirs, ends = [seconds(epoch) for _ in range(2)][1], []
    bags = Bags.write(folder / "bags", arrays, labels, ["0", "1"], names, "slides")
    fit(like_the_peer(aggregator), bags, on_epoch=lambda _: ends.append(clock()))
    return theirs, ends[1] - ends[0]


def main() -> None:
    torch.set_num_threads(1)
    for aggregator in ("gated-abmil", "dsmil", "transmil"):
        contestants = {
            "torchmil": peer_step(aggregator, mixed=False),
            "raysod": own_step(like_the_peer(aggregator), mixed=True),
        }
        if supports("bf16", DEVICE):
            contestants["torchmil under bf16 autocast"] = peer_step(aggregator, mixed=True)
            contestants["raysod in fp32"] = own_step(like_the_peer(aggregator), mixed=False)
        if aggregator == "gated-abmil":
            contestants["raysod, 128 wide, with CSC"] = own_step(MilSettings(csc=True), mixed=True)
        rounds = [[seconds(step) for step, _ in contestants.values()] for _ in range(1 + ROUNDS)]
        medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
        for (name, (_, count)), median in zip(contestants.items(), medians, strict=True):
            print(
                f"{aggregator:12} {name:29} {count:>10,} parameters"
                f" {median:7.4f} s {medians[0] / median:5.1f}×"
            )
        with tempfile.TemporaryDirectory() as folder:
            count = 4 if (aggregator, DEVICE.type) == ("transmil", "cpu") else 24
            theirs, ours = epochs(aggregator, count, Path(folder))
        print(f"{aggregator:12} {count} bags: {theirs:.3f} and {ours:.3f} s, {theirs / ours:.1f}×")


if __name__ == "__main__":
    main()
