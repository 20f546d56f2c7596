"""What an Ensemble with `devices` must do, in one process and on ranks alike. Each function is given the devices."""

import copy
import random
from collections import namedtuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Ensemble, each, optim

from helpers.members import Model, Net, assert_members_match, check, loop, nets, stack, watched
from helpers.populations import Population, adafactor, adamw, normed, one_rate, per_member, sgd, stock
from helpers.twins import assert_same

Pair = namedtuple("Pair", "mean spread")


def models(function, count=7, **parts):
    return [Model(function, layer=nn.Linear(4, 4), **copy.deepcopy(parts)) for _ in range(count)]


def results_gradients_and_buffers(devices):
    x, xs = torch.randn(6, 4, requires_grad=True), torch.randn(7, 6, 4, requires_grad=True)
    check(nets(7), x, devices=devices)
    check(nets(7), each(xs), devices=devices, fuse=False)
    check(nets(2), x, devices=devices, path=None)
    structured = models(lambda self, x, by: {"pair": Pair(self.layer(x) * by, x.sum()), "rest": [2, None]})
    check(structured, each(list(xs.detach())), by=2.0, devices=devices)
    check(models(lambda self, x: checkpoint(self.layer, x.sin(), use_reentrant=False).cos()), x, devices=devices)


def members_that_part_ways(devices):
    members = models(lambda self, x: self.layer(x) * self.scale)
    for index, member in enumerate(members):
        member.scale = 1.0 + index
    ensemble, sizes = Ensemble(members, devices=devices), [3, 3, 3, 3, 2, 2, 2]
    folds = [torch.randn(size, 4) for size in sizes]
    results, expected = watched(ensemble, each(folds))[0], [m(fold) for m, fold in zip(members, folds, strict=True)]
    assert_same(results, expected)
    for own in (results, expected):
        (own[0].sum() + own[5].sum()).backward()
    optim.AdamW(ensemble.parameters(), 0.1).step()
    for member in members:
        torch.optim.AdamW(member.parameters(), 0.1).step()
    assert_same(abreast.gather(ensemble.layer.weight), torch.stack([member.layer.weight for member in members]))


def assigned_state(devices):
    def forward(self, x):
        hidden = self.layer(x)
        if self.cache is None:
            self.cache = hidden.detach().sum(0)
        self.seen = torch.cat([self.seen, hidden.detach()[0, :1]])
        self.calls, self.penalty, self.notes = self.calls + 1, hidden.square().mean(), {"last": hidden[0], "by": 2}
        return hidden + self.cache

    members = models(forward, calls=0)
    for member in members:
        member.register_buffer("cache", None)
        member.register_buffer("seen", torch.zeros(0))
    ensemble = check(members, x := torch.randn(6, 4), devices=devices, path=None)
    ensemble(x), loop(members, x)
    ensemble.penalty.sum().backward()
    sum(member.penalty for member in members).backward()
    assert_members_match(ensemble, members)
    assert ensemble.calls == 3
    assert_same(abreast.gather(ensemble.notes), stack([member.notes for member in members]))
    with pytest.raises(RuntimeError, match="'seen' have come to differ in shape"):
        ensemble.subset([1, 6])(x)


def changed_arguments(devices):
    def forward(self, x, cache):
        cache["rows"] = torch.cat([*([cache["rows"]] if cache else []), self.layer(x)])
        return cache["rows"].sum(0)

    members, x, cache, caches = models(forward), torch.randn(2, 4), {}, [{} for _ in range(7)]
    ensemble = Ensemble(members, devices=devices)
    for _ in range(2):
        assert_same(ensemble(x, cache), torch.stack([m(x, own) for m, own in zip(members, caches, strict=True)]))


def second_derivatives(devices):
    """The loss ties the members together, so each one's second derivative depends on the others'."""
    members, x = models(lambda self, x: self.layer(x).tanh()), torch.randn(3, 4, requires_grad=True)
    ensemble, grads = Ensemble(members, devices=devices), []
    for y in (ensemble(x), loop(members, x)):
        (slope,) = torch.autograd.grad(y.mean(0).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        grads.append(x.grad.clone())
        x.grad = None
    assert_same(*grads)
    assert_members_match(ensemble, members)


def a_trunk_that_trains(devices):
    trunk = nn.Linear(4, 4)
    members = [nn.Sequential(nn.Linear(4, 4), trunk, nn.Tanh(), nn.Linear(4, 2)) for _ in range(5)]
    ensemble, x = Ensemble(iter(members), shared=["1"], devices=devices), torch.randn(6, 4)
    assert_same(y := ensemble(x), expected := loop(members, x))
    (y.square().sum().cpu() + expected.square().sum()).backward()
    assert_same(ensemble.get_parameter("1.weight").grad, trunk.weight.grad)
    assert_same(abreast.gather(ensemble.get_parameter("0.bias").grad), torch.stack([m[0].bias.grad for m in members]))
    assert_same(ensemble.member(4).cpu()(x), members[4](x))


def own_draws(devices):
    ensemble = Ensemble(models(lambda self, x: torch.dropout(x, 0.5, self.training)), devices=devices)
    torch.manual_seed(1)
    masks = ensemble(ones := torch.ones(100))
    assert len(masks.cpu().unique(dim=0)) == 7 and not torch.equal(masks, ensemble(ones))
    torch.manual_seed(1)
    assert torch.equal(masks, ensemble(ones))
    state = torch.get_rng_state()
    ensemble.eval()(ones)
    assert torch.equal(state, torch.get_rng_state())
    random.seed(0)
    noisy = Ensemble(models(lambda self, x: x * random.random()), devices=devices, fuse=False)
    assert len(noisy(ones).cpu().unique()) == 7


def lbfgs(member, i):
    return torch.optim.LBFGS(member.parameters(), max_iter=1 + i)


OPTIMIZERS = {
    "AdamW": adamw,
    "SGD": sgd,
    "one rate": one_rate,
    "PerMember": adafactor,
    "stock": stock("RMSprop", lr=0.01, momentum=0.5),
}


def members_come_and_go(devices, name):
    run = Population(OPTIMIZERS[name], normed, devices=devices)
    run.step(times=2)
    run.backward()
    run.select([3, 0, 0, 2])
    run.apply()
    run.refill(2, normed(0))
    run.select([1, 2])
    run.step()
    run.select([1])
    run.step()
    run.select([0, 0, 0, 0, 0])
    run.step(times=2)
    if name != "stock":
        run.freeze([1, 4])
        run.step([4, 0, 2], [2])
        run.unfreeze([4])
        run.step([1])
        run.step()


def clipping_and_scaling(devices):
    run, scaler, limits = Population(devices=devices), torch.amp.GradScaler("cpu", 4.0), [0.1, 9.0, 0.2, 0.3]
    for chosen in (None, [3]):
        run.zero_grad()
        run.backward(chosen)
        norms = optim.clip_grad_norm_(run.model.parameters(), limits)
        pairs = zip(run.members, limits, strict=True)
        assert_same(norms, torch.stack([nn.utils.clip_grad_norm_(m.parameters(), limit) for m, limit in pairs]))
        run.apply()
    if devices[0] == "cpu":
        run.zero_grad()
        factors, x = torch.tensor([1, 1, 1, torch.inf]), torch.randn(6, 4)
        scaler.scale((run.model(x).sum((1, 2)) * factors).sum()).backward()
        scaler.step(run.optimizer)
        scaler.update()
        for member, optimizer in zip(run.members[:3], run.optimizers, strict=False):
            member(x).sum().backward()
            optimizer.step()
        run.check()
        assert scaler.get_scale() == 2


def closures(devices):
    run, x = Population(per_member(lbfgs), devices=devices), torch.randn(6, 4)

    def closure_of(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (losses := model(x).sub(1).square().mean((-1, -2))).sum().backward()
            return losses

        return closure

    for model, optimizer in zip([run.model, *run.members], [run.optimizer, *run.optimizers], strict=True):
        optimizer.step(closure_of(model, optimizer))
    run.check()


def save_with_dcp(devices, name, folder):
    """Returns the run, for its plain members."""
    torch.manual_seed(0)
    run = Population(OPTIMIZERS[name], normed, devices=devices)
    run.step()
    run.freeze([2])
    run.step([0, 1, 2])
    if folder is not None:
        dcp.save({"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}, checkpoint_id=folder)
    return run


def resume_with_dcp(devices, name, folder):
    run = save_with_dcp(devices, name, None)
    with torch.device("meta"):
        run.model = Ensemble([normed(i) for i in range(4)], devices=devices)
    run.model.to_empty(device=devices[0])
    run.optimizer = run.make(run.model)
    state = {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
    dcp.load(state, checkpoint_id=folder)
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.step(times=2)


def members_from_meta(devices):
    members, x = nets(5), torch.randn(6, 4)
    with torch.device("meta"):
        ensemble, other = (Ensemble((Net() for _ in range(5)), devices=devices) for _ in range(2))
    parameters = list(ensemble.parameters())
    with pytest.raises(RuntimeError, match=r"'encoder.0.weight' is on meta, and has no values"):
        ensemble(x)
    state = stack([dict(member.state_dict()) for member in members])
    with pytest.raises(RuntimeError, match=r"no values for \['head.bias'\]"):
        ensemble.load_state_dict({name: x for name, x in state.items() if name != "head.bias"}, strict=False)
    ensemble.load_state_dict(state)
    assert list(map(id, ensemble.parameters())) == list(map(id, parameters))
    assert_same(ensemble(x), loop(members, x))
    other.to_empty(device=devices[0]).apply(lambda module: getattr(module, "reset_parameters", int)())
    assert len(abreast.gather(other.head.bias, "cpu").unique()) == 10
    other.load_member(3, members[0])
    assert_same(other(x)[3], members[0](x))


CASES = [
    results_gradients_and_buffers,
    members_that_part_ways,
    assigned_state,
    changed_arguments,
    second_derivatives,
    a_trunk_that_trains,
    own_draws,
    clipping_and_scaling,
    closures,
    members_from_meta,
]
