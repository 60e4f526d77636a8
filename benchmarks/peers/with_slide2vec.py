"""Embed slides with slide2vec at its defaults, and print when each slide ended and its tiles.

python with_slide2vec.py TIMM_MODEL WEIGHTS SLIDE...
"""

import sys
import time

from hs2p import TilingConfig
from slide2vec import Model, PreprocessingConfig
from slide2vec.encoders.base import TimmTileEncoder
from slide2vec.encoders.registry import register_encoder


@register_encoder(
    "benchmarked",
    encode_dim=512 if "resnet" in sys.argv[1] else 768,
    input_size=224,
    supports_variable_input_size=False,
    patch_size=32,
    supported_spacing_um=0.5,
    precision="fp32",
    source=sys.argv[1],
)
class Benchmarked(TimmTileEncoder):
    patch_size = (32, 32)  # It asks even a ResNet for one.

    def __init__(self, *, output_variant: str | None = None) -> None:
        weights = {"pretrained_cfg_overlay": {"file": sys.argv[2]}}
        super().__init__(sys.argv[1], output_variant=output_variant, **weights)


if __name__ == "__main__":
    model = Model.from_preset("benchmarked")
    tiling = TilingConfig(
        requested_spacing_um=0.5, requested_tile_size_px=224, tolerance=0.05, overlap=0.0
    )
    for path in sys.argv[3:]:
        found = model.embed_slide(path, preprocessing=PreprocessingConfig(tiling=tiling))
        print("EMBEDDED", time.time(), len(found.tile_embeddings), flush=True)
