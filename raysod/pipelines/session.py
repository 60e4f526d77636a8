"""A job's access to Ray and to the terminal."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Final

from raysod.config.jobs import Job
from raysod.errors import RaysodError
from raysod.pipelines.sight import check_nodes
from raysod.pipelines.terminal import Terminal


class Session[J: Job]:
    """A job that can use Ray and the terminal. Ray starts when it is first needed."""

    def __init__(self, job: J, stack: ExitStack, log: Path) -> None:
        # Final, so that a Session of a job is also a Session of the job's base class.
        self.job: Final = job
        self.terminal = Terminal()
        self.left_out: dict[str, str] = {}
        """The slides that the job goes on without, and why."""
        self._stack, self._log, self._connected = stack, log, False
        self._shared: list[Path] = []

    def share(self, paths: Sequence[Path]) -> None:
        """Name files that workers must see too. That is checked as soon as Ray is there."""
        self._shared += paths
        if self._connected and self._shared:
            paths, self._shared = self._shared, []
            check_nodes(paths)

    @contextmanager
    def sharing(self, paths: Sequence[Path]) -> Iterator[None]:
        """`share`, for files that exist only during the block."""
        self.share(paths)
        yield
        self._shared = [path for path in self._shared if path not in paths]

    def start_ray(self) -> None:
        if self._connected:
            return
        self.terminal.hint("Starting Ray")
        self._stack.enter_context(self.terminal.noise_to(self._log))
        from raysod.pipelines.local_ray import connect

        try:
            self._stack.enter_context(connect(self.job.cpus))
        except Exception as error:  # Ray raises plain Exception when a busy machine times it out.
            raise RaysodError(f"Ray did not start: {error} See {self._log}") from error
        self._connected = True
        self.share([])
