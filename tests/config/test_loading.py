import unicodedata
from pathlib import Path

import pytest

from raysod.config.jobs import EmbedJob, GridSearchJob
from raysod.config.loading import load_job
from raysod.errors import InputError

CLEAN = """\
job: grid-search
manifest: data/cohort.csv
positive: no
encoders: [clip, ours=./weights]
tiling:
  mpp: 1.94
grid: {k: [10, 20], r: 1, pseudocount: 1e-6}
"""


def load(tmp_path, text, *arguments, encoding="utf-8"):
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    return load_job(GridSearchJob, tmp_path / "job.yaml", *arguments)


def test_values_are_typed_by_their_key_and_paths_are_relative_to_the_file(tmp_path):
    job = load(tmp_path, CLEAN)
    assert (job.manifest, job.out) == (tmp_path / "data/cohort.csv", Path.cwd() / "raysod-out")
    assert (job.positive, job.tiling.mpp, job.tiling.tile_px) == ("no", 1.94, 224)
    assert (job.grid.k, job.grid.r, job.grid.pseudocount) == ((10, 20), (1,), 1e-6)
    assert job.encoders[1].folder == tmp_path / "weights"


def test_flags_override_the_file_and_assignments_override_flags(tmp_path):
    flags = {"tile-px": 96, "seed": 3, "encoder": ["resnet18"]}
    job = load(tmp_path, CLEAN, flags, ["seed=4", "grid.k=[5, 5, 6]", "positive=010"])
    assert (job.tiling.tile_px, job.tiling.mpp, job.seed) == (96, 1.94, 4)
    assert (job.grid.k, job.positive, len(job.encoders)) == ((5, 6), "010", 1)


def test_a_models_own_arguments_keep_their_yaml_types(tmp_path):
    text = "manifest: m\nencoders:\n- source: timm:vit\n  arguments: {depth: 2, fast: true}"
    assert load(tmp_path, text).encoders[0].arguments == {"depth": 2, "fast": True}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "utf-16-be"),
        (CLEAN.replace("data/", "data\\") + "\n\n# a note\nannotations:\n", "utf-8"),
    ],
)
def test_a_file_saved_another_way_gives_the_same_job(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding=encoding) == load(tmp_path, CLEAN)


@pytest.mark.parametrize("name", ["Zürich-é", "Ọ̀yọ́", "서울", "दिल्ली"])
def test_a_name_with_decomposed_accents_is_the_composed_name(name):
    job = load_job(EmbedJob, flags={"name": unicodedata.normalize("NFD", name)})
    assert job.folder.name == unicodedata.normalize("NFC", name)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("manifset: m", "unknown key 'manifset'; did you mean 'manifest'"),
        ("grid: {alhpa: 1}", "grid: unknown key 'alhpa'; did you mean 'alpha'"),
        ("precision: fp23", "precision: unknown value 'fp23'; did you mean 'fp32'"),
        ("tiling:\n  mpp: 0,5", "tiling.mpp: input should be a valid number.*'0,5'"),
        ("grid: {k: [1]}\nseed: -1", "2 problems"),
        ("seed: 1\nseed: 2", "line 2: 'seed' stands twice"),
        ("grid:\n\tk: 3", "line 2"),
        ("encoders: [clip, CLIP]", "two encoders are called 'clip'"),
        ("job: embed", "is for the job 'embed'"),
        ("slide,label\na.svs,1", "a manifest goes after --manifest"),
        ("seed: 1", "names no data"),
        ("[" * 5000, "nested too deeply"),
        ("#" * 2**21, "at most"),
        (BOMB, "more than 100,000 values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path, text)
    assert "job.yaml" in str(error.value)


def test_with_no_file_and_no_manifest_a_job_is_the_demo():
    assert load_job(EmbedJob).is_demo
