"""A model's files: in a folder, in the Hugging Face cache, or still on the hub."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from raysod.encoders.card import Location
from raysod.errors import InputError
from raysod.files import digest, read_json, sha256
from raysod.storage.cache import copied_for_good
from raysod.storage.paths import is_remote, opened

_LISTING_TIMEOUT_S = 30


class MissingFile(InputError):
    """The model is incomplete here. If here is the cache, the hub may have the rest."""


class Files:
    """The files of a model in a folder."""

    def __init__(self, folder: Path, repository: str | None = None) -> None:
        self.folder = folder
        self.repository = repository
        self.is_cache = repository is not None
        self.names = {path.name for path in folder.iterdir() if path.is_file()}

    def __str__(self) -> str:
        return self.repository or str(self.folder)

    def path(self, name: str) -> Path:
        return self.folder / name

    def first(self, *names: str) -> str:
        """The first of `names` that is there."""
        for name in names:
            if name in self.names:
                return name
        raise MissingFile(f"{self} has no {' or '.join(names)}")

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(self.first(name))
        value = read_json(path)
        if not isinstance(value, dict):
            raise InputError(f"{path} does not hold a JSON object")
        return value

    def locate(self, weights: Iterable[str], extras: Iterable[str] = ()) -> Location:
        """Make sure that these files are on this machine."""
        weights, extras = tuple(weights), tuple(extras)
        # Weights come last, so that a cache that has them has everything.
        paths = [self.path(self.first(name)) for name in (*extras, *weights)]
        return Location(paths[-1].parent.absolute(), weights, extras, self.repository)


class HubFiles(Files):
    """The files of a repository on the hub, each downloaded when it is first wanted."""

    repository: str

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        self.revision = revision
        self.is_cache = False
        with _explained(repository):
            info = huggingface_hub.model_info(
                repository, revision=revision, timeout=_LISTING_TIMEOUT_S
            )
        self.names = {file.rfilename for file in info.siblings or [] if "/" not in file.rfilename}

    def path(self, name: str) -> Path:
        with _explained(self.repository):
            path = huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision)
        return Path(path)


def cached_files(repository: str, revision: str | None, names: Iterable[str]) -> Files | None:
    """The downloaded copy of a repository, if it has any of `names`. This uses no network."""
    for name in names:
        path = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(path, str):
            return Files(Path(path).parent, repository)
    return None


def local_folder(location: Location) -> Path:
    """The model's folder on this machine, which need not be the one that resolved it."""
    names = (*location.extras, *location.weights)
    if is_remote(location.folder):
        return copied_for_good(location.folder, [location.folder / name for name in names])
    if all((location.folder / name).is_file() for name in names):
        return location.folder
    if location.repository is None:
        raise InputError(
            f"this machine has no encoder at {location.folder}; on a cluster, put the folder on"
            " a mount that every node has at that path, or at an s3:// or gs:// address"
        )
    # The cache names a snapshot's folder after its commit.
    commit = location.folder.name
    with _explained(location.repository):
        paths = [
            huggingface_hub.hf_hub_download(location.repository, name, revision=commit)
            for name in names
        ]
    return Path(paths[-1]).parent


def weights_fingerprint(paths: Iterable[Path]) -> str:
    """A digest of every byte: fine-tuning may change one layer only, which sampling would miss."""
    return digest([_sha256(path) for path in paths])


def _sha256(path: Path) -> str:
    blob = path.resolve()
    # The hub's cache names a large file after its SHA-256, which saves reading gigabytes.
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name
    with opened(path) as file:
        return sha256(file).hexdigest()


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    page = f"https://huggingface.co/{repository}"
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated: ask for access at {page}, then {log_in}"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"the hub has no model {repository}. Check the spelling; if it is private, {log_in};"
            f" if it is a folder, write ./{repository}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no such revision; see {page}") from error
    except Exception as error:  # the client's network errors share no narrower class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"cannot download {repository} ({cause}). Check the network and, if the model is"
            f" gated, {log_in}. Or run `hf download {repository} --local-dir FOLDER` on another"
            " machine, copy the folder here, and give the encoder as ./FOLDER (with its `preset`,"
            " if it has one)"
        ) from error
