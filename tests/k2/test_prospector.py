import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import mannwhitneyu
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_score

from raysod.errors import InputError
from raysod.files import read_json, write_json
from raysod.geometry import TileGrid
from raysod.k2 import Prospector, attribute, count_motifs
from raysod.k2.motifs import quantise, sample_rows


@pytest.fixture(scope="module")
def cohort():
    """Slides, labels and truth. A lesion is a block of tiles from a cluster of their own."""
    rng = np.random.default_rng(0)
    centres, slides, truths = 3 * rng.normal(size=(5, 8)), [], []
    for number in range(40):
        rows, cols = np.nonzero(rng.random((10, 10)) < 0.9)
        truths.append((rows < 4) & (cols < 4) & bool(number % 2))
        kinds = np.where(truths[-1], 4, rng.integers(4, size=len(rows)))
        embeddings = (centres[kinds] + rng.normal(size=(len(rows), 8))).astype(np.float32)
        slides.append((embeddings, TileGrid(cols * 50, rows * 50, 50, 50)))
    return slides, np.array(["normal", "tumor"] * 20), truths


def bags_of(model, slides):
    """TF-IDF from its definition."""
    counts = np.array([count_motifs(s, model.k, model.r) for s in model.sprites(slides)])
    idf = 1 + np.log((1 + len(counts)) / (1 + (counts > 0).sum(axis=0)))
    bags = counts / counts.sum(axis=1, keepdims=True) * idf
    return bags / np.linalg.norm(bags, axis=1, keepdims=True)


@pytest.mark.parametrize(("alpha", "tau"), [(1, 0), (0.05, 0), (0.01, 2), (1, 1)])
def test_differential_importance_follows_its_definition(cohort, alpha, tau):
    slides, labels, _ = cohort
    model = Prospector(k=6, r=1, alpha=alpha, tau=tau).fit(slides, labels)
    bags, expected = bags_of(model, slides), []
    for column in bags.T:
        ones, zeros = column[labels == "tumor"], column[labels == "normal"]
        change = np.log2((ones.mean() + 1e-10) / (zeros.mean() + 1e-10))
        significant = alpha == 1 or mannwhitneyu(ones, zeros).pvalue <= alpha / bags.shape[1]
        expected.append(change if significant and abs(change) >= tau else 0)
    assert np.count_nonzero(expected)
    np.testing.assert_allclose(model.beta_, expected, atol=1e-9)


def test_linear_importance_is_the_lasso_on_standardised_bags(cohort):
    slides, labels, _ = cohort
    model = Prospector(k=6, r=1, importance="linear", rule="model").fit(slides, labels)
    bags = bags_of(model, slides)
    bags = (bags - bags.mean(axis=0)) / np.where(bags.std(axis=0) > 0, bags.std(axis=0), 1)
    lasso = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0).fit(bags, labels)
    np.testing.assert_allclose(model.beta_, lasso.coef_[0], atol=1e-6)
    np.testing.assert_allclose(
        model.decision_function(slides), lasso.decision_function(bags), atol=1e-5
    )


def test_it_finds_lesions_on_new_slides_and_maps_are_algorithm_2(cohort):
    slides, labels, truths = cohort
    model = Prospector(k=6, r=1).fit(slides[:30], labels[:30])
    assert model.score(slides[30:], labels[30:]) == 1
    (scores,), (sprite,) = model.transform(slides[31:32]), model.sprites(slides[31:32])
    assert average_precision_score(truths[31], scores) > 0.95
    np.testing.assert_allclose(scores, attribute(sprite, model.beta_, 6, 1)[sprite > 0], rtol=1e-6)


def test_maps_point_at_the_class_named_positive(cohort):
    slides, labels, _ = cohort
    usual = Prospector(k=6).fit(slides, labels)
    flipped = Prospector(k=6, positive="normal").fit(slides, labels)
    assert flipped.positive_ == "normal"
    np.testing.assert_allclose(flipped.beta_, -usual.beta_, atol=1e-9)


def test_scikit_learn_can_clone_and_cross_validate_it(cohort):
    slides, labels, _ = cohort
    model = clone(Prospector(k=5, r=0))
    with pytest.raises(NotFittedError):
        model.predict(slides)
    assert cross_val_score(model, slides, labels, cv=2, scoring="roc_auc").min() > 0.95


@pytest.mark.parametrize("settings", [{}, {"importance": "linear", "rule": "model"}])
def test_a_saved_model_gives_the_same_scores(cohort, tmp_path, settings):
    slides, labels, _ = cohort
    model = Prospector(k=6, **settings).fit(slides, labels)
    model.save(tmp_path)
    loaded = Prospector.load(tmp_path)
    np.testing.assert_array_equal(loaded.decision_function(slides), model.decision_function(slides))
    np.testing.assert_array_equal(loaded.predict(slides), model.predict(slides))
    write_json(tmp_path / "model.json", read_json(tmp_path / "model.json") | {"format_version": 99})
    with pytest.raises(InputError, match="upgrade raysod"):
        Prospector.load(tmp_path)


def test_bad_arguments_are_refused(cohort):
    slides, labels, _ = cohort
    with pytest.raises(InputError, match="two classes"):
        Prospector().fit(slides, ["a"] * 40)
    with pytest.raises(InputError, match="rule is one of"):
        Prospector(rule="model").fit(slides, labels)
    with pytest.raises(InputError, match="finite"):
        Prospector(k=5).fit([(slides[0][0] * np.nan, slides[0][1]), *slides[1:]], labels)


@given(st.integers(0, 1000), st.sampled_from([0, 100]))
def test_a_tile_gets_its_exactly_nearest_motif_in_every_codebook(seed, offset):
    rng = np.random.default_rng(seed)
    books = [(offset + rng.normal(size=(k, 32))).astype(np.float32) for k in (3, 7)]
    # Midway between two centres, float32 products alone would decide by rounding.
    midway = (books[1][0] + books[1][1]) / 2 + 1e-5 * rng.normal(size=(50, 32))
    tiles = np.vstack([offset + rng.normal(size=(50, 32)), midway]).astype(np.float32)
    expected = [cdist(tiles, book).argmin(axis=1) + 1 for book in books]
    np.testing.assert_array_equal(quantise(tiles, books), expected)


def test_the_sample_is_drawn_evenly_from_the_slides():
    rows = sample_rows([10_000, 500, 3], 900, seed=0)
    assert [len(set(picks)) for picks in rows] == [300, 300, 3]
