"""What a person sees while a job runs."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from rich import progress as bars
from rich.console import Console

_LINE_EVERY_S, _STDERR = 30, 2


class Terminal:
    """Holds on to the real standard error, so that it stays usable while Ray's goes to a file."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(text)

    def hint(self, text: str) -> None:
        """Explain a pause to someone who is watching; a log file does without."""
        if self._console.is_terminal:
            self._console.print(text, style="dim")

    @contextmanager
    def noise_to(self, path: Path) -> Iterator[None]:
        """Send what Ray, its workers and other libraries print or log to a file."""
        before = sys.stderr
        with (
            path.open("a", buffering=1, encoding="utf-8") as log,
            os.fdopen(os.dup(_STDERR), "w", errors="backslashreplace") as terminal,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            # Ray's C++ core writes straight to the descriptor.
            os.dup2(log.fileno(), _STDERR)
            self._console.file = terminal if before is sys.__stderr__ else before
            _move_handlers(before, log)
            try:
                yield
            except Exception:
                traceback.print_exc(file=log)
                raise
            finally:
                _move_handlers(log, before)
                self._console.file = before
                os.dup2(terminal.fileno(), _STDERR)

    @contextmanager
    def progress(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the bar. In a log file the bar is a line now and then."""
        start = shown = time.monotonic()
        done = 0
        bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        task = bar.add_task(title, total=total, status=f"0/{total:,} {unit}")

        def status() -> str:
            elapsed = time.monotonic() - start
            rate = done / max(elapsed, 1e-9)
            left = f"{_clock((total - done) / rate)} left" if 0 < done < total else _clock(elapsed)
            return f"{done:,}/{total:,} {unit}, {rate:,.{0 if rate >= 100 else 1}f}/s, {left}"

        def advance(count: int) -> None:
            nonlocal done, shown
            done += count
            bar.update(task, completed=done, status=status())
            if bar.disable and done < total and time.monotonic() - shown > _LINE_EVERY_S:
                shown = time.monotonic()
                self.say(f"{title}: {status()}")

        with bar:
            yield advance
        self.say(f"{title}: {status()}")


def _move_handlers(old: TextIO, new: TextIO) -> None:
    """A log handler keeps the stream that it was made with, whatever `sys.stderr` is later."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is old:
                handler.setStream(new)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
