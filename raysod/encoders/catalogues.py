"""Looking a name up in timm's or open_clip's own list of pretrained models. This imports them."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import PurePosixPath

from raysod.encoders import formats
from raysod.encoders.card import Location
from raysod.errors import InputError


@dataclass(frozen=True)
class Entry:
    """A repository, the names that its weights may have, and the model that they belong to."""

    repository: str
    weights: tuple[str, ...]
    checkpoint: Callable[[Location], formats.Checkpoint]


def timm_entry(name: str) -> Entry:
    import timm

    architecture, _, tag = name.partition(".")
    known = timm.list_pretrained()
    if not any(name == model or (not tag and model.startswith(f"{name}.")) for model in known):
        bare = [] if tag else [model.partition(".")[0] for model in known]
        raise InputError(_unknown("timm", name, bare or known))
    pretrained = vars(timm.get_pretrained_cfg(name))
    saved = {"architecture": architecture, "pretrained_cfg": pretrained}
    return Entry(
        _on_the_hub(pretrained.get("hf_hub_id"), name),
        _safetensors_first(pretrained.get("hf_hub_filename")) or formats.WEIGHTS,
        partial(formats.timm_checkpoint, saved),
    )


def open_clip_entry(name: str) -> Entry:
    import open_clip

    architecture, _, tag = name.partition("/")
    pretrained = open_clip.get_pretrained_cfg(architecture, tag)
    model = open_clip.get_model_config(architecture)
    if not pretrained or "vision_cfg" not in (model or {}):
        known = ["/".join(pair) for pair in open_clip.list_pretrained()]
        raise InputError(_unknown("open_clip", name, known))
    # The weights decide the activation: open_clip itself only warns, and embeds with the wrong one.
    model = model | {"quick_gelu": pretrained.get("quick_gelu", False)}
    repository, _, file = _on_the_hub(pretrained.get("hf_hub"), name).rpartition("/")
    return Entry(
        repository,
        _safetensors_first(file) or formats.OPEN_CLIP_WEIGHTS,
        partial(formats.open_clip_checkpoint, model, pretrained),
    )


def _unknown(library: str, name: str, known: list[str]) -> str:
    close = get_close_matches(name, known, n=1)
    advice = (
        f"did you mean '{library}:{close[0]}'?" if close else f"see {library}.list_pretrained()"
    )
    return f"{library} has no pretrained model '{name}'; {advice}"


def _on_the_hub(repository: str | None, name: str) -> str:
    if not repository:
        raise InputError(
            f"the weights of {name} are not on the hub; load it with a function of your own, given"
            " as module:factory"
        )
    return repository


def _safetensors_first(file: str | None) -> tuple[str, ...]:
    if file in formats.OPEN_CLIP_WEIGHTS:
        return formats.OPEN_CLIP_WEIGHTS
    return (str(PurePosixPath(file).with_suffix(".safetensors")), file) if file else ()
