"""raysod's embedder fed from a JPEG slide, beside the bare model and the usual DataLoader loop.

    python -m benchmarks.gpu [SLIDE] [--models clip resnet18 vit-l] [--readers N] [--seconds 8]

It needs no Ray, and uses a GPU if there is one. Readers hand parts over in shared memory, as they
do under Ray, and the embedder writes a store. The models have random weights. SLIDE is a small
tiled JPEG slide of 0.5 µm/px, which is repeated into a large one; without it, one is drawn.
Start-up and finding tissue are in no figure.
"""

import argparse
import mmap
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from multiprocessing.pool import Pool
from pathlib import Path
from queue import SimpleQueue
from threading import Lock

import numpy as np
import open_clip
import tifffile
import timm
import torch
from openslide import OpenSlide
from safetensors.torch import save_file
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from raysod.cohort.entries import Entry
from raysod.config.encoders import EncoderSpec
from raysod.config.tiling import Tiling
from raysod.devices import best_device, computing
from raysod.encoders.card import EncoderCard
from raysod.encoders.formats import CONFIG, OPEN_CLIP_CONFIG
from raysod.encoders.resolve import resolve_encoder
from raysod.encoders.runner import DTYPES, Encoder
from raysod.files import write_json
from raysod.geometry import TileGrid
from raysod.pipelines.embedder import CALLS_A_GPU, Embedder
from raysod.pipelines.part_reader import pixel_row
from raysod.pipelines.parts import Part, part_cuts
from raysod.slides import open_slide, plan_tiles, read_tiles
from raysod.slides.synthetic import write_cohort
from raysod.store.features import FeatureSet, Source, StoredSlide
from raysod.store.staging import Staging

MODELS = {"clip": "ViT-B-32-quickgelu", "resnet18": "resnet18", "vit-l": "vit_large_patch16_224"}
TILING, SIDE, MPP = Tiling(), 224, 0.5
DEVICE_BATCH, USUAL_BATCH = {"cpu": 8, "cuda": 512}, 128
MOST_PART_TILES = 1024
slots = np.empty(0)
"""Shared memory for the parts in flight. It is made before the readers fork."""


def repeat_slide(small: Path, large: Path, side_px: int) -> None:
    """Its stored tiles, byte for byte, so that they take as long to decode."""
    with tifffile.TiffFile(small) as tiff:
        page, data = tiff.pages.first, small.read_bytes()
        (tall, wide), across = page.tile, page.chunked[1]
        whole, cells = (page.imagelength // tall, page.imagewidth // wide), side_px // wide
        order = (r % whole[0] * across + c % whole[1] for r, c in np.ndindex(cells, cells))
        spans = ((page.dataoffsets[n], page.databytecounts[n]) for n in order)
        tifffile.imwrite(
            large,
            (data[start : start + size] for start, size in spans),
            shape=(cells * tall, cells * wide, 3),
            dtype=np.uint8,
            tile=page.tile,
            photometric="rgb",
            compression="jpeg",
            compressionargs={"outcolorspace": page.photometric.name},
            subsampling=page.subsampling,
            jpegtables=page.jpegtables,
        )


def untrained(name: str, folder: Path) -> tuple[torch.nn.Module, EncoderCard]:
    """The library's model, and raysod's card for the same weights."""
    folder.mkdir()
    if name == "clip":
        model = open_clip.create_model(MODELS[name])
        config = {"model_cfg": open_clip.get_model_config(MODELS[name])}
        write_json(folder / OPEN_CLIP_CONFIG, config)
        save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    else:
        model = timm.create_model(MODELS[name], num_classes=0)
        config = {"architecture": MODELS[name], "pretrained_cfg": model.pretrained_cfg}
        write_json(folder / CONFIG, config | {"model_args": {"num_classes": 0}})
        save_file(model.state_dict(), folder / "model.safetensors")
    card = resolve_encoder(EncoderSpec(source=str(folder)), folder)
    return getattr(model, "visual", model).eval(), card


def rate(work: Iterator[int], seconds: float) -> float:
    """`work` gives the tiles of each step. As long again as a third of `seconds` warms it up."""
    next(work)
    for lasting in (seconds / 3, seconds):
        start, tiles = time.monotonic(), 0
        while time.monotonic() - start < lasting:
            tiles += next(work)
    elapsed = time.monotonic() - start
    work.close()
    return tiles / elapsed


def slide_parts(path: Path, grid: TileGrid, features: FeatureSet) -> Iterator[Part]:
    """Those of endless slides, each with a third to all of the tiles of `grid`."""
    random = np.random.default_rng(0)
    for name in map(str, count()):
        some = grid.take(slice(random.integers(len(grid) // 3, len(grid))))
        cuts, entry = part_cuts(some, TILING), Entry(name, slide=path)
        staging = Staging(features, StoredSlide.of(name, Source("", {}, ""), some), len(cuts))
        yield from (Part(entry, n, some.take(cut), [staging], False) for n, cut in enumerate(cuts))


opened, opened_by_openslide = cache(open_slide), cache(OpenSlide)


def read_into(slot: int, part: Part) -> None:
    slots[slot, : len(part.grid)] = read_tiles(opened(part.entry.slide, MPP), part.grid, TILING)


def fed(embedder: Embedder, parts: Iterator[Part], readers: Pool) -> Iterator[int]:
    """Each slot has a thread, which has a reader fill it and then the embedder empty it."""
    done, taking, going = SimpleQueue(), Lock(), True

    def serve(slot: int) -> None:
        while going:
            with taking:
                part = next(parts)
            readers.apply(read_into, (slot, part))
            calls.submit(embedder, pixel_row(part, slots[slot, : len(part.grid)])).result()
            done.put(len(part.grid))

    with ThreadPoolExecutor(CALLS_A_GPU) as calls, ThreadPoolExecutor(len(slots)) as threads:
        for slot in range(len(slots)):
            threads.submit(serve, slot).add_done_callback(done.put)
        try:
            while True:
                # A thread that ends before its time has failed, and `result` raises its error.
                yield tiles if isinstance(tiles := done.get(), int) else tiles.result()
        finally:
            going = False


def bare(encoder: Encoder, device: str) -> Iterator[int]:
    """On full batches that are already on the device, and normalised."""
    shape = (DEVICE_BATCH[device], SIDE, SIDE, 3)
    inputs = encoder.prepare(torch.randint(256, shape, dtype=torch.uint8, device=device))
    while True:
        with computing(inputs.device):
            outputs = [encoder.forward(inputs)["embedding"] for _ in range(8)]
        yield len(torch.cat(outputs).cpu())


class Regions(Dataset):
    def __init__(self, path: Path, grid: TileGrid, card: EncoderCard) -> None:
        normalise = transforms.Normalize(card.preprocessing.mean, card.preprocessing.std)
        self.transform = transforms.Compose(
            [transforms.Resize(SIDE), transforms.ToTensor(), normalise]
        )
        self.path, self.corners = path, np.c_[grid.x, grid.y].tolist()

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> torch.Tensor:
        corner = self.corners[index % len(self.corners)]
        region = opened_by_openslide(self.path).read_region(corner, 0, (SIDE, SIDE))
        return self.transform(region.convert("RGB"))


def usual(model: torch.nn.Module, loader: DataLoader, device: str, precision: str) -> Iterator[int]:
    model.to(device)
    for batch in loader:
        mixed = torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")
        with torch.inference_mode(), mixed:
            embeddings = model(batch.to(device, non_blocking=True)).float().cpu()
        yield len(embeddings)


def compare(
    name: str, path: Path, grid: TileGrid, readers: Pool, workers: int, seconds: float
) -> None:
    device, features = best_device(), FeatureSet(path.parent / "store" / name)
    model, card = untrained(name, path.parent / name)
    features.folder.mkdir(parents=True)
    features.lock.touch()
    embedder = Embedder({name: card}, TILING, "auto", path.parent, threads=1)
    ours = rate(fed(embedder, slide_parts(path, grid, features), readers), seconds)
    precision = features.record()["precision"]
    limit = rate(bare(Encoder(card, device, precision), device), seconds / 4)
    options = {"num_workers": workers, "pin_memory": device == "cuda"}
    loader = DataLoader(Regions(path, grid, card), USUAL_BATCH, **options)
    theirs = rate(usual(model, loader, device, precision), seconds)
    print(
        f"{name} on {device} in {precision}, {workers} readers: {ours:,.0f} tiles a second;"
        f" {ours / limit:.0%} of the bare model's {limit:,.0f};"
        f" {ours / theirs:.1f}× the usual loop's {theirs:,.0f}",
        flush=True,
    )


def main() -> None:
    global slots
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path, nargs="?")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--readers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--side-px", type=int, default=36_000, help="of the large slide")
    args = parser.parse_args()
    shape = (args.readers + 2 * CALLS_A_GPU, MOST_PART_TILES, SIDE, SIDE, 3)
    slots = np.frombuffer(mmap.mmap(-1, int(np.prod(shape))), np.uint8).reshape(shape)
    with (
        tempfile.TemporaryDirectory() as scratch,
        multiprocessing.get_context("fork").Pool(args.readers) as readers,
    ):
        folder = Path(scratch)
        small = args.slide or min(write_cohort(folder, slides=6).parent.rglob("*.tif"))
        repeat_slide(small, folder / "large.tif", args.side_px)
        grid = plan_tiles(opened(folder / "large.tif", MPP), TILING)
        print(f"slides of {len(grid) // 3:,} to {len(grid):,} tiles")
        for name in args.models:
            compare(name, folder / "large.tif", grid, readers, args.readers, args.seconds)


if __name__ == "__main__":
    main()
