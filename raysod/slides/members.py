"""Which files make up a slide."""

import configparser
import stat
from pathlib import Path

from raysod.errors import SlideError
from raysod.slides.faults import blaming
from raysod.storage.paths import exists, listing, opened

HEADER_BYTES = 512
"""How much of the start of a file identifies its format."""
_WHOLE_SLIDE_CLASS, _SERIES_TAG = b"1.2.840.10008.5.1.4.1.1.77.1.6", 0x0020000E


def slide_files(path: Path) -> list[Path]:
    """The files whose contents decide the slide's pixels, in an order that survives a copy."""
    with blaming(path):
        if stat.S_ISDIR(path.stat().st_mode):
            return _list_zarr_files(path) if is_zarr_directory(path) else _series(dicom_entry(path))
        suffix = path.suffix.lower()
        if suffix == ".mrxs":
            data = mirax_folder(path).iterdir()
            return [path, *sorted(f for f in data if f.suffix.lower() in (".dat", ".ini"))]
        if suffix in (".vms", ".vmu"):
            return [path, *_named_in(path)]
        return _series(path) if _is_dicom_slide(path) else [path]


def is_zarr_directory(directory: Path) -> bool:
    return any(exists(directory / name) for name in ("zarr.json", ".zgroup", ".zarray"))


def _list_zarr_files(directory: Path) -> list[Path]:
    """List metadata and chunks, without the labels and tables that analysis tools add later."""
    subdirectories, names = listing(directory)
    paths = [
        directory / name
        for name in names
        if not name.startswith(".") or name in (".zgroup", ".zarray", ".zattrs")
    ]
    for name in subdirectories:
        if name not in ("labels", "tables") and not name.startswith("."):
            paths += _list_zarr_files(directory / name)
    return paths


def mirax_folder(path: Path) -> Path:
    """Where an MRXS slide keeps its pixels. The file itself is only a JPEG preview."""
    folder = path.with_suffix("")
    if not (folder / "Slidedat.ini").is_file():
        raise SlideError(f"its data folder, with Slidedat.ini, is not at {folder}")
    return folder


def dicom_entry(folder: Path) -> Path:
    """A file through which OpenSlide opens the one DICOM slide in `folder`."""
    files = [file for file in sorted(folder.iterdir()) if _is_dicom_slide(file)]
    if not files:
        raise SlideError("it is a directory that holds no DICOM slide and is not an OME-Zarr image")
    if not set(files) <= set(_series(files[0])):
        raise SlideError("it holds several DICOM slides; name one file of each in the manifest")
    return files[0]


def _is_dicom_slide(path: Path) -> bool:
    if not path.is_file():
        return False
    with opened(path) as file:
        return has_dicom_slide_header(file.read(HEADER_BYTES))


def has_dicom_slide_header(header: bytes) -> bool:
    return header[128:132] == b"DICM" and _WHOLE_SLIDE_CLASS in header


def _series(entry: Path) -> list[Path]:
    own = _series_id(entry)
    return [
        file
        for file in sorted(entry.parent.iterdir())
        if file == entry or (own and _is_dicom_slide(file) and _series_id(file) == own)
    ]


def _series_id(path: Path) -> str | None:
    from pydicom.filereader import read_partial

    with opened(path) as file:
        header = read_partial(file, stop_when=lambda tag, *_: tag > _SERIES_TAG)
    return header.get("SeriesInstanceUID")


def _named_in(index: Path) -> list[Path]:
    """Hamamatsu's VMS and VMU files are indexes of the images beside them."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(index.read_text(encoding="utf-8"))
    return [
        index.parent / name
        for section in parser.values()
        for key, name in section.items()
        if key.startswith(("imagefile", "mapfile"))
    ]
