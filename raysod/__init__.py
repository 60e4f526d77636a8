"""Which slides are positive, and where: weakly supervised pathology on Ray."""

from raysod.api import delete_embeddings, open_result, submit

__all__ = ["delete_embeddings", "open_result", "submit"]
