import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from raysod.cohort import read_manifest
from raysod.config.jobs import EmbedJob, TrainEncoderJob
from raysod.encoders.trained import read_record
from raysod.encoders.training.trainer import Trainer
from raysod.errors import InputError
from raysod.pipelines import encoder_workers
from raysod.pipelines.capacity import Node
from raysod.pipelines.embed import embed
from raysod.pipelines.encoder_workers import Team
from raysod.pipelines.sources import Origin
from raysod.pipelines.terminal import Terminal
from raysod.pipelines.train_encoder import train_encoder
from tests.encoders.checkpoints import card_for
from tests.encoders.cohorts import small_training
from tests.pipelines.cohorts import read_rows, write_rows


def job(manifest, out, kind=TrainEncoderJob, **changes):
    usual = {"encoders": ["vit"], "tiling": {"tile_px": 64}, "training": small_training()}
    usual["report"] = False
    return kind(manifest=manifest, out=out, **usual | changes)


def test_an_interrupted_training_is_carried_on_by_the_next_job_that_needs_it(
    ray_session, tiny_slides, tmp_path, monkeypatch, capsys
):
    training = small_training(epochs=40, learning_rate=1e-3)
    real_progress, real_training, plans = Terminal.progress, encoder_workers.train_on_ray, []

    @contextmanager
    def interrupted(self, title, total, unit):
        def advance(count):
            if unit == "steps" and len(set(tmp_path.rglob("checkpoint_2*")) | seen) > 3:
                raise KeyboardInterrupt
            seen.update(tmp_path.rglob("checkpoint_2*"))

        seen = set()
        yield advance

    def watched(assignment, *others):
        plans.append(assignment.plan)
        real_training(assignment, *others)

    monkeypatch.setattr(encoder_workers, "train_on_ray", watched)
    monkeypatch.setattr(Terminal, "progress", interrupted)
    two = training.model_copy(update={"workers": 2, "checkpoint_every_s": 0})
    with pytest.raises(KeyboardInterrupt):
        train_encoder(job(tiny_slides, tmp_path, training=two))
    assert read_record(tmp_path / "encoders/vit") is None

    monkeypatch.setattr(Terminal, "progress", real_progress)
    embed(job(tiny_slides, tmp_path, EmbedJob, training=training))
    said = capsys.readouterr().err
    assert "on 2 CPU workers" in said
    assert re.search(r"on 1 CPU worker:.*carrying on from step [1-9]\d* of 120", said, re.DOTALL)
    alone = Trainer(plans[0])
    list(alone.run())
    assert read_record(tmp_path / "encoders/vit")["losses"] == pytest.approx(alone.losses, abs=0.01)
    assert pq.read_table(tmp_path / "embeddings/vit")["attention"].to_numpy().std() > 0
    assert not list(tmp_path.rglob("state.safetensors"))


def test_only_training_slides_are_seen_and_a_rerun_trains_nothing(
    in_process, tiny_slides, tmp_path
):
    both = job(tiny_slides, tmp_path, encoders=["clip", "mine=vit", "tile2vec"])
    result = train_encoder(both)
    entries = [entry for entry in read_manifest(tiny_slides).entries if entry.split == "train"]
    for assignment in in_process:
        assert {slide.path for slide in assignment.plan.slides} == {e.slide for e in entries}
    plan = in_process[0].plan
    labels = {slide.slide_id: plan.classes[slide.label] for slide in plan.slides}
    assert labels == {entry.slide_id: entry.label for entry in entries}
    seen = card_for(tmp_path / "encoders/mine").seen
    patients = [replace(e, has_patient_id=True) for e in read_manifest(tiny_slides).entries]
    assert [entry for entry in patients if seen.includes(entry, None)] == entries
    assert seen.fingerprints == {Origin(entry).source().content for entry in entries}
    assert list(result.summary["encoders"]) == ["mine", "tile2vec"]
    assert train_encoder(both).summary == result.summary
    train_encoder(both.model_copy(update={"overwrite": True}))
    assert len(in_process) == 2


def test_one_made_another_way_is_neither_reused_nor_replaced_unasked(
    in_process, tiny_slides, tmp_path, capsys
):
    rows, out = read_rows(tiny_slides), tmp_path / "out"
    first, *others = (row for row in rows if row["split"] == "train")
    train_encoder(job(tiny_slides, out))
    identity = card_for("vit", out / "encoders").identity

    def edited(name, **cells):
        changed = [row | cells if row is first else row for row in rows]
        return write_rows(tmp_path / f"{name}.csv", changed)

    fewer = write_rows(tmp_path / "fewer.csv", [row for row in rows if row is not first])
    rescanned = edited("rescanned", slide=tmp_path / "again.tif")
    shutil.copy(others[0]["slide"], tmp_path / "again.tif")
    relabelled = edited(
        "relabelled", label=({row["label"] for row in rows} - {first["label"]}).pop()
    )
    cases = [
        (tiny_slides, {"training": small_training(epochs=3)}, "settings.epochs: 2 there, 3 now"),
        (tiny_slides, {"seed": 1}, "seed: 0 there, 1 now"),
        (tiny_slides, {"tiling": {"tile_px": 32}}, "tiling.tile_px"),
        (tiny_slides, {"encoders": ["vit=tile2vec"]}, "source"),
        (fewer, {}, f"training slides gone: {first['slide_id']}"),
        (rescanned, {}, f"training slides changed: {first['slide_id']}"),
        (relabelled, {}, f"training slides changed: {first['slide_id']}"),
    ]
    for manifest, changes, difference in cases:
        with pytest.raises(InputError, match=f"trained another way.*{difference}"):
            train_encoder(job(manifest, out, name="second", **changes))
    shutil.copy(first["slide"], tmp_path / "again.tif")
    train_encoder(job(rescanned, out, name="second"))
    embed(job(fewer, out, EmbedJob))
    assert "Using 'vit' as it is, though it was trained on other slides" in capsys.readouterr().err
    assert (len(in_process), card_for("vit", out / "encoders").identity) == (1, identity)

    # Other runs and the store depend on the encoder, so no job's --overwrite replaces it.
    embeddings = {path: path.read_bytes() for path in out.glob("embeddings/vit/*.parquet")}
    embed(job(fewer, out, EmbedJob, overwrite=True))
    for kind in (TrainEncoderJob, EmbedJob):
        with pytest.raises(InputError, match=r"is not replaced, because .* depends on it"):
            train = train_encoder if kind is TrainEncoderJob else embed
            train(job(fewer, out, kind, seed=1, overwrite=True))
    assert (len(in_process), card_for("vit", out / "encoders").identity) == (1, identity)
    assert {path: path.read_bytes() for path in embeddings} == embeddings

    for name in ("embed", "second", "embeddings"):
        shutil.rmtree(out / name)
    train_encoder(job(fewer, out, overwrite=True))
    assert first["slide_id"] not in read_record(out / "encoders/vit")["slides"]
    assert in_process[0].checkpoints != in_process[1].checkpoints


def test_without_labels_every_slide_trains_and_a_bad_one_is_left_out(
    in_process, tiny_slides, tmp_path
):
    (tmp_path / "broken.tif").write_bytes(b"II*\0" + bytes(100))
    rows = [{"slide": row["slide"]} for row in read_rows(tiny_slides)[:3]]
    manifest = write_rows(tmp_path / "m.csv", [*rows, {"slide": tmp_path / "broken.tif"}])
    with pytest.raises(InputError, match="two or more labels"):
        train_encoder(job(manifest, tmp_path / "out"))
    result = train_encoder(job(manifest, tmp_path / "out", encoders=["resnet18-simclr"]))
    assert (result.summary["slides"], list(result.left_out)) == ({"train": 3}, ["broken"])


def test_what_cannot_be_trained_is_refused_before_any_work(in_process, tiny_slides, tmp_path):
    with pytest.raises(InputError, match="'clip' is not an encoder that raysod trains"):
        train_encoder(job(tiny_slides, tmp_path, encoders=["clip"]))
    three = small_training().model_copy(update={"workers": 3})
    with pytest.raises(InputError, match=r"workers \(3\) must divide training.vit.batch_size"):
        train_encoder(job(tiny_slides, tmp_path, training=three))
    assert not in_process


@pytest.mark.parametrize(
    ("nodes", "asked", "team"),
    [
        ([{"CPU": 1}], None, Team(1, 1, False)),
        ([{"CPU": 8}, {"CPU": 4}], None, Team(1, 8, False)),
        ([{"CPU": 8}, {"CPU": 4}], 4, Team(4, 2, False)),
        ([{"CPU": 1}], 2, Team(2, 0, False)),
        ([{}], None, Team(1, 1, False)),
        ([{"CPU": 2}, {"CPU": 12, "GPU": 3}], None, Team(2, 4, True)),
        ([{"CPU": 1, "GPU": 2}], 2, Team(2, 0, True)),
    ],
)
def test_the_team_always_fits_the_cluster(nodes, asked, team):
    assert Team.sized(list(map(Node.of, nodes)), asked, batch_size=64) == team


def test_more_workers_than_gpus_is_refused():
    with pytest.raises(InputError, match="one of the 2 GPUs"):
        Team.sized([Node(8, 2)], 4, batch_size=64)
