"""A finished run, read from its folder."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raysod.errors import DamagedFileError, InputError
from raysod.files import atomic, file_stem, read_versioned_json
from raysod.pipelines.inventory import SUMMARY, Inventory
from raysod.pipelines.run_record import RECORD, RunRecord
from raysod.storage.paths import as_path, source
from raysod.storage.relocation import find_output_directory, relocate_path
from raysod.store.features import FeatureSet

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
STAMP = {"raysod": json.dumps({"format_version": FORMAT_VERSION})}


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any]

    @classmethod
    def open(cls, folder: Path | str) -> Result:
        path = as_path(folder) / SUMMARY
        if not path.exists():
            raise InputError(f"{folder} holds no finished run: it has no {SUMMARY}")
        summary = read_versioned_json(path, FORMAT_VERSION, "job", "inputs", "settings")
        return cls(path.parent, _relocate_paths(summary, path.parent))

    @property
    def results(self) -> pd.DataFrame:
        """One row a method, with its settings and metrics."""
        return self._table("results.parquet").to_pandas()

    @property
    def predictions(self) -> pd.DataFrame:
        return self._table("predictions.parquet").to_pandas()

    def maps(self, method: str | None = None, slide_id: str | None = None) -> pd.DataFrame:
        """One row a tile, for the selected method unless another is named."""
        path = f"maps/{file_stem(method or self.summary['selected'])}.parquet"
        return self._table(path, slide_id and [("slide_id", "=", slide_id)]).to_pandas()

    def heatmap(self, slide_id: str, method: str | None = None) -> NDArray[np.float32]:
        """A slide's map as an image with one pixel a tile, and NaN where there is no tissue."""
        tiles = self.maps(method, slide_id)
        if tiles.empty:
            raise InputError(f"{self.folder} has no map of slide '{slide_id}'")
        rows = self.results.set_index("method")
        features = self.summary["features"][rows.loc[tiles["method"].iloc[0], "encoder"]]
        store = FeatureSet(as_path(features["folder"]))
        if not store.path(slide_id).exists():
            raise InputError(f"the heatmap needs {store.path(slide_id)}, which does not exist")
        grid = store.grid(slide_id)
        return grid.paint(tiles["score"].to_numpy(), np.nan)

    def plot_slide(self, slide_id: str, method: str | None = None) -> Figure:
        """The slide with its map and its annotation."""
        return self._plot("slide", slide_id, method)

    def plot_roc(self) -> Figure:
        """How well each method's slide scores separate the test slides."""
        return self._plot("roc")

    def plot_grid(self) -> Figure:
        """Every configuration's classification against its localisation."""
        return self._plot("grid")

    def _plot(self, name: str, *arguments: Any) -> Figure:
        from raysod.report import figures
        from raysod.report.folder import RunFolder

        return getattr(figures, name)(RunFolder(self.folder, self.summary), *arguments)

    def _table(self, name: str, filters: Any = None) -> pa.Table:
        if not (self.folder / name).exists():
            raise InputError(f"this {self.summary['job']} run has no {name}")
        damaged = DamagedFileError(
            f"{self.folder / name} is damaged or edited; the job's command computes it again"
        )
        inventory = self._inventory
        if inventory and name in inventory.records and not inventory.is_intact(name):
            raise damaged
        try:
            with source(self.folder / name) as file:
                return pq.read_table(file, filters=filters)
        except pa.ArrowInvalid as error:
            raise damaged from error

    @cached_property
    def _inventory(self) -> Inventory | None:
        """None for archived results, which have no run.json."""
        return RunRecord.read(self.folder).inventory if (self.folder / RECORD).exists() else None

    @property
    def left_out(self) -> dict[str, str]:
        """The slides that the run went on without, and why."""
        return {slide["slide_id"]: slide["reason"] for slide in self.summary["left_out"]}


def _relocate_paths(summary: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Update the paths in `summary` for an output directory that was moved or copied."""
    settings, out = summary["settings"], find_output_directory(directory)
    recorded_out = settings["out"]
    summary.setdefault("original_out", recorded_out)
    sections = [*summary.get("features", {}).values(), *summary.get("encoders", {}).values()]
    paths = [(section, "folder") for section in sections]
    paths += [(settings, key) for key in ("manifest", "store", "model") if settings.get(key)]
    for section, key in paths:
        section[key] = relocate_path(section[key], recorded_out, out)
    settings["out"] = str(out)
    return summary


def write_table(path: Path, table: pa.Table) -> None:
    with atomic(path) as scratch:
        pq.write_table(table.replace_schema_metadata(STAMP), scratch)


def without_nan(value: Any) -> Any:
    """JSON has no NaN: an undefined figure is null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
