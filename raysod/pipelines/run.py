"""One run of a job: its directory, its lock, and the rules for running it again."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from raysod.config.jobs import Job
from raysod.errors import DamagedFileError, InputError, reason
from raysod.files import write_bytes, write_json
from raysod.pipelines.inventory import REPORT, SUMMARY, Inventory, infer_records, is_export
from raysod.pipelines.result import FORMAT_VERSION, Result, without_nan
from raysod.pipelines.run_record import RECORD, RunRecord
from raysod.pipelines.session import Session
from raysod.storage.locks import LEASE_S, Busy, locked_now
from raysod.storage.paths import is_remote, make_folder, reach, remove

_LOCK, _LOG, _WORK = ".lock", "ray.log", "work"
_WORK_SUBDIRECTORY = re.compile(r"any|[0-9a-f]{16}")
_PACKAGES = ("raysod", "ray", "torch", "numpy", "scikit-learn", "openslide-python", "pyarrow")


class Run[J: Job](Session[J]):
    """A job that owns a directory of results."""

    _inputs = "any"
    _record_error: DamagedFileError | None = None

    def conflicts(self) -> list[str]:
        """Return the reasons why this job may not use its run directory."""
        job, record = self.job, self._record
        problems = self.check_inputs(job.list_inputs())
        if job.overwrite:
            return problems
        advice = "give another --name, or --overwrite to replace it"
        if self._record_error:
            problems.append(f"{self._record_error}; restore it, or {advice} and the results")
        elif changed := "; ".join(record.find_differences(job)):
            problems.append(f"{job.folder} holds a run with other settings ({changed}); {advice}")
        return problems

    def check_inputs(self, input_paths: Iterable[Path]) -> list[str]:
        """Return an error message for each input that is among the results in the run directory."""
        return [
            f"{path} is an input of this job, and a result of the run in {self.job.folder} that it"
            " would replace; give another --name"
            for path in self._inventory.find_inputs(input_paths)
        ]

    def begin(self, problems: Sequence[str] = ()) -> None:
        """Claim the directory, unless the checks found `problems`: until then nothing is lost."""
        if problems := list(dict.fromkeys([*problems, *self.conflicts()])):
            raise InputError(*problems)
        if self.job.overwrite:
            # With equal settings, this may be the same command after an interruption.
            if self._record_error or self._record.find_differences(self.job):
                self.remove_work()
            self._discard_results()
        self._record, self._record_error = RunRecord.from_job(self.job, self._inventory), None
        self._record.write()

    def resume(self, inputs: str, *, keep_earlier: bool = True) -> Result | None:
        """Return the finished result for `inputs`, a digest of the data, if it is intact.

        Other results, such as those of the cohort before it grew, move to `earlier/`.
        """
        self._inputs, inventory = inputs, self._inventory
        self.remove_work(keep=inputs)
        if not (self.job.folder / SUMMARY).exists():
            return None
        cause = "The data changed"
        try:
            result = Result.open(self.job.folder)
            if result.summary["inputs"] == inputs:
                damaged = inventory.find_damaged()
                if not (essential := [n for n in damaged if n != REPORT and not is_export(n)]):
                    return self._present(result.summary, result.left_out != self.left_out, damaged)
                cause = f"{self.job.folder / essential[0]} is missing, damaged or edited"
        except DamagedFileError as error:
            cause = str(error)
        if keep_earlier:
            # The summary moves last, so that an interrupted move is completed by the next run.
            archive = inventory.archive([*inventory.records, SUMMARY])
            self.terminal.say(f"{cause}; the results so far are now in {archive}")
        else:
            self._discard_results()
        self._record.write()
        return None

    @property
    def work(self) -> Path:
        """A directory for the state from which a killed run resumes.

        It is tied to the inputs given to `resume`, and is deleted when the run finishes.
        """
        path = self.job.folder / _WORK / self._inputs
        make_folder(path)
        return path

    @cached_property
    def staging_directory(self) -> Path:
        """Where the job writes its results. `finish` moves them into the run directory."""
        return self._create_staging_directory("results")

    def finish(self, findings: dict[str, Any]) -> Result:
        """Publish the results. The summary comes last, so a directory that has one is complete."""
        self._discard_results()
        self._publish(self.staging_directory)
        summary = {
            "format_version": FORMAT_VERSION,
            "job": self.job.kind,
            "synthetic": self.job.is_demo,
            "inputs": self._inputs,
            "versions": {package: version(package) for package in _PACKAGES},
            **findings,
            "settings": self.job.model_dump(mode="json"),
            "original_out": str(self.job.out),
        }
        return self._present(without_nan(summary), changed=True)

    def remove_work(self, keep: str | None = None) -> None:
        """Delete the resumable state of all inputs but `keep`."""
        directory = self.job.folder / _WORK
        for path in directory.glob("*"):
            if path.name != keep and _WORK_SUBDIRECTORY.fullmatch(path.name):
                remove(path)
        if not is_remote(directory):
            with suppress(OSError):
                directory.rmdir()

    def _present(
        self, summary: dict[str, Any], changed: bool, damaged: Sequence[str] = ()
    ) -> Result:
        """Write the summary, and the report and exports that are outdated, `damaged` or missing."""
        job, inventory, stored = self.job, self._inventory, summary["settings"]
        settings = job.model_dump(mode="json")
        summary = summary | {
            "settings": settings | {key: stored[key] for key in job.decisive().keys() & stored},
            "left_out": [{"slide_id": k, "reason": v} for k, v in sorted(self.left_out.items())],
        }
        for name, metadata in summary.get("features", {}).items():
            metadata["folder"] = str(job.store_folder / name)
        has_exports = stored.get("exports") == settings["exports"]
        write_exports = bool(job.exports) and (
            changed or not has_exports or any(map(is_export, damaged))
        )
        has_report = REPORT in inventory.records and REPORT not in damaged and not changed
        write_report = job.report and not has_report
        if write_exports or write_report:
            from raysod.pipelines.exports import write_extras

            # The results are safe first, under settings that make a rerun try the rest again.
            pending = summary["settings"] | {"report": False, "exports": None}
            write_json(job.folder / SUMMARY, summary | {"settings": pending})
            outdated = [name for name in inventory.records if is_export(name) and write_exports]
            self._discard_files(
                outdated + [REPORT] * (write_report and REPORT in inventory.records)
            )
            self.terminal.hint("Writing the report" if write_report else "Exporting")
            staging_directory = self._create_staging_directory("extras")
            write_extras(self, summary, staging_directory, write_exports, write_report)
            self._publish(staging_directory)
        write_json(job.folder / SUMMARY, summary)
        return Result.open(job.folder)

    @cached_property
    def _record(self) -> RunRecord:
        directory, records = self.job.folder, {}
        if (directory / RECORD).exists():
            try:
                return RunRecord.read(directory)
            except DamagedFileError as error:
                self._record_error, records = error, infer_records(directory, self.job.kind)
        return RunRecord.from_job(self.job, Inventory(directory, records))

    @property
    def _inventory(self) -> Inventory:
        return self._record.inventory

    def _create_staging_directory(self, name: str) -> Path:
        remove(directory := self.work / f"staged-{name}")
        make_folder(directory)
        return directory

    def _publish(self, staging_directory: Path) -> None:
        names = self._inventory.reserve(staging_directory)
        self._record.write()
        self._inventory.commit(staging_directory, names)
        self._record.write()

    def _discard_results(self) -> None:
        (self.job.folder / SUMMARY).unlink(missing_ok=True)
        self._discard_files(list(self._inventory.records))

    def _discard_files(self, names: list[str]) -> None:
        if not names:
            return
        if archive := self._inventory.discard(names):
            self.terminal.say(f"Results that may have been edited are now in {archive}")
        self._record.write()


@contextmanager
def open_run[Kind: Job](job: Kind) -> Iterator[Run[Kind]]:
    folder = job.folder
    reach(folder)
    reach(job.store_folder)
    with ExitStack() as held:
        try:
            make_folder(folder)
            names = {path.name for path in folder.glob("*") if not path.name.startswith(".")}
            if RECORD not in names and names - {_LOG}:
                raise InputError(f"{folder} holds files that are not a run's; give another --name")
            held.enter_context(locked_now(folder / _LOCK))
        except Busy:
            killed = f" (if it was killed, {LEASE_S} seconds)" * is_remote(folder)
            raise InputError(
                f"another run is using {folder}; wait{killed}, or give another --name"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {reason(error)}") from None
        with ExitStack() as stack:
            run = Run(job, stack, stack.enter_context(_log_file(folder / _LOG)))
            run.share([folder / _LOCK])
            yield run
        # Only now that Ray has stopped is nothing writing there.
        run.remove_work()


@contextmanager
def _log_file(path: Path) -> Iterator[Path]:
    """An object cannot be appended to, so there the log is uploaded when the run ends."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="raysod-") as folder:
        try:
            yield (log := Path(folder, _LOG))
        finally:
            with suppress(OSError):
                write_bytes(path, log.read_bytes())
