"""Errors meant for users: the message alone says what is wrong and what to do."""

from collections.abc import Sequence

FAILED, BAD_INPUT, SLIDES_LEFT_OUT, INTERRUPTED = 1, 2, 3, 130
"""Exit statuses."""


class RaysodError(Exception):
    """A job failed for a reason that the user can act on. Exit status 1."""


class InputError(RaysodError, ValueError):
    """Bad usage or input, found before any work starts. Exit status 2.

    Each argument is one problem, so that a check can report all that it found at once.
    """

    @property
    def problems(self) -> Sequence[str]:
        return self.args

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n  - ".join([f"{len(self.args)} problems:", *self.args])


class DamagedFileError(InputError):
    """A file that raysod stored is truncated, or differs from what was written."""


class SlideError(RaysodError):
    """One slide, or its feature file, cannot be used. The job goes on without it: exit status 3."""


def reason(error: Exception) -> str:
    """The cause alone, for a message that names the file itself."""
    if isinstance(error, FileNotFoundError):
        return "No such file or directory"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
