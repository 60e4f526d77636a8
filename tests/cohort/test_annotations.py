import re

import numpy as np
import pytest
import shapely
from shapely import box

from raysod.cohort import annotations, outlines, read_annotation
from raysod.config.annotations import AnnotationSettings
from raysod.errors import InputError
from tests.cohort.annotation_files import (
    BIG,
    FAR,
    HOLE,
    ISLAND,
    SPECK,
    aperio,
    asap,
    feature,
    region,
)
from tests.cohort.annotation_files import provide_reader as provide_reader


@pytest.mark.parametrize("lesion", ["_0", "_1", "Tumor", "metastasis", "None"])
@pytest.mark.parametrize("exclusion", ["_2", "Exclusion", "negative"])
def test_asap_lesions_less_exclusions(read, lesion, exclusion):
    assert read(asap((exclusion, HOLE), (lesion, BIG))).equals(BIG - HOLE)


def test_a_lesion_inside_an_exclusion_is_still_a_lesion(read):
    found = read(asap(("_0", BIG), ("_2", HOLE), ("_0", ISLAND), ("_2", SPECK)))
    assert found.equals((BIG - HOLE) | (ISLAND - SPECK))


def test_overlapping_lesions_count_once(read):
    other = box(400, 400, 650, 650)
    assert read(asap(("_0", BIG), ("_1", other), ("_0", FAR))).equals(BIG | other | FAR)


@pytest.mark.parametrize(
    ("kind", "vertices", "area"),
    [
        ("Spline", [("0,5", 0), ("10,5", 0), ("10,5", 10)], 50),
        ("Rectangle", [(0, 0), (10, 10), (10, 0), (0, 10)], 100),
        ("Rectangle", [(10, 10), (0, 0)], 100),
        ("Polygon", [(0, 0), (10, 10), (10, 0), (0, 10)], 50),
        ("Polygon", [(0, 0), (9, 0), (9, 9), (0, 9), (0, 0), (6, 3), (6, 6), (3, 6)], 81),
    ],
    ids=["decimal commas", "four corners", "two corners", "bow tie", "inner loop"],
)
def test_asap_shapes(read, kind, vertices, area):
    assert read(asap(("Tumor", vertices), kind=kind)).area == pytest.approx(area)


def test_asap_vertices_follow_their_order(read):
    text = asap(("_0", [(0, 0), (9, 9), (9, 0), (0, 9)]))
    text = re.sub(r'Order="([12])"', lambda match: f'Order="{3 - int(match[1])}"', text)
    assert read(text).area == 81


def test_asap_groups_inside_groups(read):
    groups = '<Group Name="ITC" PartOfGroup="Tumor"/><Group Name="_2" PartOfGroup="Tumor"/>'
    groups += '<Group Name="Tumor" PartOfGroup="ITC"/>'
    assert read(asap(("ITC", BIG), ("_2", HOLE), groups=groups)).equals(BIG - HOLE)


@pytest.mark.parametrize("other", ["tissue", "artifact", "Benign"])
def test_other_groups_are_asked_about(read, other):
    text = asap(("Tumor", HOLE), (other, BIG))
    with pytest.raises(InputError, match=rf"a.xml.*'{other}'.*annotations.classes=\[Tumor\]"):
        read(text)
    assert read(text, classes="TUMOR").equals(HOLE)


def test_a_choice_of_classes(read):
    text = asap(("DCIS", BIG), ("stroma", HOLE), ("negative", FAR))
    assert read(text, classes=["dcis"], exclusions=["stroma"]).equals(BIG - HOLE)
    assert read(text, classes=["negative"]).equals(FAR)
    assert read(text, classes=["LCIS"]).is_empty
    with pytest.raises(InputError, match="'Tumour', which looks like 'tumor'"):
        read(asap(("Tumour", BIG)), classes=["tumor"])


@pytest.mark.parametrize("content", [asap(), aperio(("",)), [], asap(("_2", BIG))])
def test_a_file_with_no_lesion(read, content):
    assert read(content).is_empty


def test_points_and_lines_are_not_lesions(read):
    assert read(asap(("_0", BIG), ("_0", [(700, 700), (800, 800)]))).equals(BIG)
    assert read([feature(BIG), feature(shapely.Point(1, 1), name="mitosis")]).equals(BIG)
    with pytest.raises(InputError, match="only points or lines"):
        read(asap(("_0", BIG), kind="PointSet"))


@pytest.mark.parametrize(
    "properties",
    [
        {},
        {"name": "Annotation 3"},
        {"name": "tumor 2"},
        {"classification": {"name": "Tumor"}, "name": "left"},
        {"classification": {"names": ["Tumor", "Invasive"]}},
        {"classification": "Tumor"},
    ],
)
def test_qupath_forms(read, properties):
    shape = (BIG - HOLE) | FAR
    one = feature(shape, **properties)
    for content in (one, [one], {"type": "FeatureCollection", "features": [one]}):
        assert read(content).equals(shape)


def test_qupath_names_that_differ_are_asked_about(read):
    content = [feature(BIG, name="tissue"), feature(FAR, name="I")]
    with pytest.raises(InputError, match="'I', 'tissue'"):
        read(content)
    assert read(content, classes=["i"]).equals(FAR)
    assert read(content, classes=["unclassified"]).equals(BIG | FAR)


def test_qupath_detections_give_way_to_annotations(read):
    cells = feature(FAR, objectType="detection", classification={"name": "Tumor"})
    assert read([feature(BIG, objectType="annotation"), cells]).equals(BIG)
    assert read([cells]).equals(FAR)


def test_only_qupath_counts_from_the_bounds(read):
    assert read([feature(BIG)], offset=(30, 7)).equals(box(130, 107, 530, 507))
    assert read(asap(("_0", BIG)), offset=(30, 7)).equals(BIG)


def test_aperio_exclusions_and_shapes(read):
    ruler = region([(0, 0), (9, 9)], kind=4, text="4 mm")
    assert read(aperio(("", region(BIG, text="1"), region(HOLE, 1), ruler))).equals(BIG - HOLE)
    assert read(aperio(("Layer 1", region(BIG)), ("", region(HOLE, 1)))).equals(BIG - HOLE)
    ellipse = read(aperio(("", region([(0, 0), (200, 100)], kind=2))))
    assert ellipse.area == pytest.approx(np.pi * 100 * 50, rel=1e-3)


def test_aperio_layers_are_classes_with_their_own_exclusions(read):
    text = aperio(("", region(BIG)), ("", region(FAR), region(HOLE, 1)))
    with pytest.raises(InputError, match="'Layer 1', 'Layer 2'"):
        read(text)
    assert read(text, classes=["layer 1"]).equals(BIG)
    texts = aperio(("", region(BIG, text="fat"), region(FAR, text="DCIS")))
    assert read(texts, classes=["DCIS"]).equals(FAR)


@pytest.mark.parametrize(
    ("shape", "size"),
    [(box(1001, 0, 1009, 9), (1000, 1000)), (BIG, (1000, 250)), (box(-90, -90, -9, -9), None)],
)
def test_an_annotation_off_its_slide_is_an_error(read, shape, size):
    with pytest.raises(InputError, match="lies off its slide"):
        read(asap(("_0", box(9, 9, 99, 99)), ("_0", shape)), size=size)


def test_an_outline_that_strays_past_the_edge_is_cut(read):
    assert read(asap(("_0", box(-9, 900, 99, 1020)))).equals(box(0, 900, 99, 1000))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('<!DOCTYPE a [<!ENTITY e "Tumor">]>' + asap(("&e;", BIG)), "entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "b.xml">]><ASAP_Annotations>&e;', "entities"),
        ("<a>" * 100 + "</a>" * 100, "nested deeper"),
        ("[" * 100 + "]" * 100, "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        (asap(("_0", BIG))[:-30], "not well-formed XML"),
        ("<annotations><ndpviewstate/></annotations>", "neither ASAP's nor Aperio's"),
        (asap(("_0", [(0, 0), ("", 1), (2, 2)])), "not two numbers"),
        (asap(("_0", [(0, 0), ("nan", 1), (2, 2)])), "infinite"),
        ("{", "not well-formed JSON"),
        ({"positive": []}, "not GeoJSON"),
        ({"type": "Circle"}, "type 'Circle'"),
        ({"type": "Polygon", "coordinates": [[[1], [2], [3], [4], [5], [6]]]}, "not two numbers"),
    ],
    ids=range(13),
)
def test_bad_files_name_the_cause(read, content, words):
    with pytest.raises(InputError, match=f"a.(xml|geojson): .*{words}"):
        read(content)


def test_unknown_and_missing_files(read, tmp_path):
    with pytest.raises(InputError, match="not a known kind"):
        read("x", name="a.qpdata")
    with pytest.raises(InputError, match="cannot be read"):
        read_annotation(tmp_path / "none.xml", AnnotationSettings(), size=None)


@pytest.mark.parametrize("content", [asap(("_0", BIG)), [feature(BIG)]], ids=["xml", "json"])
@pytest.mark.parametrize(
    ("module", "limit"), [(outlines, "MAX_VERTICES"), (annotations, "MAX_BYTES")]
)
def test_limits(read, monkeypatch, content, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(InputError, match="over the limit"):
        read(content)


def real(shared, name, **settings):
    path = shared / "data/annotations" / name
    return read_annotation(path, AnnotationSettings(**settings), size=None)


def test_real_aperio_areas_are_those_that_imagescope_recorded(shared):
    text = (shared / "data/annotations/aperio.xml").read_text()
    recorded = sum(map(float, re.findall(r' Area="([\d.]+)"', text)))
    lesion = real(shared, "aperio.xml", classes=["BALT hyperplasia", "airspace enlargment"])
    assert lesion.area == pytest.approx(recorded, rel=1e-5)


def test_real_camelyon16_and_qupath_files(shared):
    holes = real(shared, "tumor_036.xml", classes=["negative"])
    lesion = real(shared, "tumor_036.xml")
    assert len(holes.geoms) == 2
    assert lesion.is_valid
    assert lesion.intersection(holes).area < 0.01 * holes.area
    assert real(shared, "tumor_085.xml").is_valid
    assert len(real(shared, "qupath.geojson", classes=["I"]).geoms) == 2
