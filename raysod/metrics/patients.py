"""The label of a patient who has several slides."""

from collections.abc import Iterable


def pool_labels(labels: Iterable[str | None], positive: str | None, multiclass: bool) -> str | None:
    """Return the patient's label from their slides' `labels`, or None if they do not decide it.

    For a binary model, any `positive` slide makes the patient positive, and an unlabelled slide
    could be that one. For a `multiclass` model, the labelled slides must agree.
    """
    distinct = set(labels)
    known = sorted(label for label in distinct if label is not None)
    if multiclass:
        return known[0] if len(known) == 1 else None
    if positive in known:
        return positive
    return None if None in distinct else known[0]
