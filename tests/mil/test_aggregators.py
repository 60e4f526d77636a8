import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from raysod.config.mil import AGGREGATOR_NAMES
from raysod.errors import InputError
from raysod.mil import fit
from raysod.mil.aggregators import transmil
from raysod.mil.network import AGGREGATORS, Network
from tests.mil.builders import QUICK, witness_bags

SLIDE_AGGREGATORS = ["abmil", "gated-abmil", "dsmil", "transmil", "dtfd"]
ORDER_FREE = [name for name in AGGREGATOR_NAMES if name not in ("transmil", "dtfd")]


def network(aggregator, classes=2, **changes):
    torch.manual_seed(0)
    settings = QUICK.changed(aggregator=aggregator, **changes).resolved("table")
    return Network(settings, (8,), classes).eval()


def test_every_name_has_an_aggregator():
    assert tuple(AGGREGATORS) == AGGREGATOR_NAMES


@pytest.mark.parametrize("csc", [False, True])
@pytest.mark.parametrize("name", AGGREGATOR_NAMES)
def test_the_contract_holds_down_to_one_instance(name, csc):
    for classes in (2, 3):
        net = network(name, classes, csc=csc)
        for count, mixed in ((1, False), (2, False), (37, False), (37, True)):
            with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                output = net.train()(torch.randn(count, 8))
                scores = output.scores()
            probabilities = net.aggregator.probabilities(output.logits.float())
            assert probabilities.shape == (classes,)
            assert probabilities.sum().item() == pytest.approx(1)
            assert scores.shape in ((count, 1), (count, classes))
            assert (scores >= 0).all()
            net.aggregator.loss(output.logits.float(), classes - 1).backward()
        assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("csc", [False, True])
@pytest.mark.parametrize("name", ORDER_FREE)
def test_shuffling_a_bag_changes_nothing(name, csc):
    net = network(name, 3, csc=csc).double()
    bag, order = torch.randn(23, 8).double(), torch.randperm(23)
    plain, shuffled = net(bag), net(bag[order])
    torch.testing.assert_close(plain.logits, shuffled.logits)
    torch.testing.assert_close(plain.scores()[order], shuffled.scores())


@pytest.mark.parametrize("name", AGGREGATOR_NAMES)
def test_gradients_match_finite_differences(name):
    aggregator = network(name).aggregator.double()
    # DTFD's second tier is cut off from the instances on purpose.
    rows = slice(1, None) if name == "dtfd" else slice(None)
    instances = torch.randn(20, 32).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: aggregator(x).logits[rows], instances, fast_mode=True)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", AGGREGATOR_NAMES)
def test_it_learns_to_find_a_witness(name, classes):
    settings = QUICK.changed(aggregator=name, epochs=6, learning_rate=1e-3, noise=0.5)
    if name == "transmil":
        settings = settings.changed(epochs=1, learning_rate=2e-4)
    if name == "dtfd":
        settings = settings.changed(learning_rate=1e-2)
    model = fit(settings, witness_bags(120, classes))
    test = witness_bags(30, classes, seed=1)
    predictions = [model.predict(bag) for bag in test]
    assert np.mean([p.probabilities.argmax() for p in predictions] == test.labels) >= 0.8
    found = [p.scores.argmax() == 0 for p, c in zip(predictions, test.labels, strict=True) if c]
    # The class token can learn of the witness in the first layer, which the scores do not show.
    assert np.mean(found) >= 0.6 or name == "transmil"


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("name", SLIDE_AGGREGATORS)
def test_work_and_memory_are_linear_in_bag_size(name):
    # Fake tensors have shapes and no values, so a million tiles cost nothing.
    with FakeTensorMode():
        net = network(name)
        assert net.flops(1_000_000) <= 10.01 * net.flops(100_000)
        with LargestTensor() as largest:
            net(torch.empty(1_000_000, 8)).scores()
    assert largest.size <= 520 * 1_000_000


@pytest.mark.parametrize("name", ["gnn-mil", "nlmil"])
def test_quadratic_aggregators_refuse_a_large_bag(name):
    with pytest.raises(InputError, match=r"10,001 instances.*at most 10,000; use gated-abmil"):
        network(name)(torch.zeros(10_001, 8))


def test_counts_agree_with_the_arithmetic():
    net = network("gated-abmil")
    assert net.parameter_count() == (8 * 32 + 32) + 2 * (32 * 16 + 16) + 16 + 33
    assert net.flops(10) == 2 * (10 * (8 * 32 + 2 * 32 * 16 + 16 + 32) + 32)


def test_dsmil_equals_the_form_with_every_query():
    dsmil, x = network("dsmil", 3).aggregator, torch.randn(15, 32)
    top, index = dsmil.scorer(x).max(0)
    weights = (dsmil.query(x) @ dsmil.query(x)[index].T / 4).softmax(0)
    expected = torch.stack([dsmil.head((weights.T @ x).flatten()), top])
    torch.testing.assert_close(dsmil(x).logits, expected)
    torch.testing.assert_close(dsmil(x).scores(), weights)


def test_dtfd_sends_one_instance_a_pseudo_bag_and_keeps_the_tiers_apart():
    net, seen = network("dtfd"), []
    net.aggregator.second.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    bag = torch.randn(50, 8)
    logits = net(bag).logits
    assert seen[0].shape == (4, 32)
    assert torch.equal(logits, net(bag).logits)
    logits[0].sum().backward()
    for name, parameter in net.named_parameters():
        assert (parameter.grad is not None and bool(parameter.grad.any())) == ("second" in name)


def test_nystrom_attention_equals_its_three_explicit_factors():
    torch.manual_seed(0)
    layer, tokens = transmil.NystromLayer().double(), torch.randn(64, 512).double()
    q, k, v = (
        part(layer.norm(tokens)).view(64, 8, 64).transpose(0, 1)
        for part in (layer.query, layer.key, layer.value)
    )
    q_marks, k_marks = (part.reshape(8, 4, 16, 64).mean(2) for part in (q, k))
    a, b, c = (
        (x @ y.mT / 8).softmax(2) for x, y in ((q, k_marks), (q_marks, k_marks), (q_marks, k))
    )
    attention = a @ transmil.pseudo_inverse(b) @ c
    expected = tokens + layer.out((attention @ v).transpose(0, 1).flatten(1))
    torch.testing.assert_close(layer(tokens), expected)
    torch.testing.assert_close(layer(tokens, rows=1), expected[:1])
    torch.testing.assert_close(layer.first_row(tokens), attention[:, 0].mean(0))
    torch.testing.assert_close(transmil.pseudo_inverse(b, 40), torch.linalg.pinv(b))


@pytest.mark.parametrize("side", [1, 3, 9])
def test_the_position_encoder_equals_three_convolutions(side):
    encoder = transmil.PositionEncoder().double()
    tiles = torch.randn(side * side, 512).double().requires_grad_()
    square = tiles.T.reshape(1, 512, side, side)
    expected = square + sum(
        F.conv2d(square, conv.weight, conv.bias, padding="same", groups=512)
        for conv in encoder.children()
    )
    results = encoder(tiles, side), expected.view(512, -1).T
    torch.testing.assert_close(*results)
    inputs = [tiles, *encoder.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), inputs) for r in results))
