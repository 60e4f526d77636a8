"""An annotation file of any kind, as the lesion's shape in level-0 pixels."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely

from raysod.cohort.geojson_outlines import read_geojson
from raysod.cohort.masks import MASK_SUFFIXES, read_mask
from raysod.cohort.outline_selection import select_outlines
from raysod.cohort.outlines import AnnotationError, merge, subtract
from raysod.cohort.xml_outlines import read_xml
from raysod.config.annotations import AnnotationSettings
from raysod.errors import InputError, reason

MAX_BYTES = 256 * 2**20
_OVERSHOOT = 0.05
"""How far past the slide's edge a hand may stray, as a share of the slide's side."""
_logger = logging.getLogger(__name__)


def read_annotation(
    path: Path,
    settings: AnnotationSettings,
    *,
    size: tuple[int, int] | None,
    offset: tuple[float, float] = (0, 0),
    mpp: float | None = None,
    on_warning: Callable[[str], object] = _logger.warning,
) -> shapely.Geometry:
    """The lesions less their exclusions: valid, and empty if the file marks none.

    `size` is the slide's width and height at level 0, and `offset` the origin of its bounds.
    `mpp` is the slide's pixel size, which is compared with the one that the file states, if any.
    `on_warning` receives a message for outlines without effect that may have been meant to count.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in MASK_SUFFIXES:
            return read_mask(path, settings.mask_values, size)
        if suffix not in (".xml", ".geojson", ".json"):
            raise AnnotationError(
                "is not a known kind of annotation; use ASAP or Aperio .xml, QuPath .geojson, "
                "or a .png or .tif mask"
            )
        if path.stat().st_size > MAX_BYTES:
            raise AnnotationError(f"is over the limit of {MAX_BYTES >> 20} MB for an annotation")
        data = path.read_bytes()
        if suffix == ".xml":
            outlines = read_xml(data, mpp, settings.ignored_fields)
        else:
            outlines = read_geojson(data, offset, settings.ignored_fields)
        lesions, exclusions, warnings = select_outlines(outlines, settings)
        for warning in warnings:
            on_warning(f"{path}: {warning}")
        return merge(subtract(_on_slide(lesions, size), exclusions))
    except shapely.errors.GEOSException as error:
        raise InputError(f"{path}: has outlines that cannot be overlaid ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {reason(error)}") from error
    except AnnotationError as error:
        raise InputError(f"{path}: {error}") from error


def _on_slide(
    lesions: list[shapely.Geometry], size: tuple[int, int] | None
) -> list[shapely.Geometry]:
    """The lesions cut to the slide; an error if they seem drawn on another, or at another scale."""
    if not lesions:
        return []
    bounds = shapely.bounds(lesions)
    low, high = bounds[:, :2], bounds[:, 2:]
    if (high <= 1).all() and (low >= 0).all():
        raise AnnotationError("has only coordinates from 0 to 1; expected level-0 pixels")
    extent = np.array(size or np.maximum(high.max(axis=0), 1))
    slack = _OVERSHOOT * extent
    if ((high <= 0) | (low >= extent) | (low < -slack) | (high > extent + slack)).any():
        (left, top), (right, bottom) = low.min(axis=0), high.max(axis=0)
        slide = f"its slide of {size[0]} × {size[1]} px" if size else "its slide"
        raise AnnotationError(
            f"lies off {slide}: it spans x {left:.0f} to {right:.0f} and y {top:.0f} to "
            f"{bottom:.0f}; check that it belongs to this slide and is in level-0 pixels"
        )
    strays = ((low < 0) | (high > extent)).any(axis=1)
    glass = shapely.box(0, 0, *extent)
    return [
        merge([lesion.intersection(glass)]) if stray else lesion
        for lesion, stray in zip(lesions, strays, strict=True)
    ]
