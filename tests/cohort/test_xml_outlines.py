"""What ASAP and ImageScope can write is read, refused by name, or without effect."""

import re

import numpy as np
import pytest
import yaml
from shapely import box

from raysod.cohort import outlines
from raysod.errors import InputError
from tests.cohort.annotation_files import BIG, FAR, HOLE, ISLAND, aperio, asap, region
from tests.cohort.annotation_files import provide_reader as provide_reader

ASAP_FILE = asap(("Tumor", BIG))
APERIO_FILE = aperio(("", region(BIG)))


def add_attribute(xml, before, name, value):
    attribute = f'<Attributes><Attribute Name="{name}" Id="0" Value="{value}"/></Attributes>'
    return xml.replace(before, attribute + before, 1)


def build_arc(start_degrees, stop_degrees, center=300):
    angles = np.radians(np.linspace(start_degrees, stop_degrees, 40))
    return (center + 100 * np.stack([np.cos(angles), np.sin(angles)], axis=1)).tolist()


@pytest.mark.parametrize("settings", [{}, {"classes": "metastases"}, {"exclusions": "stroma"}])
def test_camelyon17_normal_is_an_exclusion(read, settings):
    text = asap(("metastases", box(0, 0, 1000, 1000)), ("normal", box(100, 100, 900, 900)))
    assert read(text, **settings).area == 360_000


@pytest.mark.parametrize("group", ["normal", "Benign", "non-tumor", "Normal tissue"])
def test_benign_groups_are_cut_out_unless_listed(read, group):
    text = asap(("DCIS", BIG), (group, HOLE))
    assert read(text, classes="DCIS").equals(BIG - HOLE)
    assert read(text, classes="DCIS", ignored_groups=group).equals(BIG)
    assert read(text, classes=group).equals(HOLE)


def test_an_ungrouped_outline_beside_normal_is_not_assumed_to_be_lesion(read):
    with pytest.raises(InputError, match="'normal', 'unclassified'"):
        read(asap(("None", BIG), ("normal", HOLE)))


def test_following_the_advice_cuts_out_a_nested_group(read):
    with pytest.raises(InputError) as error:
        read(asap(("Tumor", BIG), ("fat, necrosis", HOLE), ("_2", FAR), ("tissue", FAR)))
    advice = re.findall(r'--set "annotations\.(\w+)=(.*?)"', str(error.value))
    settings = {key: yaml.safe_load(value) for key, value in advice}
    assert read(asap(("Tumor", BIG), ("fat, necrosis", HOLE)), **settings).equals(BIG - HOLE)
    assert read(asap(("Tumor", BIG), ("_2", HOLE)), **settings).equals(BIG - HOLE)


def test_an_unlisted_group_inside_a_chosen_class_is_reported(read, caplog):
    text = asap(("Tumor", BIG), ("stroma", HOLE))
    assert read(text, ignored_groups="stroma").equals(BIG)
    assert not caplog.text
    assert read(text, classes="Tumor").equals(BIG)
    assert "'stroma' lie inside lesions" in caplog.text


@pytest.mark.parametrize("stray", [FAR, HOLE, box(0, 0, 900, 900)])
def test_a_stray_ungrouped_outline_has_no_effect(read, caplog, stray):
    text = asap(("Tumor", BIG), ("None", stray))
    assert read(text).equals(BIG)
    assert "a.xml: 1 outline(s) in no group" in caplog.text
    assert read(text, classes=["tumor", "unclassified"]).equals(BIG | stray)


def test_ungrouped_outlines_that_outnumber_the_lesions_are_refused(read):
    text = asap(("Tumor", ISLAND), ("None", BIG), ("None", FAR))
    with pytest.raises(InputError, match="'Tumor', 'unclassified'"):
        read(text)
    assert read(text, ignored_groups="unclassified").equals(ISLAND)


@pytest.mark.parametrize(
    ("first", "second", "lesion_group"),
    [('Name="stroma"', 'Name="DCIS 2"', "DCIS"), ('Color="#00FF00"', 'Color="#FF0000"', "#ff0000")],
)
def test_asap_names_and_colors_are_groups_of_ungrouped_outlines(read, first, second, lesion_group):
    text = asap(("None", BIG), ("None", FAR))
    text = text.replace('Name="_0"', first).replace('Name="_1"', second)
    with pytest.raises(InputError, match=f"'{lesion_group}'"):
        read(text)
    assert read(text, classes=lesion_group).equals(FAR)
    assert read(text, classes="unclassified").equals(BIG | FAR)


@pytest.mark.parametrize(
    "text",
    [
        asap(("Tumor", BIG), kind="None"),
        asap(("Tumor", BIG), groups='<Group><Attributes><Attribute a="b"/></Attributes></Group>'),
        re.sub(r'Order="\d"', 'Order="0"', ASAP_FILE),
        re.sub(r'Order="\d"', "", ASAP_FILE),
        ASAP_FILE.replace("<ASAP_Annotations", '<!DOCTYPE a><ASAP_Annotations xmlns:xsi="x"'),
        ASAP_FILE.encode("utf-16"),
        ASAP_FILE.encode("utf-8-sig"),
        APERIO_FILE.replace("<Regions>", "<Plots><Plot/></Plots><Regions>"),
        APERIO_FILE.replace("<Region ", '<Region Analyze="0" Area="1" ImageFocus="-1" '),
        APERIO_FILE.replace('Z="0"', 'Z="2"'),
        add_attribute(APERIO_FILE, "<Regions>", "Description", ""),
        add_attribute(APERIO_FILE, "<Vertices>", "1", ""),
    ],
    ids=range(12),
)
def test_content_without_effect(read, text):
    assert read(text, name="a.xml").equals(BIG)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (asap(("Tumor", BIG), kind="Ellipse"), "Type 'Ellipse' on line 1"),
        (asap(("Tumor", [(0, 0), (9, 0), (9, 9)]), kind="Rectangle"), "rectangle with 3 corners"),
        (ASAP_FILE.replace('Order="2"', 'Order="0"'), "Order values"),
        (ASAP_FILE.replace('Order="2"', ""), "Order values"),
        (ASAP_FILE.replace("</Coordinates>", "</Coordinates><Coordinates/>"), "second <Coord"),
        (asap(groups='<Group Name="a" PartOfGroup="_2"/><Group Name="a"/>'), "two groups named"),
        ('<!DOCTYPE a SYSTEM "a.dtd">' + asap(("&e;", BIG)), "DOCTYPE"),
        (asap(("Tumor", box(0.1, 0.1, 0.9, 0.9))), "from 0 to 1"),
        (aperio(("", region(BIG, kind=7))), "Type '7'"),
        (aperio(("", region(BIG, kind=2))), "ellipse with 4 vertices"),
        (aperio(("", region(BIG, negative="yes"))), "NegativeROA='yes'"),
        (aperio(("", region(BIG), region(FAR).replace('Z="0"', 'Z="3"'))), "2 focal planes"),
        (aperio(("", region(build_arc(0, 170)), region(build_arc(175, 355)))), "open stroke"),
        (aperio(("negative", region(BIG, text="tumor"))), "both 'tumor' and 'negative'"),
    ],
    ids=range(14),
)
def test_content_refused_by_name(read, text, cause):
    with pytest.raises(InputError, match=f"a.xml: .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (ASAP_FILE.replace("<Annotation ", '<Annotation Label="benign" '), "Label"),
        (ASAP_FILE.replace("<Coordinates>", "<Class>benign</Class><Coordinates>"), "Class"),
        (ASAP_FILE.replace("<Coordinates>", "benign<Coordinates>"), "#text"),
        (APERIO_FILE.replace("<Region ", '<Region Rotation="30" '), "Rotation"),
        (APERIO_FILE.replace("<Annotations>", '<Annotations Downsample="4">'), "Downsample"),
        (APERIO_FILE.replace("<Annotations>", f"<Annotations>{region(FAR)}"), "Region"),
    ],
    ids=range(6),
)
def test_unknown_fields_are_refused_unless_listed(read, text, name):
    with pytest.raises(InputError, match=f"unknown field '{name}' in <\\w+> on line 1"):
        read(text)
    assert read(text, ignored_fields=name).equals(BIG)


@pytest.mark.parametrize(
    "build_file",
    [
        lambda pairs: aperio(("", *(region(shape, text=name) for name, shape in pairs))),
        lambda pairs: aperio(
            ("", *(add_attribute(region(shape), "<Vertices>", 1, name) for name, shape in pairs))
        ),
        lambda pairs: aperio(
            ("", *(add_attribute(region(shape), "<Vertices>", name, "") for name, shape in pairs))
        ),
        lambda pairs: join_layers(pairs, lambda name: ("Description", name)),
        lambda pairs: join_layers(pairs, lambda name: (name, "")),
    ],
    ids=["text", "region value", "region name", "layer value", "layer name"],
)
def test_aperio_classes_are_found_wherever_they_stand(read, build_file):
    text = build_file([("Benign", BIG), ("Invasive carcinoma", FAR)])
    with pytest.raises(InputError, match=r"'Benign', 'Invasive carcinoma'.*classes=\[NAME\]"):
        read(text)
    assert read(text, classes="Invasive carcinoma").equals(FAR)


def join_layers(pairs, get_attribute):
    files = [
        add_attribute(aperio(("", region(shape))), "<Regions>", *get_attribute(name))
        for name, shape in pairs
    ]
    return "".join(files).replace("</Annotations><Annotations>", "")


def test_aperio_region_labels_in_a_lesion_layer(read):
    text = aperio(("Tumor", region(BIG, text="tumor 1"), region(FAR, text="benign")))
    assert read(text, classes="Tumor").equals(BIG)
    text = aperio(("Tumor", region(BIG), region(FAR, text="grade 2")))
    with pytest.raises(InputError, match="'grade 2'"):
        read(text)
    assert read(text, classes="Tumor").equals(BIG | FAR)
    assert read(text, ignored_groups="grade").equals(BIG | FAR)


def test_aperio_numbers_that_repeat_are_classes(read):
    counted = [region(BIG, text="3"), region(FAR, text="4")]
    assert read(aperio(("", *counted))).equals(BIG | FAR)
    assert read(aperio(("", *counted)), classes="4").equals(FAR)
    with pytest.raises(InputError, match="'3', '4'"):
        read(aperio(("", *counted, region(HOLE, text="3"))))


def test_an_analysis_layer_that_copies_drawn_regions_has_no_effect(read):
    result = add_attribute(region(BIG), "<Vertices>", "2", "0.73")
    text = aperio(("", region(BIG), region(FAR)), ("Positive Pixel Count", result))
    assert read(text.replace('Id="2"', 'Id="2" Type="3"')).equals(BIG | FAR)


def test_halo_shape_names(read):
    regions = [
        region([(100, 100), (500, 500)], kind="Rectangle"),
        region(HOLE, negative="True", kind="Polygon"),
        region([(600, 600), (800, 700)], kind="Ellipse"),
        region([(0, 0)], kind="Pin"),
    ]
    lesion = read(aperio(("Tumor", *regions)).replace("<Vertex ", "<V "))
    assert lesion.area == pytest.approx((BIG - HOLE).area + np.pi * 100 * 50, rel=1e-4)


def test_open_strokes_that_do_not_meet_are_closed(read):
    text = aperio(("", region(build_arc(0, 180)), region(build_arc(0, 180, center=700))))
    assert read(text).area == pytest.approx(np.pi * 100**2, rel=2e-3)


def test_aperio_pixel_size_must_be_the_slides(read):
    text = APERIO_FILE.replace("<Annotations>", '<Annotations MicronsPerPixel="0,252">')
    assert read(text, mpp=0.25).equals(BIG)
    with pytest.raises(InputError, match=r"MicronsPerPixel=0.252, but its slide has 0.5"):
        read(text, mpp=0.5)


def test_outlines_that_would_take_quadratic_time_are_refused(read, monkeypatch):
    scribble = np.random.default_rng(0).integers(1000, size=(60, 2)).tolist()
    monkeypatch.setattr(outlines, "MAX_CROSSINGS", 100)
    with pytest.raises(InputError, match="100 self-intersections"):
        read(asap(("Tumor", scribble)))
    monkeypatch.setattr(outlines, "MAX_OVERLAPS", 100)
    with pytest.raises(InputError, match="100 overlapping outline pairs"):
        read(asap(*[("Tumor", BIG)] * 40))
