"""The geometry of GeoJSON files, as QuPath writes them."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from raysod.cohort.outlines import (
    MAX_DEPTH,
    AnnotationError,
    Outline,
    build_ellipse,
    check_field,
    check_overlaps,
    check_vertices,
    group_by_color,
    points,
    polygon,
)
from raysod.cohort.qupath_properties import ObjectProperties, read_properties

_GEOMETRY_KEYS = {"type", "bbox", "coordinates", "plane", "isEllipse"}
_KNOWN_KEYS = {
    "FeatureCollection": {"type", "bbox", "features", "name"},
    "Feature": {"type", "bbox", "geometry", "properties", "id", "nucleusGeometry"},
    "GeometryCollection": {"type", "bbox", "geometries", "plane"},
    "Polygon": _GEOMETRY_KEYS,
    "MultiPolygon": _GEOMETRY_KEYS,
    "LineString": _GEOMETRY_KEYS,
    "MultiLineString": _GEOMETRY_KEYS,
    "Point": _GEOMETRY_KEYS,
    "MultiPoint": _GEOMETRY_KEYS,
}
_MAX_LOOP_GAP = 0.2
"""A polyline is a loop if its ends are within this fraction of its length of each other."""
_MIN_ELLIPSE_VERTICES = 32
"""An `isEllipse` ring with fewer is no approximation of the ellipse, and gives only its bounds."""
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class _Part(NamedTuple):
    """One polygon, line or set of points."""

    rings: list
    """A polygon's rings, a line as its only ring, or nothing for points."""
    geometry: dict[str, Any]
    properties: ObjectProperties


def read_geojson(
    data: bytes, offset: tuple[float, float], ignored_fields: Collection[str]
) -> list[Outline]:
    """QuPath counts from the corner of the scanned area, which lies at `offset` on level 0."""
    try:
        document = json.loads(data, object_pairs_hook=_build_object)
        if isinstance(document, dict) and document.keys() - {"tmaGrid"} == {"root"}:
            document = document["root"]  # A whole QuPath hierarchy.
        parts = _select_parts(list(_walk_parts(document, ObjectProperties(), 0, ignored_fields)))
        check_vertices(sum(len(ring) for part in parts for ring in part.rings))
        outlines = [_build_outline(part, offset) for part in parts]
        return group_by_color(outlines, [part.properties.color for part in parts])
    except RecursionError as error:
        raise AnnotationError(_TOO_DEEP) from error
    except ValueError as error:
        raise AnnotationError(f"is not well-formed JSON ({error})") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise AnnotationError(f"is JSON, but not GeoJSON ({error!r})") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value is not members[key] and value != members[key]:
                raise AnnotationError(f"has the key {key!r} twice in one object")
    return members


def _walk_parts(
    node: Any, properties: ObjectProperties, depth: int, ignored_fields: Collection[str]
) -> Iterator[_Part]:
    if depth > MAX_DEPTH:
        raise AnnotationError(_TOO_DEEP)
    if isinstance(node, list):
        for member in node:
            yield from _walk_parts(member, properties, depth + 1, ignored_fields)
        return
    node_type = node["type"]
    if node_type not in _KNOWN_KEYS:
        raise AnnotationError(f"has an object of type '{node_type}', which GeoJSON does not know")
    for key in sorted(node.keys() - _KNOWN_KEYS[node_type]):
        if node[key] not in (None, "", [], {}):
            check_field(key, f"a {node_type}", ignored_fields)
    if node_type == "FeatureCollection":
        yield from _walk_parts(node["features"], properties, depth + 1, ignored_fields)
    elif node_type == "GeometryCollection":
        members = [{"plane": node.get("plane")} | member for member in node["geometries"]]
        yield from _walk_parts(members, properties, depth + 1, ignored_fields)
    elif node_type == "Feature":
        properties, children = read_properties(node, ignored_fields)
        for member in (node["geometry"] or [], children):
            yield from _walk_parts(member, properties, depth + 1, ignored_fields)
    elif node_type in ("Point", "MultiPoint"):
        yield _Part([], node, properties)
    else:
        for member in node["coordinates"] if "Multi" in node_type else [node["coordinates"]]:
            yield _Part(member if "Polygon" in node_type else [member], node, properties)


def _select_parts(parts: list[_Part]) -> list[_Part]:
    """Keep what a person drew. Computed objects are kept only if no drawn object has an area."""
    annotations = [part for part in parts if part.properties.object_type == "annotation"]
    if any("Polygon" in part.geometry["type"] for part in annotations):
        return annotations
    objects = [part for part in parts if part.properties.object_type not in ("tmaCore", "root")]
    if parts and not objects:
        raise AnnotationError("has only TMA cores, which are not lesions; export the annotations")
    return objects


def _build_outline(part: _Part, offset: tuple[float, float]) -> Outline:
    shell, *holes = (points(ring) + offset for ring in part.rings or [[]])
    error = ""
    if "Polygon" not in part.geometry["type"]:
        # A loop gets the area that it encloses, so that its group is not overlooked.
        shape = polygon(shell) if _is_loop(shell) else shapely.Polygon()
        if not shape.is_empty:
            error = f"has a {part.geometry['type']} that encloses an area; redraw it as a polygon"
    elif part.geometry.get("isEllipse") and 0 < len(shell) < _MIN_ELLIPSE_VERTICES:
        shape = build_ellipse(shell)
    else:
        shape = _subtract_holes(polygon(shell), [polygon(hole) for hole in holes])
    plane = part.geometry.get("plane") or {}
    if not shape.is_empty and (plane.get("z") or plane.get("t")):
        error = f"has an outline on the plane {json.dumps(plane)}; only z=0, t=0 is read"
    properties = part.properties
    return Outline(
        shape, properties.groups, has_free_labels=properties.has_free_labels, error=error
    )


def _is_loop(vertices: NDArray) -> bool:
    if len(vertices) < 4:
        return False
    length = np.linalg.norm(np.diff(vertices, axis=0), axis=1).sum()
    return bool(np.linalg.norm(vertices[0] - vertices[-1]) <= _MAX_LOOP_GAP * length)


def _subtract_holes(shell: shapely.Geometry, holes: list[shapely.Geometry]) -> shapely.Geometry:
    """Refuse rings that are other parts or islands: as holes, their area would be lost."""
    if not holes:
        return shell
    check_overlaps(holes)
    shapely.prepare(shell)
    protruding = [hole for hole in holes if not hole.is_empty and not shell.covers(hole)]
    has_outer_ring = any(hole.intersection(shell).area < hole.area / 2 for hole in protruding)
    shape = shell.difference(shapely.union_all(holes))
    has_island = shapely.STRtree(holes).query(holes, "contains_properly").size > 0
    if has_outer_ring or has_island or (shape.is_empty and not shell.is_empty):
        raise AnnotationError(
            "has a Polygon whose later rings are not holes in its first; write it as a MultiPolygon"
        )
    return shape
