"""A trained bag classifier: it predicts, and it is saved as safetensors and JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.torch import load, save

from raysod.config.mil import BagKind, MilSettings
from raysod.devices import computing
from raysod.errors import InputError
from raysod.metrics.outliers import NO_FILTER, OutlierFilter
from raysod.mil.aggregators.base import Output
from raysod.mil.blend import Blend
from raysod.mil.network import Network
from raysod.mil.runtime import Runtime
from raysod.model_files import FORMAT_VERSION, read_model, write_model
from raysod.storage.paths import as_path

_BLEND = "blend."


class Epoch(NamedTuple):
    number: int
    train_loss: float
    val_loss: float | None

    @staticmethod
    def kept(history: Sequence[Epoch], settings: MilSettings) -> Epoch:
        """The epoch whose weights a fit keeps."""
        if not settings.patience:
            return history[-1]
        return min(history, key=lambda epoch: epoch.val_loss or 0)


class Prediction(NamedTuple):
    probabilities: NDArray[np.float64]
    """(classes,)"""
    scores: NDArray[np.float32]
    """(instances,): how much each one speaks for the class that was asked about."""


class _Description(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: MilSettings
    classes: tuple[str, ...]
    kind: Literal["mil"] = "mil"
    bag_kind: BagKind
    shape: tuple[int, ...]
    history: list[Epoch]


class Classifier:
    """The mean of one or more networks. Outside training it always computes in float32."""

    def __init__(self, networks: Sequence[Network], classes: Sequence[str], kind: BagKind) -> None:
        self.networks, self.classes, self.kind = list(networks), tuple(classes), kind
        self.settings, self.shape = networks[0].settings, networks[0].shape
        self.history: list[Epoch] = []
        self.blend: Blend | None = None
        self.outlier_filter = NO_FILTER

    @property
    def kept_epoch(self) -> Epoch:
        return Epoch.kept(self.history, self.settings)

    def parameter_count(self) -> int:
        return sum(network.parameter_count() for network in self.networks)

    def flops(self, instances: int) -> int:
        return len(self.networks) * self.networks[0].flops(instances)

    def probabilities(self, bag: NDArray) -> NDArray[np.float64]:
        """One bag's probabilities, in the order of `classes`."""
        bag = self._prepare_bag(bag)
        return self._probabilities(bag, self._outputs(bag))

    @torch.no_grad()
    def predict(self, bag: NDArray, target: int | None = None) -> Prediction:
        """With more than two classes, scores are for the class `target`, or the likeliest."""
        bag = self._prepare_bag(bag)
        outputs = self._outputs(bag)
        probabilities = self._probabilities(bag, outputs)
        scores = torch.stack([output.scores() for output in outputs]).mean(0)
        column = int(probabilities.argmax()) if target is None else target
        return Prediction(probabilities, scores[:, column % scores.shape[1]].cpu().numpy())

    def _prepare_bag(self, bag: NDArray) -> NDArray[np.float32]:
        bag = np.ascontiguousarray(bag, dtype=np.float32)
        if bag.shape[1:] != self.shape or not len(bag):
            raise InputError(
                f"the model takes bags of one or more instances of shape {self.shape}, "
                f"but this bag has shape {bag.shape}"
            )
        return self.outlier_filter.replace_outliers(bag)

    @torch.no_grad()
    def _outputs(self, bag: NDArray) -> list[Output]:
        instances = Runtime(self.networks[0].mean.device).tensor(bag)
        with computing(instances.device):
            return [network.eval()(instances) for network in self.networks]

    def _probabilities(self, bag: NDArray, outputs: list[Output]) -> NDArray[np.float64]:
        # In float64, or confident bags would tie at 1 and lose their ranking.
        combine = self.networks[0].aggregator.probabilities
        mean = np.mean([combine(output.logits.cpu().double()).numpy() for output in outputs], 0)
        return self.blend.probabilities(bag, mean) if self.blend else mean

    def save(self, folder: Path | str, **context: Any) -> None:
        """`context` goes into the JSON as it is."""
        folder = as_path(folder)
        weights = torch.nn.ModuleList(self.networks).state_dict()
        for name, array in vars(self.blend).items() if self.blend else ():
            weights[_BLEND + name] = torch.tensor(array).contiguous()
        serialized = save({name: tensor.cpu().clone() for name, tensor in weights.items()})
        description = _Description(
            settings=self.settings,
            classes=self.classes,
            bag_kind=self.kind,
            shape=self.shape,
            history=self.history,
        )
        metadata = description.model_dump(mode="json") | self.outlier_filter.serialize()
        write_model(folder, metadata | context, serialized)

    @classmethod
    def load(cls, folder: Path | str, runtime: Runtime | None = None) -> Self:
        folder, runtime = as_path(folder), runtime or Runtime()
        raw, serialized = read_model(folder)
        try:
            saved, outlier_filter = _Description.model_validate(raw), OutlierFilter.deserialize(raw)
            with runtime.seeded(0):
                networks = [
                    Network(saved.settings, saved.shape, len(saved.classes))
                    for _ in range(saved.settings.members or 1)
                ]
            weights = load(serialized)
            blended = [name for name in weights if name.startswith(_BLEND)]
            arrays = {name.removeprefix(_BLEND): weights.pop(name).numpy() for name in blended}
            blend = Blend(**arrays) if saved.settings.blend else None
            torch.nn.ModuleList(networks).load_state_dict(weights)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{folder}: is not a MIL model that raysod can read: {error}"
            ) from error
        classifier = cls(
            [net.to(runtime.device) for net in networks], saved.classes, saved.bag_kind
        )
        classifier.history, classifier.blend = saved.history, blend
        classifier.outlier_filter = outlier_filter
        return classifier
