"""How far bf16 moves the mosaic AP: models fitted once, on test tiles embedded both ways.

    python -m benchmarks.precision OUT SHARED

SHARED is the folder of public test data. The cohort is the `paper` mosaic, seed 0. On a processor
without bf16, products are taken in fp32 from rounded inputs and then rounded, as its hardware does.
"""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from PIL import Image

import raysod
from raysod.config.encoders import EncoderSpec
from raysod.devices import supports
from raysod.encoders.kernels import CpuKernels
from raysod.encoders.resolve import resolve_encoder
from raysod.encoders.runner import Encoder
from raysod.pipelines.local_ray import local_ray

INPUT_PX = {"resnet18": 96, "clip": 224}
"""As for the embeddings that come with the data."""


class Rounding(CpuKernels):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            with self:  # Again, for the products that it is made of.
                return self._faster[func](*args, **kwargs or {})
        if func not in (F.linear, F.conv2d, torch.Tensor.matmul):
            return func(*args, **kwargs or {})
        kind = torch.bfloat16 if func is torch.Tensor.matmul else args[1].dtype
        rounded = (a.to(kind).float() if isinstance(a, torch.Tensor) else a for a in args)
        with torch.autocast("cpu", enabled=False):
            return func(*rounded, **kwargs or {}).to(kind)


class Emulated(Encoder):
    def _best_kernels(self):
        return Rounding(self._model)


def cohort(shared: Path, out: Path, name: str, precision: str) -> Path:
    """Training and validation tiles keep the embeddings that come with the data."""
    if (out / "manifest.csv").exists():
        return out / "manifest.csv"
    tiles = pq.read_table(shared / "data" / "mosaic" / "tiles")
    tested, values = tiles["split"].to_numpy() == "test", np.stack(tiles[name].to_numpy())
    pixels = np.stack([Image.open(io.BytesIO(j)) for j in tiles["jpeg"].filter(tested).to_pylist()])
    kind = Encoder if supports(precision, "cpu") else Emulated
    card = resolve_encoder(EncoderSpec(source=name, input_px=INPUT_PX[name]), out)
    values = values.astype(np.float32)
    values[tested] = kind(card, "cpu", precision).embed(pixels)["embedding"]
    (out / "tiles").mkdir(parents=True)
    tiles = tiles.drop_columns(name).append_column(name, pa.array(list(values)))
    pq.write_table(tiles, out / "tiles" / "all.parquet")
    shutil.copy(shared / "data" / "mosaic" / "outlines.parquet", out)
    options = ("--size", "paper", "--features", name, "--parts", out)
    subprocess.run([sys.executable, shared / "tools" / "mosaic.py", out, *options], check=True)
    return out / "manifest.csv"


def main(out: Path, shared: Path) -> None:
    for name in INPUT_PX:
        exact, quick = (cohort(shared, out / name / p, name, p) for p in ("fp32", "bf16"))
        with local_ray():
            for job in ("localize", "grid-search"):
                fitted = raysod.submit(job, manifest=exact, out=exact.parent, report=False)
                again = {"manifest": quick, "out": quick.parent, "name": job, "exports": None}
                moved = raysod.submit("predict", model=fitted.folder, report=False, **again)
                first, second = (run.summary["metrics"]["test_ap"] for run in (fitted, moved))
                print(f"{name}, {job}: AP {first:.4f} in fp32, {second:.4f} in bf16", flush=True)


if __name__ == "__main__":
    main(*(Path(word).absolute() for word in sys.argv[1:]))
