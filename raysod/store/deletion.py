"""Deletes embeddings. No job does."""

import re
from collections.abc import Sequence
from pathlib import Path

from raysod.config.base import suggestion
from raysod.errors import InputError
from raysod.storage.locks import Busy, locked_now
from raysod.storage.paths import is_remote, reach
from raysod.store.features import FeatureSet


def delete_from_store(store: Path, encoder: str, slide_ids: Sequence[str] | None) -> int:
    """Delete the embeddings of `slide_ids`, or all, and return the number of slides deleted."""
    if is_remote(store) and re.search(r"[*?\[]", str(store)):
        raise InputError(f"--store {store}: an address may not hold *, ? or [")
    reach(store)
    names = [path.parent.name for path in store.glob("*/_store.json")]
    if not names:
        raise InputError(f"--store {store} holds no embeddings; a store is like run/embeddings")
    if encoder not in names:
        raise InputError(f"{store} has no encoder '{encoder}'; {suggestion(encoder, names)}")
    features = FeatureSet(store / encoder)
    try:
        with locked_now(features.lock):
            if slide_ids is None:
                return features.clear()
            paths = {slide_id: features.path(slide_id) for slide_id in slide_ids}
            if missing := [slide_id for slide_id, path in paths.items() if not path.exists()]:
                raise InputError(*(f"{features.folder} has no slide '{id_}'" for id_ in missing))
            for path in paths.values():
                path.unlink()
            return len(paths)
    except Busy:
        raise InputError(f"a running job is writing to {features.folder}; stop it first") from None
