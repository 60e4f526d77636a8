"""Writers and a checking reader for tests of feature files."""

import h5py
import numpy as np

from raysod.store.foreign import describe_feature_file, read_feature_file

TRIDENT = {
    "patch_size": 256,
    "patch_size_level0": 512,
    "level0_magnification": 40,
    "target_magnification": 20,
    "overlap": 0,
    "level0_width": 9000,
    "level0_height": 8000,
}
CLAM = {"patch_size": 256, "patch_level": 1, "downsample": (4.0, 4.0), "level_dim": (5000, 4000)}


def block(pitch, origin=(0, 0), side=4):
    """Corners column by column, which is not the order that raysod keeps."""
    return np.indices((side, side)).reshape(2, -1).T * pitch + origin


def save(path, coords, attrs=(), features=None, name="features", root=()):
    """Unless given, a tile's features are its coordinates, so that a mix-up of rows shows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["coords"] = coords
        file["coords"].attrs.update(attrs)
        file[name] = coords.astype(np.float64) if features is None else features
        file.attrs.update(root)
    return path


def read(path, mpp=None, *args):
    grid, features = read_feature_file(path, mpp, *args)
    assert features.dtype == np.float32
    assert (features == np.stack([grid.x, grid.y], axis=1)).all()
    corners = list(zip(grid.y, grid.x, strict=True))
    assert corners == sorted(corners)
    assert len(set(zip(*grid.cells, strict=True))) == len(grid)
    return grid


def read_missing_cause(path):
    """Check that `path` is read as a bag without a grid, and return the stated cause."""
    header = describe_feature_file(path, None)
    grid, features = read_feature_file(path, None)
    assert (grid, header.tile_size, features.shape) == (None, None, (header.tiles, header.dim))
    return header.missing_coordinates
