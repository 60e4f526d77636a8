"""The one split that all the runs of an output folder share."""

from collections.abc import Sequence

from raysod.cohort import Entry, class_names, settle_splits
from raysod.config.jobs import Job
from raysod.storage.locks import locked


def split_cohort(job: Job, entries: Sequence[Entry], *, save: bool = True) -> list[Entry]:
    saved = job.out / "split.json"
    if not save:
        return settle_splits(entries, job.seed, saved, write=False)
    with locked(job.out / ".split.lock"):
        return settle_splits(entries, job.seed, saved)


def split_problems(entries: Sequence[Entry], positive: str | None) -> list[str]:
    """Fitting needs every class, and choosing needs both sides of the decision."""
    if len(classes := class_names(entries)) < 2:
        return [f"learning needs slides with two or more labels, and there are {len(classes)}"]
    problems = []
    for split, name in (("train", "training"), ("val", "validation")):
        labels = {entry.label for entry in entries if entry.split == split}
        if positive is None:
            lacking = [f"'{label}'" for label in classes if label not in labels]
        else:
            lacking = [] if positive in labels else [f"'{positive}'"]
            lacking += [] if labels - {positive} else [f"anything but '{positive}'"]
        problems += [
            f"no {name} slide is labelled {label}; each class needs at least three patients,"
            " or a slide in `train` and one in `val` in the manifest's `split` column"
            for label in lacking
        ]
    return problems
