"""The CPU, which the other tests hold to each library, is the oracle here. None needs Ray."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from raysod.encoders import pixels, runner
from raysod.encoders.card import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from raysod.encoders.runner import Encoder, choose_precision
from raysod.encoders.training.trainer import Trainer
from tests.encoders import checkpoints
from tests.encoders.checkpoints import blobs, card_for, cosines, plain_input
from tests.encoders.cohorts import small_plan, write_slides

pytestmark = pytest.mark.usefixtures("gpu")

SAVERS = {
    "open_clip": lambda folder: checkpoints.save_open_clip(folder, quick_gelu=True),
    "timm vit": checkpoints.save_small_timm_vit,
    "timm resnet": lambda folder: checkpoints.save_timm(folder, "resnet18"),
    "transformers": lambda folder: checkpoints.save_transformers(
        folder,
        transformers.Dinov2Model(
            transformers.Dinov2Config(**checkpoints.SMALL_TOWER, image_size=32, patch_size=8)
        ),
    ),
}


@pytest.fixture
def resnet(tmp_path):
    SAVERS["timm resnet"](tmp_path)
    return card_for(tmp_path)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", SAVERS)
def test_each_library_embeds_as_on_the_cpu(tmp_path, kind):
    SAVERS[kind](tmp_path)
    card = card_for(tmp_path)
    tiles = blobs(21, side=card.preprocessing.input_px)
    tiles.flags.writeable = False
    expected = Encoder(card).embed(tiles)["embedding"]
    # Far below what TF32's ten bits could meet.
    assert error(Encoder(card, "cuda").embed(tiles)["embedding"], expected) < 1e-5
    for precision in ("fp16", "bf16"):
        found = Encoder(card, "cuda", precision).embed(tiles)["embedding"]
        assert cosines(found, expected).min() > 0.995
    assert choose_precision(card, "cuda", tiles) == "fp16"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [96, 256, 512, 1024])
def test_resizing_matches_pillow(side, interpolation):
    stripes = np.zeros((1, side, side, 3), np.uint8)
    stripes[:, ::7] = stripes[:, :, ::5] = 255
    tiles = np.concatenate([blobs(2, side), stripes])
    preprocessing = Preprocessing(224, interpolation, IMAGENET_MEAN, IMAGENET_STD)
    found = pixels.resize(torch.tensor(tiles, device="cuda"), preprocessing).cpu()
    levels = found - plain_input(tiles, 224, Image.Resampling[interpolation.upper()], 0, 1) * 255
    assert levels.abs().max() < 2.1
    assert levels.abs().mean() < 0.1


def test_threads_that_share_an_encoder_each_get_their_own_rows(resnet):
    encoder, tiles = Encoder(resnet, "cuda", "fp16"), blobs(900, side=224)
    parts = [tiles[first : first + 300 + first] for first in range(0, 300, 25)]
    expected = [encoder.embed(part)["embedding"] for part in parts]
    with ThreadPoolExecutor(4) as threads:
        for found, rows in zip(threads.map(encoder.embed, parts * 5), expected * 5, strict=True):
            np.testing.assert_array_equal(found["embedding"], rows)


def test_batches_shrink_when_the_gpus_memory_runs_out(resnet):
    encoder, tiles = Encoder(resnet, "cuda"), blobs(300, side=224)
    expected = encoder.embed(tiles)["embedding"]
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (300 << 20)
    assert torch.cuda.max_memory_allocated() > room
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        found = encoder.embed(tiles)["embedding"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert error(found, expected) < 1e-5


def test_a_long_run_is_compiled_and_gives_the_same_rows(tmp_path, monkeypatch):
    SAVERS["open_clip"](tmp_path)
    card, tiles = card_for(tmp_path), blobs(70, side=32)
    expected = Encoder(card).embed(tiles)["embedding"]
    monkeypatch.setitem(runner._COMPILE_AFTER_S, "cuda", 0)
    encoder = Encoder(card, "cuda", "fp16")
    encoder.embed(tiles)
    assert isinstance(encoder._model, torch._dynamo.OptimizedModule)
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(2) as threads:
        for found in threads.map(encoder.embed, [tiles[:count] for count in (70, 33, 2, 1)]):
            rows = found["embedding"]
            assert cosines(rows, expected[: len(rows)]).min() > 0.9999


@pytest.mark.parametrize("recipe", ["vit", "tile2vec", "simclr"])
def test_training_begins_as_on_the_cpu_and_resumes(tmp_path, recipe):
    sizes = {"input_px": 224, "batch_size": 32, "examples_per_epoch": 64}
    plan = small_plan(recipe, write_slides(tmp_path), **sizes)
    whole, resumed = Trainer(plan, "cuda"), Trainer(plan, "cuda")
    steps = whole.run()
    assert list(islice(steps, 1)) == pytest.approx([next(Trainer(plan).run())], rel=0.05)
    whole.save(tmp_path / "state")
    list(steps)
    resumed.load(tmp_path / "state")
    assert len(list(resumed.run())) == 3
    assert resumed.losses == pytest.approx(whole.losses, rel=1e-3)
    # Fused attention sums its gradients in any order.
    assert recipe == "vit" or resumed.weights() == whole.weights()
