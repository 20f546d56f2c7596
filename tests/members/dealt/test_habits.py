"""`devices=` in one process, with what users do around the plain step."""

import io
import threading
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Ensemble, each, optim

import simdevices
from helpers import dealt_habits
from helpers.dealt import models
from helpers.members import loop, watched
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("case", dealt_habits.CASES, ids=lambda case: case.__name__)
def test_the_loops_answer(case):
    case(sim(3))


def test_hooks_that_differ_without_devices():
    dealt_habits.hooks_that_differ_in_what_they_hold(None)


class State:
    def __init__(self, **parts):
        vars(self).update(parts)


@pytest.mark.parametrize("devices", [None, sim(2)], ids=str)
def test_an_argument_is_updated_beside_a_value_in_which_members_differ(devices):
    def forward(self, x, state=None):
        if state is None:
            return State(layers=[State(total=self.layer(x), name=self.name)])
        state.layers[0].total = state.layers[0].total + self.layer(x)
        state.layers[0].name += "!"

    members, x = models(forward, 4), torch.randn(4)
    for member, name in zip(members, "abcd", strict=True):
        member.name = name
    ensemble = Ensemble(members, devices=devices, fuse=False)
    ensemble(x, state := ensemble(x))
    assert_same(abreast.gather(state.layers[0].total), 2 * loop([member.layer for member in members], x))
    assert list(state.layers[0].name) == ["a!", "b!", "c!", "d!"]


def test_a_write_through_data_reaches_the_argument_on_repeated_devices():
    ensemble = Ensemble(models(lambda self, x: x.data.mul_(2), 6), devices=["cpu", "cpu"])
    ensemble.subset([0, 4, 1, 5])(each(xs := torch.ones(4, 2)))
    assert xs.eq(2).all()


@pytest.mark.parametrize("devices", [None, sim(3)], ids=str)
def test_backward_hooks_from_apply_fire(devices):
    ensemble = Ensemble([nn.Linear(4, 2) for _ in range(3)], fuse=False, devices=devices)
    ensemble.apply(lambda m: m.register_full_backward_hook(lambda m, _, grads: setattr(m, "seen", grads[0])))
    (y := ensemble(torch.randn(5, 4, requires_grad=True))).square().sum().backward()
    assert_same(abreast.gather(ensemble.seen), 2 * y)


def test_attributes_of_different_shapes_stay_with_their_members():
    members, x = models(lambda self, x: (self.layer(x) @ self.basis).sum(), 4), torch.randn(4)
    for index, member in enumerate(members):
        member.basis = torch.randn(4, 100 + index)
    ensemble = Ensemble(members, devices=sim(2), fuse=False)
    ensemble.select_members([3, 2, 1, 0])
    with simdevices.record() as log:
        assert_same(ensemble(x), loop(members[::-1], x))
    assert log.copied_bytes.total() < members[0].basis.nbytes
    assert_same(ensemble.cpu()(x), loop(members[::-1], x))


def test_an_argument_that_is_dealt_moves_only_if_it_must_and_gets_the_writes():
    ensemble = Ensemble(models(lambda self, own: own.add_(1).sum(), 4), devices=sim(2))
    target = Ensemble([nn.Linear(20, 20) for _ in range(4)], devices=sim(2)).requires_grad_(False)
    before = abreast.gather(target.weight)
    with simdevices.record() as log:
        ensemble(each(target.weight))
    assert log.copied_bytes.total() < before[0].nbytes
    ensemble.subset([3, 2, 1, 0])(each(target.weight))
    assert_same(abreast.gather(target.weight), before + 2)


def on_a_trunk(devices):
    trunk = nn.Linear(4, 4).requires_grad_(False)
    return Ensemble([nn.Sequential(nn.Linear(4, 4), trunk) for _ in range(4)], shared=["1"], devices=devices)


def assert_one_trunk(ensemble):
    x = torch.randn(5, 4)
    assert_same(watched(ensemble, x)[0], loop([ensemble.member(i).cpu() for i in range(4)], x))


def test_a_trunk_that_is_frozen_and_thawed_by_turns():
    """On the CPU, Adam's kernel does not count its writes."""
    ensemble = on_a_trunk(["cpu", "sim:0"])
    optimizer = optim.Adam((trunk := ensemble.get_submodule("1")).parameters(), 0.1)
    for _ in range(2):
        assert_one_trunk(ensemble)
        trunk.requires_grad_(True)
        ensemble(torch.randn(5, 4)).square().sum().backward()
        trunk.requires_grad_(False)
        assert_one_trunk(ensemble)
        optimizer.step()
        optimizer.zero_grad()
    assert_one_trunk(ensemble)


def test_a_trunks_data_that_was_taken_before_the_first_call():
    data = (ensemble := on_a_trunk(sim(2))).get_parameter("1.weight").data
    assert_one_trunk(ensemble)
    data.mul_(2)
    assert_one_trunk(ensemble)


def test_a_pickle_opens_where_its_devices_are_missing():
    torch.save(ensemble := on_a_trunk(sim(2)), file := io.BytesIO())
    with mock.patch("torch.accelerator.device_count", return_value=1), pytest.warns(UserWarning, match="on the CPU"):
        loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)
    assert_same(loaded(x := torch.randn(5, 4)), ensemble(x))


def test_devices_that_recompute_together_each_draw_the_masks_of_their_first_run():
    """The barrier has both threads begin a region before either draws, unless they take turns."""
    barrier = threading.Barrier(2)

    def region(self, x):
        if threading.current_thread() is not threading.main_thread():
            with suppress(threading.BrokenBarrierError):
                barrier.wait(0.2)
        return torch.dropout(self.layer(x), 0.5, True)

    ensemble = Ensemble(models(lambda self, x: checkpoint(region, self, x, use_reentrant=True), 4), devices=sim(2))
    y, state = ensemble(torch.randn(20, 4, requires_grad=True)), torch.get_rng_state()
    y.sum().backward()
    assert_same(abreast.gather(ensemble.layer.bias.grad), 2.0 * y.ne(0).sum(1))
    assert torch.equal(state, torch.get_rng_state())
