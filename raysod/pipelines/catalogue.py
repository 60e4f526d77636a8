"""The jobs by name. Each is imported only when it is asked for."""

from pkgutil import resolve_name

from raysod.config.base import suggestion
from raysod.config.jobs import Job
from raysod.errors import InputError
from raysod.pipelines.result import Result

_JOBS = {
    "embed": ("jobs:EmbedJob", "embed:embed"),
    "grid-search": ("jobs:GridSearchJob", "grid_search:grid_search"),
    "train-encoder": ("jobs:TrainEncoderJob", "train_encoder:train_encoder"),
    "train-mil": ("mil_jobs:TrainMilJob", "train_mil:train_mil"),
    "tune-mil": ("mil_jobs:TuneMilJob", "tune_mil:tune_mil"),
    "localize": ("jobs:LocalizeJob", "localize:localize"),
    "predict": ("jobs:PredictJob", "predict:predict"),
}


def job_class(kind: str) -> type[Job]:
    if kind not in _JOBS:
        raise InputError(f"unknown job '{kind}'; {suggestion(kind, _JOBS)}")
    return resolve_name(f"raysod.config.{_JOBS[kind][0]}")


def run_job(job: Job) -> Result:
    return resolve_name(f"raysod.pipelines.{_JOBS[job.kind][1]}")(job)
