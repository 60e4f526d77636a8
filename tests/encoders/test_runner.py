from dataclasses import replace

import numpy as np
import open_clip
import openslide
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from raysod.devices import supports
from raysod.encoders import kernels, pixels, runner
from raysod.encoders.baselines import probability_head
from raysod.encoders.card import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from raysod.encoders.runner import Encoder, choose_precision
from raysod.errors import InputError, RaysodError
from tests.encoders import checkpoints
from tests.encoders.checkpoints import blobs, card_for, cosines, plain_input, shaken

PROMPTS = ("normal lymph node", "lymph node metastasis")


@pytest.fixture(scope="module")
def plain_clip():
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    model.eval().requires_grad_(False)
    return model, lambda tiles: torch.stack([transform(Image.fromarray(each)) for each in tiles])


@pytest.fixture(scope="module")
def small_card(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    checkpoints.save_open_clip(folder)
    return card_for(folder)


def test_clip_and_its_zero_shot_map_equal_plain_open_clip(plain_clip):
    (model, transform), tiles, card = plain_clip, blobs(4, side=96), card_for("clip")
    images, texts, scale = model(transform(tiles), open_clip.tokenize(list(PROMPTS)))
    embeddings = Encoder(card).embed(tiles)["embedding"]
    assert cosines(embeddings, images).min() > 0.9999
    probabilities = probability_head(card, PROMPTS, "tumor").probabilities(embeddings)
    np.testing.assert_allclose(
        probabilities, (scale * images @ texts.T).softmax(1)[:, 1], atol=5e-3
    )


def test_clip_on_a_real_slide_at_each_precision(plain_clip, shared):
    slide = openslide.OpenSlide(shared / "data/slides/CMU-1-Small-Region.svs")
    corners = [(x, y) for x in (224, 896, 1344) for y in range(0, 2700, 448)]
    tiles = np.stack([slide.read_region(at, 0, (224, 224)).convert("RGB") for at in corners])
    (model, transform), card = plain_clip, card_for("clip")
    expected = model.encode_image(transform(tiles))
    assert cosines(Encoder(card).embed(tiles)["embedding"], expected).min() >= 0.9999
    precision = choose_precision(card, "cpu", tiles)
    assert precision == ("bf16" if supports("bf16", "cpu") else "fp32")
    quick = cosines(Encoder(card, "cpu", precision).embed(tiles)["embedding"], expected)
    assert quick.mean() >= 0.999
    assert quick.min() >= 0.995


def test_resnet18_and_dinov2_equal_their_libraries():
    tiles = blobs(2, side=256)
    inputs = plain_input(tiles, 224, Image.BICUBIC, IMAGENET_MEAN, IMAGENET_STD)
    with torch.no_grad():
        expected = {
            "resnet18": timm.create_model("resnet18", pretrained=True, num_classes=0).eval()(
                inputs
            ),
            "facebook/dinov2-small": transformers.AutoModel.from_pretrained(
                "facebook/dinov2-small"
            )(inputs).pooler_output,
        }
    for name, values in expected.items():
        assert cosines(Encoder(card_for(name)).embed(tiles)["embedding"], values).min() > 0.9999


def test_zero_shot_in_plips_format(tmp_path):
    model, tiles = checkpoints.save_like_plip(tmp_path), blobs(5, side=32)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        list(PROMPTS), padding=True, return_tensors="pt"
    )
    inputs = plain_input(tiles, 32, Image.BICUBIC, (0.6, 0.5, 0.4), 0.2)
    expected = model(pixel_values=inputs, **tokens).logits_per_image.softmax(1)[:, 1]
    card = card_for(tmp_path)
    found = probability_head(card, PROMPTS, "x").probabilities(
        Encoder(card).embed(tiles)["embedding"]
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(InputError, match="neither a classifier nor a text tower"):
        probability_head(replace(card, baselines=()), PROMPTS, "x")


@given(st.integers(16, 90), st.integers(16, 90), st.sampled_from(["bilinear", "bicubic"]))
def test_resizing_matches_pillow(side, target, interpolation):
    tiles = np.random.default_rng(side).integers(0, 256, (2, side, side + 3, 3), dtype=np.uint8)
    preprocessing = Preprocessing(target, interpolation, IMAGENET_MEAN, IMAGENET_STD)
    found = pixels.normalise(pixels.resize(torch.tensor(tiles), preprocessing), preprocessing)
    resample = Image.Resampling[interpolation.upper()]
    expected = plain_input(tiles, target, resample, IMAGENET_MEAN, IMAGENET_STD)
    levels = (found - expected).abs() * 255 * 0.225
    assert levels.max() < 2.1
    assert levels.mean() < 0.1


def test_any_number_of_tiles_gives_the_same_rows(small_card):
    encoder, tiles = Encoder(small_card), blobs(40, side=224)
    tiles.flags.writeable = False
    whole = encoder.embed(tiles)["embedding"]
    assert (whole.shape, whole.dtype) == ((40, 16), np.float32)
    parts = [encoder.embed(part)["embedding"] for part in np.split(tiles[::-1], [0, 1, 14])]
    np.testing.assert_allclose(np.concatenate(parts)[::-1], whole, atol=1e-5)
    with pytest.raises(ValueError, match="must be uint8"):
        encoder.embed(tiles / 255)


def test_batches_shrink_when_memory_runs_out(small_card, monkeypatch):
    encoder, tiles, resize = Encoder(small_card), blobs(11), pixels.resize
    expected = encoder.embed(tiles)["embedding"]

    def resize_in_little_memory(batch, preprocessing):
        if len(batch) > room:
            raise torch.OutOfMemoryError
        return resize(batch, preprocessing)

    monkeypatch.setattr(pixels, "resize", resize_in_little_memory)
    room = 3
    np.testing.assert_allclose(encoder.embed(tiles)["embedding"], expected, atol=1e-5)
    room = 0
    with pytest.raises(RaysodError, match="does not fit"):
        encoder.embed(tiles)


@pytest.mark.parametrize("outcome", ["same", "wrong", "fails"])
def test_a_long_run_is_compiled_once_and_only_a_faithful_model_is_kept(
    small_card, monkeypatch, outcome
):
    tiles, calls = blobs(5), []
    expected = Encoder(small_card).embed(tiles)["embedding"]

    def compile_(model, **options):
        def compiled(inputs):
            calls.append(len(inputs))
            if outcome == "fails":
                raise RuntimeError("no compiler")
            return model(inputs if outcome == "same" else -inputs)

        return compiled

    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setitem(runner._COMPILE_AFTER_S, "cpu", 0)
    encoder = Encoder(small_card)
    for _ in range(3):
        np.testing.assert_array_equal(encoder.embed(tiles)["embedding"], expected)
    assert len(calls) == (3 if outcome == "same" else 1)


class Fragile(nn.Module):
    """Its output is a small difference of large numbers, which bf16 cannot hold."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 8)

    def forward(self, images):
        colours = images.mean((2, 3))
        return self.layer(colours + 300) - self.layer(torch.full_like(colours, 300))


def test_16_bits_are_chosen_only_where_they_exist_and_agree(small_card, monkeypatch):
    tiles = blobs(4)
    assert supports("fp32", "cpu")
    assert not supports("fp16", "cpu")
    monkeypatch.setattr(runner, "supports", lambda precision, _: precision == "bf16")
    assert choose_precision(small_card, "cpu", tiles) == "bf16"
    assert choose_precision(card_for(f"{__name__}:Fragile"), "cpu", tiles) == "fp32"
    assert choose_precision(small_card, "cpu", tiles[:0]) == "fp32"
    monkeypatch.setattr(runner, "supports", lambda *_: False)
    assert choose_precision(small_card, "cpu", tiles) == "fp32"


class NormFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

    def forward(self, images):
        return self.convolution(self.norm(images).relu())


@pytest.mark.parametrize("folds", [True, False])
def test_batch_norm_is_folded_only_where_that_changes_nothing(folds):
    model = shaken(nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)) if folds else NormFirst())
    images = torch.randn(1, 3, 8, 8)
    expected = model(images)
    kernels.fold_batch_norms(model, lambda: model(images))
    torch.testing.assert_close(model(images), expected)
    assert any(isinstance(each, nn.BatchNorm2d) for each in model.modules()) != folds


@pytest.mark.skipif(not kernels.onednn_runs(torch.float32), reason="torch has no oneDNN here")
@given(
    kernel=st.integers(1, 4),
    stride=st.integers(1, 4),
    padding=st.integers(0, 1),
    groups=st.sampled_from([1, 2]),
    bias=st.booleans(),
    side=st.sampled_from([7, 12]),
    most_packed=st.sampled_from([0, 1 << 30]),
    avx2=st.booleans(),
)
def test_fast_kernels_equal_torchs(kernel, stride, padding, groups, bias, side, most_packed, avx2):
    convolution = nn.Conv2d(4, 6, kernel, stride, padding, groups=groups, bias=bias)
    layers = nn.ModuleList([convolution, nn.Linear(6, 5, bias=bias)]).requires_grad_(False)
    images = torch.randn(2, 4, side, 12)

    def run():
        return layers[1](layers[0](images).permute(0, 2, 3, 1))

    expected = run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_MOST_PACKED_BYTES", most_packed)
        patch.setattr(kernels, "_ONLY_AVX2", avx2)
        with kernels.CpuKernels(layers):
            found = run()
    torch.testing.assert_close(found, expected)
