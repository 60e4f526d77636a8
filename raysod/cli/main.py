"""The `raysod` command. Everything heavy is imported inside a command, so that --help is quick."""

import errno
import io
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raysod.cli import remote
from raysod.errors import BAD_INPUT, FAILED, SLIDES_LEFT_OUT, InputError, RaysodError

if TYPE_CHECKING:
    from raysod.config.jobs import Job

app = typer.Typer(
    help="Which slides are positive, and where: weakly supervised pathology on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JOBS = ("embed", "grid-search", "train-encoder", "train-mil", "tune-mil", "localize", "predict")


class Dataset(StrEnum):
    camelyon16 = "camelyon16"
    tcga_nsclc = "tcga-nsclc"


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


def _place(text: str) -> Any:
    """As text, since pathlib would fold the slashes of `s3://`."""
    return _option(text, metavar="PATH")


def job_command(
    context: typer.Context,
    job: Annotated[str | None, typer.Argument(metavar="JOB", help=", ".join(JOBS))] = None,
    file: Annotated[Path | None, typer.Argument(help="A YAML job file; flags override it.")] = None,
    manifest: Annotated[
        str | None, _place("Table of slides, or a folder of them. Without one: a synthetic demo.")
    ] = None,
    out: Annotated[str | None, _place("Folder for all outputs (raysod-out).")] = None,
    name: Annotated[str | None, _option("This run's folder under --out (the job's name).")] = None,
    store: Annotated[str | None, _place("Folder for embeddings (OUT/embeddings).")] = None,
    address: Annotated[
        str | None, _option("Run on the Ray cluster with this dashboard address.", metavar="URL")
    ] = None,
    no_wait: Annotated[
        bool, _option("With --address: print the job's id, and return.", "--no-wait")
    ] = False,
    encoder: Annotated[
        list[str] | None, _option("An encoder, as NAME or ALIAS=NAME; repeatable (clip).")
    ] = None,
    tile_px: Annotated[int | None, _option("A tile's side in pixels (224).")] = None,
    mpp: Annotated[float | None, _option("Microns a pixel at which tiles are read (0.5).")] = None,
    precision: Annotated[
        str | None, _option("auto uses 16 bits where they agree with fp32.", metavar="auto|fp32")
    ] = None,
    positive: Annotated[str | None, _option("The label that maps point at.")] = None,
    seed: Annotated[int | None, _option("Decides every random choice (0).")] = None,
    overwrite: Annotated[
        bool | None, _option("Replace this run's own results.", "--overwrite")
    ] = None,
    aggregator: Annotated[str | None, _option("MIL: the aggregator (gated-abmil).")] = None,
    csc: Annotated[bool | None, _option("MIL: put sparse coding before it.", "--csc")] = None,
    bags: Annotated[str | None, _place("MIL: a table of bags, instead of slides.")] = None,
    folds: Annotated[int | None, _option("MIL: cross-validate with this many folds.")] = None,
    repeats: Annotated[int | None, _option("MIL: repeat the cross-validation.")] = None,
    model: Annotated[str | None, _place("predict: the model's folder.")] = None,
    sensitivity: Annotated[
        float | None, _option("predict: set the threshold for this sensitivity on validation.")
    ] = None,
    assignments: Annotated[
        list[str] | None, _option("Set any key of the job file.", "--set", metavar="KEY=VALUE")
    ] = None,
) -> None:
    from raysod.config.jobs import AnyJob
    from raysod.config.loading import job_named_in, load_job
    from raysod.pipelines.catalogue import job_class

    flags = {
        key.replace("_", "-"): value
        for key, value in context.params.items()
        if key not in ("job", "file", "assignments", "address", "no_wait")
        and value not in (None, (), [])
    }
    checking = context.info_name == "check"
    if job and not file and Path(job).suffix.lower() in (".yaml", ".yml"):
        file = Path(job)
        job = job_named_in(file)
    elif checking and job and not file and job not in JOBS and ("://" in job or Path(job).exists()):
        job, flags = None, {"manifest": job} | flags
    if not job and not checking:
        raise InputError(f"name a job: {', '.join(JOBS)}")
    loaded = load_job(job_class(job) if job else AnyJob, file, flags, assignments or ())
    command = "check" if checking else "submit"
    if address is not None:
        raise typer.Exit(remote.send(loaded, address, command, wait=not no_wait))
    if no_wait:
        raise InputError("--no-wait leaves a job running on a cluster; give --address too")
    _carry_out(loaded, command)


def _carry_out(job: Job, command: str) -> None:
    from raysod.cli import printing
    from raysod.pipelines.catalogue import run_job

    if command == "check":
        from raysod.pipelines.check import check

        checked = check(job)
        printing.show_check(checked)
        if checked.problems:
            raise InputError(*checked.problems)
        raise typer.Exit(SLIDES_LEFT_OUT if checked.left_out else 0)
    result = run_job(job)
    printing.show_result(result)
    raise typer.Exit(SLIDES_LEFT_OUT if result.left_out else 0)


app.command("submit", help="Run a job. The same command again resumes it.")(job_command)
app.command(
    "check", help="List all problems and describe the cohort; run nothing. JOB is optional."
)(job_command)


for _command in (remote.status, remote.logs, remote.stop):
    app.command()(_command)


@app.command(hidden=True)
def unpack() -> None:
    """On a cluster: carry out the order that came with the job."""
    from raysod.config.jobs import AnyJob
    from raysod.config.loading import load_job
    from raysod.pipelines import parcel
    from raysod.pipelines.catalogue import job_class
    from raysod.pipelines.sight import check_inputs

    order = parcel.order()
    kind = AnyJob if order["job"] == AnyJob.kind else job_class(order["job"])
    job = load_job(kind, settings=order["settings"])
    check_inputs(job)
    _carry_out(job, order["command"])


@app.command("manifest")
def write_public_manifest(
    dataset: Dataset,
    folder: Annotated[Path, typer.Argument(help="The data set, as it is distributed.")],
    out: Annotated[Path, typer.Option(help="The manifest to write.")] = Path("manifest.csv"),
    overwrite: Annotated[bool, _option("Replace it if it exists.", "--overwrite")] = False,
) -> None:
    """Write the manifest of a public data set."""
    from raysod.cohort.public import camelyon16_rows, tcga_nsclc_rows, write_manifest

    if out.exists() and not overwrite:
        raise InputError(f"{out} exists; give another --out, or --overwrite")
    if dataset == Dataset.camelyon16:
        rows = camelyon16_rows(folder, unpack_to=out.absolute().parent / "annotations")
    else:
        rows = tcga_nsclc_rows(folder)
    write_manifest(rows, out)
    print(f"Wrote {len(rows)} slides to {out}")


@app.command("export")
def export_features(
    features: Annotated[str, typer.Argument(help="One encoder's folder, as run/embeddings/clip.")],
    out: Annotated[str, typer.Option(help="The folder to write to.", metavar="PATH")],
    overwrite: Annotated[bool, _option("Replace files that exist.", "--overwrite")] = False,
) -> None:
    """Write stored embeddings as TRIDENT-style HDF5, one file a slide."""
    from raysod.storage.paths import as_path
    from raysod.store.export import export_trident

    count = export_trident(as_path(features), as_path(out), overwrite=overwrite)
    print(f"Wrote {count} slides to {out}")


@app.command("delete-embeddings")
def delete_stored_embeddings(
    store: Annotated[str, typer.Option(help="The store, as run/embeddings.", metavar="PATH")],
    encoder: Annotated[str, typer.Option(help="The encoder's alias there.", metavar="NAME")],
    slide: Annotated[
        list[str] | None, _option("Only this slide; repeatable.", metavar="ID")
    ] = None,
) -> None:
    """Delete one encoder's embeddings from a store, for every cohort in it."""
    from raysod.storage.paths import as_path
    from raysod.store.deletion import delete_from_store

    count = delete_from_store(as_path(store), encoder, slide or None)
    print(f"Deleted the '{encoder}' embeddings of {count:,} slide{'s' * (count != 1)} from {store}")


def main(arguments: list[str] | None = None) -> None:
    # Either request to end stops Ray in order. A script's `&` would leave the first one ignored.
    for request in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments)
    except (RaysodError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            print("Finished work is kept. Make room, and run the same command.", file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
