"""Motifs: k-means centres of the embeddings, and the nearest one for each tile."""

from collections.abc import Sequence

import numpy as np
from numba import njit
from numpy.typing import NDArray

from raysod.errors import InputError

_BLOCK = 4096


def sample_rows(tiles: Sequence[int], size: int, seed: int) -> list[NDArray[np.int64]]:
    """Which rows of each training slide the motifs are fitted on: as many from each as it has."""
    rng, share = np.random.default_rng(seed), -(-size // len(tiles))
    return [np.sort(rng.choice(count, min(share, count), replace=False)) for count in tiles]


def fit_motifs(sample: NDArray, k: int, seed: int) -> NDArray[np.float32]:
    """The [k, D] centres."""
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    if len(sample) < k:
        raise InputError(f"{k} motifs need {k} training tiles, and there are {len(sample)}")
    # With more threads the sums are taken in another order, and the centres depend on the machine.
    with threadpool_limits(1):
        kmeans = KMeans(k, n_init=1, random_state=seed).fit(np.asarray(sample, dtype=np.float32))
    return kmeans.cluster_centers_


def quantise(embeddings: NDArray, codebooks: Sequence[NDArray]) -> NDArray[np.uint8]:
    """[codebooks, N]: each tile's motif, from 1 to k. One product serves all the codebooks."""
    centres = np.concatenate(codebooks, dtype=np.float32)
    if embeddings.shape[1:] != centres.shape[1:]:
        raise InputError(f"expected embeddings [N, {centres.shape[1]}], not {embeddings.shape}")
    halves = np.square(centres, dtype=np.float64).sum(axis=1) / 2
    edges = np.cumsum([0, *map(len, codebooks)])
    motifs = np.empty((len(embeddings), len(codebooks)), np.uint8)
    for start in range(0, len(embeddings), _BLOCK):
        block = np.ascontiguousarray(embeddings[start : start + _BLOCK], dtype=np.float32).view()
        block.flags.writeable = False  # One compiled version serves stored and fresh arrays.
        found = motifs[start : start + _BLOCK]
        _nearest(block, centres, block @ centres.T, halves, halves.max(), edges, found)
    return np.ascontiguousarray(motifs.T)


@njit(cache=True, nogil=True)
def _nearest(
    tiles: NDArray,
    centres: NDArray,
    products: NDArray,
    halves: NDArray,
    largest: float,
    edges: NDArray,
    motifs: NDArray,
) -> None:
    for tile in range(len(tiles)):
        for book in range(len(edges) - 1):
            best, runner_up, nearest = -np.inf, -np.inf, 0
            for centre in range(edges[book], edges[book + 1]):
                closeness = products[tile, centre] - halves[centre]
                runner_up = max(runner_up, min(best, closeness))
                nearest = centre if closeness > best else nearest
                best = max(best, closeness)
            # A float32 product rounds differently with its shape and the processor. Near ties are
            # settled exactly, so that a tile has the same motif in the grid, alone, and anywhere.
            doubt = 1e-5 * (abs(best) + 2 * largest)
            if best - runner_up < doubt:
                least = np.inf
                for centre in range(edges[book], edges[book + 1]):
                    if best - (products[tile, centre] - halves[centre]) < doubt:
                        distance = 0.0
                        for axis in range(tiles.shape[1]):
                            distance += (np.float64(tiles[tile, axis]) - centres[centre, axis]) ** 2
                        if distance < least:
                            least, nearest = distance, centre
            motifs[tile, book] = nearest - edges[book] + 1
