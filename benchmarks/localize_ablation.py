"""What each part of `localize` adds: mean AP on validation slides with that part taken away.

python -m benchmarks.localize_ablation RUN...      finished grid searches, which hold the outlines
"""

import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np

from benchmarks.cohorts import mean_ap, read_slides
from raysod import open_result
from raysod.localize import Localizer, context, guessing, learning, localizer, scorer


def by_itself(beliefs: list[context.Belief], positive: np.ndarray) -> list[np.ndarray]:
    return guessing.sampling_weights([b._replace(around=b.total) for b in beliefs], positive)


def own_fold_too(
    sample: tuple, left_out: int, *others: object, train=learning._train
) -> scorer.Scorer:
    return train(sample, -1, *others)


WITHOUT = {
    "nothing": nullcontext(),
    "context in the maps": patch.object(
        localizer, "in_context", lambda logits, grid: context.Belief(logits, 0 * logits)
    ),
    "self-training": patch.object(learning, "ROUNDS", 0),
    "judging by neighbours alone": patch.object(learning, "sampling_weights", by_itself),
    "cross-fitting": patch.object(learning, "_train", own_fold_too),
    "hard negatives": patch.object(guessing, "_HARD", 0),
    "whitening": patch.object(scorer, "_SHRINKAGE", 1e6),
    "noise": patch.object(learning, "_NOISE", 0),
}

if __name__ == "__main__":
    found = {part: [] for part in WITHOUT}
    for folder in sys.argv[1:]:
        slides = read_slides(open_result(folder))
        train = [slide for slide in slides if slide.split == "train"]
        val = [slide for slide in slides if slide.split == "val" and slide.case.positive]
        data = [[(slide.read(), slide.case.grid) for slide in side] for side in (train, val)]
        for part, change in WITHOUT.items():
            with change:
                model = Localizer().fit(data[0], [slide.case.positive for slide in train])
                found[part].append(mean_ap(val, model.transform(data[1])))
    for part, values in found.items():
        print(f"without {part}: {np.mean(values):.3f}", np.round(values, 3))
