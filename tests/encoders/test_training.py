import json
import math
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as plain
from safetensors.torch import load
from scipy.ndimage import gaussian_filter

from raysod.cohort import Entry
from raysod.encoders import trained
from raysod.encoders.backbones.own import build
from raysod.encoders.baselines import probability_head
from raysod.encoders.card import IMAGENET_MEAN, IMAGENET_STD
from raysod.encoders.runner import Encoder
from raysod.encoders.training import augment, objectives
from raysod.encoders.training.trainer import Trainer
from raysod.errors import InputError, RaysodError
from tests.encoders.checkpoints import blobs, card_for, plain_input
from tests.encoders.cohorts import CLASSES, colour, small_plan, write_slides


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    return write_slides(tmp_path_factory.mktemp("slides"))


def images(count):
    return torch.tensor(blobs(count, side=32)).permute(0, 3, 1, 2).float()


def drawing(*values):
    return lambda count: torch.tensor(values, dtype=torch.float32).view(-1, count)


def flat_tiles(colours):
    return np.tile(np.array(colours, np.uint8)[:, None, None], (1, 32, 32, 1))


def train_into(root, source, plan):
    trainer = Trainer(plan)
    list(trainer.run())
    record = {
        "source": source,
        "recipe": plan.recipe,
        "settings": plan.settings.model_dump(),
        "classes": CLASSES,
        "slides": {"s0": {"patient": "p0", "fingerprint": "f0"}},
    }
    trained.save_trained(root / source, trainer.weights(), record)
    return card_for(source, root), trainer


def test_triplet_loss_equals_a_literal_loop():
    embeddings = torch.randn(3, 20, 5, generator=torch.Generator().manual_seed(0))
    expected = [
        max(0, math.dist(a, near) - math.dist(a, far) + 0.7)
        + 0.05 * sum(math.hypot(*each) for each in (a, near, far))
        for a, near, far in zip(*embeddings.tolist(), strict=True)
    ]
    assert objectives.triplet_loss(embeddings, 0.7, 0.05) == pytest.approx(np.mean(expected), 1e-5)


def test_contrastive_loss_equals_a_literal_loop():
    projections = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    views, expected = projections.flatten(0, 1), []
    for one in range(12):
        weight = [math.exp(torch.cosine_similarity(views[one], each, 0) / 0.3) for each in views]
        expected.append(-math.log(weight[(one + 6) % 12] / (sum(weight) - weight[one])))
    assert objectives.contrastive_loss(projections, 0.3) == pytest.approx(np.mean(expected), 1e-5)


def test_two_workers_contrastive_gradients_average_to_one_workers(monkeypatch):
    inputs, weight = torch.randn(2, 6, 5), torch.randn(5, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(objectives.contrastive_loss(inputs @ weight, 0.5), weight)

    def all_gather(parts, _):
        for part, share in zip(parts, inputs.chunk(2, dim=1), strict=True):
            part.copy_(share @ weight.detach())

    monkeypatch.setattr(objectives.dist, "is_initialized", lambda: True)
    monkeypatch.setattr(objectives.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(objectives.dist, "all_gather", all_gather)
    for rank, share in enumerate(inputs.chunk(2, dim=1)):
        monkeypatch.setattr(objectives.dist, "get_rank", lambda rank=rank: rank)
        objectives.contrastive_loss(objectives._from_all_workers(share @ weight), 0.5).backward()
    torch.testing.assert_close(weight.grad / 2, expected)


def test_reorienting_gives_each_of_the_eight_orientations():
    image = images(1)
    views = augment.reorient(image.expand(8, -1, -1, -1), drawing(*np.arange(8) / 8 + 0.01))
    expected = [each.rot90(turn, (2, 3)) for each in (image, image.flip(3)) for turn in range(4)]
    assert {each.numpy().tobytes() for each in views} == {e.numpy().tobytes() for e in expected}


def test_colour_crop_and_blur_equal_the_plain_ones():
    image = images(1)
    adjustments = [plain.adjust_brightness, plain.adjust_contrast, plain.adjust_saturation]
    for which, adjust in enumerate(adjustments):
        numbers = [1.0 if each == which else 0.5 for each in range(4)]
        found = augment.recolour(image, drawing(*numbers), strength=0.4)
        torch.testing.assert_close(found, 255 * adjust(image / 255, 1.4), atol=0.05, rtol=0)
    a_third_of_a_turn = augment.recolour(image, drawing(0.5, 0.5, 0.5, 1), strength=4 / 3)
    torch.testing.assert_close(a_third_of_a_turn, image.roll(1, 1), atol=0.01, rtol=0)
    top_right_quarter = augment.crop(image, drawing(1 / 16, 0.5, 1, 0))
    expected = plain.resized_crop(image, 0, 16, 16, 16, [32, 32], antialias=False)
    torch.testing.assert_close(top_right_quarter[..., :-1, 1:], expected[..., :-1, 1:])
    large = torch.tensor(blobs(1, side=224)).permute(0, 3, 1, 2).float()
    blurred = torch.tensor(gaussian_filter(large, (0, 0, 2, 2)))
    assert (augment.blur(large, drawing(1)) - blurred)[..., 9:-9, 9:-9].abs().max() < 0.01


@pytest.mark.parametrize("recipe", ["vit", "tile2vec", "simclr"])
def test_a_resumed_training_ends_with_the_same_weights(slides, tmp_path, recipe):
    plan = small_plan(recipe, slides, examples_per_epoch=16)
    whole, resumed = Trainer(plan), Trainer(plan)
    steps = whole.run()
    list(islice(steps, 1))
    whole.save(tmp_path / "state")
    list(steps)
    resumed.load(tmp_path / "state")
    assert len(list(resumed.run())) == 3
    assert resumed.weights() == whole.weights()
    assert resumed.losses == whole.losses
    assert len(whole.losses) == 2


def test_the_seed_decides_the_weights(slides):
    first, other = (Trainer(small_plan("vit", slides, seed)).weights() for seed in (0, 1))
    assert first != other


def test_divergence_is_an_error(slides, monkeypatch):
    monkeypatch.setattr(objectives.F, "cross_entropy", lambda logits, _: logits.sum() * torch.nan)
    with pytest.raises(RaysodError, match=r"lower training\.vit\.learning_rate"):
        list(Trainer(small_plan("vit", slides)).run())


def test_tile2vec_learns_where_a_tile_lies(slides, tmp_path):
    plan = small_plan("tile2vec", slides, epochs=3, examples_per_epoch=None, batch_size=12)
    card, trainer = train_into(tmp_path, "tile2vec", plan)
    assert trainer.losses[-1] < trainer.losses[0]
    outputs = Encoder(card).embed(flat_tiles([colour(6, tile) for tile in (0, 1, 35)]))
    anchor, near, far = outputs.pop("embedding")
    assert (anchor.shape, outputs, card.baselines) == ((8,), {}, ())
    assert np.linalg.norm(anchor - near) + 1 < np.linalg.norm(anchor - far)


def test_simclr_keeps_the_resnet_and_not_its_projector(slides, tmp_path):
    card, _ = train_into(tmp_path, "resnet18-simclr", small_plan("simclr", slides, epochs=1))
    assert Encoder(card).embed(blobs(2))["embedding"].shape == (2, 512)


@pytest.fixture(scope="module")
def vit(slides, tmp_path_factory):
    plan = small_plan("vit", slides, epochs=3, examples_per_epoch=None, learning_rate=3e-3)
    return train_into(tmp_path_factory.mktemp("trained"), "vit", plan)


def test_the_vit_learns_its_slides_labels(vit):
    card, _ = vit
    unseen = Encoder(card).embed(flat_tiles([colour(6, 7), colour(7, 7)]))["embedding"]
    head = pickle.loads(pickle.dumps(probability_head(card, ("", ""), "Tumor")))
    normal, tumour = head.probabilities(unseen)
    assert normal < 0.2 < 0.8 < tumour
    other_way = probability_head(card, ("", ""), "normal").probabilities(unseen)
    np.testing.assert_allclose(other_way, [1 - normal, 1 - tumour], atol=1e-6)
    with pytest.raises(InputError, match="without a class 'tumour'; did you mean 'tumor'"):
        probability_head(card, ("", ""), "tumour")


def test_the_vits_embedding_and_attention_equal_torchs_own_layers(vit):
    (card, trainer), tiles = vit, blobs(5, side=32)
    model = build("vit", card.config["settings"], 2).requires_grad_(False)
    model.load_state_dict(load(trainer.weights()))
    patches = model.patches(plain_input(tiles, 32, 0, IMAGENET_MEAN, IMAGENET_STD)).flatten(2).mT
    tokens = torch.cat([model.class_token.expand(5, 1, -1), patches], 1) + model.positions
    tokens, attention = model.first_norm(tokens), []
    for block in model.blocks:
        layer = torch.nn.MultiheadAttention(16, 2, batch_first=True)
        layer.in_proj_weight, layer.in_proj_bias = block.qkv.weight, block.qkv.bias
        layer.out_proj = block.merge
        mixed, weights = layer(*[block.norm1(tokens)] * 3)
        attention.append(weights[:, 0, 1:].mean(1))
        tokens = tokens + mixed
        tokens = tokens + block.contract(torch.nn.GELU()(block.expand(block.norm2(tokens))))
    found = Encoder(card).embed(tiles)
    np.testing.assert_allclose(found["embedding"], model.last_norm(tokens).mean(1), atol=1e-5)
    np.testing.assert_allclose(found["attention"], torch.stack(attention).mean(0), rtol=1e-5)
    assert len(set(found["attention"])) == 5


def test_a_trained_folder_is_a_source_and_is_checked(vit, tmp_path):
    card, trainer = vit
    assert card.seen.fingerprints == {"f0"}
    assert card.seen.includes(Entry("s1", patient="P0"), None)
    assert not card.seen.includes(Entry("s0"), "f1")
    record, folder = trained.read_record(card.location.folder), tmp_path / "copy"
    trained.save_trained(folder, trainer.weights(), record)
    assert (card_for(folder).identity, card_for(folder).seen) == (card.identity, card.seen)
    with pytest.raises(InputError, match="raysod submit train-encoder"):
        card_for("vit", tmp_path)
    with pytest.raises(InputError, match="holds a vit"):
        card_for("tile2vec", tmp_path, alias="copy")
    with pytest.raises(InputError, match="takes no input_px"):
        card_for(folder, input_px=64)
    (folder / trained.WEIGHTS).write_bytes(Trainer(trainer.plan).weights())
    with pytest.raises(InputError, match="is not the file"):
        card_for(folder)
    (folder / trained.RECORD).write_text(json.dumps(record | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        card_for(folder)
