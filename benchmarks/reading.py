"""Time `read_tiles` beside the usual `read_region` loop, in CPU seconds on one thread.

python -m benchmarks.reading [SLIDE ...]   generated slides, and any that are named
python -m benchmarks.reading --giant       CPU time and peak memory at 100,000 × 200,000 px
python -m benchmarks.reading --mosaic DIR  the tissue found in a mosaic cohort, against its truth
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from openslide import OpenSlide
from PIL import Image

from raysod.config.tiling import Tiling
from raysod.geometry import TileGrid
from raysod.slides import open_slide, plan_tiles, read_tiles, split_grid
from raysod.slides.histology import draw_section
from tests.slides.giant import write_giant
from tests.slides.writers import write_svs

PART_TILES, REPEATS = 1024, 3


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def read_with_raysod(path: Path, grid: TileGrid, tile_px: int = 224) -> None:
    with open_slide(path) as slide:
        for part in split_grid(grid, PART_TILES):
            read_tiles(slide, grid.take(part), Tiling(tile_px=tile_px))


def read_as_usual(path: Path, grid: TileGrid, tile_px: int, transform: Callable) -> None:
    with OpenSlide(path) as slide:
        level = slide.get_best_level_for_downsample(grid.size / tile_px * 1.02)
        side = round(grid.size / slide.level_downsamples[level])
        for corner in zip(grid.x.tolist(), grid.y.tolist(), strict=True):
            transform(slide.read_region(corner, level, (side, side)).convert("RGB"))


def compare(path: Path, tile_px: int = 224) -> None:
    import torch
    from torchvision import transforms

    torch.set_num_threads(1)
    shrink = transforms.Resize(tile_px)
    full = transforms.Compose([shrink, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    with open_slide(path) as slide:
        grid = plan_tiles(slide, Tiling(tile_px=tile_px)).take(slice(PART_TILES))
    readers = [
        lambda: read_with_raysod(path, grid, tile_px),
        lambda: read_as_usual(path, grid, tile_px, full),
        lambda: read_as_usual(path, grid, tile_px, shrink),
    ]
    times = [[cpu_seconds(reader) for reader in readers] for _ in range(REPEATS)]
    ours, usual, bare = len(grid) / np.median(times, axis=0)
    print(
        f"{path.name:26}{tile_px:4}{len(grid):6}{ours:9,.0f}"
        f"{usual:10,.0f} ({ours / usual:.1f}×){bare:10,.0f} ({ours / bare:.1f}×)"
    )


def generated(folder: Path) -> list[Path]:
    """One synthetic section, as scanners of several pixel sizes would store its first level."""
    section = Image.fromarray(draw_section(np.random.default_rng(0), 400, 224, tumour=True)[0])
    paths = []
    for mpp in (0.5, 0.46, 0.25, 0.2527):
        paths.append(folder / f"jpeg-{mpp}-um.tif")
        size = round(section.width * 0.5 / mpp), round(section.height * 0.5 / mpp)
        tifffile.imwrite(
            paths[-1],
            np.asarray(section.resize(size, Image.Resampling.BILINEAR)),
            tile=(256, 256),
            compression="jpeg",
            compressionargs={"level": 80},
            resolution=(1e4 / mpp, 1e4 / mpp),
            resolutionunit="CENTIMETER",
        )
    corner = np.asarray(section)[: section.height // 2, : section.width // 2]
    return [*paths, write_svs(folder / "jpeg-2000.svs", [corner], codec=33005)]


def use_giant(name: str, path: Path) -> None:
    with open_slide(path) as slide:
        start = time.process_time()
        grid = plan_tiles(slide, Tiling())
        planning = time.process_time() - start
    parts = split_grid(grid, PART_TILES)
    sample = grid.take(slice(parts[min(8, len(parts)) - 1].stop))
    rate = len(sample) / cpu_seconds(lambda: read_with_raysod(path, sample))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name:22}{len(grid):9,}{planning:12.1f}{rate:14,.0f}{peak:10,.0f}")


def giants(folder: Path) -> None:
    print(f"{'':22}{'tiles':>9}{'plan, CPU-s':>12}{'tiles/CPU-s':>14}{'peak MB':>10}")
    layouts = {
        "levels 1, 4, 16, 64": {},
        "one level": {"scales": (1,)},
        "one level, 40×": {"scales": (1,), "mpp": 0.25},
    }
    for name, layout in layouts.items():
        write_giant(folder / "giant.tif", tissue_px=51_200, sparse=False, **layout)
        # A process of its own, so that its peak memory is its own.
        process = multiprocessing.get_context("spawn").Process(
            target=use_giant, args=(name, folder / "giant.tif")
        )
        process.start()
        process.join()


def score_mosaic(folder: Path) -> None:
    import pyarrow.parquet as pq

    truth = pq.read_table(folder / "truth.parquet").to_pylist()
    real = {(tile["slide_id"], tile["x"], tile["y"]): tile["tumor"] for tile in truth}
    found = set()
    for path in (folder / "slides").iterdir():
        with open_slide(path) as slide:
            grid = plan_tiles(slide, Tiling(tile_px=96, mpp=0.972))
        found |= {(path.stem, x, y) for x, y in zip(grid.x.tolist(), grid.y.tolist(), strict=True)}
    missed = real.keys() - found
    print(
        f"{len(real):,} real tiles; missed {len(missed)}, of them {sum(map(real.get, missed))} "
        f"tumour; kept {len(found - real.keys())} of glass"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("slides", nargs="*", type=Path)
    parser.add_argument("--giant", action="store_true")
    parser.add_argument("--mosaic", type=Path)
    args = parser.parse_args()
    if args.mosaic:
        score_mosaic(args.mosaic)
        return
    with tempfile.TemporaryDirectory() as folder:
        if args.giant:
            giants(Path(folder))
            return
        print(f"{'tiles/CPU-s':28}px tiles   raysod{'usual loop':>17}{'resize only':>17}")
        for path in [*(own := generated(Path(folder))), *args.slides]:
            compare(path)
        for tile_px in (96, 256, 512):
            compare(own[0], tile_px)


if __name__ == "__main__":
    main()
