"""Finding the slides in a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from raysod.cohort.feature_paths import FEATURE_SUFFIXES, get_table_store, is_feature_store
from raysod.errors import InputError, reason
from raysod.storage.paths import is_remote, listing

SLIDE_SUFFIXES = frozenset(
    {".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".ndpi", ".vms", ".vmu", ".scn"}
    | {".mrxs", ".svslide", ".bif", ".czi", ".avs", ".dcm", ".png", ".jpg", ".jpeg", ".ozx"}
)
UNSUPPORTED_SUFFIXES = frozenset({".vsi", ".isyntax", ".i2syntax"})
"""These count as slides, so that the reader's error names a converter."""
_OWN_RECORDS = frozenset({"run.json", "_store.json"})
"""They mark raysod's own outputs, whose heatmaps would otherwise be taken for slides."""


def default_id(path: Path) -> str:
    """A file's or a Zarr store's name without its extension; any other directory's whole name."""
    path = get_table_store(path) or path
    if path.suffix.lower() == ".zarr":
        is_folder = False
    elif is_remote(path):
        is_folder = path.suffix.lower() not in SLIDE_SUFFIXES | FEATURE_SUFFIXES and path.is_dir()
    else:
        is_folder = os.path.isdir(path)  # noqa: PTH112 - is_dir can raise
    name = path.name if is_folder else path.stem
    if name.lower().endswith(".ome"):
        name = name[: -len(".ome")]
    return unicodedata.normalize("NFC", name)


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, but in order, without hidden names, and through links, each folder once."""
    seen, pending = set(), [root]
    while pending:
        if (folder := pending.pop()).resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            folders, files = listing(folder)
        except OSError as error:
            raise InputError(f"{folder}: cannot be listed: {reason(error)}") from error
        folders = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        yield folder, folders, [name for name in files if not name.startswith(".")]
        pending += [folder / name for name in reversed(folders)]


def find_slides(root: Path) -> tuple[list[Path], list[Path]]:
    """The slides at any depth under `root`, and the files and feature stores that are not."""
    slides: list[Path] = []
    ignored: list[Path] = []
    for folder, folders, files in walk(root):
        if folder != root and _OWN_RECORDS.intersection(files):
            folders.clear()
            continue
        paths = [folder / name for name in files]
        suffixes = [path.suffix.lower() for path in paths]
        data = {path.stem for path in paths if path.suffix.lower() == ".mrxs"}
        for name in folders:
            if name.lower().endswith(".zarr"):
                data.add(name)
                (ignored if is_feature_store(folder / name) else slides).append(folder / name)
        folders[:] = [name for name in folders if name not in data]
        # The pixels of a Hamamatsu VMS slide are JPEG files named after it.
        parts = tuple(path.stem for path in paths if path.suffix.lower() == ".vms")
        if dicom := [path for path in paths if path.suffix.lower() == ".dcm"]:
            # A series takes its folder's name, unless it is one file among other slides.
            alone = len(dicom) == 1 and len(SLIDE_SUFFIXES.intersection(suffixes)) > 1
            slides.append(dicom[0] if alone else folder)
        for path, suffix in zip(paths, suffixes, strict=True):
            if suffix == ".dcm" or (suffix == ".jpg" and path.name.startswith(parts)):
                continue
            (slides if suffix in SLIDE_SUFFIXES else ignored).append(path)
    if unsupported := [path for path in ignored if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        converted_ids = set(map(default_id, slides))
        unconverted = {path for path in unsupported if default_id(path) not in converted_ids}
        return slides + sorted(unconverted), [path for path in ignored if path not in unconverted]
    return slides, ignored
