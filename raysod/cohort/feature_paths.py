"""Recognizing feature files by their paths, among the other files that their writers produce."""

import json
from contextlib import suppress
from pathlib import Path

FEATURE_SUFFIXES = frozenset({".h5", ".hdf5", ".pt", ".pth", ".npy", ".npz"})

_SIDECAR_DIRECTORIES = frozenset({"patches", "tiles", "coordinates"})
_SLIDE_LEVEL_DIRECTORIES = ("slide_features_", "slide_embeddings", "slide_latents", "patient_embed")
_PREVIEW_DIRECTORIES = frozenset(
    {"masks", "stitches", "thumbnails", "contours", "visualization", "preview"}
)


def is_feature_store(directory: Path) -> bool:
    """Return whether `directory` is a SpatialData store, as LazySlide writes, and not OME-Zarr."""
    for name in ("zarr.json", ".zattrs"):
        with suppress(OSError, ValueError, AttributeError):
            metadata = json.loads((directory / name).read_bytes())
            attributes = metadata.get("attributes", metadata)
            return not attributes.keys().isdisjoint(["spatialdata_attrs", "tile_spec"])
    return False


def get_table_store(path: Path) -> Path | None:
    """Return the store if `path` is `<store>.zarr/tables/<name>`."""
    store = path.parent.parent
    return store if path.parent.name == "tables" and store.suffix.lower() == ".zarr" else None


def is_feature_path(path: Path) -> bool:
    return (
        path.suffix.lower() in FEATURE_SUFFIXES
        or get_table_store(path) is not None
        or (path.suffix.lower() == ".zarr" and is_feature_store(path))
    )


def split_feature_files(
    root: Path, slides: list[Path], other_paths: list[Path]
) -> tuple[list[Path], list[Path]]:
    """Return the feature files under `root`, one per slide, and the paths that are not sidecars.

    There are no feature files if any of `slides` is more than a feature extractor's preview image.
    """
    paths = list(filter(is_feature_path, other_paths))
    path_set = set(paths)
    if not all(_is_preview(root, slide, path_set) for slide in slides):
        return [], other_paths
    pt_files = {_get_clam_key(path) for path in paths if "pt_files" in path.parts[-3:-1]}
    features = [
        path
        for path in paths
        if not _is_auxiliary(root, path)
        # The reader takes the coordinates of a file in pt_files from its copy in h5_files.
        and not ("h5_files" in path.parts[-3:-1] and _get_clam_key(path) in pt_files)
    ]
    if not features:
        return [], other_paths
    return features, [
        path
        for path in other_paths
        if path not in path_set and not path.name.endswith(".meta.json")
    ]


def _list_directories(root: Path, path: Path) -> tuple[str, ...]:
    return path.parts[len(root.parts) : -1]


def _is_preview(root: Path, image: Path, feature_paths: set[Path]) -> bool:
    """STAMP writes `<slide>.jpg` beside `<slide>.h5`; other tools use directories."""
    return image.suffix.lower() in (".jpg", ".png") and (
        not _PREVIEW_DIRECTORIES.isdisjoint(_list_directories(root, image))
        or (image.suffix == ".jpg" and image.with_suffix(".h5") in feature_paths)
    )


def _is_auxiliary(root: Path, path: Path) -> bool:
    """Return whether `path` holds coordinates or slide-level embeddings."""
    directories = _list_directories(root, path)
    return (
        path.name.endswith((".coordinates.npz", ".tiles.npz", "_patches.h5"))
        or not _SIDECAR_DIRECTORIES.isdisjoint(directories[-1:])
        or any(name.startswith(_SLIDE_LEVEL_DIRECTORIES) for name in directories)
    )


def _get_clam_key(path: Path) -> tuple[str, ...]:
    return (*(part for part in path.parts[:-1] if part not in ("pt_files", "h5_files")), path.stem)
