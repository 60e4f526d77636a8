"""Writing a feature set out for other tools."""

import re
from pathlib import Path

from raysod.errors import InputError
from raysod.files import file_stem
from raysod.store.features import FeatureSet
from raysod.store.foreign import write_trident


def export_trident(folder: Path, out: Path, *, overwrite: bool = False) -> int:
    """Write each slide as `out/<slide id>.h5`, and give their number."""
    features = FeatureSet(folder)
    if (record := features.record()) is None:
        raise InputError(f"{folder} is not one encoder's folder of a store, as run/embeddings/clip")
    ids = features.slide_ids()
    # Other tools find a slide by its file's name, so an id is altered only if it cannot be one.
    plain = [re.fullmatch(r"\w[\w .,+=()@#-]{0,199}", slide_id) for slide_id in ids]
    paths = [
        out / f"{id_ if ok else file_stem(id_)}.h5" for id_, ok in zip(ids, plain, strict=True)
    ]
    if not overwrite and (taken := [path for path in paths if path.exists()]):
        raise InputError(f"{taken[0]} exists; give another --out, or --overwrite")
    recipe = record["recipe"]
    encoder = recipe.get("imported", {}).get("encoder") or features.name
    seen = features.read_seen()
    if recipe.get("encoder", {}).get("library") == "raysod" and not seen:
        raise InputError(
            f"{folder} has no record of the slides that its encoder was trained on; run `raysod"
            " submit embed` with that encoder and store once, which adds the record"
        )
    slides = features.describe_all(ids)
    for slide_id, path in zip(ids, paths, strict=True):
        provenance = (
            {"seen": seen, "fingerprint": slides[slide_id].source.content} if seen else None
        )
        grid = features.read_optional_grid(slide_id)
        tile_px = recipe["tiling"]["tile_px"] if "tiling" in recipe else None
        write_trident(path, slide_id, grid, features.read(slide_id), tile_px, encoder, provenance)
    return len(ids)
