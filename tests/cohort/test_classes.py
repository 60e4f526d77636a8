import pytest

from raysod.cohort import Entry, class_names, positive_class
from raysod.cohort.classes import slips
from raysod.errors import InputError


def entries(*labels):
    return [Entry(str(number), label=label) for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    "pair",
    ["0/1", "-1/1", "Normal/Tumor", "negative/positive", "No/Yes", "benign/malignant", "-/+",
     "FALSE/TRUE", "normal/metastasis", "wild type/mutant", "non-tumor/tumor", "no_cancer/cancer"],
)  # fmt: skip
def test_plain_pairs_need_no_flag(pair):
    negative, positive = pair.split("/")
    cohort = entries(positive, None, negative)
    assert class_names(cohort) == [negative, positive]
    assert positive_class(cohort, None) == positive


@pytest.mark.parametrize(
    "labels", [("LUAD", "LUSC"), ("1", "2"), ("0", "1", "2"), ("no", "normal")]
)
def test_other_classes_do(labels):
    with pytest.raises(InputError, match="--positive"):
        positive_class(entries(*labels), None)


def test_the_asked_class_matches_however_it_is_typed():
    assert positive_class(entries("LUAD", "LUSC"), " lusc") == "LUSC"
    assert positive_class(entries("0", "1"), "0.0") == "0"
    with pytest.raises(InputError, match=r"no slide has the label 'x'.*LUAD, LUSC"):
        positive_class(entries("LUAD", "LUSC"), "x")


@pytest.mark.parametrize("labels", [(None,), ("tumor", None)])
def test_two_classes_are_needed(labels):
    with pytest.raises(InputError, match="two classes"):
        positive_class(entries(*labels), "tumor")


def test_natural_order():
    assert class_names(entries("g10", "G2", "a", "g1")) == ["a", "g1", "G2", "g10"]


def test_real_classes_with_similar_names_are_not_slips():
    names = ["typical", "atypical", "normal", "abnormal", "LCIS", "DCIS", "tumor", "tumor2"]
    assert slips(names, names) == []
    assert slips(["Nromal"], names) == [("Nromal", "normal")]
