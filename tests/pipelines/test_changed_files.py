"""A store notices every change to a slide's content, and only delete-embeddings deletes from it."""

import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import raysod
from raysod import files
from raysod.cli.main import app
from raysod.errors import InputError
from raysod.pipelines.session import Session
from raysod.storage.locks import locked_now
from raysod.storage.paths import as_path
from tests.pipelines.cohorts import write_features, write_rows

pytestmark = pytest.mark.usefixtures("ray_session")

COORDINATES = np.array([[0, 0], [100, 0]])


def import_features(lab):
    return raysod.submit("embed", manifest=lab / "m.csv", out=lab / "out", report=False)


def rewrite_keeping_size_and_time(path, write):
    before = path.stat()
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


@pytest.fixture
def lab(tmp_path):
    for value, name in enumerate("ab"):
        write_features(tmp_path / f"{name}.h5", np.full((2, 4), value), COORDINATES)
    write_rows(tmp_path / "m.csv", [{"features": "a.h5"}, {"features": "b.h5"}])
    return tmp_path


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_noticed(lab):
    import_features(lab)
    path = lab / "a.h5"
    rewrite_keeping_size_and_time(path, lambda: write_features(path, np.ones((2, 4)), COORDINATES))
    with pytest.raises(InputError, match=r"a\.h5 is not what the store.*its contents"):
        import_features(lab)


def test_an_edit_between_the_sampled_blocks_of_a_large_file_is_noticed(lab):
    os.truncate(path := lab / "a.h5", 257 << 20)
    import_features(lab)
    fingerprint = files.fingerprint(path)

    def edit_byte():
        with path.open("r+b") as file:
            file.seek(500_000)
            file.write(b"x")

    rewrite_keeping_size_and_time(path, edit_byte)
    assert files.fingerprint(path) == fingerprint
    with pytest.raises(InputError, match=r"a\.h5 is not what the store.*its contents"):
        import_features(lab)


def test_a_copied_cohort_is_hashed_once_and_not_imported_again(lab, tmp_path_factory, monkeypatch):
    import_features(lab)
    copy = shutil.copytree(lab, tmp_path_factory.mktemp("copy") / "lab")
    times = {path: path.stat().st_mtime_ns for path in copy.glob("out/embeddings/*/*.parquet")}
    import_features(copy)
    assert {path: path.stat().st_mtime_ns for path in times} == times
    monkeypatch.delattr(Session, "start_ray")
    assert import_features(copy).summary["slides"] == {"all": 2}


def test_a_replaced_object_has_another_version(s3):
    path, versions = as_path("s3://lab/versions/a.h5"), set()
    for content in (b"first", b"other"):
        path.write_bytes(content)
        versions.add(files.stat_files([path]))
    assert len(versions) == 2


def test_delete_embeddings_deletes_one_encoder_and_only_what_raysod_wrote(lab):
    import_features(lab)
    store = lab / "out/embeddings"
    shutil.copytree(store / "features", store / "other")
    (store / "features/notes.txt").write_text("mine")
    (store / "features/clinical.parquet").write_text("mine")
    command = ["delete-embeddings", "--store", str(store), "--encoder"]

    for words, message in [
        (["feature"], "did you mean 'features'"),
        ([".."], "has no encoder"),
        (["features", "--slide", "a", "--slide", "c"], "has no slide 'c'"),
    ]:
        assert message in str(CliRunner().invoke(app, command + words).exception)
    with locked_now(store / "features/.lock"):
        assert "running job" in str(CliRunner().invoke(app, [*command, "features"]).exception)

    assert "of 2 slides" in CliRunner().invoke(app, [*command, "features"]).output
    remaining = {path.name for path in (store / "features").glob("[!.]*")}
    assert remaining == {"notes.txt", "clinical.parquet"}
    assert len(list(store.glob("other/*.parquet"))) == 2
