import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raysod.cohort import read_manifest
from raysod.config.jobs import EmbedJob
from raysod.config.loading import load_job
from raysod.errors import InputError
from raysod.files import atomic, fingerprint, write_bytes
from raysod.storage import locks
from raysod.storage.cache import copied
from raysod.storage.locks import Busy, locked, locked_now
from raysod.storage.paths import as_path, reach, remove
from tests.cluster.nodes import free_port


@pytest.mark.parametrize(
    ("text", "base", "expected"),
    [
        ("S3://lab/a//b/", None, "s3://lab/a/b"),
        ("../x y#1?.svs", "gs://lab/a/b", "gs://lab/a/x y#1?.svs"),
        ("x.svs", "s3://lab", "s3://lab/x.svs"),
        ("/mnt/x.svs", "s3://lab/a", "/mnt/x.svs"),
        ("s3://other/x.svs", "/data", "s3://other/x.svs"),
    ],
)
def test_addresses_and_paths_join_as_a_manifest_means_them(text, base, expected):
    path = as_path(text, base and as_path(base))
    assert str(path) == str(pickle.loads(pickle.dumps(path))) == expected


@pytest.mark.parametrize("out", ["ftp://lab/run", Path("s3://lab/run"), "s3://", "s3://lab/run*"])
def test_what_only_looks_like_an_address_is_refused_and_makes_no_folder(out):
    with pytest.raises(InputError, match="out: "):
        load_job(EmbedJob, settings={"out": out})


def test_a_missing_bucket_and_a_dead_server_are_named(s3, monkeypatch):
    reach(as_path("s3://lab/not/there/yet"))
    with pytest.raises(InputError, match="no bucket 'nowhere'"):
        reach(as_path("s3://nowhere/run"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match="s3://lab/run: cannot be reached"):
        reach(as_path("s3://lab/run"))


def test_a_write_that_fails_leaves_the_old_object_and_remove_spares_namesakes(s3, tmp_path):
    folder = as_path("s3://lab/atomic")
    for name in ("work/a", "work/b/c", "work-too"):
        write_bytes(folder / name, b"old")
    with pytest.raises(KeyError), atomic(folder / "work-too") as scratch:
        scratch.write_bytes(b"half")
        raise KeyError
    remove(folder / "work")
    s3.download(str(folder), tmp_path / "copy")
    assert [(p.name, p.read_bytes()) for p in tmp_path.glob("copy/*")] == [("work-too", b"old")]
    assert fingerprint(folder / "work-too") == fingerprint(tmp_path / "copy" / "work-too")


def test_a_lease_admits_one_at_a_time_though_requests_fail(s3):
    lock, inside, most = as_path("s3://lab/locks/.lock"), [], []
    s3.failing = 0.05

    def enter(name):
        with locked(lock):
            inside.append(name)
            time.sleep(0.05)
            most.append(len(inside))
            inside.remove(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter, range(4)))
    assert most == [1] * 4 and not lock.exists()


def test_a_lease_is_kept_alive_by_its_holder_and_taken_over_from_a_dead_one(s3, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 2)
    living, dead = as_path("s3://lab/living/.lock"), as_path("s3://lab/dead/.lock")
    write_bytes(dead, b"a process that was killed")
    with pytest.raises(Busy), locked_now(dead):
        pass
    with locked_now(living):
        time.sleep(2.5)
        with pytest.raises(Busy), locked_now(living):
            pass
    with locked_now(dead), pytest.raises(Busy), locked_now(dead):
        pass


def test_the_cache_fetches_once_stays_in_bounds_and_spares_what_is_in_use(
    s3, monkeypatch, tmp_path
):
    monkeypatch.setenv("RAYSOD_CACHE_GB", "2.5e-6")
    folder = as_path("s3://lab/cached")
    for name in "abcd":
        write_bytes(folder / name, name.encode() * 1000)

    def read(name):
        with copied(folder, [folder / name]) as here:
            return (here / name).read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, "aaaa")) == {b"a" * 1000}
    assert s3.sent("/a") == 1000
    with copied(folder, [folder / "a"]):
        list(map(read, "bcd"))
        assert sorted(path.name for path in tmp_path.glob("cache/*/*/files/*")) == ["a", "d"]
    write_bytes(folder / "d", b"e" * 1000)
    assert read("d") == b"e" * 1000


def test_a_manifest_and_a_folder_in_a_bucket_read_as_on_disk(s3, tiny_slides):
    root = s3.upload(tiny_slides.parent, "s3://lab/listed")
    for ours, theirs in [(f"{root}/manifest.csv", tiny_slides), (root, tiny_slides.parent)]:
        there, here = read_manifest(ours), read_manifest(theirs)
        assert not there.problems and len(there.entries) == 12
        assert [(e.slide_id, e.label, str(e.slide)) for e in there.entries] == [
            (e.slide_id, e.label, str(e.slide).replace(str(tiny_slides.parent), root))
            for e in here.entries
        ]
    write_bytes(as_path(f"{root}/gone.csv"), b"slide\nmissing.svs\n")
    (problem,) = read_manifest(f"{root}/gone.csv").problems
    assert f"{root}/missing.svs does not exist" in problem
