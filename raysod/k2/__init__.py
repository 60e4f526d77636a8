"""K2 prospectors (Machiraju et al. 2023): motifs, their neighbours, and which of them matter."""

from raysod.k2.prospector import Prospector
from raysod.k2.windows import attribute, count_motifs

__all__ = ["Prospector", "attribute", "count_motifs"]
