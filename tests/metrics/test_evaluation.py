from dataclasses import replace

import numpy as np
import pytest
import shapely
from scipy import stats
from sklearn import metrics as sk

from raysod.config.evaluation import Evaluation
from raysod.errors import InputError
from raysod.geometry import TileGrid
from raysod.metrics import Case, compare, evaluate

ROWS, COLS = np.indices((10, 10)).reshape(2, -1)
GRID = TileGrid(COLS * 100, ROWS * 100, 100, 100, mpp=2.0)
TRUTH = (ROWS < 3) & (COLS < 4)
QUICK = Evaluation(resamples=50)


def cohort(slides=40):
    known = {"truth": TRUTH, "lesion": shapely.box(0, 0, 400, 300), "lost": 0.25}
    return [
        Case(f"s{n}", "val" if n % 4 < 2 else "test", n % 2 == 1, GRID, **(known if n % 2 else {}))
        for n in range(slides)
    ]


def noisy_maps(cases, signal, seed=0):
    rng = np.random.default_rng(seed)
    return {c.slide_id: signal * c.positive * TRUTH + rng.normal(size=100) for c in cases}


def positives(cases, split):
    return [case.slide_id for case in cases if case.split == split and case.positive]


def test_map_metrics_are_means_over_positive_slides_at_thresholds_from_validation():
    cases = cohort()
    maps = noisy_maps(cases, 1.5)
    row = evaluate(cases, maps, settings=QUICK).row

    def dice(split):
        units = [(maps[s] - maps[s].min()) / np.ptp(maps[s]) for s in positives(cases, split)]
        called = np.array(units)[:, None] > np.arange(11)[:, None] / 10
        return (2 * (called & TRUTH).sum(2) / (called.sum(2) + TRUTH.sum())).mean(axis=0)

    precisions = [sk.average_precision_score(TRUTH, maps[s]) for s in positives(cases, "test")]
    assert row["test_ap"] == pytest.approx(np.mean(precisions))
    assert row["dice_threshold"] == dice("val").argmax() / 10
    assert row["test_dice"] == pytest.approx(dice("test")[dice("val").argmax()])
    assert row["test_dice_optimistic"] == pytest.approx(dice("test").max())
    assert row["test_dice_stability"] == pytest.approx(np.ptp(dice("test")))
    assert row["test_lesion_lost"] == 0.25


def test_nothing_chosen_depends_on_the_test_slides():
    cases = cohort()
    maps = noisy_maps(cases, 1)
    other = maps | {c.slide_id: -maps[c.slide_id] for c in cases if c.split == "test"}
    first, second = (evaluate(cases, m, settings=QUICK).row for m in (maps, other))
    chosen = [key for key in first if not key.startswith("test_")]
    assert {"slide_rule", "slide_threshold", "mcc_threshold"} < set(chosen)
    assert [first[key] for key in chosen] == [second[key] for key in chosen]


def test_the_rule_that_ranks_validation_best_is_used():
    cases = cohort()
    own = {c.slide_id: float(c.positive == (c.split == "val")) for c in cases}
    row = evaluate(cases, noisy_maps(cases, 0), own, settings=QUICK).row
    assert (row["slide_rule"], row["val_slide_auroc"], row["test_slide_auroc"]) == ("model", 1, 0)


def test_a_positive_slide_without_annotation_counts_for_slide_metrics_only():
    cases = cohort()
    bare = Case("bare", "test", True, GRID)
    maps = noisy_maps(cases, 3) | {"bare": np.where(ROWS % 2, -50.0, -60)}
    without, with_bare = (evaluate(c, maps, settings=QUICK).row for c in (cases, [*cases, bare]))
    assert (with_bare["test_ap"], with_bare["test_froc"]) == (
        without["test_ap"],
        without["test_froc"],
    )
    assert with_bare["test_slide_auroc"] < without["test_slide_auroc"] == 1


def test_attention_is_judged_by_its_size():
    cases = cohort(8)
    maps = {case.slide_id: -1.0 * TRUTH for case in cases}
    assert evaluate(cases, maps, absolute=True, settings=QUICK).row["test_ap"] == 1


def test_without_a_pixel_size_there_is_no_froc():
    cases = [replace(case, grid=replace(GRID, mpp=None)) for case in cohort(8)]
    row = evaluate(cases, noisy_maps(cases, 1), settings=QUICK).row
    assert "test_ap" in row
    assert "test_froc" not in row


def test_intervals_agree_with_scipy_and_widen_when_slides_share_patients():
    cases = cohort(120)
    maps = noisy_maps(cases, 1)
    precisions = [sk.average_precision_score(TRUTH, maps[s]) for s in positives(cases, "test")]
    expected = stats.bootstrap([precisions], np.mean, method="percentile", rng=0)
    alone = evaluate(cases, maps).intervals["ap"]
    assert alone == pytest.approx(tuple(expected.confidence_interval), abs=0.01)
    # Four copies of each slide add no knowledge if they are one patient's.
    copies = [replace(c, slide_id=f"{c.slide_id}/{n}") for c in cases for n in range(4)]
    maps = {c.slide_id: maps[c.slide_id.split("/")[0]] for c in copies}
    grouped = [replace(c, patient=c.slide_id.split("/")[0]) for c in copies]
    assert evaluate(grouped, maps).intervals["ap"] == pytest.approx(alone)
    assert np.ptp(evaluate(copies, maps).intervals["ap"]) < 0.7 * np.ptp(alone)


def test_a_perfect_score_on_few_slides_has_a_wide_interval():
    cases = cohort(16)
    found = evaluate(cases, noisy_maps(cases, 20), settings=QUICK)
    expected = stats.binomtest(4, 4).proportion_ci(method="wilson")
    assert found.row["test_slide_sensitivity"] == 1
    assert found.intervals["slide_sensitivity"] == pytest.approx(tuple(expected))


def test_differences_are_paired():
    cases = cohort()
    strong, weak = (evaluate(cases, noisy_maps(cases, s), settings=QUICK) for s in (1.2, 1))
    gain = compare(strong, weak)["ap"]
    assert gain["difference"] == strong.row["test_ap"] - weak.row["test_ap"]
    # The noise is shared, so the gain is certain although the two intervals overlap.
    assert gain["low"] > 0
    assert strong.intervals["ap"][0] < weak.intervals["ap"][1]
    assert compare(weak, weak)["froc"] == {"difference": 0, "low": 0, "high": 0}


def test_a_missing_map_is_named():
    with pytest.raises(InputError, match="no map for slide s0"):
        evaluate(cohort(1), {})
