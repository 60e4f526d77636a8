"""Tile encoders: finding their weights, running them, and training those that raysod trains.

`card`, `resolve` and `baselines` import no torch, so that a job's driver starts quickly.
"""
