"""PyTorch's `.pt` container, read with torch's restricted unpickler, which runs no code."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from raysod.errors import SlideError
from raysod.storage.paths import is_remote, opened
from raysod.store.foreign.contents import Container, LazyArray, translate_errors
from raysod.store.foreign.legacy_torch_files import read_legacy_tensor

_ZIP_SIGNATURE = b"PK\x03\x04"


class _PickledDtype:
    """Replaces `numpy.dtype` in a pickle, and accepts real number types only."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[fiub][1248]", code):
            raise SlideError(f"it holds a NumPy array of dtype {code!r}; expected real numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Replaces `numpy.ndarray` in a pickle, because NumPy trusts the state that it unpickles.

    TRIDENT's `--saveas pt` passes a NumPy array to `torch.save`.
    """

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        _, shape, pickled_dtype, is_fortran, data = state
        values = np.frombuffer(data, pickled_dtype.dtype)
        self.values = values.reshape(shape, order="F" if is_fortran else "C")


_NUMPY_REPLACEMENTS: list[Any] = [
    (_PickledDtype, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    (_PickledArray, "numpy.core.multiarray._reconstruct"),
    (_PickledArray, "numpy._core.multiarray._reconstruct"),
]


@contextmanager
def open_torch(path: Path) -> Iterator[Container]:
    with translate_errors("a PyTorch file"), opened(path) as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        if not is_zip:
            yield Container({"features": read_legacy_tensor(file)})
            return
        loaded = _load_weights(path, file)
        container = Container({})
        for name, value in (loaded if isinstance(loaded, dict) else {"features": loaded}).items():
            array = _convert_array(str(name), value)
            if array is None:
                container.attributes[str(name)] = value
            elif array.shape:
                container.arrays[str(name)] = array
            else:
                container.attributes[str(name)] = array.read().item()
        yield container


def _load_weights(path: Path, file: IO[bytes]) -> Any:
    import torch

    # With mmap, reading the shape does not read the values.
    mmap = not is_remote(path)
    with (
        torch.serialization.safe_globals(_NUMPY_REPLACEMENTS),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return torch.load(path if mmap else file, "cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            # torch's own message advises weights_only=False, which would execute the pickle.
            match = re.search(r"GLOBAL (\S+)", str(error))
            cause = f"its pickle refers to {match[1]}" if match else "it is not a pickle of tensors"
            raise SlideError(
                f"{cause}; only tensors are loaded, so write it with torch.save(tensor, path)"
            ) from None


def _convert_array(name: str, value: Any) -> LazyArray | None:
    """Return None for a value that is neither an array nor a sequence."""
    import torch

    if isinstance(value, _PickledArray):
        return LazyArray.from_array(value.values)
    if isinstance(value, list | tuple):
        if name in ("features", "feats"):
            raise SlideError(f"it holds a {type(value).__name__}; expected one (N, D) tensor")
        return LazyArray((len(value),), np.dtype(object), lambda: np.asarray(value))
    if not isinstance(value, torch.Tensor):
        return None
    if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
        raise SlideError(f"'{name}' is a sparse, quantized, nested or meta tensor; save it dense")
    tensor = value.detach()
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        # NumPy has no bfloat16 or float8.
        shape = tuple(tensor.shape)
        return LazyArray(shape, np.dtype(np.float32), lambda: tensor.float().numpy().copy())
    return LazyArray.from_array(tensor.numpy())
