"""`raysod submit embed` beside LazySlide, slide2vec and the bare model, on the same slides.

    python -m benchmarks.embedding OUT [--clip 60] [--resnet18 60] [--few 6]

The slides are synthetic, of about 525 tiles each. All run on a `--few`; then raysod and the faster
peer run on as many as the encoder's option says. A rate "once running" leaves out everything up to
the end of the first slide.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.environments import peer_python
from benchmarks.processes import RAYSOD, wall_seconds
from raysod.config.encoders import EncoderSpec
from raysod.config.tiling import Tiling
from raysod.encoders.card import EncoderCard
from raysod.encoders.resolve import resolve_encoder
from raysod.slides import open_slide, plan_tiles, read_tiles
from raysod.slides.synthetic import write_cohort
from raysod.store.features import FeatureSet

TIMM_NAMES = {"clip": "vit_base_patch32_clip_quickgelu_224.openai", "resnet18": "resnet18.a1_in1k"}
DRAWN, CORES = 16, len(os.sched_getaffinity(0))


def make_slides(folder: Path, count: int) -> list[Path]:
    """Drawing is slow, so sixteen slides are copied under as many names as are needed."""
    cohort = write_cohort(folder / "drawn", seed=5, slides=DRAWN, tiles=500).parent
    drawn = sorted(cohort.rglob("*.tif"))
    return [Path(shutil.copy(drawn[n % DRAWN], folder / f"{n:04d}.tif")) for n in range(count)]


def once_running(ends: list[tuple[float, int]]) -> float:
    """From each slide's time of finishing and its tiles."""
    times, tiles = np.transpose(sorted(ends))
    return tiles[1:].sum() / (times[-1] - times[0])


def own(slides: list[Path], out: Path, encoder: str, *options: str) -> dict:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    (out / "slides.csv").write_text("\n".join(map(str, ["slide", *slides])))
    where = ("--manifest", out / "slides.csv", "--out", out)
    taken = wall_seconds(*RAYSOD, "submit", "embed", *where, "--encoder", encoder, *options)
    features = FeatureSet(out / "embeddings" / encoder)
    stored = features.describe_all(slide.stem for slide in slides)
    ends = [(features.path(name).stat().st_mtime, slide.tiles) for name, slide in stored.items()]
    tiles = sum(slide.tiles for slide in stored.values())
    rates = {"whole": tiles / taken, "running": once_running(ends)}
    return {"tiles": tiles, **rates, "precision": features.record()["precision"]}


def peer(python: Path, package: str, slides: list[Path], encoder: str, card: EncoderCard) -> dict:
    script = Path(__file__).absolute().parent / "peers" / f"with_{package}.py"
    weights, start = card.location.folder / card.location.weights[0], time.time()
    command = [python, script, TIMM_NAMES[encoder], weights, *slides]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    lines = [line.split()[1:] for line in output.splitlines() if line.startswith("EMBEDDED")]
    ends = [(float(when), int(tiles)) for when, tiles in lines]
    tiles = sum(count for _, count in ends)
    return {"tiles": tiles, "whole": tiles / (time.time() - start), "running": once_running(ends)}


def bare(card: EncoderCard, precision: str, slide: Path, seconds: float = 12) -> float:
    """One core's rate on tiles that are in memory."""
    import torch

    from raysod.encoders.runner import Encoder

    torch.set_num_threads(1)
    with open_slide(slide) as opened:
        tiles = read_tiles(opened, plan_tiles(opened, Tiling()).take(slice(64)), Tiling())
    (encoder := Encoder(card, "cpu", precision)).embed(tiles)
    start, done = time.monotonic(), 0
    while time.monotonic() - start < seconds:
        done += len(encoder.embed(tiles)["embedding"])
    return done / (time.monotonic() - start)


def compare(out: Path, encoder: str, slides: list[Path], few: list[Path]) -> None:
    def show(name: str, figures: dict) -> dict:
        rates = f"{figures['whole']:.1f}/s whole, {figures['running']:.1f}/s once running"
        print(f"{encoder}, {name}: {figures['tiles']:,} tiles, {rates}", flush=True)
        return figures

    def rival(name: str, chosen: list[Path]) -> dict:
        return show(name, peer(peer_python(out / "peers", name), name, chosen, encoder, card))

    card, run = resolve_encoder(EncoderSpec(source=encoder), out), out / "run"
    single = show("raysod on one core", own(few, run, encoder, "--set", "cpus=1"))
    if single["precision"] != "fp32":
        show("raysod in fp32", own(few, run, encoder, "--precision", "fp32"))
    peers = {name: rival(name, few) for name in ("lazyslide", "slide2vec")}
    faster = max(peers, key=lambda name: peers[name]["running"])
    theirs = peers[faster] if slides == few else rival(faster, slides)
    ours = show("raysod", own(slides, run, encoder))
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        limit = sum(pool.starmap(bare, [(card, ours["precision"], slides[0])] * CORES))
    print(
        f"{encoder} in {ours['precision']}: {ours['whole'] / theirs['whole']:.2f}× {faster} for the"
        f" whole command; once running, {ours['running'] / limit:.0%} of the bare model's"
        f" {limit:.1f}/s, and {ours['running'] / single['running']:.2f}× one core",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    for encoder in TIMM_NAMES:
        parser.add_argument(f"--{encoder}", type=int, default=60)
    parser.add_argument("--few", type=int, default=6)
    args = parser.parse_args()
    counts = {encoder: getattr(args, encoder) for encoder in TIMM_NAMES}
    slides = make_slides(args.out / "slides", max(args.few, *counts.values()))
    for encoder, count in counts.items():
        compare(args.out, encoder, slides[:count], slides[: args.few])


if __name__ == "__main__":
    main()
