"""A finished run's figures: the report shows them, and a notebook can ask for each."""

from raysod.config.base import suggestion
from raysod.errors import InputError
from raysod.report import plots
from raysod.report.colours import SERIES
from raysod.report.folder import RunFolder
from raysod.report.pictures import backdrop
from raysod.report.style import Plot

_THUMBNAIL_PX = 2048


def slide(run: RunFolder, slide_id: str, method: str | None = None) -> Plot:
    """A slide with its map and annotation. By default the map is the selected method's."""
    method = method or run.selected
    if missing := run.missing_feature_directories:
        raise InputError(f"cannot plot '{slide_id}': the embeddings are no longer in {missing[0]}")
    if not run.maps:
        raise InputError(f"{run.folder} holds no maps")
    if method not in run.maps:
        raise InputError(f"there are no maps of '{method}'; {suggestion(method, run.maps)}")
    if slide_id not in (maps := run.maps[method]):
        raise InputError(
            f"'{slide_id}' has no map; test and unlabelled slides do, such as '{next(iter(maps))}'"
        )
    grid, scores = maps.read(slide_id)
    record = run.slides[slide_id]
    thumbnail, grid = backdrop(record, grid, _THUMBNAIL_PX)
    title = f"{slide_id} (synthetic)" if run.summary["synthetic"] else slide_id
    return plots.slide_map(
        grid,
        scores,
        thumbnail=thumbnail,
        lesion=record.outline(),
        scale=run.scales[method],
        title=title,
    )


def roc(run: RunFolder) -> Plot:
    """Of the held-out slides, for the selected method and the baselines."""
    if not (scored := slide_scores(run)):
        raise InputError("a ROC curve needs predictions for positive and for negative slides")
    return _disclosed(run, plots.roc(scored))


def grid(run: RunFolder) -> Plot:
    """Classification against localisation, for every configuration."""
    return _disclosed(run, plots.grid(run.results))


def slide_scores(run: RunFolder) -> plots.Scored:
    """Empty unless there are both classes. Raw scores, because calibration can make ties."""
    scored: dict[str, tuple[list, list]] = {}
    for method in list(run.predictions)[: len(SERIES)]:
        rows = run.labelled(method)
        positive = [row["label"] == run.positive for row in rows]
        if any(positive) and not all(positive):
            scored[method] = [row.get("raw_score", row["score"]) for row in rows], positive
    return scored


def _disclosed(run: RunFolder, plot: Plot) -> Plot:
    if run.summary["synthetic"]:
        plot.suptitle("Synthetic slides", size=10)
    return plot
