"""How methods are measured and one is chosen."""

from typing import Literal

from pydantic import Field

from raysod.config.base import Settings

MapMetric = Literal[
    "ap", "auroc", "auprc", "accuracy", "dice", "precision", "recall", "balanced_accuracy", "mcc"
]


class Evaluation(Settings):
    select_by: MapMetric | Literal["slide_auroc", "slide_auprc", "agreement"] | None = None
    """The validation metric that chooses; by default `ap`. With no annotations it is `agreement`
    with `localize` in a grid search, and elsewhere `slide_auroc`."""
    suppression_um: float = Field(500, ge=0, le=100_000)
    """For FROC: a detection suppresses weaker ones within this many microns."""
    resamples: int = Field(1000, ge=20, le=100_000)
    """Bootstrap resamples of the test patients behind each 95% interval."""
