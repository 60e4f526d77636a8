import shutil
import zipfile
from collections import Counter

import pytest

from raysod.cohort import read_manifest
from raysod.cohort.public import camelyon16_rows, tcga_nsclc_rows, write_manifest
from raysod.errors import InputError
from tests.cohort.files import touch

EXPECTED = [
    ("normal_001", "normal", "train", None),
    ("test_001", "tumor", "test", "test_001.xml"),
    ("test_003", "normal", "test", None),
    ("test_114", "tumor", "test", None),
    ("tumor_001", "tumor", "train", "tumor_001.xml"),
]
TESTS = {"001": "Tumor", "003": "Normal", "049": "Tumor", "114": "Tumor"}


def through_a_manifest(rows, path):
    write_manifest(rows, path)
    found = read_manifest(path)
    assert found.problems == []
    return found.entries


def camelyon16(folder):
    entries = through_a_manifest(camelyon16_rows(folder), folder / "lists/m.csv")
    return [(e.slide_id, e.label, e.split, e.annotation and e.annotation.name) for e in entries]


def test_camelyon16_in_training_and_testing_folders_with_zipped_annotations(tmp_path):
    touch(tmp_path / "training", "normal/normal_001.tif", "normal/normal_086.tif")
    touch(tmp_path / "training", "tumor/Tumor_001.tif")
    touch(tmp_path / "testing/images", *(f"test_{number}.tif" for number in TESTS))
    for part, member in [("training", "../../tumor_001.xml"), ("testing", "test_001.xml")]:
        with zipfile.ZipFile(tmp_path / part / "lesion_annotations.zip", "w") as archive:
            archive.writestr(member, "<ASAP_Annotations/>")
            archive.writestr("test_114.xml", "<ASAP_Annotations/>")
    with pytest.raises(InputError, match=r"reference.csv.*3 test slides"):
        camelyon16_rows(tmp_path)
    lines = [f"Test_{number},{label},IDC,Micro\n" for number, label in TESTS.items()]
    (tmp_path / "testing/reference.csv").write_text("".join(lines))
    assert camelyon16(tmp_path) == EXPECTED
    assert (tmp_path / "training/lesion_annotations/tumor_001.xml").exists()


def test_camelyon16_in_flat_folders_and_moved(tmp_path):
    old = tmp_path / "old"
    touch(old / "images", "normal_001.tif", "tumor_001.tif", *(f"test_{n}.tif" for n in TESTS))
    touch(old, "annotations/tumor_001.xml", "annotations/test_001.xml", "masks/test_001_mask.tif")
    touch(old, "annotations/test_114.xml")
    lines = [f"test_{number}.tif,{label.lower()},micro,1\n" for number, label in TESTS.items()]
    (old / "reference.csv").write_text("".join(["image,type,class,size\n", *lines]))
    assert camelyon16(old) == EXPECTED
    assert read_manifest(old.rename(tmp_path / "new") / "lists/m.csv").problems == []


def test_the_real_reference_file(shared, tmp_path):
    touch(tmp_path, *(f"test_{number:03}.tif" for number in range(1, 131)))
    shutil.copy(shared / "data/annotations/camelyon16-reference.csv", tmp_path)
    assert Counter(row[1] for row in camelyon16(tmp_path)) == {"normal": 80, "tumor": 49}


def test_two_copies_of_a_slide(tmp_path):
    touch(tmp_path, "a/tumor_001.tif", "b/tumor_001.tif")
    with pytest.raises(InputError, match="same name"):
        camelyon16_rows(tmp_path)


def test_tcga_keeps_diagnostic_tumour_slides_by_patient(tmp_path):
    root = tmp_path / "luad_lusc"
    touch(root / "TCGA-LUAD", "1f/TCGA-05-4244-01Z-00-DX1.d4ff.svs", "TCGA-05-4244-01Z-00-DX2.svs")
    touch(root / "TCGA-LUAD", "TCGA-05-4244-01A-01-BS1.svs", "TCGA-05-4244-11Z-00-DX1.svs")
    touch(root / "lusc", "TCGA-18-3406-01Z-00-DX1.svs", "TCGA-18-3406-01Z-00-DX1.svs.parcel")
    entries = through_a_manifest(tcga_nsclc_rows(root), tmp_path / "m.csv")
    assert [(entry.patient, entry.label, entry.site) for entry in entries] == [
        ("TCGA-05-4244", "LUAD", "05"),
        ("TCGA-05-4244", "LUAD", "05"),
        ("TCGA-18-3406", "LUSC", "18"),
    ]
    touch(root, "TCGA-22-1000-01Z-00-DX1.svs")
    with pytest.raises(InputError, match=r"TCGA-22-1000.*LUAD or LUSC"):
        tcga_nsclc_rows(root)


@pytest.mark.parametrize("rows", [camelyon16_rows, tcga_nsclc_rows])
def test_the_wrong_folder(tmp_path, rows):
    with pytest.raises(InputError, match="holds no slide"):
        rows(tmp_path)
    with pytest.raises(InputError, match="cannot be listed"):
        rows(tmp_path / "none")
