"""Slides whose every tile can be told from its pixels, and small trainings on them."""

import numpy as np
import tifffile

from raysod.config.encoders import EncoderTraining
from raysod.config.tiling import Tiling
from raysod.encoders.training.examples import TrainingSlide
from raysod.encoders.training.plan import Plan
from raysod.geometry import TileGrid

TILING = Tiling(tile_px=32, mpp=0.5)
SIDE = 6
CLASSES = ["normal", "tumor"]
SMALL = {
    "tile2vec": {"dimensions": 8},
    "simclr": {"projection": 8},
    "vit": {"patch_px": 8, "width": 16, "depth": 2, "heads": 2, "mlp_width": 32},
}


def colour(slide, tile):
    """Red says which slide it is, and green and blue where; odd slides are the tumours."""
    return 60 + 120 * (slide % 2) + slide, 40 + 20 * (tile // SIDE), 100 + 20 * (tile % SIDE)


def write_slides(folder, count=4):
    y, x = np.divmod(np.arange(SIDE * SIDE), SIDE)
    slides = []
    for number in range(count):
        cells = np.array([colour(number, tile) for tile in range(SIDE * SIDE)], np.uint8)
        image = cells.reshape(SIDE, SIDE, 3).repeat(32, 0).repeat(32, 1)
        path = folder / f"s{number}.tif"
        tifffile.imwrite(path, image, tile=(32, 32), compression="zlib")
        grid = TileGrid(32 * x, 32 * y, 32, 32)
        slides.append(TrainingSlide(path.stem, path, 0.5, grid, number % 2))
    return slides


def small_training(**changes):
    usual = {"input_px": 32, "epochs": 2, "batch_size": 8, "examples_per_epoch": 24}
    return EncoderTraining(**{name: usual | own | changes for name, own in SMALL.items()})


def small_plan(recipe, slides, seed=0, **changes):
    return Plan(recipe, getattr(small_training(**changes), recipe), slides, TILING, CLASSES, seed)
