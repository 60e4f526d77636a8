"""Whole jobs, with their reports, on inputs of unusual sizes and through each interface.

python -m benchmarks.scale OUT [slides] [features] [interfaces]
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import RAYSOD, measure
from raysod.cohort import read_manifest
from raysod.pipelines.result import Result
from raysod.slides.synthetic import write_cohort
from tests.cluster.nodes import flags, local_cluster
from tests.pipelines.cohorts import write_feature_cohort
from tests.slides.giant import write_giant

# A model that costs nothing leaves only what raysod itself spends on a tile and on a slide.
FREE = "tests.pipelines.factories:colours"
COHORTS = {
    "200 slides": {"slides": 200, "scale": 2, "values": 512},
    "ten times the slides": {"slides": 2000, "scale": 2, "values": 512},
    "nine times the tiles": {"slides": 200, "scale": 6, "values": 512},
    "1,536 values": {"slides": 200, "scale": 2, "values": 1536},
    "eight huge slides": {"slides": 8, "scale": 30, "values": 512},
}
MIL = {"members": 1, "epochs": 2}
FROM_PYTHON = "import json, sys, raysod; raysod.submit(sys.argv[1], **json.loads(sys.argv[2]))"


def jobs(manifest: Path, out: Path, **common: object) -> Iterator[tuple[str, dict]]:
    """Each but the first finds the store full."""
    own = {"embed": {}, "grid-search": {}, "localize": {}, "train-mil": {"mil": MIL}}
    own["predict"] = {"model": str(out / "localize"), "exports": None}
    for job, settings in own.items():
        yield job, {"manifest": str(manifest), "out": str(out), **common, **settings}


def run(title: str, job: str, settings: dict) -> None:
    used = measure(*RAYSOD, "submit", job, *flags(**settings))
    (features,) = Result.open(Path(settings["out"], job)).summary["features"].values()
    print(
        f"{title}, {features['tiles']:,} tiles: {job} {used.wall_s:.0f} s, {used.cpu_s:.0f} CPU-s;"
        f" largest process {used.largest_gb:.2f} GB",
        flush=True,
    )


def slides(out: Path) -> None:
    def embed(title: str, path: Path, **tiling: int) -> None:
        where = {"manifest": str(path), "out": str(out / title)}
        run(title, "embed", where | {"encoders": FREE, "tiling": tiling})

    write_giant(out / "huge.tif", tissue_px=51_200)
    embed("one huge slide", out / "huge.tif")
    cohort = read_manifest(write_cohort(out / "cohort", slides=12, tiles=30, tile_px=64))
    for count in (400, 4000):
        (folder := out / str(count)).mkdir()
        for number in range(count):
            os.link(cohort.entries[number % 12].slide, folder / f"{number}.tif")
        embed(f"{count:,} small slides", folder, tile_px=64)


def features(out: Path) -> None:
    for title, shape in COHORTS.items():
        (folder := out / "cohort").mkdir()
        for job, settings in jobs(write_feature_cohort(folder, **shape), folder / "run"):
            run(title, job, settings)
        shutil.rmtree(folder)


def interfaces(out: Path) -> None:
    manifest = write_cohort(out / "cohort", slides=24, tiles=100, tile_px=64)
    common = {"encoders": FREE, "tiling": {"tile_px": 64}}
    for job, settings in jobs(manifest, out / "command", **common):
        run("the command", job, settings)
    for job, settings in jobs(manifest, out / "python", **common):
        used = measure(sys.executable, "-c", FROM_PYTHON, job, json.dumps(settings))
        print(f"from Python: {job} {used.wall_s:.0f} s", flush=True)
    with local_cluster() as cluster:
        cluster.add_node(len(os.sched_getaffinity(0)))
        for job, settings in jobs(manifest, out / "submitted", **common):
            words, start = ("submit", job, "--address", cluster.address), time.monotonic()
            status, output = cluster.run(*words, *flags(**settings))
            if status:
                raise SystemExit(output)
            print(f"submitted: {job} {time.monotonic() - start:.0f} s", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (slides, features, interfaces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    for name in args.parts:
        (args.out / name).mkdir(parents=True)
        parts[name](args.out / name)


if __name__ == "__main__":
    main()
