"""Code by which a member's values could escape interception, or one member could decide for all."""

import argparse
import copy
import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from abreast import Ensemble, SlowPathWarning, call_each, each

from helpers.members import Model, check, loop, path_of, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
N = 3


def members_of(forward):
    """Member i's `k` is i."""

    def make(index):
        buffers = dict(total=nn.Buffer(torch.randn(4)), k=nn.Buffer(torch.tensor(float(index))))
        return Model(forward, f=nn.Linear(4, 4), g=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), **buffers)

    return [make(index) for index in range(N)]


def catches_an_error_that_only_some_members_have(self, x):
    try:
        return torch.linalg.cholesky(torch.eye(4) * (self.k - 1.5))
    except RuntimeError:
        return self.f.weight


def hands_cpp_a_tensor_that_was_shared(self, x):
    out = torch.zeros(5, 4)
    out[1] = self.f(x)[0]
    return torch.Tensor(out)


def sets_requires_grad(self, x):
    z = x.detach()
    z.requires_grad = True
    self.f(z).sum().backward()
    return z.grad


def clips_and_steps(self, x):
    self.zero_grad()
    self.f(x.detach()).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(self.parameters(), 0.1)
    torch.optim.SGD(self.f.parameters(), 0.1, foreach=True).step()
    return norm


def optimises_a_latent(self, x):
    z = nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.Adam([z], 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (z * self.f.bias.detach() - 1).square().sum().backward()
        optimizer.step()
    return z.detach()


def writes_to_what_it_gave_a_buffer(self, x):
    self.total.data = zeros = torch.zeros(4)
    zeros += 1
    return x


def keeps_a_numpy_view(self, x):
    zeros = torch.zeros(4)
    array = zeros.numpy()
    zeros += self.f.bias.detach()
    return torch.tensor(array)


def hooks_a_shared_tensor_after_its_use(self, x):
    h = x * 2
    y = self.f(h)
    h.register_hook(torch.sign)
    return y


def differentiates_by_what_contiguous_gave(self, x):
    h = self.norm(self.f(x))
    same = h.contiguous()
    return torch.autograd.grad(same.sin().sum() + h.cos().sum(), same)


def marks_a_parameter(self, x):
    self.f.weight.calls = getattr(self.f.weight, "calls", 0) + 1
    return self.f(x) * self.f.weight.calls


def copies_a_layer(self, x):
    self.g.load_state_dict(self.f.state_dict())
    twin = copy.deepcopy(self.f)
    twin.weight.data.mul_(2)
    return twin(x).detach() + self.g(x)


def writes_by_masks_and_ids(self, x):
    y, z = self.f(x), torch.zeros(5, 4)
    y[y < 0] = 0
    z[torch.arange(5), y.argmax(1)] = y[:, 0]
    return y, z, torch.zeros(5, 4).scatter_(1, y.argmax(1, keepdim=True), 1)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view(-1) * 2)
    backward = staticmethod(lambda ctx, grad: grad.view(5, 4) * 2)


FORWARDS = {
    **{name: x for name, x in globals().copy().items() if inspect.isfunction(x) and x.__module__ == __name__},
    "a Function that views": lambda self, x: Doubled.apply(self.norm(self.f(x))),
    "slice": lambda self, x: x[: self.k.long()].sum(0),
    "size": lambda self, x: torch.ones(self.k.long() + 1).sum(),
    "list index": lambda self, x: [self.f, self.g, self.f][self.k.long()](x),
    "scalar argument": lambda self, x: F.leaky_relu(self.f(x), self.k) + torch.add(x, x, alpha=self.k),
    "list to tensor": lambda self, x: torch.Tensor([self.k, 2]) + torch.tensor([self.k, 1]),
    "vmap": lambda self, x: torch.vmap(lambda row: row / row.norm())(self.f(x)),
    "vmap of a layer": lambda self, x: torch.vmap(self.f)(x),
    "jacrev": lambda self, x: torch.func.jacrev(lambda z: self.f(z).tanh())(x[0]),
    "jvp": lambda self, x: torch.func.jvp(lambda z: self.f(z).tanh(), (x,), (x,))[1],
    "sparse": lambda self, x: torch.sparse_coo_tensor(
        [[0, 1]], self.f.bias[:2], (3,), check_invariants=True
    ).to_dense(),
    "roll of a scalar": lambda self, x: self.k.roll(1),
    "select_scatter": lambda self, x: torch.select_scatter(self.f(x), self.g(x)[:, 0], 1, -1),
    "clamp": lambda self, x: x.clamp(x * 0.5 - 1, self.f(x).abs()),
    "ravel": lambda self, x: (y := self.norm(self.f(x)) + 1, y.ravel().mul_(2)),
}
del FORWARDS["members_of"]


# torch 2.11 says so even with `check_invariants=True`.
@pytest.mark.filterwarnings("ignore:Sparse invariant checks are implicitly disabled")
@pytest.mark.parametrize("way", ["shared", "each", "loop"])
@pytest.mark.parametrize("name", FORWARDS)
def test_it_is_the_loops_answer(name, way):
    x = torch.randn((5, 4) if way == "shared" else (N, 5, 4), requires_grad=True)
    check(members_of(FORWARDS[name]), x if way == "shared" else each(x), path=None, fuse=way != "loop")


def test_a_transform_of_shared_tensors_stays_fused():
    check(members_of(lambda self, x: self.f(torch.vmap(torch.sin)(x))), torch.randn(5, 4))


def test_cond():
    members, x = members_of(lambda self, x: torch.cond(self.k > 1, torch.sin, torch.cos, (self.f(x),))), torch.randn(4)
    with pytest.warns(UserWarning, match="cond runs functions of its own"):
        actual = Ensemble(members)(x)
    assert_same(actual, torch.stack([(m.f(x).sin() if m.k > 1 else m.f(x).cos()) for m in members]))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_parameters_attributes_are_kept(fuse):
    members = members_of(lambda self, x: self.f(x) * getattr(self.f.weight, "gain", 1))
    for member in members:
        member.f.weight.gain = 3
    ensemble = check(members, torch.randn(5, 4), fuse=fuse)
    assert ensemble.f.weight.gain == ensemble.member(1).f.weight.gain == 3


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("way", ["attribute", "argument", "call_each"])
def test_members_draw_from_a_generator_that_they_share_in_turn(make, way):
    source = make(1)
    members = [Model(lambda self, given: self.w * (given or self.source).random(), source=source) for _ in range(N)]
    for member in members:
        member.w = nn.Parameter(torch.ones(()))
    if way == "call_each":
        actual = watched(call_each, members[0], {"w": torch.ones(N)}, None)[0]
    else:
        actual = watched(Ensemble(members), source if way == "argument" else None)[0]
    twin = make(1)
    assert actual.tolist() == [twin.random() for _ in range(N)]


def test_the_spare_of_a_pair_of_numpy_draws_is_noticed():
    ensemble = Ensemble(Model(lambda self: torch.tensor(np.random.randn())) for _ in range(N))
    np.random.seed(1)
    actual = [value for _ in range(2) for value in watched(ensemble)[0].tolist()]
    np.random.seed(1)
    assert actual == np.random.randn(2 * N).tolist()


@pytest.mark.parametrize("fuse", [True, False])
def test_the_items_of_an_each_list_are_the_callers_own(fuse):
    def forward(self, batch):
        batch["total"].add_(self.k)
        batch["log"].append(self.f.bias * 2)

    members, totals, logs = members_of(forward), [torch.zeros(2) for _ in range(N)], [[] for _ in range(N)]
    batch = {"total": each(totals), "log": each(logs)}
    before = dict(batch)
    watched(Ensemble(members, fuse=fuse), batch)
    assert [total.tolist() for total in totals] == [[0, 0], [1, 1], [2, 2]]
    assert_same(logs, [[member.f.bias * 2] for member in members])
    assert all(batch[key] is before[key] for key in before)


def test_namespaces_are_looked_into():
    members, xs = members_of(lambda self, batch: self.f(batch.x) * self.options.gain), torch.randn(N, 4)
    for member in members:
        member.options = argparse.Namespace(gain=2)
    ensemble, batches = Ensemble(members), each([argparse.Namespace(x=x) for x in xs])
    ensemble.member(0).options.gain = 5
    actual, report, _ = watched(ensemble, batches)
    assert_same(actual, loop(members, batches))
    assert path_of(report) == "rules"


@pytest.mark.parametrize("fuse", [True, False])
def test_cached_parametrizations_are_each_members_own(fuse):
    members, x = [parametrizations.weight_norm(nn.Linear(4, 4)) for _ in range(N)], torch.randn(4)
    ensemble, expected = Ensemble(members, fuse=fuse), loop(members, x)
    with parametrize.cached():
        assert_same(ensemble.subset([0, 1])(x), expected[:2])
        assert_same(ensemble.subset([1, 2])(x), expected[1:])


def test_a_view_argument_keeps_its_gradient_when_a_write_to_it_is_undone():
    def forward(self, x):
        y = 2 * x
        with torch.no_grad():
            x.add_(1)
        return y if x.sum() > 0 else -y

    leaf = torch.tensor([[1.0], [-3.0], [0.0]], requires_grad=True)
    with pytest.warns(SlowPathWarning):
        Ensemble([Model(forward), Model(forward)])(each((leaf * 1)[:2])).sum().backward()
    assert leaf.grad.flatten().tolist() == [2, -2, 0]
