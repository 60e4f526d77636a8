"""raysod from Python. Each function imports what it needs, so that `import raysod` is free."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raysod.pipelines.result import Result


def submit(
    job: str, file: Path | str | None = None, /, *, address: str | None = None, **settings: Any
) -> Result:
    """Run a job as `raysod submit` does. `settings` are keys of the job file, and override `file`.

    With an `address` it runs on that cluster, and its result is then read from `out`. Without one
    it runs on the Ray that is already connected, or else on a private local Ray.
    """
    from raysod.config.loading import load_job
    from raysod.pipelines.catalogue import job_class, run_job

    loaded = load_job(job_class(job), Path(file) if file else None, settings=settings)
    if address is None:
        return run_job(loaded)
    from raysod.pipelines.cluster import Cluster

    Cluster(address).run(loaded)
    return open_result(loaded.folder)


def open_result(folder: Path | str) -> Result:
    """A finished run, from its folder, such as `run/grid-search`."""
    from raysod.pipelines.result import Result

    return Result.open(folder)


def delete_embeddings(
    store: Path | str, encoder: str, slide_ids: Sequence[str] | None = None
) -> int:
    """Delete the embeddings of `slide_ids`, or all, of one encoder. Return the slide count."""
    from raysod.storage.paths import as_path
    from raysod.store.deletion import delete_from_store

    return delete_from_store(as_path(store), encoder, slide_ids)
