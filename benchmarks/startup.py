"""How long raysod takes to do nothing.

python -m benchmarks.startup OUT
"""

import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.processes import wall_seconds

RAYSOD = Path(sys.executable).with_name("raysod")
START_RAY = """
import time
start = time.monotonic()
from raysod.pipelines.local_ray import local_ray
with local_ray():
    print(time.monotonic() - start)
"""


def seconds(*command: object, repeats: int = 9) -> float:
    return median(wall_seconds(*command) for _ in range(repeats))


def main(out: Path) -> None:
    helping, typer = seconds(RAYSOD, "--help"), seconds(sys.executable, "-c", "import typer")
    print(f"--help {helping:.3f} s; Python and typer {typer:.3f} s; {helping / typer:.1f}×")
    embed = (RAYSOD, "submit", "embed", "--encoder", "resnet18", "--out", out / "nothing-to-do")
    seconds(*embed, repeats=1)
    ray = subprocess.run([sys.executable, "-c", START_RAY], check=True, capture_output=True)
    print(
        f"embed with nothing to do {seconds(*embed):.2f} s; starting Ray {float(ray.stdout):.2f} s"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
