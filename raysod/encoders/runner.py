"""Running an encoder on tiles, and choosing the precision at which to run it."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raysod.devices import computing, fetch, send, supports
from raysod.encoders import kernels, pixels
from raysod.encoders.backbones.loading import explained, load_backbone
from raysod.encoders.card import EncoderCard
from raysod.errors import InputError, RaysodError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

MEAN_COSINE, WORST_COSINE = 0.999, 0.995
"""How near to fp32 a 16-bit embedding must be."""
_ATTENTION_ERROR = 0.1
"""And how near its attention, as a share of the spread of attention over the tiles."""
_TRIAL_TILES = 16
_COMPILED_COSINE = 0.9999
_COMPILE_AFTER_S = {"cuda": 300.0}
"""Compiling takes about a minute, which only a run that has lasted this long is likely to repay."""
_BATCH_PIXELS = {"cpu": 8 * 224 * 224, "cuda": 256 * 224 * 224}
_GPU_BATCH_STEP = 16
"""A GPU's libraries plan anew for each size of batch, so batches are filled up to a multiple."""


class Encoder:
    """A model on a device. One that will not load, or gives no embedding, is an InputError.

    Several threads may embed at once, which keeps a GPU busy between one call and the next.
    """

    def __init__(self, card: EncoderCard, device: str = "cpu", precision: str = "fp32") -> None:
        self.card = card
        self._device = torch.device(device)
        self._dtype = DTYPES[precision]
        self._batch_pixels = _BATCH_PIXELS.get(self._device.type, _BATCH_PIXELS["cpu"])
        self._until_compiling_s = _COMPILE_AFTER_S.get(self._device.type, math.inf)
        self._counted_to = 0.0
        side = card.preprocessing.input_px or 224
        noise = np.random.default_rng(0).integers(0, 256, (1, side, side, 3), dtype=np.uint8)
        with explained(card), torch.no_grad():
            model = load_backbone(card).eval().requires_grad_(False)
            probe = pixels.normalise(torch.tensor(noise).permute(0, 3, 1, 2), card.preprocessing)
            kernels.fold_batch_norms(model, lambda: model(probe)["embedding"])
            self._model: Any = kernels.lay_out(model, self._dtype).to(self._device)
            self._kernels = self._best_kernels()
            first = self._run(noise, 1)
            if not np.allclose(
                first["embedding"], self._run(noise, 1)["embedding"], 1e-2, 1e-3, True
            ):
                raise InputError("it gives one tile a different embedding each time")
        self._no_tiles = {name: values[:0] for name, values in first.items()}

    def _best_kernels(self) -> AbstractContextManager[Any]:
        if self._device.type == "cpu" and kernels.onednn_runs(self._dtype):
            return kernels.CpuKernels(self._model)
        return nullcontext()

    def embed(self, tiles: NDArray[np.uint8]) -> dict[str, NDArray[np.float32]]:
        """uint8 RGB [N, H, W, 3] to "embedding" [N, D] and, for `vit`, "attention" [N]."""
        if tiles.dtype != np.uint8 or tiles.ndim != 4 or tiles.shape[3] != 3:
            raise ValueError(f"tiles must be uint8 [N, H, W, 3], not {tiles.dtype} {tiles.shape}")
        if not len(tiles):
            return self._no_tiles
        start = time.monotonic()
        while True:
            size = min(self._most_tiles(tiles.shape), len(tiles))
            try:
                found = self._run(tiles, size)
                break
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise RaysodError(
                        f"encoder '{self.card.alias}' does not fit in the memory of {self._device}"
                    ) from error
                self._batch_pixels = size // 2 * self._area(tiles.shape)
        with computing(self._device):
            start, self._counted_to = max(start, self._counted_to), time.monotonic()
            self._until_compiling_s -= self._counted_to - start
            if self._until_compiling_s < 0 and size > 1:
                self._compile(tiles[:size], {name: each[:size] for name, each in found.items()})
        return found

    @torch.inference_mode()
    def _run(self, tiles: NDArray[np.uint8], size: int) -> dict[str, NDArray[np.float32]]:
        """Nothing waits for a GPU until the end, so each batch is sent while the last computes."""
        batches = []
        for first in range(0, len(tiles), size):
            batch = torch.from_dlpack(np.ascontiguousarray(tiles[first : first + size]))
            batch = send(batch, self._device)
            with computing(self._device):
                outputs = self.forward(self.prepare(self._filled(batch)))
            batches.append({name: values[: len(batch)] for name, values in outputs.items()})
        joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        return {name: values.numpy() for name, values in fetch(joined, self._device).items()}

    def _filled(self, batch: Tensor) -> Tensor:
        if self._device.type != "cuda":
            return batch
        room = self._most_tiles(batch.shape) - len(batch)
        spare = min(-len(batch) % _GPU_BATCH_STEP, room)
        return torch.cat([batch, batch[:1].expand(spare, -1, -1, -1)]) if spare > 0 else batch

    def _most_tiles(self, shape: tuple[int, ...]) -> int:
        return max(1, self._batch_pixels // self._area(shape))

    def _area(self, shape: tuple[int, ...]) -> int:
        return max(shape[1] * shape[2], (self.card.preprocessing.input_px or 1) ** 2)

    def prepare(self, tiles: Tensor) -> Tensor:
        """uint8 [N, H, W, 3] to the model's input."""
        preprocessing = self.card.preprocessing
        return pixels.normalise(pixels.resize(tiles, preprocessing), preprocessing)

    @torch.inference_mode()
    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        """The bare model, on inputs that are on its device."""
        mixed = torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32)
        with mixed, self._kernels:
            outputs: dict[str, Tensor] = self._model(inputs)
        # Copied, so that a class token does not keep all of its batch's tokens alive.
        return {name: values.to(torch.float32, copy=True) for name, values in outputs.items()}

    def _compile(self, tiles: NDArray[np.uint8], expected: dict[str, NDArray]) -> None:
        """Keep the compiled model only if it builds, and gives what the plain one gave."""
        plain, self._until_compiling_s = self._model, math.inf
        try:
            self._model = torch.compile(plain, dynamic=True)
            kept = _agree(expected, self._run(tiles, len(tiles)), _COMPILED_COSINE)
        except Exception:  # A model or a machine can fail to compile in any way.
            kept = False
        if not kept:
            self._model = plain


def choose_precision(card: EncoderCard, device: str, tiles: NDArray[np.uint8]) -> str:
    """The first 16-bit precision that `device` has and that agrees with fp32 on `tiles`."""
    candidates = [precision for precision in ("fp16", "bf16") if supports(precision, device)]
    if not candidates or not len(tiles):
        return "fp32"
    trial = tiles[np.linspace(0, len(tiles) - 1, min(len(tiles), _TRIAL_TILES)).astype(int)]
    exact = Encoder(card, device, "fp32").embed(trial)
    for precision in candidates:
        if _agree(exact, Encoder(card, device, precision).embed(trial)):
            return precision
    return "fp32"


def _agree(exact: dict[str, NDArray], quick: dict[str, NDArray], mean: float = MEAN_COSINE) -> bool:
    """Each comparison is false for NaN, which is what an overflow in fp16 leaves."""
    first, second = (torch.from_numpy(outputs["embedding"]).double() for outputs in (exact, quick))
    cosine = torch.cosine_similarity(first, second, dim=1)
    if not (cosine.mean() >= mean and cosine.min() >= WORST_COSINE):
        return False
    if "attention" not in exact:
        return True
    error = (quick["attention"] - exact["attention"]).std()
    return bool(error < _ATTENTION_ERROR * exact["attention"].std())
