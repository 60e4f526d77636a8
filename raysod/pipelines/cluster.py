"""A Ray cluster, reached through its Jobs API: submitting a job, and following it."""

import logging
import re
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from packaging.requirements import Requirement
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from raysod.config.encoders import parse_source
from raysod.config.jobs import Job
from raysod.errors import BAD_INPUT, FAILED, SLIDES_LEFT_OUT, InputError, RaysodError
from raysod.pipelines import parcel
from raysod.pipelines.local_ray import LIBRARY_SETTINGS

_PACKAGE = Path(__file__).parents[1]
_CONNECT_S, _ANSWER_S, _FIRST_ANSWER_S, _PATIENCE_S, _STOPPING_S = 5, 60, 5, 120, 30
_CHATTY = ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging")
_OWN_MACHINE = ("localhost", "127.0.0.1", "::1")
_RAYS_LINES = re.compile(r"^.*(Runtime env is setting up|Running entrypoint for job).*\n", re.M)
_ENDINGS = {0: "done", SLIDES_LEFT_OUT: "done, with slides left out", BAD_INPUT: "refused"}


@dataclass(frozen=True)
class Submission:
    id: str
    folder: str
    started: datetime
    state: str
    exit_status: int | None
    """None until it has ended."""
    cause: str | None
    """Why it failed, if it did before raysod could say."""

    @classmethod
    def of(cls, job: JobDetails) -> Submission:
        state, status, cause = job.status.value.lower(), None, None
        if job.status.is_terminal():
            code = 0 if state == "succeeded" else job.driver_exit_code
            status = code if code in _ENDINGS and state != "stopped" else FAILED
            cause = job.message if state == "failed" and code not in (*_ENDINGS, FAILED) else None
            cause = cause and cause.partition(", last available logs")[0]
            state = _ENDINGS.get(status, state)
        started = datetime.fromtimestamp((job.start_time or 0) // 1000)
        folder = (job.metadata or {}).get("raysod_folder", "")
        return cls(str(job.submission_id), folder, started, state, status, cause)


class _Client(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        """Ray's own client would wait for ever."""
        answer = _FIRST_ANSWER_S if endpoint == "/api/version" else _ANSWER_S
        return super()._do_request(method, endpoint, timeout=(_CONNECT_S, answer), **options)


def _entrypoint() -> str:
    """The head's `python`; or, where Ray was started from an environment that was never activated,
    this one, as on the same machine or a shared home."""
    has_ray = "import importlib.util as u, sys; sys.exit(not u.find_spec('ray'))"
    choice = f'P=python; $P -c "{has_ray}" 2>/dev/null || P={shlex.quote(sys.executable)}'
    return f'{choice}; exec "$P" -m raysod.cli.submitted'


class Cluster:
    """`address` is that of Ray's dashboard, such as `http://127.0.0.1:8265`."""

    def __init__(self, address: str) -> None:
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        parts = urlsplit(self.address)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise InputError("--address takes the dashboard's address, as http://127.0.0.1:8265")
        self._private = parts.scheme == "https" or parts.hostname in _OWN_MACHINE
        for name in _CHATTY:
            logging.getLogger(name).setLevel(logging.WARNING)
        with self._explained(InputError):
            self._client = _Client(self.address)

    def submit(self, job: Job, say: Callable[[str], object], command: str = "submit") -> str:
        """Start the job, or with `command` "check" only look at it, and give its id."""
        needs = map(Requirement, metadata.requires("raysod") or ())
        versions = next(need.specifier for need in needs if need.name == "ray")
        if not versions.contains(found := str(self._client._server_ray_version), prereleases=True):
            raise InputError(f"{self.address} runs Ray {found}, and raysod needs ray{versions}")
        keys = parcel.credentials()
        if keys and not self._private:
            say(f"Not sent, as {self.address} is not encrypted: {', '.join(keys)}")
            keys = {}
        name = f"raysod-{job.kind}-{secrets.token_hex(4)}"
        settings = job.model_dump(mode="json", exclude_unset=True) | {"out": str(job.out)}
        with tempfile.TemporaryDirectory() as folder, self._explained(RaysodError):
            order = {"command": command, "job": job.kind, "settings": settings}
            parcel.pack(Path(folder), order, keys)
            for kind, source in (parse_source(encoder.source) for encoder in job.encoders):
                if kind == "factory":
                    parcel.pack_module(Path(folder), re.split("[.:]", source)[0])
            variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOPPING_S), "PYTHONUNBUFFERED": "1"}
            return self._client.submit_job(
                submission_id=name,
                entrypoint=_entrypoint(),
                metadata={"raysod_folder": str(job.folder)},
                runtime_env={
                    "py_modules": list(map(str, [_PACKAGE, *Path(folder).iterdir()])),
                    "excludes": ["__pycache__"],
                    "env_vars": LIBRARY_SETTINGS | variables,
                    "worker_process_setup_hook": f"{parcel.__name__}.set_up",
                },
            )

    def run(self, job: Job) -> None:
        """Submit and wait. A job that fails there raises here what it would have locally."""
        # Looked up each time: a local job on another thread redirects it for a while.
        name = self.submit(job, lambda line: print(line, file=sys.stderr))
        ended = self.follow(name, lambda text: sys.stderr.write(text))
        if ended.exit_status not in (0, SLIDES_LEFT_OUT):
            _, said, error = self.logs(name).rpartition("Error: ")
            cause = ended.cause or (error.strip() if said else f"{name} {ended.state}")
            raise (InputError if ended.exit_status == BAD_INPUT else RaysodError)(cause)

    def submissions(self) -> list[Submission]:
        """raysod's jobs on this cluster, oldest first."""
        with self._explained(RaysodError):
            jobs = [j for j in self._client.list_jobs() if "raysod_folder" in (j.metadata or {})]
        return [Submission.of(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def find(self, name: str | None) -> Submission:
        """By its id; with none, the latest."""
        found = [job for job in self.submissions() if name in (None, job.id)]
        if not found:
            raise InputError(f"{self.address} has no raysod job{f' {name}' if name else ''}")
        return found[-1]

    def logs(self, name: str) -> str:
        with self._explained(RaysodError):
            return _RAYS_LINES.sub("", self._client.get_job_logs(name))

    def follow(self, name: str, show: Callable[[str], object]) -> Submission:
        """Pass on what the job prints until it ends. A tunnel may drop for a while."""
        shown, heard = 0, time.monotonic()
        while True:
            try:
                with self._explained(RaysodError):
                    job = Submission.of(self._client.get_job_info(name))
                text, heard = self.logs(name), time.monotonic()
            except RaysodError as error:
                if time.monotonic() - heard > _PATIENCE_S:
                    raise RaysodError(f"{error}. {name} may still be running") from error
            else:
                end = len(text) if job.exit_status is not None else text.rfind("\n") + 1
                show(text[shown:end])
                shown = max(shown, end)
                if job.exit_status is not None:
                    return job
            time.sleep(1)

    def stop(self, name: str) -> Submission:
        """Returns once it has ended. Its finished work is kept."""
        with self._explained(RaysodError):
            self._client.stop_job(name)
        return self.follow(name, lambda text: None)

    @contextmanager
    def _explained(self, kind: type[RaysodError]) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise kind(
                f"{self.address} needs the cluster's token, and got none or another; put it in"
                " RAY_AUTH_TOKEN or ~/.ray/auth_token (for a cluster with no token, set"
                " RAY_AUTH_MODE=disabled)"
            ) from error
        except (ConnectionError, requests.ConnectionError, requests.Timeout) as error:
            raise kind(
                f"nothing answers at {self.address}; give the dashboard's address (port 8265), and"
                " see that the cluster and its tunnel are up"
            ) from error
        except (RuntimeError, KeyError, requests.RequestException) as error:
            raise kind(f"{self.address} did not answer as Ray's Jobs API does: {error}") from error
