"""The grid search against its floor: one thread reading and assigning every embedding once.

    python -m benchmarks.grid_search MANIFEST OUT [--sets 4] [--one-worker] [--others]

MANIFEST has a `features` column, which is listed `--sets` times: 325 configurations for each.
`--others` adds a search on one set, its report and `localize`.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.processes import RAYSOD, Usage, measure, wall_seconds
from raysod.pipelines.result import Result
from raysod.store.features import FeatureSet


def floor(folders: list[Path]) -> tuple[float, int]:
    """CPU seconds, and tiles."""
    start, tiles, centres = time.process_time(), 0, None
    with threadpool_limits(1):
        for path in (path for folder in folders for path in sorted(folder.glob("*.parquet"))):
            for embeddings in FeatureSet(path.parent).blocks(path.stem):
                if centres is None:
                    centres = np.resize(embeddings, (100, embeddings.shape[1]))
                (embeddings @ centres.T - np.square(centres).sum(axis=1) / 2).argmax(axis=1)
                tiles += len(embeddings)
    return time.process_time() - start, tiles


def listed(manifest: Path, out: Path, sets: int) -> Path:
    table = pd.read_csv(manifest, dtype=str)
    for column in ("features", "annotation"):
        table[column] = f"{manifest.absolute().parent}/" + table[column]
    columns = {f"features:set{number}": table["features"] for number in range(sets)}
    out.mkdir(parents=True, exist_ok=True)
    table.drop(columns="features").assign(**columns).to_csv(out / f"{sets}.csv", index=False)
    return out / f"{sets}.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", type=int, default=4)
    for flag in ("--one-worker", "--others"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()

    def command(job: str, sets: int, *options: str) -> tuple:
        where = ("--manifest", listed(args.manifest, args.out, sets), "--out", args.out)
        return (*RAYSOD, "submit", job, *where, *options)

    def run(job: str, sets: int, *options: str) -> Usage:
        used = measure(*command(job, sets, *options))
        spent = f"{used.cpu_s:.1f} CPU-s, {used.wall_s:.1f} s, {used.peak_gb:.1f} GB"
        print(f"{job} on {sets} {' '.join(options)}: {spent}", flush=True)
        return used

    afresh = ("--overwrite", "--set=report=false")
    folders = [args.out / "embeddings" / f"set{number}" for number in range(args.sets)]
    run("embed", 1, "--set=report=false")
    # As links, so that all the sets fit in memory, and neither side is timed waiting for a disk.
    for folder in (folder for folder in folders if not folder.exists()):
        shutil.copytree(folders[0], folder, copy_function=os.link)
    # The better of two, so that the first pays for bringing the files into memory.
    floor_s, tiles = min(floor(folders) for _ in range(2))
    search = run("grid-search", args.sets, *afresh)
    count = Result.open(args.out / "grid-search").summary["configurations"]
    print(f"{count:,} configurations on {tiles:,} embeddings; the floor is {floor_s:.1f} CPU-s")
    print(f"{search.cpu_s / floor_s:.1f}× the floor, on {search.cpu_s / search.wall_s:.2f} cores")
    if args.one_worker:
        one, two = (
            wall_seconds(*command("grid-search", args.sets, *afresh, f"--set=cpus={cpus}"))
            for cpus in (1, 2)
        )
        print(f"one worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}×")
    if args.others:
        search = run("grid-search", 1, *afresh)
        run("grid-search", 1)  # The search is finished, so this makes only the report.
        print(f"{run('localize', 1, *afresh).wall_s / search.wall_s:.2f}× the search's time")


if __name__ == "__main__":
    main()
