"""Drawn outlines, whichever program saved them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

MAX_VERTICES = 5_000_000
"""Vertices an annotation file. CAMELYON16's largest have about 100,000."""
MAX_DEPTH = 32
"""Levels of nesting in XML or JSON. Real files have fewer than ten."""
MAX_CROSSINGS = 100_000
"""Self-intersections of one ring. GEOS repairs about 30,000 a second."""
MAX_OVERLAPS = 1_000_000
"""Pairs of outlines whose bounding boxes overlap, beyond `_FREE_OVERLAPS` for each outline."""
_FREE_OVERLAPS = 10
_QUERY_CHUNK_SIZE = 64
UNCLASSIFIED = "unclassified"
_FARTHEST = 1e9
_COUNTER = re.compile(r"(?i)(annotation|layer|roi|region|polygon|object)?[\s_#-]*\d*")


class AnnotationError(Exception):
    """What is wrong with an annotation; the caller adds which file it is."""


class Outline(NamedTuple):
    shape: shapely.Geometry
    groups: tuple[str, ...] = (UNCLASSIFIED,)
    """Its own group, then those that hold that one."""
    excluded: bool = False
    """Whether the format itself marks it as an exclusion."""
    has_free_labels: bool = False
    """True if `groups` are independent labels and no hierarchy, so that they can conflict."""
    is_ungrouped: bool = False
    """True for an ASAP outline with neither a group nor a descriptive name."""
    error: str = ""
    """Why `shape` is unreliable. It is raised only if the outline is a lesion or an exclusion."""


def telling(name: str) -> str:
    """The name, unless it only counts, as "Annotation 3" does."""
    return "" if _COUNTER.fullmatch(name) else name


def expand_name(name: str) -> list[str]:
    """Return the groups that a free-text name implies: "tumor 2" is also in "tumor"."""
    name = telling(name.strip())
    return list(dict.fromkeys(filter(None, [name, re.sub(r"[\s_#-]\d+$", "", name)])))


def group_by_color(outlines: Sequence[Outline], colors: Sequence[str]) -> list[Outline]:
    """Make each color a group if the unclassified outlines have several, as it may be the class."""
    indices = [
        index
        for index, outline in enumerate(outlines)
        if outline.groups[0] == UNCLASSIFIED and not outline.shape.is_empty
    ]
    grouped = list(outlines)
    if len({colors[index] for index in indices}) > 1:
        for index in indices:
            groups = (colors[index] or "no color", *outlines[index].groups)
            grouped[index] = outlines[index]._replace(groups=groups)
    return grouped


def check_field(name: str, location: str, ignored_fields: Collection[str]) -> None:
    """Refuse a field that the reader does not know, unless it is in `ignored_fields`."""
    if name not in ignored_fields:
        raise AnnotationError(
            f"has the unknown field {name!r} in {location}, which may state a class or a shape; "
            "if it states neither, list it in annotations.ignored_fields"
        )


def check_vertices(count: int) -> None:
    if count > MAX_VERTICES:
        raise AnnotationError(f"is over the limit of {MAX_VERTICES:,} vertices")


def points(values: ArrayLike) -> NDArray[np.float64]:
    """Checked coordinates, [N, 2]."""
    try:
        array = np.array(values, dtype=np.float64)
        # GeoJSON allows a height as well.
        if array.size and (array.ndim < 2 or array.shape[-1] not in (2, 3)):
            raise ValueError(f"the coordinate array has the shape {array.shape}")
        array = array[..., :2].reshape(len(array), 2)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise AnnotationError(f"has a vertex that is not two numbers ({error})") from error
    if not (np.abs(array) < _FARTHEST).all():
        raise AnnotationError("has a vertex that is missing, infinite or absurdly far away")
    return array


def polygon(shell: NDArray) -> shapely.Geometry:
    """All that a ring encloses, also where it crosses itself. Empty if that is nothing."""
    if len(shell) < 3:
        return shapely.Polygon()
    shape = shapely.polygons(shell)
    if not shape.is_valid:
        _check_crossings(shell)
        shape = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    return shape


def build_ellipse(vertices: NDArray) -> shapely.Geometry:
    """Return the ellipse inscribed in the bounding box of `vertices`."""
    angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    return polygon((low + high) / 2 + circle * (high - low) / 2)


def build_rectangle(vertices: NDArray) -> shapely.Geometry:
    """Return the rectangle with two opposite corners, or all four in any order, at `vertices`."""
    corners = vertices[np.sort(np.unique(vertices, axis=0, return_index=True)[1])]
    if len(corners) == 2:
        return polygon(shapely.get_coordinates(shapely.box(*corners.ravel())))
    if len(corners) == 3 or len(corners) > 4:
        raise AnnotationError(f"has a rectangle with {len(corners)} corners; expected 2 or 4")
    return polygon(shapely.get_coordinates(shapely.multipoints(corners).convex_hull))


def check_overlaps(shapes: Sequence[shapely.Geometry] | NDArray) -> None:
    """Refuse `shapes` that overlap so often that overlaying them would take quadratic time."""
    if _has_more_pairs(shapes, None, MAX_OVERLAPS + _FREE_OVERLAPS * len(shapes)):
        raise AnnotationError(f"is over the limit of {MAX_OVERLAPS:,} overlapping outline pairs")


def _check_crossings(ring: NDArray) -> None:
    if len(ring) ** 2 <= 2 * MAX_CROSSINGS:
        return
    ends = np.stack([ring, np.roll(ring, -1, axis=0)], axis=1)
    edges = shapely.linestrings(ends[(ends[:, 0] != ends[:, 1]).any(axis=1)])
    # Each edge also meets its successor.
    if _has_more_pairs(edges, "intersects", MAX_CROSSINGS + len(edges)):
        raise AnnotationError(
            f"has an outline over the limit of {MAX_CROSSINGS:,} self-intersections; "
            "check the order of its vertices"
        )


def _has_more_pairs(
    shapes: Sequence[shapely.Geometry] | NDArray, predicate: str | None, max_count: int
) -> bool:
    """Count pairs that satisfy `predicate` in chunks, to stop early and in bounded memory."""
    tree, pair_count = shapely.STRtree(shapes), 0.0
    for start in range(0, len(shapes), _QUERY_CHUNK_SIZE):
        first, second = tree.query(tree.geometries[start : start + _QUERY_CHUNK_SIZE], predicate)
        pair_count += int(np.count_nonzero(first + start != second)) / 2
        if pair_count > max_count:
            return True
    return False


def subtract(
    lesions: Sequence[shapely.Geometry], exclusions: Sequence[shapely.Geometry]
) -> list[shapely.Geometry]:
    """Each lesion less the exclusions, except those that it lies inside, as an island."""
    if not exclusions:
        return list(lesions)
    check_overlaps([*lesions, *exclusions])
    tree = shapely.STRtree(exclusions)
    shapely.prepare(tree.geometries)
    results = []
    for lesion in lesions:
        near = tree.geometries[tree.query(lesion, predicate="intersects")]
        around = shapely.covers(near, lesion) & (shapely.area(near) > lesion.area)
        cuts = near[~around]
        results.append(lesion.difference(merge(cuts)) if len(cuts) else lesion)
    return results


def merge(shapes: Sequence[shapely.Geometry] | NDArray) -> shapely.Geometry:
    """The union as one multipolygon. Most outlines meet no other, and are left as they are."""
    parts = _polygons(shapes)
    check_overlaps(parts)
    first, second = shapely.STRtree(parts).query(parts, predicate="intersects")
    meets = np.isin(np.arange(len(parts)), first[first != second])
    return shapely.MultiPolygon([*parts[~meets], *_polygons([shapely.union_all(parts[meets])])])


def _polygons(shapes: Sequence[shapely.Geometry] | NDArray) -> NDArray:
    parts = shapely.get_parts(np.array(shapes, dtype=object))
    return parts[shapely.area(parts) > 0]
