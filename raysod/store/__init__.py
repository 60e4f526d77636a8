"""Embeddings on disk: raysod's Parquet store, and the files of other tools."""
