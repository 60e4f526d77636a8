import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysod.errors import SlideError
from raysod.geometry import TileGrid


def test_tiles_on_a_lattice_are_painted_where_they_are():
    grid = TileGrid(np.array([300, 500, 400]), np.array([70, 70, 270]), 100, 100)
    assert grid.paint(np.array([1, 2, 3])).tolist() == [[1, 0, 2], [0, 0, 0], [0, 3, 0]]


@given(st.integers(0, 99), st.integers(0, 99))
def test_pieces_with_their_own_origins_keep_every_tile_near_its_place(right, down):
    piece = np.indices((4, 4)).reshape(2, -1) * 100
    y, x = np.hstack([piece, piece + np.array([[down], [351 + right]])])
    rows, cols = TileGrid(x, y, 100, 100).cells
    assert len(set(zip(rows, cols, strict=True))) == 32
    assert max(np.abs(rows * 100 - y).max(), np.abs(cols * 100 - x).max()) <= 250


def test_tiles_that_fit_no_lattice_or_span_too_much_are_refused():
    with pytest.raises(SlideError, match="overlap too much"):
        _ = TileGrid(np.arange(30), np.zeros(30, int), 100, 100).cells
    with pytest.raises(SlideError, match="over the limit"):
        TileGrid(np.array([0, 10**6]), np.array([0, 10**6]), 10, 10)
