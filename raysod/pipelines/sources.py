"""What a manifest's row points at: its files, their fingerprints, and what their headers say."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from raysod.cohort.entries import Entry
from raysod.config.tiling import Tiling
from raysod.errors import SlideError, reason
from raysod.files import digest, fingerprint, hash_files, stat_files
from raysod.geometry import TileGrid
from raysod.slides import open_slide, plan_tiles, slide_files
from raysod.store.features import Source
from raysod.store.foreign import FeatureFile, describe_feature_file, list_feature_files


@dataclass(frozen=True)
class Origin:
    """The pixels of a manifest's row or, given the name of a set, its imported features."""

    entry: Entry
    imported: str | None = None

    @property
    def path(self) -> Path:
        path = self.entry.features[self.imported] if self.imported else self.entry.slide
        assert path is not None
        return path

    def stat(self) -> str:
        files, sidecars = self._list_files()
        return digest([stat_files(files + sidecars + self._masks()), self._given()])

    def source(self, known: Source | None = None, *, sample_only: bool = False) -> Source:
        """Hash the files, unless `known` is a complete hash of their current version."""
        try:
            # First, so that a file which changes while it is read is looked at again next time.
            stat = self.stat()
            if known and known.checksum and known.stat == stat:
                return known
            masks = {"mask": hash_files(self._masks()).checksum} if self._masks() else {}
            files, sidecars = self._list_files()
            options = self._given() | masks
            if self.imported:
                options["sidecars"] = fingerprint(*sidecars) if sidecars else "none"
            hashes = hash_files(files, sample_only=sample_only)
            return Source(hashes.fingerprint, options, stat, hashes.checksum)
        except OSError as error:
            raise SlideError(f"{error.filename or self.path}: {reason(error)}") from error

    def _list_files(self) -> tuple[list[Path], list[Path]]:
        """Return the files that identify the slide, and the sidecar files of a feature file."""
        if not self.imported:
            return slide_files(self.path), []
        files = list_feature_files(self.path, self.entry.tile_size)
        return (files[:1], files[1:]) if self.path in files else (files, [])

    def _masks(self) -> list[Path]:
        return [self.entry.mask] if self.entry.mask and not self.imported else []

    def _given(self) -> dict[str, object]:
        given = {
            "mpp": self.entry.mpp,
            "tile_size": self.entry.tile_size if self.imported else None,
        }
        return {name: value for name, value in given.items() if value is not None}


@dataclass
class Facts:
    """What is known of one slide before it is embedded."""

    mpp: float | None = None
    size: tuple[int, int] | None = None
    offset: tuple[int, int] = (0, 0)
    has_icc_profile: bool = False
    features: dict[str, FeatureFile] = field(default_factory=dict)
    """The headers of the files that are still to be imported, by set."""
    sources: dict[str | None, Source] = field(default_factory=dict)
    """The hashes of its files as they are now, by `Origin.imported`."""
    provenance_digests: dict[str, str] = field(default_factory=dict)
    """For each set whose file lists the encoder's training slides, a digest of that list."""
    training_sets: set[str] = field(default_factory=set)
    """The sets whose file was exported from one of the encoder's training slides."""


def inspect(entry: Entry, origins: list[Origin], stored: list[Origin], identify: bool) -> Facts:
    """Read the headers of the slide and of `origins`, and hash those that are `stored`.

    With `identify`, the others are fingerprinted too.
    """
    facts = Facts(entry.mpp)
    if any(origin.imported is None for origin in origins):
        _read_header(entry, facts)
    elif entry.slide:
        # Imported features do without the slide, which only adds its pixel size and bounds.
        with suppress(SlideError):
            _read_header(entry, facts)
    for name, path in ((o.imported, o.path) for o in origins if o.imported):
        about = describe_feature_file(path, facts.mpp, entry.tile_size)
        # The list is as long as the training set, so the driver reads it from one file only.
        facts.features[name] = replace(about, provenance=None)
        if seen := (provenance := about.provenance or {}).get("seen"):
            facts.provenance_digests[name] = digest(seen)
            if provenance.get("fingerprint") in seen.get("fingerprints", ()):
                facts.training_sets.add(name)
        facts.size, facts.mpp = facts.size or about.slide_size, facts.mpp or about.mpp
    for origin in origins:
        if origin in stored or identify or origin.imported in facts.training_sets:
            facts.sources[origin.imported] = origin.source(sample_only=origin not in stored)
    return facts


def tissue_grid(entry: Entry, tiling: Tiling) -> TileGrid:
    with open_slide(Origin(entry).path, entry.mpp) as slide:
        return plan_tiles(slide, tiling, entry.mask)


def _read_header(entry: Entry, facts: Facts) -> None:
    with open_slide(Origin(entry).path, entry.mpp) as slide:
        facts.mpp, facts.size, facts.offset = slide.mpp, (slide.width, slide.height), slide.offset
        facts.has_icc_profile = slide.has_icc_profile
