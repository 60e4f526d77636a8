"""Lesions, heatmaps and detections of the selected method, made from a run's folder."""

from pathlib import Path
from typing import Any

from raysod.cohort.tables import write_csv
from raysod.config.exports import Exports
from raysod.errors import RaysodError
from raysod.files import write_bytes
from raysod.pipelines.reporting import attempt_each_slide, write_report
from raysod.pipelines.session import Session
from raysod.report.exports import LESION_COLUMNS, Exporter, file_names
from raysod.report.folder import RunFolder


def write_extras(
    session: Session, summary: dict[str, Any], output_directory: Path, exports: bool, report: bool
) -> None:
    """Write the exports, the report or both into `output_directory`, from the saved results."""
    folder = session.job.folder
    try:
        if exports and session.job.exports:
            write_exports(
                session, RunFolder(folder, summary), output_directory, session.job.exports
            )
        if report:
            write_report(session, RunFolder(folder, summary), output_directory)
    # Whatever the cause, the user must learn that hours of work are not lost.
    except Exception as error:
        raise RaysodError(
            f"the results are saved in {folder}, but their report or exports could not be made"
            f" ({type(error).__name__}: {error}); the same command tries only those again"
        ) from error


def write_exports(
    session: Session, run: RunFolder, output_directory: Path, settings: Exports
) -> None:
    say = session.terminal.say
    if run.selected not in run.maps:
        say("Nothing was exported, because this run has no maps.")
        return
    maps, scale = run.maps[run.selected], run.scales[run.selected]
    exporter = Exporter(output_directory, settings, scale, run.evaluation.suppression_um)
    calls = {
        slide_id: (run.slides[slide_id], maps.only(slide_id), name)
        for slide_id, name in file_names(sorted(maps)).items()
    }
    done = attempt_each_slide(session, "Exporting", exporter.export, calls)
    # A slide that crashes its reader still has a map and lesions.
    exported = {id_: done.get(id_) or exporter.export_without_pixels(*calls[id_]) for id_ in calls}

    if scale.threshold is None and (settings.lesions or settings.geojson):
        say("No lesions were exported, because this model has no threshold for tiles.")
    elif settings.lesions:
        rows = (
            (slide_id, run.calls.get(slide_id, {}).get("predicted"), *lesion)
            for slide_id, slide in exported.items()
            for lesion in slide.lesions
        )
        write_csv(
            output_directory / "lesions.csv", ("slide_id", "predicted", *LESION_COLUMNS), rows
        )
    if settings.png or settings.tiff:
        from raysod.report.plots import colour_key

        write_bytes(output_directory / "heatmaps" / "_scale.png", colour_key(scale).png())
    if bare := [slide_id for slide_id, slide in exported.items() if slide.lacks_pixels]:
        say(f"These slides cannot be read, so their PNGs show the map alone: {', '.join(bare)}")
    unsized = [slide_id for slide_id, slide in exported.items() if slide.lacks_mpp]
    if unsized and settings.camelyon:
        say(f"Detections need the manifest's `mpp`, so there are none for: {', '.join(unsized)}")
