"""Shapes, and builders of annotation files in each format."""

import json

import pytest
from shapely import box

from raysod.cohort import read_annotation
from raysod.config.annotations import AnnotationSettings

BIG, HOLE, ISLAND, SPECK = (box(n, n, 600 - n, 600 - n) for n in (100, 200, 250, 290))
FAR = box(700, 700, 800, 800)


def ring(shape):
    return shape if isinstance(shape, list) else list(shape.exterior.coords[:-1])


def asap(*drawn, kind="Polygon", groups=""):
    body = "".join(
        f'<Annotation Name="_{number}" Type="{kind}" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(ring(s)))
        + "</Coordinates></Annotation>"
        for number, (group, s) in enumerate(drawn)
    )
    return (
        f"<ASAP_Annotations><Annotations>{body}</Annotations>"
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )


def region(shape, negative=0, kind=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in ring(shape))
    return (
        f'<Region Type="{kind}" NegativeROA="{negative}" Text="{text}">'
        f"<Vertices>{vertices}</Vertices></Region>"
    )


def aperio(*layers):
    body = "".join(
        f'<Annotation Id="{n}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for n, (name, *regions) in enumerate(layers, 1)
    )
    return f"<Annotations>{body}</Annotations>"


def feature(shape, **properties):
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


@pytest.fixture(name="read")
def provide_reader(tmp_path):
    """Return a function that writes text, bytes or a JSON value to a file and reads it."""

    def read(content, size=(1000, 1000), offset=(0, 0), name=None, mpp=None, **settings):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        data = text.encode() if isinstance(text, str) else text
        path = tmp_path / (name or ("a.xml" if data.startswith(b"<") else "a.geojson"))
        path.write_bytes(data)
        settings = AnnotationSettings(**settings)
        lesion = read_annotation(path, settings, size=size, offset=offset, mpp=mpp)
        assert lesion.is_valid
        return lesion

    return read
