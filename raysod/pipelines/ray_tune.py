"""Running a search on Ray Tune, so that it ends in one of three ways: done, failed, interrupted."""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.execution import class_cache

from raysod.errors import RaysodError

_RETRIES = 12
"""One dead worker counts once for each call that was waiting on it."""
_ATTEMPTS, _PAUSE_S = 6, 5


class _WorkerLostError(RaysodError):
    """Trials failed, but not by their own doing."""


def persist[T](attempt: Callable[[], T]) -> T:
    """Call `attempt`, which runs the trials that remain, until no lost node gets in its way.

    Tune gives up on a trial whose node is gone but not yet known to be.
    """
    for _ in range(_ATTEMPTS - 1):
        with suppress(_WorkerLostError):
            return attempt()
        time.sleep(_PAUSE_S)
    return attempt()


def run_trials(
    trainable: Any,
    finished: Callable[[], bool],
    *,
    space: dict[str, Any] | None = None,
    callbacks: Sequence[tune.Callback] = (),
    **tuning: Any,
) -> None:
    """Tune would rerun finished trials on a restore, so callers keep their own record of them.

    `tuning` goes to `TuneConfig`.
    """
    records = TemporaryDirectory(prefix="raysod-", ignore_cleanup_errors=True)
    tuner = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id, **tuning
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=records.name,
            verbose=0,
            callbacks=list(callbacks),
            failure_config=tune.FailureConfig(max_failures=_RETRIES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    # On Ctrl-C, Tune's own handler frees the cores and returns. Tune never takes it away again.
    handler = signal.getsignal(signal.SIGINT)
    try:
        with _plain_actors():
            results = tuner.fit()
    finally:
        records.cleanup()
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
    if not finished() and results.errors:
        own = [error for error in results.errors if isinstance(error, RayTaskError)]
        kind = RaysodError if own else _WorkerLostError
        raise kind(f"the search did not finish: {[*own, *results.errors][0]}")
    if not finished():
        raise KeyboardInterrupt


def _plain_actors() -> AbstractContextManager[Any]:
    """Tune copies variables to its actors, which would put the user's AWS keys in Ray's records.

    It has no setting for that. With none to copy, an actor also starts a second sooner.
    """
    return patch.multiple(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=set())
