"""Kill the driver or a worker at random moments, rerun, and compare with an undisturbed run.

    python -m benchmarks.faults OUT [--kills 20] [--seed 0] [--cpus 2]

Each kill is in a fresh output folder, at a random moment while the job's workers are at work.
"""

import argparse
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

from benchmarks.processes import RAYSOD
from raysod.slides.synthetic import write_cohort


class Job(NamedTuple):
    worker: str
    """What its workers' processes are called."""
    under_way: str
    """A file that appears once they have started on their work."""
    settings: tuple[str, ...]


COMMON = (
    "encoders={source: resnet18, input_px: 64}",
    *("tiling.tile_px=64", "precision=fp32", "report=false"),
)
JOBS = {
    "embed": Job("ray::MapWorker", "embeddings/*/*.parquet", ()),
    "grid-search": Job("ray::_Trainable", "*/work/*/*.json", ("grid.k=[10,20]", "grid.r=[0,1,2]")),
    "train-mil": Job(
        "ray::RayTrainWorker",
        "*/work/*/fits/*/checkpoint.safetensors",
        ("mil.epochs=40", "mil.patience=0", "checkpoint_seconds=0.3"),
    ),
}


def start(job: str, flags: list[object], out: Path) -> psutil.Popen:
    command = [*RAYSOD, "submit", job, *flags, "--out", out]
    command += [f"--set={setting}" for setting in (*COMMON, *JOBS[job].settings)]
    return psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def workers(driver: psutil.Popen, job: str) -> list[psutil.Process]:
    found = []
    with suppress(psutil.Error):
        for child in driver.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * " ".join(child.cmdline()).startswith(JOBS[job].worker)
    return found


def under_way(job: str, flags: list[object], out: Path) -> psutil.Popen:
    driver = start(job, flags, out)
    while driver.poll() is None and not any(out.glob(JOBS[job].under_way)):
        time.sleep(0.05)
    return driver


def committed(out: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in out.glob("embeddings/*/*.parquet")}


def tables(out: Path, job: str) -> list[pd.DataFrame]:
    names = ["results.parquet", "predictions.parquet", "maps"] * (job != "embed")
    paths = [out / "embeddings" / "resnet18", *(out / job / name for name in names)]
    return [pd.read_parquet(path) for path in paths]


def same(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    return first.map(repr_of).equals(second.map(repr_of))


def repr_of(cell: object) -> object:
    return cell.tobytes() if isinstance(cell, np.ndarray) else cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpus", type=int, default=2)
    args = parser.parse_args()
    rng, failures, everyone = random.Random(args.seed), 0, []
    manifest = write_cohort(args.out / "cohort", slides=24, tiles=60, tile_px=64)
    flags = ["--manifest", manifest, f"--set=cpus={args.cpus}"]
    calm, busy_s = args.out / "undisturbed", {}
    shutil.rmtree(calm, ignore_errors=True)
    for job in JOBS:
        driver = under_way(job, flags, calm)
        began = time.monotonic()
        while workers(driver, job):
            time.sleep(0.25)
        busy_s[job] = time.monotonic() - began
        if driver.wait():
            sys.exit(f"the undisturbed {job} failed")
    for number in range(args.kills):
        job, victim = list(JOBS)[number % len(JOBS)], ("driver", "worker")[number % 2]
        out, landed = args.out / f"kill-{number}", False
        while not landed:
            shutil.rmtree(out, ignore_errors=True)
            if job != "embed":
                shutil.copytree(calm / "embeddings", out / "embeddings")
            driver = under_way(job, flags, out)
            time.sleep(delay := rng.uniform(0, 0.8 * busy_s[job]))
            with suppress(psutil.Error, IndexError):
                family, at_work = driver.children(recursive=True), rng.choice(workers(driver, job))
                (driver if victim == "driver" else at_work).kill()
                landed, finished = True, committed(out)
            first = driver.wait()
        everyone += family
        second = start(job, flags, out).wait()
        equal = second == 0 and all(map(same, tables(out, job), tables(calm, job), strict=True))
        once = finished.items() <= committed(out).items()
        failures += not (equal and once)
        print(
            f"{number + 1:2} {job:11} {victim} at {delay:4.1f} s, {len(finished):2} slides done:"
            f" exit {first}, then {second}; same rows {equal}; none embedded twice {once}",
            flush=True,
        )
    # After kill -9 of the driver, two of Ray's agents take about a minute to give up.
    orphans = psutil.wait_procs(everyone, timeout=120)[1]
    print(f"{failures} of {args.kills} went wrong; {len(orphans)} processes were left")
    sys.exit(bool(failures or orphans))


if __name__ == "__main__":
    main()
