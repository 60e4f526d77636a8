"""Small models saved as their own libraries save them, and tiles to embed with them."""

import json
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from raysod.config.encoders import EncoderSpec
from raysod.encoders.resolve import resolve_encoder


def card_for(source, trained_root=Path("none"), **options):
    return resolve_encoder(EncoderSpec(source=str(source), **options), trained_root)


def blobs(count, side=64, seed=0):
    """Tiles with structure at several scales, each unlike the others."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(60, 240, (count, 6, 6, 3), dtype=np.uint8)
    smooth = np.stack([Image.fromarray(each).resize((side, side)) for each in coarse])
    return (smooth + rng.integers(-15, 16, smooth.shape)).clip(0, 255).astype(np.uint8)


def cosines(first, second):
    pair = (torch.as_tensor(values).double() for values in (first, second))
    return torch.cosine_similarity(*pair, dim=1).numpy()


def plain_input(tiles, side, resample, mean, std):
    resized = np.stack([Image.fromarray(tile).resize((side, side), resample) for tile in tiles])
    return torch.tensor((resized / 255 - mean) / std).float().permute(0, 3, 1, 2)


def shaken(model):
    """No weight is left at the zero or one that would hide a mistake."""
    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        if values.is_floating_point() and values.ndim:
            noise = 0.05 * torch.randn(values.shape, generator=generator)
            values += noise.abs() if "running_var" in name else noise
    return model.eval().requires_grad_(False)


def save_timm(folder, architecture="vit_tiny_patch16_224", safetensors=True, **arguments):
    import timm
    from timm.models._hub import save_for_hf

    model = shaken(timm.create_model(architecture, **arguments))
    save_for_hf(model, folder, model_args=arguments, safe_serialization=safetensors)
    return model


def save_small_timm_vit(folder, **more):
    return save_timm(folder, img_size=32, patch_size=8, embed_dim=24, depth=2, **more)


def save_open_clip(folder, quick_gelu=False, **vision):
    import open_clip

    config = {
        "embed_dim": 16,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "layers": 2}
        | {"head_width": 16}
        | vision,
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    model = shaken(open_clip.CLIP(**config))
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model


SMALL_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def save_transformers(folder, model, shard="1GB", **preprocessor):
    model = shaken(model)
    model.save_pretrained(folder, max_shard_size=shard)
    usual = {"size": 32, "resample": 2, "image_mean": [0.6, 0.5, 0.4], "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(usual | preprocessor))
    return model


def save_like_plip(folder):
    """A transformers CLIP with a pickled checkpoint and the older kind of preprocessor file."""
    from transformers import CLIPConfig, CLIPModel

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    ids = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1, "pad_token_id": 1}
    config = CLIPConfig(
        text_config=SMALL_TOWER | {"vocab_size": len(words)} | ids,
        vision_config=SMALL_TOWER | {"image_size": 32, "patch_size": 8},
        projection_dim=20,
    )
    model = save_transformers(
        folder,
        CLIPModel(config),
        crop_size=32,
        do_center_crop=True,
        resample=3,
        feature_extractor_type="CLIPFeatureExtractor",
    )
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "CLIPTokenizer"}')
    return model
