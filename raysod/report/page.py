"""report.html: one file that holds its own pictures, styles and scripts, and asks for nothing."""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from importlib.resources import files

import jinja2
import yaml
from markupsafe import Markup

from raysod.report import charts, tables
from raysod.report.charts import Chart
from raysod.report.colours import motif_colours
from raysod.report.folder import Row, RunFolder
from raysod.report.localisation import Localisation
from raysod.report.motifs import STRONGEST_PAIRS, Motifs, motif_graph
from raysod.report.overview import overview
from raysod.report.pictures import Pictures
from raysod.report.viewer import Viewer, data_url, jpeg_url
from raysod.report.wording import counted, figure_text, interval_text, signed_text

_SCRIPTS = ("dom.js", "table.js", "drawing.js", "stage.js", "viewer.js", "main.js")


def render(
    run: RunFolder,
    localised: Mapping[str, Localisation],
    viewer: Viewer,
    pictures: Mapping[str, Pictures],
    motifs: Motifs | None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=figure_text, interval=interval_text)
    environment.filters.update(counted=counted, signed=signed_text)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    assets = files(__package__) / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    listed = {
        "results": tables.results_table(run),
        "optimistic": tables.optimistic_table(run),
        "slides": tables.slides_table(viewer.listed) if viewer.listed else None,
    }
    attention = run.folder / "attention.png"
    return environment.get_template("page.html").render(
        run=run,
        summary=run.summary,
        overview=overview(run, localised),
        confusion=tables.confusion(run),
        slide_charts=_drawn(charts.slide_charts(run)),
        map_charts=_drawn(charts.map_charts(localised)),
        threshold_charts=_drawn(charts.threshold_charts(run)),
        search_charts=_drawn(charts.search_charts(run)),
        training_charts=_drawn(charts.training_charts(run)),
        attention=attention.exists() and data_url("image/png", attention.read_bytes()),
        motifs=motifs and _motif_section(run, motifs, pictures),
        viewer=viewer,
        unreadable=[id_ for id_ in viewer.grids if run.slides[id_].slide and id_ not in pictures],
        has_pixels=bool(pictures),
        data={"tables": listed, "viewer": viewer.payload(pictures, motifs)},
        settings=yaml.safe_dump(run.summary["settings"], sort_keys=False, allow_unicode=True),
        style=Markup((assets / "page.css").read_text("utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _drawn(found: Iterable[Chart]) -> list[Row]:
    """As images, in which nothing can run, and which a reader can save for a manuscript."""
    return [
        {"title": title, "words": words, "url": data_url("image/svg+xml", plot.svg())}
        for title, words, plot in found
    ]


def _motif_section(run: RunFolder, motifs: Motifs, pictures: Mapping[str, Pictures]) -> Row:
    key = f"Orange counts for “{run.positive}” and blue against."
    if len(motifs.beta) > motifs.k:
        key += (
            " A disc is a motif on its own, its rim the motif beside itself, and a line two motifs"
            f" near each other. At most the {STRONGEST_PAIRS} strongest lines are drawn."
        )
    figures = [Chart("The motif graph", key, motif_graph(motifs.beta, motifs.k))]
    if plot := motifs.tsne():
        words = (
            "A sample of tiles, laid out by t-SNE so that those which look alike to the encoder lie"
            " together. Distances between clumps mean little."
        )
        figures.append(Chart("How motifs divide the tissue", words, plot))
    shares, scores, lesion = motifs.shares(), motifs.mean_scores(), motifs.lesion_shares()
    rows: list[Row] = [
        {
            "number": index + 1,
            "colour": colour,
            "weight": float(motifs.beta[index]),
            "score": scores[index],
            "share": shares[index],
            "lesion": lesion[index],
            "examples": [
                {"slide": slide_id, "square": square, "url": jpeg_url(taken.tiles[square])}
                for slide_id, square in motifs.examples(index + 1)
                if (taken := pictures.get(slide_id))
            ],
        }
        for index, colour in enumerate(motif_colours(motifs.k))
    ]
    rows.sort(key=lambda row: (row["score"] is None, -(row["score"] or 0)))
    return {"charts": _drawn(figures), "rows": rows, "pairs": len(motifs.beta) > motifs.k}
