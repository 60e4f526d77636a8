"""What a checkpoint's JSON files say, for each library that saves one. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import Any

from raysod.config.encoders import EncoderSpec
from raysod.encoders.card import IMAGENET_MEAN, IMAGENET_STD, Library, Location
from raysod.encoders.sources import Files, MissingFile
from raysod.errors import InputError

OPEN_CLIP_CONFIG = "open_clip_config.json"
CONFIG = "config.json"
OPEN_CLIP_WEIGHTS = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
PREPROCESSING_KEYS = ("input_px", "interpolation", "mean", "std")

_PREPROCESSOR = "preprocessor_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "vocab.txt")
_TOKENIZER = (*_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_OPEN_CLIP_DEFAULTS = {
    "interpolation": "bicubic",
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
_TIMM_DEFAULTS = {"interpolation": "bicubic", "mean": IMAGENET_MEAN, "std": IMAGENET_STD}


@dataclass(frozen=True)
class Checkpoint:
    """A model as its files describe it. `preprocessing` holds only the keys that they settle."""

    library: Library
    architecture: str
    config: dict[str, Any]
    location: Location
    preprocessing: dict[str, Any] = field(default_factory=dict)
    reads_text: bool = False


def read_checkpoint(files: Files, spec: EncoderSpec, library: str | None) -> Checkpoint:
    """Read `files` in the format of `library`, or in whichever they have."""
    if library == "open_clip" or (library is None and OPEN_CLIP_CONFIG in files.names):
        saved = files.json(OPEN_CLIP_CONFIG)
        if "vision_cfg" not in saved.get("model_cfg", {}):
            raise InputError(f"{OPEN_CLIP_CONFIG} of {files} describes no image model")
        location = files.locate([files.first(*OPEN_CLIP_WEIGHTS)], [OPEN_CLIP_CONFIG])
        return open_clip_checkpoint(saved["model_cfg"], saved.get("preprocess_cfg", {}), location)
    config = files.json(files.first(CONFIG, OPEN_CLIP_CONFIG))
    if "architecture" in config:
        return timm_checkpoint(config, files.locate([files.first(*WEIGHTS)], [CONFIG]))
    if "model_type" in config and library is None:
        return _transformers_checkpoint(files, config, spec)
    raise InputError(
        f"{CONFIG} of {files} was not saved by {library or 'timm or transformers'}; load such a"
        " model with a function of your own, given as module:factory"
    )


def open_clip_checkpoint(
    model: dict[str, Any], transform: dict[str, Any], location: Location
) -> Checkpoint:
    vision = model["vision_cfg"]
    layers = vision.get("layers", 12)
    architecture = vision.get("timm_model_name") or (
        f"ViT {layers}x{vision.get('width', 768)}/{vision.get('patch_size', 16)}"
        if isinstance(layers, int)
        else f"ResNet {layers}"
    )
    preprocessing = {key: transform.get(key) or usual for key, usual in _OPEN_CLIP_DEFAULTS.items()}
    preprocessing["input_px"] = _side(vision.get("image_size", 224))
    return Checkpoint("open_clip", architecture, model, location, preprocessing, reads_text=True)


def timm_checkpoint(saved: dict[str, Any], location: Location) -> Checkpoint:
    # Early versions of timm saved the pretrained configuration at the top level.
    pretrained = saved.get("pretrained_cfg", saved)
    kept = ("fixed_input_size", "num_classes", "first_conv", "label_offset")
    pretrained_cfg = {key: pretrained[key] for key in kept if pretrained.get(key) is not None}
    if "num_classes" in saved:
        pretrained_cfg["num_classes"] = saved["num_classes"]
    config = {"pretrained_cfg": pretrained_cfg, "model_args": saved.get("model_args") or {}}
    preprocessing = timm_preprocessing(pretrained)
    if "img_size" in config["model_args"]:
        preprocessing["input_px"] = _side(config["model_args"]["img_size"])
    return Checkpoint("timm", saved["architecture"], config, location, preprocessing)


def timm_preprocessing(pretrained: dict[str, Any]) -> dict[str, Any]:
    found = {key: pretrained.get(key) or usual for key, usual in _TIMM_DEFAULTS.items()}
    return found | {"input_px": _side(pretrained.get("input_size", (3, 224, 224))[1:])}


def _transformers_checkpoint(files: Files, config: dict[str, Any], spec: EncoderSpec) -> Checkpoint:
    extras = [CONFIG]
    if "auto_map" in config:
        if not spec.trust_remote_code:
            raise InputError(
                f"{files} needs its own Python code to load. Read that code, and if you trust it"
                " set trust_remote_code: true on this encoder"
            )
        files.first(f"{_own_module(config)}.py")
        extras += sorted(name for name in files.names if name.endswith(".py"))
    preprocessing = {}
    if any(getattr(spec, key) is None for key in PREPROCESSING_KEYS):
        if _PREPROCESSOR not in files.names:
            raise MissingFile(
                f"{files} has no {_PREPROCESSOR}; add it, or set all of"
                f" {', '.join(PREPROCESSING_KEYS)} on this encoder"
            )
        preprocessing = _transformers_preprocessing(files.json(_PREPROCESSOR))
    two_towers = "text_config" in config and "vision_config" in config
    # A cached copy without its tokenizer is incomplete; any other simply gives no zero-shot map.
    if two_towers and files.is_cache:
        files.first(*_VOCABULARIES)
    reads_text = two_towers and any(name in files.names for name in _VOCABULARIES)
    if reads_text:
        extras += [name for name in _TOKENIZER if name in files.names]
    single, pickled = WEIGHTS
    weights = [files.first(single, f"{single}.index.json", pickled, f"{pickled}.index.json")]
    if weights[0].endswith(".json"):
        extras.append(weights[0])
        weights = sorted(set(files.json(weights[0])["weight_map"].values()))
    # Neither changes the model, and one is a path on the machine that saved it.
    config = {k: v for k, v in config.items() if k not in ("_name_or_path", "transformers_version")}
    location = files.locate(weights, extras)
    return Checkpoint(
        "transformers", config["model_type"], config, location, preprocessing, reads_text
    )


def _own_module(config: dict[str, Any]) -> str:
    classes = config["auto_map"]
    module = str(classes.get("AutoModel") or next(iter(classes.values()))).partition(".")[0]
    if "--" in module:
        raise InputError(
            f"its code is in another repository ({module}); load it with a function of your own,"
            " given as module:factory"
        )
    return module


def _transformers_preprocessing(saved: dict[str, Any]) -> dict[str, Any]:
    cropped = saved.get("do_center_crop", True) and saved.get("crop_size")
    found: dict[str, Any] = {
        "input_px": _side(cropped or saved.get("size")),
        "interpolation": _PIL_FILTERS.get(saved.get("resample", -1)),
    }
    # Express any rescaling of 0..255 as statistics of 0..1.
    scale = 255 * (saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale", True) else 1)
    for key, neutral in (("mean", 0), ("std", 1)):
        values = saved.get(f"image_{key}") if saved.get("do_normalize", True) else neutral
        if values is not None:
            values = values if isinstance(values, list) else [values] * 3
            found[key] = [round(value / scale, 12) for value in values]
    return found


def _side(size: Any) -> int | None:
    """The side of a square input, however a library writes it; None if it is not square."""
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size.get("height"), size.get("width")]
    if isinstance(size, list | tuple):
        return size[0] if len(set(size)) == 1 else None
    return size
