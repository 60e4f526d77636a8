"""What every method leaves in a run's folder: a row of results, maps, and predictions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raysod.cohort import Entry
from raysod.cohort.tables import write_csv
from raysod.errors import RaysodError
from raysod.files import atomic, file_stem, write_json
from raysod.geometry import TileGrid
from raysod.metrics import Case, Evaluated, compare, evaluate
from raysod.metrics.confusion import THRESHOLDED
from raysod.metrics.decision import Decision
from raysod.metrics.scorecard import Row
from raysod.pipelines.result import FORMAT_VERSION, STAMP, write_table
from raysod.pipelines.study import Study
from raysod.store.features import build_coordinate_columns

DECISION = "decision.json"


@dataclass(frozen=True)
class Method:
    """What one method says of the validation, test and unlabelled slides, by slide id."""

    name: str
    features: str
    """The set whose grids the maps are on."""
    maps: Mapping[str, NDArray]
    model_scores: Mapping[str, float] | None = None
    """Its own slide scores for the positive class, if it has any."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Further columns for its row."""
    absolute: bool = False
    """Whether the map is attention, whose sign means nothing."""
    rule: str | None = None
    """Its decision rule; by default the one that ranks the validation slides best."""
    use_outlines: bool = True
    """Whether validation outlines, if there are any, may set its threshold for lesions."""


@dataclass(frozen=True)
class Assessed:
    method: Method
    evaluated: Evaluated

    @property
    def decision(self) -> Decision:
        assert self.evaluated.decision, "a study's validation slides have both classes"
        return self.evaluated.decision

    @property
    def map_thresholds(self) -> Row:
        """For a saved model: where validation cut the maps for each metric."""
        row, names = self.evaluated.row, (f"{name}_threshold" for name in THRESHOLDED)
        return {name: row[name] for name in names if name in row}

    @property
    def row(self) -> Row:
        """For results.parquet; `test_<metric>_low` and `_high` are the ends of the 95% interval."""
        row = {"method": self.method.name, "encoder": self.method.features, **self.method.settings}
        row |= self.evaluated.row
        for name, (low, high) in self.evaluated.intervals.items():
            row |= {f"test_{name}_low": low, f"test_{name}_high": high}
        return row

    def describe(self) -> dict[str, Any]:
        """For the summary."""
        metrics = {k: v for k, v in self.evaluated.row.items() if not isinstance(v, list)}
        intervals = {f"test_{name}": ends for name, ends in self.evaluated.intervals.items()}
        return {"metrics": metrics, "intervals": intervals}


def assess(study: Study, method: Method, cases: Sequence[Case]) -> Assessed:
    job = study.run.job
    evaluated = evaluate(
        cases,
        method.maps,
        method.model_scores,
        absolute=method.absolute,
        rule=method.rule,
        use_outlines=method.use_outlines,
        settings=job.evaluation,
        seed=job.seed,
    )
    return Assessed(method, evaluated)


def selection_metric(asked: str | None, rows: Sequence[Row]) -> str:
    """The column by which to choose. It is always a validation column."""
    candidates = [asked] if asked else ["ap", "agreement", "slide_auroc"]
    # A multi-class model with no positive class has only the means over its classes.
    candidates.append(candidates[-1].replace("slide_", "slide_macro_"))
    for column in (f"val_{name}" for name in candidates):
        if all(column in row for row in rows):
            return column
    raise RaysodError(f"cannot select by {asked}: no validation slide has annotated tiles")


def best(rows: Sequence[Row], metric: str) -> int:
    """The index of the best row. Ties go to the better slide ranking, then to the first."""
    columns = (metric, "val_slide_auroc", "val_slide_ap")
    keys = [
        np.nan_to_num([row.get(c, np.nan) for c in columns], nan=-np.inf).tolist() for row in rows
    ]
    return keys.index(max(keys))


def describe_choice(selected: Assessed, others: Sequence[Assessed], metric: str) -> dict[str, Any]:
    """For the summary: the choice, and how far it is from the best of the others on validation."""
    described = {"selected": selected.method.name, "selected_by": metric, **selected.describe()}
    described["tile_threshold"] = selected.decision.tile_threshold
    described["baselines"] = {other.method.name: other.describe() for other in others}
    if others:
        rival = others[best([other.row for other in others], metric)]
        differences = compare(selected.evaluated, rival.evaluated)
        described["best_baseline"] = rival.method.name
        described["difference_from_best_baseline"] = {
            f"test_{k}": v for k, v in differences.items()
        }
    return described


def write_outputs(study: Study, rows: Sequence[Row], shown: Sequence[Assessed]) -> None:
    """Write all rows, and the maps and predictions of the `shown` methods for new slides.

    The first of them is the one in `model/`, which gets its decision.
    """
    folder, entries = study.run.staging_directory, study.split("test", None)
    predictions = []
    for assessed in shown:
        method = assessed.method
        read_grid = study.sets[method.features].read_optional_grid
        grids = {entry.slide_id: read_grid(entry.slide_id) for entry in entries}
        write_maps(folder, method.name, ((id_, g, method.maps[id_]) for id_, g in grids.items()))
        predictions += predict_slides(
            method, assessed.decision, entries, grids, (study.negative, study.positive)
        )
    write_predictions(folder, predictions)
    write_results(folder, rows)
    record = {
        "format_version": FORMAT_VERSION,
        "negative": study.negative,
        "positive": study.positive,
        "decision": asdict(shown[0].decision),
        "thresholds": shown[0].map_thresholds,
    }
    write_json(folder / "model" / DECISION, record)


def predict_slides(
    method: Method,
    decision: Decision,
    entries: Sequence[Entry],
    grids: Mapping[str, TileGrid | None],
    labels: tuple[str, str | None],
) -> list[Row]:
    """Rows of predictions. `labels` are what to call a negative slide and a positive one."""
    rows = []
    for entry in entries:
        own = method.model_scores[entry.slide_id] if method.model_scores else None
        raw = decision.raw_score(method.maps[entry.slide_id], grids[entry.slide_id], own)
        rows.append(
            {
                "method": method.name,
                "slide_id": entry.slide_id,
                "score": float(decision.probability(raw)),
                "predicted": labels[raw > decision.threshold],
                "label": entry.label,
                "raw_score": raw,
            }
        )
    return rows


def write_predictions(folder: Path, rows: Sequence[Row]) -> None:
    """As CSV for people, and as Parquet, in which no id needs guarding from a spreadsheet."""
    table = _table(rows, first=("method", "slide_id", "score", "predicted", "label"))
    cells = (list(row.values()) for row in table.to_pylist())
    write_csv(folder / "predictions.csv", table.column_names, cells)
    write_table(folder / "predictions.parquet", table)


def write_results(folder: Path, rows: Sequence[Row]) -> None:
    write_table(folder / "results.parquet", _table(rows))


def write_maps(
    folder: Path, method: str, maps: Iterable[tuple[str, TileGrid | None, NDArray]]
) -> None:
    """One file a method, and a row group a slide."""
    types = [pa.string(), pa.string(), pa.int64(), pa.int64(), pa.float32()]
    schema = pa.schema(zip(("method", "slide_id", "x", "y", "score"), types, strict=True), STAMP)
    with (
        atomic(folder / "maps" / f"{file_stem(method)}.parquet") as scratch,
        pq.ParquetWriter(scratch, schema, use_dictionary=schema.names[:4]) as writer,
    ):
        for slide_id, grid, scores in maps:
            names = [pa.repeat(text, len(scores)) for text in (method, slide_id)]
            x, y = build_coordinate_columns(grid, len(scores))
            writer.write_table(pa.table([*names, x, y, scores.astype(np.float32)], schema=schema))


def _table(rows: Sequence[Row], first: Sequence[str] = ()) -> pa.Table:
    """Rows may have different columns; what one lacks, or leaves undefined, is null."""
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    return pa.table({n: pa.array([row.get(n) for row in rows], from_pandas=True) for n in names})
