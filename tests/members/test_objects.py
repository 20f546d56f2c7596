"""Objects that members share or return, and signals that their code could swallow."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import nn

import abreast
from abreast import Ensemble, call_each, each

from helpers.members import Model, check, loop, watched
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
both_ways = pytest.mark.parametrize("fuse", [True, False])
N = 3


def members_of(forward):
    return [Model(forward, f=nn.Linear(4, N), scale=nn.Parameter(torch.rand(N) + 0.5)) for _ in range(N)]


def swallows(self, x):
    try:
        return self.f(x) / self.scale.max().item()
    except:  # noqa: E722
        return self.f(x)


def raises_another(self, x):
    try:
        return self.f(x) / self.scale.max().item()
    except BaseException as error:
        raise ValueError("bad scale") from error


def retries(self, x):
    while True:
        try:
            return self.f(x) / self.scale.max().item()
        except:  # noqa: E722
            pass


@pytest.mark.parametrize("forward", [swallows, raises_another, retries])
def test_a_model_that_catches_everything(forward):
    check(members_of(forward), torch.randn(5, 4), path="call loop")


def squashed(loc, scale):
    base = D.Normal(loc, 1.0)
    return D.TransformedDistribution(base, [D.AffineTransform(scale, scale), D.SigmoidTransform()])


# Every axis has the length N, so one that is taken for another goes unnoticed by broadcasting.
DISTRIBUTIONS = {
    "Normal": D.Normal,
    "Independent": lambda loc, scale: D.Independent(D.Laplace(loc, scale), 1),
    "Categorical": lambda loc, scale: D.Categorical(logits=loc * 0.1),
    "Beta": lambda loc, scale: D.Beta(loc.exp(), scale),
    "MultivariateNormal": lambda loc, scale: D.MultivariateNormal(loc, scale.diag()),
    "LowRank": lambda loc, scale: D.LowRankMultivariateNormal(loc, scale[:, None], scale),
    "Transformed": squashed,
    "Mixture": lambda loc, scale: D.MixtureSameFamily(D.Categorical(scale), D.Normal(loc, scale)),
}


@both_ways
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_returned_distribution_has_the_members_as_its_first_batch_axis(name, fuse):
    def forward(self, x, given=None):
        return DISTRIBUTIONS[name](self.f(x), self.scale) if given is None else given.log_prob(x)

    members, x = members_of(forward), torch.randn(N, 4)
    ensemble = Ensemble(members, fuse=fuse)
    belief, own = watched(ensemble, x)[0], [member(x) for member in members]
    assert belief.batch_shape == (N, *own[0].batch_shape)
    values = belief.sample()
    expected = torch.stack([one.log_prob(value) for one, value in zip(own, values, strict=True)])
    assert_same(belief.log_prob(values), expected)
    for passed in (belief, each(belief)):
        assert_same(watched(ensemble, each(values), passed)[0], expected)


class Output:
    def __init__(self, belief):
        self.belief = belief


@both_ways
@pytest.mark.parametrize("way", ["result", "attribute", "object", "pickled object"])
def test_members_draw_independently_from_a_distribution_after_the_call(way, fuse):
    def forward(self, x):
        self.belief = D.Normal(self.f(x), 1.0)
        return Output(self.belief) if "object" in way else self.belief

    ensemble = Ensemble(members_of(forward), fuse=fuse)
    with torch.no_grad():
        result = ensemble(torch.randn(200, 4))
    result = pickle.loads(pickle.dumps(result)) if way == "pickled object" else result
    belief = result if way == "result" else (ensemble if way == "attribute" else result).belief
    for draw in (belief.sample, belief.rsample):
        noise = abreast.gather(draw()) - abreast.gather(belief.loc)
        assert noise.shape == (N, 200, N) and noise.flatten(1).corrcoef().triu(1).abs().max() < 0.2


SOURCE = np.random.default_rng(0)


def noise():
    return SOURCE.random()


@pytest.mark.parametrize("way", ["global", "closure", "class attribute", "call_each"])
def test_members_draw_in_turn_from_a_generator_outside_them(way):
    source = SOURCE if way in ("global", "call_each") else random.Random(0)

    class Noisy(nn.Linear):
        own = source

        def forward(self):
            return torch.tensor({"closure": source.random, "class attribute": self.own.random}.get(way, noise)())

    twin, members = copy.deepcopy(source), [Noisy(1, 1) for _ in range(N)]
    call = (call_each, members[0], {"bias": torch.ones(N, 1)}) if way == "call_each" else (Ensemble(members),)
    assert watched(*call)[0].tolist() == [twin.random() for _ in range(N)]


def on_one_base(fuse):
    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
    members = [Model(lambda self, x: self.head(self.base(x)), base=base, head=nn.Linear(4, 1)) for _ in range(N)]
    return members, Ensemble(members, fuse=fuse), torch.randn(5, 4)


@both_ways
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda e: e.train(), "BatchNorm1d.* change apart"), (lambda e: e.requires_grad_(), "train apart")],
)
def test_a_shared_frozen_module_that_comes_to_change_warns(change, message, fuse):
    members, ensemble, x = on_one_base(fuse)
    assert_same(ensemble(x), loop(members, x))
    for model in (ensemble, copy.deepcopy(ensemble).subset([0, 1])):
        change(model if len(model) == N else model._view(None))
        abreast._explain.report._warned.clear()
        with pytest.warns(UserWarning, match=message) as caught:
            model(x)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "use",
    [
        lambda view: view.load_state_dict(view.state_dict()),
        lambda view: view.f.load_state_dict(view.f.state_dict()),
        lambda view: nn.Sequential(view).load_state_dict(nn.Sequential(view).state_dict()),
        lambda view: view.requires_grad_(False),
        lambda view: view.f.requires_grad_(False),
    ],
)
def test_a_subset_warns_before_it_changes_the_other_members(use):
    ensemble = Ensemble(members_of(None))
    with pytest.warns(UserWarning, match="subset .* other members too"):
        use(ensemble.subset([1]))
    use(ensemble)


def keeps_a_view(self, x):
    if self.view is None:
        self.view = self.total[1:]
    self.total += self.f(x).detach()
    return self.view.clone()


@both_ways
def test_a_view_of_a_buffer_goes_on_following_it(fuse):
    members = [Model(keeps_a_view, f=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(4)), view=None) for _ in range(N)]
    ensemble, x = check(members, torch.randn(4), fuse=fuse, calls=3), torch.randn(4)
    ensemble.apply(lambda module: None)
    assert_same(ensemble(x), loop(members, x))
    with pytest.warns(UserWarning, match="view of a buffer"):
        ensemble.subset([0, 1])(x)


def test_expanded_weights_and_a_branch_that_differs():
    module = Model(lambda self, x: self.f(x) * (1 if x.sum() > 0 else -1), f=nn.Linear(4, 2))
    xs = torch.ones(2, 5, 4) * torch.tensor([1, -1]).view(2, 1, 1)
    weights = {name: p.expand(2, *p.shape) for name, p in module.named_parameters()}
    results = watched(call_each, module, weights, each(xs))[0], torch.stack([module(x) for x in xs])
    assert_same(*results)
    assert_same(*(torch.autograd.grad(y.square().sum(), module.f.weight) for y in results))


def test_each_is_one_argument_to_functional_call():
    members, xs = [nn.Linear(4, 2) for _ in range(N)], torch.randn(N, 4)
    assert_same(torch.func.functional_call(Ensemble(members), {}, each(xs)), loop(members, each(xs)))


def test_a_sparse_gradient_warns_in_the_loop_too():
    loss = Ensemble([nn.Embedding(4, 2, sparse=True) for _ in range(N)], fuse=False)(torch.tensor([1])).sum()
    with pytest.warns(UserWarning, match="sparse=True"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_buffers_that_the_first_call_resizes_load_or_say_why_not():
    from torch.ao import quantization

    def make():
        model = nn.Sequential(nn.Linear(4, 2))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model.float())

    torch.set_default_dtype(torch.float32)
    members, ensemble, x = (
        nn.ModuleList(make() for _ in range(N)),
        Ensemble(make() for _ in range(N)),
        torch.randn(5, 4),
    )
    loop(members, x)
    before = copy.deepcopy(ensemble.state_dict())
    with pytest.raises(RuntimeError, match="call both models once"):
        ensemble.load_member(0, members[0])
    assert_same(ensemble.state_dict(), before, 0)
    with pytest.raises(RuntimeError, match="Call the whole ensemble first"):
        watched(copy.deepcopy(ensemble).subset([0, 1]), x)
    watched(ensemble, x)
    ensemble.load_state_dict(members.state_dict())
    assert_same(ensemble.member(1).state_dict(), members[1].state_dict(), 0)
    wrapper = abreast.DataParallel(make(), ["cpu"])
    wrapper.load_state_dict(nn.ModuleDict({"module": members[1]}).state_dict())
    assert_same(wrapper.state_dict(), members[1].state_dict(), 0)
