"""What is sent to a cluster, and what is refused, against a stand-in for the Jobs API."""

import http.server
import io
import json
import threading
import zipfile
from contextlib import contextmanager

import pytest

import raysod
from raysod.config.jobs import EmbedJob
from raysod.config.loading import job_named_in, load_job
from raysod.errors import InputError
from raysod.pipelines import parcel
from raysod.pipelines.catalogue import job_class
from raysod.pipelines.cluster import Cluster
from tests.cluster.nodes import ROOT, free_port

# Ray's client takes its token from the session's Ray.
pytestmark = pytest.mark.usefixtures("ray_session")


@contextmanager
def jobs_api(host="127.0.0.1", version="2.61.0"):
    """Yields its address, and the files that it is sent, but for raysod's code."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            if self.path != "/api/version":
                return self.send_error(404)
            return self.answer({"version": "4", "ray_version": version})

        def do_PUT(self):
            sent = zipfile.ZipFile(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))))
            files.update((n, sent.read(n)) for n in sent.namelist() if n.startswith("raysod_"))
            self.answer({})

        def do_POST(self):
            files["request"] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer({"job_id": "job", "submission_id": "job"})

    with http.server.HTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{host}:{server.server_port}", files
        finally:
            server.shutdown()


@pytest.mark.parametrize(("host", "sent"), [("127.0.0.1", True), ("127.0.0.2", False)])
def test_secrets_cross_no_plain_connection_to_another_machine(host, sent, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    said = []
    with jobs_api(host) as (address, files):
        Cluster(address).submit(EmbedJob(), said.append)
    holders = [name for name, content in files.items() if b"hf_secret" in content]
    assert holders == ["raysod_parcel/credentials.json"] * sent
    assert any("HF_TOKEN" in line for line in said) != sent


def test_every_job_file_arrives_as_it_was_resolved():
    with jobs_api() as (address, files):
        cluster = Cluster(address)
        for path in sorted(ROOT.glob("jobs/*.yaml")):
            kind = job_class(job_named_in(path))
            data = {} if "benchmark:" in path.read_text() else {"manifest": "s3://lab/cohort.csv"}
            cluster.submit(job := load_job(kind, path, data), print)
            arrived = json.loads(files["raysod_parcel/order.json"])["settings"]
            assert load_job(kind, settings=arrived).model_dump() == job.model_dump(), path


def test_an_address_where_nothing_answers_and_an_old_ray_are_refused():
    with pytest.raises(InputError, match="nothing answers"):
        raysod.submit("embed", address=f"127.0.0.1:{free_port()}")
    old = pytest.raises(InputError, match=r"runs Ray 2\.40\.0, and raysod needs")
    with jobs_api(version="2.40.0") as (address, _), old:
        raysod.submit("embed", address=address)


def test_packages_that_the_cluster_lacks_are_named(monkeypatch):
    assert list(parcel.unmet_requirements()) == []
    needs = ["numpy<1", "not-a-package>=2", "scipy", "nor-this; extra == 'dev'"]
    monkeypatch.setattr(parcel.metadata, "requires", lambda name: needs)
    old, missing = parcel.unmet_requirements()
    assert (
        "numpy<1; the cluster has 2." in old and "not-a-package>=2; the cluster has none" in missing
    )
