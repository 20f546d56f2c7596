"""The parameters of one optimizer may lie on several devices, as those of `ModelParallel(Ensemble)` do."""

import copy

import pytest
import torch

from abreast import Ensemble, optim

from helpers.members import mlp
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")

RATES = [0.1, 0.01, 0.03]
SETTINGS = [
    ("Adam", {}),
    ("AdamW", {"lr": RATES, "amsgrad": True}),
    ("Adam", {"lr": RATES, "eps": RATES, "weight_decay": RATES, "betas": [(0.9, 0.99), (0.0, 0.5), (0.5, 0.9)]}),
    ("SGD", {"lr": RATES, "momentum": [0.9, 0.0, 0.5], "dampening": 0.2, "weight_decay": RATES}),
]


def twins():
    """An ensemble on the CPU, and a copy whose parameters are on three devices."""
    plain = Ensemble(mlp(3, 5, 5, 1) for _ in range(3))
    moved = copy.deepcopy(plain)
    for parameter, device in zip(moved.parameters(), [*sim(2), "cpu"] * 2, strict=True):
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.detach().to(device)))
    return plain, moved


def loss(ensemble, factors):
    return sum((p.cpu().sin().flatten(1).sum(1) * torch.tensor(factors)).sum() for p in ensemble.parameters())


def on_cpu(ensemble):
    return [parameter.detach().cpu() for parameter in ensemble.parameters()]


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_clipping_stepping_freezing_and_resuming(name, settings):
    def train(ensemble):
        optimizer, norms = getattr(optim, name)(ensemble.parameters(), **settings), []
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2)
            loss(ensemble, [1.0, 2.0, 0.01]).backward()
            norms.append(optim.clip_grad_norm_(ensemble.parameters(), [0.5, 1.0, 9.0], error_if_nonfinite=True).cpu())
            optimizer.step()
            if step == 1:
                optimizer.freeze([1])
                saved, optimizer = optimizer.state_dict(), getattr(optim, name)(ensemble.parameters(), **settings)
                optimizer.load_state_dict(saved)
        return on_cpu(ensemble), norms

    plain, moved = twins()
    assert_same(train(moved), train(plain))


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
def test_a_member_that_overflows_under_a_grad_scaler(name, settings):
    def train(ensemble):
        optimizer = getattr(optim, name)(ensemble.parameters(), **settings)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            loss(ensemble, [4.0, factor, 4.0]).backward()
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.zeros(())  # As GradScaler sets them.
            optimizer.step()
        return on_cpu(ensemble)

    plain, moved = twins()
    assert_same(train(moved), train(plain))


def test_clipping_gradients_of_several_dtypes():
    stacks = [torch.ones(2, 8, device=sim(2)[0]).float(), torch.ones(2, 8, device=sim(2)[1])]
    for stack in stacks:
        stack.grad = torch.ones_like(stack)
    assert optim.clip_grad_norm_(stacks, 2.0).tolist() == pytest.approx([4, 4])
    assert [stack.grad[0, 0].item() for stack in stacks] == pytest.approx([0.5, 0.5])
