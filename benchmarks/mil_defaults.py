"""The defaults for tabular bags beside the paper's settings, on tables other than MUSK.

    python -m benchmarks.mil_defaults TABLE...

From each table, three seeds each draw about 84 bags to train on, and test on the rest. At most two
negative bags are kept for each positive one. It prints mean accuracy and AUROC.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from raysod.metrics.ranking import rank
from raysod.mil import Bags, MilSettings, fit, read_bags

CANDIDATES = {
    "paper": MilSettings(learning_rate=1e-4, noise=0, members=1, balance=False),
    "defaults": MilSettings(),
}
TRAINING_BAGS, SEEDS = 84, 3


def cut(bags: Bags, seed: int) -> tuple[Bags, Bags]:
    random = np.random.default_rng(seed)
    ones, zeros = (random.permutation(np.flatnonzero(bags.labels == label)) for label in (1, 0))
    zeros = zeros[: 2 * len(ones)]
    share = min(TRAINING_BAGS / (len(ones) + len(zeros)), 0.7)
    sides = [np.split(members, [int(share * len(members))]) for members in (ones, zeros)]
    train, test = (bags.take(np.concatenate(pair)) for pair in zip(*sides, strict=True))
    return train, test


def figures(settings: MilSettings, bags: Bags, seed: int) -> tuple[float, float]:
    train, test = cut(bags, seed)
    model = fit(settings, train, seed=seed)
    scores = np.array([model.probabilities(bag)[1] for bag in test])
    return np.mean((scores > 0.5) == test.labels), rank(scores, test.labels)["auroc"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for path in map(Path, sys.argv[1:]):
        bags = read_bags(path)[0]
        for name, settings in CANDIDATES.items():
            accuracy, auroc = np.mean([figures(settings, bags, seed) for seed in range(SEEDS)], 0)
            print(f"{path.stem}, {name}: accuracy {accuracy:.3f}, AUROC {auroc:.3f}", flush=True)
