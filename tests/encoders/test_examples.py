from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raysod.encoders.training import plan as plan_module
from raysod.encoders.training.examples import TileSampler, TripletSampler, draw_epoch
from raysod.encoders.training.stream import TileStream
from raysod.errors import InputError, RaysodError
from raysod.geometry import TileGrid
from tests.encoders.cohorts import colour, small_plan, write_slides


def grid_of(cells):
    rows, cols = np.array(sorted(cells)).T
    return TileGrid(50 * cols, 50 * rows, 50, 50)


@given(st.sets(st.tuples(st.integers(2, 9), st.integers(0, 7)), min_size=1), st.integers(1, 3))
def test_triplets_have_a_true_neighbour_and_a_truly_distant_tile(cells, radius):
    sampler, cells = TripletSampler(grid_of(cells), radius), sorted(cells)
    apart = [[max(abs(a - c), abs(b - d)) for c, d in cells] for a, b in cells]
    usable = [
        tile
        for tile, gaps in enumerate(apart)
        if any(0 < gap <= radius for gap in gaps) and max(gaps) > radius
    ]
    assert sampler.candidates.tolist() == usable
    for anchor, near, far in sampler.complete(sampler.candidates, np.random.default_rng(0)):
        assert 0 < apart[anchor][near] <= radius < apart[anchor][far]


def test_partners_are_uniform():
    sampler = TripletSampler(grid_of(np.ndindex(4, 4)), 1)
    triplets = sampler.complete(np.full(8000, 5), np.random.default_rng(0))
    for column, choices in ((1, 8), (2, 7)):
        counts = np.array([*Counter(triplets[:, column]).values()])
        np.testing.assert_allclose(counts, np.full(choices, 8000 / choices), rtol=0.12)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(1, 50))
def test_a_whole_epoch_has_every_tile_once(sizes, window):
    samplers = [TileSampler(grid_of(np.ndindex(1, size))) for size in sizes]
    epoch = draw_epoch(samplers, sum(sizes), window, np.random.default_rng(0))
    drawn = sorted(zip(epoch.slides, epoch.tiles[:, 0], strict=True))
    assert drawn == [(slide, tile) for slide, size in enumerate(sizes) for tile in range(size)]


@pytest.fixture
def slides(tmp_path):
    return write_slides(tmp_path)


@pytest.mark.parametrize("window_bytes", [1, 150_000, 1 << 28])
def test_workers_share_the_planned_tiles_from_any_step(slides, monkeypatch, window_bytes):
    monkeypatch.setattr(plan_module, "_WINDOW_BYTES", window_bytes)
    plan = small_plan("tile2vec", slides, examples_per_epoch=43)
    assert plan.steps == 10
    assert not np.array_equal(plan.epoch(0).tiles, plan.epoch(1).tiles)
    planned = [
        [colour(slide, tile) for tile in tiles]
        for epoch in (plan.epoch(0), plan.epoch(1))
        for slide, tiles in zip(epoch.slides, epoch.tiles, strict=True)
    ]
    for first_step, rank, workers in [(0, 0, 1), (3, 1, 2), (5, 2, 4), (9, 0, 2)]:
        batches = list(TileStream(plan, rank, workers, readers=2).batches(first_step))
        assert [len(labels) for _, labels in batches] == [8 // workers] * (10 - first_step)
        tiles, labels = (torch.cat(part).numpy() for part in zip(*batches, strict=True))
        np.testing.assert_array_equal(tiles[:, :, 9, 9], planned[8 * first_step + rank :: workers])
        np.testing.assert_array_equal(labels, tiles[:, 0, 0, 0, 0] > 128)
    assert not list(TileStream(plan).batches(10))


def test_a_broken_slide_is_named_and_its_tiles_are_never_used(slides):
    slides[1].path.write_bytes(b"not a slide")
    stream = TileStream(small_plan("vit", slides, examples_per_epoch=None))
    tiles, labels = (torch.cat(part) for part in zip(*stream.batches(), strict=True))
    reds = tiles[:, 0, 0, 0, 0]
    assert len(tiles) == 2 * 4 * 36
    assert set(reds.tolist()) == {colour(slide, 0)[0] for slide in (0, 2, 3)}
    assert torch.equal(labels.bool(), reds > 128)
    assert list(stream.faults) == ["s1"]
    with pytest.raises(RaysodError, match="no training tile can be read"):
        next(TileStream(small_plan("simclr", slides[1:2])).batches())


def test_too_little_to_learn_from_is_refused(slides):
    with pytest.raises(InputError, match="two classes"):
        small_plan("vit", slides[::2])
    with pytest.raises(InputError, match="too few tiles with a neighbour"):
        small_plan("tile2vec", [replace(slides[0], grid=slides[0].grid.take(slice(2)))])
    with pytest.raises(InputError, match="too few tiles"):
        small_plan("simclr", [])
