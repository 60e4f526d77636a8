"""Aperio ImageScope's XML, and HALO's dialect of it."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.cohort.outlines import (
    UNCLASSIFIED,
    AnnotationError,
    Outline,
    build_ellipse,
    build_rectangle,
    expand_name,
    polygon,
    subtract,
)
from raysod.cohort.xml_elements import Element, Schema

_LAYER_ATTRIBUTES = """Id Name Type ReadOnly NameReadOnly LineColorReadOnly Incremental LineColor
    Visible Selected MarkupImagePath MacroName InputAnnotationId"""
_REGION_ATTRIBUTES = """Id Type Text NegativeROA Zoom Selected ImageLocation ImageFocus Length Area
    LengthMicrons AreaMicrons InputRegionId Analyze DisplayId HasEndcaps"""
APERIO_SCHEMA = Schema(
    parents={
        "Annotation": ["Annotations"],
        "Attributes": ["Annotation", "Region"],
        "Attribute": ["Attributes"],
        "Regions": ["Annotation"],
        "Region": ["Regions", "Annotation"],
        "Vertices": ["Region"],
        "Vertex": ["Vertices", "Region"],
        "V": ["Vertices", "Region"],
    },
    attributes={
        "Annotations": frozenset(["MicronsPerPixel"]),
        "Annotation": frozenset(_LAYER_ATTRIBUTES.split()),
        "Attribute": frozenset(["Name", "Id", "Value", "DisplayColor"]),
        "Regions": frozenset(),
        "Region": frozenset(_REGION_ATTRIBUTES.split()),
        "Vertices": frozenset(),
        "Vertex": frozenset("XYZ"),
        "V": frozenset("XYZ"),
    },
    wrappers=["Attributes", "Regions", "Vertices"],
    skipped=["RegionAttributeHeaders", "OutputAttributes", "Plots", "Comments"],
)
_POLYGON_TYPES = {"0", "polygon", ""}
_RECTANGLE_TYPES = {"1", "rectangle"}
_ELLIPSE_TYPES = {"2", "ellipse"}
_POINT_AND_LINE_TYPES = {"3", "4", "5", "ruler", "pin"}
_ANALYSIS_LAYER_TYPE = "3"
_BOOLEANS = {"": False, "0": False, "false": False, "1": True, "true": True}
_MIN_SAMPLED_ELLIPSE_VERTICES = 8
_MAX_MPP_RATIO = 1.2
_STROKE_JOIN_DISTANCE = 30
"""Pixels within which the ends of two open strokes meet, as in ASAP's ImageScope importer."""


class _Region(NamedTuple):
    element: Element
    vertices: NDArray[np.float64]
    shape: shapely.Geometry
    is_negative: bool


def read_aperio(root: Element, mpp: float | None) -> list[Outline]:
    _check_pixel_size(root.get("MicronsPerPixel"), mpp)
    layers = _read_layers(root)
    _check_focal_planes([region for _, regions in layers for region in regions])
    # People tell unnamed layers apart by color, so several cannot be taken for one class.
    needs_layer_names = sum(any(map(_is_positive_area, regions)) for _, regions in layers) > 1
    outlines = []
    for number, (layer, regions) in enumerate(layers, 1):
        layer_labels = [*expand_name(layer.get("Name")), *_read_attribute_labels(layer)]
        layer_name = layer.get("Name") or f"Layer {layer.get('Id') or number}"
        layer_groups = [*layer_labels, layer_name] if needs_layer_names else [*layer_labels]
        if not expand_name(layer.get("Name")):
            layer_groups.append(UNCLASSIFIED)
        outlines += _build_layer_outlines(layer, regions, layer_groups)
    return outlines


def _is_positive_area(region: _Region) -> bool:
    return not region.is_negative and not region.shape.is_empty


def _read_layers(root: Element) -> list[tuple[Element, list[_Region]]]:
    """Return each layer's regions, without those that an analysis copied from a drawn layer."""
    layers = [
        (layer, [_read_region(element) for element in layer.find_children("Region")])
        for layer in root.find_children("Annotation")
    ]
    drawn_vertices = {
        region.vertices.tobytes()
        for layer, regions in layers
        if layer.get("Type") != _ANALYSIS_LAYER_TYPE
        for region in regions
    }
    for layer, regions in layers:
        if layer.get("Type") == _ANALYSIS_LAYER_TYPE:
            regions[:] = [r for r in regions if r.vertices.tobytes() not in drawn_vertices]
    return layers


def _read_region(element: Element) -> _Region:
    negative = element.get("NegativeROA")
    if negative.lower() not in _BOOLEANS:
        raise AnnotationError(
            f"has NegativeROA={negative!r} on line {element.line}; expected 0 or 1"
        )
    vertices = element.parse_vertices()
    return _Region(element, vertices, _build_shape(element, vertices), _BOOLEANS[negative.lower()])


def _build_shape(element: Element, vertices: NDArray) -> shapely.Geometry:
    shape_type = element.get("Type").lower()
    if shape_type in _POINT_AND_LINE_TYPES:
        return shapely.Polygon()
    if shape_type in _POLYGON_TYPES:
        return polygon(vertices)
    if shape_type in _RECTANGLE_TYPES:
        return build_rectangle(vertices)
    if shape_type not in _ELLIPSE_TYPES:
        raise AnnotationError(
            f"has the unknown region Type {element.get('Type')!r} on line {element.line}"
        )
    if len(vertices) == 2:
        return build_ellipse(vertices)
    if 2 < len(vertices) < _MIN_SAMPLED_ELLIPSE_VERTICES:
        raise AnnotationError(
            f"has an ellipse with {len(vertices)} vertices on line {element.line}; "
            "expected 2 corners of its bounding box"
        )
    return polygon(vertices)


def _build_layer_outlines(
    layer: Element, regions: list[_Region], layer_groups: list[str]
) -> list[Outline]:
    error = _describe_joined_strokes(regions)
    holes = [region.shape for region in regions if region.is_negative]
    outlines = []
    if not any(map(_is_positive_area, regions)):
        outlines += [Outline(hole, excluded=True, error=error) for hole in holes]
    positives = [
        region
        for region in regions
        if not region.is_negative
        and region.element.get("Type").lower() not in _POINT_AND_LINE_TYPES
    ]
    text_counts = Counter(region.element.get("Text") for region in positives)
    numbers = {text: count for text, count in text_counts.items() if text.isdecimal()}
    # Distinct numbers count the regions. Numbers that repeat are classes, such as grades.
    numbers_are_classes = len(numbers) > 1 and max(numbers.values()) > 1
    shapes = subtract([region.shape for region in positives], holes)
    for region, shape in zip(positives, shapes, strict=True):
        text = region.element.get("Text")
        labels = [text] if text in numbers and numbers_are_classes else expand_name(text)
        if layer.get("Type") != _ANALYSIS_LAYER_TYPE:
            labels += _read_attribute_labels(region.element)
        groups = dict.fromkeys([*labels, *layer_groups, *([text] if text in numbers else [])])
        outlines.append(Outline(shape, tuple(groups), has_free_labels=True, error=error))
    return outlines


def _read_attribute_labels(element: Element) -> list[str]:
    """Return each <Attribute>'s Value, or its Name where a descriptive Name stands alone."""
    if element.tag == "Annotation" and element.get("Type") == _ANALYSIS_LAYER_TYPE:
        return []  # They are the parameters and results of the algorithm.
    labels = []
    for attribute in element.find_children("Attribute"):
        if value := attribute.get("Value"):
            labels += expand_name(value) or [value]
        elif attribute.get("Name").lower() != "description":
            labels += expand_name(attribute.get("Name"))
    return labels


def _describe_joined_strokes(regions: list[_Region]) -> str:
    """Return an error if two open strokes meet: closing each alone would lose the area between."""
    strokes = [region for region in regions if _is_open_stroke(region)]
    ends = [shapely.multipoints(stroke.vertices[[0, -1]]) for stroke in strokes]
    tree = shapely.STRtree(ends)
    for stroke, stroke_ends in zip(strokes, ends, strict=True):
        if len(tree.query(stroke_ends, "dwithin", _STROKE_JOIN_DISTANCE)) > 1:
            return (
                f"has an open stroke on line {stroke.element.line} that another region continues; "
                "redraw the outline as one closed region"
            )
    return ""


def _is_open_stroke(region: _Region) -> bool:
    if region.element.get("Type").lower() not in _POLYGON_TYPES or len(region.vertices) < 3:
        return False
    edge_lengths = np.linalg.norm(np.diff(region.vertices, axis=0), axis=1)
    gap = np.linalg.norm(region.vertices[0] - region.vertices[-1])
    return bool(gap > max(_STROKE_JOIN_DISTANCE, 3 * edge_lengths.max(), edge_lengths.sum() / 10))


def _check_focal_planes(regions: list[_Region]) -> None:
    texts = {
        vertex.get("Z", "")
        for region in regions
        if not region.shape.is_empty
        for vertex in region.element.vertices
    }
    planes = {_parse_float("Z", text.strip() or "0") for text in texts}
    if len(planes) > 1:
        raise AnnotationError(
            f"has regions on {len(planes)} focal planes, from Z={min(planes):g} to "
            f"Z={max(planes):g}; keep those of one plane"
        )


def _check_pixel_size(text: str, mpp: float | None) -> None:
    if mpp is None or not text:
        return
    stated_mpp = _parse_float("MicronsPerPixel", text)
    if stated_mpp > 0 and not 1 / _MAX_MPP_RATIO <= stated_mpp / mpp <= _MAX_MPP_RATIO:
        raise AnnotationError(
            f"has MicronsPerPixel={stated_mpp:g}, but its slide has {mpp:g}; check that it was "
            "drawn on this scan, and if so remove the attribute"
        )


def _parse_float(name: str, text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError as error:
        raise AnnotationError(f"has {name}={text!r}; expected a number") from error
