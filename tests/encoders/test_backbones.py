"""Each loader against its own library, used in the plain way."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from raysod.encoders.backbones import from_timm
from raysod.encoders.backbones.from_transformers import TransformersBackbone
from raysod.encoders.runner import Encoder
from raysod.errors import InputError
from tests.encoders import checkpoints
from tests.encoders.checkpoints import SMALL_TOWER, blobs, card_for, cosines, plain_input

TILES = blobs(3, side=32)
CLIP_STATISTICS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SAVED_STATISTICS = (0.6, 0.5, 0.4), (0.2, 0.2, 0.2)
SMALL_VIT = SMALL_TOWER | {"image_size": 32, "patch_size": 8}


def pixels(mean, std):
    return plain_input(TILES, 32, Image.BILINEAR, mean, std)


def assert_embeds(card, expected):
    np.testing.assert_allclose(Encoder(card).embed(TILES)["embedding"], expected, atol=2e-4)
    assert cosines(Encoder(card, "cpu", "bf16").embed(TILES)["embedding"], expected).min() > 0.99


@pytest.mark.parametrize(
    "variant",
    [{}, {"quick_gelu": True}, {"pool_type": "avg", "ls_init_value": 0.5}, {"layers": [1] * 4}],
)
def test_open_clip(tmp_path, variant):
    model = checkpoints.save_open_clip(tmp_path, **variant)
    assert_embeds(card_for(tmp_path), model.encode_image(pixels(*CLIP_STATISTICS)))


def test_open_clip_tokens_and_another_size(tmp_path):
    model = checkpoints.save_open_clip(tmp_path)
    model.visual.output_tokens = True
    card = card_for(tmp_path, pooling="mean")
    assert_embeds(card, model.visual(pixels(*CLIP_STATISTICS))[1].mean(1))
    assert card.baselines == ()
    assert Encoder(card_for(tmp_path, input_px=48)).embed(TILES)["embedding"].shape == (3, 16)


@pytest.mark.parametrize("safetensors", [True, False])
def test_timm_pools_without_its_registers(tmp_path, safetensors):
    model = checkpoints.save_small_timm_vit(tmp_path, reg_tokens=4, safetensors=safetensors)
    tokens = model.forward_features(pixels((0.5,) * 3, (0.5,) * 3))
    assert_embeds(card_for(tmp_path), tokens[:, 0])
    both = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=1)
    assert_embeds(card_for(tmp_path, pooling="cls+mean"), both)
    assert Encoder(card_for(tmp_path, input_px=48)).embed(TILES)["embedding"].shape == (3, 24)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("test_resnet", {}),
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        ("test_nfnet", {}),
        ("eva02_tiny_patch14_224", {"img_size": 32, "patch_size": 8, "depth": 1}),
        ("swin_tiny_patch4_window7_224", {"img_size": 32, "depths": [2], "num_heads": [3]}),
    ],
)
def test_timm_families(tmp_path, architecture, arguments):
    model = checkpoints.save_timm(tmp_path, architecture, **arguments)
    model.reset_classifier(0)
    expected = model(pixels(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    assert_embeds(card_for(tmp_path, input_px=32), expected)


def test_timm_weights_that_the_network_has_no_place_for_are_refused(tmp_path):
    checkpoints.save_small_timm_vit(tmp_path, init_values=0.1)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_args"]["init_values"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"ls1\.gamma"):
        Encoder(card_for(tmp_path, arguments={"num_classes": 0}))
    Encoder(card_for(tmp_path, arguments={"init_values": 1e-5}))


def test_plips_format(tmp_path):
    model = checkpoints.save_like_plip(tmp_path)
    expected = model.get_image_features(pixels(*SAVED_STATISTICS)).pooler_output
    assert expected.shape == (3, 20)
    assert_embeds(card_for(tmp_path), expected)


def test_a_transformers_classifier_gives_its_class_token_and_no_random_pooler(tmp_path):
    classifier = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL_VIT))
    model = checkpoints.save_transformers(tmp_path, classifier, shard="30KB")
    card = card_for(tmp_path)
    assert len(card.location.weights) > 1
    assert_embeds(card, model.vit(pixels(*SAVED_STATISTICS)).last_hidden_state[:, 0])


def test_transformers_registers_are_not_patches(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(**SMALL_VIT, num_register_tokens=3)
    model = checkpoints.save_transformers(tmp_path, transformers.Dinov2WithRegistersModel(config))
    tokens = model(pixels(*SAVED_STATISTICS)).last_hidden_state
    assert_embeds(card_for(tmp_path, pooling="mean"), tokens[:, 4:].mean(1))


def test_a_transformers_resnet_that_takes_raw_values(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    statistics = {"image_mean": 128, "image_std": 64, "do_rescale": False}
    model = checkpoints.save_transformers(tmp_path, transformers.ResNetModel(config), **statistics)
    assert_embeds(card_for(tmp_path), model(pixels(128 / 255, 64 / 255)).pooler_output.flatten(1))
    with pytest.raises(InputError, match="set pooling to mean"):
        Encoder(card_for(tmp_path, pooling="cls"))


def test_models_with_missing_truncated_or_random_parts_are_refused(tmp_path):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**SMALL_VIT))
    checkpoints.save_transformers(tmp_path, model)
    with pytest.raises(InputError, match="different embedding each time"):
        Encoder(card_for(tmp_path))
    path = tmp_path / "model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    del weights["layernorm.weight"]
    save_file(weights, path)
    with pytest.raises(InputError, match=r"lacks 1 tensors, such as layernorm\.weight"):
        Encoder(card_for(tmp_path))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="are whole"):
        Encoder(card_for(tmp_path))


FACTORY = """
from torch import nn
def small(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
def colours():
    return nn.AdaptiveAvgPool2d(1)
def wrong():
    return "model"
"""


def test_a_factory_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert_embeds(card_for("lab_models:colours"), TILES.mean((1, 2)) / 255)
    card = card_for("lab_models:small", arguments={"width": 6})
    first, second = (Encoder(card).embed(TILES)["embedding"] for _ in range(2))
    assert first.shape == (3, 6)
    np.testing.assert_array_equal(first, second)
    with pytest.raises(InputError, match=r"returned a str, not a torch\.nn\.Module"):
        card_for("lab_models:wrong")
    with pytest.raises(InputError, match="given as timm:"):
        card_for("tim:resnet18")
    (tmp_path / "lab_models.py").write_text(FACTORY + "SCALE = 2")
    with pytest.raises(InputError, match="made another model"):
        Encoder(card)


GIANT = {"img_size": 224, "embed_dim": 1536, "depth": 40, "num_heads": 24, "num_classes": 0}
VIRCHOW = {"img_size": 224, "init_values": 1e-5, "num_classes": 0, "global_pool": ""}


@pytest.mark.parametrize(
    ("preset", "architecture", "model_args", "width", "millions"),
    [
        ("uni", "vit_large_patch16_224", {}, 1024, 303),
        ("uni2-h", "vit_giant_patch14_224", {}, 1536, 681),
        (
            "virchow2",
            "vit_huge_patch14_224",
            VIRCHOW | {"reg_tokens": 4, "mlp_ratio": 5.3375},
            2560,
            631,
        ),
        ("h-optimus-0", "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, 1536, 1135),
        ("h-optimus-1", "vit_giant_patch14_reg4_dinov2", {"img_size": 224}, 1536, 1135),
        (
            "prov-gigapath",
            "vit_giant_patch14_dinov2",
            GIANT | {"patch_size": 16, "mlp_ratio": 5.33334},
            1536,
            1135,
        ),
    ],
)
def test_timm_presets_build_at_full_size(
    tmp_path, preset, architecture, model_args, width, millions
):
    config = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "pytorch_model.bin").touch()
    with torch.device("meta"):
        model = from_timm.build(card_for(tmp_path, preset=preset))
        assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions
        del model.model.blocks[1:]
        assert model(torch.empty(2, 3, 224, 224))["embedding"].shape == (2, width)


@pytest.mark.parametrize(
    ("preset", "model_type", "hidden", "width"),
    [
        ("phikon", "vit", 768, 768),
        ("phikon-v2", "dinov2", 1024, 1024),
        ("midnight", "dinov2", 1536, 3072),
    ],
)
def test_transformers_presets_pool_to_their_width(tmp_path, preset, model_type, hidden, width):
    sizes = {"hidden_size": hidden, "num_hidden_layers": 1, "num_attention_heads": hidden // 64}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "preprocessor_config.json").write_text('{"resample": 2}')
    card = card_for(tmp_path, preset=preset)
    with torch.device("meta"):
        model = TransformersBackbone(transformers.AutoModel.from_config(config), card.pooling)
        assert model(torch.empty(2, 3, 224, 224))["embedding"].shape == (2, width)
