"""One evaluation for every method that scores tiles and slides."""

from raysod.metrics.cases import Case
from raysod.metrics.evaluation import Evaluated, compare, evaluate
from raysod.metrics.maps import map_metrics

__all__ = ["Case", "Evaluated", "compare", "evaluate", "map_metrics"]
