"""The demo's cohort: synthetic H&E-like slides, their lesions' outlines, and a manifest."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from raysod.errors import InputError
from raysod.files import atomic, digest
from raysod.slides.histology import MPP, draw_section
from raysod.slides.pixels import Pixels, resize

_STORED_TILE_PX = 256


def write_cohort(
    folder: Path, seed: int = 0, *, slides: int = 28, tiles: int = 125, tile_px: int = 224
) -> Path:
    """Write what `folder` still lacks, and return the manifest's path.

    Every other slide has a tumour, and every split has both classes. A slide holds about `tiles`
    tissue tiles when it is cut at `tile_px` and 0.5 µm/px.
    """
    if slides < 6 or tiles < 12 or tile_px < 32:
        raise InputError("a synthetic cohort needs at least 6 slides of 12 tiles of 32 px")
    # Slides drawn with other settings have the same names, and must not be taken for these.
    drawn = Path(f"slides-{digest([seed, tiles, tile_px])[:8]}")
    held_out = round(slides // 2 / 3.5)
    splits = ["test"] * held_out + ["val"] * held_out
    rows = [["slide_id", "slide", "label", "split", "annotation"]]
    for number in range(slides):
        pair, tumour = divmod(number, 2)
        label = "tumor" if tumour else "normal"
        name = f"synthetic_{label}_{pair + 1:02d}"
        slide, annotation = drawn / f"{name}.tif", drawn / f"{name}.xml"
        if not (folder / slide).exists() or (tumour and not (folder / annotation).exists()):
            rng = np.random.default_rng([seed, number])
            size = tiles * rng.uniform(0.8, 1.2)
            image, lesions = draw_section(rng, size, tile_px, bool(tumour))
            _write_pyramid(folder / slide, image)
            if tumour:
                _write_outlines(folder / annotation, lesions)
        split = splits[pair] if pair < len(splits) else "train"
        rows.append([name, slide.as_posix(), label, split, annotation.as_posix() if tumour else ""])
    manifest = folder / "manifest.csv"
    with atomic(manifest) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return manifest


def _write_pyramid(path: Path, image: Pixels) -> None:
    with atomic(path) as scratch, tifffile.TiffWriter(scratch) as tiff:
        for scale in (1, 4):
            tiff.write(
                resize(image, image.shape[1] // scale, image.shape[0] // scale),
                tile=(_STORED_TILE_PX, _STORED_TILE_PX),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 80},
                subfiletype=int(scale > 1),
                resolution=(1e4 / MPP / scale, 1e4 / MPP / scale),
                resolutionunit="CENTIMETER",
                description="Synthetic slide drawn by raysod; not human tissue",
                metadata=None,
                maxworkers=1,
            )


def _write_outlines(path: Path, lesions: list[NDArray]) -> None:
    root = ElementTree.Element("ASAP_Annotations")
    annotations = ElementTree.SubElement(root, "Annotations")
    for number, outline in enumerate(lesions):
        annotation = ElementTree.SubElement(
            annotations, "Annotation", Name=f"Lesion {number}", Type="Polygon", PartOfGroup="Tumor"
        )
        points = ElementTree.SubElement(annotation, "Coordinates")
        for order, (x, y) in enumerate(outline.tolist()):
            ElementTree.SubElement(points, "Coordinate", Order=str(order), X=str(x), Y=str(y))
    ElementTree.indent(root)
    with atomic(path) as scratch:
        ElementTree.ElementTree(root).write(scratch, encoding="utf-8", xml_declaration=True)
