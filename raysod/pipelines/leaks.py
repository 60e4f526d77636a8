"""Finds held-out slides that training would see, under whatever name."""

from collections import defaultdict
from typing import TYPE_CHECKING

from raysod.cohort.entries import Entry, folded
from raysod.pipelines.session import Session

if TYPE_CHECKING:
    from raysod.pipelines.survey import Survey


def find_leaks(session: Session, survey: Survey) -> list[str]:
    """Return an error message for each leak. Under cross-validation every slide is held out."""
    cross_validated = bool(getattr(session.job, "fold_count", None))
    if not cross_validated and not survey.is_split:
        return []
    entries = sorted(
        (e for e in survey.entries if e.label and e.slide_id not in session.left_out),
        key=lambda entry: entry.slide_id,
    )

    def get_group(entry: Entry) -> str | None:
        return f"patient {entry.patient}" if cross_validated else entry.split

    leaks = []
    for name in survey.names:
        copies, seen = defaultdict(list), survey.seen.get(name)
        for entry in entries:
            if (source := survey.get_source(entry, name)) is None:
                continue
            copies[source.content].append(entry)
            split = "test" if cross_validated else entry.split
            if seen and split in ("val", "test") and seen.includes(entry, source.content):
                leaks.append(
                    f"the encoder of '{name}' was trained on '{entry.slide_id}' or its patient,"
                    f" which is a {split} slide here; train another encoder under another alias,"
                    " or change the split"
                )
        for group in copies.values():
            if len({folded(get_group(entry) or "") for entry in group}) > 1:
                listed = " and ".join(f"'{e.slide_id}' ({get_group(e)})" for e in group)
                leaks.append(f"{listed} are copies of one file; keep one, or give them one patient")
    return list(dict.fromkeys(leaks))
