"""Running a command and accounting for every process that it starts."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

RAYSOD = (sys.executable, "-m", "raysod")


@dataclass(frozen=True)
class Usage:
    wall_s: float
    cpu_s: float
    """User and system time of all processes."""
    peak_gb: float
    """The most that all processes held at once, with shared pages counted once."""
    largest_gb: float
    """The most that any one process held of its own, without mapped files."""


def wall_seconds(*command: object) -> float:
    """Without `measure`'s polling, which takes 3% of two busy cores."""
    start = time.monotonic()
    subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - start


def measure(*command: object, allowed: tuple[int, ...] = (0,)) -> Usage:
    """Ray's daemons do not wait for their workers, so the kernel's totals miss them: poll."""
    start, spent, peak, largest, polls = time.monotonic(), {}, 0, 0, 0
    root = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    family = [root]
    while root.poll() is None:
        if polls % 4 == 0:
            with suppress(psutil.NoSuchProcess):
                family = [root, *root.children(recursive=True)]
        held = 0
        for process in family:
            with suppress(psutil.NoSuchProcess):
                spent[process.pid] = sum(process.cpu_times()[:2])
                memory = process.memory_info()
                largest = max(largest, memory.rss - memory.shared)
                held += process.memory_full_info().pss if polls % 40 == 0 else 0
        peak, polls = max(peak, held), polls + 1
        time.sleep(0.05)
    if root.returncode not in allowed:
        raise SystemExit(f"exit status {root.returncode} from {' '.join(map(str, command))}")
    return Usage(time.monotonic() - start, sum(spent.values()), peak / 1e9, largest / 1e9)
