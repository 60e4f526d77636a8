"""Each encoder alone, on one core: tiles a CPU-second, and the cosine to its own library in fp32.

    python -m benchmarks.encoders SLIDE

Reading is left out; the library's figure includes its transforms.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import timm
import torch
import transformers
from PIL import Image
from torchvision import transforms

from raysod.config.encoders import EncoderSpec
from raysod.config.tiling import Tiling
from raysod.devices import supports
from raysod.encoders.resolve import resolve_encoder
from raysod.encoders.runner import Encoder
from raysod.slides import open_slide, plan_tiles, read_tiles

Model = Callable[[torch.Tensor], torch.Tensor]


def dinov2() -> Model:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return lambda pixels: model(pixels).pooler_output


LIBRARIES: dict[str, Callable[[], Model]] = {
    "clip": lambda: open_clip.create_model("ViT-B-32-quickgelu", "openai").eval().encode_image,
    "resnet18": lambda: timm.create_model("resnet18", pretrained=True, num_classes=0).eval(),
    "facebook/dinov2-small": dinov2,
}


@torch.inference_mode()
def plain(model: Model, transform: Callable, tiles: np.ndarray) -> dict[str, torch.Tensor]:
    pixels = torch.stack([transform(Image.fromarray(tile)) for tile in tiles])
    return {"embedding": torch.cat([model(batch) for batch in pixels.split(16)])}


def timed(embed: Callable, tiles: np.ndarray) -> tuple[torch.Tensor, float]:
    embed(tiles[:8])
    start = time.process_time()
    embeddings = embed(tiles)["embedding"]
    return torch.as_tensor(embeddings).double(), len(tiles) / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("slide", type=Path)
    parser.add_argument("--tiles", type=int, default=64, help="at most")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with open_slide(options.slide) as slide:
        tiles = read_tiles(slide, plan_tiles(slide, Tiling()).take(slice(options.tiles)), Tiling())
    print(f"{len(tiles)} tiles")
    for name, library in LIBRARIES.items():
        card = resolve_encoder(EncoderSpec(source=name), Path())
        normalise = transforms.Normalize(card.preprocessing.mean, card.preprocessing.std)
        transform = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), normalise])
        expected, rate = timed(partial(plain, library(), transform), tiles)
        print(f"{name}: its library in fp32, {rate:.1f}/s")
        for precision in filter(partial(supports, device="cpu"), ("fp32", "bf16")):
            found, rate = timed(Encoder(card, "cpu", precision).embed, tiles)
            cosine = torch.cosine_similarity(found, expected)
            print(
                f"  {precision}: {rate:.1f}/s, cosine {cosine.mean():.5f}, worst {cosine.min():.5f}"
            )


if __name__ == "__main__":
    main()
