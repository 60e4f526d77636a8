"""Repeated k-fold cross-validation, with each patient's bags on one side of every cut."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raysod.cohort import patient_folds
from raysod.mil.bags import UNLABELLED

_VALIDATION_PARTS = 5

type Positions = NDArray[np.int64]


class Fold(NamedTuple):
    """Positions of bags. Nothing about `test` may reach a fit.

    `repeat` and `fold` are None for a cut that is not part of a cross-validation.
    """

    repeat: int | None
    fold: int | None
    seed: int
    train: Positions
    validation: Positions
    test: Positions


def cross_validation(
    labels: ArrayLike,
    patients: ArrayLike,
    folds: int,
    repeats: int = 1,
    seed: int = 0,
    validate: bool = False,
) -> list[Fold]:
    """Stratified folds of the labelled bags. `validate` sets aside a fifth of each fold's rest."""
    labels, names = np.asarray(labels), np.asarray(patients)
    known = np.flatnonzero(labels != UNLABELLED)
    plan = []
    for repeat in range(repeats):
        key = int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0])
        parts = patient_folds(labels[known], names[known], folds, key)
        for fold in range(folds):
            train, validation = _cut(known[parts != fold], labels, names, key + fold + 1, validate)
            plan.append(Fold(repeat, fold, key + fold, train, validation, known[parts == fold]))
    return plan


def final_fold(
    labels: NDArray[np.int64], patients: Sequence[str], seed: int = 0, validate: bool = False
) -> Fold:
    """For the model that is kept: it learns from every labelled bag, and predicts the others."""
    known = labels != UNLABELLED
    train, validation = _cut(np.flatnonzero(known), labels, np.array(patients), seed, validate)
    return Fold(None, None, seed, train, validation, np.flatnonzero(~known))


def _cut(
    bags: Positions, labels: NDArray, names: NDArray, seed: int, validate: bool
) -> tuple[Positions, Positions]:
    if not validate:
        return bags, bags[:0]
    parts = min(_VALIDATION_PARTS, len(set(names[bags])))
    aside = patient_folds(labels[bags], names[bags], parts, seed) == 0
    return bags[~aside], bags[aside]
