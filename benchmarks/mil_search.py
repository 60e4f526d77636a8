"""`tune-mil` with one worker and with two, as whole commands and for the search alone.

python -m benchmarks.mil_search MANIFEST OUT
"""

import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.processes import RAYSOD

SEARCH = (
    "search={algorithm: grid, space: {learning_rate: [1e-4, 3e-4, 1e-3, 3e-3], dropout: [0, 0.25]}}"
)
SETTINGS = (SEARCH, "mil={members: 1, epochs: 10, patience: 10}", "report=false")


def main(manifest: Path, out: Path) -> None:
    where, times = ["--manifest", manifest, "--out", out], []
    subprocess.run([*RAYSOD, "submit", "embed", *where], check=True, capture_output=True)
    for cpus in (1, 2):
        options = [f"--set={setting}" for setting in (*SETTINGS, f"cpus={cpus}")]
        command, start = (
            [*RAYSOD, "submit", "tune-mil", *where, "--overwrite", *options],
            time.time(),
        )
        said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        minutes, seconds = re.findall(r"Searching: 8/8 .*:(\d\d):(\d\d)\n", said)[-1]
        times.append((time.time() - start, 60 * int(minutes) + int(seconds)))
        print(f"tune-mil on {cpus}: {times[-1][0]:.0f} s, of which {times[-1][1]} searching")
    whole, searching = (one / two for one, two in zip(*times, strict=True))
    print(f"two workers: {whole:.2f}× for the command, {searching:.2f}× for the search")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
