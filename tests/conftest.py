import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from raysod.slides.synthetic import write_cohort
from tests.pipelines.cohorts import write_feature_cohort
from tests.processes.forking import run_fork_server
from tests.processes.sockets import start_audited

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """xdist's workers inherit the environment, so they all share the controller's server."""
    if sys.platform == "linux" and not hasattr(config, "workerinput"):
        stack = ExitStack()
        stack.enter_context(run_fork_server())
        config.add_cleanup(stack.close)


@pytest.fixture(scope="session")
def shared():
    """The folder of real public data; tests that need it are skipped where it is absent."""
    folder = Path(os.environ.get("RAYSOD_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"no public test data at {folder}; set RAYSOD_SHARED")
    return folder.resolve()


@pytest.fixture(scope="session")
def gpu():
    """The device "cuda"; tests that need it are skipped where there is none."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def s3_server():
    from tests.storage.server import serving

    with serving() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """A local server with the bucket `lab`, to which `s3://` addresses lead."""
    for name, value in (s3_server.environment | {"RAYSOD_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    s3_server.requests.clear()
    yield s3_server
    s3_server.failing, s3_server.before = 0, lambda request: None


@pytest.fixture(scope="session")
def ray_session(tmp_path_factory):
    """One Ray for all the tests that call jobs from Python. Yields the audit of its sockets."""
    from raysod.pipelines.local_ray import local_ray

    with start_audited(local_ray(cpus=2), tmp_path_factory.mktemp("audit") / "log") as audit:
        yield audit


@pytest.fixture(autouse=True)
def audit_sockets(request):
    """Fail a test whose job listens on, or connects to, any address but loopback."""
    audit = "ray_session" in request.fixturenames and request.getfixturevalue("ray_session")
    yield
    assert not audit or audit.collect_violations() == []


@pytest.fixture
def in_process(ray_session):
    """For tests that are about data and outputs. It lists the encoders that it was asked for."""
    from tests.pipelines.training import in_this_process

    with in_this_process() as assignments:
        yield assignments


@pytest.fixture(scope="module")
def short_localize():
    """Gives localize a twentieth of its training steps, for modules that do not test accuracy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raysod.localize.learning._STEPS", 10)
        patch.setattr("raysod.localize.learning._LAST_STEPS", 30)
        yield


@pytest.fixture(scope="session")
def tiny_slides(tmp_path_factory):
    """The manifest of 12 small synthetic slides, for tiles of 64 px at 0.5 µm/px. Read only."""
    return write_cohort(tmp_path_factory.mktemp("slides"), slides=12, tiles=30, tile_px=64)


@pytest.fixture(scope="session")
def tiny_features(tmp_path_factory):
    """The manifest of 24 TRIDENT-style feature files, with annotations. Read only."""
    return write_feature_cohort(tmp_path_factory.mktemp("features"))
