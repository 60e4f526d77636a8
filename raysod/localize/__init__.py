"""Finding lesions from slide labels alone: a self-trained tile classifier, read in context."""

from raysod.localize.localizer import Localizer

__all__ = ["Localizer"]
