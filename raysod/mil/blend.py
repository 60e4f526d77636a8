"""A second opinion for small tables: a set kernel, blended with the networks on inner folds.

With a hundred bags, networks are overconfident and err together. A kernel on whole bags errs
elsewhere, and both are put on one scale by patients that they did not train on.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, softmax

from raysod.metrics.decision import fit_calibration
from raysod.mil.bags import Bags

_SHARPNESS, _RIDGE = (0.25, 0.5, 1, 2), (0.03, 0.1, 0.3, 1)
_MOST_BAGS, _MOST_INSTANCES, _MOST_A_BAG = 2048, 16_384, 128
"""The kernel compares every pair, so past these it keeps an even sample."""


def inner_folds(labels: NDArray, folds: int, seed: int) -> NDArray[np.int64]:
    """Each bag's fold, with every class spread evenly."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    return np.argsort(order) % folds


def assign_member_folds(bags: Bags, fold_count: int, seed: int) -> NDArray[np.int64]:
    """Return each bag's fold. The folds are stratified, and never split a patient."""
    groups = _group_by_patient(bags.patients)
    group_folds = inner_folds(np.array([bags.labels[g].max() for g in groups]), fold_count, seed)
    folds = np.empty(len(bags), np.int64)
    for group, fold in zip(groups, group_folds, strict=True):
        folds[group] = fold
    return folds


def _group_by_patient(patients: Sequence[str]) -> list[list[int]]:
    """Return each patient's bag indices. A sole patient cannot be held out, so its bags are."""
    groups = defaultdict(list)
    for index, patient in enumerate(patients):
        groups[patient].append(index)
    return list(groups.values()) if len(groups) > 1 else [[i] for i in range(len(patients))]


@dataclass(frozen=True)
class Blend:
    """Every field is an array, so that it is saved beside the networks' weights."""

    moments: NDArray[np.float32]
    """(2, features): mean and standard deviation."""
    support: NDArray[np.float32]
    """The standardised instances of the training bags, bag after bag."""
    starts: NDArray[np.int64]
    sharpness: NDArray[np.float64]
    """(1,)"""
    weights: NDArray[np.float64]
    """(training bags + 1, classes); the last row is the intercept."""
    lines: NDArray[np.float64]
    """(2 experts, slope and intercept, classes): from an expert's scores to log odds."""

    @classmethod
    def fit(cls, train: Bags, held_out: NDArray, balance: bool, seed: int) -> Self:
        """`held_out` (bags, classes) is what each bag gets from the network that left it out."""
        kept = inner_folds(train.labels, -(-len(train) // _MOST_BAGS), seed) == 0
        moments, share = np.stack(train.moments()), min(_MOST_INSTANCES // kept.sum(), _MOST_A_BAG)
        bags = [_prepared(bag, moments, share) for bag in train.take(kept)]
        support, starts = np.concatenate(bags), np.cumsum([0, *map(len, bags[:-1])])
        truth = train.labels[:, None] == np.arange(len(train.classes))
        targets = 2.0 * truth[kept] - 1
        sums = np.stack([_sums(bag, support, starts, np.array(_SHARPNESS)) for bag in bags], 1)
        trials, groups = [], _group_by_patient(train.take(kept).patients)
        for which, ridge in product(range(len(_SHARPNESS)), _RIDGE):
            norms = np.sqrt(sums[which].diagonal())
            inverse = np.linalg.inv(
                sums[which] / np.outer(norms, norms) + 1 + ridge * np.eye(len(bags))
            )
            dual = inverse @ targets
            # Ridge regression's leave-one-patient-out errors need no refitting.
            errors = np.empty_like(dual)
            for group in groups:
                errors[group] = np.linalg.solve(inverse[np.ix_(group, group)], dual[group])
            weights = np.vstack([dual / norms[:, None], dual.sum(axis=0)])
            trials.append((np.square(errors).sum(), which, weights, targets - errors))
        _, which, weights, left_out = min(trials, key=lambda trial: trial[0])
        lines = [_lines(held_out, truth, balance), _lines(left_out, truth[kept], balance)]
        return cls(
            moments, support, starts, np.array([_SHARPNESS[which]]), weights, np.stack(lines)
        )

    def probabilities(self, bag: NDArray, networks: NDArray) -> NDArray[np.float64]:
        """(classes,), given the networks' mean probabilities for the same bag."""
        bag = _prepared(bag, self.moments, _MOST_A_BAG)
        own = _sums(bag, bag, np.zeros(1, int), self.sharpness).item()
        likeness = _sums(bag, self.support, self.starts, self.sharpness)[0] / np.sqrt(own)
        scores = np.stack([networks, np.append(likeness, 1) @ self.weights])
        return softmax(log_expit((self.lines[:, 0] * scores + self.lines[:, 1]).mean(axis=0)))


def _prepared(bag: NDArray, moments: NDArray, most: int) -> NDArray[np.float32]:
    bag = ((bag - moments[0]) / moments[1]).astype(np.float32)
    # In an order of their own, so that shuffling a bag picks the same instances.
    ranks = np.linspace(0, len(bag) - 1, min(len(bag), most)).astype(int)
    return bag[np.argsort(bag.sum(axis=1), kind="stable")[ranks]]


def _sums(bag: NDArray, support: NDArray, starts: NDArray, sharpness: NDArray) -> NDArray:
    """(sharpnesses, bags): a Gaussian kernel summed over all pairs of instances."""
    squares = np.einsum("nd,nd->n", bag, bag)[:, None] + np.einsum("nd,nd->n", support, support)
    distances = np.maximum(squares - 2 * bag @ support.T, 0) / bag.shape[1]
    each = [np.exp(-float(s) * distances).sum(axis=0, dtype=np.float64) for s in sharpness]
    return np.add.reduceat(each, starts, axis=1) + 1e-30


def _lines(scores: NDArray, truth: NDArray[np.bool_], balance: bool) -> NDArray:
    """Each class against the rest. With `balance`, as if the classes were equally common."""
    lines = np.array([fit_calibration(*pair) for pair in zip(scores.T, truth.T, strict=True)]).T
    if balance:
        counts = truth.sum(axis=0) + 1
        lines[1] -= np.log(counts * (len(counts) - 1) / (counts.sum() - counts))
    return lines
