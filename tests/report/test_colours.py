import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raysod.report.colours import Scale, motif_colours

finite = st.floats(-1e6, 1e6, width=32)


@given(st.lists(finite, min_size=1, max_size=300), st.none() | st.floats(-1e6, 1e6))
def test_codes_mark_exactly_the_scores_above_each_edge(values, threshold):
    scores = np.array(values + ([] if threshold is None else [threshold]))
    scale = Scale.of([scores], threshold)
    codes = scale.codes(scores)
    assert threshold is None or threshold in scale.edges
    assert codes.min() >= 1 and (scale.palette[codes, 3] == 255).all()
    above = scores[:, None] > scale.edges
    assert (above == (codes[:, None] > np.arange(len(scale.edges)) + 1)).all()


def test_signed_maps_diverge_about_zero_on_one_scale():
    scale = Scale.of([np.linspace(0.1, 0.2, 50), np.linspace(-1, 8, 50)])
    assert scale.low == -scale.high and 7 < scale.high <= 8
    against, zero, evidence = scale.colours([-4, 0, 4]).astype(int)
    assert against[2] > against[0] + 80 and evidence[0] > evidence[2] + 80
    assert zero.min() > 235


def test_maps_without_negatives_start_at_zero():
    scale = Scale.of([np.linspace(0.2, 0.9, 50)])
    assert scale.low == 0 and scale.colours(0).min() > 235


def test_one_wild_tile_does_not_wash_out_the_rest():
    assert Scale.of([np.append(np.linspace(-1, 1, 2000), 1e6)]).high < 2


def test_lightness_falls_with_the_distance_from_zero():
    """So the strength of evidence can be read with any kind of colour blindness."""
    lightness = Scale.of([np.array([-1.0, 1])]).colours(np.linspace(-1, 1, 41)) @ [0.2, 0.7, 0.1]
    assert (np.diff(lightness[:21]) > 0).all() and (np.diff(lightness[20:]) < 0).all()


def test_the_papers_thirty_motifs_have_thirty_colours():
    assert len(set(motif_colours(30))) == 30 and len(motif_colours(255)) == 255
