"""Labels as classes: which spellings are one class, their order, and which is positive."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

from raysod.cohort.entries import Entry, folded
from raysod.config.base import suggestion
from raysod.errors import InputError

_NEGATIVE = {"0", "-1", "-", "false", "no", "n", "neg", "negative", "absent", "none", "control"}
_NEGATIVE |= {"normal", "normaltissue", "benign", "healthy", "wildtype", "wt"}
_POSITIVE = {"1", "+", "true", "yes", "y", "pos", "positive", "present", "case", "abnormal"}
_POSITIVE |= {"tumor", "tumour", "tumortissue", "malignant", "cancer", "carcinoma", "lesion"}
_POSITIVE |= {"metastasis", "metastases", "metastatic", "diseased", "mutant", "mutated", "mut"}
_MIN_SIMILARITY = 0.8


def label_key(label: str) -> str:
    """The same for labels that differ only by case, spaces or a full stop, and for 1 and 1.0."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", folded(label).replace(" ", "")).removesuffix(".")


def slips(names: Iterable[str], meant: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs such as `tumour` and `tumor`, of a name and the one that it seems to stand for.

    Only everyday words are judged: `atypical` is no slip for `typical`, nor `LCIS` for `DCIS`.
    """
    words = _NEGATIVE | _POSITIVE
    targets = {label_key(name): name for name in meant}
    return [
        (name, targets[target])
        for name in sorted(names)
        if (key := label_key(name)).isalpha()
        for target in get_close_matches(key, targets.keys() - {key}, cutoff=_MIN_SIMILARITY)
        if target.isalpha()
        and abs(len(key) - len(target)) <= 1
        and any(word in words and len(word) > 4 for word in (key, target))
    ]


def is_negative_label(label: str, positive: str) -> bool:
    """Return whether `label` states the absence of a lesion, as `normal` and `no tumor` do."""
    key = label_key(label).replace("_", "").replace("-", "") or "-"
    subjects = {label_key(positive), *_POSITIVE}
    denials = {prefix + subject for prefix in ("no", "non", "not") for subject in subjects}
    return key in denials or bool({key, label_key(label)} & _NEGATIVE)


def may_mean_label(label: str, positive: str) -> bool:
    """Return whether `label` may be another spelling or a synonym of `positive`."""
    key, positive_key = label_key(label), label_key(positive)
    if is_negative_label(label, positive):
        return False
    similarity = SequenceMatcher(None, key, positive_key).ratio()
    return similarity >= _MIN_SIMILARITY or positive_key in key or {key, positive_key} <= _POSITIVE


def class_names(entries: Iterable[Entry]) -> list[str]:
    """The classes in natural order (2 before 10); of a plain pair, the negative one first."""
    names = sorted({entry.label for entry in entries if entry.label is not None}, key=_natural)
    return names[::-1] if _plain_pair(names[::-1]) else names


def positive_class(entries: Iterable[Entry], asked: str | None) -> str:
    """The class to find, as the manifest spells it."""
    names = class_names(entries)
    if len(names) < 2:
        found = f"only the label '{names[0]}'" if names else "no labels"
        raise InputError(f"the manifest has {found}; its label column needs two classes or more")
    if asked is None:
        if _plain_pair(names):
            return names[1]
        raise InputError(
            f"it is not plain which of the classes {', '.join(map(repr, names))} is the one to "
            "find; name it with --positive"
        )
    for name in names:
        if label_key(name) == label_key(asked):
            return name
    raise InputError(f"--positive: no slide has the label '{asked}'; {suggestion(asked, names)}")


def _plain_pair(names: list[str]) -> bool:
    if len(names) != 2:
        return False
    negative, positive = (re.sub(r"(?<=\w)[_-]", "", label_key(name)) for name in names)
    denials = {prefix + positive for prefix in ("no", "non", "not") if positive in _POSITIVE}
    return positive in _POSITIVE and negative in _NEGATIVE | denials


def _natural(name: str) -> tuple[list[str], str]:
    parts = re.split(r"(\d+)", label_key(name))
    return [part.zfill(20) if part.isdigit() else part for part in parts], name
