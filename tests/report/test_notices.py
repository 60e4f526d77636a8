import pytest

from raysod.cli.printing import show_result
from raysod.pipelines.result import Result
from raysod.report.page import render
from raysod.report.viewer import Viewer
from tests.report.runs import cohort, write_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"), cohort(2))


def print_summary(run, capsys, **changes):
    show_result(Result(run.folder, run.summary | {"features": {}} | changes))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("metric", "interval", "expected"),
    [
        ("slide_auroc", [0.5, 0.9], "AUROC, 0.500 to 0.900, includes chance"),
        ("slide_macro_auroc", [0.3, 0.6], "macro AUROC, 0.300 to 0.600, includes chance"),
        ("auroc", [0.4, 0.5], "map AUROC, 0.400 to 0.500, includes chance"),
        ("slide_auroc", [0.1, 0.4], "worse than chance"),
        ("slide_auroc", [0.51, 0.9], None),
        ("slide_auroc", [None, None], None),
    ],
)
def test_the_terminal_says_when_an_interval_reaches_chance(run, capsys, metric, interval, expected):
    output = print_summary(run, capsys, intervals={f"test_{metric}": interval})
    assert (expected in output) if expected else ("chance" not in output)


def test_the_report_says_so_before_its_headline(run, monkeypatch):
    monkeypatch.setitem(run.summary, "intervals", {"test_slide_auroc": [0.3, 0.7]})
    page = render(run, {}, Viewer.of(run, {}), {}, None)
    assert page.index("<main>") < page.index("may have learned nothing") < page.index("<h1>")


@pytest.mark.parametrize(
    "name",
    [
        "clip-localize",
        "resnet18-k20-r2-differential-a0.025-t1",
        "features-gated-abmil-csc-atoms=16-layers=4-learning_rate=0.000312",
    ],
)
def test_80_columns_break_no_name_and_no_figure(run, capsys, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    columns = ["val_ap", "test_ap", "test_froc", "val_slide_auroc", "test_slide_auroc"]
    metrics = dict.fromkeys([*columns, "test_slide_accuracy"], 0.875)
    output = print_summary(run, capsys, selected=name, metrics=metrics, intervals={})
    assert name in output
    (row,) = (line for line in output.splitlines() if "0.875" in line)
    assert row.count("0.875") == 6 and len(row) <= 80
