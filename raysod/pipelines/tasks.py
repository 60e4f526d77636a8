"""Doing something for each slide on Ray, where one slide's fault or crash spares the rest."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raysod.errors import RaysodError, SlideError
from raysod.pipelines.session import Session

CRASHED = "reading it crashed the process more than once; the file is probably damaged"
_RETRIES, _GATHER_RETRIES, _QUEUED_A_CPU, _LOOK_EVERY_S = 2, 10, 8, 5


def for_each_slide[T](
    session: Session, title: str, work: Callable[..., T], calls: Mapping[str, tuple[Any, ...]]
) -> Iterator[tuple[str, T]]:
    """Call `work` with each slide's arguments, and yield ids and results as they come.

    A slide whose call raises SlideError, or keeps crashing, is added to `session.left_out`.
    """
    if not calls:
        return
    session.start_ray()
    import ray

    from raysod.pipelines.capacity import cpus, nodes_up, on_cpu_nodes

    task = ray.remote(max_retries=_RETRIES, **on_cpu_nodes())(_attempt)
    waiting = deque(calls)
    running: dict[ray.ObjectRef, str] = {}
    looked = -math.inf
    with session.terminal.progress(title, len(calls), "slides") as advance:
        while waiting or running:
            # More are queued than can run, which is what makes an autoscaler add nodes.
            if time.monotonic() - looked > _LOOK_EVERY_S:
                room, looked = _QUEUED_A_CPU * max(1, cpus(nodes_up())), time.monotonic()
            while waiting and len(running) < room:
                slide_id = waiting.popleft()
                running[task.remote(work, *calls[slide_id])] = slide_id
            done = ray.wait(list(running))[0][0]
            slide_id = running.pop(done)
            try:
                outcome = ray.get(done)
            except ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError:
                waiting.append(slide_id)
                continue
            except ray.exceptions.WorkerCrashedError:
                outcome = SlideError(CRASHED)
            advance(1)
            if settle(session, slide_id, outcome):
                yield slide_id, outcome


def gather[T](
    work: Callable[..., T],
    calls: Sequence[tuple[Any, ...]],
    advance: Callable[[int], None] = lambda count: None,
) -> Iterator[T]:
    """Call `work` on Ray with each tuple of arguments, and yield the results in order."""
    return collect(spread(work, calls), advance)


def collect(
    references: Sequence[Any], advance: Callable[[int], None] = lambda count: None
) -> Iterator[Any]:
    """Bring to the driver what `spread` left on the workers."""
    import ray

    for reference in references:
        if isinstance(outcome := ray.get(reference), Exception):
            raise outcome
        advance(1)
        yield outcome


def spread(work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Like `gather`, but the results stay on the workers: these references are arguments for
    later calls, which fail with the first error among them."""
    import ray

    from raysod.pipelines.capacity import on_cpu_nodes

    task = ray.remote(max_retries=_GATHER_RETRIES, **on_cpu_nodes())(_attempt)
    return [task.remote(work, *arguments) for arguments in calls]


def settle(session: Session, slide_id: str, outcome: object) -> bool:
    """Whether the slide is still in. A fault that is not the slide's own ends the job."""
    if isinstance(outcome, SlideError):
        session.left_out.setdefault(slide_id, str(outcome))
    elif isinstance(outcome, Exception):
        raise outcome
    return slide_id not in session.left_out


def _attempt[T](work: Callable[..., T], *arguments: Any) -> T | Exception:
    """Return the errors that are meant for users: raised, Ray would wrap them in a traceback."""
    try:
        return next((a for a in arguments if isinstance(a, Exception)), None) or work(*arguments)
    except (RaysodError, OSError) as error:
        return error
