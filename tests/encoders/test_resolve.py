import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from raysod.encoders.runner import Encoder
from raysod.encoders.sources import local_folder
from raysod.errors import InputError
from tests.encoders.checkpoints import card_for, save_like_plip, save_small_timm_vit

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub that serves the folder `remote` into an empty cache, or raises `fault`."""
    state = SimpleNamespace(remote=tmp_path / "remote", fault=None, calls=0)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def model_info(repository, **_):
        state.calls += 1
        files = state.remote.iterdir()
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=each.name) for each in files])

    def download(repository, name, **_):
        state.calls += 1
        if state.fault:
            raise state.fault
        root = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        for folder in ("refs", f"snapshots/{COMMIT}"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(COMMIT)
        return str(shutil.copy(state.remote / name, root / "snapshots" / COMMIT))

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_the_driver_needs_neither_torch_nor_a_network_once_weights_are_cached():
    expected = [card_for(name).identity for name in ("clip", "resnet18")]
    script = """
import json, socket, sys
socket.getaddrinfo = lambda *_, **__: sys.exit("it tried the network")
import raysod.encoders.baselines
from raysod.config.encoders import EncoderSpec
from raysod.encoders.resolve import resolve_encoder
cards = [resolve_encoder(EncoderSpec(source=name), None) for name in ("clip", "resnet18")]
assert not {"torch", "timm", "open_clip", "transformers"} & set(sys.modules)
print(json.dumps([card.identity for card in cards]))
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE)
    assert json.loads(output.stdout) == expected


def test_a_model_is_downloaded_once_and_a_partial_copy_is_completed(hub):
    save_like_plip(hub.remote)
    card = card_for("plip")
    hub.calls = 0
    assert card_for("plip") == card == pickle.loads(pickle.dumps(card))
    assert (hub.calls, card.baselines) == (0, ("probability",))
    for name in ("preprocessor_config.json", "vocab.json", "pytorch_model.bin"):
        (card.location.folder / name).unlink()
        assert card_for("plip") == card


def test_another_node_fetches_the_same_commit(hub, tmp_path):
    save_small_timm_vit(hub.remote)
    card = card_for("lab/model")
    shutil.rmtree(tmp_path / "cache")
    assert (local_folder(card.location) / "model.safetensors").is_file()
    elsewhere = replace(card.location, folder=tmp_path / "gone", repository=None)
    with pytest.raises(InputError, match="every node"):
        local_folder(elsewhere)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (errors.GatedRepoError, "gated: ask for access at https://huggingface.co/MahmoodLab/UNI"),
        (errors.RepositoryNotFoundError, "has no model MahmoodLab/UNI"),
        (errors.RevisionNotFoundError, "no such revision"),
        (None, "hf download MahmoodLab/UNI --local-dir"),
    ],
)
def test_a_model_that_cannot_be_had_says_what_to_do(hub, fault, advice):
    save_small_timm_vit(hub.remote)
    hub.fault = fault("no", response=MagicMock()) if fault else ConnectionError("no route")
    with pytest.raises(InputError, match=f"encoder 'uni': .*{advice}"):
        card_for("uni")


def test_naming_a_presets_repository_loads_it_as_the_preset(hub):
    save_small_timm_vit(hub.remote)
    assert card_for("paige-ai/Virchow2").identity == card_for("virchow2").identity
    assert card_for("virchow2", pooling="cls").pooling == "cls"


def test_identity_follows_content_and_settings_but_not_the_path(tmp_path):
    save_small_timm_vit(tmp_path / "a")
    identity = card_for(tmp_path / "a").identity
    assert json.loads(json.dumps(identity)) == identity
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert card_for(tmp_path / "b", alias="other").identity == identity
    changes = {"pooling": "mean", "input_px": 64, "mean": (0, 0, 0), "arguments": {"qk_norm": 1}}
    for key, value in changes.items():
        assert card_for(tmp_path / "b", **{key: value}).identity != identity
    weights = load_file(tmp_path / "a/model.safetensors")
    weights["norm.bias"][3] += 1e-3
    save_file(weights, tmp_path / "b/model.safetensors")
    assert card_for(tmp_path / "b").fingerprint != identity["weights"]


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    save_like_plip(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemError('it ran')")
    with pytest.raises(InputError, match="trust_remote_code: true"):
        card_for(tmp_path)
    trusted = card_for(tmp_path, trust_remote_code=True)
    (tmp_path / "own.py").write_text("")
    assert card_for(tmp_path, trust_remote_code=True).identity != trusted.identity


def test_unusable_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        card_for(tmp_path / "absent")
    with pytest.raises(InputError, match=r"has no config\.json"):
        card_for(tmp_path)
    for text, message in [("{", "not valid JSON"), ("[]", "JSON object"), ("{}", "module:factory")]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(InputError, match=message):
            card_for(tmp_path)


def test_normalisation_is_never_guessed(tmp_path):
    save_like_plip(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32, "resample": 3}')
    with pytest.raises(InputError, match="do not give mean, std"):
        card_for(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="set all of"):
        card_for(tmp_path)
    given = {"input_px": 32, "interpolation": "bicubic", "mean": (0, 0, 0), "std": (1, 1, 1)}
    Encoder(card_for(tmp_path, **given))


def test_a_name_that_is_also_a_folder_is_ambiguous(tmp_path, monkeypatch):
    (tmp_path / "models/mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"write \./models/mine or hf:models/mine"):
        card_for("models/mine")


def test_library_names_are_looked_up_and_mistakes_suggest_one():
    assert card_for("timm:resnet18").fingerprint == card_for("resnet18").fingerprint
    # These weights were trained with QuickGELU, whatever the architecture's name says.
    assert card_for("open_clip:ViT-B-32/openai").config == card_for("clip").config
    with pytest.raises(InputError, match="did you mean 'timm:resnet18'"):
        card_for("timm:resnt18")
    with pytest.raises(InputError, match="did you mean 'open_clip:ViT-B-32/openai'"):
        card_for("open_clip:ViT-B-32/opeani")
