"""The installed command, in a process of its own, with a Ray of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import openslide
import pandas as pd
import psutil
import pytest

from raysod.devices import supports
from tests.pipelines.cohorts import read_rows, write_rows
from tests.processes.forking import list_descendants
from tests.processes.site.fork_server import DIRECTORY_VARIABLE
from tests.processes.sockets import LOOPBACK, get_audit_environment

COLOURS = ("--encoder", "tests.pipelines.factories:colours", "--tile-px", "64")
WITHOUT_FORK_SERVER = {DIRECTORY_VARIABLE: ""}


def start(*words, **environment):
    command = [sys.executable, "-m", "raysod", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(command, env=os.environ | environment, **pipes)


def finish(process):
    out, err = process.communicate(timeout=600)
    return process.returncode, out, err


def family_of(process, until):
    """Every process that it starts, and every address on which they listen."""
    family, listening = set(), set()
    while process.poll() is None and not until():
        with suppress(psutil.NoSuchProcess):
            family |= set(list_descendants(process))
        for member in family:
            with suppress(psutil.Error):
                listening |= {c.laddr.ip for c in member.net_connections() if c.status == "LISTEN"}
        time.sleep(0.5)
    return family, listening


def survivors(family):
    alive = []
    for member in family:
        with suppress(psutil.NoSuchProcess):
            alive += [member] * (member.is_running() and member.status() != psutil.STATUS_ZOMBIE)
    return alive


def test_a_run_on_one_core_talks_to_nobody_and_leaves_nothing_behind(tiny_slides, tmp_path):
    (tmp_path / "broken.svs").write_text("not a slide")
    (tmp_path / "home").mkdir()
    rows = [*read_rows(tiny_slides), {"slide": "broken.svs", "label": "tumor", "split": "train"}]
    write_rows(tmp_path / "m.csv", rows)
    (tmp_path / "job.yaml").write_text(
        "manifest: m.csv\nout: out\ncpus: 1\ngrid: {k: 5, r: [0, 1]}"
    )
    process = start(
        *("submit", "grid-search", tmp_path / "job.yaml", *COLOURS),
        **get_audit_environment(tmp_path / "watched"),
        HOME=str(tmp_path / "home"),
        RAY_USAGE_STATS_ENABLED="1",
        **WITHOUT_FORK_SERVER,
    )
    family, listening = family_of(process, until=lambda: False)
    status, out, err = finish(process)

    assert status == 3, err
    summary = json.loads((tmp_path / "out" / "grid-search" / "summary.json").read_text())
    assert [slide["slide_id"] for slide in summary["left_out"]] == ["broken"]
    assert "broken.svs" in out and "best of 26 configurations" in out
    assert all(re.fullmatch(r"[\w ]+: [\d,]+/[\d,]+ \w+, .*", line) for line in err.splitlines()), (
        err
    )
    assert "Started a local Ray" in (tmp_path / "out" / "grid-search" / "ray.log").read_text()

    watched = (tmp_path / "watched").read_text().splitlines()
    # That module is the one which would ask the metadata service and report usage.
    assert any("--modules-to-load=UsageStatsHead" in line for line in watched)
    assert any(line.startswith("local") for line in watched)
    assert [line for line in watched if line.startswith("OUTSIDE")] == []
    assert listening and listening <= LOOPBACK
    assert len(family) > 3 and survivors(family) == []
    assert not (tmp_path / "home" / ".ray").exists()


def test_ctrl_c_stops_every_process(tiny_slides, tmp_path):
    (tmp_path / "hold").touch()
    held = {"source": "tests.pipelines.factories:watched", "arguments": {"folder": str(tmp_path)}}
    where = ("--manifest", tiny_slides, "--out", tmp_path / "out", "--tile-px", 64)
    process = start("submit", "embed", *where, f"--set=encoders={json.dumps([held])}")
    family, _ = family_of(process, until=lambda: any(tmp_path.glob("*.json")))
    assert process.poll() is None, finish(process)
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert (status, "Traceback" in err) == (130, False), err
    assert len(family) > 3 and survivors(family) == []


def test_clip_embeddings_equal_plain_open_clip_on_a_real_slide(shared, tmp_path):
    import open_clip
    import torch

    path, embeddings = shared / "data" / "slides" / "CMU-1-Small-Region.svs", {}
    # Without bf16, `auto` is fp32, and one run serves for both.
    for precision in ("fp32", "auto") if supports("bf16", "cpu") else ("auto",):
        where = ("--manifest", path, "--out", tmp_path / precision, "--set", "report=false")
        status, _, err = finish(start("submit", "embed", *where, "--precision", precision))
        assert status == 0, err
        tiles = pd.read_parquet(tmp_path / precision / "embeddings" / "clip")
        embeddings[precision] = torch.tensor(np.stack(tiles["embedding"]))
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    slide, corners = openslide.OpenSlide(path), zip(tiles["x"], tiles["y"], strict=True)
    batch = torch.stack([transform(slide.read_region(xy, 0, (224, 224))) for xy in corners])
    with torch.no_grad():
        expected = model.eval().encode_image(batch)
    cosines = [torch.cosine_similarity(found, expected) for found in embeddings.values()]
    exact, quick = cosines[0], cosines[-1]
    assert exact.min() >= 0.9999
    assert quick.mean() >= 0.999 and quick.min() >= 0.995


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("embed", "--set", "tilling.mpp=1"), "did you mean 'tiling'?"),
        (("embed", "--encoder", "clpi"), "did you mean 'clip'?"),
        (("embed", "--csc"), "embed does not take --csc"),
        (("embed", "missing.yaml"), "missing.yaml: No such file"),
        (("embed", "--name", "../up"), "cannot name a folder"),
        (("gridsearch",), "did you mean 'grid-search'?"),
    ],
)
def test_bad_usage_is_exit_status_2_with_the_cause(words, message):
    status, _, err = finish(start("submit", *words))
    assert (status, message in err, "Traceback" in err) == (2, True, False), err


def test_help_imports_nothing_heavy():
    status, out, imports = finish(
        start("submit", "--help", PYTHONPROFILEIMPORTTIME="1", **WITHOUT_FORK_SERVER)
    )
    assert status == 0 and "--manifest" in out
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported and not imported & {"ray", "torch", "numpy"}
