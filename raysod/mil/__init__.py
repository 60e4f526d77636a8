"""Multiple-instance learning, with or without convolutional sparse coding. Needs no Ray."""

from raysod.config.mil import MilSettings
from raysod.mil.bags import Bags
from raysod.mil.classifier import Classifier
from raysod.mil.folds import cross_validation
from raysod.mil.runtime import Runtime
from raysod.mil.tabular import read_bags
from raysod.mil.training import fit

__all__ = ["Bags", "Classifier", "MilSettings", "Runtime", "cross_validation", "fit", "read_bags"]
