import numpy as np
import pytest

from raysod.errors import InputError
from raysod.mil import read_bags
from tests.mil.builders import rows_of, witness_bags, write_rows

BAGS = witness_bags(6, features=3)
ROWS = rows_of(BAGS)
FORMS = {
    "bare": (ROWS, ","),
    "bare, with names": ([[label, f"m{bag}", *x] for label, bag, *x in ROWS], "\t"),
    "uci": ([[f"M-{b}", f"{b}_1+{i}", *x, f"{c}."] for i, (c, b, *x) in enumerate(ROWS)], ","),
    "savetxt": ([[f"{float(cell):.18e}" for cell in row] for row in ROWS], " "),
    "header": (
        [["a", "b", "c", "Class", "Bag ID"], *([*x, label, bag] for label, bag, *x in ROWS)],
        ",",
    ),
    "pandas index": (
        [["", "label", "bag", 0, 1, 2], *([i, *row] for i, row in enumerate(ROWS))],
        ",",
    ),
    "decimal commas": (
        [["Musk"], [], ["label", "bag", *"abc"], *([c.replace(".", ",") for c in r] for r in ROWS)],
        ";",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bags(tmp_path, form):
    bags = read_bags(write_rows(tmp_path / "bags.csv", *FORMS[form])).bags
    np.testing.assert_allclose(bags.instances, BAGS.instances, atol=6e-4)
    assert np.array_equal(bags.spans, BAGS.spans)
    assert np.array_equal(bags.labels, BAGS.labels)


def read(tmp_path, text, positive=None):
    return read_bags(write_rows(tmp_path / "bags.csv", [[line] for line in text.split()]), positive)


def test_ids_are_text_and_a_bags_rows_may_lie_apart(tmp_path):
    bags, patients = read(
        tmp_path, "bag,patient,label,x 007,A,Tumor,1 7,a,normal,2 007,A,tumor,3 8,,NA,4"
    )
    assert (bags.ids, bags.classes) == (("007", "7", "8"), ("normal", "Tumor"))
    assert (bags[0].tolist(), bags.labels.tolist()) == ([[1], [3]], [1, 0, -1])
    assert patients[0] == patients[1] != patients[2]


def test_the_positive_class_is_never_guessed(tmp_path):
    text = "bag,label,x a,musk,1 b,plain,2"
    with pytest.raises(InputError, match="--positive"):
        read(tmp_path, text)
    assert read(tmp_path, text, "MUSK").bags.classes == ("plain", "musk")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bag,label,x a,0,1 a,1,2 b,1,3", "row 3: bag 'a' has the label '1' here and '0' in row 2"),
        ("bag,label,x a,0,nan b,1,", "row 2, column 'x': 'nan' is not a usable number .and 1 more"),
        ("bag,label,x,y a,0,1,2 b,1,2", "row 3, column 'y': is empty"),
        ("bag,label,x a,0,1 b,1,2,5", "row 3: has 4 values"),
        ("bag;label;x a;0;1,200 b;1;30", "row 2: in '1,200', a mark may separate thousands"),
        ("bag;label;x a;0;1,5 b;1;1.200", "in '1,5' and '1.200', a mark"),
        ("bag,label,x a,0,1 b,1,2 Total,1,3", "row 4: 'Total' is a summary"),
        ("bag,label,x a,0,1e99 b,1,2", "'1e99' is not a usable number"),
        ("bag,label,x a,0,1 ,1,2", "row 3: names no bag"),
        ("bag,label,x a,0,1 b,0,2", "two labels or more"),
        ("bag,kind,x a,0,1 b,1,2", "no 'label' column"),
        ("bag,label,class,x a,0,0,1", "'label' and 'class' could each be"),
        ("bag,label,fold,x a,0,1,1", "remove the column 'fold'"),
        ("bag,label a,0 b,1", "no feature columns"),
        ("bag,label,x", "no rows"),
        ("1,0,5,5 1,0,6,6 2,0,7,7 3,1,8,8", "a bag has one label"),
    ],
)
def test_faults_are_named_by_row(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_musk_in_both_of_its_forms(shared):
    plain, uci, second = (
        read_bags(shared / "data/bags" / name).bags
        for name in ("musk1.csv", "clean1.data", "musk2.csv")
    )
    assert np.array_equal(plain.instances, uci.instances)
    assert np.array_equal(plain.labels, uci.labels)
    assert (len(plain), plain.labels.sum(), plain.instances.shape) == (92, 47, (476, 166))
    assert (len(second), second.labels.sum(), second.instances.shape) == (102, 39, (6598, 166))
