import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from raysod.errors import InputError
from raysod.k2 import attribute, count_motifs


def feature_order(k, r):
    motifs = [(a,) for a in range(1, k + 1)]
    selves = [(a, a) for a in range(1, k + 1)]
    pairs = [(a, b) for a in range(1, k + 1) for b in range(a + 1, k + 1)]
    return motifs + selves + pairs if r else motifs


def literal(sprite, beta, k, r):
    """Both algorithms, one tile and one neighbour at a time."""
    order = feature_order(k, r)
    counts, image = np.zeros(len(order), int), np.zeros(sprite.shape)
    tissue = [tuple(cell) for cell in np.argwhere(sprite)]
    for here in tissue:
        seen = [(sprite[here],)]
        for there in tissue:
            if there != here and max(abs(here[0] - there[0]), abs(here[1] - there[1])) <= r:
                seen.append(tuple(sorted((sprite[here], sprite[there]))))
        for feature in seen:
            counts[order.index(feature)] += 1
            image[here] += beta[order.index(feature)]
    return counts, image


@given(st.data(), st.integers(1, 6), st.sampled_from([0, 1, 2, 4, 8]))
def test_both_algorithms_equal_a_literal_loop(data, k, r):
    shape = data.draw(st.tuples(st.integers(1, 11), st.integers(1, 11)))
    sprite = data.draw(arrays(np.int64, shape, elements=st.integers(0, k)))
    beta = np.random.default_rng(k + r).normal(size=len(feature_order(k, r)))
    counts, image = literal(sprite, beta, k, r)
    np.testing.assert_array_equal(count_motifs(sprite, k, r), counts)
    np.testing.assert_allclose(attribute(sprite, beta, k, r), image, atol=1e-10)


def test_worked_cases(shared):
    lines = (shared / "data" / "k2-cases.jsonl").read_text().splitlines()
    assert len(lines) == 70
    for case in map(json.loads, lines):
        sprite, k, r = case["sprite"], case["k"], case["r"]
        assert count_motifs(sprite, k, r).tolist() == case["counts"], case["name"]
        assert attribute(sprite, case["beta"], k, r).tolist() == case["map"], case["name"]


def test_the_largest_window_and_motif_do_not_overflow():
    counts = count_motifs(np.full((70, 70), 255), 255, 64)
    reach = sum(min(i + 64, 69) - max(i - 64, 0) + 1 for i in range(70))
    assert (counts[254], counts[509]) == (4900, reach**2 - 4900)
    assert counts.sum() == reach**2


@pytest.mark.parametrize("sprite", [[[4]], [[-1]], [[0.5]], [1, 2]])
def test_a_sprite_outside_0_to_k_is_refused(sprite):
    with pytest.raises(InputError, match="from 0 to k"):
        count_motifs(sprite, 3, 1)


def test_beta_of_the_wrong_length_is_refused():
    with pytest.raises(InputError, match="needs 9 values"):
        attribute([[1]], [1.0, 2.0, 3.0], 3, 1)
