"""The object type and class of a GeoJSON feature, in every form that QuPath has written."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from raysod.cohort.outlines import UNCLASSIFIED, AnnotationError, check_field, expand_name

_OBJECT_TYPES = {
    "annotation": "annotation",
    "unknown": "annotation",
    "detection": "detection",
    "cell": "cell",
    "tile": "tile",
    "tmacore": "tmaCore",
    "tma_core": "tmaCore",
    "root": "root",
}
_LEGACY_OBJECT_TYPES = {
    "PathAnnotationObject": "annotation",
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "TMACoreObject": "tmaCore",
    "PathRootObject": "root",
}
"""QuPath 0.2 writes these as the feature's `id`."""
_KNOWN_KEYS = {"objectType", "object_type", "classification", "name", "color", "colorRGB"}
_KNOWN_KEYS |= {"isLocked", "isMissing", "measurements", "childObjects", "children"}
_KNOWN_KEYS |= {"type", "id", "area", "ANNOTATION_DESCRIPTION"}
_CLASS_KEY = re.compile(r"(?i)(label|class|category|group)(_?name)?")
"""Where other programs write the class."""
_GEOMETRY_KEY = re.compile(
    r"(?i)scale|downsample|level|offset|origin|units?|mpp|transform|rotation|angle|radius"
    r"|(is_?)?(negative|hole|exclu).*"
)
"""Properties that would change the shape of an object, whatever its class."""


class ObjectProperties(NamedTuple):
    object_type: str = "annotation"
    groups: tuple[str, ...] = (UNCLASSIFIED,)
    has_free_labels: bool = False
    color: str = ""


def read_properties(
    feature: dict[str, Any], ignored_fields: Collection[str]
) -> tuple[ObjectProperties, list]:
    """Return the properties of `feature`, and its child features."""
    properties = {
        key: value
        for key, value in (feature.get("properties") or {}).items()
        if value not in (None, "", [], {}) and key not in ignored_fields
    }
    object_type = _read_object_type(feature, properties)
    children = properties.get("childObjects") or properties.get("children") or []
    groups = _read_classification(properties.get("classification"))
    metadata = properties.pop("metadata", {})
    properties = {k: v for k, v in metadata.items() if k not in ignored_fields} | properties
    for key in sorted(properties.keys() - _KNOWN_KEYS):
        changes_shape = _GEOMETRY_KEY.fullmatch(key) and properties[key]
        if changes_shape or not (groups or _CLASS_KEY.fullmatch(key)):
            check_field(key, "the properties of a Feature", ignored_fields)
    if groups:
        return ObjectProperties(object_type, tuple(groups)), children
    labels = _read_labels(properties)
    if not labels and object_type != "annotation":
        labels = [object_type]  # Unclassified cells and tiles are no lesions by default.
    groups = list(dict.fromkeys([*labels, UNCLASSIFIED]))
    return ObjectProperties(object_type, tuple(groups), True, _read_color(properties)), children


def _read_object_type(feature: dict[str, Any], properties: dict[str, Any]) -> str:
    if name := properties.get("objectType") or properties.get("object_type"):
        if object_type := _parse_object_type(name):
            return object_type
        raise AnnotationError(f"has a Feature of the unknown object type {name!r}")
    return (
        _parse_object_type(properties.get("type"))
        or _LEGACY_OBJECT_TYPES.get(str(feature.get("id")))
        or ("cell" if feature.get("nucleusGeometry") else "annotation")
    )


def _parse_object_type(name: object) -> str | None:
    return _OBJECT_TYPES.get(str(name).lower()) or _LEGACY_OBJECT_TYPES.get(str(name))


def _read_classification(classification: Any) -> list[str]:
    """Return the class and its parents: "Tumor: Invasive" is in "Tumor"."""
    if classification is None:
        return []
    name = classification
    if isinstance(name, dict):
        if name.keys() <= {"name", "names", "color", "colorRGB"} and not (
            name.get("name") not in (None, "") or name.get("names")
        ):
            return []
        name = name.get("names") or name.get("name")
    if isinstance(name, list) and all(isinstance(part, str) for part in name):
        name = ":".join(name)
    if not isinstance(name, str | int):
        raise AnnotationError(f"has a classification without a name: {classification!r:.100}")
    parts = [part.strip() for part in str(name).split(":", 31)]
    return [": ".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _read_labels(properties: dict[str, Any]) -> list[str]:
    """Return what may be the class of an object that has no `classification`."""
    values = [value for key, value in properties.items() if _CLASS_KEY.fullmatch(key)]
    if "type" in properties and not _parse_object_type(properties["type"]):
        values.append(properties["type"])
    labels = [label for value in values for label in _read_classification(value) if label]
    for key in ("name", "ANNOTATION_DESCRIPTION"):
        labels += expand_name(str(properties.get(key, "")))
    return labels


def _read_color(properties: dict[str, Any]) -> str:
    color = properties.get("color", properties.get("colorRGB", ""))
    if isinstance(color, list):
        return "#" + "".join(f"{channel:02x}" for channel in color if isinstance(channel, int))
    return f"#{color & 0xFFFFFF:06x}" if isinstance(color, int) else str(color).lower()
