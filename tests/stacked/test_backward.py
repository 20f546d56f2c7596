"""Code that a member leaves to backward: hooks and Functions that use the member, or tensors from its forward."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast import Ensemble, each, optim

from helpers.members import Model, assert_members_match, check, loop, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
both_ways = pytest.mark.parametrize("fuse", [True, False])
N = 3


def members_of(forward):
    return [Model(forward, f=nn.Linear(4, 4), g=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)) for _ in range(N)]


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, x, *used):
        ctx.run, ctx.used = run, used
        ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.run(x), (x, *ctx.used), grad)


def differentiates_a_closure(self, x):
    context = self.f(x)
    return Adjoint.apply(lambda y: self.g(y + context), x, context, *self.g.parameters())


def differentiates_a_module_that_it_makes(self, x):
    self.g.context = self.f(x)
    solver = Model(lambda solver, y: solver.g(y + solver.g.context), g=self.g)
    return Adjoint.apply(solver, x, self.g.context, *self.g.parameters())


def differentiates_a_closure_of_shared_tensors(self, x):
    scale = x.cos()
    return self.f(Adjoint.apply(lambda y: y * scale, x, scale))


def solves_for_the_gradient(self, x):
    y = self.f(x)
    y.register_hook(lambda grad: grad + torch.autograd.grad(end, start, grad, retain_graph=True)[0])
    start = y.detach().requires_grad_()
    end = self.g(start).tanh()
    return y


def solves_from_attributes(self, x):
    y = self.f(x)
    self.start = y.detach().requires_grad_()
    self.end = self.g(self.start).tanh()
    y.register_hook(lambda grad: grad + torch.autograd.grad(self.end, self.start, grad, retain_graph=True)[0])
    return y


def runs_a_layer_in_a_hook(self, x):
    y = self.f(x)
    y.register_hook(self.g)
    return y


@both_ways
@pytest.mark.parametrize(
    "forward",
    [
        differentiates_a_closure,
        differentiates_a_module_that_it_makes,
        differentiates_a_closure_of_shared_tensors,
        solves_for_the_gradient,
        solves_from_attributes,
        runs_a_layer_in_a_hook,
    ],
)
def test_it_is_the_loops_gradient(forward, fuse):
    check(members_of(forward), torch.randn(5, 4, requires_grad=True), path="call loop", fuse=fuse)


@both_ways
@pytest.mark.parametrize("chosen", [[0, 1, 2], [2, 0]])
def test_what_backward_leaves_in_a_member_is_kept(chosen, fuse):
    def forward(self, x):
        h = checkpoint(lambda x: self.norm(self.f(x)).tanh(), x, use_reentrant=False)
        h.register_hook(lambda grad: setattr(self, "gradient", grad))
        return self.g(h)

    def remember(module, inputs, outputs):
        module.seen = [*getattr(module, "seen", []), outputs[0] @ module.weight.detach()]

    members, x = members_of(forward), torch.randn(5, 4)
    for member in members:
        member.g.register_full_backward_hook(remember)
    ensemble = Ensemble(members, fuse=fuse)
    model = ensemble if len(chosen) == N else ensemble.subset(chosen)
    for _ in range(2):
        (watched(model, x)[0].sin().sum() + loop([members[i] for i in chosen], x).sin().sum()).backward()
    assert_members_match(ensemble, members)
    for index in chosen:
        assert_same(ensemble.member(index).gradient, members[index].gradient)
        assert_same(ensemble.member(index).g.seen, members[index].g.seen)


def test_an_attribute_that_backward_sets_on_a_parameter_warns():
    members = members_of(lambda self, x: self.g(self.f(x)))
    for member in members:
        member.g.register_full_backward_hook(lambda module, _, grads: setattr(module.weight, "per_sample", grads[0]))
    loss = Ensemble(members, fuse=False)(torch.randn(5, 4)).sum()
    with pytest.warns(UserWarning, match="attribute of a member's parameter in backward"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_deprecated_backward_hook_sees_one_members_gradient():
    members = members_of(lambda self, x: self.g(self.squash(self.f(x))))
    for member in members:
        member.squash = nn.Tanh()
        member.squash.register_backward_hook(lambda module, grads, _: (grads[0] / grads[0].norm(),))
    check(members, torch.randn(5, 4), path="call loop")


@both_ways
@pytest.mark.parametrize("pick", [lambda y, h: h, lambda y, h: y])
def test_one_result_is_differentiated_by_another(pick, fuse):
    members, x = members_of(lambda self, x: (self.g(h := self.norm(self.f(x))), h)), torch.randn(5, 4)

    def slope(y, h):
        h.retain_grad()
        (grad,) = torch.autograd.grad(loss := y.sin().sum() + h.square().sum(), pick(y, h), retain_graph=True)
        h.grad = None
        loss.backward()
        return grad, h.grad

    expected = [torch.stack(column) for column in zip(*(slope(*member(x)) for member in members), strict=True)]
    assert_same(list(slope(*Ensemble(members, fuse=fuse)(x))), expected)


class Race:
    """Momentum shows whether a member was stepped."""

    def __init__(self, fuse, forward=lambda self, x: x * self.gain):
        self.members = [
            Model(forward, gain=nn.Parameter(torch.ones(4)), index=nn.Buffer(torch.tensor(i))) for i in range(N)
        ]
        self.ensemble = Ensemble(self.members, fuse=fuse)
        self.ours = optim.SGD(self.ensemble.parameters(), 0.1, 0.9)
        self.theirs = torch.optim.SGD(nn.ModuleList(self.members).parameters(), 0.1, 0.9)
        self.step([(None, 1.0)])
        self.step([([0, 1], 1.0)])

    def step(self, uses, edit=lambda grad: grad):
        """`uses` lists the members of each call, and the weight of its loss."""
        x, ours, theirs = torch.ones(4), 0, 0
        for chosen, weight in uses:
            ours += watched(self.ensemble if chosen is None else self.ensemble.subset(chosen), x)[0].sum() * weight
            theirs += sum(self.members[index](x).sum() for index in chosen or range(N)) * weight
        for loss, optimizer in ((ours, self.ours), (theirs, self.theirs)):
            optimizer.zero_grad()
            loss.backward()
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = None if parameter.grad is None else edit(parameter.grad)
            optimizer.step()
        assert_members_match(self.ensemble, self.members)


@both_ways
@pytest.mark.parametrize("uses", [[(None, -0.0)], [(None, -0.0), ([1], 1.0)], [([1], -0.0), ([2], -0.0)]])
def test_a_true_gradient_of_negative_zero_is_a_gradient(uses, fuse):
    Race(fuse).step(uses)


@both_ways
@pytest.mark.parametrize("edit", [torch.Tensor.neg_, lambda g: g.add_(0), lambda g: g.mul_(-0.0), lambda g: g * 2])
def test_edits_of_a_gradient_neither_add_members_nor_remove_them(edit, fuse):
    race = Race(fuse)
    race.step([([2, 0], 1.0)], edit)
    race.step([(None, 1.0)], edit)


def test_a_member_of_a_subset_that_skips_a_weight_has_no_gradient_for_it():
    race = Race(True, lambda self, x: x * self.gain if self.index != 1 or not hasattr(self, "skips") else x)
    race.ensemble.skips = True
    for member in race.members:
        member.skips = True
    race.step([([1, 2], 1.0)])


@both_ways
@pytest.mark.parametrize("way", ["each twice", "views of each", "shared views"])
@pytest.mark.parametrize("tracked", [False, True])
def test_arguments_that_share_memory_go_on_doing_so(way, tracked, fuse):
    def forward(self, x, y):
        x.add_(self.f.bias) if tracked else x.data.mul_(self.f.bias.data)
        return (y * 2).sin()

    members, start = members_of(forward), torch.randn(N, 5, 4, requires_grad=tracked)
    ensemble, xs, twin = Ensemble(members, fuse=fuse), start.clone(), [row.clone() for row in start]
    cut = slice(None) if way == "each twice" else slice(1, 3)
    if way == "shared views":
        twin = [start[0].clone() for _ in members]
        actual = watched(ensemble, x := xs[0], x[cut])[0]
    else:
        actual = watched(ensemble, each(xs), each(xs if way == "each twice" else xs[:, cut]))[0]
    expected = torch.stack([member(x, x[cut]) for member, x in zip(members, twin, strict=True)])
    assert_same(actual, expected)
    assert_same(xs, start if way == "shared views" else torch.stack(twin))
    if tracked:
        assert_same(*(torch.autograd.grad(y.square().sum(), start) for y in (actual, expected)))


def test_a_member_keeps_its_row_of_an_argument_and_retains_the_gradient():
    def forward(self, x):
        x.retain_grad()
        self.kept = x
        return x.square()

    ensemble, xs = Ensemble([Model(forward) for _ in range(3)], fuse=False), torch.randn(3, 4, requires_grad=True)
    ensemble(each(xs * 1)).sum().backward()
    assert_same(ensemble.kept.grad, 2 * xs)
