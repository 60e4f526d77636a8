import io
from dataclasses import replace

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from raysod.errors import InputError, RaysodError
from raysod.report import figures, plots
from raysod.report.colours import Scale
from raysod.report.motifs import Motifs, motif_graph
from tests.report.runs import cohort, lattice, write_run


def test_a_plot_shows_itself_in_a_notebook_and_leaves_matplotlib_alone(tmp_path):
    before = dict(mpl.rcParams)
    run = write_run(tmp_path, cohort(), synthetic=True)
    plot = figures.slide(run, "s1")
    assert Image.open(io.BytesIO(plot._repr_png_())).width > 400
    assert plot.get_suptitle() == "s1 (synthetic)"
    assert figures.roc(run).get_suptitle() == figures.grid(run).get_suptitle() == "Synthetic slides"
    assert dict(mpl.rcParams) == before


def test_asking_for_what_a_run_lacks_says_what_it_has(tmp_path):
    run = write_run(tmp_path, [replace(slide, label=None) for slide in cohort(2)])
    with pytest.raises(InputError, match="such as 's0'"):
        figures.slide(run, "s1.svs")
    with pytest.raises(InputError, match="did you mean 'model'"):
        figures.slide(run, "s1", "modl")
    with pytest.raises(InputError, match="positive and for negative"):
        figures.roc(run)
    with pytest.raises(InputError, match="annotations"):
        figures.grid(run)
    with pytest.raises(InputError, match="has 4 tiles"):
        plots.slide_map(lattice(np.ones((2, 2))), [1, 2, 3])


def test_maps_are_not_laid_on_a_store_that_has_changed(tmp_path):
    run = write_run(tmp_path, cohort(2))
    other = write_run(tmp_path / "other", cohort(2, seed=1))
    run.summary["features"] = other.summary["features"]
    with pytest.raises(RaysodError, match="run the job again"):
        figures.slide(run, "s0")


def test_the_areas_under_the_drawn_curves_are_the_metrics():
    rng = np.random.default_rng(0)
    truth = rng.random(60) < 0.4
    scores = (rng.normal(size=60) + truth).round(1)
    for draw, metric in (
        (plots.roc, roc_auc_score),
        (plots.precision_recall, average_precision_score),
    ):
        x, y = draw({"m": (scores, truth)}).axes[0].lines[-1].get_data()
        assert abs(np.trapezoid(y, x)) == pytest.approx(metric(truth, scores))


@pytest.mark.filterwarnings("error")
def test_names_are_only_text():
    name = r"_$\oops{$ <script> 腫瘍"
    assert "_$\\oops{$ &lt;script&gt; 腫瘍" in plots.roc({name: ([0, 1], [0, 1])}).svg().decode()


def test_the_grid_takes_the_rows_of_a_pandas_table():
    table = pd.DataFrame(
        [
            {"encoder": "a", "kind": "k2", "importance": "linear", "val_ap": 0.3, "selected": True},
            {"encoder": "b", "kind": "probability", "val_ap": 0.2, "selected": False},
        ]
    ).assign(val_slide_auroc=0.7)
    plot = plots.grid(table.to_dict("records"))
    assert [text.get_text() for text in plot.legends[0].texts] == [
        "K2, linear",
        "probability",
        "selected",
    ]
    assert [axes.get_title("left") for axes in plot.axes] == ["a", "b"]


def test_the_mean_learning_curve_ends_with_the_first_fold_that_stops():
    history = [
        {"method": "m", "fold": fold, "epoch": epoch, "train_loss": fold + 1 / epoch}
        for fold, epochs in enumerate((2, 5))
        for epoch in range(1, epochs + 1)
    ]
    (axes,) = plots.learning_curves(history).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 1.5], [2, 1.0]]


def test_the_motif_graph_joins_the_pair_that_has_the_weight():
    k = 4
    beta = np.zeros(2 * k + 6)
    beta[2 * k + 4] = -3  # The pairs are 12, 13, 14, 23, 24 and 34.
    lines = motif_graph(beta, k).axes[0].collections[0]
    assert np.allclose(lines.get_segments(), [[[1, 0], [-1, 0]]])
    assert np.allclose(lines.get_colors()[0, :3] * 255, Scale.of([beta]).colours(-3))


def test_examples_are_the_most_typical_tiles_and_come_from_many_slides():
    motifs, grid = Motifs(np.float32([[0], [10], [50]]), np.zeros(3), 2), lattice(np.ones((1, 6)))
    sprite, truth = np.uint8([1, 1, 1, 1, 2, 2]), np.arange(6) > 2
    for slide_id, values in (("a", [0.3, 0.1, 0.2, 0.4, 9, 10]), ("b", [4, 3, 2, 1, 8, 7])):
        motifs.add(slide_id, grid, np.float32(values)[:, None], sprite, sprite * 2.0, truth, True)
    examples = [(slide_id, x // 100) for slide_id, (x, _, _) in motifs.examples(1)]
    assert examples == [("a", 1), ("b", 3), ("a", 2), ("b", 2), ("a", 0), ("b", 1)]
    assert motifs.examples(3) == [] and motifs.tsne() is None
    assert motifs.lesion_shares() == [0.25, 1, None] and motifs.mean_scores() == [2, 4, None]
    assert motifs.shares() == pytest.approx([2 / 3, 1 / 3, 0])
