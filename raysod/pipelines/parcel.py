"""What travels with a submitted job, and how the cluster unpacks it.

The parcel is a folder that Ray puts on every worker's import path. Ray shows a job's environment
variables in its metadata, but not its files, so credentials travel as a file. Unpacking runs before
the cluster's packages have been checked, and so imports none of them.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

_NAME, _MODULES = "raysod_parcel", "modules"
_ORDER, _CREDENTIALS, _GOOGLE_KEY = "order.json", "credentials.json", "google-key.json"
_GOOGLE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PLACES = (
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "HF_ENDPOINT",
)


def credentials() -> dict[str, str]:
    """This user's hub token and cloud keys, as environment variables."""
    from huggingface_hub import get_token

    found = {name: os.environ.get(name) for name in _AWS_KEYS} | {"HF_TOKEN": get_token()}
    if key := os.environ.get(_GOOGLE_VARIABLE):
        found[_GOOGLE_VARIABLE] = Path(key).read_text(encoding="utf-8")
    return {name: value for name, value in found.items() if value}


def pack(root: Path, order: Mapping[str, Any], secrets: Mapping[str, str]) -> None:
    """Each thing that this puts in `root` is sent as a module."""
    (folder := root / _NAME).mkdir()
    (folder / _ORDER).write_text(json.dumps(order))
    variables = {name: os.environ[name] for name in _PLACES if name in os.environ} | dict(secrets)
    if key := variables.pop(_GOOGLE_VARIABLE, None):
        (folder / _GOOGLE_KEY).write_text(key, encoding="utf-8")
    (folder / _CREDENTIALS).write_text(json.dumps(variables))
    # With this, raysod has its version and requirements on a cluster where it is not installed.
    own = metadata.distribution("raysod")
    (info := root / f"raysod-{own.version}.dist-info").mkdir()
    (info / "METADATA").write_text(own.read_text("METADATA") or "", encoding="utf-8")


def pack_module(root: Path, name: str) -> None:
    """Add a user's module or package from the current folder, if that is where it is."""
    for module in [*Path().glob(f"{name}.py"), *Path(name).rglob("*.py")]:
        (copy := root / _NAME / _MODULES / module).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(module, copy)


def set_up() -> None:
    """Ray calls this in every process of the job, before any work."""
    folder = _unpacked()
    folder.chmod(0o700)
    variables = json.loads((folder / _CREDENTIALS).read_bytes())
    if _AWS_KEYS[0] in variables:
        # The node's own token would not go with these keys.
        os.environ.pop("AWS_SESSION_TOKEN", None)
    if (folder / _GOOGLE_KEY).exists():
        variables[_GOOGLE_VARIABLE] = str(folder / _GOOGLE_KEY)
    os.environ.update(variables)
    sys.path.insert(0, str(folder / _MODULES))


def _unpacked() -> Path:
    return Path(next(iter(import_module(_NAME).__path__)))


def order() -> dict[str, Any]:
    return json.loads((_unpacked() / _ORDER).read_bytes())


def unmet_requirements() -> Iterator[str]:
    """What raysod needs and this machine's Python lacks."""
    from packaging.requirements import Requirement  # Ray itself needs this one.

    for need in map(Requirement, metadata.requires("raysod") or ()):
        if need.marker is None:
            found = next((d.version for d in metadata.distributions(name=need.name)), None)
            if found is None or not need.specifier.contains(found, prereleases=True):
                yield f"raysod needs {need.name}{need.specifier}; the cluster has {found or 'none'}"
