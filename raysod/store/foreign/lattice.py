"""Inferring the stride of imported tiles from their coordinates."""

import numpy as np
from numpy.typing import NDArray

from raysod.errors import SlideError
from raysod.geometry import Ints

_MIN_ADJACENT_PAIRS = 4
"""The pairs of a 2 × 2 block. Fewer equal gaps can be holes in the tissue."""
_MIN_FIT_FRACTION = 0.9
_MIN_LINE_COUNT = 6
_MAX_TILES_PER_SIDE = 32
"""The limit on tile_size / stride. Past it, the coordinates are indices or in another unit."""


def infer_stride(x: Ints, y: Ints, tile_size: int, nominal_stride: int, is_exact: bool) -> int:
    """Return the lattice pitch of the distinct corners `x`, `y`.

    `nominal_stride` is returned where the coordinates are too few or too sparse to contradict it.
    """
    x_gaps, y_gaps = _compute_gaps(x, y), _compute_gaps(y, x)
    gaps = np.concatenate([x_gaps, y_gaps])
    if not len(gaps):
        return nominal_stride
    nominal_fit = _match_multiples(gaps, nominal_stride).mean()
    if is_exact and nominal_fit >= _MIN_FIT_FRACTION:
        return nominal_stride

    stride = _find_common_gap(gaps)
    if stride and _match_multiples(gaps, stride).mean() >= min(_MIN_FIT_FRACTION, nominal_fit):
        _validate_isotropy(x, x_gaps, y, y_gaps)
        stride = _refine_stride(gaps, stride)
        # A checkerboard sample has doubled gaps in every row, and does not fit that lattice.
        if stride > nominal_stride and _count_cells(x, y, stride) < _MIN_FIT_FRACTION * len(x):
            stride = nominal_stride
    else:
        divisor = int(np.gcd.reduce(gaps))
        is_plausible = 8 * divisor >= tile_size and (divisor < nominal_stride or len(gaps) > 1)
        stride = divisor if is_plausible and nominal_fit < _MIN_FIT_FRACTION else nominal_stride
    if stride * _MAX_TILES_PER_SIDE < tile_size:
        raise SlideError(
            f"its coordinates are {stride} apart for tiles of {tile_size} pixels; "
            "expected level-0 pixels, not row and column indices"
        )
    return stride


def _compute_gaps(along: Ints, across: Ints) -> Ints:
    """Return the distances between consecutive tiles that have the same `across` coordinate."""
    order = np.lexsort((along, across))
    return np.diff(along[order])[np.diff(across[order]) == 0]


def _match_multiples(gaps: Ints, stride: int) -> NDArray[np.bool_]:
    """The tolerance covers a fractional pitch, and STAMP's uneven gaps between supertiles."""
    steps = np.maximum(np.rint(gaps / stride), 1)
    return np.abs(gaps - steps * stride) <= np.minimum(steps + stride / 32, stride / 8)


def _find_common_gap(gaps: Ints) -> int | None:
    """Return the shortest frequent gap. Longer ones are holes, and rare ones are seams."""
    values, counts = np.unique(gaps, return_counts=True)
    frequent = values[counts >= max(_MIN_ADJACENT_PAIRS, counts.max(initial=0) / 4)]
    return int(frequent[0]) if len(frequent) else None


def _refine_stride(gaps: Ints, stride: int) -> int:
    """Return the mean pitch, which differs from the shortest gap where gaps are rounded."""
    matching = gaps[_match_multiples(gaps, stride)]
    return round(matching.sum() / np.maximum(np.rint(matching / stride), 1).sum())


def _count_cells(x: Ints, y: Ints, stride: int) -> int:
    rows, columns = ((axis - axis.min() + stride // 2) // stride for axis in (y, x))
    return len(np.unique(rows * (columns.max() + 1) + columns))


def _validate_isotropy(x: Ints, x_gaps: Ints, y: Ints, y_gaps: Ints) -> None:
    x_stride, y_stride = _find_common_gap(x_gaps), _find_common_gap(y_gaps)
    if not x_stride or not y_stride or abs(x_stride - y_stride) <= 1 + x_stride / 16:
        return
    axis, stride = (x, x_stride) if x_stride > y_stride else (y, y_stride)
    line_gaps = np.diff(np.unique(axis)).astype(np.int64)
    if len(line_gaps) + 1 >= _MIN_LINE_COUNT and _match_multiples(line_gaps, stride).all():
        raise SlideError(
            f"its tiles are {x_stride} pixels apart in x and {y_stride} in y; expected one stride"
        )
