import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysod.cohort import Entry, patient_folds, settle_splits
from raysod.errors import InputError


def cohort(count, split=None, prefix="s"):
    return [Entry(f"{prefix}{n}", label="ab"[n % 2], split=split) for n in range(count)]


def settle(entries, saved=None, seed=0, **kwargs):
    return {entry.slide_id: entry.split for entry in settle_splits(entries, seed, saved, **kwargs)}


def sizes(splits):
    return tuple(Counter(splits.values())[name] for name in ("train", "val", "test"))


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "splits.json"


def test_a_fifth_for_test_and_a_fifth_of_the_rest_for_validation_in_each_class():
    entries = [Entry(str(n), label="rare" if n < 25 else "common") for n in range(125)]
    counts = Counter((entry.label, entry.split) for entry in settle_splits(entries, 0))
    assert [counts["rare", split] for split in ("train", "val", "test")] == [16, 4, 5]
    assert [counts["common", split] for split in ("train", "val", "test")] == [64, 16, 20]
    assert settle(entries, seed=1) != settle(entries, seed=0)


@pytest.mark.parametrize(
    ("train", "val", "test", "blank", "expected"),
    [
        (50, 0, 20, 0, (40, 10, 20)),
        (50, 6, 0, 0, (50, 6, 0)),
        (50, 0, 0, 0, (40, 10, 0)),
        (6, 4, 2, 0, (6, 4, 2)),
        (6, 4, 2, 50, (38, 12, 12)),
        (0, 0, 20, 50, (40, 10, 20)),
        (0, 20, 20, 50, (50, 20, 20)),
        (0, 0, 2, 48, (32, 8, 10)),
    ],
)
def test_given_splits_stand_and_the_rest_is_filled_in(train, val, test, blank, expected):
    entries = cohort(train, "train", "t") + cohort(val, "val", "v") + cohort(test, "test", "x")
    splits = settle(entries + cohort(blank))
    assert sizes(splits) == expected
    for entry in entries:
        assert splits[entry.slide_id] == entry.split or (entry.split, val) == ("train", 0)


patients = st.lists(
    st.tuples(
        st.lists(st.sampled_from(["a", "b", "c", None]), min_size=1, max_size=3),
        st.sampled_from([None, None, None, "train", "val", "test"]),
    ),
    max_size=30,
).map(
    lambda rows: [
        Entry(
            f"{number}-{slide}", label=label, patient=f"p{number}", split=None if slide else split
        )
        for number, (labels, split) in enumerate(rows)
        for slide, label in enumerate(labels)
    ]
)


@given(patients, st.randoms())
def test_patients_stay_whole_whatever_the_order_of_rows(entries, random):
    settled = settle_splits(entries, 0)
    assert all((entry.split is None) == (entry.label is None) for entry in settled)
    placed = {(entry.patient, entry.split) for entry in settled if entry.split}
    assert len(placed) == len(dict(placed))
    for entry in entries:
        if entry.split and entry.patient in dict(placed):
            assert (dict(placed)[entry.patient] == "test") == (entry.split == "test")
    assert settle(random.sample(entries, len(entries))) == settle(entries)


@given(patients, st.randoms())
def test_the_labels_of_given_test_slides_change_nothing(entries, random):
    held = {entry.patient for entry in entries if entry.split == "test"}
    changed = [
        replace(entry, label=random.choice(["a", "z", None])) if entry.patient in held else entry
        for entry in entries
    ]
    before, after = settle(entries), settle(changed)
    assert all(before[e.slide_id] == after[e.slide_id] for e in entries if e.patient not in held)


@given(st.lists(st.integers(3, 14), min_size=1, max_size=4), st.booleans(), st.integers(0, 99))
def test_a_class_of_three_patients_is_in_every_split(counts, paired, seed):
    entries = [
        Entry(f"{c}-{n}", label=str(c)) for c, size in enumerate(counts) for n in range(size)
    ]
    if paired:
        entries += [Entry(f"{e.slide_id}n", label="normal", patient=e.patient) for e in entries]
    found = {(entry.label, entry.split) for entry in settle_splits(entries, seed)}
    assert len(found) == 3 * (len(counts) + paired)


@given(patients, st.integers(0, 60))
def test_new_slides_extend_a_saved_split(tmp_path_factory, entries, cut):
    saved = tmp_path_factory.mktemp("split") / "splits.json"
    early = {entry.patient for entry in entries[:cut]}
    first = settle([entry for entry in entries if entry.patient in early], saved)
    second = settle(entries, saved, seed=1)
    if not any(entry.split == "val" and entry.patient not in early for entry in entries):
        assert first.items() <= second.items()
    assert all(second[slide] == "test" for slide in first if first[slide] == "test")
    assert settle(entries, saved, seed=2) == second


def test_a_cohort_that_grows_one_slide_at_a_time_keeps_its_shares(saved):
    for count in range(1, 51):
        splits = settle(cohort(count), saved)
    assert sizes(splits) == (32, 8, 10)


def test_a_patient_who_leaves_and_returns_keeps_their_place(saved):
    first = settle(cohort(30), saved)
    settle(cohort(4), saved)
    assert settle(cohort(30), saved, seed=5) == first


@pytest.mark.parametrize(("old", "new"), [("val", "train"), ("test", "train"), ("train", "test")])
def test_only_the_manifest_moves_a_saved_patient(saved, old, new):
    entries = cohort(30)
    first = settle(entries, saved)
    slide = next(slide for slide in first if first[slide] == old)
    edited = [replace(e, split=new) if e.slide_id == slide else e for e in entries]
    assert settle(edited, saved) == settle(edited, saved) == first | {slide: new}


def test_a_manifest_that_takes_over_still_gets_validation(saved):
    settle(cohort(30), saved)
    assert sizes(settle(cohort(30, "train"), saved)) == (24, 6, 0)


def test_naming_patients_later_moves_no_slide(saved):
    first = settle(cohort(30), saved)
    assert settle([replace(e, patient=f"p{e.slide_id}") for e in cohort(30)], saved, 1) == first
    with pytest.raises(InputError, match="patient 'one' were put in test and train and val"):
        settle([replace(entry, patient="one") for entry in cohort(30)], saved)


def test_a_check_reads_but_does_not_write(saved):
    planned = settle(cohort(30), saved, write=False)
    assert not saved.exists()
    assert settle(cohort(30), saved) == planned
    text = saved.read_text()
    assert planned.items() <= settle(cohort(40), saved, seed=1, write=False).items()
    assert saved.read_text() == text


@pytest.mark.parametrize("text", ["{", "{}", json.dumps({"format_version": 2, "slides": {}})])
def test_a_damaged_or_newer_saved_split_is_not_replaced(saved, text):
    saved.write_text(text)
    with pytest.raises(InputError, match=r"splits.json"):
        settle(cohort(9), saved)
    assert saved.read_text() == text


def test_one_patient_in_train_and_test_is_refused():
    with pytest.raises(InputError, match="both train and test"):
        settle([Entry(split, label="a", patient="p", split=split) for split in ("train", "test")])


@given(st.lists(st.integers(0, 2), min_size=5, max_size=40), st.integers(2, 5), st.integers(0, 9))
def test_folds_are_even_stratified_and_by_patient(classes, folds, seed):
    labels, names = np.tile(classes, 2), np.tile(np.arange(len(classes)), 2)
    fold = patient_folds(labels, names, folds, seed)
    first, second = fold.reshape(2, -1)
    assert (first == second).all()
    for chosen in [first, *(first[np.equal(classes, label)] for label in classes)]:
        assert np.ptp(np.bincount(chosen, minlength=folds)) <= 1
    assert (patient_folds(labels[::-1], names[::-1], folds, seed) == fold[::-1]).all()


def test_folds_follow_the_seed_and_need_enough_patients():
    assert (
        patient_folds([0] * 20, range(20), 5, 0) != patient_folds([0] * 20, range(20), 5, 1)
    ).any()
    with pytest.raises(InputError, match="3 folds of 2 patients"):
        patient_folds("abab", "ppqq", 3, 0)
