"""Slides that a fit has seen are known by content and by patient, and labels are what they say."""

import shutil

import pytest

import raysod
from raysod.config.jobs import AnyJob, GridSearchJob
from raysod.config.mil_jobs import TrainMilJob
from raysod.errors import InputError
from raysod.pipelines.check import check
from raysod.store.export import export_trident
from tests.encoders.cohorts import small_training
from tests.pipelines.cohorts import read_rows, write_rows
from tests.pipelines.training import in_this_process

pytestmark = pytest.mark.usefixtures("ray_session")

QUIET = {"report": False, "evaluation": {"resamples": 20}}
GRID = {"k": 4, "r": 0, "alpha": 1, "tau": 0}


def run_predict(model, rows, directory, name="predict"):
    manifest = write_rows(directory / f"{name}.csv", rows)
    paths = {"manifest": manifest, "out": directory / name}
    return raysod.submit("predict", model=model, exports=None, **paths, **QUIET)


def check_rows(rows, directory, job_class=AnyJob, **settings):
    manifest = write_rows(directory / "m.csv", rows)
    return check(job_class(manifest=manifest, out=directory / "out", **settings)).problems


@pytest.fixture(scope="module")
def model(ray_session, tiny_features, tmp_path_factory):
    """Tumor against normal and polyp. Only the first slide has a patient id."""
    directory, rows = tmp_path_factory.mktemp("model"), read_rows(tiny_features)
    rows[0]["patient"], rows[2]["label"] = "Case-A", "polyp"
    paths = {"manifest": write_rows(directory / "m.csv", rows), "out": directory}
    with in_this_process():
        return raysod.submit("grid-search", positive="tumor", grid=GRID, **paths, **QUIET).folder


@pytest.fixture(scope="module")
def encoder_run(ray_session, tiny_slides, tmp_path_factory):
    """An output directory with a trained `vit` and its embeddings."""
    out = tmp_path_factory.mktemp("encoder")
    settings = {"encoders": "vit", "tiling": {"tile_px": 64}, "training": small_training()}
    with in_this_process():
        raysod.submit("embed", manifest=tiny_slides, out=out, report=False, **settings)
    return out


def swap_splits(rows):
    swapped = {"train": "test", "test": "train", "val": "val"}
    return [row | {"split": swapped[row["split"]]} for row in rows]


def test_seen_slides_are_found_by_content_and_patient_and_not_by_name(
    model, tiny_features, tmp_path
):
    rows = [row | {"split": ""} for row in read_rows(tiny_features)]
    new_rows = [
        rows[6] | {"slide_id": "same patient", "patient": "CASE-a"},
        rows[7] | {"slide_id": "s01"},
        rows[3] | {"slide_id": "same content", "patient": "new id"},
        rows[15] | {"slide_id": "sibling of a seen slide", "patient": "new id"},
        rows[14] | {"slide_id": "named after its patient", "patient": "S08"},
    ]
    seen = run_predict(model, new_rows, tmp_path).summary["seen_slides"]
    assert seen == sorted(row["slide_id"] for row in new_rows if row["slide_id"] != "s01")


def test_a_one_against_the_rest_model_accepts_only_its_labels(model, tiny_features, tmp_path):
    rows = [row for row in read_rows(tiny_features) if row["split"] == "test"][:4]
    for row, label in zip(rows, ["Polyp", "TUMOR", "not tumor", "tumour"], strict=True):
        row["label"] = label
    with pytest.raises(InputError, match=r"row 5: the model knows .*not 'tumour'"):
        run_predict(model, rows, tmp_path)
    labels = run_predict(model, rows[:3], tmp_path).predictions["label"]
    assert labels.tolist() == ["polyp", "tumor", "not tumor"]


def test_a_negative_slide_with_a_lesion_is_refused(model, tiny_features, tmp_path):
    rows = read_rows(tiny_features)
    rows[0]["annotation"] = rows[1]["annotation"]
    (problem,) = check_rows(rows, tmp_path)
    assert "row 2: 's00' is labelled 'normal', but" in problem and "s01.xml" in problem
    assert check_rows(
        [*rows[:2], rows[2] | {"label": "polyp", "split": ""}, *rows[3:]],
        tmp_path,
        TrainMilJob,
        folds=2,
    ) == [problem]
    with pytest.raises(InputError, match="'s00' is labelled 'normal', but"):
        run_predict(model, rows[:2], tmp_path)

    rows = [row | {"label": {"normal": "A", "tumor": "B"}[row["label"]]} for row in rows]
    assert "'s00' is labelled 'A', but" in check_rows(rows, tmp_path, positive="B")[0]
    subtypes = [row | {"annotation": rows[1]["annotation"]} for row in rows]
    assert check_rows(subtypes, tmp_path, positive="B") == []


def test_copies_in_two_splits_are_found_before_anything_is_stored(tiny_features, tmp_path):
    rows = read_rows(tiny_features)
    copy = shutil.copy(rows[0]["features"], tmp_path / "copy.h5")
    rows.append(rows[0] | {"slide_id": "copy", "features": copy, "split": "test"})
    (problem,) = check_rows(rows, tmp_path)
    assert "'copy' (test) and 's00' (train) are copies" in problem
    with pytest.raises(InputError, match="are copies"):
        raysod.submit("localize", manifest=tmp_path / "m.csv", out=tmp_path / "out")
    assert not (tmp_path / "out/embeddings").exists()


def test_check_finds_test_slides_that_the_encoder_was_trained_on(
    encoder_run, tiny_slides, tmp_path
):
    rows = [row | {"patient": ""} for row in swap_splits(read_rows(tiny_slides))]
    settings = {"encoders": str(encoder_run / "encoders/vit"), "tiling": {"tile_px": 64}}
    problems = check_rows(rows, tmp_path, GridSearchJob, **settings)
    expected = sorted(row["slide_id"] for row in rows if row["split"] == "test")
    assert [problem.split("'")[3] for problem in problems] == expected


def test_exported_embeddings_keep_the_training_slides_of_their_encoder(
    encoder_run, tiny_slides, tmp_path
):
    export_trident(encoder_run / "embeddings/vit", tmp_path / "h5")
    rows = [
        {"features": tmp_path / f"h5/{row['slide_id']}.h5", "slide_id": f"renamed-{index:02d}"}
        | {key: row[key] for key in ("label", "split")}
        for index, row in enumerate(read_rows(tiny_slides))
    ]
    training_count = sum(row["split"] == "train" for row in rows)
    assert check_rows(rows, tmp_path) == []
    assert len(check_rows(swap_splits(rows), tmp_path)) == training_count
    assert len(check_rows(rows, tmp_path, TrainMilJob, folds=2)) == training_count

    # The store keeps the record once the files are imported, and exports it again.
    raysod.submit("embed", manifest=tmp_path / "m.csv", out=tmp_path / "out", report=False)
    assert len(check_rows(swap_splits(rows), tmp_path)) == training_count
    export_trident(tmp_path / "out/embeddings/features", tmp_path / "again")
    rows = [row | {"features": tmp_path / f"again/{row['slide_id']}.h5"} for row in rows]
    (tmp_path / "fresh").mkdir()
    assert len(check_rows(swap_splits(rows), tmp_path / "fresh")) == training_count
