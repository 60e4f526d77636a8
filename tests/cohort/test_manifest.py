import subprocess
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

from raysod.cohort import Entry, manifest, read_manifest
from raysod.errors import InputError
from tests.cohort.files import touch

CLEAN = """\
slide,label,patient,split,annotation,mpp
slides/007.svs,tumor,0012,train,notes/007.xml,0.25
slides/a.b c.svs,normal,Zoë,val,,0.499
slides/Müller.svs,,P3,,,
"""


@pytest.fixture
def read(tmp_path):
    touch(tmp_path, "slides/007.svs", "slides/a.b c.svs", "slides/Müller.svs", "notes/007.xml")
    touch(tmp_path, *(f"{name}.svs" for name in "abcde"), "x/a.svs", "a.h5", "x/a.h5")

    def read(text, encoding="utf-8"):
        (tmp_path / "m.csv").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "m.csv")

    return read


def content(found):
    assert found.problems == []
    return [replace(entry, row=None) for entry in found.entries]


def test_a_clean_manifest(read, tmp_path):
    slides, outline = tmp_path / "slides", tmp_path / "notes/007.xml"
    assert read(CLEAN).entries == [
        Entry("007", 2, slides / "007.svs", {}, "tumor", "0012", "train", outline, mpp=0.25),
        Entry("a.b c", 3, slides / "a.b c.svs", {}, "normal", "Zoë", "val", mpp=0.499),
        Entry("Müller", 4, slides / "Müller.svs", patient="P3"),
    ]


def under(header):
    return header + "\n" + CLEAN.split("\n", 1)[1]


SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace("0.", "0,"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " ,\xa0"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": "Slide list with label, patient and split\nExported:,2024\n\n" + CLEAN,
    "wordy title": "slide label patient split annotation mpp site\n" + CLEAN,
    "short rows": CLEAN.replace("P3,,,", "P3"),
    "backslashes": CLEAN.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "missing values": CLEAN.replace(",,P3,,,", ",NA,P3,#N/A,-,nan"),
    "split names": CLEAN.replace("train", "Training").replace("val", "VALIDATION"),
    "number forms": CLEAN.replace("0.25", "2.5E-01").replace("0.499", "0.499 µm"),
    "kept zeros": CLEAN.replace("0012", '="0012"'),
    "header case": under(" Slide ,LABEL,Patient ID,Split,Annotation File,MPP (µm/px)"),
    "usual names": under("wsi,class,case_id,set,xml_path,microns_per_pixel"),
    "more usual names": under("image_path,diagnosis,subject,partition,annotations,pixel size"),
    "unnamed notes": CLEAN.replace("mpp", "mpp,age,").replace("0.25", "0.25,61,rescan"),
}


@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_give_the_clean_result(read, way):
    assert content(read(SAVED[way])) == content(read(CLEAN))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert content(read(CLEAN, encoding)) == content(read(CLEAN))


def test_a_workbook_and_a_relative_path(read, tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for line in ["Our cohort", "", *CLEAN.splitlines()]:
        book.active.append([None, *(cell or None for cell in line.split(","))])
    book.save(tmp_path / "m.xlsx")
    monkeypatch.chdir(tmp_path / "slides")
    assert content(read_manifest(Path("../m.xlsx"))) == content(read(CLEAN))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Tumor", "tumor ", "Tumor", "", " NORMAL"], ["Tumor", "Tumor", "Tumor", None, "NORMAL"]),
        (["1.0", "1", "0", "0.0", "NaN"], ["1", "1", "0", "0", None]),
        (["Lum A", "LumA", "Lum A", "None", "-"], ["Lum A", "Lum A", "Lum A", "None", None]),
        (["+", "-", "tumor.", "tumor", "n/a"], ["+", "-", "tumor", "tumor", None]),
    ],
)
def test_spellings_of_a_label_are_one_class(read, labels, expected):
    rows = "".join(f"{name}.svs,{label}\n" for name, label in zip("abcde", labels, strict=True))
    assert [entry.label for entry in content(read("slide,label\n" + rows))] == expected


def test_feature_sets_and_optional_columns(read, tmp_path):
    text = "features,Features: UNI2,mask,centre,tile_size_level0\na.h5,x/a.h5,b.svs,Oslo,512\n"
    features = {"features": tmp_path / "a.h5", "UNI2": tmp_path / "x/a.h5"}
    assert content(read(text)) == [
        Entry("a", features=features, mask=tmp_path / "b.svs", site="Oslo", tile_size=512)
    ]


def test_the_more_exact_column_name_wins(read):
    (entry,) = content(read("slide,slide_path,diagnosis,label,case_id,patient_id\nS,a.svs,x,y,c,p"))
    assert (entry.slide_id, entry.label, entry.patient) == ("S", "y", "p")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("slide\na.svs\nx/a.svs", "rows 2, 3: these slides share the id 'a'"),
        ("slide,slide_id\na.svs,1\nx/../a.svs,2", "rows 2, 3: the file a.svs is listed more"),
        ("slide\na.svs\na.svs", "rows 2, 3: the file a.svs is listed more"),
        ("slide,patient,split\na.svs,P,train\nb.svs,p ,test", "rows 2, 3: the patient 'p' is in"),
        ("slide,split\na.svs,tset", "row 2: the split 'tset'"),
        ("slide,mpp\na.svs,20x", "row 2: the mpp '20x'"),
        ("slide,mpp\na.svs,0", "row 2: the mpp '0'"),
        ("slide,mpp\na.svs,0,25", "row 2: has 3 cells"),
        ("slide,lable\na.svs,x", "row 1: unknown column 'lable'; did you mean 'label'?"),
        ("slide,Patinet ID\na.svs,x", "row 1: unknown column 'Patinet ID'"),
        ("slide,label,Label\na.svs,x,y", "row 1: the columns 'label' and 'Label'"),
        ("slide,label\n,x", "row 2: names no slide"),
        ("slide,label\na.svs,#REF!", "row 2: a spreadsheet has turned"),
        ("slide,patient\na.svs,1.23457E+11", "row 2: a spreadsheet has turned"),
        ("slide,label\na.svs,tumor\nb.svs,tumour\nc.svs,tumor", "row 3: the label 'tumour'"),
        ("slide\nD:\\scans\\a.svs", "row 2: the slide D:\\scans\\a.svs is not on this machine"),
        ("slide\n" + "x" * 5000, "does not exist"),
        ("filename\na.h5", "row 2: a.h5 is not a slide"),
        ("a.svs,x\nslide,label\nb.svs,y", "row 1: lists a file above the header"),
        ("slide,label\n", "lists no slides"),
    ],
)
def test_each_problem_names_file_row_and_cause(read, text, words):
    (problem,) = read(text).problems
    assert "m.csv" in problem
    assert words in problem


def test_all_problems_come_at_once(read):
    found = read("slide,annotation,mpp,split\nno.svs,no.xml,-1,x\nb.svs,,,\nx/b.svs,,,")
    assert len(found.problems) == 6


@pytest.mark.parametrize(
    ("text", "words"),
    [("a.svs,tumor\nb.svs,normal", "no row names"), ("slide_id,label\na,1", "no 'slide' or")],
)
def test_a_table_that_is_no_manifest(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_manifest(tmp_path / "none.csv")
    with pytest.raises(InputError, match="holds no slides"):
        read_manifest(tmp_path)


def test_too_many_slides(read, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_SLIDES", 2)
    with pytest.raises(InputError, match="limit of 2 rows"):
        read(CLEAN)
    with pytest.raises(InputError, match="limit of 2 slides"):
        read_manifest(tmp_path)


def test_a_folder_of_slides(tmp_path):
    touch(tmp_path, "a.SVS", "deep/er/b.ome.tif", "c.mrxs", "c/Slidedat.ini", "c/Data0.dat")
    touch(tmp_path, "1.2.3/0.dcm", "1.2.3/1.dcm", "e.dcm", "f.vms", "f_map.jpg")
    touch(tmp_path, "g.txt", "._a.SVS", ".cache/h.svs")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    found = read_manifest(tmp_path)
    assert {e.slide_id: str(e.slide.relative_to(tmp_path)) for e in content(found)} == {
        "a": "a.SVS",
        "b": "deep/er/b.ome.tif",
        "c": "c.mrxs",
        "1.2.3": "1.2.3",
        "e": "e.dcm",
        "f": "f.vms",
    }
    assert found.ignored == [tmp_path / "g.txt"]
    for name in ("a.SVS", "1.2.3"):
        assert [entry.slide for entry in read_manifest(tmp_path / name).entries] == [
            tmp_path / name
        ]


def test_equal_names_in_two_folders_and_a_dead_link(tmp_path):
    touch(tmp_path, "x/a.svs", "y/a.svs")
    (tmp_path / "b.svs").symlink_to("gone.svs")
    dead, collision = read_manifest(tmp_path).problems
    assert "b.svs" in dead
    assert all(word in collision for word in ("x/a.svs", "y/a.svs", "share the id"))


def test_importing_loads_nothing_heavy():
    heavy = "{'ray', 'torch', 'sklearn', 'pandas', 'scipy', 'openpyxl'}"
    code = f"import sys, raysod.cohort.public; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_unsupported_formats_are_slides_until_they_are_converted(tmp_path):
    touch(tmp_path, "a.vsi", "b.isyntax", "converted/b.ome.tiff")
    manifest = read_manifest(tmp_path)
    assert [entry.slide.name for entry in content(manifest)] == ["b.ome.tiff", "a.vsi"]
    assert manifest.ignored == [tmp_path / "b.isyntax"]
    assert read_manifest(tmp_path / "a.vsi").entries[0].slide == tmp_path / "a.vsi"


@pytest.mark.parametrize("tile_size", ["1,024", "2.000 px"])
def test_a_thousands_separator_is_not_a_decimal_point(read, tile_size):
    [problem] = read(f"features;tile_size_level0\na.h5;{tile_size}").problems
    assert f"row 2: the tile_size '{tile_size}' is ambiguous" in problem


def test_control_characters_make_no_new_class(read):
    manifest = read("slide,label\na.svs,tumor\nb.svs,tumor\x00\nc.svs,\x1b[32mtumor")
    assert [entry.label for entry in manifest.entries] == ["tumor", "tumor", None]
    [problem] = manifest.problems
    assert "row 4" in problem
    assert "control character" in problem
