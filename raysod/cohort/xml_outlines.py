"""Dispatch of an XML annotation file to the reader of its format."""

from collections.abc import Collection

from raysod.cohort.aperio_outlines import APERIO_SCHEMA, read_aperio
from raysod.cohort.asap_outlines import ASAP_SCHEMA, read_asap
from raysod.cohort.outlines import AnnotationError, Outline
from raysod.cohort.xml_elements import parse_xml

_SCHEMAS = {"ASAP_Annotations": ASAP_SCHEMA, "Annotations": APERIO_SCHEMA}


def read_xml(data: bytes, mpp: float | None, ignored_fields: Collection[str]) -> list[Outline]:
    root = parse_xml(data, _SCHEMAS, ignored_fields)
    if root.tag not in _SCHEMAS:
        raise AnnotationError(f"is XML, but neither ASAP's nor Aperio's: its root is <{root.tag}>")
    return read_asap(root) if root.tag == "ASAP_Annotations" else read_aperio(root, mpp)
