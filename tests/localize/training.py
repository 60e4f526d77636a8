from unittest.mock import patch

from raysod.localize import learning


def shorten_training(step_count):
    """A decorator or context manager that reduces the optimiser steps of each network."""
    return patch.multiple(learning, _STEPS=step_count, _LAST_STEPS=3 * step_count)
