"""How a feature set is made, and whether the store's was made the same way."""

import math
from collections.abc import Mapping
from typing import Any

from raysod.config.jobs import Job
from raysod.config.tiling import Tiling
from raysod.encoders.card import EncoderCard
from raysod.files import differences
from raysod.store.features import FeatureSet
from raysod.store.foreign import FeatureFile

type Recipe = dict[str, Any]

_SAME_SCALE = 0.3
"""Scanners' "20×" is anything from 0.44 to 0.55 µm/px; the next magnification is twice that."""


def encoder_recipe(card: EncoderCard, tiling: Tiling) -> Recipe:
    return {"encoder": card.identity, "tiling": tiling.model_dump(mode="json")}


def import_recipe(about: FeatureFile) -> Recipe:
    tile_um = round(about.tile_size * about.mpp) if about.tile_size and about.mpp else None
    return {"imported": {"values": about.dim, "encoder": about.encoder, "tile_um": tile_um}}


def recipe_differences(old: Recipe, new: Recipe) -> list[str]:
    """Of imported features, only what both sides state is compared."""
    if "tiling" in old:
        # Validation adds the defaults of settings that are newer than the record.
        old = old | {"tiling": Tiling(**old["tiling"]).model_dump(mode="json")}
    if "imported" not in old or "imported" not in new:
        return differences(old, new)
    old, new = old["imported"], new["imported"]
    stated = [key for key in old if old[key] is not None and new[key] is not None]
    if "tile_um" in stated and math.isclose(old["tile_um"], new["tile_um"], rel_tol=_SAME_SCALE):
        stated.remove("tile_um")
    return differences({key: old[key] for key in stated}, {key: new[key] for key in stated})


def changes(job: Job, features: FeatureSet, recipe: Recipe) -> list[str]:
    """How the stored set differs from what this job would make."""
    if (record := features.record()) is None:
        return []
    changed = recipe_differences(record["recipe"], recipe)
    if job.precision == "fp32" and record["precision"] not in (None, "fp32"):
        changed += differences(record["precision"], "fp32", "precision")
    return changed


def recipe_conflicts(job: Job, recipes: Mapping[str, Recipe]) -> list[str]:
    """Why these sets may not go into the job's store."""
    conflicts = []
    for name, recipe in recipes.items():
        features = FeatureSet(job.store_folder / name)
        if features.record() is None and any(features.folder.glob("*.parquet")):
            conflicts.append(
                f"{features.folder} holds Parquet files that are not a store's, and are never"
                " overwritten; give another --store"
            )
        elif changed := "; ".join(changes(job, features, recipe)):
            alias = "a column features:ALIAS" if "imported" in recipe else "--encoder ALIAS=SOURCE"
            conflicts.append(
                f"{features.folder} was made another way ({changed}); give the same settings,"
                f" another --store, or another alias with {alias}"
            )
    return conflicts
