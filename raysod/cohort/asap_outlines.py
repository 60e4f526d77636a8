"""ASAP's XML."""

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.cohort.outlines import (
    MAX_DEPTH,
    UNCLASSIFIED,
    AnnotationError,
    Outline,
    build_rectangle,
    expand_name,
    group_by_color,
    polygon,
)
from raysod.cohort.xml_elements import Element, Schema

ASAP_SCHEMA = Schema(
    parents={
        "Annotations": ["ASAP_Annotations"],
        "Annotation": ["Annotations", "ASAP_Annotations"],
        "Coordinates": ["Annotation"],
        "Coordinate": ["Coordinates", "Annotation"],
        "AnnotationGroups": ["ASAP_Annotations"],
        "Group": ["AnnotationGroups"],
        "Attributes": ["Group"],
        "Attribute": ["Attributes"],
    },
    attributes={
        "ASAP_Annotations": frozenset(),
        "Annotations": frozenset(),
        "Annotation": frozenset(["Name", "Type", "PartOfGroup", "Color"]),
        "Coordinates": frozenset(),
        "Coordinate": frozenset(["Order", "X", "Y"]),
        "Group": frozenset(["Name", "PartOfGroup", "Color"]),
    },
    wrappers=["Annotations", "Coordinates", "AnnotationGroups"],
    skipped=[],
)
_NO_GROUP = ("", "None")
_POINT_AND_LINE_TYPES = {"dot", "pointset", "measurement"}
# ASAP's own mask converter joins the vertices of all these with straight lines.
_POLYGON_TYPES = {"polygon", "spline", "none", ""}


def read_asap(root: Element) -> list[Outline]:
    parents = _read_group_parents(root)
    elements, outlines = root.find_children("Annotation"), []
    for element in elements:
        groups = _list_groups(element.get("PartOfGroup"), parents)
        groups = groups or [*expand_name(element.get("Name")), UNCLASSIFIED]
        is_ungrouped = groups == [UNCLASSIFIED]
        outlines.append(Outline(_build_shape(element), tuple(groups), is_ungrouped=is_ungrouped))
    return group_by_color(outlines, [element.get("Color").lower() for element in elements])


def _read_group_parents(root: Element) -> dict[str, str]:
    parents: dict[str, str] = {}
    for group in root.find_children("Group"):
        name, parent = group.get("Name"), group.get("PartOfGroup") or "None"
        if parents.setdefault(name, parent) != parent:
            raise AnnotationError(
                f"has two groups named {name!r}, in {parents[name]!r} and {parent!r}; rename one"
            )
    return parents


def _list_groups(group: str, parents: dict[str, str]) -> list[str]:
    """Return `group` and its ancestors, innermost first."""
    groups: list[str] = []
    while group not in (*_NO_GROUP, *groups):
        if len(groups) == MAX_DEPTH:
            raise AnnotationError(f"has groups nested deeper than the limit of {MAX_DEPTH} levels")
        groups.append(group)
        group = parents.get(group, "")
    return groups


def _build_shape(element: Element) -> shapely.Geometry:
    shape_type, vertices = element.get("Type").lower(), element.parse_vertices()
    if shape_type in _POINT_AND_LINE_TYPES:
        return shapely.Polygon()
    if shape_type == "rectangle":
        return build_rectangle(vertices)
    if shape_type in _POLYGON_TYPES:
        return polygon(_sort_vertices(element, vertices))
    raise AnnotationError(
        f"has the unknown annotation Type {element.get('Type')!r} on line {element.line}"
    )


def _sort_vertices(element: Element, vertices: NDArray) -> NDArray:
    texts = [vertex.get("Order", "").strip() for vertex in element.vertices]
    if not any(texts):
        return vertices
    try:
        order = np.array(texts, dtype=np.float64)
    except ValueError:
        order = np.full(len(texts), np.nan)
    if (order[:-1] <= order[1:]).all():
        return vertices
    if not np.isfinite(order).all() or len(np.unique(order)) < len(order):
        raise AnnotationError(
            f"has missing, repeated or non-numeric Order values in <Annotation> on line "
            f"{element.line}"
        )
    return vertices[np.argsort(order)]
