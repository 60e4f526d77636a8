"""Resolves paths that were recorded before their output directory was moved or copied."""

import os
from pathlib import Path

from raysod.storage.paths import as_path, exists, is_remote


def find_output_directory(run_directory: Path) -> Path:
    """Return the directory `out` of `out/<name>` or of `out/<name>/earlier/<number>`."""
    if not is_remote(run_directory):
        run_directory = Path(os.path.normpath(run_directory.absolute()))
    is_archived = run_directory.name.isdecimal() and run_directory.parent.name == "earlier"
    return run_directory.parents[2] if is_archived else run_directory.parent


def shift_path(path: str, recorded_out: str, current_out: Path) -> str:
    """Return the path that relates to `current_out` as `path` relates to `recorded_out`."""
    if _is_inside(path, recorded_out):
        return str(current_out) + path.removeprefix(recorded_out)
    if path.startswith("/") and recorded_out.startswith("/") and not is_remote(current_out):
        return os.path.normpath(current_out / os.path.relpath(path, recorded_out))
    return path


def relocate_path(path: str, recorded_out: str, current_out: Path) -> str:
    """Return `path` or its shifted equivalent, whichever exists.

    If both or neither exist, a path inside the output directory is shifted and any other is not.
    """
    shifted = shift_path(path, recorded_out, current_out)
    if shifted == path:
        return path
    preferred, other = (shifted, path) if _is_inside(path, recorded_out) else (path, shifted)
    return preferred if exists(as_path(preferred)) or not exists(as_path(other)) else other


def _is_inside(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")
