"""The public benchmarks, MUSK and MNIST-bags: from a folder, or else downloaded into it."""

import gzip
import math
import shutil
import zlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray

from raysod.errors import InputError
from raysod.files import atomic
from raysod.mil.bags import Bags
from raysod.mil.tabular import TabularBags, read_bags
from raysod.storage.cache import cache_folder

UCI_HOME = "https://archive.ics.uci.edu/static/public"
MNIST_HOME = "https://ossci-datasets.s3.amazonaws.com/mnist"
KEY_DIGIT = 9

# UCI's number for each set, its own name for the file, and its bags and instances.
_MUSK = {"musk1": (74, "clean1.data", 92, 476), "musk2": (75, "clean2.data", 102, 6598)}
_MEAN_SIZE, _SIZE_DEVIATION = 10, 2
_TIMEOUT_S = 60


def default_folder() -> Path:
    return cache_folder() / "bags"


def musk(name: str, folder: Path | None = None, home: str = UCI_HOME) -> TabularBags:
    """`musk1` or `musk2` (Dietterich et al. 1997)."""
    number, uci_name, *counts = _MUSK[name]

    def read(path: Path) -> TabularBags:
        table = read_bags(path)
        if (found := [len(table.bags), len(table.bags.instances)]) != counts:
            raise InputError(f"{path}: has {found} bags and instances, but {name} has {counts}")
        return table

    return _obtain(folder, [f"{name}.csv", uci_name], f"{home}/{number}/data.csv", read)


def mnist_bags(
    part: str, count: int, seed: int = 0, folder: Path | None = None, home: str = MNIST_HOME
) -> tuple[Bags, list[NDArray[np.uint8]]]:
    """Bags of about ten digits from `train` or `t10k`, and each bag's digits (Ilse et al. 2018).

    A bag is positive when it holds a nine. Every second bag is drawn until it does.
    """
    images, digits = (
        _obtain(folder, [f"{name}.gz", name], f"{home}/{name}.gz", _read_idx)
        for name in (f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte")
    )
    nines = digits == KEY_DIGIT
    if images.shape != (*digits.shape, 28, 28) or not 0.05 < nines.mean() < 0.2:
        raise InputError(f"{folder or default_folder()}: its {part} files are not MNIST")
    random = np.random.default_rng([seed, part == "train"])
    picks: list[NDArray] = []
    while len(picks) < count:
        size = max(1, round(random.normal(_MEAN_SIZE, _SIZE_DEVIATION)))
        # The size is settled first, or larger bags would be the positive ones.
        pick = random.integers(len(digits), size=size)
        while nines[pick].any() != len(picks) % 2:
            pick = random.integers(len(digits), size=size)
        picks.append(pick)
    ids = [f"{part}-{bag:04d}" for bag in range(count)]
    arrays = [images[pick] / 255 for pick in picks]
    bags = Bags.of(arrays, np.arange(count) % 2, ids=ids, kind="images")
    return bags, [digits[pick] for pick in picks]


def _read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        data = path.read_bytes()
        if not data.startswith(b"\0\0\x08"):
            data = gzip.decompress(data)
        shape = np.frombuffer(data, ">u4", data[3], offset=4).tolist()
        return np.frombuffer(data, np.uint8, math.prod(shape), 4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path}: is not a whole IDX file: {error}") from error


def _obtain[Content](
    folder: Path | None, names: list[str], url: str, read: Callable[[Path], Content]
) -> Content:
    """Read the first of `names` that is there. A download is kept only once it has been read."""
    paths = [(folder or default_folder()) / name for name in names]
    for path in paths:
        if path.exists():
            return read(path)
    try:
        with atomic(paths[0]) as scratch:
            with urlopen(url, timeout=_TIMEOUT_S) as response, scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise HTTPException("the download was cut short")
            return read(scratch)
    except (OSError, HTTPException, InputError) as error:
        raise InputError(
            f"{url} could not be downloaded ({error}); fetch it elsewhere and save it as {paths[0]}"
        ) from error
