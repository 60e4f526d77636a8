"""Fuzz the annotation readers: each input must give a valid shape or an InputError, in time.

    python -m benchmarks.fuzz_annotations asap aperio geojson mask --seconds 600

Inputs are mutations of valid files, of their structure and of their bytes. Input number `n` depends
only on the seed and `n`. Failing inputs are saved in the output directory.
"""

import argparse
import copy
import faulthandler
import io
import itertools
import json
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from raysod.cohort import read_annotation
from raysod.config.annotations import AnnotationSettings
from raysod.errors import InputError

SLIDE_SIZE = (1000, 1000)
HANG_TIMEOUT_S = 60
GROUPS = ["Tumor"] * 6 + ["_2", "normal", "None", "", "stroma", "tumor 2", "Benign"]
TEXTS = ["", " ", "0", "1", "2", "3", "-1", "1e308", "1e-320", "nan", "inf", "1,5", "²", "٣"]
TEXTS += ["9" * 5000, "None", "Tumor", "a:" * 50, "Polygon", "Rectangle", "Ellipse", "true"]
JSON_VALUES = [None, True, 0, -1, 1e308, 10**400, float("nan"), [], {}, [[]], [None], *TEXTS]
JSON_KEYS = ["type", "plane", "isEllipse", "classification", "names", "name", "metadata", "color"]
JSON_KEYS += ["childObjects", "objectType", "label", "geometry", "geometries", "root", "id"]
SETTINGS = [
    AnnotationSettings(),
    AnnotationSettings(classes=["tumor", "unclassified"], mask_values=[1, 255]),
    AnnotationSettings(ignored_groups=["stroma"], mask_values=["#ff0000", 2, -1, 10**30]),
]


def generate_ring(rng: random.Random) -> list[list[float]]:
    """Return random vertices: on a coarse grid they coincide and are collinear."""
    step, vertex_count = rng.choice([1e-9, 1, 250]), rng.choice([0, 1, 2, 2, 3, 4, 4, 4, 9, 40])
    return [
        [round(rng.uniform(0, 1000) / step) * step for _ in range(2)] for _ in range(vertex_count)
    ]


def generate_asap(rng: random.Random) -> tuple[str, bytes]:
    add = ElementTree.SubElement
    root = ElementTree.Element("ASAP_Annotations")
    annotations, groups = add(root, "Annotations"), add(root, "AnnotationGroups")
    for index in range(rng.randint(1, 5)):
        shape_type = rng.choice(["Polygon"] * 6 + ["Spline", "Rectangle", "Dot"])
        attributes = {"Name": f"_{index}", "Type": shape_type, "PartOfGroup": rng.choice(GROUPS)}
        coordinates = add(add(annotations, "Annotation", attributes, Color="#fff"), "Coordinates")
        for order, (x, y) in enumerate(generate_ring(rng)):
            add(coordinates, "Coordinate", Order=str(order), X=str(x), Y=str(y))
    add(add(groups, "Group", Name=rng.choice(GROUPS), PartOfGroup=rng.choice(GROUPS)), "Attributes")
    return ".xml", mutate_xml(root, rng)


def generate_aperio(rng: random.Random) -> tuple[str, bytes]:
    add = ElementTree.SubElement
    root = ElementTree.Element("Annotations", MicronsPerPixel="0.5")
    for index in range(rng.randint(1, 3)):
        layer_type = rng.choice("4443")
        layer = add(root, "Annotation", Id=str(index), Name=rng.choice(GROUPS), Type=layer_type)
        regions = add(layer, "Regions")
        for _ in range(rng.randint(0, 3)):
            attributes = {"Type": rng.choice("00000000124"), "NegativeROA": rng.choice("001")}
            region = add(regions, "Region", attributes, Text=rng.choice(["", "", "1", "Tumor"]))
            label = rng.choice([""] * 20 + GROUPS)
            add(add(region, "Attributes"), "Attribute", Name="1", Value=label)
            vertices = add(region, "Vertices")
            for x, y in generate_ring(rng):
                add(vertices, "Vertex", X=str(x), Y=str(y), Z="0")
    return ".xml", mutate_xml(root, rng)


def mutate_xml(root: ElementTree.Element, rng: random.Random) -> bytes:
    for _ in range(rng.choice([0, 1, 1, 4])):
        elements = list(root.iter())
        containers = [element for element in elements if len(element)] or elements
        target, other = rng.choice(rng.choice([elements, containers])), rng.choice(elements)
        match rng.randrange(6):
            case 0 | 1 if target.attrib:
                target.set(rng.choice(list(target.attrib)), rng.choice(TEXTS))
            case 2 if target.attrib:
                del target.attrib[rng.choice(list(target.attrib))]
            case 3:
                target.append(copy.deepcopy(other))
            case 4:
                target.tag = other.tag
            case _:
                target[:] = rng.sample(list(target), rng.randint(0, len(target)))
    return ElementTree.tostring(root, rng.choice(["utf-8", "utf-8", "utf-16"]))


def generate_feature(rng: random.Random) -> dict[str, Any]:
    rings = [generate_ring(rng) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    geometry = rng.choice(
        [
            {"type": "Polygon", "coordinates": rings},
            {"type": "Polygon", "coordinates": rings[:1], "isEllipse": True},
            {"type": "MultiPolygon", "coordinates": [[ring] for ring in rings]},
            {"type": "GeometryCollection", "geometries": [{"type": "Polygon", "coordinates": []}]},
            {"type": "LineString", "coordinates": rings[0], "plane": {"c": -1, "z": 0, "t": 0}},
        ]
    )
    properties = {
        "objectType": rng.choice(["annotation"] * 4 + ["cell", "tmaCore"]),
        "classification": {"name": rng.choice(GROUPS)},
        "childObjects": [generate_feature(rng)] if rng.random() < 0.2 else [],
    }
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def list_containers(node: Any) -> list[Any]:
    if not isinstance(node, dict | list):
        return []
    members = node.values() if isinstance(node, dict) else node
    return [node, *(container for member in members for container in list_containers(member))]


def generate_geojson(rng: random.Random) -> tuple[str, bytes]:
    features = [generate_feature(rng) for _ in range(rng.randint(1, 4))]
    document = {"type": "FeatureCollection", "features": features}
    for _ in range(rng.choice([0, 1, 1, 4])):
        containers = list_containers(document)
        objects = [container for container in containers if isinstance(container, dict)]
        target = rng.choice(rng.choice([containers, objects]))
        value = copy.deepcopy(rng.choice(rng.choice([JSON_VALUES, JSON_VALUES, containers])))
        if isinstance(target, dict):
            target[rng.choice([*target, rng.choice(JSON_KEYS)])] = value
        else:
            index = rng.randint(0, len(target))
            target[index : index + 1] = [value]
    return ".geojson", json.dumps(document).encode()


def generate_mask(rng: random.Random) -> tuple[str, bytes]:
    side, repeat_count = rng.choice([1, 4, 8]), rng.choice([1, 4])
    labels = np.random.default_rng(rng.getrandbits(32)).integers(
        rng.choice([2, 2, 3]), size=side**2
    )
    labels = labels.reshape(side, side).repeat(repeat_count, 0).repeat(repeat_count, 1)
    pixels = (labels * rng.choice([1, 255])).astype(np.uint8)
    file = io.BytesIO()
    match rng.choice(["pillow", "pillow", "tifffile", "tifffile", "png16"]):
        case "png16":
            samples = np.dstack([pixels.astype(np.uint16)] * rng.randint(1, 4))
            return ".png", bytes(imagecodecs.png_encode(samples))
        case "pillow":
            image_format = rng.choice(["png", "png", "gif", "bmp", "tiff"])
            modes = ["1", "L", "P", "RGB", "RGBA"] + ([] if image_format == "bmp" else ["LA"])
            mode = rng.choice(modes)
            options = {"transparency": 1} if mode in "LP" and rng.random() < 0.3 else {}
            Image.fromarray(pixels).convert(mode).save(file, image_format, **options)
            return f".{image_format}", file.getvalue()
    pixels = pixels.astype(rng.choice([np.uint8, np.uint16, np.int32, np.float32]))
    samples = np.dstack([pixels] * rng.randint(2, 4)) if rng.random() < 0.3 else pixels
    options = {
        "tile": rng.choice([None, (16, 16)]),
        "compression": rng.choice([None, "zlib", "lzw", "packbits"]),
        "metadata": rng.choice([None, {}]),
    }
    with tifffile.TiffWriter(file, bigtiff=rng.random() < 0.2) as tiff:
        tiff.write(samples, **options)
        if rng.random() < 0.3:
            tiff.write(samples[::2, ::2], subfiletype=1, **options)
    return ".tif", file.getvalue()


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    mutated = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randint(0, min(len(mutated), rng.choice([250, len(mutated)])))
        match rng.randrange(8):
            case 0:
                del mutated[start : start + rng.choice([1, 16, len(mutated)])]
            case 1:
                mutated[start:start] = mutated[rng.randint(0, start) : start]
            case _:
                mutated[start : start + 1] = [rng.choice([0, 1, 255, rng.randrange(256)])]
    return bytes(mutated)


GENERATORS: dict[str, Callable[[random.Random], tuple[str, bytes]]] = {
    "asap": generate_asap,
    "aperio": generate_aperio,
    "geojson": generate_geojson,
    "mask": generate_mask,
}


def run_case(reader: str, seed: int, index: int, directory: Path) -> str:
    """Return "read" or "refused"; raise if the reader does anything else."""
    rng = random.Random(f"{seed}:{index}")
    suffix, data = GENERATORS[reader](rng)
    if rng.random() < (0.8 if reader == "mask" else 0.25):
        data = mutate_bytes(data, rng)
    path = directory / f"{reader}{suffix}"
    path.write_bytes(data)
    try:
        lesion = read_annotation(path, rng.choice(SETTINGS), size=SLIDE_SIZE, mpp=0.5)
    except InputError as error:
        assert str(error).startswith(f"{path}: "), error
        return "refused"
    except Exception:
        path.copy(path.with_stem(f"{reader}-{index}"))
        raise
    assert lesion.is_valid and lesion.geom_type == "MultiPolygon", lesion.wkt
    assert 0 <= lesion.area <= SLIDE_SIZE[0] * SLIDE_SIZE[1] * (1 + 1e-9), lesion.area
    return "read"


def fuzz_reader(reader: str, seed: int, duration_s: float, directory: Path) -> int:
    """Print the outcome counts, and return the number of failures."""
    counts, max_elapsed_s, deadline = Counter[str](), 0.0, time.monotonic() + duration_s
    for index in itertools.count():
        if (start := time.monotonic()) > deadline:
            break
        # Unlike a signal handler, this also interrupts a loop in native code.
        faulthandler.dump_traceback_later(HANG_TIMEOUT_S, exit=True)
        try:
            counts[run_case(reader, seed, index, directory)] += 1
        except Exception:
            counts["failed"] += 1
            print(f"{reader}, input {index}: {traceback.format_exc(limit=-3)}", file=sys.stderr)
        max_elapsed_s = max(max_elapsed_s, time.monotonic() - start)
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{reader}: {counts.total()} inputs, {counts['read']} read, {counts['refused']} refused, "
        f"{counts['failed']} failed; slowest {max_elapsed_s:.2f} s",
        flush=True,
    )
    return counts["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="+", choices=GENERATORS)
    parser.add_argument("--seconds", type=float, default=600, help="duration for each reader")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="output directory; default: a temporary one")
    arguments = parser.parse_args()
    directory = arguments.out or Path(tempfile.mkdtemp(prefix="fuzz-annotations-"))
    directory.mkdir(parents=True, exist_ok=True)
    print(f"Inputs are written to {directory}", flush=True)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    failure_count = sum(
        fuzz_reader(reader, arguments.seed, arguments.seconds, directory)
        for reader in arguments.readers
    )
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
