"""A strict XML parser for outline files: every element and attribute must be in a schema."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.parsers import expat

import numpy as np
from numpy.typing import NDArray

from raysod.cohort.outlines import MAX_DEPTH, AnnotationError, check_field, check_vertices, points


class Schema(NamedTuple):
    parents: Mapping[str, Collection[str]]
    """For each known tag, the tags that may contain it."""
    attributes: Mapping[str, frozenset[str]]
    """The known attributes of each tag. A tag that is absent may have any."""
    wrappers: Collection[str]
    """Tags that only hold a list. Their children become children of their parent."""
    skipped: Collection[str]
    """Tags whose whole content has no effect on the result."""


@dataclass(slots=True)
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list[Element] = field(default_factory=list)
    vertices: list[dict[str, str]] = field(default_factory=list)
    """The attributes of each vertex. Vertices are nearly all of a file, so they are no Elements."""

    def get(self, name: str) -> str:
        return self.attributes.get(name, "").strip()

    def find_children(self, tag: str) -> list[Element]:
        return [child for child in self.children if child.tag == tag]

    def parse_vertices(self) -> NDArray[np.float64]:
        """Return [N, 2] coordinates. Some locales write decimal commas."""
        xs, ys = ([v.get(axis, "").replace(",", ".") for v in self.vertices] for axis in "XY")
        return points(list(zip(xs, ys, strict=True)))


_VERTEX_TAGS = {"Coordinate", "Vertex", "V"}
_VERTEX_LIST_TAGS = {"Coordinates", "Vertices"}


def parse_xml(
    data: bytes, schemas: Mapping[str, Schema], ignored_fields: Collection[str]
) -> Element:
    """Return the root element, whose tag selects one of `schemas`; otherwise it is left empty."""
    parser = expat.ParserCreate()
    builder = _TreeBuilder(parser, schemas, ignored_fields)
    parser.StartElementHandler, parser.EndElementHandler = builder.open_tag, builder.close_tag
    parser.CharacterDataHandler, parser.buffer_text = builder.check_text, True
    parser.StartDoctypeDeclHandler = _check_doctype
    try:
        parser.Parse(data.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise AnnotationError(f"is not well-formed XML ({error})") from error
    return builder.root


def _check_doctype(name: str, system_id: str | None, public_id: object, has_subset: int) -> None:
    if system_id or has_subset:
        raise AnnotationError(
            "may declare XML entities or default values, which are not applied; remove its DOCTYPE"
        )


class _TreeBuilder:
    root: Element
    schema: Schema

    def __init__(
        self,
        parser: expat.XMLParserType,
        schemas: Mapping[str, Schema],
        ignored_fields: Collection[str],
    ) -> None:
        self.parser, self.schemas, self.ignored_fields = parser, schemas, ignored_fields
        self.stack: list[tuple[str, Element | None]] = []
        """Each open tag, with the element that takes its children, or None if it is skipped."""
        self.vertex_count = 0

    def open_tag(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self.stack) >= MAX_DEPTH:
            raise AnnotationError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
        if self.stack:
            self.stack.append((tag, self._add_element(tag, attributes)))
            return
        self.root = Element(tag, attributes, self.parser.CurrentLineNumber)
        self.stack.append((tag, self.root if tag in self.schemas else None))
        if tag in self.schemas:
            self.schema = self.schemas[tag]
            self._check_attributes(tag, attributes)

    def close_tag(self, tag: str) -> None:
        self.stack.pop()

    def check_text(self, text: str) -> None:
        if not text.isspace() and self.stack[-1][1] is not None:
            self._check_field("#text", self.stack[-1][0])

    def _add_element(self, tag: str, attributes: dict[str, str]) -> Element | None:
        parent_tag, parent = self.stack[-1]
        if parent is None or tag in self.schema.skipped:
            return None
        if parent_tag not in self.schema.parents.get(tag, ()):
            self._check_field(tag, parent_tag)
            return None
        self._check_attributes(tag, attributes)
        if tag in _VERTEX_TAGS:
            self.vertex_count += 1
            check_vertices(self.vertex_count)
            parent.vertices.append(attributes)
            return parent
        line = self.parser.CurrentLineNumber
        if tag in _VERTEX_LIST_TAGS and parent.vertices:
            raise AnnotationError(f"has a second <{tag}> in one <{parent.tag}> on line {line}")
        if tag in self.schema.wrappers:
            return parent
        parent.children.append(Element(tag, attributes, line))
        return parent.children[-1]

    def _check_attributes(self, tag: str, attributes: dict[str, str]) -> None:
        known_names = self.schema.attributes.get(tag)
        if known_names is None or known_names.issuperset(attributes):
            return
        for name, value in attributes.items():
            if name not in known_names and value and not name.startswith(("xmlns", "xsi:")):
                self._check_field(name, tag)

    def _check_field(self, name: str, tag: str) -> None:
        check_field(name, f"<{tag}> on line {self.parser.CurrentLineNumber}", self.ignored_fields)
