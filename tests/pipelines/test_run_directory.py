"""A run deletes only its own results, trusts nothing that is damaged, and survives a move."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import raysod
from raysod.errors import InputError
from raysod.pipelines import localize
from tests.pipelines.cohorts import read_rows, write_rows

pytestmark = pytest.mark.usefixtures("ray_session", "short_localize")

SETTINGS = {"report": False, "evaluation": {"resamples": 20}, "exports": {"png": False}}


def run_localize(lab, **changes):
    paths = {"manifest": lab / "cohort.csv", "out": lab / "out"}
    return raysod.submit("localize", **paths | SETTINGS | changes)


def run_predict(lab, **changes):
    paths = {"manifest": lab / "cohort.csv", "out": lab / "out", "model": lab / "out/localize"}
    return raysod.submit("predict", **paths | SETTINGS | changes)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != "ray.log")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def flip_label(manifest):
    rows = read_rows(manifest)
    rows[0]["label"] = "tumor"
    write_rows(manifest, rows)


@pytest.fixture(scope="module")
def original_lab(ray_session, short_localize, tiny_features, tmp_path_factory):
    lab = tmp_path_factory.mktemp("lab")
    write_rows(lab / "cohort.csv", read_rows(tiny_features)[:16])
    run_localize(lab)
    return lab


@pytest.fixture
def lab(original_lab, tmp_path):
    """A copy of a manifest and of `out`, which holds a finished localize run."""
    return shutil.copytree(original_lab, tmp_path / "lab")


@pytest.fixture
def forbid_fitting(monkeypatch):
    monkeypatch.delattr(localize, "learn")


def test_overwrite_refuses_to_delete_the_model_that_it_is_given(lab):
    before = read_files(lab)
    for model in ("out/localize", "out/localize/model"):
        with pytest.raises(InputError, match="model is an input of this job"):
            run_predict(lab, model=lab / model, name="localize", overwrite=True)
    assert read_files(lab) == before


def test_an_exported_lesion_that_the_manifest_uses_is_not_replaced(lab):
    rows = read_rows(lab / "cohort.csv")
    rows[7]["annotation"] = lab / "out/localize/lesions/s07.geojson"
    write_rows(lab / "cohort.csv", rows)
    with pytest.raises(InputError, match=r"s07\.geojson is an input of this job"):
        run_localize(lab, overwrite=True)
    assert rows[7]["annotation"].exists()


@pytest.mark.parametrize("overwrite", [True, False], ids=["overwrite", "changed label"])
def test_user_files_and_a_store_inside_the_run_directory_stay(lab, overwrite):
    directory = lab / "out/localize"
    store = (lab / "out/embeddings").rename(directory / "store")
    names = ["notes.txt", "patients.csv", "model/card.md", "lesions/drawn.geojson", "work/plan.txt"]
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(name)
    embeddings = {path: path.read_bytes() for path in store.rglob("*.parquet")}
    flip_label(lab / "cohort.csv")
    run_localize(lab, store=store, overwrite=overwrite)
    assert [(directory / name).read_text() for name in names] == names
    assert {path: path.read_bytes() for path in store.rglob("*.parquet")} == embeddings
    assert (directory / "earlier/1/summary.json").exists() != overwrite
    if not overwrite:
        assert np.isfinite(raysod.open_result(directory / "earlier/1").maps()["score"]).all()


def test_overwrite_archives_an_edited_result_and_deletes_the_others(lab):
    directory = lab / "out/localize"
    (directory / "lesions/s07.geojson").write_text("corrected in QuPath")
    run_localize(lab, overwrite=True, exports=None)
    assert read_files(directory / "earlier") == {"1/lesions/s07.geojson": b"corrected in QuPath"}
    assert not (directory / "lesions").exists() and not (directory / "lesions.csv").exists()


def test_a_user_file_with_the_name_of_a_result_is_not_replaced(lab, forbid_fitting):
    (report := lab / "out/localize/report.html").write_text("my page")
    with pytest.raises(InputError, match=r"report\.html is in the way"):
        run_localize(lab, report=True)
    assert report.read_text() == "my page"


def test_an_interrupted_overwrite_resumes(lab, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(localize, "write_outputs", interrupt)
        run_localize(lab, seed=1, overwrite=True)
    monkeypatch.delattr(localize, "learn")
    assert run_localize(lab, seed=1, overwrite=True).summary["settings"]["seed"] == 1


def test_a_moved_output_directory_opens_and_resumes(lab, tmp_path, forbid_fitting):
    expected = run_localize(lab, report=True).heatmap("s07")
    predictions = run_predict(lab).predictions
    (tmp_path / "deeper/still").mkdir(parents=True)
    out = (lab / "out").rename(tmp_path / "deeper/still/moved")

    for name in ("localize", "predict"):
        np.testing.assert_array_equal(raysod.open_result(out / name).heatmap("s07"), expected)
    assert raysod.open_result(out / "predict").plot_slide("s07").axes
    report = (out / "localize/report.html").read_bytes()
    np.testing.assert_array_equal(run_localize(lab, out=out, report=True).heatmap("s07"), expected)
    assert (out / "localize/report.html").read_bytes() == report
    again = run_predict(lab, out=out, model=out / "localize")
    pd.testing.assert_frame_equal(again.predictions, predictions)
    assert not list(out.glob("*/earlier"))


def test_a_copied_output_directory_uses_its_own_store(lab):
    features = raysod.open_result(lab / "out/localize").summary["features"]["features"]
    assert features["folder"] == str(lab / "out/embeddings/features")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model", shutil.rmtree),
        ("model/model.safetensors", zero_second_half),
        ("summary.json", truncate_file),
    ],
)
def test_the_same_command_rebuilds_a_damaged_result(lab, name, damage):
    directory = lab / "out/localize"
    weights = (directory / "model/model.safetensors").read_bytes()
    damage(directory / name)
    assert "selected" in run_localize(lab).summary
    assert (directory / "model/model.safetensors").read_bytes() == weights
    assert (directory / "earlier/1/predictions.csv").exists()


def test_a_missing_export_is_written_again_without_fitting(lab, forbid_fitting):
    expected = (path := lab / "out/localize/lesions.csv").read_bytes()
    path.unlink()
    run_localize(lab)
    assert path.read_bytes() == expected
    assert not (lab / "out/localize/earlier").exists()


@pytest.mark.parametrize("damage", [truncate_file, zero_second_half])
@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "decision.json"])
def test_predict_refuses_a_damaged_model(lab, name, damage):
    model = shutil.copytree(lab / "out/localize/model", lab / "copy")
    damage(model / name)
    with pytest.raises(InputError, match=rf"copy/{name} is damaged"):
        run_predict(lab, model=model)


@pytest.mark.parametrize("name", ["summary.json", "predictions.parquet"])
def test_a_damaged_result_does_not_open(lab, name):
    zero_second_half(lab / "out/localize" / name)
    with pytest.raises(InputError, match=rf"{name} is damaged"):
        assert raysod.open_result(lab / "out/localize").predictions


@pytest.mark.parametrize("content", ['{"format_version": 1, "sett', "[]", '{"format_version": 1}'])
def test_a_damaged_run_record_is_named(lab, content):
    (lab / "out/localize/run.json").write_text(content)
    with pytest.raises(InputError, match=r"run\.json is damaged.*--overwrite"):
        run_localize(lab)


def test_overwrite_recovers_from_a_damaged_run_record(lab):
    truncate_file(lab / "out/localize/run.json")
    assert "selected" in run_localize(lab, overwrite=True).summary


def test_a_damaged_store_record_is_restored_from_the_embeddings(lab, forbid_fitting):
    expected = (path := lab / "out/embeddings/features/_store.json").read_bytes()
    truncate_file(path)
    run_localize(lab)
    assert path.read_bytes() == expected


def test_damaged_embeddings_are_not_used(lab):
    data = bytearray((path := lab / "out/embeddings/features/s01.parquet").read_bytes())
    data[5000:5400] = bytes(400)
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"s01\.parquet is damaged"):
        run_localize(lab, name="second")


def test_a_setting_that_a_run_predates_counts_as_its_default(lab, forbid_fitting):
    record = json.loads((path := lab / "out/localize/run.json").read_text())
    del record["settings"]["seed"], record["settings"]["evaluation"]["suppression_um"]
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match="seed: null there, 1 now"):
        run_localize(lab, seed=1)
    assert "selected" in run_localize(lab).summary
