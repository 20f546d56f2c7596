"""A fused call may use the last call's states again. Whatever has changed between the two must take effect."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast import Ensemble
from abreast._members.members import Members

from helpers.members import loop
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
N = 3


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.register_buffer("shift", torch.randn(4))
        self.scale = 1

    def forward(self, x):
        x = self.norm(self.first(x)) * getattr(self, "scale", 3) + self.shift
        return self.last(x) * getattr(self.last.weight, "gain", 1) * self.last.weight.requires_grad

    def ones(self):
        return torch.ones(2, dtype=self.shift.dtype) * self.scale * self.shift.numel()

    def count(self):
        self.scale += 1
        return self.shift * self.scale

    def mark(self):
        self.last.weight.gain = 5
        return self.shift

    def recompute(self, x):
        return checkpoint(self.forward, x, use_reentrant=False)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def rename(model):
    vars(model)["other"] = vars(model).pop("scale")


def swap(model):
    new = nn.Parameter(model.last.bias.detach() + 1)
    torch.utils.swap_tensors(model.last.bias, new)


EDITS = {
    "nothing": lambda model: None,
    "eval": lambda model: model.eval(),
    "attribute": lambda model: setattr(model, "scale", 2.5),
    "deleted": lambda model: delattr(model, "scale"),
    "renamed": rename,
    "buffer": lambda model: setattr(model, "shift", model.shift * 2),
    "parameter": lambda model: setattr(model.last, "bias", nn.Parameter(model.last.bias.detach() * 2)),
    "no bias": lambda model: setattr(model.last, "bias", None),
    "data": lambda model: setattr(model.first.weight, "data", model.first.weight.data * 2),
    "swapped": swap,
    "frozen": lambda model: model.last.requires_grad_(False),
    "mark": lambda model: setattr(model.last.weight, "gain", 7),
    "child": lambda model: setattr(model, "norm", nn.Tanh()),
    "class": lambda model: setattr(model.last, "__class__", Doubling),
    "hook": lambda model: model.first.register_forward_hook(lambda module, args, y: y.square()),
    "pre-hook": lambda model: model.last.register_forward_pre_hook(lambda module, args: args[0] * module.bias[0]),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_between_two_calls_takes_effect(edit):
    members, x = [Plain() for _ in range(N)], torch.randn(5, 4)
    ensemble = Ensemble(copy.deepcopy(members))
    with torch.no_grad():
        for _ in range(2):
            assert_same(ensemble(x), loop(members, x))
    for model in (*members, ensemble._wrapped):
        edit(model)
    for _ in range(2):
        assert_same(ensemble(x), loop(members, x))


def test_a_new_shape_or_dtype_takes_effect():
    ensemble = Ensemble(Plain() for _ in range(N))
    for _ in range(2):
        assert_same(ensemble.ones(), torch.full((N, 2), 4.0))
    ensemble.shift.data = torch.zeros(N, 6, dtype=torch.float32)
    assert_same(ensemble.ones(), torch.full((N, 2), 6.0, dtype=torch.float32))


@pytest.mark.parametrize("method", ["count", "mark"])
def test_what_a_call_assigns_reaches_the_next(method):
    members, x = [Plain() for _ in range(N)], torch.randn(5, 4)
    ensemble = Ensemble(members)
    for _ in range(3):
        assert_same(ensemble(x), loop(members, x))
        assert_same(getattr(ensemble, method)(), torch.stack([getattr(member, method)() for member in members]))


def test_checkpoints_of_several_calls_are_differentiated_together():
    members, xs = [Plain().eval() for _ in range(N)], torch.randn(3, 5, 4)
    ensemble = Ensemble(members)
    for _ in range(2):
        sum(model.recompute(x).square().sum() for x in xs for model in (ensemble, *members)).backward()
    assert_same(ensemble.first.weight.grad, torch.stack([member.first.weight.grad for member in members]))


def test_an_unchanged_model_is_bound_once(monkeypatch):
    ensemble, made, make = Ensemble(Plain() for _ in range(N)), [], Members._start
    monkeypatch.setattr(Members, "_start", lambda self: made.append(None) or make(self))
    optimizer = torch.optim.SGD(ensemble.parameters(), 0.1)
    for _ in range(3):
        ensemble(torch.randn(5, 4)).sum().backward()
        optimizer.step()
    assert len(made) == 1


def test_what_another_thread_changes_as_a_call_begins_reaches_the_next(monkeypatch):
    ensemble, start = Ensemble(Plain() for _ in range(N)), Members._start
    with monkeypatch.context() as patch:
        patch.setattr(Members, "_start", lambda self: (start(self), setattr(ensemble, "scale", 2))[0])
        ensemble.ones()
    assert_same(ensemble.ones(), torch.full((N, 2), 8.0))


def test_no_tensor_is_kept_that_the_model_has_let_go_of():
    ensemble, x = Ensemble(Plain() for _ in range(N)), torch.randn(5, 4)
    gc.disable()
    try:
        weights = {name: parameter * 2 for name, parameter in ensemble.named_parameters()}
        given = weakref.ref(weights["last.bias"])
        torch.func.functional_call(ensemble, weights, x)
        del weights
        assert given() is None
        ensemble(x)
        old = weakref.ref(ensemble.shift)
        ensemble.float()
        assert old() is None
        ensemble(x.float())
        old = weakref.ref(ensemble.first.weight)
        ensemble.load_state_dict(copy.deepcopy(ensemble.state_dict()), assign=True)
        assert old() is None
        ensemble(x.float())
        weight = weakref.ref(ensemble.first.weight)
        del ensemble
        assert weight() is None
    finally:
        gc.enable()
