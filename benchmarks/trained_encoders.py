"""Do the encoders that raysod trains learn? Measured on slides that they never saw.

    python -m benchmarks.trained_encoders cohort/manifest.csv run/encoders/* --split test

Encoders are compared with the weights that their training began from. The manifest needs a
`split` column, and annotations for the ViT's maps. Intervals are 95%, by resampling slides.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.torch import save
from sklearn.metrics import average_precision_score, roc_auc_score

from raysod.cohort import Entry, positive_class, read_annotation, read_manifest, tile_truth
from raysod.config.annotations import AnnotationSettings
from raysod.config.tiling import Tiling
from raysod.encoders.backbones.own import build
from raysod.encoders.baselines import probability_head
from raysod.encoders.card import EncoderCard
from raysod.encoders.runner import Encoder
from raysod.encoders.trained import read_record, save_trained, trained_card
from raysod.encoders.training.examples import TripletSampler
from raysod.files import fingerprint
from raysod.geometry import TileGrid
from raysod.slides import open_slide, plan_tiles, read_tiles, slide_files

TRIPLETS_A_TILE = 10


def embed(
    card: EncoderCard, entries: list[Entry], tiling: Tiling
) -> list[tuple[TileGrid, dict[str, np.ndarray]]]:
    encoder, slides = Encoder(card), []
    for entry in entries:
        with open_slide(entry.slide, entry.mpp) as slide:
            grid = plan_tiles(slide, tiling, entry.mask)
            parts = [
                encoder.embed(read_tiles(slide, grid.take(slice(start, start + 512)), tiling))
                for start in range(0, len(grid), 512)
            ]
        slides.append((grid, {key: np.concatenate([p[key] for p in parts]) for key in parts[0]}))
    return slides


def neighbour_wins(slides: list[tuple[TileGrid, dict]], radius: int) -> np.ndarray:
    """For each slide, the share of its triplets whose neighbour is nearer than the distant tile."""
    rng, shares = np.random.default_rng(0), []
    for grid, outputs in slides:
        sampler = TripletSampler(grid, radius)
        if len(sampler.candidates):
            triplets = sampler.complete(np.repeat(sampler.candidates, TRIPLETS_A_TILE), rng)
            anchor, near, far = outputs["embedding"][triplets.T]
            gaps = [np.linalg.norm(anchor - other, axis=1) for other in (near, far)]
            shares.append(np.mean(gaps[0] < gaps[1]))
    return np.array(shares)


def interval(values: np.ndarray) -> str:
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return f"{np.mean(values):.3f} ({low:.3f} to {high:.3f})"


def report_neighbours(card: EncoderCard, record: dict, entries: list[Entry]) -> None:
    tiling, radius = Tiling(**record["tiling"]), record["settings"].get("neighbourhood", 1)
    with TemporaryDirectory() as name:
        model = build(record["recipe"], record["settings"], len(record["classes"]), record["seed"])
        save_trained(Path(name), save(model.state_dict()), record)
        untrained = trained_card(card.alias, Path(name), read_record(Path(name)))
        before = neighbour_wins(embed(untrained, entries, tiling), radius)
    after = neighbour_wins(embed(card, entries, tiling), radius)
    print(f"  neighbour nearer, untrained  {interval(before)}")
    print(f"  neighbour nearer, trained    {interval(after)}")
    print(f"  gain                         {interval(after - before)} on {len(after)} slides")


def report_maps(card: EncoderCard, record: dict, entries: list[Entry], positive: str) -> None:
    entries = [entry for entry in entries if entry.label == positive and entry.annotation]
    head, settings, rows = probability_head(card, ("", ""), positive), AnnotationSettings(), []
    slides = embed(card, entries, Tiling(**record["tiling"]))
    for entry, (grid, outputs) in zip(entries, slides, strict=True):
        lesion = read_annotation(entry.annotation, settings, size=(grid.width, grid.height))
        truth = tile_truth(lesion, grid, settings).positive
        if truth.any() and not truth.all():
            scores, attention = head.probabilities(outputs["embedding"]), outputs["attention"]
            precision = average_precision_score(truth, scores)
            rows.append(
                {
                    "probability map, AUROC": roc_auc_score(truth, scores),
                    "probability map, AP": precision,
                    "chance AP": truth.mean(),
                    "AP above chance": precision - truth.mean(),
                    "attention map, AUROC": roc_auc_score(truth, attention),
                    "attention, range / mean": np.ptp(attention) / attention.mean(),
                    "attention, distinct share": len(np.unique(attention)) / len(attention),
                }
            )
    for name in rows[0]:
        print(f"  {name:<28} {interval(np.array([row[name] for row in rows]))}")
    print(f"  on {len(rows)} annotated slides")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("encoders", type=Path, nargs="+", help="folders of trained encoders")
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--positive")
    options = parser.parse_args()
    cohort = read_manifest(options.manifest).entries
    entries = [entry for entry in cohort if entry.split == options.split]
    for folder in options.encoders:
        record = read_record(folder)
        if record is None:
            parser.error(f"{folder} holds no trained encoder")
        card = trained_card(folder.name, folder, record)
        if any(
            card.seen.includes(entry, fingerprint(*slide_files(entry.slide))) for entry in entries
        ):
            parser.error(f"{folder} was trained on patients of the {options.split} split")
        print(f"{card.alias}: loss {record['losses'][0]:.3f} to {record['losses'][-1]:.3f}")
        if record["recipe"] == "vit":
            report_maps(card, record, entries, positive_class(cohort, options.positive))
        else:
            report_neighbours(card, record, entries)


if __name__ == "__main__":
    main()
