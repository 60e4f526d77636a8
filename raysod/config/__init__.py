"""Validated settings. Nothing here imports more than pydantic and YAML."""
