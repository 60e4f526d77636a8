"""Pixels, tissue and tiles: open a slide, plan its grid, and read the tiles."""

from raysod.slides.faults import PixelSizeError
from raysod.slides.members import slide_files
from raysod.slides.planning import plan_tiles, split_grid
from raysod.slides.reading import read_tiles
from raysod.slides.slide import Slide, open_slide

__all__ = [
    "PixelSizeError",
    "Slide",
    "open_slide",
    "plan_tiles",
    "read_tiles",
    "slide_files",
    "split_grid",
]
