import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from raysod.errors import SlideError
from raysod.store.foreign import describe_feature_file, read_feature_file
from tests.store.feature_files import TRIDENT, block, read, save

CLAM_LEVEL0 = {"patch_size": 256, "patch_level": 0}


def count_regions(grid):
    return ndimage.label(grid.paint(np.ones(len(grid))))[1]


@pytest.mark.parametrize("step", [64, 200, 256, 300, 512, 1024])
def test_clam_step_size_is_the_stride(tmp_path, step):
    grid = read(save(tmp_path / "a.h5", block(step, (77, 91), 10), CLAM_LEVEL0))
    assert (grid.size, grid.stride, count_regions(grid)) == (256, step, 1)
    assert grid.paint(np.ones(100)).shape == (10, 10)


@given(st.sampled_from([128, 256, 384, 512]), st.integers(0, 2**16), st.sampled_from([0.1, 0.6]))
def test_sampled_tiles_of_two_tissue_pieces_keep_their_stride(
    tmp_path_factory, step, seed, fraction
):
    rng = np.random.default_rng(seed)
    coordinates = np.vstack([block(step, (31, 7), 30), block(step, (20_011, 7), 30)])
    sample = coordinates[rng.random(len(coordinates)) < fraction]
    assert read(save(tmp_path_factory.getbasetemp() / "a.h5", sample, CLAM_LEVEL0)).stride == step


@pytest.mark.parametrize(
    "cells",
    [
        [(0, 0), (2, 0)],
        [(0, 0), (3, 0), (3, 3), (9, 9)],
        [(x, y) for x in range(8) for y in range(8) if (x + y) % 2],
        [(x, y) for x in range(9) for y in (0, 2)],
    ],
)
def test_holes_in_the_tissue_are_not_a_wider_stride(tmp_path, cells):
    assert read(save(tmp_path / "a.h5", np.array(cells) * 512, TRIDENT)).stride == 512


@pytest.mark.parametrize(("mpp", "tile_um"), [(0.2522, 256), (0.499, 128), (0.5, 256), (0.92, 64)])
def test_stamp_supertiles_lie_on_a_lattice_that_is_rounded_up(tmp_path, mpp, tile_um):
    pitch, tiles_per_supertile = math.ceil(tile_um / mpp), max(int(1024 * mpp // tile_um), 1)
    cells = np.indices((700, 3)).reshape(2, -1).T
    supertiles, remainders = np.divmod(cells, tiles_per_supertile)
    microns = supertiles * tiles_per_supertile * pitch * mpp + remainders * tile_um
    attributes = {"tile_size_um": tile_um, "unit": "um"}
    path = save(tmp_path / "a.h5", microns.astype(np.float32), (), 1.0 * cells, "feats", attributes)
    grid, features = read_feature_file(path, mpp)
    assert grid.size == grid.stride == describe_feature_file(path, mpp).tile_size == pitch
    assert (np.stack(grid.cells[::-1], axis=1) == features).all()


def test_a_fractional_pitch_leaves_no_empty_column(tmp_path):
    coordinates = np.rint(np.indices((900, 2)).reshape(2, -1).T * 255.6)
    grid = read(save(tmp_path / "a.h5", coordinates, CLAM_LEVEL0))
    assert grid.paint(np.ones(len(grid))).tolist() == np.ones((2, 900)).tolist()


@pytest.mark.parametrize(
    ("pitch", "message"),
    [((1, 1), "not row and column indices"), ((256, 512), "256 pixels apart in x and 512 in y")],
)
def test_coordinates_on_no_square_pixel_lattice_are_refused(tmp_path, pitch, message):
    with pytest.raises(SlideError, match=f"a.h5: .*{message}"):
        read(save(tmp_path / "a.h5", block(pitch, side=8), CLAM_LEVEL0))
