"""The job `grid-search`: from slides and labels to the K2 prospector that validation prefers."""

from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from raysod.config.jobs import GridSearchJob
from raysod.k2 import Prospector
from raysod.k2.importance import Variant
from raysod.metrics.outliers import OutlierFilter
from raysod.metrics.scorecard import Row
from raysod.pipelines.k2_sprites import Sprites, make_sprites
from raysod.pipelines.k2_trials import fit_heads, search
from raysod.pipelines.localize import guess_lesions
from raysod.pipelines.outliers import Screening, apply_counts, fit_filters, screen_study
from raysod.pipelines.outputs import (
    Assessed,
    Method,
    assess,
    best,
    describe_choice,
    selection_metric,
    write_outputs,
)
from raysod.pipelines.result import Result
from raysod.pipelines.run import open_run
from raysod.pipelines.study import Study, prepare_study
from raysod.pipelines.survey import survey_cohort

_SETTINGS = ("kind", "k", "r", "importance", "alpha", "tau", "features_kept", "val_agreement")


def grid_search(job: GridSearchJob) -> Result:
    """Embed what is lacking, measure every configuration and baseline, and keep the best."""
    with open_run(job) as run:
        study = prepare_study(run, survey_cohort(run))
        if finished := run.resume(study.digest()):
            return finished
        screening, sprite_sets = _make_screened_sprites(study, job)
        asked, sprites, baselines = job.evaluation.select_by, {}, []
        for name in study.sets:
            sprites[name], maps = sprite_sets[name]
            for kind, scores in maps.items():
                columns = {"kind": kind} | sprites[name].agreement(scores)
                method = Method(f"{name}-{kind}", name, scores, None, columns, kind == "attention")
                baselines.append(assess(study, method, sprites[name].cases))
        rows = search(run, sprites)
        metric = selection_metric(asked, rows)
        winner = best(rows, metric)
        encoder = rows[winner]["encoder"]
        selected = _keep(study, job, rows[winner], sprites[encoder], screening.filters[encoder])
        rows[winner] = selected.row
        rows += [baseline.row for baseline in baselines]
        rows = [row | {"selected": number == winner} for number, row in enumerate(rows)]
        write_outputs(study, rows, [selected, *baselines])
        findings = {"configurations": len(rows) - len(baselines)} | screening.findings
        return run.finish(
            describe_choice(selected, baselines, metric) | findings | study.describe()
        )


def _make_screened_sprites(
    study: Study, job: GridSearchJob
) -> tuple[Screening, dict[str, tuple[Sprites, dict[str, dict[str, NDArray]]]]]:
    """Return the screening, and by feature set the sprites and baseline maps that follow it."""

    def needs_agreement(screened: Study) -> bool:
        outlined = any(entry.slide_id in study.lesions for entry in screened.split("val"))
        return job.evaluation.select_by == "agreement" or not (job.evaluation.select_by or outlined)

    if needs_agreement(study):
        screening = screen_study(study)
    else:
        # Slides are rarely excluded, so the pass that makes the sprites also counts the outliers.
        screening = Screening(study, fit_filters(study), {})
        sprite_sets = {name: make_sprites(screening, job, name, {}) for name in study.sets}
        counts = {name: sprites.outlier_counts for name, (sprites, _) in sprite_sets.items()}
        screening = apply_counts(study, screening.filters, counts)
        if screening.study.entries == study.entries:
            return screening, sprite_sets
    guessed = guess_lesions(screening) if needs_agreement(screening.study) else {}
    return screening, {name: make_sprites(screening, job, name, guessed) for name in study.sets}


def _keep(
    study: Study, job: GridSearchJob, row: Row, sprites: Sprites, outlier_filter: OutlierFilter
) -> Assessed:
    """Fit the chosen configuration again, alone; evaluate it in full, and save it."""
    k, r, variant = row["k"], row["r"], Variant(row["importance"], row["alpha"], row["tau"])
    head = fit_heads(sprites, job, k, r, [variant])
    applied = {
        slide_id: head.apply(*sprites.of(slide_id, k))
        for slide_id in sprites.grids
        if slide_id not in sprites.training
    }
    method = Method(
        row["method"],
        row["encoder"],
        maps={slide_id: maps[:, 0] for slide_id, (maps, _) in applied.items()},
        model_scores={slide_id: logits[0] for slide_id, (_, logits) in applied.items()},
        settings={name: row[name] for name in _SETTINGS if name in row},
    )
    assessed = assess(study, method, sprites.cases)
    prospector = Prospector(
        k,
        r,
        **asdict(variant),
        rule=row["slide_rule"],
        positive=study.positive,
        pseudocount=job.grid.pseudocount,
        sample_size=job.grid.sample_size,
        random_state=job.seed,
    )
    classes = np.array([study.negative, study.positive])
    prospector.adopt(
        classes, sprites.codebooks[k], head, row["slide_threshold"], outlier_filter
    ).save(
        study.run.staging_directory / "model",
        method=row["method"],
        **study.provenance(row["encoder"], "train", "val"),
    )
    return assessed
