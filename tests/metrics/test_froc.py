import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from shapely import affinity, box

from raysod.geometry import TileGrid
from raysod.metrics.froc import RATES, Findings, Froc, Lesions, detections, major_axis

MPP = 0.5


def judged(microns, *found):
    """Outlines and (x, y, score) detections are given in microns."""
    annotation = affinity.scale(shapely.union_all(microns), 1 / MPP, 1 / MPP, origin=(0, 0))
    x, y, scores = np.array(found, dtype=float).T
    findings = Lesions.of(annotation, MPP).judge(x / MPP, y / MPP, scores)
    return sorted(findings.lesions), sorted(findings.false_positives)


def test_lesions_within_75_microns_merge():
    hits = [(100, 100, 0.9), (1100, 100, 0.6)]
    assert judged([box(0, 0, 500, 500), box(570, 0, 1200, 500)], *hits) == ([0.9], [])
    assert judged([box(0, 0, 500, 500), box(580, 0, 1200, 500)], *hits) == ([0.6, 0.9], [])


def test_a_small_lesion_and_hits_on_it_are_ignored():
    outlines = [box(0, 0, 100, 100), box(2000, 0, 2500, 500)]
    assert judged(outlines, (50, 50, 0.9), (5000, 0, 0.2)) == ([-np.inf], [0.2])


def test_a_lesion_scores_its_best_hit_and_the_others_are_not_false():
    assert judged([box(0, 0, 900, 900)], (10, 10, 0.3), (800, 800, 0.7), (400, 9, 0.5)) == (
        [0.7],
        [],
    )


def test_the_margin_and_holes_are_part_of_a_lesion():
    ring = box(0, 0, 2000, 2000) - box(100, 100, 1900, 1900)
    island = box(800, 800, 1200, 1200)
    found = [(400, 400, 0.4), (2030, 500, 0.8), (2045, 500, 0.9)]
    assert judged([ring, island], *found) == ([0.8], [0.9])


@given(st.integers(0, 1000))
def test_the_major_axis_equals_that_of_the_rasterised_shape(seed):
    points = shapely.points(np.random.default_rng(seed).uniform(20, 280, (3, 2)))
    shape = shapely.Polygon(shapely.LineString(points).buffer(15).exterior)
    pixels = np.argwhere(shapely.contains_xy(shape, *np.indices((300, 300))))
    expected = 4 * np.sqrt(np.linalg.eigvalsh(np.cov(pixels.T))[-1])
    assert major_axis(shape) == pytest.approx(expected, rel=0.02)


@given(st.integers(0, 1000), st.sampled_from([0, 10, 25, 47]))
def test_detections_equal_a_literal_loop(seed, radius):
    rng = np.random.default_rng(seed)
    rows, cols = np.nonzero(rng.random((12, 12)) < 0.8)
    grid, scores = TileGrid(cols * 10, rows * 10, 10, 10), rng.integers(8, size=len(rows)) - 9.0
    around = ndimage.maximum_filter(grid.paint(scores, -np.inf), 3, mode="nearest")[grid.cells]
    kept = []
    for tile in sorted(np.flatnonzero(scores == around), key=lambda tile: -scores[tile]):
        x, y = grid.x[tile] + 5, grid.y[tile] + 5
        if all(np.hypot(x - other[0], y - other[1]) > radius for other in kept):
            kept.append((x, y, scores[tile]))
    assert list(zip(*detections(scores, grid, radius), strict=True)) == kept


def findings(lesions, false_positives):
    return Findings(np.array(lesions, float), np.array(false_positives, float))


def test_a_worked_curve():
    slides = [findings([9, 5, -np.inf], [8, 7]), findings([1], [6]), findings([], [4, 3, 2])]
    slides.append(findings([], []))
    # With 1, 2, 4, 8, 16 and 32 false positives in all, 1, 1, 2, 3, 3 and 3 of 4 lesions are hit.
    assert Froc(slides).score() == pytest.approx(13 / 24)


@given(st.integers(0, 1000))
def test_the_score_equals_a_literal_sweep_and_weights_equal_copies(seed):
    rng = np.random.default_rng(seed)
    slides = [findings(rng.integers(20, size=2), rng.integers(20, size=9)) for _ in range(3)]
    copies = [slides[0], slides[2], slides[2]]
    points = [
        (
            sum((s.false_positives >= t).sum() for s in copies) / 3,
            sum((s.lesions >= t).sum() for s in copies) / 6,
        )
        for t in range(20, -1, -1)
    ]
    expected = np.interp(RATES, *zip(*points, strict=True)).mean()
    assert Froc(copies).score() == pytest.approx(expected)
    assert Froc(slides).score(np.array([1, 0, 2])) == pytest.approx(expected)
