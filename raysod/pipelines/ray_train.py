"""Running Ray Train's TorchTrainer while the driver stays free to show progress and to stop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem

from raysod.errors import RaysodError
from raysod.storage.paths import filesystem, is_remote

POLL_S = 0.5
_STOPPING_S = 5
_RESTARTS = 5


@contextmanager
def fitting(
    work: Callable[[], None], workers: int, resources: Mapping[str, float], folder: Path
) -> Iterator[Callable[[], bool]]:
    """Run `work` on workers that each have `resources`, replacing them if they die.

    Yields a function that waits a moment and says whether they are still running. A fit that
    failed is a RaysodError when the block ends. Ray Train keeps its checkpoints in `folder`, and
    carries on from any that it finds there.
    """
    # In a task, because in the driver Ray Train would take over Ctrl-C and exit with status 0.
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector=here)(_fit)
    fit = task.remote(work, workers, dict(resources), folder)
    try:
        yield lambda: not ray.wait([fit], timeout=POLL_S)[0]
        if cause := ray.get(fit):
            raise RaysodError(f"training failed: {cause}")
    finally:
        # Cancelling a task in the moment that it ends can abort the driver, in Ray's core.
        if not ray.wait([fit], timeout=0)[0]:
            # Gently, so that Ray Train gives back its cores to a Ray that outlives this job.
            ray.cancel(fit)
            ray.wait([fit], timeout=_STOPPING_S)


def _fit(
    work: Callable[[], None], workers: int, resources: dict[str, float], folder: Path
) -> str | None:
    """Why the training failed, if it did."""
    from ray import train
    from ray.train.torch import TorchTrainer

    from raysod.pipelines.torch_backend import NodeBoundTorchConfig

    trainer = TorchTrainer(
        work,
        torch_config=NodeBoundTorchConfig(backend="nccl" if "GPU" in resources else "gloo"),
        scaling_config=train.ScalingConfig(
            num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources
        ),
        run_config=train.RunConfig(
            name=folder.name,
            **_storage_in(folder.parent),
            checkpoint_config=train.CheckpointConfig(num_to_keep=1),
            failure_config=train.FailureConfig(max_failures=_RESTARTS),
        ),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        causes = [*getattr(error, "worker_failures", {}).values(), error]
        cause = next((each for each in causes if isinstance(each, RaysodError)), causes[0])
        return str(cause).strip().rpartition("\n")[2] or type(cause).__name__
    return None


def _storage_in(folder: Path) -> dict[str, Any]:
    """Keys of a `RunConfig`. Ray's own client would have other credentials and retries."""
    if not is_remote(folder):
        return {"storage_path": str(folder)}
    system, name = filesystem(folder)
    return {"storage_path": name, "storage_filesystem": PyFileSystem(FSSpecHandler(system))}
