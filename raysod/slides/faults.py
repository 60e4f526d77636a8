"""Whatever goes wrong with a slide becomes one error that names the file and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raysod.errors import SlideError, reason


class PixelSizeError(SlideError):
    """The file does not say, believably, how large its pixels are."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the file's name on any failure inside the block."""
    try:
        yield
    except SlideError as error:
        if str(error).startswith(f"{path}: "):
            raise
        raise type(error)(f"{path}: {error}") from error
    # Parsers and codecs meet a damaged file with anything from IndexError to struct.error.
    except Exception as error:
        raise SlideError(f"{path}: cannot be read: {reason(error)}") from error
