"""What QuPath and RFC 7946 allow in a file is read, refused by name, or without effect."""

import json

import numpy as np
import pytest
import shapely

from raysod.errors import InputError
from tests.cohort.annotation_files import BIG, FAR, HOLE, ISLAND, feature
from tests.cohort.annotation_files import provide_reader as provide_reader

TUMOR = {"classification": {"name": "Tumor", "colorRGB": -3670016}}


def build_polygon(*shapes, **members):
    rings = [list(shape.exterior.coords) for shape in shapes]
    return feature(BIG, **TUMOR) | {"geometry": {"type": "Polygon", "coordinates": rings} | members}


@pytest.mark.parametrize(
    "computed",
    [
        feature(FAR, object_type="cell", **TUMOR),
        feature(FAR, object_type="tile", **TUMOR),
        feature(FAR, type="detection", **TUMOR),
        feature(FAR, **TUMOR) | {"id": "PathCellObject"},
        feature(FAR, **TUMOR) | {"id": "PathDetectionObject"},
        feature(FAR, **TUMOR) | {"nucleusGeometry": FAR.__geo_interface__},
    ],
    ids=range(6),
)
def test_computed_objects_of_every_qupath_version_give_way_to_annotations(read, computed):
    assert read([feature(BIG, **TUMOR) | {"id": "PathAnnotationObject"}, computed]).equals(BIG)
    assert read([feature(shapely.Point(1, 1), name="mitosis"), computed]).equals(FAR)


def test_unclassified_cells_are_not_lesions_by_default(read):
    cells = [feature(FAR, object_type="cell")]
    with pytest.raises(InputError, match="groups 'cell'"):
        read(cells)
    assert read(cells, classes="cell").equals(FAR)


@pytest.mark.parametrize("key", ["childObjects", "children"])
def test_a_hierarchy_is_read_to_its_leaves(read, key):
    lesion = feature(HOLE, **TUMOR, **{key: [feature(ISLAND, classification="Negative")]})
    core = feature(BIG, objectType="tmaCore", name="A-1", isMissing=False, **{key: [lesion]})
    root = {"type": "Feature", "geometry": {}, "properties": {"objectType": "root", key: [core]}}
    for content in (core, root, {"root": root, "tmaGrid": {"width": 1, "cores": []}}):
        assert read(content).equals(HOLE - ISLAND)


@pytest.mark.parametrize(
    "build_properties",
    [
        lambda name: {"label": name},
        lambda name: {"className": name, "name": "Annotation 1"},
        lambda name: {"class": {"name": name}},
        lambda name: {"type": name},
        lambda name: {"classification": [name, "other"]},
        lambda name: {"metadata": {"class": name}},
        lambda name: {"metadata": {"ANNOTATION_DESCRIPTION": name}},
    ],
    ids=range(7),
)
def test_classes_are_found_wherever_they_stand(read, build_properties):
    content = [feature(BIG, **build_properties("fat")), feature(FAR, **build_properties("DCIS"))]
    with pytest.raises(InputError, match=r"'DCIS',.* 'fat'"):
        read(content)
    assert read(content, classes="DCIS").equals(FAR)


def test_colors_are_groups_if_unclassified_objects_differ_in_them(read):
    content = [feature(BIG, color=[0, 255, 0]), feature(FAR, color=-65536)]
    with pytest.raises(InputError, match="'#00ff00', '#ff0000'"):
        read(content)
    assert read(content, classes="#ff0000").equals(FAR)


def test_an_ellipse_fills_its_bounding_box_as_in_qupath(read):
    assert read(build_polygon(BIG, isEllipse=True)).area == pytest.approx(np.pi * 200**2, rel=2e-4)


@pytest.mark.parametrize(
    "content",
    [
        feature(BIG, isLocked=True, measurements=[{"name": "a", "value": float("nan")}], id=3),
        feature(BIG, author="A", metadata={"note": "b"}, level=0, **TUMOR),
        feature(BIG, classification={"color": [0, 0, 0]}, color=[1, 2, 3]),
        feature(shapely.force_3d(BIG)),
        feature(shapely.GeometryCollection([BIG, shapely.Point(9, 9)])),
        build_polygon(BIG, plane={"c": 2, "z": 0, "t": 0}, bbox=[0, 0, 1, 1]),
        {"type": "FeatureCollection", "name": "a", "crs": None, "features": [feature(BIG)]},
        [feature(BIG), {"type": "Feature", "geometry": None, "properties": None}],
        [feature(BIG), feature(shapely.LineString([(0, 0), (9, 0), (20, 5), (30, 0)]))],
        json.dumps(feature(BIG)).encode("utf-16"),
    ],
    ids=range(10),
)
def test_content_without_effect(read, content):
    assert read(content).equals(BIG)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (feature(BIG, objectType="superpixel"), "object type 'superpixel'"),
        (feature(BIG, object_type="tma_core"), "only TMA cores"),
        (feature(BIG, classification={"label": "fat"}), "classification without a name"),
        (feature(BIG, label="tumor", name="benign"), "both 'tumor' and 'benign'"),
        (build_polygon(BIG, plane={"c": -1, "z": 2, "t": 0}), '"z": 2'),
        (build_polygon(BIG, plane={"c": -1, "z": 0, "t": 1}), '"t": 1'),
        (build_polygon(BIG, FAR), "MultiPolygon"),
        (build_polygon(HOLE, BIG), "MultiPolygon"),
        (build_polygon(BIG, HOLE, ISLAND), "MultiPolygon"),
        ([feature(BIG), feature(shapely.LineString(FAR.exterior))], "LineString that encloses"),
        ({"type": "Polygon", "coordinates": [[[0, 0, 9, 0, 9, 9]]]}, "not two numbers"),
        ('{"type": "Point", "type": "Polygon"}', "key 'type' twice"),
    ],
    ids=range(12),
)
def test_content_refused_by_name(read, content, cause):
    with pytest.raises(InputError, match=f"a.geojson: .*{cause}"):
        read(content)


def test_defects_of_outlines_that_are_not_selected_have_no_effect(read):
    loop = feature(shapely.LineString(FAR.exterior), classification="Stroma")
    assert read([feature(BIG, **TUMOR), loop], classes="Tumor").equals(BIG)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (feature(BIG, diagnosis="benign"), "diagnosis"),
        (feature(BIG, metadata={"grade": "0"}), "grade"),
        (feature(BIG, downsample=4, **TUMOR), "downsample"),
        (feature(BIG) | {"classification": "Stroma"}, "classification"),
        (build_polygon(BIG, radius=3), "radius"),
        ({"type": "FeatureCollection", "crs": {"type": "name"}, "features": [feature(BIG)]}, "crs"),
    ],
    ids=range(6),
)
def test_unknown_fields_are_refused_unless_listed(read, content, name):
    with pytest.raises(InputError, match=f"unknown field '{name}'"):
        read(content)
    assert read(content, ignored_fields=name).equals(BIG)
