"""NumPy's `.npy` and `.npz` containers. Pickled objects are never loaded."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from numpy.lib import format as npy_format
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.storage.paths import opened
from raysod.store.foreign.contents import Container, LazyArray, translate_errors

type OpenStream = Callable[[], AbstractContextManager[IO[bytes]]]


@contextmanager
def open_npy(path: Path) -> Iterator[Container]:
    with translate_errors("a NumPy array"):
        yield Container({"features": _read_header(partial(opened, path), path.name)})


@contextmanager
def open_npz(path: Path) -> Iterator[Container]:
    with translate_errors("a NumPy archive"), opened(path) as file, zipfile.ZipFile(file) as zipped:
        container = Container({})
        members = zipped.namelist()
        for member in members:
            # `numpy.savez` gives this name to a positional argument.
            name = "features" if members == ["arr_0.npy"] else member.removesuffix(".npy")
            array = _read_header(partial(zipped.open, member), name)
            if array.shape:
                container.arrays[name] = array
            else:
                container.attributes[name] = array.read().item()
        yield container


def _read_header(open_stream: OpenStream, name: str) -> LazyArray:
    with open_stream() as stream:
        if npy_format.read_magic(stream) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise SlideError(
            f"'{name}' holds pickled Python objects, which are never loaded; save numeric arrays"
        )

    def read_values() -> NDArray:
        with open_stream() as stream:
            return npy_format.read_array(stream, allow_pickle=False)

    return LazyArray(shape, dtype, read_values)
