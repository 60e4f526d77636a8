"""The HDF5 container."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py

from raysod.errors import SlideError
from raysod.storage.paths import source
from raysod.store.foreign.contents import Container, LazyArray, translate_errors

# Later entries take precedence. `coords_patching` is a copy of a CLAM patch file's dataset.
_ATTRIBUTE_OWNERS = ("/", "feats", "features", "coords_patching", "coords")


@contextmanager
def open_hdf5(path: Path) -> Iterator[Container]:
    with translate_errors("HDF5"), source(path) as stream, h5py.File(stream, "r") as file:
        container = Container({})
        names: list[str] = []
        file.visit_links(names.append)
        for name in names:
            is_link = isinstance(file.get(name, getlink=True), h5py.ExternalLink)
            node = None if is_link else file[name]
            if isinstance(node, h5py.Group | h5py.Datatype):
                continue
            # HDF5 returns zeros for a virtual dataset whose source file is missing.
            if node is None or node.is_virtual or node.external:
                raise SlideError(f"the values of '{name}' are in another file; copy them into it")
            if node.shape:
                read = partial(node.__getitem__, ())
                container.arrays[name] = LazyArray(node.shape, node.dtype, read)
            else:
                container.attributes[name] = node[()]
        for name in _ATTRIBUTE_OWNERS:
            if name in file:
                container.attributes.update(file[name].attrs)
        yield container
