"""Planning what a slide still needs: importing its features, or cutting it into parts to embed."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import pyarrow as pa

from raysod.cohort.entries import Entry
from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.geometry import SlidePx, TileGrid
from raysod.pipelines.recipes import import_recipe, recipe_differences
from raysod.pipelines.sources import Facts, Origin
from raysod.slides import open_slide, plan_tiles, split_grid
from raysod.store.features import FeatureSet, Source, StoredSlide, tile_table
from raysod.store.foreign import describe_feature_file, read_feature_file
from raysod.store.staging import Staging

_FEWEST_TILES, _MOST_TILES, _MOST_BYTES = 256, 1024, 160 << 20
_PARTS_A_SLIDE = 16


@dataclass(frozen=True)
class Part:
    """The unit of work: some tiles of one slide, and the sets that still lack them."""

    entry: Entry
    index: int
    grid: TileGrid
    targets: list[Staging]
    copied: bool
    """Whether its reader must first fetch the whole slide."""


def plan_parts(
    entry: Entry, tiling: Tiling, sets: list[FeatureSet], known: Source | None = None
) -> list[Part]:
    """The parts that remain to be done. The cut depends on the slide alone, so it never moves."""
    origin = Origin(entry)
    source = origin.source(known)
    with open_slide(origin.path, entry.mpp) as slide:
        grid = plan_tiles(slide, tiling, entry.mask)
        stored = StoredSlide.of(entry.slide_id, source, grid, slide.offset)
        copied = slide.pyramid.copied
    cuts = part_cuts(grid, tiling)
    targets: list[list[Staging]] = [[] for _ in cuts]
    for staging in (Staging(features, stored, len(cuts)) for features in sets):
        for index in (missing := staging.missing()):
            targets[index].append(staging)
        if not missing and not staging.committed():
            staging.commit()
    parts = [Part(entry, n, grid.take(cut), targets[n], copied) for n, cut in enumerate(cuts)]
    return [part for part in parts if part.targets]


def part_cuts(grid: TileGrid, tiling: Tiling) -> list[slice]:
    """Small parts spread a slide over all workers; large ones decode fewer stored tiles twice."""
    tiles = min(max(len(grid) // _PARTS_A_SLIDE, _FEWEST_TILES), _MOST_TILES)
    return split_grid(grid, max(1, min(tiles, _MOST_BYTES // (3 * tiling.tile_px**2))))


def import_features(entry: Entry, facts: Facts, sets: list[FeatureSet]) -> None:
    for features in sets:
        origin = Origin(entry, features.name)
        source = origin.source(facts.sources.get(features.name))
        about = describe_feature_file(origin.path, facts.mpp, entry.tile_size)
        if changed := recipe_differences((features.record() or {})["recipe"], import_recipe(about)):
            raise SlideError(f"{origin.path}: is not made as the set is ({'; '.join(changed)})")
        grid, embedding = read_feature_file(origin.path, facts.mpp, entry.tile_size)
        width, height = map(SlidePx, facts.size) if facts.size else (None, None)
        if grid is None:
            geometry = (None, None, about.mpp, width, height, facts.offset)
            stored = StoredSlide(entry.slide_id, source, len(embedding), *geometry)
        else:
            grid = replace(grid, width=width or grid.width, height=height or grid.height)
            stored = StoredSlide.of(entry.slide_id, source, grid, facts.offset)
        features.write(stored, [tile_table(entry.slide_id, grid, {"embedding": embedding})])


def bundle(parts: list[Part]) -> list[dict[str, bytes]]:
    """Rows for Ray Data. A slide that is fetched whole stays in one, so that it is fetched once."""
    groups = groupby(parts, lambda part: (part.entry.slide_id, None if part.copied else part.index))
    return [{"parts": pickle.dumps(list(group))} for _, group in groups]


def unbundle(batch: pa.Table) -> Iterator[tuple[int, Part]]:
    for row, cell in enumerate(batch["parts"].to_pylist()):
        yield from ((row, part) for part in pickle.loads(cell))
