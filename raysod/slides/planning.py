"""Laying the grid over a slide, keeping the tiles with tissue, and sharing them out."""

import math
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raysod.config.tiling import Tiling, Tissue
from raysod.errors import SlideError
from raysod.geometry import MAX_CELLS, SlidePx, TileGrid
from raysod.slides.colour import check_colour_space
from raysod.slides.faults import blaming
from raysod.slides.formats import open_pyramid
from raysod.slides.ink import measure_texture
from raysod.slides.pixels import MASK, Mask
from raysod.slides.slide import Slide
from raysod.slides.tissue import find_tissue, look_up, pieces

_SAMPLES_A_SIDE, _COARSEST_SAMPLE_UM = 8, 16
_MAX_SAMPLES = 26_000_000


def plan_tiles(slide: Slide, tiling: Tiling, mask: Path | None = None) -> TileGrid:
    """The whole tiles that hold tissue, or that are marked in the image `mask`."""
    with blaming(slide.path):
        stride = _stride(slide, tiling)
        if slide.pyramid.bits != 8 and slide.thumbnail(256).max() <= 64:
            raise SlideError(
                "it is nearly black, as when 12-bit values are kept in 16 bits; save it in 8 bits"
            )
        rows, cols = slide.height // stride, slide.width // stride
        if rows * cols > MAX_CELLS:
            raise SlideError(
                f"its grid has {rows * cols:,} cells, over the limit of {MAX_CELLS:,}; "
                f"check its pixel size of {slide.mpp:g} µm, or use larger tiles"
            )
        wanted = max(_SAMPLES_A_SIDE, math.ceil(stride * slide.mpp / _COARSEST_SAMPLE_UM))
        samples = max(1, min(wanted, stride, math.isqrt(_MAX_SAMPLES // (rows * cols))))
        extent, size = (cols * stride, rows * stride), (cols * samples, rows * samples)
        is_detecting = mask is None and tiling.tissue.detect
        overview_area = min(level.width * level.height for level in slide.pyramid.levels)
        # Without detection a thumbnail is an extra read, made only where that is cheap.
        if not is_detecting and overview_area <= _MAX_SAMPLES:
            check_colour_space(slide.thumbnail(256))
        if mask is not None:
            coverage = _cell_means(_read_mask(mask, slide, extent, size), samples) / 255
            keep = coverage >= tiling.tissue.min_coverage
            if not keep.any():
                raise SlideError(f"its mask {mask} covers no tile; tissue is what is not zero")
        elif tiling.tissue.detect:
            mpp = slide.mpp * stride / samples
            read_texture = partial(measure_texture, slide.pyramid, stride / samples, mpp)
            thumbnail = slide.pyramid.overview(extent, *size)
            check_colour_space(thumbnail)
            tissue = find_tissue(thumbnail, mpp, tiling.tissue, read_texture)
            keep = _tissue_cells(tissue, samples, mpp, tiling.tissue)
            if not keep.any():
                raise SlideError(
                    "no tissue was found; if it has some, give it a mask, lower "
                    "`tiling.tissue.min_colour`, or set `tiling.tissue.detect` to false"
                )
        else:
            keep = np.ones((rows, cols), bool)
        y, x = (axis.astype(np.int64) * stride for axis in np.nonzero(keep))
        return TileGrid(x, y, stride, stride, slide.mpp, slide.width, slide.height)


def split_grid(grid: TileGrid, max_tiles: int) -> list[slice]:
    """The fewest runs of at most `max_tiles` tiles; their sizes differ by at most one.

    A run is a band across the slide, so only the stored tiles along a cut are decoded twice.
    """
    parts = math.ceil(len(grid) / max_tiles)
    cuts = [len(grid) * part // max(parts, 1) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def _stride(slide: Slide, tiling: Tiling) -> SlidePx:
    if slide.mpp > tiling.mpp * tiling.max_upsampling:
        raise SlideError(
            f"its pixels are {slide.mpp:.4g} µm, too coarse for tiles at {tiling.mpp:g} µm/px; "
            "raise `tiling.mpp` (--mpp), or `tiling.max_upsampling` to enlarge it anyway"
        )
    stride = max(1, round(tiling.tile_px * tiling.mpp / slide.mpp))
    if stride > min(slide.width, slide.height):
        raise SlideError(
            f"at {slide.width:,} × {slide.height:,} pixels it is smaller than one tile, which "
            f"spans {stride:,}; lower `tiling.tile_px` (--tile-px) or `tiling.mpp` (--mpp)"
        )
    return SlidePx(stride)


def _cell_means(image: NDArray, samples: int) -> NDArray:
    rows, cols = image.shape[0] // samples, image.shape[1] // samples
    down = image.reshape(rows, samples, -1).sum(axis=1, dtype=np.uint32)
    return down.reshape(rows, cols, samples).sum(axis=2) / samples**2


def _tissue_cells(tissue: Mask, samples: int, mpp: float, settings: Tissue) -> Mask:
    keep = _cell_means(tissue, samples) >= settings.min_coverage
    labels, sizes = pieces(tissue)
    count = len(sizes)
    lost = sizes * mpp**2 >= settings.min_fragment_um2
    lost[0] = False
    for row, kept in enumerate(keep):
        lost[labels[row * samples : (row + 1) * samples, kept.repeat(samples)]] = False
    if lost.any():
        y, x = np.nonzero(look_up(lost, labels))
        cells = y // samples * keep.shape[1] + x // samples
        pairs, areas = np.unique(cells * count + labels[y, x], return_counts=True)
        pairs = pairs[np.argsort(-areas, kind="stable")]
        keep.flat[pairs[np.unique(pairs % count, return_index=True)[1]] // count] = True
    return keep


def _read_mask(path: Path, slide: Slide, extent: tuple[int, int], size: tuple[int, int]) -> NDArray:
    """The share of each sample that the mask marks, from 0 to 255."""
    with blaming(path), ExitStack() as resources:
        pyramid = open_pyramid(path, resources, MASK)
        width, height = pyramid.levels[0].width, pyramid.levels[0].height
        across, down = width / slide.width, height / slide.height
        if abs(across / down - 1) > 0.01 + 1 / width + 1 / height:
            raise SlideError(
                f"this mask is {width:,} × {height:,}, which is not the shape of its slide, "
                f"{slide.width:,} × {slide.height:,}; it must cover all of level 0"
            )
        span = extent[0] * across, extent[1] * down
        if span[0] >= size[0]:
            return pyramid.overview(span, *size)[..., 0]
        # Interpolating a coarse mask would leak it into the tiles that it leaves out.
        x, y = ((np.arange(n) + 0.5) * length / n for n, length in zip(size, span, strict=True))
        marks = pyramid.overview((width, height), width, height)[..., 0]
        return marks[np.ix_(y.astype(int), x.astype(int))]
