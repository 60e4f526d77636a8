"""Lets the copies of raysod that test clusters unpack share the checkout's compiled kernels."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator

ROOT = Path(__file__).parents[3]


class CheckoutCacheLocator(InTreeCacheLocator):
    """numba validates a cache entry by the source's hash, so a copy may use it."""

    def __init__(self, function, source_path):
        super().__init__(function, source_path)
        self._cache_path = str(ROOT / "raysod" / Path(source_path).parent.name / "__pycache__")
