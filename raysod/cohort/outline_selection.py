"""Selection of lesions and exclusions from a file's outlines, by their groups."""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

import shapely

from raysod.cohort.classes import slips
from raysod.cohort.entries import folded
from raysod.cohort.outlines import (
    UNCLASSIFIED,
    AnnotationError,
    Outline,
    check_overlaps,
    expand_name,
)
from raysod.config.annotations import AnnotationSettings

_LESION_GROUPS = {"_0", "_1", "tumor", "tumour", "metastasis", "metastases", "lesion", "cancer"}
_CAMELYON17_EXCLUSION = "normal"
_BENIGN_GROUP = re.compile(
    r"(normal|benign|healthy|(non|not|no)[ _-]?(tumou?r|cancer|lesion))([ _-]?tissue)?"
)
_MAX_LISTED_GROUPS = 30


class Selection(NamedTuple):
    lesions: list[shapely.Geometry]
    exclusions: list[shapely.Geometry]
    warnings: list[str]
    """Outlines without effect that a user may have meant to have one."""


class _Role(Enum):
    LESION = auto()
    EXCLUSION = auto()
    IGNORED = auto()
    UNKNOWN = auto()


class _GroupRoles:
    """The role of each group name under the settings."""

    def __init__(self, settings: AnnotationSettings) -> None:
        # Later entries win: what the user lists overrides the defaults.
        names_by_role = [
            (() if settings.classes else _LESION_GROUPS, _Role.LESION),
            (settings.exclusions, _Role.EXCLUSION),
            (settings.ignored_groups, _Role.IGNORED),
            (settings.classes or (), _Role.LESION),
        ]
        self.listed = {_CAMELYON17_EXCLUSION: _Role.EXCLUSION}
        self.listed |= {folded(name): role for names, role in names_by_role for name in names}

    def get_role(self, group: str) -> _Role:
        name = folded(group)
        default = _Role.EXCLUSION if _BENIGN_GROUP.fullmatch(name) else _Role.UNKNOWN
        return self.listed.get(name, default)

    def resolve_role(self, outline: Outline) -> _Role:
        """The innermost known group decides: an exclusion may be filed under Tumor."""
        if outline.excluded:
            return _Role.EXCLUSION
        groups_by_role = {self.get_role(group): group for group in outline.groups}
        default = _Role.IGNORED if _Role.IGNORED in groups_by_role else _Role.UNKNOWN
        role = next((r for r in groups_by_role if r in (_Role.LESION, _Role.EXCLUSION)), default)
        if outline.has_free_labels and role == _Role.LESION and _Role.EXCLUSION in groups_by_role:
            raise AnnotationError(
                f"has an outline labelled both {groups_by_role[_Role.LESION]!r} and "
                f"{groups_by_role[_Role.EXCLUSION]!r}; remove one label, or list one in "
                "annotations.ignored_groups"
            )
        return role

    def is_listed(self, outline: Outline) -> bool:
        """Return whether the settings or the defaults name the class of `outline`.

        A lesion layer does not vouch for a region's own label, which may be another class.
        """
        groups = outline.groups
        if outline.has_free_labels and self.resolve_role(outline) == _Role.LESION:
            groups = (groups[0], *expand_name(groups[0]))
        return outline.excluded or any(folded(group) in self.listed for group in groups)


def select_outlines(outlines: list[Outline], settings: AnnotationSettings) -> Selection:
    roles = _GroupRoles(settings)
    by_role: dict[_Role, list[Outline]] = defaultdict(list)
    for outline in outlines:
        by_role[roles.resolve_role(outline)].append(outline)
    lesions, exclusions = by_role[_Role.LESION], by_role[_Role.EXCLUSION]
    unknown = _drop_empty(by_role[_Role.UNKNOWN])
    warnings = []

    if settings.classes is None:
        unlisted = [outline for outline in _drop_empty(outlines) if not roles.is_listed(outline)]
        if _has_no_classes(unlisted, lesions, exclusions):
            lesions = [o for o in by_role[_Role.UNKNOWN] if _is_unclassified(o)]
        elif unlisted and _are_stray(unlisted, lesions):
            warnings.append(
                f"{len(unlisted)} outline(s) in no group are not counted as lesion; to count "
                f"them, add '{UNCLASSIFIED}' to annotations.classes"
            )
        elif unlisted:
            raise AnnotationError(_describe_groups(outlines, unlisted, lesions, roles, settings))
    else:
        _check_spelling(unknown, settings.classes)
        if nested_groups := _find_nested_groups(unknown, lesions):
            warnings.append(
                f"the groups {_format_names(nested_groups)} lie inside lesions and count as "
                "lesion; list them in annotations.exclusions or annotations.ignored_groups"
            )

    for outline in [*lesions, *exclusions]:
        if outline.error:
            raise AnnotationError(outline.error)
    if lesions and not _drop_empty(lesions):
        raise AnnotationError("marks only points or lines; a lesion needs a closed outline")
    lesion_shapes, exclusion_shapes = (
        [outline.shape for outline in _drop_empty(selected)] for selected in (lesions, exclusions)
    )
    return Selection(lesion_shapes, exclusion_shapes, warnings)


def _drop_empty(outlines: list[Outline]) -> list[Outline]:
    return [outline for outline in outlines if not outline.shape.is_empty]


def _is_unclassified(outline: Outline) -> bool:
    return folded(outline.groups[0]) == UNCLASSIFIED


def _has_no_classes(
    unlisted: list[Outline], lesions: list[Outline], exclusions: list[Outline]
) -> bool:
    """Return whether the file uses no groups but exclusions, so that the rest is lesion."""
    # Beside a tissue class, an unclassified outline may as well be a region of interest.
    has_benign_class = any(_BENIGN_GROUP.fullmatch(folded(o.groups[0])) for o in exclusions)
    return not lesions and not has_benign_class and all(map(_is_unclassified, unlisted))


def _are_stray(unlisted: list[Outline], lesions: list[Outline]) -> bool:
    """Return whether `unlisted` are ungrouped ASAP outlines that do not outnumber `lesions`."""
    is_minority = len(unlisted) <= len(_drop_empty(lesions))
    return is_minority and all(outline.is_ungrouped for outline in unlisted)


def _check_spelling(unknown: list[Outline], classes: Iterable[str]) -> None:
    """A slide may well lack a chosen class, but `Tumour` for `tumor` would lose its lesions."""
    groups = {group for outline in unknown for group in outline.groups}
    if misspelt := slips(groups, map(folded, classes)):
        raise AnnotationError(
            "has the group '{}', which looks like '{}'; ".format(*misspelt[0])
            + "list both in annotations.classes, or rename it"
        )


def _find_nested_groups(outlines: list[Outline], lesions: list[Outline]) -> list[str]:
    """Return the groups of those `outlines` that lie inside one of `lesions`."""
    if not outlines:
        return []
    check_overlaps([outline.shape for outline in [*outlines, *lesions]])
    tree = shapely.STRtree([outline.shape for outline in outlines])
    indices: set[int] = set()
    for lesion in lesions:
        indices.update(tree.query(lesion.shape, "covers").tolist())
    return sorted({outlines[index].groups[0] for index in indices})


def _describe_groups(
    outlines: list[Outline],
    unlisted: list[Outline],
    lesions: list[Outline],
    roles: _GroupRoles,
    settings: AnnotationSettings,
) -> str:
    """Return an error whose advice counts no unknown group as lesion."""
    names = {
        group
        for outline in outlines
        if not outline.excluded
        for index, group in enumerate(outline.groups)
        if index == 0 or not (group == UNCLASSIFIED or group.isdecimal())
    }
    lesion_names = sorted(name for name in names if roles.get_role(name) == _Role.LESION)
    message = (
        f"has the groups {_format_names(sorted(names))}; say which are lesions, as in "
        f'--set "annotations.classes={_format_list(lesion_names or ["NAME"])}"'
    )
    if nested_groups := _find_nested_groups(unlisted, lesions):
        exclusions = _format_list([*settings.exclusions, *nested_groups[:_MAX_LISTED_GROUPS]])
        message += (
            f". Outlines of {_format_names(nested_groups)} lie inside lesions; to cut them out, "
            f'add --set "annotations.exclusions={exclusions}"'
        )
    return message


def _format_names(names: list[str]) -> str:
    text = ", ".join(map(repr, names[:_MAX_LISTED_GROUPS]))
    omitted_count = len(names) - _MAX_LISTED_GROUPS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _format_list(names: list[str]) -> str:
    """Return a YAML list for --set, with quotes where a name needs them."""
    quoted = [
        name if re.fullmatch(r"[A-Za-z_][\w -]*", name) else "'" + name.replace("'", "''") + "'"
        for name in names
    ]
    return f"[{', '.join(quoted)}]"
