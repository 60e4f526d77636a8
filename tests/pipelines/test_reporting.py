import re
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import shapely
from playwright.sync_api import expect

from raysod.config.jobs import EmbedJob, GridSearchJob
from raysod.errors import RaysodError
from raysod.pipelines import reporting
from raysod.pipelines.embed import embed
from raysod.pipelines.grid_search import grid_search
from raysod.pipelines.outputs import write_maps, write_predictions, write_results
from raysod.pipelines.result import write_table
from raysod.pipelines.session import Session
from tests.pipelines.browser import canvas, chromium, column, opened
from tests.pipelines.cohorts import MPP, read_rows, write_rows
from tests.pipelines.training import in_this_process
from tests.report.runs import Slide, box_of, cohort, lattice, write_run
from tests.slides.writers import write_tiff

pytestmark = pytest.mark.usefixtures("ray_session")

HOSTILE = {"s07": "<script>alert(1)</script>", "s06": "=1+1", "s15": '"><img src=x>&amp;{{1}}'}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def searched(tmp_path_factory, tiny_features, ray_session):
    """A real grid search on imported features, two of whose test slides also have pixels."""
    root, rows = tmp_path_factory.mktemp("searched"), read_rows(tiny_features)
    for shade, row in enumerate(rows):
        if row["slide_id"] in ("s06", "s07"):
            row["slide"] = root / f"{shade}.tif"
            write_tiff(row["slide"], [np.full((1200, 1400, 3), (230, shade, 200), np.uint8)], MPP)
        row["label"] = row["label"].replace("tumor", "<b>$tumor$")
        row["slide_id"] = HOSTILE.get(row["slide_id"], row["slide_id"])
    job = GridSearchJob(
        manifest=write_rows(root / "manifest.csv", rows),
        out=root,
        positive="<b>$tumor$",
        grid={"k": (4, 10), "r": (0, 1), "alpha": 1, "tau": 0},
        evaluation={"resamples": 50},
        exports={"png_px": 64},
    )
    with in_this_process():
        return grid_search(job)


def report(run):
    with ExitStack() as stack:
        session = Session(EmbedJob(), stack, run.folder / "log")
        reporting.write_report(session, replace(run), run.folder)
    assert session.left_out == {}
    return run.folder


def sections(page):
    return page.locator("section").evaluate_all("all => all.map(section => section.id)")


def test_the_first_screen_has_the_verdict_and_every_figure_loads(browser, searched):
    summary = searched.summary
    with opened(browser, searched.folder) as page:
        assert " ".join(sections(page)) == "summary slides calls maps motifs methods settings"
        expect(page.locator("h1")).to_have_text(summary["selected"])
        card = page.locator(".card").first
        expect(card).to_contain_text(f"{summary['metrics']['test_ap']:.3f}")
        expect(card).to_contain_text("{:.3f} to {:.3f}".format(*summary["intervals"]["test_ap"]))
        expect(page.locator(".cohort")).to_have_text("12 training 6 validation 6 test 0 left out")
        expect(page.locator(".cohort")).to_be_in_viewport(ratio=1)
        widths = page.locator("figure img").evaluate_all("all => all.map(i => i.naturalWidth)")
        assert len(widths) == 10 and min(widths) > 300


def test_names_are_only_text(browser, searched):
    with opened(browser, searched.folder) as page:
        assert set(HOSTILE.values()) < set(page.locator("#list b").all_text_contents())
        assert set(HOSTILE.values()) < set(column(page, "slides", 0))
        page.fill("#find", "<script>")
        page.locator("#list button:visible").click()
        expect(page.locator("#name")).to_contain_text(HOSTILE["s07"])
        expect(page.locator("#facts")).to_contain_text("labelled <b>$tumor$")
        assert page.locator("script").count() == 2


def test_the_grid_sorts_and_filters(browser, searched):
    results = searched.results
    with opened(browser, searched.folder) as page:
        table = page.locator("[data-table=results]")
        assert column(page, "results", 0)[0] == searched.summary["selected"]
        titles = table.locator("th button").all_text_contents()
        test_ap = len(titles) - 1 - titles[::-1].index("Map AP")
        rising = [f"{value:.3f}" for value in sorted(results["test_ap"])]
        for expected in (rising[::-1], rising):
            table.locator("th button").nth(test_ap).click()
            assert column(page, "results", test_ap) == expected
        table.get_by_role("button", name="k", exact=True).click()
        assert column(page, "results", titles.index("k")) == ["4"] * 4 + ["10"] * 4

        table.get_by_label("k", exact=True).select_option("k: 10")
        table.get_by_label("Filter").fill("LINEAR")
        wanted = results.query("k == 10 and importance == 'linear'")["method"]
        assert sorted(column(page, "results", 0)) == sorted(wanted)
        expect(table.locator("output")).to_have_text("2 of 8 methods")
        table.get_by_label("All columns").check()
        assert "Dice" in table.locator("th button").all_text_contents()


def test_every_control_changes_the_picture(browser, searched):
    with opened(browser, searched.folder) as page:
        page.locator("#list button", has_text="<script>").click()
        expect(page.locator("#name")).to_contain_text("<script>")
        scores = searched.maps(slide_id=HOSTILE["s07"])["score"].to_numpy(np.float64)
        above = (scores > searched.summary["tile_threshold"]).sum()
        expect(page.locator("#marked")).to_contain_text(
            f"threshold: {above} of {len(scores)} tiles"
        )
        seen = [canvas(page)]
        for act in (
            lambda: page.fill("#opacity", "90"),
            lambda: page.fill("#threshold", "90"),
            lambda: page.check("#only-above"),
            lambda: page.click("#reset"),
            lambda: page.uncheck("#show-outline"),
            lambda: page.uncheck("#show-thumbnail"),
            lambda: page.check("#show-sprite"),
            lambda: page.select_option("#motif", index=1),
            lambda: page.uncheck("#beside"),
            lambda: page.click("#zoom-in"),
            lambda: page.press("#canvas", "ArrowLeft"),
            lambda: page.drag_and_drop("#canvas", "#canvas", target_position={"x": 90, "y": 90}),
            lambda: page.dblclick("#canvas", position={"x": 200, "y": 200}),
        ):
            act()
            seen.append(canvas(page))
            assert (seen[-1] != seen[-2]).any(), len(seen)
        page.click("#next")
        expect(page.locator("#name")).not_to_contain_text("<script>")
        example = page.locator(".motif button[data-slide='=1+1']").first
        example.click()
        expect(page.locator("#name")).to_contain_text("=1+1")
        expect(page.locator("#canvas")).to_be_in_viewport()
        page.hover("#canvas")
        motif = example.locator("xpath=ancestor::div[@class='motif']//b").text_content().lower()
        expect(page.locator("#probe")).to_contain_text(f"{motif} ")


def test_layers_sit_on_the_slide_at_its_far_corner(browser, tmp_path):
    """Neither side is a whole number of tiles, or of the thumbnail's pixels."""
    width, height, size = 6011, 1303, 97
    grid = lattice(np.ones((height // size, width // size)), size, mpp=0.5)
    corner = (grid.x[-1], grid.y[-1], grid.x[-1] + size, grid.y[-1] + size)
    image = np.full((height, width, 3), 255, np.uint8)
    image[corner[1] : corner[3], corner[0] : corner[2]] = 0
    write_tiff(tmp_path / "a.tif", [image])
    scores = np.append(np.zeros(len(grid) - 1), 5)
    slide = Slide("a", grid, scores, "tumor", shapely.box(*corner), tmp_path / "a.tif")
    with opened(browser, report(write_run(tmp_path, [slide]))) as page:
        page.check("#only-above")
        page.uncheck("#beside")
        page.fill("#opacity", "100")
        for tolerance in (1, 1.5):
            page.uncheck("#show-map")
            page.uncheck("#show-outline")
            bare = canvas(page)
            tissue = box_of(bare.max(axis=2) < 128)
            page.check("#show-map")
            mapped = box_of((canvas(page) != bare).any(axis=2))
            assert np.abs(mapped - tissue).max() <= tolerance
            page.check("#show-outline")
            page.uncheck("#show-map")
            outlined = box_of(np.abs(canvas(page) - bare).max(axis=2) > 100)
            assert np.abs(outlined - tissue).max() <= tolerance + 1
            page.locator("#peaks button").first.click()
            page.locator("#canvas").scroll_into_view_if_needed()
        assert tissue[2] - tissue[0] > 30


def test_a_slide_that_cannot_be_read_now_is_shown_without_pixels(browser, tmp_path):
    slides = cohort(4)
    (tmp_path / "broken.tif").write_bytes(b"II*\0 no more")
    write_tiff(tmp_path / "other.tif", [np.zeros((300, 300, 3), np.uint8)])
    for slide, name in zip(slides, ("broken.tif", "gone.tif", "other.tif"), strict=False):
        slide.path = tmp_path / name
    with opened(browser, report(write_run(tmp_path, slides))) as page:
        expect(page.locator("#slides .lead")).to_contain_text("3 slides could not be read")
        expect(page.locator("#list button")).to_have_count(4)


def test_baselines_sites_and_what_was_left_out(browser, tmp_path):
    slides = cohort(4)
    run = write_run(tmp_path, slides, synthetic=True)
    metrics = run.summary["metrics"]
    write_maps(run.folder, "rival", [(s.slide_id, s.grid, s.scores / 100) for s in slides])
    write_results(run.folder, [run.chosen, run.chosen | {"method": "rival", "kind": "attention"}])
    run.summary.update(
        baselines={"rival": {"metrics": metrics | {"test_ap": 0.125}, "intervals": {}}},
        best_baseline="rival",
        difference_from_best_baseline={"test_ap": {"difference": 0.2, "low": -0.1, "high": 0.4}},
        by_site={"Leeds": {"slides": 4, "metrics": metrics}},
        by_patient={"patients": 3, "test_slide_auroc": 0.5},
        left_out=[{"slide_id": "<i>", "reason": "no tissue was found"}],
    )
    with opened(browser, report(run)) as page:
        expect(page.locator(".banner")).to_contain_text("These slides are synthetic")
        expect(page.locator("#summary tr").last).to_contain_text(re.compile(r"rival\s*0.125"))
        expect(page.locator(".gap")).to_contain_text("(−0.100 to 0.400), which could be chance")
        expect(page.locator(".left-out")).to_have_text("<i>no tissue was found")
        expect(page.locator(".left-out")).to_be_in_viewport(ratio=1)
        groups = page.locator("#calls .compared th[scope=row]")
        expect(groups).to_have_text(["Leeds (4 slides)", "By patient (3 patients)"])
        expect(page.locator("#low")).to_contain_text("−")
        page.select_option("#method", "rival")
        expect(page.locator("#low")).to_have_text("0")
        expect(page.locator("#marked")).to_have_text("No threshold is set")


def test_predictions_without_labels_have_no_metrics(browser, tmp_path):
    slides = [replace(slide, label=None, lesion=None) for slide in cohort(4, mpp=None)]
    with opened(browser, report(write_run(tmp_path, slides, None, metrics={}))) as page:
        assert sections(page) == ["summary", "slides", "settings"]
        expect(page.locator("h1")).to_have_text("Predictions for 4 slides")
        highest = max(slides, key=lambda slide: slide.scores.max())
        expect(page.locator("#name")).to_have_text(highest.slide_id)
        expect(page.locator("#ruler")).to_contain_text("px")


def test_cross_validated_bags_of_three_classes(browser, tmp_path):
    run = write_run(tmp_path, cohort(2), job="train-mil", unit="bags", positive=None, features={})
    for path in (run.folder / "slides.parquet", *run.folder.glob("maps/*")):
        path.unlink()
    run.summary.update(classes=list("abc"), metrics={"test_slide_accuracy": 0.5}, intervals={})
    calls = [
        {"method": "model", "slide_id": str(bag), "score": 0.5, "label": label}
        | {"predicted": predicted, "fold": bag % 2, "repeat": repeat}
        for repeat in (0, 1)
        for bag, (label, predicted) in enumerate(("aa", "ab", "bb", "cb"))
    ]
    write_predictions(run.folder, calls)
    rows = [
        {"method": name, "kind": "mil", "atoms": atoms, "test_slide_accuracy": 0.5}
        for name, atoms in (("model", 8), ("wide", 16))
    ]
    write_results(run.folder, rows)
    history = [{"method": "model", "epoch": epoch, "train_loss": 1 / epoch} for epoch in (1, 2)]
    write_table(run.folder / "history.parquet", pa.Table.from_pylist(history))
    with opened(browser, report(run)) as page:
        assert sections(page) == ["summary", "calls", "methods", "training", "settings"]
        titles = page.locator("figure h3").all_text_contents()
        assert titles == ["Labels and calls", "What each setting does", "Learning curves"]
        counts = page.locator(".confusion td").all_text_contents()[1:]
        assert counts == list("220020020")


def test_embed_has_a_contact_sheet_and_a_failed_report_loses_nothing(
    browser, tmp_path, tiny_features, monkeypatch
):
    manifest = write_rows(tmp_path / "manifest.csv", read_rows(tiny_features)[:3])
    job = EmbedJob(manifest=manifest, out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(reporting, "render", lambda *_: 1 / 0)
        with pytest.raises(RaysodError, match="results are saved"):
            embed(job)
    assert (job.folder / "summary.json").exists()
    page_file = embed(job).folder / "report.html"
    written = page_file.stat().st_mtime_ns
    embed(job)
    assert page_file.stat().st_mtime_ns == written
    with opened(browser, job.folder) as page:
        assert sections(page) == ["summary", "slides", "settings"]
        expect(page.locator(".sheet #list button")).to_have_count(3)
        tiles = list(map(int, column(page, "slides", 2)))
        assert tiles == sorted(tiles)


def test_a_job_exports_when_it_is_asked_to(searched):
    lines = (searched.folder / "lesions.csv").read_text().splitlines()
    assert any(line.startswith(HOSTILE["s07"]) for line in lines)
    assert len(list(searched.folder.glob("lesions/*.geojson"))) == 6
