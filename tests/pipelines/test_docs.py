"""The manual is true: its tutorial and snippets run, and its other commands and job files load."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import raysod
from raysod.cli import remote
from raysod.cli.main import app
from raysod.config.jobs import GridSearchJob, PredictJob
from raysod.config.loading import load_job
from raysod.k2.search import variants
from raysod.pipelines import catalogue
from raysod.slides.synthetic import write_cohort
from tests.pipelines.cohorts import read_rows, write_rows
from tests.pipelines.training import in_this_process

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = (line for block in blocks(page, "sh", "") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("raysod ")]


@pytest.fixture(scope="module")
def lab(ray_session, short_localize, tmp_path_factory):
    """A folder in which the tutorial's commands have been typed."""
    folder = tmp_path_factory.mktemp("lab")
    rows = read_rows(write_cohort(folder / "data", slides=14, tiles=12))
    write_rows(folder / "cohort.csv", rows[1:-1])
    (folder / "new-slides").mkdir()
    for row in (rows[0], rows[-1]):
        shutil.copy(row["slide"], folder / "new-slides")
    shutil.copy(rows[0]["slide"], folder / "case.svs")
    with pytest.MonkeyPatch.context() as patch, in_this_process():
        patch.chdir(folder)
        for words in commands(ROOT / "docs" / "tutorial.md"):
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, done.output
    return folder


def test_the_tutorial_leaves_what_it_promises(lab):
    for job in ("localize", "grid-search", "train-mil", "predict"):
        assert (lab / "run" / job / "report.html").stat().st_size > 50_000
    assert len((lab / "run/predict/predictions.csv").read_text().splitlines()) == 3
    assert len(list(lab.glob("run/predict/*/synthetic*.*"))) == 4
    assert (lab / "run/predict/lesions.csv").exists()


def test_the_zero_shot_baseline_runs_only_with_prompts(lab, in_process):
    assert raysod.open_result(lab / "run/grid-search").summary["baselines"] == {}
    settings = {"grid": {"k": 4, "r": 0, "alpha": 1, "tau": 0}, "prompts": ["stroma", "carcinoma"]}
    paths = {"manifest": lab / "cohort.csv", "out": lab / "run", "name": "prompted"}
    result = raysod.submit("grid-search", report=False, **paths, **settings)
    assert list(result.summary["baselines"]) == ["clip-probability"]
    for name in ("camelyon16-k2.yaml", "mosaic-k2.yaml"):
        job = load_job(GridSearchJob, ROOT / "jobs" / name, {"manifest": "cohort.csv"})
        assert job.prompts == ("normal lymph node", "lymph node metastasis")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_snippets_run(page, lab, monkeypatch, tmp_path):
    monkeypatch.chdir(lab)
    arrays = list(np.random.default_rng(0).normal(size=(6, 20, 8)))
    # What the snippets say that their reader brings.
    names = {"tiles": np.zeros((2, 64, 64, 3), np.uint8), "folder": tmp_path, "arrays": arrays}
    names |= {"labels": [0, 1] * 3, "train_rows": [0, 1, 2, 3], "val_rows": [4, 5]}
    names["new_array"] = arrays[0]
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page.name, "exec"), names)


class Loaded(Exception):
    pass


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_job_files_are_valid_and_links_lead_somewhere(page, monkeypatch, tmp_path):
    def stop(job, *where, **how):
        raise Loaded

    monkeypatch.setattr(catalogue, "run_job", stop)
    monkeypatch.setattr(remote, "send", stop)
    monkeypatch.chdir(ROOT)
    for words in commands(page):
        if words[0] == "submit":
            assert isinstance(CliRunner().invoke(app, words).exception, Loaded), words
    for text in blocks(page, "yaml"):
        (tmp_path / "job.yaml").write_text(text)
        kind = catalogue.job_class(yaml.safe_load(text).get("job", "grid-search"))
        load_job(kind, tmp_path / "job.yaml", {"manifest": "cohort.csv"})
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_papers_job_is_1300_configurations_and_every_key_is_in_the_reference():
    job = load_job(GridSearchJob, ROOT / "jobs" / "camelyon16-k2.yaml", {"manifest": "cohort.csv"})
    assert len(job.encoders) * len(job.grid.k) * len(job.grid.r) * len(variants(job.grid)) == 1300
    reference = (ROOT / "docs" / "jobs.md").read_text(encoding="utf-8")
    for key in GridSearchJob.model_fields | PredictJob.model_fields:
        assert f"| `{key}" in reference, key
