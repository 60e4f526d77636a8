"""Where a fit runs: its device, its precision, and the workers that share it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raysod.devices import best_device, send, supports

# Below this, casting the weights costs more than the faster products save.
_MIXED_FROM = 128
_BAGS_AHEAD = 3


@dataclass(frozen=True)
class Runtime:
    """With `workers` above 1, all of them are in torch.distributed's default group."""

    device: torch.device = field(default_factory=lambda: torch.device(best_device()))
    precision: Literal["auto", "fp32"] = "auto"
    rank: int = 0
    workers: int = 1

    @cached_property
    def _bf16(self) -> bool:
        return self.precision == "auto" and supports("bf16", self.device)

    def autocast(self, instances: int) -> AbstractContextManager:
        """bfloat16 for a bag of this size, where that is faster."""
        if self._bf16 and instances >= _MIXED_FROM:
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext()

    def tensor(self, bag: NDArray) -> Tensor:
        """The bag on the device. It may be a read-only view of a file: never write to it."""
        return send(torch.from_dlpack(bag), self.device)

    def tensors(self, bags: Iterable[NDArray]) -> Iterator[Tensor]:
        """Each bag in turn. A few are sent ahead, so that a GPU need not wait for them."""
        if self.device.type == "cpu":
            yield from map(self.tensor, bags)
            return
        with ThreadPoolExecutor(_BAGS_AHEAD) as pool:
            sending = (pool.submit(self.tensor, bag) for bag in bags)
            coming = deque(islice(sending, _BAGS_AHEAD))
            while coming:
                yield coming.popleft().result()
                coming.extend(islice(sending, 1))

    def total(self, values: Tensor) -> Tensor:
        """Sum over the workers, in place."""
        if self.workers > 1:
            torch.distributed.all_reduce(values)
        return values

    @contextmanager
    def seeded(self, *key: int) -> Iterator[None]:
        """Random numbers that depend only on `key`; the caller's own stream is left as it was."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(np.random.SeedSequence(key).generate_state(1)[0])
            yield
