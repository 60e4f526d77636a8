"""From an encoder's name to its card, with its weights on this machine.

A job's driver does this on every run, so torch is imported only where a name cannot be understood
without it: for a factory, and for a name in timm's or open_clip's own list.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from raysod.config.encoders import HUB_PREFIX, EncoderSpec, Interpolation, parse_source, presets
from raysod.encoders import catalogues, formats, trained
from raysod.encoders.card import EncoderCard, Preprocessing
from raysod.encoders.sources import Files, HubFiles, MissingFile, cached_files, weights_fingerprint
from raysod.errors import InputError


def resolve_encoder(spec: EncoderSpec, trained_root: Path) -> EncoderCard:
    """Download what is missing. Encoders that raysod trains are in `trained_root`/<alias>."""
    try:
        return _resolve(_with_preset(spec), trained_root)
    except InputError as error:
        raise InputError(*(f"encoder '{spec.alias}': {why}" for why in error.problems)) from error


def _with_preset(spec: EncoderSpec) -> EncoderSpec:
    """Fill in a preset's keys. Naming a preset's repository outright also loads it properly."""
    kind, name = parse_source(spec.source)
    by_repository = {_repository(preset["source"]): key for key, preset in presets().items()}
    key = name if kind == "preset" else spec.preset or by_repository.get(_repository(spec.source))
    if key is None:
        return spec
    preset = presets()[key]
    own = spec.options() | {"arguments": preset.get("arguments", {}) | spec.arguments}
    own.pop("preset", None)
    source = preset["source"] if kind == "preset" else spec.source
    return EncoderSpec.model_validate(preset | own | {"source": source, "alias": spec.alias})


def _repository(source: str) -> str:
    return source.rpartition(":")[2].lower()


def _resolve(spec: EncoderSpec, trained_root: Path) -> EncoderCard:
    kind, name = parse_source(spec.source)
    if kind == "trainable":
        return _trained_here(spec, trained_root / spec.alias)
    if kind == "factory":
        from raysod.encoders.backbones.factory import describe_factory

        return _card(spec, spec.source, *describe_factory(spec))
    if spec.folder is not None:
        if not spec.folder.is_dir():
            raise InputError(f"{spec.folder} is not a folder")
        if record := trained.read_record(spec.folder):
            if spec.options():
                raise InputError(f"a trained encoder takes no {', '.join(spec.options())}")
            return trained.trained_card(spec.alias, spec.folder, record)
        source, checkpoint = "folder", formats.read_checkpoint(Files(spec.folder), spec, None)
    else:
        if spec.source == name and Path(name).is_dir():
            raise InputError(
                f"'{name}' may be a folder or a model on the hub; write ./{name} or hf:{name}"
            )
        source, checkpoint = f"{kind}:{name}", _named(spec, kind, name)
    location = checkpoint.location
    # A model's own code decides its embeddings as much as its weights do.
    decisive = [*location.weights, *(name for name in location.extras if name.endswith(".py"))]
    fingerprint = weights_fingerprint(location.folder / name for name in decisive)
    return _card(spec, source, checkpoint, fingerprint)


def _trained_here(spec: EncoderSpec, folder: Path) -> EncoderCard:
    record = trained.read_record(folder)
    if record is None:
        raise InputError(
            f"it has not been trained: {folder} holds no encoder. Run `raysod submit"
            " train-encoder`, or give the folder of one that has, as ./FOLDER"
        )
    if record["recipe"] != spec.recipe:
        raise InputError(f"{folder} holds a {record['source']}; give this one another alias")
    return trained.trained_card(spec.alias, folder, record)


def _named(spec: EncoderSpec, kind: str, name: str) -> formats.Checkpoint:
    if kind == "hf" or name.startswith(HUB_PREFIX):
        library = None if kind == "hf" else kind
        return _cache_first(
            name.removeprefix(HUB_PREFIX),
            spec.revision,
            [formats.CONFIG, formats.OPEN_CLIP_CONFIG],
            lambda files: formats.read_checkpoint(files, spec, library),
        )
    entry = catalogues.timm_entry(name) if kind == "timm" else catalogues.open_clip_entry(name)
    return _cache_first(
        entry.repository,
        spec.revision,
        entry.weights,
        lambda files: entry.checkpoint(files.locate([files.first(*entry.weights)])),
    )


def _cache_first(
    repository: str,
    revision: str | None,
    landmarks: Iterable[str],
    read: Callable[[Files], formats.Checkpoint],
) -> formats.Checkpoint:
    if cached := cached_files(repository, revision, landmarks):
        with suppress(MissingFile):
            return read(cached)
    return read(HubFiles(repository, revision))


def _card(
    spec: EncoderSpec, source: str, checkpoint: formats.Checkpoint, fingerprint: str
) -> EncoderCard:
    keys = formats.PREPROCESSING_KEYS
    values: dict[str, Any] = {
        key: getattr(spec, key) or checkpoint.preprocessing.get(key) for key in keys
    }
    optional = ["input_px"] if checkpoint.library == "factory" else []
    if unknown := [key for key in keys if values[key] is None and key not in optional]:
        raise InputError(f"its files do not give {', '.join(unknown)}; set that on this encoder")
    if values["interpolation"] not in get_args(Interpolation):
        raise InputError(
            f"its own transform resizes with '{values['interpolation']}'; set interpolation to"
            f" {' or '.join(get_args(Interpolation))} on this encoder"
        )
    pooling = spec.pooling or "model"
    return EncoderCard(
        alias=spec.alias,
        source=source,
        library=checkpoint.library,
        architecture=checkpoint.architecture,
        config=checkpoint.config,
        fingerprint=fingerprint,
        preprocessing=Preprocessing(
            values["input_px"],
            values["interpolation"],
            tuple(map(float, values["mean"])),
            tuple(map(float, values["std"])),
        ),
        location=checkpoint.location,
        arguments=spec.arguments,
        pooling=pooling,
        trust_remote_code=spec.trust_remote_code,
        # Only the model's own output lies in the space that it shares with text.
        baselines=("probability",) if checkpoint.reads_text and pooling == "model" else (),
    )
