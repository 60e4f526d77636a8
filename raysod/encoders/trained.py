"""The folder of an encoder that raysod trained: `model.safetensors` and `encoder.json`."""

from pathlib import Path
from typing import Any

from raysod.cohort.seen import SeenSlides
from raysod.encoders.card import IMAGENET_MEAN, IMAGENET_STD, EncoderCard, Preprocessing
from raysod.encoders.sources import Files, weights_fingerprint
from raysod.errors import InputError
from raysod.files import check_format, write_bytes, write_json

FORMAT_VERSION = 1
RECORD = "encoder.json"
WEIGHTS = "model.safetensors"


def preprocessing_for(input_px: int) -> Preprocessing:
    return Preprocessing(input_px, "bilinear", IMAGENET_MEAN, IMAGENET_STD)


def save_trained(folder: Path, weights: bytes, record: dict[str, Any]) -> None:
    """The record goes last, so a folder that has one is whole."""
    (folder / RECORD).unlink(missing_ok=True)
    write_bytes(folder / WEIGHTS, weights)
    stamp = {"format_version": FORMAT_VERSION, "weights": weights_fingerprint([folder / WEIGHTS])}
    write_json(folder / RECORD, record | stamp)


def read_record(folder: Path) -> dict[str, Any] | None:
    """How the encoder in `folder` was trained, or None if there is none."""
    if not (folder / RECORD).is_file():
        return None
    record = Files(folder).json(RECORD)
    if "format_version" not in record:
        raise InputError(f"{folder / RECORD} was not written by raysod; move it elsewhere")
    check_format(record, FORMAT_VERSION, folder / RECORD)
    return record


def trained_card(alias: str, folder: Path, record: dict[str, Any]) -> EncoderCard:
    location = Files(folder).locate([WEIGHTS], [RECORD])
    fingerprint = weights_fingerprint([folder / WEIGHTS])
    if fingerprint != record["weights"]:
        raise InputError(
            f"{folder / WEIGHTS} is not the file that {RECORD} describes; copy the folder again,"
            " or train the encoder again"
        )
    recipe, slides = record["recipe"], record["slides"]
    return EncoderCard(
        alias=alias,
        source=record["source"],
        library="raysod",
        architecture=recipe,
        config={"settings": record["settings"], "classes": record["classes"]},
        fingerprint=fingerprint,
        preprocessing=preprocessing_for(record["settings"]["input_px"]),
        location=location,
        seen=SeenSlides.from_records({"slide_id": k} | v for k, v in slides.items()),
        baselines=("probability", "attention") if recipe == "vit" else (),
    )
