"""The settings of each job: what a job file holds."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, field_validator, model_validator

from raysod.config.annotations import AnnotationSettings
from raysod.config.base import OneOrMany, Settings
from raysod.config.encoders import EncoderSpec, EncoderTraining
from raysod.config.evaluation import Evaluation
from raysod.config.exports import Exports
from raysod.config.k2 import K2Grid
from raysod.config.tiling import Tiling
from raysod.storage.paths import as_path, is_remote


def _location(value: Any) -> Path:
    if not isinstance(value, str) and not hasattr(value, "parent"):
        raise ValueError(f"expected a path, not {value!r:.80}")
    return as_path(value).absolute()


Location = Annotated[Path, PlainValidator(_location), PlainSerializer(str, return_type=str)]
"""A path, or an `s3://` or `gs://` address. In a job file a path is relative to that file."""

_FREE_KEYS = ("manifest", "out", "name", "store", "overwrite", "cpus", "report", "exports")
_SHARED_FOLDERS = ("embeddings", "encoders", "synthetic-cohort", "split.json")


class Job(Settings):
    """What every job has."""

    kind: ClassVar[str]
    flags: ClassVar[dict[str, str]] = {
        "manifest": "manifest",
        "out": "out",
        "name": "name",
        "store": "store",
        "overwrite": "overwrite",
        "seed": "seed",
        "encoder": "encoders",
        "tile-px": "tiling.tile_px",
        "mpp": "tiling.mpp",
        "precision": "precision",
    }
    """The command-line flags that it takes, and the key that each sets."""

    manifest: Location | None = None
    """The table of slides, or a folder of them. Without it, the synthetic demo cohort."""
    out: Location = Field(Path("raysod-out"), validate_default=True)
    """The folder for all outputs. Many runs can share it. The demo's default is `raysod-demo`."""
    name: str | None = None
    """This run's folder under `out`; by default the job's name."""
    store: Location | None = None
    """The folder for embeddings; by default `embeddings` under `out`."""
    overwrite: bool = False
    """Replace this run's own results. Embeddings and the user's files are never deleted."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides every random choice."""
    cpus: int | None = Field(None, ge=1)
    """Cores for the local Ray; by default all that this process may use."""
    encoders: Annotated[tuple[EncoderSpec, ...], OneOrMany] = ()
    """By default `clip`, or the manifest's imported features where it has some."""
    tiling: Tiling = Field(default_factory=Tiling)
    """How slides are cut into tiles."""
    precision: Literal["auto", "fp32"] = "auto"
    """`auto` embeds in 16 bits where the hardware has them and the result agrees with fp32."""
    training: EncoderTraining = Field(default_factory=EncoderTraining)
    """How `tile2vec`, `vit` and `resnet18-simclr` are trained, if they are missing."""
    report: bool = True
    """Write report.html."""
    exports: Exports | None = None
    """Lesions and heatmaps as files for other programs; `{}` gives the usual ones."""

    @field_validator("name")
    @classmethod
    def _name_is_a_folder(cls, name: str | None) -> str | None:
        if name is None:
            return None
        # macOS decomposes accents, and \w matches no combining mark, even one that NFC keeps.
        name = unicodedata.normalize("NFC", name)
        letters = "".join(char for char in name if not unicodedata.category(char).startswith("M"))
        if len(name) > 100 or not re.fullmatch(r"\w[\w .=+,-]*", letters):
            raise ValueError(f"'{name}' cannot name a folder: use letters, digits, '-' and '_'")
        if name.lower() in _SHARED_FOLDERS:
            raise ValueError(f"'{name}' is taken by what all runs share; choose another name")
        return name

    @field_validator("out", "store")
    @classmethod
    def _no_wildcards(cls, folder: Path | None) -> Path | None:
        # fsspec would expand them, and delete from every folder that matches.
        if folder and is_remote(folder) and re.search(r"[*?\[]", str(folder)):
            raise ValueError(f"{folder}: an address that is written to may not hold *, ? or [")
        return folder

    @field_validator("encoders")
    @classmethod
    def _aliases_differ(cls, encoders: tuple[EncoderSpec, ...]) -> tuple[EncoderSpec, ...]:
        aliases = [encoder.alias.lower() for encoder in encoders]
        for alias in aliases:
            if aliases.count(alias) > 1:
                raise ValueError(f"two encoders are called '{alias}'; give one as ALIAS=SOURCE")
        return tuple(encoder.anchored(Path.cwd()) for encoder in encoders)

    @property
    def is_demo(self) -> bool:
        """Whether no data was given, so that the job runs on the synthetic cohort."""
        return self.manifest is None

    @property
    def folder(self) -> Path:
        return self.out / (self.name or self.kind)

    @property
    def store_folder(self) -> Path:
        return self.store or self.out / "embeddings"

    def list_inputs(self) -> list[Path]:
        """Return the files and directories that the settings name as inputs."""
        paths = [getattr(self, key, None) for key in ("manifest", "bags", "model")]
        return [path for path in [*paths, *(spec.folder for spec in self.encoders)] if path]

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the results: a run under one name may not change them."""
        free: dict[str, Any] = dict.fromkeys(_FREE_KEYS, True)
        free["training"] = {"workers", "checkpoint_every_s"}
        return self.model_dump(mode="json", exclude=free)


class EmbedJob(Job):
    kind = "embed"


class TrainEncoderJob(Job):
    kind = "train-encoder"


class LabelledJob(Job):
    """A job that learns from slide labels and is measured against annotations."""

    flags: ClassVar[dict[str, str]] = Job.flags | {"positive": "positive"}

    positive: str | None = None
    """The label that maps point at. Plain pairs such as normal and tumor need none."""
    annotations: AnnotationSettings = Field(default_factory=AnnotationSettings)
    """Which outlines are lesions, and when a tile counts as inside one."""
    evaluation: Evaluation = Field(default_factory=Evaluation)
    """How methods are measured and one is chosen."""

    def needs_positive(self, classes: int) -> bool:
        """Whether, of so many classes, one must be known to be the positive one."""
        return True

    def needs_splits(self, classes: int) -> bool:
        return True

    def needs_coordinates(self) -> bool:
        """Return whether imported features without tile coordinates are refused."""
        return not (self.evaluation.select_by or "slide_").startswith("slide_")


class AnyJob(LabelledJob):
    """For `raysod check` with no job named: what every job would need of the cohort."""

    kind = "check"

    def needs_positive(self, classes: int) -> bool:
        return False

    def needs_splits(self, classes: int) -> bool:
        """A cohort without labels is one to embed, and lacks nothing."""
        return classes > 0


class GridSearchJob(LabelledJob):
    kind = "grid-search"

    grid: K2Grid = Field(default_factory=K2Grid)
    """The K2 configurations to try for each encoder."""
    baselines: bool = True
    """Also measure the probability and attention maps of the encoders that have them."""
    prompts: tuple[str, str] | None = None
    """What a negative and a positive tile show. CLIP models have no probability map without."""

    def needs_coordinates(self) -> bool:
        return True


class LocalizeJob(LabelledJob):
    """Has nothing to set. Annotations only measure its maps."""

    kind = "localize"

    @model_validator(mode="after")
    def _nothing_to_choose(self) -> Self:
        if self.evaluation.select_by:
            raise ValueError("localize chooses nothing by outlines; leave out evaluation.select_by")
        return self

    def needs_coordinates(self) -> bool:
        return True


class PredictJob(LabelledJob):
    """Tiling, encoder and classes come from the model."""

    kind = "predict"
    flags: ClassVar[dict[str, str]] = Job.flags | {"model": "model", "sensitivity": "sensitivity"}

    model: Location
    """A run's `model` folder, or the run's folder."""
    sensitivity: float | None = Field(None, gt=0, le=1)
    """Call slides at the threshold that finds this share of the positive validation slides."""
    exports: Exports | None = Field(default_factory=Exports)
    """Lesions and heatmaps for other programs."""

    def needs_positive(self, classes: int) -> bool:
        return False

    def needs_splits(self, classes: int) -> bool:
        return False
