"""A run's folder, read back. The report, the plots and the exports know a run only through this."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray

from raysod.config.annotations import AnnotationSettings
from raysod.config.evaluation import Evaluation
from raysod.errors import RaysodError
from raysod.files import file_stem, read_json
from raysod.geometry import TileGrid
from raysod.metrics.patients import pool_labels
from raysod.report.colours import Scale
from raysod.storage.paths import as_path, opened
from raysod.storage.relocation import find_output_directory, relocate_path
from raysod.store.features import FeatureSet

type Row = dict[str, Any]

_SAMPLED_SLIDES = 500


@dataclass(frozen=True)
class SlideRecord:
    """A row of slides.parquet."""

    slide_id: str
    slide: str | None = None
    """Where its pixels are; imported features may have none."""
    given_mpp: float | None = None
    label: str | None = None
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    offset_x: int | None = None
    offset_y: int | None = None
    lesion: bytes | None = None

    @property
    def offset(self) -> tuple[int, int]:
        """The corner of the scanned area, from which QuPath counts."""
        return self.offset_x or 0, self.offset_y or 0

    def outline(self) -> shapely.Geometry | None:
        """The annotation, in level-0 pixels."""
        return None if self.lesion is None else shapely.from_wkb(self.lesion)


@dataclass(frozen=True)
class Maps:
    """One method's maps. They are read a slide at a time, so any cohort fits in memory."""

    path: Path
    features: FeatureSet
    absolute: bool
    groups: dict[str, list[int]]
    """Each slide's row groups."""
    footer: pq.FileMetaData | None = None
    """It grows with the cohort, so it is parsed once and not for every slide."""

    @classmethod
    def open(cls, path: Path, features: FeatureSet, absolute: bool) -> Maps:
        groups = defaultdict(list)
        with opened(path) as file, pq.ParquetFile(file, read_dictionary=["slide_id"]) as maps:
            for group in range(maps.num_row_groups):
                ids = maps.read_row_group(group, ["slide_id"], use_threads=False)["slide_id"]
                groups[ids[0].as_py()].append(group)
            return cls(path, features, absolute, dict(groups), maps.metadata)

    @property
    def has_coordinates(self) -> bool:
        with opened(self.path) as file, pq.ParquetFile(file, metadata=self.footer) as maps:
            return not any(batch[0].null_count for batch in maps.iter_batches(columns=["x"]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups)

    def __contains__(self, slide_id: str) -> bool:
        return slide_id in self.groups

    def only(self, slide_id: str) -> Maps:
        """What a worker needs for one slide."""
        return Maps(self.path, self.features, self.absolute, {slide_id: self.groups[slide_id]})

    def scores(self, slide_id: str) -> NDArray[np.float64]:
        """In float64, because NumPy would round a threshold to float32 to compare it."""
        with opened(self.path) as file, pq.ParquetFile(file, metadata=self.footer) as maps:
            table = maps.read_row_groups(self.groups[slide_id], ["score"], use_threads=False)
        scores = table["score"].to_numpy().astype(np.float64)
        return np.abs(scores) if self.absolute else scores

    def read(self, slide_id: str) -> tuple[TileGrid, NDArray[np.float64]]:
        grid, scores = self.features.grid(slide_id), self.scores(slide_id)
        if len(grid) != len(scores):
            raise RaysodError(
                f"{self.path} has {len(scores):,} scores for '{slide_id}', but"
                f" {self.features.folder} now has {len(grid):,} tiles; run the job again"
            )
        return grid, scores


@dataclass(frozen=True, eq=False)
class RunFolder:
    """What a job did not write is empty here."""

    folder: Path
    summary: Row

    @cached_property
    def results(self) -> list[Row]:
        return self._rows("results.parquet")

    @cached_property
    def history(self) -> list[Row]:
        """A row an epoch. Trained encoders keep their losses in the summary."""
        return self._rows("history.parquet") or [
            {"method": alias, "epoch": epoch, "train_loss": loss}
            for alias, record in self.summary.get("encoders", {}).items()
            for epoch, loss in enumerate(record["losses"], 1)
        ]

    @cached_property
    def slides(self) -> dict[str, SlideRecord]:
        names = {field.name for field in fields(SlideRecord)}
        rows = self._rows("slides.parquet")
        if original_out := self.summary.get("original_out"):
            out = find_output_directory(self.folder)
            for row in rows:
                row["slide"] = row["slide"] and relocate_path(row["slide"], original_out, out)
        return {
            row["slide_id"]: SlideRecord(**{name: row[name] for name in names & row.keys()})
            for row in rows
        }

    @cached_property
    def predictions(self) -> dict[str, list[Row]]:
        """By method, in the order of `methods`."""
        grouped = defaultdict(list)
        for row in self._rows("predictions.parquet"):
            label = self._patient_labels.get(row.get("patient"), row.get("label"))
            grouped[row["method"]].append(row | {"label": label})
        return {method: grouped[method] for method in self.methods if method in grouped}

    @cached_property
    def _patient_labels(self) -> dict[str | None, str | None]:
        """`predict` writes each slide's own label, even where its model judges patients."""
        if self.summary["job"] != "predict" or self.unit != "patients":
            return {}
        labels = defaultdict(list)
        for slide in self.slides.values():
            labels[slide.patient].append(slide.label)
        return {
            patient: pool_labels(values, self.positive, self.is_multiclass)
            for patient, values in labels.items()
        }

    @cached_property
    def calls(self) -> dict[str, Row]:
        """The selected method's prediction for each slide; with repeats, that of the first."""
        return {row["slide_id"]: row for row in self.predictions.get(self.selected, [])[::-1]}

    @cached_property
    def sets(self) -> dict[str, FeatureSet]:
        described = self.summary.get("features", {})
        return {
            name: FeatureSet(as_path(metadata["folder"], base=self.folder))
            for name, metadata in described.items()
        }

    @cached_property
    def missing_feature_directories(self) -> list[Path]:
        """The feature set directories that no longer have a file for every slide of the run."""
        return [
            features.folder
            for features in self.sets.values()
            if {features.path(slide_id).name for slide_id in self.slides}
            - {path.name for path in features.folder.glob("*.parquet")}
        ]

    @cached_property
    def maps(self) -> dict[str, Maps]:
        """By method, in the order of `methods`. Empty without the store, which has the grids."""
        if self.missing_feature_directories:
            return {}
        rows, found = {row["method"]: row for row in self.results}, {}
        for method in self.methods:
            path, row = self.folder / "maps" / f"{file_stem(method)}.parquet", rows.get(method, {})
            if path.exists():
                features = self.sets[row.get("encoder") or next(iter(self.sets))]
                found[method] = Maps.open(path, features, row.get("kind") == "attention")
        return {method: maps for method, maps in found.items() if maps.has_coordinates}

    @cached_property
    def scales(self) -> dict[str, Scale]:
        """One for each method, which all its slides share."""
        scales = {}
        for method, maps in self.maps.items():
            sampled = list(maps)[:: len(maps.groups) // _SAMPLED_SLIDES + 1]
            threshold = self.tile_threshold if method == self.selected else None
            scales[method] = Scale.of(map(maps.scores, sampled), threshold)
        return scales

    @property
    def selected(self) -> str:
        return self.summary.get("selected", "")

    @property
    def methods(self) -> list[str]:
        """The selected method, then those that it is compared with."""
        return [self.selected, *self.summary.get("baselines", {})] if self.selected else []

    @property
    def chosen(self) -> Row:
        """The selected method's row of results."""
        return next((row for row in self.results if row["method"] == self.selected), {})

    @property
    def cross_validated(self) -> bool:
        return any(row.get("fold") is not None for row in self.calls.values())

    @property
    def unit(self) -> str:
        """What gets a prediction, in the plural."""
        return "patients" if self.model.get("by_patient") else self.summary.get("unit", "slides")

    @property
    def positive(self) -> str | None:
        return self.summary.get("positive")

    @cached_property
    def is_multiclass(self) -> bool:
        """Whether the model predicts one of several classes, not one class against the rest."""
        return self.chosen.get("kind") == "mil" and len(self.summary.get("classes", ())) > 2

    @property
    def tile_threshold(self) -> float | None:
        return self.summary.get("tile_threshold")

    @cached_property
    def model_folder(self) -> Path:
        """The run's own, or the one that `predict` was given."""
        folder = as_path(self.summary["settings"].get("model") or self.folder)
        return folder / "model" if (folder / "model").is_dir() else folder

    @cached_property
    def model(self) -> Row:
        path = self.model_folder / "model.json"
        return read_json(path) if path.exists() else {}

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(**self.summary["settings"].get("evaluation", {}))

    @cached_property
    def annotations(self) -> AnnotationSettings:
        return AnnotationSettings(**self.summary["settings"].get("annotations", {}))

    def judges(self, slide_id: str) -> bool:
        """Whether the slide may count in figures: the model must not have seen it."""
        return slide_id not in self.slides or self.slides[slide_id].split != "seen"

    def is_right(self, label: str, predicted: str) -> bool:
        """To a binary model, all labels but the positive class are one."""
        if self.is_multiclass or self.positive is None:
            return label == predicted
        return (label == self.positive) == (predicted == self.positive)

    def labelled(self, method: str) -> list[Row]:
        """The method's predictions that can be right or wrong. A patient's bag counts once."""
        bag = "patient" if self.unit == "patients" else "slide_id"
        rows = {
            (row[bag], row.get("repeat")): row
            for row in self.predictions.get(method, [])
            if row.get("label") and self.judges(row["slide_id"])
        }
        return list(rows.values())

    def _rows(self, name: str) -> list[Row]:
        path = self.folder / name
        if not path.exists():
            return []
        with opened(path) as file, pq.ParquetFile(file) as table:
            return table.read(use_threads=False).to_pylist()
