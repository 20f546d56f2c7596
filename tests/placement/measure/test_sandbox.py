"""The first call measures the model, and neither the model nor the rest of the program can tell."""

import copy
import itertools
import signal
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._explain import report

from helpers.placement import WAYS, Net, check, twins
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


@pytest.mark.parametrize("how", ["thread", "signal"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_saving_during_the_first_call_gives_the_real_model(how, microbatches, tmp_path):
    def save(*_):
        state = model.state_dict() if microbatches > 1 else net.state_dict()
        torch.save((state, model.training, len(model.b._forward_hooks)), tmp_path / f"{len(list(tmp_path.iterdir()))}")

    def forward(m, x):
        m.last = m.b(m.a(x)).detach()
        if how == "signal":
            signal.raise_signal(signal.SIGUSR1)
        else:
            (thread := threading.Thread(target=save)).start()
            thread.join()
        return m.c(m.last)

    net = Net(forward, last=nn.Buffer(torch.zeros(6, 4))).eval()
    net.b.register_forward_hook(lambda *_: None)
    before, model = (
        copy.deepcopy(net.state_dict()),
        abreast.ModelParallel(net, devices=sim(2), microbatches=microbatches),
    )
    previous = signal.signal(signal.SIGUSR1, save)
    try:
        with torch.no_grad():
            model(torch.randn(6, 4))
        assert signal.getsignal(signal.SIGUSR1) is save
    finally:
        signal.signal(signal.SIGUSR1, previous)
    *measuring, last = [torch.load(path, map_location="cpu") for path in sorted(tmp_path.iterdir())]
    assert_same(measuring, [(before, False, 1)] * microbatches)  # For micro-batches it measures again, in pieces.
    assert_same(last, (net.state_dict(), False, 1))


def test_a_model_that_catches_the_dry_runs_error_is_planned_for_its_real_path():
    def forward(m, x):
        try:
            repeats = 100 if m.a(x).abs().max().item() > 0 else 1
        except:  # noqa: E722
            repeats = 1
        return m.b(x.repeat(1, repeats).view(-1, 4))

    x = torch.randn(64, 4)
    assert abreast.plan(Net(forward), x, devices=[0]).peak_bytes[0] > 100 * x.nbytes
    with pytest.raises(ValueError, match="caught an error, and may have taken another path"):
        abreast.plan(Net(forward).to("meta"), x, devices=[0])


def test_a_model_that_tells_its_modules_from_their_shadows_is_measured():
    net = Net(lambda m, x: m.b(x) * m.scales[id(m.b)])
    net.scales = {id(net.b): 2}
    assert_same(abreast.ModelParallel(net, devices=sim(2))(x := torch.randn(5, 4)), net.b(x.to(net.b.bias.device)) * 2)
    assert [p.grad for p in net.parameters()] == [None] * 6


def test_a_checkpoint_around_the_first_call_sees_nothing_of_measuring():
    model, twin = twins(Net(lambda m, x: m.c(m.a(x).tanh()) / x.abs().max().item()), **WAYS["measured"])
    x = torch.randn(5, 4)
    for each in (model, twin):
        probe(checkpoint(each, x, use_reentrant=False)).backward()
    assert_same_state(model, twin)


class Learner(nn.Sequential):
    def update(self, x, optimizer, schedule):
        optimizer.zero_grad()
        loss = self(x).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss


@pytest.mark.parametrize("is_passed", [False, True])
def test_the_first_call_may_be_a_whole_training_step(is_passed):
    def losses(wrap):
        class Closed(Learner):
            def update(self, x):
                return super().update(x, optimizer, schedule)

        torch.manual_seed(0)
        net = (Learner if is_passed else Closed)(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        schedule, model = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), wrap(net)
        return [model.update(x, *(optimizer, schedule) * is_passed) for x in torch.randn(3, 5, 4)], net.state_dict()

    assert_same(losses(lambda net: abreast.ModelParallel(net, devices=sim(2))), losses(lambda net: net))


MASKS = {}


def test_a_global_cache_keeps_nothing_from_measuring():
    def forward(m, x):
        if "mask" not in MASKS:
            MASKS["mask"] = torch.ones(5, 4, device=x.device).tril()
        return m.a(x) * MASKS["mask"]

    MASKS.clear()
    model, x = abreast.ModelParallel(Net(forward), devices=sim(2)), torch.randn(5, 4)
    assert_same(model(x), model.a(x).tril())


def counting():
    steps = 0

    def forward(m, x):
        nonlocal steps
        steps += 1
        return m.a(x) + torch.full_like(m.a.bias, steps)

    return Net(forward)


def popping():
    noises = list(torch.randn(9, 4))
    return Net(lambda m, x: m.a(x) + noises.pop().to(x.device))


def reading(noises):
    return Net(lambda m, x: m.a(x) + next(m.noises).to(x.device), noises=noises)


UNSEEN = {
    "steps": counting,
    "noises": popping,
    "noises, a generator": lambda: reading(x for x in torch.randn(9, 4)),
    "noises, a cycle": lambda: reading(itertools.cycle(torch.randn(9, 4))),
    "noises, a loader": lambda: reading(iter(torch.utils.data.DataLoader(torch.randn(9, 4)))),
}


@pytest.mark.parametrize(("name", "make"), UNSEEN.items(), ids=UNSEEN)
def test_state_that_cannot_be_put_back_is_named(name, make):
    model = abreast.ModelParallel(make(), **WAYS["measured"])
    with pytest.warns(RuntimeWarning, match=name.partition(",")[0]) as caught:
        model(torch.randn(6, 4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("way", ["measured", "exact"])
def test_an_iterator_over_a_list_is_read_once(way):
    check(reading(iter(list(torch.randn(9, 4)))), torch.randn(6, 4), steps=2, **WAYS[way])


def test_a_pruning_method_of_the_users_computes_its_weight_while_other_hooks_are_silenced():
    class KeepAll(prune.BasePruningMethod):
        PRUNING_TYPE = "unstructured"

        def compute_mask(self, t, default_mask):
            return default_mask

    net, calls = Net(lambda m, x: m.c(m.b(m.a(x)))), []
    KeepAll.apply(net.a, "weight")
    net.c.register_forward_hook(lambda *_: calls.append(None))
    plan = abreast.plan(net, torch.randn(6, 4), memory={0: "1MB", 1: "1MB"})
    assert next(iter(plan.placement)) == "a" and not calls
