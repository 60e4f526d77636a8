"""From a job file, flags and `--set` assignments to a validated job."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raysod.config.base import suggestion
from raysod.config.encoders import EncoderSpec
from raysod.config.jobs import Job
from raysod.errors import InputError
from raysod.storage.paths import as_path

MAX_FILE_BYTES, MAX_VALUES = 1 << 20, 100_000
_PATH_KEYS = ("manifest", "out", "store", "bags", "data", "model")


class _Loader(yaml.BaseLoader, yaml.resolver.Resolver):
    """Leaves every scalar as text for pydantic to type: to YAML, `no` is false and `010` is 8."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"'{key.value}' stands twice", key.start_mark
                )
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            # A model's own keyword arguments have no schema to type them.
            if key.value == "arguments":
                mapping["arguments"] = yaml.constructor.SafeConstructor().construct_document(value)
        return mapping


def load_job[J: Job](
    job: type[J],
    file: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    assignments: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> J:
    """Flags override the file; `key=value` assignments and Python's `settings` override both."""
    merged = _read(file, job) if file else {}
    for flag, value in (flags or {}).items():
        if flag not in job.flags:
            raise InputError(f"{job.kind} does not take --{flag}")
        _assign(merged, job.flags[flag], value)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: expected key=value, as in grid.k=[10,20]")
        _assign(merged, key.strip(), _parse(text, f"--set {key}"))
    for key, value in (settings or {}).items():
        _assign(merged, key, value)
    try:
        loaded = job.model_validate(merged)
    except ValidationError as error:
        prefix = f"{file}: " if file else ""
        lines = [prefix + line for found in error.errors() for line in _explain(found)]
        raise InputError(*dict.fromkeys(lines)) from None
    if file and loaded.is_demo:
        raise InputError(f"{file} names no data; add `manifest:` to it, or give --manifest")
    if loaded.is_demo and "out" not in loaded.model_fields_set:
        # Apart, so that synthetic slides never join the store and split of a real cohort.
        return loaded.model_copy(update={"out": Path("raysod-demo").absolute()})
    return loaded


def job_named_in(file: Path) -> str | None:
    kind = _load(file).get("job")
    return None if kind is None else str(kind)


def _load(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{file}: a job file may hold at most {MAX_FILE_BYTES:,} bytes")
        settings = _parse(file.read_bytes(), str(file)) or {}
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{file}: expected `key: value` lines; a manifest goes after --manifest")
    return settings


def _read(file: Path, job: type[Job]) -> dict[str, Any]:
    settings = _load(file)
    if (kind := settings.pop("job", job.kind)) != job.kind:
        raise InputError(f"{file} is for the job '{kind}', not '{job.kind}'")
    for key in _PATH_KEYS:
        if isinstance(settings.get(key), str):
            settings[key] = as_path(settings[key].replace("\\", "/"), file.parent)
    if encoders := settings.get("encoders"):
        listed = encoders if isinstance(encoders, list) else [encoders]
        settings["encoders"] = [_anchor(encoder, file.parent) for encoder in listed]
    return settings


def _anchor(encoder: Any, base: Path) -> Any:
    try:
        return EncoderSpec.model_validate(encoder).anchored(base)
    except ValidationError:
        return encoder  # Reported with the job's other problems.


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        parsed = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{origin}: {reason}; save it as UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{origin}: nested too deeply") from None
    # Aliases let a short file stand for billions of values.
    pending = [parsed]
    for _ in range(MAX_VALUES):
        if not pending:
            return parsed
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    raise InputError(f"{origin}: more than {MAX_VALUES:,} values")


def _assign(settings: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        if settings.get(parent) is None:
            settings[parent] = {}
        settings = settings[parent]
        if not isinstance(settings, dict):
            raise InputError(f"cannot set {key}: '{parent}' has no keys under it")
    if isinstance(value, dict) and isinstance(settings.get(last), dict):
        value = settings[last] | value
    settings[last] = value


def _explain(error: ErrorDetails) -> list[str]:
    place = ".".join(str(step) for step in error["loc"] if str(step).isidentifier())
    if error["type"] == "value_error":
        lines = str(error["ctx"]["error"]).splitlines()
    elif error["type"] == "missing":
        lines = ["this is required"]
    elif error["type"] == "literal_error":
        known = re.findall("'(.*?)'", error["ctx"]["expected"])
        lines = [f"unknown value '{error['input']}'; {suggestion(str(error['input']), known)}"]
    else:
        lines = [f"{error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r:.80}"]
    return [f"{place}: {line}" if place else line for line in lines]
