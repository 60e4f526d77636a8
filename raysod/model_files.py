"""A saved model's two files: its weights, and a description that holds their checksum."""

import hashlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, deserialize

from raysod.errors import DamagedFileError, InputError, reason
from raysod.files import read_versioned_json, write_bytes, write_json

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
_CHECKSUM_KEY = "weights_sha256"


def write_model(directory: Path, description: dict[str, Any], weights: bytes) -> None:
    """The description is written last, so a directory that has one is complete."""
    write_bytes(directory / WEIGHTS, weights)
    checksum = hashlib.sha256(weights).hexdigest()
    write_json(directory / DESCRIPTION, description | {_CHECKSUM_KEY: checksum})


def read_model(directory: Path) -> tuple[dict[str, Any], bytes]:
    """Return the description and the weights. Raise DamagedFileError if either is damaged."""
    try:
        description = read_versioned_json(directory / DESCRIPTION, FORMAT_VERSION, "kind")
        weights = (directory / WEIGHTS).read_bytes()
    except OSError as error:
        raise InputError(
            f"{directory} is not a model's folder: {error.filename or error}: {reason(error)}"
        ) from None
    damaged = DamagedFileError(
        f"{directory / WEIGHTS} is damaged: it is not the file that was saved; copy it again, or"
        " run the command that made it, which fits it again"
    )
    checksum = hashlib.sha256(weights).hexdigest()
    # Models of raysod 0.1.0 have no checksum, so only their structure is checked.
    if description.pop(_CHECKSUM_KEY, checksum) != checksum:
        raise damaged
    try:
        deserialize(weights)
    except SafetensorError:
        raise damaged from None
    return description, weights
