"""The commands that talk to a cluster. They remember where each job went."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raysod.errors import INTERRUPTED, InputError

if TYPE_CHECKING:
    from raysod.config.jobs import Job
    from raysod.pipelines.cluster import Cluster

Id = Annotated[str | None, typer.Argument(metavar="[ID]", help="By default the latest job.")]
Address = Annotated[
    str | None, typer.Option(metavar="URL", help="By default the one that the job was sent to.")
]


def send(job: Job, address: str, command: str, wait: bool) -> int:
    """Gives the job's exit status, or 0 once it is submitted if not asked to `wait`."""
    cluster = _cluster(None, address)
    name = cluster.submit(job, _tell, command)
    try:
        _record(name).parent.mkdir(parents=True, exist_ok=True)
        _record(name).write_text(cluster.address, encoding="utf-8")
    except OSError as error:
        _tell(f"status, logs and stop will need --address: {error}")
    _tell(f"Submitted {name} to {cluster.address}")
    if wait:
        return _follow(cluster, name)
    print(name)
    return 0


def status(name: Id = None, address: Address = None) -> None:
    """Say how a job on a cluster is doing; without an ID, list them all."""
    cluster = _cluster(name, address)
    jobs = [cluster.find(name)] if name else cluster.submissions()
    for job in jobs:
        print(f"{job.id}  {job.started}  {job.state}  {job.folder}")
    if not jobs:
        print(f"{cluster.address} has no raysod job.")
    elif last := jobs[-1].cause or cluster.logs(jobs[-1].id).strip().rpartition("\n")[2]:
        print(f"  {last}")


def logs(
    name: Id = None,
    address: Address = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it ends, and exit with its status.")
    ] = False,
) -> None:
    """Print what a job on a cluster has printed."""
    cluster = _cluster(name, address)
    name = cluster.find(name).id
    if follow:
        raise typer.Exit(_follow(cluster, name))
    print(cluster.logs(name), end="")


def stop(name: Id = None, address: Address = None) -> None:
    """Stop a job on a cluster. Submitting it again carries on."""
    cluster = _cluster(name, address)
    # A colleague's job may be the cluster's latest, so without an ID only one's own is stopped.
    own = [job.id for job in cluster.submissions() if _record(job.id).exists()]
    if not name and not own:
        raise InputError(f"no job on {cluster.address} was submitted from here; give its ID")
    job = cluster.stop(cluster.find(name or own[-1]).id)
    print(f"{job.id}: {job.state}")


def _follow(cluster: Cluster, name: str) -> int:
    try:
        job = cluster.follow(name, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        _tell(
            f"\nThe job goes on. `raysod logs -f {name}` follows it; `raysod stop {name}` ends it."
        )
        return INTERRUPTED
    if job.cause or job.state == "stopped":
        _tell(f"Error: {job.cause or f'{name} was stopped'}")
    return job.exit_status or 0


def _cluster(name: str | None, address: str | None) -> Cluster:
    if address is None:
        records = sorted(
            _record("*").parent.glob("*"), key=lambda p: (p.name == name, p.stat().st_mtime_ns)
        )
        if not records:
            raise InputError("no job has been submitted from here; give --address")
        address = records[-1].read_text(encoding="utf-8")
    from raysod.pipelines.cluster import Cluster

    return Cluster(address)


def _record(name: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "raysod" / "jobs" / name


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
