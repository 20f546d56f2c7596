"""What a call leaves in the members, and what it lets go of, under wrappers and checkpoints."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each

from helpers.composition import B, N, rows, with_layers
from helpers.garbage import collect_everything
from helpers.members import Model, assert_members_match, loop, mlp
from helpers.twins import assert_same, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


def counts_and_normalizes(self, x):
    self.calls = self.calls + 1
    return self.out(self.norm(x))


def counter():
    member = Model(counts_and_normalizes, norm=nn.BatchNorm1d(4), out=nn.Linear(4, 2))
    member.register_buffer("calls", torch.zeros(()))
    return member


@pytest.mark.parametrize("chosen", [[0, 1, 2], [2, 0], [1]], ids=str)
@pytest.mark.parametrize("fuse", [True, False])
def test_the_callers_checkpoint_updates_buffers_twice(fuse, chosen):
    members, x = [counter() for _ in range(N)], rows(4)
    ensemble = Ensemble(members, fuse=fuse)
    called = ensemble if len(chosen) == N else ensemble.subset(chosen)
    for model in called, lambda x: loop([members[i] for i in chosen], x):
        probe(checkpoint(model, x, use_reentrant=False)).backward()
    assert ensemble.calls.tolist() == [2 * (i in chosen) for i in range(N)]
    assert_members_match(ensemble, members)


def test_the_callers_checkpoint_updates_the_statistics_of_call_each_twice():
    net, x, weights = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), rows(4), torch.randn(N, 2, 4)
    twin = copy.deepcopy(net)

    def fused(x):
        return abreast.call_each(net, {"1.weight": weights}, x)

    def plain(x):
        return torch.stack([nn.functional.linear(twin[0](x), weight, twin[1].bias) for weight in weights])

    for model in fused, plain:
        probe(checkpoint(model, x, use_reentrant=False)).backward()
    assert_same(dict(net.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("name", ["buffer", "attribute"])
def test_what_members_keep_of_a_split_each_argument_is_an_alias(name):
    def keeps(self, x):
        setattr(self, name, x.detach())
        return self.layer(x)

    members = [Model(keeps, layer=nn.Linear(4, 4)) for _ in range(N)]
    for member in members:
        member.register_buffer("buffer", torch.zeros(B, 4))
    model, x = DataParallel(Ensemble(members), sim(2)), torch.randn(N, B, 4, device="sim:0")
    model(each(x))
    x.add_(1)
    assert_same(getattr(model, name), x)


@pytest.mark.parametrize("chosen", [[1], [2, 0]], ids=str)
@pytest.mark.parametrize("fuse", [True, False])
def test_a_subset_runs_in_exact_micro_batches(fuse, chosen):
    members = [mlp(4, 4, 2) for _ in range(N)]
    model, x = ModelParallel(Ensemble(members, fuse=fuse), {"": 0, "2": 1}, microbatches=2), rows(4)
    actual, expected = model.subset(chosen)(x), loop([members[i] for i in chosen], x)
    assert_same(actual, expected)
    probe(actual).backward()
    probe(expected).backward()
    abreast.optim.AdamW(model.parameters(), 0.1).step()
    torch.optim.AdamW(nn.ModuleList(members).parameters(), 0.1).step()
    for parameter in nn.ModuleList(members).parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    assert_members_match(model, members)


def test_a_subset_that_loops_keeps_a_write_through_data():
    def decays(self, x):
        self.layer.weight.data.mul_(0.5)
        return self.layer(x)

    members = [Model(decays, layer=nn.Linear(4, 4)) for _ in range(N)]
    model, x = DataParallel(Ensemble(members), sim(2)), rows(4)
    assert_same(model.subset([1])(x), loop(members[1:2], x))
    assert_members_match(model, members)


def test_the_buffers_of_a_functional_call_are_not_kept():
    ensemble = Ensemble(nn.BatchNorm1d(4) for _ in range(N))
    buffers = {name: x.clone() for name, x in ensemble.named_buffers()}
    reference = weakref.ref(buffers["running_mean"])
    torch.func.functional_call(ensemble, buffers, torch.randn(B, 4))
    del buffers
    assert reference() is None


def test_placed_members_inside_members_are_freed_without_the_collector():
    agents = [Model(lambda self, x: self.critics(x), critics=Ensemble(mlp(4, 2) for _ in range(N))) for _ in range(2)]
    model = ModelParallel(Ensemble(agents), {"": 0, "critics": 1})
    model(rows(4)).sum().backward()
    collect_everything()
    gc.disable()
    try:
        model(rows(4)).sum().backward()
        reference = weakref.ref(model.get_parameter("critics.0.weight"))
        del model
        assert reference() is None
    finally:
        gc.enable()


SPREAD = pytest.mark.parametrize(
    "wrap", [lambda e: DataParallel(e, sim(2)), lambda e: ModelParallel(e, {"a": 1, "": 2})], ids=["split", "placed"]
)


@SPREAD
@pytest.mark.parametrize("way", ["grad", "retain_grad", "hook"])
def test_the_gradient_of_an_argument_that_a_loop_has_written_includes_its_use_inside(way, wrap):
    def forward(self, x):
        x.clamp_(min=-0.3)
        return self.b(self.a(x).tanh())

    def gradient(model, x):
        loss = model(wanted := x * 1).square().sum()
        if way == "grad":
            return torch.autograd.grad(loss, wanted)[0]
        seen = []
        wanted.retain_grad() if way == "retain_grad" else wanted.register_hook(seen.append)
        loss.backward()
        return wanted.grad if way == "retain_grad" else seen[0]

    members, leaf = [with_layers(forward)() for _ in range(N)], torch.randn(N, B, 4, requires_grad=True)
    model = wrap(Ensemble(members, fuse=False))
    expected = torch.stack([gradient(member, x) for member, x in zip(members, leaf, strict=True)])
    actual = gradient(lambda x: model(each(x)), leaf.to("sim:0"))
    assert_same(actual, expected)


@SPREAD
@pytest.mark.parametrize("bias", [True, False])
def test_a_checkpoint_that_ran_in_forward_mode_is_recomputed_without_it(bias, wrap):
    def forward(self, x):
        return checkpoint(self.a, x, use_reentrant=False)

    members, x = [Model(forward, a=nn.Linear(4, 4, bias), b=nn.Linear(4, 4)) for _ in range(N)], rows(4)
    model, grads = wrap(Ensemble(members)), []
    for run in model, lambda x: loop(members, x):
        with torch.autograd.forward_ad.dual_level():
            y = run(x)
        grads.append(torch.autograd.grad(probe(y), x))
    assert_same(*grads)
