"""`localize` beside K2, gated ABMIL and a classifier that is given the outlines, on test slides.

    python -m benchmarks.localize OUT MANIFEST... [--set tiling.tile_px=96]...

Every manifest needs outlines for all its positive slides. `localize` gets a copy that has them for
the test slides only. It prints each cohort's figures, and the means for each name of feature set.
"""

import argparse
import csv
import json
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.cohorts import Slide, mean_ap, read_slides
from raysod.config.jobs import GridSearchJob, LocalizeJob
from raysod.config.loading import load_job
from raysod.k2 import Prospector
from raysod.metrics import evaluate
from raysod.mil import Bags, MilSettings, fit
from raysod.pipelines.catalogue import run_job
from raysod.pipelines.local_ray import local_ray
from raysod.pipelines.outputs import best

METRICS = ("ap", "froc", "slide_auroc", "clean_negatives", "marked_positives", "marked_on_lesion")
SUPERVISED_TILES = 60_000


def without_outlines(manifest: Path, copy: Path) -> Path:
    with manifest.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["annotation"] *= row["split"] == "test"
        for key in {"slide", "features", "annotation"} & row.keys():
            row[key] = row[key] and str(manifest.absolute().parent / row[key])
    copy.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(copy, index=False)
    return copy


def measured(slides: list[Slide], apply, **options) -> dict:
    """`apply` gives a slide's map and its own score."""
    held_out = [slide for slide in slides if slide.split != "train"]
    found = {slide.case.slide_id: apply(slide) for slide in held_out}
    maps, scores = ({name: pair[side] for name, pair in found.items()} for side in (0, 1))
    return evaluate([slide.case for slide in held_out], maps, scores, **options).row


def k2(slides: list[Slide], row: dict) -> dict:
    train = [slide for slide in slides if slide.split == "train"]
    model = Prospector(*(row[key] for key in ("k", "r", "importance", "alpha", "tau")))
    model.fit([(s.read(), s.case.grid) for s in train], [s.case.positive for s in train])

    def apply(slide: Slide) -> tuple:
        maps, logits = model.apply((slide.read(), slide.case.grid))
        return maps[:, 0], logits[0]

    return measured(slides, apply)


def abmil(slides: list[Slide]) -> dict:
    sides = ([slide for slide in slides if slide.split == split] for split in ("train", "val"))
    bags = (
        Bags.of([s.read() for s in side], [int(s.case.positive) for s in side], kind="slides")
        for side in sides
    )
    model = fit(MilSettings(), *bags)

    def apply(slide: Slide) -> tuple:
        probabilities, attention = model.predict(slide.read(), 1)
        return attention, probabilities[1]

    return measured(slides, apply, rule="model")


def smoothed(scores: np.ndarray, slide: Slide, sigma: float) -> np.ndarray:
    """Over tissue only."""
    grid = slide.case.grid
    sums, weights = (gaussian_filter(grid.paint(v), sigma) for v in (scores, np.ones(len(grid))))
    return sums[grid.cells] / weights[grid.cells]


def supervised(slides: list[Slide]) -> dict:
    """Validation outlines choose its penalty, its smoothing, and whether logits are smoothed."""
    train, random = [s for s in slides if s.split == "train"], np.random.default_rng(0)
    share = SUPERVISED_TILES / sum(len(slide.truth) for slide in train)
    picks = [random.random(len(s.truth)) < share * np.where(s.truth, 4, 1) for s in train]
    tiles = np.concatenate([slide.read()[pick] for slide, pick in zip(train, picks, strict=True)])
    truth = np.concatenate([slide.truth[pick] for slide, pick in zip(train, picks, strict=True)])
    tiles = (scaler := StandardScaler()).fit_transform(tiles)
    val, tried = [s for s in slides if s.split == "val" and s.case.positive], []
    for strength in (1e-3, 1e-2, 1e-1):
        model = LogisticRegression(C=strength, max_iter=300, tol=1e-3).fit(tiles, truth)
        slope = (model.coef_[0] / scaler.scale_).astype(np.float32)
        line = slope, model.intercept_[0] - slope @ scaler.mean_
        logits = [slide.read() @ line[0] + line[1] for slide in val]
        for link, sigma in product((np.asarray, expit), (0.4, 0.5, 0.7, 1, 1.2, 1.5)):
            maps = [smoothed(link(z), slide, sigma) for z, slide in zip(logits, val, strict=True)]
            tried.append((mean_ap(val, maps), line, link, sigma))
    _, line, link, sigma = max(tried, key=lambda trial: trial[0])
    return measured(
        slides, lambda s: (smoothed(link(s.read() @ line[0] + line[1]), s, sigma), np.nan)
    )


def compare(manifest: Path, out: Path, assignments: list[str]) -> dict[str, dict]:
    common = {"out": out, "report": False}
    blind = {"manifest": without_outlines(manifest, out / "blind.csv")}
    found = run_job(load_job(LocalizeJob, None, None, assignments, common | blind))
    # One search gives all three choices: agreement and slide AUROC never look at an outline.
    every = {"manifest": manifest, "baselines": False, "evaluation.select_by": "agreement"}
    search = run_job(load_job(GridSearchJob, None, None, assignments, common | every))
    rows, slides = search.results.to_dict("records"), read_slides(search)
    figures = {"localize": found.summary["metrics"]}
    figures["K2 by slide AUROC"] = k2(slides, rows[best(rows, "val_slide_auroc")])
    figures["K2 by agreement"] = search.summary["metrics"]
    figures["K2 by outlines"] = k2(slides, rows[best(rows, "val_ap")])
    figures |= {"gated ABMIL": abmil(slides), "supervised linear": supervised(slides)}
    return {name: {m: row.get(f"test_{m}") for m in METRICS} for name, row in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--set", action="append", default=[])
    args, kinds = parser.parse_args(), defaultdict(list)
    torch.set_num_threads(1)
    with local_ray():
        for manifest in args.manifests:
            name = manifest.parent.name
            if not (kept := args.out / name / "compared.json").exists():
                kept.write_text(json.dumps(compare(manifest, args.out / name, args.set)))
            table = pd.DataFrame(json.loads(kept.read_text())).T
            print(f"\n{name}\n{table.round(3).to_string()}", flush=True)
            kinds[name.rstrip("-0123456789")].append(table)
    for name, tables in kinds.items():
        mean = sum(tables) / len(tables)
        print(f"\n{name}: the mean of {len(tables)}\n{mean.round(3).to_string()}")


if __name__ == "__main__":
    main()
