import errno
import os
import shutil
import signal

import numpy as np
import openslide
import pyarrow.dataset as ds
import pytest
import torch
from PIL import Image, ImageCms

import raysod
from raysod.cohort import read_manifest
from raysod.config.jobs import EmbedJob
from raysod.errors import InputError
from raysod.pipelines import pool
from raysod.pipelines.capacity import Node
from raysod.pipelines.check import check
from raysod.pipelines.embed import embed
from raysod.pipelines.embedder import Embedder
from raysod.pipelines.part_reader import Reader
from raysod.pipelines.pool import Pool
from raysod.pipelines.run import open_run
from raysod.pipelines.session import Session
from raysod.slides.synthetic import write_cohort
from raysod.store.export import export_trident
from raysod.store.features import FeatureSet
from raysod.store.staging import Staging
from tests.pipelines.cohorts import read_rows, write_features, write_rows
from tests.pipelines.factories import colours
from tests.pipelines.training import in_this_process
from tests.slides.writers import damage_tile, write_tiff

pytestmark = pytest.mark.usefixtures("ray_session")

COLOURS = "tests.pipelines.factories:colours"


def job(manifest, out, **changes):
    usual = {"encoders": [COLOURS], "tiling": {"tile_px": 64}, "precision": "fp32"}
    return EmbedJob(manifest=manifest, out=out, report=False, **usual | changes)


def stored(out, name="colours"):
    table = ds.dataset(out / "embeddings" / name).to_table()
    return table.to_pandas().sort_values(["slide_id", "y", "x"], ignore_index=True)


def stamps(out):
    return {p: p.stat().st_mtime_ns for p in out.glob("embeddings/*/*.parquet")}


@pytest.fixture(scope="module")
def embedded(ray_session, tiny_slides, tmp_path_factory):
    out = tmp_path_factory.mktemp("embedded")
    embed(job(tiny_slides, out))
    return out


@pytest.fixture
def out(embedded, tmp_path):
    """A copy of a finished run, to be changed."""
    return shutil.copytree(embedded, tmp_path / "out")


def test_the_store_is_a_plain_dataset_of_what_the_model_gives_for_openslides_tiles(
    embedded, tiny_slides
):
    table, row = stored(embedded), read_rows(tiny_slides)[5]
    assert table["slide_id"].nunique() == 12
    tiles = table[table["slide_id"] == row["slide_id"]]
    slide = openslide.OpenSlide(row["slide"])
    corners = zip(tiles["x"], tiles["y"], strict=True)
    pixels = np.stack([slide.read_region(xy, 0, (64, 64)).convert("RGB") for xy in corners])
    expected = colours()(torch.tensor(pixels).permute(0, 3, 1, 2) / 255).detach()
    np.testing.assert_allclose(np.stack(tiles["embedding"]), expected, atol=1e-5)


def test_a_rerun_with_nothing_to_do_does_not_start_ray(out, tiny_slides, monkeypatch):
    before = stamps(out)
    monkeypatch.delattr(Session, "start_ray")
    assert embed(job(tiny_slides, out)).summary["slides"] == {"all": 12}
    assert stamps(out) == before


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"tiling": {"tile_px": 32}}, "tiling.tile_px: 64 there, 32 now"),
        (
            {"tiling": {"tile_px": 64, "mpp": 1}, "overwrite": True},
            "tiling.mpp: 0.5 there, 1.0 now",
        ),
        ({"encoders": [{"source": COLOURS, "arguments": {"width": 8}}]}, "encoder.weights"),
    ],
)
def test_a_store_made_another_way_is_refused_and_untouched(out, tiny_slides, changes, difference):
    before = stamps(out)
    with pytest.raises(InputError, match=difference):
        embed(job(tiny_slides, out, name="second", **changes))
    assert stamps(out) == before


def test_another_alias_takes_another_tiling(out, tiny_slides, in_process):
    before = stamps(out)
    settings = {"encoders": [f"other={COLOURS}"], "tiling": {"tile_px": 64, "mpp": 1}}
    embed(job(tiny_slides, out, name="second", **settings))
    assert stamps(out).items() > before.items()
    assert len(stored(out, "other")) < len(stored(out))


def test_a_store_keeps_its_precision(out, tiny_slides):
    features = FeatureSet(out / "embeddings" / "colours")
    embed(job(tiny_slides, out, name="auto", precision="auto"))
    assert features.record()["precision"] == "fp32"
    features.start(features.record()["recipe"], "bf16")
    before = stamps(out)
    for overwrite in (False, True):
        with pytest.raises(InputError, match='precision: "bf16" there, "fp32" now') as error:
            embed(job(tiny_slides, out, overwrite=overwrite))
        assert "another --store, or another alias" in str(error.value)
        assert "--overwrite" not in str(error.value)
    assert stamps(out) == before


def test_a_set_begun_on_a_gpu_is_extended_in_fp32_by_a_cpu(out, tiny_slides, in_process):
    features, expected = FeatureSet(out / "embeddings" / "colours"), stored(out)
    features.start(features.record()["recipe"], "fp16")
    features.path(expected["slide_id"][0]).unlink()
    embed(job(tiny_slides, out, name="more", precision="auto"))
    np.testing.assert_allclose(
        *(np.stack(t["embedding"]) for t in (stored(out), expected)), atol=1e-6
    )


def test_a_run_does_not_wait_for_itself_when_a_set_was_copied_as_links(
    out, tiny_slides, in_process
):
    sets = out / "embeddings"
    shutil.copytree(sets / "colours", sets / "twin", copy_function=os.link)
    assert (sets / "twin" / ".lock").samefile(sets / "colours" / ".lock")
    min((sets / "twin").glob("*.parquet")).unlink()
    embed(job(tiny_slides, out, name="both", encoders=[COLOURS, f"twin={COLOURS}"]))
    assert len(stored(out, "twin")) == len(stored(out))


def test_a_changed_slide_is_refused_but_a_copied_one_is_not(out, tiny_slides, tmp_path, in_process):
    rows, before = read_rows(tiny_slides), stamps(out)
    rows[0]["slide"] = shutil.copy(rows[0]["slide"], tmp_path / "copy.tif")
    embed(job(write_rows(tmp_path / "m.csv", rows), out))
    assert stamps(out) == before
    shutil.copy(rows[1]["slide"], tmp_path / "copy.tif")
    with pytest.raises(InputError, match=r"row 2: .*copy\.tif is not what the store"):
        embed(job(tmp_path / "m.csv", out))
    assert stamps(out) == before

    with pytest.raises(InputError, match="raysod delete-embeddings"):
        embed(job(tmp_path / "m.csv", out, overwrite=True))
    assert stamps(out) == before
    assert raysod.delete_embeddings(out / "embeddings", "colours", [rows[0]["slide_id"]]) == 1
    embed(job(tmp_path / "m.csv", out))
    features = FeatureSet(out / "embeddings" / "colours")
    np.testing.assert_allclose(*(features.read(row["slide_id"]) for row in rows[:2]), atol=1e-6)
    assert sum(before[path] != stamp for path, stamp in stamps(out).items()) == 1


class CrashingEmbedder(Embedder):
    """Its decoder takes the whole process down on one slide, as OpenSlide's can."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        opened = Reader._slide

        def slide(reader, entry):
            if entry.slide_id == "crashes":
                os.kill(os.getpid(), signal.SIGKILL)
            return opened(reader, entry)

        Reader._slide = slide


def test_bad_slides_are_left_out_by_name_and_tried_again(out, tiny_slides, tmp_path, monkeypatch):
    good = read_rows(tiny_slides)[0]["slide"]
    names = ("new", "crashes", "corrupt", "cut", "glass")
    paths = {name: shutil.copy(good, tmp_path / f"{name}.tif") for name in names}
    paths["cut"].write_bytes(paths["cut"].read_bytes()[:3000])
    write_tiff(paths["glass"], [np.full((512, 512, 3), 243, np.uint8)])
    with openslide.OpenSlide(good) as slide:
        width, height = slide.dimensions
    for index in range(-(-width // 256) * -(-height // 256)):
        damage_tile(paths["corrupt"], index, lambda data: data[:700].ljust(len(data), b"\xff"))
    manifest = write_rows(tmp_path / "m.csv", [{"slide": path} for path in paths.values()])

    with monkeypatch.context() as patch:
        patch.setattr(pool, "Embedder", CrashingEmbedder)
        left_out = embed(job(manifest, out)).left_out
    assert sorted(left_out) == ["corrupt", "crashes", "cut", "glass"]
    assert "crashed the process" in left_out["crashes"]
    assert "tissue" in left_out["glass"]
    assert all(f"{name}.tif" in reason for name, reason in left_out.items())
    assert set(stored(out)["slide_id"]) & set(names) == {"new"}

    shutil.copy(good, paths["cut"])
    with in_this_process():
        assert sorted(embed(job(manifest, out)).left_out) == ["corrupt", "glass"]


def test_a_job_with_no_usable_slide_is_refused(tmp_path):
    (tmp_path / "slides").mkdir()
    (tmp_path / "slides" / "a.svs").write_text("not a slide")
    with pytest.raises(InputError, match=r"a: .*a\.svs"):
        embed(job(tmp_path / "slides", tmp_path / "out"))


class FullDiskEmbedder(Embedder):
    """Has room for the first part of the slide only."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        add = Staging.add

        def add_first(staging, part, table):
            if part:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            add(staging, part, table)

        Staging.add = add_first


def test_a_slide_in_parts_survives_a_full_disk_and_any_pool(tmp_path, monkeypatch, capsys):
    manifest = write_cohort(tmp_path / "cohort", slides=6, tiles=900, tile_px=32)
    manifest = write_rows(tmp_path / "m.csv", read_rows(manifest)[:1])
    settings = {"tiling": {"tile_px": 32}, "encoders": [COLOURS, f"twin={COLOURS}"]}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(pool, "Embedder", FullDiskEmbedder)
        patch.setattr(Pool, "sized", lambda *_: Pool(1, 1, 0))
        embed(job(manifest, tmp_path / "a", **settings))
    assert stamps(tmp_path / "a") == {}
    capsys.readouterr()
    embed(job(manifest, tmp_path / "a", **settings))
    resumed = stored(tmp_path / "a")
    # Both encoders are fed from one read, and the part that was written is not read again.
    read = int(capsys.readouterr().err.split("Embedding: ")[1].split("/")[0].replace(",", ""))
    assert len(resumed) / 3 < read < len(resumed)
    assert not list((tmp_path / "a").glob("embeddings/*/_parts"))

    # As with GPUs, where encoders reserve no core and readers are a stage of their own.
    monkeypatch.setattr(Pool, "sized", lambda *_: Pool(1, 0, 0))
    embed(job(manifest, tmp_path / "b", **settings))
    for other in (stored(tmp_path / "b"), stored(tmp_path / "a", "twin")):
        assert other[["x", "y"]].equals(resumed[["x", "y"]])
        np.testing.assert_allclose(*(np.stack(t["embedding"]) for t in (other, resumed)), atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "parts_", "expected"),
    [
        ([Node(1, 0, 8e9)], 50, Pool(1, 1, 0)),
        ([Node(2, 0, 8e9)], 50, Pool(2, 1, 0)),
        ([Node(2, 0, 8e9)], 1, Pool(1, 2, 0)),
        ([Node(2, 0, 2e9)], 50, Pool(1, 2, 0)),
        ([Node(1, 4, 8e9)], 50, Pool(4, 0, 1)),
        ([Node(0), *[Node(16)] * 5], 500, Pool(80, 1, 0)),
        ([Node(0), Node(16), *[Node(4, 1)] * 100], 30, Pool(30, 0, 1)),
    ],
)
def test_the_pool_fits_the_cores_the_memory_and_the_work(nodes, parts_, expected):
    assert Pool.sized(nodes, parts_, weight_bytes=300e6) == expected


def test_all_problems_are_listed_at_once_and_check_lists_the_same(
    tiny_slides, tmp_path, monkeypatch
):
    rows = [{"slide": path} for path in (read_rows(tiny_slides)[0]["slide"], "gone.svs")]
    bad = job(write_rows(tmp_path / "m.csv", rows), tmp_path / "out", encoders=["./nowhere"])
    # An unusable encoder is reported before any slide is opened.
    monkeypatch.delattr(Session, "start_ray")
    checked = check(bad)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError) as error:
        embed(bad)
    assert list(error.value.problems) == checked.problems
    missing, encoder = checked.problems
    assert "row 3" in missing and "gone.svs" in missing
    assert "nowhere" in encoder


def test_a_slide_without_a_pixel_size_is_left_out_unless_no_cohort_remains(
    tiny_slides, tmp_path, in_process
):
    write_tiff(tmp_path / "bare.tif", [np.zeros((256, 256, 3), np.uint8)], mpp=None)
    rows = [{"slide": path} for path in (read_rows(tiny_slides)[0]["slide"], "bare.tif")]
    partial = job(write_rows(tmp_path / "m.csv", rows), tmp_path / "out")
    result = embed(partial)
    assert result.summary["slides"] == {"all": 1}
    assert "bare.tif" in result.left_out["bare"] and "mpp" in result.left_out["bare"]
    assert check(partial).left_out == result.left_out
    with pytest.raises(InputError, match=r"row 2: .*bare\.tif.*mpp"):
        embed(job(write_rows(tmp_path / "m.csv", rows[1:]), tmp_path / "out"))

    rows = read_rows(tiny_slides)
    for row in rows:
        if (row["split"], row["label"]) == ("val", "normal"):
            row["slide"] = shutil.copy(tmp_path / "bare.tif", tmp_path / f"{row['slide_id']}.tif")
    settings = {"manifest": write_rows(tmp_path / "m.csv", rows), "encoders": COLOURS}
    with pytest.raises(InputError, match=r"(?s)no validation slide is labelled.*mpp"):
        raysod.submit("localize", out=tmp_path / "learning", **settings)


def test_check_describes_the_cohort(embedded, tiny_slides, tmp_path):
    checked, tiles = check(job(tiny_slides, tmp_path)), len(stored(embedded))
    assert (checked.problems, checked.pixel_sizes) == ([], {0.5: 12})
    assert checked.slides.total() == 12
    assert checked.estimates == {"colours": (tiles, tiles * (16 + 4 * 12))}


def test_check_offers_to_apply_an_icc_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("RGB", (128, 128), (200, 120, 180)).save(tmp_path / "a.png", icc_profile=profile)
    manifest = write_rows(tmp_path / "m.csv", [{"slide": "a.png", "mpp": 0.5}])
    (note,) = check(job(manifest, tmp_path)).notes
    assert "ICC profile: 1" in note and "tiling.apply_icc_profile=true" in note
    assert check(job(manifest, tmp_path, tiling={"apply_icc_profile": True})).notes == []


def test_exported_features_import_as_the_same_rows(embedded, tmp_path):
    assert export_trident(embedded / "embeddings" / "colours", tmp_path / "h5") == 12
    with pytest.raises(InputError, match="exists"):
        export_trident(embedded / "embeddings" / "colours", tmp_path / "h5")
    rows = [{"features:again": path} for path in (tmp_path / "h5").iterdir()]
    embed(EmbedJob(manifest=write_rows(tmp_path / "m.csv", rows), out=tmp_path))
    assert (
        stored(tmp_path, "again")
        .map(np.ravel)
        .map(list)
        .equals(stored(embedded).map(np.ravel).map(list))
    )


def test_imports_with_nan_are_left_out_and_of_another_width_refused(tmp_path):
    coords = np.array([[0, 0], [100, 0]])
    for name, features in {"a": np.ones((2, 4)), "b": np.full((2, 4), np.nan)}.items():
        write_features(tmp_path / f"{name}.h5", features, coords)
    rows = [{"features": "a.h5", "slide_id": "../../=Ä 007"}, {"features": "b.h5"}]
    importing = EmbedJob(manifest=write_rows(tmp_path / "m.csv", rows), out=tmp_path / "o" / "ut")
    assert "NaN" in embed(importing).left_out["b"]
    assert set(stored(tmp_path / "o" / "ut", "features")["slide_id"]) == {"../../=Ä 007"}
    assert [path.name for path in (tmp_path / "o").iterdir()] == ["ut"]
    write_features(tmp_path / "b.h5", np.ones((2, 5)), coords)
    with pytest.raises(InputError, match="values: 4 there, 5 now"):
        embed(importing)


def test_a_folder_is_used_by_one_run_and_never_taken_from_the_user(tiny_slides, tmp_path):
    with open_run(job(tiny_slides, tmp_path)), pytest.raises(InputError, match="another run"):
        embed(job(tiny_slides, tmp_path))
    (tmp_path / "embed" / "thesis.docx").touch()
    with pytest.raises(InputError, match="not a run's"):
        embed(job(tiny_slides, tmp_path, overwrite=True))
    assert (tmp_path / "embed" / "thesis.docx").exists()


def test_outputs_inside_the_folder_of_slides_are_not_slides(tmp_path):
    for name in ("a.svs", "run/predict/run.json", "run/predict/heatmaps/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    manifest = read_manifest(tmp_path)
    assert ([entry.slide.name for entry in manifest.entries], manifest.problems) == (["a.svs"], [])


def test_not_even_overwrite_deletes_parquet_that_is_not_a_stores(tiny_slides, tmp_path):
    (tmp_path / "colours").mkdir()
    (tmp_path / "colours" / "mine.parquet").touch()
    with pytest.raises(InputError, match="never overwritten"):
        embed(job(tiny_slides, tmp_path / "out", store=tmp_path, overwrite=True))
    assert (tmp_path / "colours" / "mine.parquet").exists()
