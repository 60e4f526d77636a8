"""report.html, made from a run's folder, so that one piece of code serves every job."""

from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from raysod.files import write_bytes
from raysod.pipelines.inventory import REPORT
from raysod.pipelines.session import Session
from raysod.pipelines.tasks import for_each_slide, gather
from raysod.report.folder import Maps, RunFolder
from raysod.report.localisation import Localisation, localise
from raysod.report.motifs import Motifs
from raysod.report.page import render
from raysod.report.pictures import take_pictures
from raysod.report.viewer import Viewer


def write_report(session: Session, run: RunFolder, output_directory: Path) -> None:
    localised = localise(run)
    viewer = Viewer.of(run, localised)
    motifs = _motifs(session, run, viewer, localised.get(run.selected, Localisation()))
    pictures = attempt_each_slide(session, "Picturing slides", take_pictures, viewer.wanted(motifs))
    page = render(run, localised, viewer, pictures, motifs)
    write_bytes(output_directory / REPORT, page.encode())


def attempt_each_slide[T](
    session: Session, title: str, work: Callable[..., T], calls: Mapping[str, tuple[Any, ...]]
) -> dict[str, T]:
    """The results of the calls that succeed. A slide that fails now stays in the run."""
    if calls:
        session.start_ray()
    aside = copy(session)
    aside.left_out = {}
    return dict(for_each_slide(aside, title, work, calls))


def _motifs(
    session: Session, run: RunFolder, viewer: Viewer, localised: Localisation
) -> Motifs | None:
    """None unless the model is a prospector."""
    if not run.maps or run.model.get("kind") != "k2":
        return None
    session.start_ray()
    slides = [
        (slide_id, grid, localised.truths.get(slide_id), run.slides[slide_id].slide is not None)
        for slide_id, grid in viewer.grids.items()
    ]
    return next(gather(_gather_motifs, [(run.model_folder, run.maps[run.selected], slides)]))


def _gather_motifs(folder: Path, maps: Maps, slides: list[tuple[Any, ...]]) -> Motifs:
    from raysod.k2 import Prospector
    from raysod.k2.motifs import quantise

    model = Prospector.load(folder)
    motifs = Motifs(model.motifs_, model.beta_, len(slides))
    for slide_id, grid, truth, has_pixels in slides:
        embeddings = model.read_embeddings((maps.features.read(slide_id), grid))
        sprite = quantise(embeddings, [model.motifs_])[0]
        motifs.add(slide_id, grid, embeddings, sprite, maps.scores(slide_id), truth, has_pixels)
    motifs.lay_out()
    return motifs
