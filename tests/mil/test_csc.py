import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso
from torch.nn import functional as F

from raysod.mil.csc import DivergedError, SparseCoder


def coder_and_signals(width=32, atoms=3, layers=4, tied=False, count=5, seed=0):
    torch.manual_seed(seed)
    coder = SparseCoder(width, atoms, layers, tied).double()
    return coder, torch.randn(count, width, dtype=torch.float64)


def by_convolutions(coder, signals):
    """The iteration as it is written on paper, with real convolutions and torch's own autograd."""
    x = signals.view(len(signals), -1, 4, 4)
    decoder = coder.encoder if coder.decoder is None else coder.decoder

    def encode(signal):
        return F.conv2d(signal, coder.encoder, padding=1)

    def decode(code):
        return F.conv_transpose2d(code, decoder, padding=1)

    share = 0.1 + 0.4 * coder.sparsity(signals).mean().sigmoid()
    penalty = share * encode(x).abs().amax((1, 2, 3)).mean()
    y = z = torch.zeros_like(encode(x))
    t = 1
    for step in coder.log_steps.exp():
        while True:
            moved = y + step * encode(x - decode(y))
            new = moved.sign() * (moved.abs() - step * penalty).relu()
            if step * decode(new - y).square().sum() <= (new - y).square().sum():
                break
            step = step / 2
        following = (1 + (1 + 4 * t * t) ** 0.5) / 2
        y, z, t = new + (t - 1) / following * (new - z), new, following
    return z.flatten(1)


@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 7), st.booleans(), st.integers(1, 6))
def test_values_and_gradients_match_real_convolutions(channels, atoms, layers, tied, count):
    coder, signals = coder_and_signals(16 * channels, atoms, layers, tied, count)
    for parameter in coder.parameters():
        parameter.data += torch.randn_like(parameter) * (1 if parameter.ndim == 1 else 0.02)
    inputs = [signals.requires_grad_(), *coder.parameters()]
    ours, theirs = coder(signals), by_convolutions(coder, signals)
    torch.testing.assert_close(ours, theirs)
    direction = torch.randn_like(ours)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, direction),
        torch.autograd.grad(theirs, inputs, direction, materialize_grads=True),
    )


@pytest.mark.parametrize("tied", [False, True])
def test_gradcheck(tied):
    coder, signals = coder_and_signals(width=16, atoms=2, tied=tied, count=2)
    coder.log_steps.data += torch.tensor([0.1, 2.5, -0.2, 0.9])
    names = [name for name, value in coder.named_parameters() if value.numel() < 100]

    def code(signals, *values):
        return torch.func.functional_call(coder, dict(zip(names, values, strict=True)), signals)

    inputs = (signals.requires_grad_(), *map(coder.get_parameter, names))
    assert torch.autograd.gradcheck(code, inputs)


@pytest.mark.parametrize("log_step", [0, 3])
def test_many_layers_reach_the_lasso_optimum(log_step):
    coder, signals = coder_and_signals(width=64, atoms=16, layers=600, count=3)
    coder.log_steps.data += log_step
    with torch.no_grad():
        coding = coder.solve(signals)
        units = torch.eye(256, dtype=torch.float64).view(-1, 16, 4, 4)
        dictionary = F.conv_transpose2d(units, coder.decoder, padding=1).flatten(1).numpy()
    solver = Lasso(coding.penalty / 64, fit_intercept=False, tol=1e-10, max_iter=100_000)
    best = solver.fit(dictionary.T, signals.numpy().T).coef_

    def objective(code):
        misfit = np.square(signals.numpy() - code @ dictionary).sum()
        return misfit / 2 + coding.penalty * np.abs(code).sum()

    assert objective(coding.code.numpy()) == pytest.approx(objective(best), rel=1e-6)


def test_filters_start_equal_with_operator_norm_one():
    encode, decode = coder_and_signals()[0].matrices()
    assert torch.equal(encode, decode)
    assert torch.linalg.svdvals(encode)[0].item() == pytest.approx(1, abs=1e-5)


def test_backtracking_halves_only_a_step_that_is_too_long():
    coder, signals = coder_and_signals()
    coder.log_steps.data = torch.tensor([0.9, 64, 0.5, 64]).double().log()
    steps = coder.solve(signals).steps
    assert steps[0::2] == pytest.approx([0.9, 0.5])
    assert all(1 <= step <= 16 and np.log2(step) == pytest.approx(round(np.log2(step)))
               for step in steps[1::2])  # fmt: skip


@pytest.mark.parametrize(("bias", "share"), [(-100, 0.1), (100, 0.5)])
def test_the_penalty_stays_between_its_bounds(bias, share):
    coder, signals = coder_and_signals()
    coder.sparsity[-1].bias.data.fill_(bias)
    peak = (signals @ coder.matrices()[0].T).abs().amax(1).mean().item()
    coding = coder.solve(signals)
    assert coding.penalty == pytest.approx(share * peak)
    assert (coding.code == 0).float().mean() > share


def test_a_bag_of_zeros_has_a_zero_code_and_finite_gradients():
    coder, signals = coder_and_signals()
    code = coder(signals * 0)
    code.sum().backward()
    assert not code.any()
    assert all(parameter.grad.isfinite().all() for parameter in coder.parameters())


def test_bfloat16_follows_float32():
    coder, signals = coder_and_signals(width=128, atoms=16, layers=6, count=200)
    coder, signals = coder.float(), signals.float()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = coder(signals)
    assert mixed.dtype == torch.bfloat16
    gradients = [
        torch.autograd.grad(code.float().square().sum(), [coder.encoder, coder.log_steps])
        for code in (mixed, coder(signals))
    ]
    for low, high in zip(*gradients, strict=True):
        assert F.cosine_similarity(low.flatten(), high.flatten(), dim=0) > 0.99


def test_overflow_is_reported_as_divergence():
    coder, signals = coder_and_signals()
    with pytest.raises(DivergedError):
        coder(signals * torch.nan)
