import json
from collections import defaultdict

import pytest

from raysod.cohort import Entry, read_manifest, settle_splits
from raysod.cohort.seen import SeenSlides, describe_seen_slide
from raysod.errors import InputError
from tests.cohort.files import touch


def write_manifest(directory, rows, header="slide,label"):
    touch(directory, *(row.split(",")[0] for row in rows))
    (directory / "m.csv").write_text("\n".join([header, *rows]))
    return read_manifest(directory / "m.csv")


def write_tcga_manifest(directory, split_cells=("", "")):
    rows = [
        f"TCGA-ZZ-{9000 + patient}-01Z-00-DX{section}.svs,{patient % 2},{split}"
        for patient in range(20)
        for section, split in enumerate(split_cells, 1)
    ]
    return write_manifest(directory, rows, "slide,label,split")


def count_leaking_patients(entries):
    splits = defaultdict(set)
    for entry in entries:
        splits[entry.slide_id[:12]].add(entry.split)
    return sum(len(patient_splits) > 1 for patient_splits in splits.values())


def test_tcga_slides_of_one_patient_share_a_split(tmp_path):
    manifest = write_tcga_manifest(tmp_path)
    assert manifest.problems == []
    assert count_leaking_patients(settle_splits(manifest.entries, 0)) == 0
    for entries in (manifest.entries, read_manifest(tmp_path).entries):
        assert [entry.patient for entry in entries] == [entry.slide_id[:12] for entry in entries]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("TCGA-A1-00{}-01Z-00-DX1.4F2A-11", "lung_tcga_a1_00{}_11A"),
        ("C3L-000{}-21", "C3L-000{}-26"),
        ("GTEX-11{}F-0126", "GTEX-11{}F-2826"),
        ("patient_0{}_node_0", "patient_0{}_node_4"),
        ("HE_Case{}_lung", "IHC_case{}_liver"),
        ("case_2021_0{}_a", "case_2021_0{}_b"),
        ("P{}_1", "P{}_2"),
        ("P{}", "P{}b"),
        ("S21-123{}-A1", "S21-123{}-B2 HE"),
        ("2021_{}_A", "2021_{}_B"),
        ("S21_{}_A", "S21_{}_B"),
        ("batch3_{}_slide1", "batch3_{}_slide2"),
        ("patient_{0}/upper{0}", "patient_{0}/lower{0}"),
    ],
)
def test_names_that_share_a_patient_are_grouped(tmp_path, first, second):
    rows = [f"{name.format(number)}.svs,a" for number in range(10, 20) for name in (first, second)]
    patients = [entry.patient for entry in write_manifest(tmp_path, rows).entries]
    assert patients[::2] == patients[1::2]
    assert len(set(patients)) == 10


@pytest.mark.parametrize(
    "template",
    [
        "tumor_{0}{1}",
        "class{0}_{1}",
        "batch{0}_slide{1}",
        "site{0}_case{1}",
        "S2{0}-0000{1}",
        "2024-0{0}-0{1}",
        "case_202{0}_00{1}",
        "TCGA-A{0}-000{1}-01Z-00-DX1",
        "case_1/s{0}{1}",
    ],
)
def test_names_that_share_no_patient_keep_their_slide_id(tmp_path, template):
    rows = [f"{template.format(group, index)}.svs,a" for group in range(8) for index in range(3)]
    entries = write_manifest(tmp_path, rows).entries
    assert [entry.patient for entry in entries] == [entry.slide_id for entry in entries]


@pytest.mark.parametrize("column", ["patient", "case_submitter_id", "MRN"])
def test_a_patient_column_takes_precedence_and_fills_empty_cells(tmp_path, column):
    rows = ["case1_a.svs,X", "case1_b.svs,Y", "case2_a.svs,Z", "case2_b.svs,NA"]
    entries = write_manifest(tmp_path, rows, f"slide,{column}").entries
    assert [entry.patient for entry in entries] == ["X", "Y", "Z", "Z"]


def test_a_split_column_that_divides_an_inferred_patient_is_a_problem(tmp_path):
    problems = write_tcga_manifest(tmp_path, ("train", "test")).problems
    assert len(problems) == 20
    assert "'TCGA-ZZ-9000' is in test and train" in problems[0]
    assert "a patient column overrides" in problems[0]


@pytest.mark.parametrize("second_split", ["train", "test"])
def test_a_split_saved_per_slide_is_kept_unless_it_leaks(tmp_path, second_split):
    entries = write_tcga_manifest(tmp_path).entries
    splits = [["train", "val", "test"][index // 4 % 3] for index in range(len(entries))]
    splits[1] = second_split
    records = {
        entry.slide_id: {"patient": entry.slide_id, "split": split, "given": None}
        for entry, split in zip(entries, splits, strict=True)
    }
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps({"format_version": 1, "slides": records}))
    if second_split == "train":
        assert [entry.split for entry in settle_splits(entries, 5, split_path)] == splits
    else:
        with pytest.raises(InputError, match=r"split.json: .*'TCGA-ZZ-9000' .* test and train"):
            settle_splits(entries, 5, split_path)
        assert json.loads(split_path.read_text())["slides"] == records


def test_a_saved_validation_split_that_leaks_is_repaired(tmp_path):
    entries = write_tcga_manifest(tmp_path, ("train", "train")).entries
    per_slide = [Entry(entry.slide_id, label=entry.label, split="train") for entry in entries]
    assert count_leaking_patients(settle_splits(per_slide, 0, tmp_path / "split.json")) > 0
    repaired = settle_splits(entries, 0, tmp_path / "split.json")
    assert count_leaking_patients(repaired) == 0
    assert {entry.label for entry in repaired if entry.split == "val"} == {"0", "1"}


def test_a_barcode_identifies_a_seen_patient_in_another_cohort():
    training = [Entry("TCGA-A1-0001-01Z-00-DX1"), Entry("case_1_HE")]
    seen = SeenSlides.from_records(describe_seen_slide(entry, "content") for entry in training)
    slide_ids = ["TCGA-A1-0001-01Z-00-DX2", "TCGA-A1-0002-01Z-00-DX1", "case_1_HE"]
    assert [seen.includes(Entry(id_), "other") for id_ in slide_ids] == [True, False, False]
