"""Which parts of an annotation are lesion, and when a tile counts as positive."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from raysod.config.base import Settings

Colour = Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")]


class AnnotationSettings(Settings):
    """How annotation files become the truth that maps are scored against."""

    classes: tuple[str, ...] | None = Field(None, min_length=1)
    """The groups, classes or layers that are lesions, in any case; `unclassified` is outlines in
    none. Needed unless every group has a usual name such as `Tumor`."""
    exclusions: tuple[str, ...] = ("_2", "exclusion", "exclusions", "exclude", "negative")
    """The groups that are cut out of lesions, besides those named `normal`, `benign` or
    `non-tumor`."""
    ignored_groups: tuple[str, ...] = ()
    """The groups that make an outline neither a lesion nor an exclusion."""
    ignored_fields: tuple[str, ...] = ()
    """Unknown XML elements, XML attributes and GeoJSON keys that state neither a class nor a
    shape. Any other unknown field is an error."""
    mask_values: tuple[int | Colour, ...] | None = Field(None, min_length=1)
    """The values, or colours as `#rrggbb`, that mean lesion in a mask image. Needed unless the
    mask holds only 0 and 1, or 0 and 255."""
    min_coverage: float = Field(0, ge=0, lt=1)
    """A tile is positive when lesion covers more than this share of it; 0 is any of it."""

    @field_validator(
        "classes", "exclusions", "ignored_groups", "ignored_fields", "mask_values", mode="before"
    )
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value
