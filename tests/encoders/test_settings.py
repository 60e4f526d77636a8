import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from raysod.config.encoders import EncoderSpec, EncoderTraining, presets


@pytest.mark.parametrize(
    ("text", "alias", "trainable"),
    [
        ("clip", "clip", False),
        ("UNI2-h", "uni2-h", False),
        ("vit", "vit", True),
        ("big=vit", "big", True),
        ("vit=clip", "vit", False),
        ("resnet18-simclr", "resnet18-simclr", True),
        ("timm:resnet50.a1_in1k", "resnet50.a1_in1k", False),
        ("timm:hf_hub:lab/Model", "model", False),
        ("open_clip:ViT-B-16/openai", "vit-b-16-openai", False),
        ("facebook/dinov2-small", "dinov2-small", False),
        ("./models/lr=3/", "lr-3", False),
        ("lab.models:small_net", "small_net", False),
    ],
)
def test_text_forms(text, alias, trainable):
    spec = EncoderSpec.model_validate(text)
    assert (spec.alias, spec.trainable) == (alias, trainable)
    assert EncoderSpec.model_validate(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("given_spec", "message"),
    [
        ("clpi", "did you mean 'clip'"),
        ("virchow", "did you mean 'virchow2'"),
        ("openclip:ViT-B-16/openai", "did you mean 'open_clip'"),
        ("open_clip:ViT-B-16", "of the form open_clip:"),
        ("a b=clip", "cannot name a folder"),
        ({"source": "clip", "alias": "../x"}, "cannot name a folder"),
        ({"source": "clip", "poling": "cls"}, "did you mean 'pooling'"),
        ({"source": "vit", "input_px": 96}, "under training.vit"),
        ({"source": "./x", "preset": "unii"}, "did you mean 'uni'"),
        ({"source": "./x", "revision": "main"}, "models on the hub"),
        ({"source": "clip", "std": [1, 0, 1]}, "greater than 0"),
    ],
)
def test_mistakes_are_explained(given_spec, message):
    with pytest.raises(ValidationError, match=message):
        EncoderSpec.model_validate(given_spec)


@given(st.sampled_from(["./", "/", "~/", "a=./", "hf:a/", ""]), st.text(max_size=90))
def test_an_alias_is_always_a_safe_folder_name(start, rest):
    try:
        alias = EncoderSpec.model_validate(start + rest).alias
    except ValidationError:
        return
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", alias)


def test_only_folders_are_anchored(tmp_path):
    assert EncoderSpec(source="../m").anchored(tmp_path / "jobs").folder == tmp_path / "m"
    assert EncoderSpec(source="~/m").anchored(tmp_path).folder == (Path.home() / "m").resolve()
    assert EncoderSpec(source="lab/m").anchored(tmp_path).source == "lab/m"


def test_every_preset_is_a_valid_spec():
    for preset in presets().values():
        EncoderSpec.model_validate(preset)


def test_training_defaults_are_the_papers_and_sizes_must_fit():
    vit, tile2vec = EncoderTraining().vit, EncoderTraining().tile2vec
    assert (vit.patch_px, vit.width, vit.depth, vit.heads, vit.mlp_width) == (16, 1024, 6, 16, 2048)
    assert (vit.epochs, tile2vec.epochs, tile2vec.dimensions) == (30, 20, 128)
    with pytest.raises(ValidationError, match="must divide input_px"):
        EncoderTraining(vit={"input_px": 100})
    with pytest.raises(ValidationError, match="must divide width"):
        EncoderTraining(vit={"width": 100})
