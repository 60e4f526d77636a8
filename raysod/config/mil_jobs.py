"""The settings of the jobs `train-mil` and `tune-mil`."""

import math
from collections import Counter
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from raysod.config.base import OneOrMany, Settings
from raysod.config.jobs import LabelledJob, Location
from raysod.config.mil import MilSettings

MAX_TRIALS = 10_000
_TABLE_FOLDS = 10
_CSC_ONLY = ("atoms", "layers", "tied")
_DEFAULT_SPACE = {
    "aggregator": ["gated-abmil", "dsmil", "dtfd"],
    "csc": [False, True],
    "atoms": [8, 16, 32],
    "layers": [2, 4, 6],
    "learning_rate": {"low": 5e-5, "high": 2e-3, "log": True},
}


def vary(base: MilSettings, changes: dict[str, Any]) -> tuple[str, MilSettings]:
    """`base` with `changes`, and a readable name that tells it from other such variants."""
    try:
        settings = base.changed(**changes)
    except ValidationError as error:
        problems = (": ".join([*map(str, e["loc"][:1]), e["msg"]]) for e in error.errors())
        raise ValueError("\n".join(problems).replace("Value error, ", "")) from None
    parts = [settings.aggregator, *["csc"] * settings.csc]
    for key, value in settings:
        if key in changes.keys() - {"aggregator", "csc", *(() if settings.csc else _CSC_ONLY)}:
            text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
            parts.append(f"{key}={text}")
    return "-".join(parts), settings


class MnistBags(Settings):
    train: int = Field(200, ge=2, le=100_000)
    """Bags of digits from MNIST's training set."""
    val: int = Field(0, ge=0, le=100_000)
    """Further such bags, for early stopping and searches."""
    test: int = Field(50, ge=2, le=100_000)
    """Bags of digits from its test set."""


class MilJob(LabelledJob):
    """What both MIL jobs have. The data is one of `manifest`, `bags` and `benchmark`."""

    flags: ClassVar[dict[str, str]] = LabelledJob.flags | {
        "aggregator": "mil.aggregator",
        "csc": "mil.csc",
        "bags": "bags",
    }

    mil: MilSettings = Field(default_factory=MilSettings)
    """The model and its training."""
    bags: Location | None = None
    """A table with one row an instance, instead of slides."""
    benchmark: Literal["musk1", "musk2", "mnist-bags"] | None = None
    """A public set of bags, instead of slides."""
    data: Location | None = None
    """The folder that holds the benchmark or that it is downloaded to; by default a cache."""
    mnist: MnistBags = Field(default_factory=MnistBags)
    """How many bags `mnist-bags` has."""
    by_patient: bool = False
    """Make one bag of each patient's slides."""
    workers: int | None = Field(None, ge=1, le=1024)
    """Ray Train workers. With at least as many fits as workers,
    each takes its own; with fewer, they share every fit, and a step has one bag from each.
    By default one for each fit, as far as the GPUs or cores go."""
    gpu: bool | None = None
    """Give each worker a GPU; by default if the cluster has any, or can add some."""
    checkpoint_seconds: float = Field(10, ge=0)
    """A fit is saved after an epoch if this long has passed since it last was."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in ("manifest", "bags", "benchmark") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each name the data; keep one")
        if not self.reads_slides and (self.encoders or self.by_patient):
            raise ValueError(f"encoders and by_patient are for slides, not for `{given[0]}`")
        if self.evaluation.select_by == "agreement":
            raise ValueError("evaluation.select_by: agreement is for grid-search")
        if self.benchmark and self.positive:
            raise ValueError("a benchmark's positive class is fixed; leave out --positive")
        if self.data and not self.benchmark:
            raise ValueError("`data` is the folder of a `benchmark`; name one, or leave it out")
        return self

    @property
    def reads_slides(self) -> bool:
        return not (self.bags or self.benchmark)

    @property
    def is_demo(self) -> bool:
        return self.reads_slides and self.manifest is None

    @property
    def fold_count(self) -> int | None:
        """None unless the job cross-validates."""
        return None

    def needs_positive(self, classes: int) -> bool:
        """Of two classes, one must be named as the one that a single tile can prove."""
        return classes <= 2

    def needs_splits(self, classes: int) -> bool:
        return not self.fold_count

    def decisive(self) -> dict[str, Any]:
        # The bags themselves are compared by content, wherever the file now lies.
        incidental = ("bags", "data", "checkpoint_seconds")
        settings = {k: v for k, v in super().decisive().items() if k not in incidental}
        return settings | {"bags": self.bags and self.bags.name}


class TrainMilJob(MilJob):
    kind = "train-mil"
    flags: ClassVar[dict[str, str]] = MilJob.flags | {"folds": "folds", "repeats": "repeats"}

    variants: tuple[dict[str, Any], ...] = Field(({},), min_length=1, max_length=1000)
    """Methods to compare, each given by what it changes in `mil`."""
    folds: int | None = Field(None, ge=2, le=1000)
    """Cross-validate by patient, instead of using a split. For a table of bags, 10 by default."""
    repeats: int = Field(1, ge=1, le=100)
    """Cross-validate this many times, with other folds each time."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = Counter(vary(self.mil, changes)[0] for changes in self.variants)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"variants lists {twice[0]} twice")
        if self.repeats > 1 and not self.fold_count:
            raise ValueError("--repeats repeats a cross-validation; give --folds too")
        if self.folds and self.benchmark == "mnist-bags":
            raise ValueError("mnist-bags has its own test bags; leave out --folds")
        if self.folds and (trained := [e.alias for e in self.encoders if e.trainable]):
            raise ValueError(
                f"'{trained[0]}' is trained on this cohort, so it would have seen the test folds; "
                "leave out --folds, or use a pretrained encoder"
            )
        return self

    @property
    def fold_count(self) -> int | None:
        tabular = not self.reads_slides and self.benchmark != "mnist-bags"
        return self.folds or (_TABLE_FOLDS if tabular else None)

    def methods(self) -> dict[str, MilSettings]:
        return dict(vary(self.mil, changes) for changes in self.variants)


class Range(Settings):
    low: float
    """The least value."""
    high: float
    """The greatest value."""
    log: bool = False
    """Draw evenly on a logarithmic scale."""


class Search(Settings):
    algorithm: Literal["optuna", "grid"] = "optuna"
    """`optuna` proposes settings by TPE and stops poor trials by ASHA; `grid` tries them all."""
    space: dict[str, Annotated[tuple[Any, ...], Field(min_length=1), OneOrMany]] = Field(
        min_length=1
    )
    """For each key of `mil`, a list of values or, for Optuna, `{low, high, log}`."""
    trials: int = Field(20, ge=1, le=MAX_TRIALS)
    """Optuna: how many settings to try."""
    parallel: int = Field(4, ge=1, le=1024)
    """Optuna: the most trials at once. Each learns from those at least this far before it."""
    grace_epochs: int = Field(2, ge=1)
    """ASHA: the first epoch at which a trial can be stopped."""
    reduction: int = Field(3, ge=2, le=16)
    """ASHA: one trial in this many passes each rung, and rungs are this factor apart."""

    def range_of(self, key: str) -> Range | None:
        first, *others = self.space[key]
        return Range.model_validate(first) if isinstance(first, dict) and not others else None


class TuneMilJob(MilJob):
    kind = "tune-mil"

    search: Search
    """What to try, and how. The default space leaves out the keys that `mil` sets."""

    @model_validator(mode="before")
    @classmethod
    def _default_space(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(search := data.get("search") or {}, dict):
            return data
        mil = data.get("mil")
        fixed = mil if isinstance(mil, dict) else getattr(mil, "model_fields_set", ())
        space = {key: values for key, values in _DEFAULT_SPACE.items() if key not in fixed}
        return data | {"search": {"space": space} | search}

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        for key, values in self.search.space.items():
            if span := self.search.range_of(key):
                values = (span.low, span.high)
                if self.search.algorithm == "grid":
                    raise ValueError(f"a grid needs a list of values for {key} in search.space")
                if not (0 if span.log else -math.inf) < span.low < span.high:
                    raise ValueError(f"{key}: low must be under high, and over 0 with log")
            for value, csc in product(values, self.search.space.get("csc", [self.mil.csc])):
                vary(self.mil, {"csc": csc, key: value})
        size = math.prod(map(len, self.search.space.values()))
        if self.search.algorithm == "grid" and size > MAX_TRIALS:
            raise ValueError(f"the grid has {size:,} points, over the limit of {MAX_TRIALS:,}")
        if self.evaluation.select_by:
            raise ValueError("tune-mil chooses by validation loss; leave out evaluation.select_by")
        if self.benchmark == "mnist-bags" and self.mnist.val < 2:
            raise ValueError("a search needs validation bags; set mnist.val to 50, say")
        return self
