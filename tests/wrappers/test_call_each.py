"""`call_each`, against a loop over `functional_call`."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import call_each, each

from helpers.members import Model, mlp, path_of, seen_by, stack, watched
from helpers.twins import assert_same, assert_same_state, probe

pytestmark = pytest.mark.usefixtures("float64")
N = 3


def generated(module, only=""):
    chosen = {name: p for name, p in module.named_parameters() if only in name}
    return {name: (p.detach() + 0.1 * torch.randn(N, *p.shape)).requires_grad_() for name, p in chosen.items()}


def by_loop(module, weights, *args):
    own = [{name: stack[i] for name, stack in weights.items()} for i in range(N)]
    return stack([functional_call(module, own[i], seen_by(args, i)) for i in range(N)])


def check(module, weights, *args, path="rules"):
    twin = copy.deepcopy(module)
    twins = {name: w.detach().clone().requires_grad_(w.requires_grad) for name, w in weights.items()}
    for _ in range(2):
        actual, report, _ = watched(call_each, module, weights, *args)
        expected = by_loop(twin, twins, *args)
        assert_same(actual, expected)
        assert path_of(report) == path, report
        (probe(actual) + probe(expected)).backward()
        assert_same(*({name: (w, w.grad) for name, w in given.items()} for given in (weights, twins)))
        assert_same_state(module, twin)
    return twin


def cnn(**norm):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, **norm), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    return nn.Sequential(*layers)


MODULES = {
    "mlp": (lambda: mlp(4, 5, 2), (6, 4)),
    "cnn": (cnn, (4, 2, 6, 6)),
    "cnn, evaluating": (lambda: cnn().eval(), (4, 2, 6, 6)),
    "cnn, cumulative statistics": (lambda: cnn(momentum=None), (4, 2, 6, 6)),
    "lstm": (lambda: nn.LSTM(4, 5, 2), (6, 2, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0), (6, 2, 4)),
}


@pytest.mark.parametrize("only", ["", "weight", "bias"])
@pytest.mark.parametrize("name", MODULES)
def test_all_or_some_weights(name, only):
    make, shape = MODULES[name]
    module = make()
    check(module, generated(module, only), each(torch.randn(N, *shape)))
    module = make()
    check(module, generated(module, only), torch.randn(shape))


def test_statistics_of_a_norm_that_is_used_twice():
    module = Model(lambda self, x: self.norm(self.linear(self.norm(x))), norm=nn.BatchNorm1d(4), linear=nn.Linear(4, 4))
    check(module, generated(module, "linear"), torch.randn(6, 4))


def reads_statistics(self, x):
    return self.norm(self.linear(x)) + self.norm.running_mean


def evaluates_too(self, x):
    y = self.norm(self.linear(x)) + self.norm.eval()(x)
    self.norm.train()
    return y


@pytest.mark.parametrize("forward", [reads_statistics, evaluates_too])
def test_statistics_that_are_read_are_those_of_the_loop(forward):
    module = Model(forward, norm=nn.BatchNorm1d(4), linear=nn.Linear(4, 4))
    with torch.no_grad():
        twin, weights, x = copy.deepcopy(module), generated(module, "linear"), torch.randn(6, 4)
        assert_same(watched(call_each, module, weights, x)[0], by_loop(twin, weights, x))


def test_checkpoint_recomputes_with_the_given_weights():
    inner, x = mlp(4, 5, 2), torch.randn(6, 4)
    module = Model(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner)
    weights = generated(module)
    expected = by_loop(inner, {name.removeprefix("inner."): w for name, w in weights.items()}, x)
    grads = [torch.autograd.grad(probe(y), list(weights.values())) for y in (call_each(module, weights, x), expected)]
    assert_same(*grads)


def test_buffers_may_be_given_and_are_updated():
    module = nn.BatchNorm1d(4)
    weights = {**generated(module), **{name: torch.stack([x] * N) for name, x in module.named_buffers()}}
    check(module, weights, each(torch.randn(N, 6, 4)))
    assert weights["num_batches_tracked"].tolist() == [2] * N


def test_tied_weights_follow_one_name():
    module = mlp(4, 4, 4)
    module[2].weight = module[0].weight
    check(module, weights := generated(module), torch.randn(6, 4))
    with pytest.raises(ValueError, match=r"'2\.weight' is tied"):
        call_each(module, {**weights, "2.weight": torch.randn(N, 4, 4)}, torch.randn(6, 4))


def carries_a_buffer(self, x):
    self.total = self.total + self.linear(x).sum().detach()
    return self.linear(x) * self.total


def counts(self, x):
    self.calls += 1
    return self.linear(x) * self.calls


def branches(self, x):
    self.total.add_(self.norm(self.linear(x)).sum().detach())
    return self.linear(x) * self.linear.bias[0].item()


def keeps_the_last(self, x):
    self.last = self.linear(x).detach()
    return self.linear(x)


def appends(self, x):
    self.history.append(self.linear(x).detach())
    return self.linear(x) + sum(self.history)


@pytest.mark.parametrize("forward", [carries_a_buffer, counts, branches, keeps_the_last, appends])
def test_state_that_passes_from_one_set_of_weights_to_the_next(forward):
    module = Model(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), calls=0, last=None, history=[])
    module.register_buffer("total", torch.ones(()))
    twin = check(module, generated(module, "linear"), torch.randn(6, 4), path="call loop")
    assert_same((module.calls, module.last), (twin.calls, twin.last))


def test_spectral_norm_iterates_once_for_each_set():
    module = parametrizations.spectral_norm(nn.Linear(4, 3))
    check(module, generated(module), torch.randn(6, 4), path="call loop")


@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
def test_second_order_gradients(name):
    make, shape = MODULES[name]
    module, xs, grads = make(), torch.randn(N, *shape), []
    for call in (call_each, by_loop):
        weights = {name: p.expand(N, *p.shape) for name, p in module.named_parameters()}
        inner = torch.autograd.grad(probe(call(module, weights, each(xs))).sin(), weights.values(), create_graph=True)
        adapted = {name: w - 0.1 * grad for (name, w), grad in zip(weights.items(), inner, strict=True)}
        grads.append(torch.autograd.grad(probe(call(module, adapted, each(xs * 2))), list(module.parameters())))
    assert_same(*grads)


@pytest.mark.parametrize("count", [0, 1])
def test_none_or_one(count):
    module, xs = cnn(), torch.randn(count, 4, 2, 6, 6)
    weights = {"0.weight": torch.randn(count, 3, 2, 3, 3, requires_grad=True)}
    result = call_each(module, weights, each(xs))
    result.sum().backward()
    assert result.shape == (count, 4, 2) and weights["0.weight"].grad.shape == (count, 3, 2, 3, 3)
    assert module[1].num_batches_tracked == count


def test_inside_other_wrappers_and_under_compile():
    def forward(self, x):
        return call_each(self.target, {"weight": self.maker(x).view(-1, 2, 4)}, each(x))

    def make():
        return Model(forward, maker=nn.Linear(4, 8), target=nn.Linear(4, 2))

    model, x = make(), torch.randn(6, 4)
    expected = (model.maker(x).view(-1, 2, 4) @ x[..., None]).squeeze(-1) + model.target.bias
    assert_same(model(x), expected)
    assert_same(watched(abreast.Ensemble([make(), model]), x)[0][1], expected)
    with torch.no_grad():
        assert_same(torch.compile(model, backend="eager")(x), expected)
    assert_same(abreast.DataParallel(model, ["sim:0", "sim:1"])(x), expected)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({}, ValueError, "needs a dict"),
        ({"wieght": torch.ones(N, 2, 4)}, ValueError, r"no parameter or buffer 'wieght'. Did you mean \['weight'\]"),
        ({"weight": torch.ones(2, 4)}, ValueError, r"shape \[N, 2, 4\], but have \[2, 4\]"),
        ({"weight": torch.ones(N, 2, 4), "bias": torch.ones(4, 2)}, ValueError, r"\[3, 2\], but have \[4, 2\]"),
        ({"weight": [torch.ones(2, 4)]}, TypeError, "Stack them"),
        ({"weight": torch.ones(5, 2, 4)}, ValueError, "there are 5 members"),
    ],
)
def test_bad_weights(weights, error, message):
    module = nn.Linear(4, 2)
    with pytest.raises(error, match=message):
        call_each(module, weights, each(torch.randn(N, 4)))
    assert type(module.weight) is nn.Parameter
