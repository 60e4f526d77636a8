"""Every comparison of speed, one after another. It needs the machine to itself for some hours.

    python -m benchmarks.speed OUT PAPER_MANIFEST FULL_MANIFEST SLIDE [OPTION...]

The manifests are of mosaic cohorts with features, and SLIDE is a real JPEG slide. The options are
those of `benchmarks.embedding`.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks.environments import peer_python


def run(module: str, *arguments: object, python: object = sys.executable) -> None:
    print(f"\n{module}", flush=True)
    subprocess.run([*map(str, (python, "-m", f"benchmarks.{module}", *arguments))], check=True)


if __name__ == "__main__":
    out, paper, full, slide = (Path(word).absolute() for word in sys.argv[1:5])
    run("reading", slide)
    run("encoders", slide)
    run("grid_search", full, out / "search", "--one-worker", "--others")
    run("mil_speed", python=peer_python(out / "peers", "torchmil"))
    run("mil_search", paper, out / "tune")
    run("startup", out)
    run("embedding", out, *sys.argv[5:])
