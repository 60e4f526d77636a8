"""The `.pt` format of PyTorch before 1.6, which CLAM's original environment writes.

`torch.load` reads it only by executing its pickle. The file is five pickles (magic number, version,
system information, the object, the storage keys) and then each storage's length and bytes.
"""

import math
import pickle
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.store.foreign.contents import LazyArray

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8"}


class _TensorHeader(NamedTuple):
    storage: tuple
    """The pickle's persistent id: tag, dtype, key, device, element count and view."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _HeaderUnpickler(pickle.Unpickler):
    """Resolves the names that a tensor needs to plain data, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _TensorHeader(*arguments[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        raise SlideError(f"its pickle refers to {module}.{name}; only tensors are loaded")

    def persistent_load(self, persistent_id: Any) -> Any:
        return persistent_id


def read_legacy_tensor(file: IO[bytes]) -> LazyArray:
    """Read the header of a file that holds one floating-point tensor."""
    if _HeaderUnpickler(file).load() != _MAGIC_NUMBER:
        raise SlideError("it was not written by torch.save; only tensors are loaded")
    _, _, header, _ = (_HeaderUnpickler(file).load() for _ in range(4))
    if not isinstance(header, _TensorHeader):
        raise SlideError(f"it holds a {type(header).__name__}; expected one (N, D) tensor")
    if (dtype_code := header.storage[1]) not in _STORAGE_DTYPES.values():
        raise SlideError("its tensor has no floating-point storage")
    dtype = np.dtype(dtype_code)
    return LazyArray(tuple(header.shape), dtype, partial(_read_values, file, file.tell(), header))


def _read_values(file: IO[bytes], position: int, header: _TensorHeader) -> NDArray:
    dtype = np.dtype(header.storage[1])
    file.seek(position)
    byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
    data = file.read()
    if not math.prod(header.shape) * dtype.itemsize <= byte_count == len(data):
        raise SlideError(f"its storage has {len(data)} bytes for a tensor of shape {header.shape}")
    strides = [stride * dtype.itemsize for stride in header.strides]
    # The constructor checks that the offset and the strides stay inside the buffer.
    return np.ndarray(header.shape, dtype, data, header.offset * dtype.itemsize, strides)
