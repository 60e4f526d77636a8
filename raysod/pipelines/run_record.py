"""run.json: the settings that a run directory belongs to, and the files that raysod wrote there."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raysod.config.base import fill_defaults
from raysod.config.jobs import EmbedJob, Job
from raysod.errors import DamagedFileError
from raysod.files import differences, read_json, read_versioned_json, write_json
from raysod.pipelines.inventory import SUMMARY, Inventory, infer_records
from raysod.storage.relocation import shift_path

RECORD = "run.json"
FORMAT_VERSION = 2
_VERSION_1_DEFAULT_PROMPTS = ["normal lymph node", "lymph node metastasis"]


@dataclass
class RunRecord:
    settings: dict[str, Any]
    out: str
    """The output directory when the paths in `settings` were recorded."""
    inventory: Inventory
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_job(cls, job: Job, inventory: Inventory) -> Self:
        settings = {"job": job.kind, **job.decisive()}
        # An embed has no results of its own to lose, and any manifest may extend the store.
        if not isinstance(job, EmbedJob):
            settings["manifest"] = job.manifest and str(job.manifest)
        return cls(settings, str(job.out), inventory)

    @classmethod
    def read(cls, directory: Path) -> Self:
        record = read_versioned_json(directory / RECORD, FORMAT_VERSION, "settings")
        settings = record["settings"]
        if "files" in record:
            return cls(settings, record["out"], Inventory(directory, record["files"]))
        # Version 1 has the output directory in the summary only, and the manifest relative to it.
        out = str(directory.parent)
        with suppress(OSError, DamagedFileError, KeyError):
            out = read_json(directory / SUMMARY)["settings"]["out"]
        if (manifest := settings.get("manifest")) and "://" not in manifest + out:
            settings["manifest"] = os.path.normpath(Path(out, manifest))
        inventory = Inventory(directory, infer_records(directory, settings["job"]))
        return cls(settings, out, inventory, format_version=1)

    def write(self) -> None:
        record = {"format_version": FORMAT_VERSION, "settings": self.settings, "out": self.out}
        write_json(self.inventory.directory / RECORD, record | {"files": self.inventory.records})

    def find_differences(self, job: Job) -> list[str]:
        """List the settings that `job` changes. A path that moved with `out` is unchanged."""
        current = self.from_job(job, self.inventory).settings
        stored = fill_defaults(self.settings, current, job)
        if self.format_version == 1 and stored.get("prompts") == _VERSION_1_DEFAULT_PROMPTS:
            stored["prompts"] = current.get("prompts") and stored["prompts"]
        return differences(self._follow_moved_paths(stored, current, job.out), current)

    def _follow_moved_paths(self, stored: Any, current: Any, out: Path) -> Any:
        if isinstance(stored, dict) and isinstance(current, dict):
            return {k: self._follow_moved_paths(v, current.get(k), out) for k, v in stored.items()}
        if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
            return [self._follow_moved_paths(*p, out) for p in zip(stored, current, strict=True)]
        has_moved = isinstance(stored, str) and shift_path(stored, self.out, out) == current
        return current if has_moved else stored
