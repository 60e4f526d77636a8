"""Reading parts of slides on a worker, which a damaged slide may crash."""

import pickle
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysod.cohort.entries import Entry
from raysod.config.tiling import Tiling
from raysod.errors import RaysodError, SlideError
from raysod.files import file_stem, read_json, write_bytes, write_json
from raysod.pipelines.parts import Part, unbundle
from raysod.pipelines.sources import Origin
from raysod.pipelines.tasks import CRASHED
from raysod.slides import Slide, open_slide, read_tiles
from raysod.storage.paths import remove

_STRIKES = 2


class Reader:
    """Reads parts, and gives up on a slide that crashes it.

    Ray replays the task of a process that died, and cannot say which input killed it. So each read
    leaves a mark in `marks` until it ends, and a part with two marks is not tried again. A mark
    from a node that has since been lost says nothing about the slide, and does not count.
    """

    def __init__(self, tiling: Tiling, marks: Path) -> None:
        self._tiling, self._marks = tiling, marks
        self._open: tuple[str, Slide] | None = None

    def read(self, part: Part) -> NDArray[np.uint8]:
        with self._marked(part):
            return read_tiles(self._slide(part.entry), part.grid, self._tiling)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _slide(self, entry: Entry) -> Slide:
        if self._open and self._open[0] != entry.slide_id:
            self.close()
        self._open = self._open or (entry.slide_id, open_slide(Origin(entry).path, entry.mpp))
        return self._open[1]

    @contextmanager
    def _marked(self, part: Part) -> Iterator[None]:
        stem = file_stem(part.entry.slide_id)
        failed, mark = self._marks / f"{stem}.failed", self._marks / f"{stem}.{part.index}"
        if failed.exists():
            raise SlideError(failed.read_text(encoding="utf-8"))
        strikes = _still_alive(read_json(mark)) if mark.exists() else []
        write_json(mark, [*strikes, _this_node()])
        try:
            if len(strikes) >= _STRIKES:
                raise SlideError(f"{part.entry.slide}: {CRASHED}")
            yield
        except SlideError as error:
            write_bytes(failed, str(error).encode())
            raise
        finally:
            remove(mark)


def _this_node() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def _still_alive(nodes: list[str]) -> list[str]:
    import ray

    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return [node for node in nodes if node in alive]


def read_parts(batch: pa.Table, tiling: Tiling, marks: Path) -> Iterator[pa.Table]:
    """The stage ahead of GPU encoders: a row for each part, with its pixels or its error."""
    with closing(Reader(tiling, marks)) as reader:
        for _, part in unbundle(batch):
            try:
                row = pixel_row(part, reader.read(part))
            except (RaysodError, OSError) as fault:
                row = pixel_row(part, b"", pickle.dumps(fault))
            yield row


def pixel_row(part: Part, pixels: NDArray | bytes, error: bytes | None = None) -> pa.Table:
    """It holds the pixels without copying them."""
    data = pa.py_buffer(pixels)
    ends = pa.py_buffer(np.array([0, data.size], np.int64))
    return pa.table(
        {
            "parts": [pickle.dumps([part])],
            "pixels": pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, data]),
            "error": pa.array([error], pa.binary()),
        }
    )
