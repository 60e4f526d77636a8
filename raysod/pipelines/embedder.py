"""Encoding parts of slides on a worker, and storing them."""

import pickle
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raysod.config.tiling import Tiling
from raysod.encoders.card import EncoderCard
from raysod.errors import RaysodError
from raysod.pipelines.part_reader import Reader
from raysod.pipelines.parts import Part, unbundle
from raysod.pipelines.recipes import encoder_recipe
from raysod.pipelines.sight import check_sight
from raysod.storage.locks import Busy, locked_now
from raysod.store.features import FeatureSet, tile_table

if TYPE_CHECKING:
    from raysod.encoders.runner import Encoder

CALLS_A_GPU = 3
"""Parts in hand at once: one is sent to the GPU and one is stored while another is encoded."""


class Embedder:
    """The actor that holds the encoders. Where a batch has no pixels, it reads them itself."""

    def __init__(
        self,
        cards: Mapping[str, EncoderCard],
        tiling: Tiling,
        precision: str,
        marks: Path,
        threads: int,
    ) -> None:
        self._threads = threads
        self._cards, self._tiling, self._precision = cards, tiling, precision
        self._reader = Reader(tiling, marks)
        self._encoders: dict[str, Encoder] = {}
        self._loading = threading.Lock()

    def __call__(self, batch: pa.Table) -> pa.Table:
        """One small row a part: embeddings go to the store, and never to the driver."""
        reports = []
        for row, part in unbundle(batch):
            error = None
            try:
                pixels = self._pixels(part, batch, row)
                for staging in part.targets:
                    with self._loading:
                        encoder = self._encoder(staging.features, pixels)
                    columns = encoder.embed(pixels)
                    staging.add(part.index, tile_table(part.entry.slide_id, part.grid, columns))
            except (RaysodError, OSError) as fault:
                error = fault
            reports.append(pickle.dumps((part.entry.slide_id, len(part.grid), error)))
        return pa.table({"report": reports})

    def _pixels(self, part: Part, batch: pa.Table, row: int) -> NDArray[np.uint8]:
        if "pixels" not in batch.column_names:
            return self._reader.read(part)
        if error := batch["error"][row].as_py():
            raise pickle.loads(error)
        side = self._tiling.tile_px
        return np.frombuffer(batch["pixels"][row].as_buffer(), np.uint8).reshape(-1, side, side, 3)

    def _encoder(self, features: FeatureSet, pixels: NDArray[np.uint8]) -> Encoder:
        """The first actor to get here chooses the set's precision, on real tiles, for good."""
        if features.name not in self._encoders:
            import torch

            from raysod.devices import best_device, usable
            from raysod.encoders.runner import Encoder

            check_sight([features.lock])  # This node may have joined after the others were checked.
            # Ray may hand over a process that has already sized its thread pool for other work.
            torch.set_num_threads(self._threads)
            card, device = self._cards[features.name], best_device()
            precision = None if features.record() else self._settle_precision(card, device, pixels)
            while (record := features.record()) is None:
                # Held for a moment only: the others would have to outwait a lost node's lease.
                with suppress(Busy), locked_now(features.folder / ".start.lock"):
                    if features.record() is None:
                        features.start(encoder_recipe(card, self._tiling), precision)
                    continue
                time.sleep(0.25)
            # The set may have been started on other hardware.
            precision = usable(record["precision"], device)
            self._encoders[features.name] = Encoder(card, device, precision)
        return self._encoders[features.name]

    def _settle_precision(self, card: EncoderCard, device: str, pixels: NDArray[np.uint8]) -> str:
        from raysod.devices import usable
        from raysod.encoders.runner import choose_precision

        if self._precision == "auto":
            return choose_precision(card, device, pixels)
        return usable(self._precision, device)
