"""The training loop. Stopped at any step and loaded again, it goes on as it would have."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from raysod.devices import computing, send, supports
from raysod.encoders.backbones.loading import seeded
from raysod.encoders.pixels import normalise
from raysod.encoders.trained import preprocessing_for
from raysod.encoders.training.objectives import Objective
from raysod.encoders.training.plan import Plan
from raysod.encoders.training.stream import TileStream
from raysod.errors import RaysodError

_WARM_UP = 0.05
_MOST_GRADIENT_NORM = 1.0


class Trainer:
    """One worker's part in a training; it has fellows if torch.distributed is initialised.

    Batches and their augmentations follow from the seed and the step alone, and workers share
    each batch equally, so their number must divide its size.
    """

    def __init__(self, plan: Plan, device: str = "cpu", readers: int = 1) -> None:
        self.plan = plan
        self.step = 0
        self._device = torch.device(device)
        self._rank, self._workers = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._loss_sums = [0.0] * plan.settings.epochs
        self._stream = TileStream(plan, self._rank, self._workers, readers)
        with seeded(plan.seed):
            objective: Any = Objective(plan)
        if self._workers > 1 and self._device.type == "cuda":
            objective = nn.SyncBatchNorm.convert_sync_batchnorm(objective)
        self._objective = objective.to(self._device, memory_format=torch.channels_last)
        weights = list(self._objective.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [each for each in weights if each.ndim > 1]},
            {"params": [each for each in weights if each.ndim <= 1], "weight_decay": 0},
        ]
        decay = plan.settings.weight_decay
        self._optimiser = torch.optim.AdamW(groups, weight_decay=decay, fused=True)

    def run(self) -> Iterator[float]:
        """Take the remaining steps, giving the loss over all workers after each."""
        model = self._objective.train()
        if self._workers > 1:
            model = DistributedDataParallel(model)
        for tiles, labels in self._stream.batches(self.step):
            with computing(self._device):
                loss = self._learn(model, send(tiles, self._device), send(labels, self._device))
            yield self._record(loss)

    def _learn(self, model: nn.Module, tiles: Tensor, labels: Tensor) -> Tensor:
        pixels = normalise(self._views(tiles), preprocessing_for(self.plan.settings.input_px))
        mixed = supports("bf16", self._device)
        with torch.autocast(self._device.type, torch.bfloat16, mixed), self._attention_kernel():
            loss = model(pixels, labels)
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), _MOST_GRADIENT_NORM)
        for group in self._optimiser.param_groups:
            group["lr"] = self._learning_rate()
        self._optimiser.step()
        return loss.detach()

    def _attention_kernel(self) -> AbstractContextManager[None]:
        """On a CPU, the fused kernel's gradient takes longer than all the rest of a step."""
        return sdpa_kernel(SDPBackend.MATH) if self._device.type == "cpu" else nullcontext()

    def _views(self, tiles: Tensor) -> Tensor:
        rng = np.random.default_rng([self.plan.seed, self.step, 1])

        def draw(count: int) -> Tensor:
            whole_batch = rng.random((self.plan.batch_size, count), dtype=np.float32)
            return torch.tensor(whole_batch[self._rank :: self._workers], device=self._device)

        return self._objective.views(tiles, draw)

    def _learning_rate(self) -> float:
        rising = min(1.0, (self.step + 1) / (_WARM_UP * self.plan.steps))
        falling = (1 + math.cos(math.pi * self.step / self.plan.steps)) / 2
        return self.plan.settings.learning_rate * rising * falling

    def _record(self, loss: Tensor) -> float:
        if self._workers > 1:
            dist.all_reduce(loss)
        mean = loss.item() / self._workers
        if not math.isfinite(mean):
            raise RaysodError(
                f"training diverged at step {self.step + 1}; lower"
                f" training.{self.plan.recipe}.learning_rate"
            )
        self._loss_sums[self.step // self.plan.steps_per_epoch] += mean
        self.step += 1
        return mean

    @property
    def losses(self) -> list[float]:
        """The mean loss of each finished epoch."""
        steps = self.plan.steps_per_epoch
        return [total / steps for total in self._loss_sums[: self.step // steps]]

    def faults(self) -> dict[str, str]:
        """The slides that any worker could not read, and why. All workers must ask together."""
        everyones: list[Any] = [dict(self._stream.faults)] * self._workers
        if self._workers > 1:
            dist.all_gather_object(everyones, everyones[0])
        self._stream.faults.update(pair for faults in everyones for pair in faults.items())
        return dict(self._stream.faults)

    def weights(self) -> bytes:
        """The encoder alone, as safetensors."""
        return save(_plain(self._objective.encoder.state_dict()))

    def save(self, path: Path) -> None:
        """All that is needed to go on, as safetensors."""
        tensors = {f"model/{name}": value for name, value in self._objective.state_dict().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in moments.items()}
        progress = [self.step, self._loss_sums, dict(self._stream.faults)]
        save_file(_plain(tensors), path, {"progress": json.dumps(progress)})

    def load(self, path: Path) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        with safe_open(path, "pt") as file:
            self.step, self._loss_sums, self._stream.faults = json.loads(
                file.metadata()["progress"]
            )
            for key in file.offset_keys():
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key)
        self._objective.load_state_dict(groups.pop("model"))
        weights = [each for group in self._optimiser.param_groups for each in group["params"]]
        # The fused optimiser walks memory, so its moments must be laid out as their weights are.
        state = {
            int(index): {
                name: torch.empty_like(weights[int(index)]).copy_(value) if value.ndim else value
                for name, value in moments.items()
            }
            for index, moments in groups.items()
        }
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})


def _plain(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
