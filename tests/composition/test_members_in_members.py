"""An Ensemble inside each member of an Ensemble. The twin is the loop over the outer members."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import DataParallel, Ensemble, ModelParallel, each
from abreast._explain import report

from helpers import composition
from helpers.composition import MEMBERS, members_of, rows
from helpers.members import Model, Net, assert_members_match, check, loop, mlp, watched
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")
SEEDS, CRITICS = 3, 4
every_way = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "loop"])


class Agent(nn.Module):
    def __init__(self, critics=10):
        super().__init__()
        self.actor, self.critics = mlp(4, 40, 2), Ensemble(mlp(6, 40, 1) for _ in range(critics))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)

    def forward(self, state):
        pair = torch.cat([state, self.actor(state).tanh()], 1)
        with torch.no_grad():
            target = self.targets.subset([1, 0])(pair).min(0).values
        values = self.critics(pair)
        return F.mse_loss(values, target.expand_as(values)), values.mean(0)

    @torch.no_grad()
    def follow(self, rate):
        for target, critic in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(critic, rate)


def agents(forward, critic=Net, count=CRITICS, **options):
    def make():
        return Model(forward, first=nn.Linear(4, 4), critics=Ensemble((critic() for _ in range(count)), **options))

    return [make() for _ in range(SEEDS)]


def asks_critics(self, x):
    return self.critics(self.first(x))


def critic(forward, **parts):
    return lambda: Model(forward, a=nn.Linear(4, 4), **copy.deepcopy(parts))


def test_many_seeds_of_an_agent_with_ten_critics_train_as_each_does_alone():
    seeds, x, rates = [Agent() for _ in range(SEEDS)], torch.randn(5, 4), [0.1, 0.02, 0.003]
    ensemble = Ensemble(seeds)
    assert ensemble.get_parameter("critics.0.weight").shape == (SEEDS, 10, 40, 6)
    optimizers = [torch.optim.Adam(seed.parameters(), rate) for seed, rate in zip(seeds, rates, strict=True)]
    optimizers.append(abreast.optim.Adam(ensemble.parameters(), rates))
    for _ in range(3):
        composition.check(ensemble, seeds, x)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for model in (*seeds, ensemble):
            model.follow(0.1)


def test_all_critics_of_all_seeds_run_in_one_kernel():
    ensemble = Ensemble(agents(asks_critics, lambda: nn.Linear(4, 2)))
    with torch.profiler.profile() as profile:
        ensemble(torch.randn(5, 4))
    assert sum(event.name in ("aten::bmm", "aten::baddbmm") for event in profile.events()) == 2


@every_way
@pytest.mark.parametrize("name", MEMBERS)
def test_members_that_are_ensembles(name, fuse):
    members, args = [Ensemble(members_of(name)[0]) for _ in range(2)], members_of(name)[1]
    wrapped = [Model(lambda self, *args: self.inner(*args), inner=member) for member in members]
    if name in ("narrow", "listed"):
        args, wrapped = [rows(members_of(name)[0][0][0].in_features)], members
    check(wrapped, *args, fuse=fuse)


def keeps(self, x):
    self.calls += 1
    self.log.append(self.a(x).detach())
    self.last = self.a(x) * self.scale
    self.mean = self.mean + self.last.detach().mean(0)
    return self.last


def keeper():
    model = Model(keeps, a=nn.Linear(4, 4), calls=0, log=[], scale=torch.rand(4))
    model.register_buffer("mean", torch.zeros(4))
    return model


def hooked():
    layer = nn.utils.spectral_norm(nn.Linear(4, 4))
    layer.register_forward_hook(lambda module, args, result: result + module.bias)
    return layer


def differentiates_by_the_action(self, x):
    action = self.first(x)
    return torch.autograd.grad(self.critics(action).tanh().sum(), action, create_graph=True)[0]


FUSED = {
    "each": (lambda self, x: self.critics(each(self.first(x).expand(CRITICS, -1, -1).cumsum(0))), Net),
    "plain each": (lambda self, x: self.critics(each(x.expand(CRITICS, -1, -1).cumsum(0))), Net),
    "listed each": (lambda self, x: self.critics(each([x, self.first(x), -x, x * x])), Net),
    "method": (lambda self, x: self.critics.predict({"x": self.first(x), "scale": 2})["logits"], Net),
    "child": (lambda self, x: self.critics.encoder[0](self.first(x)), Net),
    "subset": (lambda self, x: self.critics.subset([3, 1])(self.first(x)), Net),
    "twice": (lambda self, x: self.critics(self.first(x)) * self.critics(x), Net),
    "weights": (lambda self, x: x @ self.critics.encoder[0].weight.mean(0).T * len(self.critics), Net),
    "gradient": (differentiates_by_the_action, lambda: mlp(4, 4, 1)),
    "checkpoint": (lambda self, x: checkpoint(asks_critics, self, x, use_reentrant=False), lambda: mlp(4, 4, 1)),
    "attributes": (lambda self, x: asks_critics(self, x) + self.critics.last + self.critics.scale[:, None], keeper),
    "hooks": (asks_critics, hooked),
}


@every_way
@pytest.mark.parametrize("name", FUSED)
def test_ways_to_use_the_critics(name, fuse):
    check(agents(*FUSED[name]), torch.randn(5, 4, requires_grad=True), fuse=fuse)


@pytest.mark.parametrize("count", [1, SEEDS])
def test_as_many_critics_as_could_be_mistaken(count):
    check(agents(asks_critics, keeper, count), torch.randn(SEEDS, 4))


def differing():
    return Model(lambda self, x: self.a(x) * self.gain, a=nn.Linear(4, 4), gain=float(torch.rand(())))


def counts_then_parts(self, x):
    values = self.critics(self.first(x))
    return values if values.sum() > 0 else -2 * values


def leaks(self, x):
    hidden = self.first(x)
    return self.critics(x, lambda y: y + hidden)


def collects(self, x):
    self.critics(self.first(x), found := [])
    return abreast.gather(found[0])


LOOPED = {
    "attributes differ": (asks_critics, differing, {}),
    "the seeds part ways after the critics have run": (counts_then_parts, Net, {"count": 1}),
    "fuse=False": (asks_critics, Net, {"fuse": False}),
    "a write to an argument": (asks_critics, critic(lambda self, x: self.a(x.relu_())), {}),
    "a closure": (leaks, critic(lambda self, x, then: then(self.a(x))), {}),
    "a list": (collects, critic(lambda self, x, found: found.append(self.a(x))), {}),
    "a distribution": (
        lambda self, x: asks_critics(self, x).mean,
        critic(lambda self, x: torch.distributions.Normal(self.a(x), 1.0, validate_args=False)),
        {},
    ),
    "a copy": (lambda self, x: self.critics.member(1).head.weight.detach() * x.sum(), Net, {}),
}


@pytest.mark.parametrize("name", LOOPED)
def test_what_cannot_be_fused_is_right_and_says_so(name):
    forward, make, options = LOOPED[name]
    seeds, x = agents(forward, make, **options), torch.randn(5, 4)
    ensemble = Ensemble(seeds)
    for _ in range(2):
        expected = watched(loop, seeds, x)[0]
        actual, _, caught = watched(ensemble, x)
        assert_same(actual, expected)
        assert_members_match(ensemble, seeds)
        assert caught


def test_an_object_of_the_critics_cannot_be_kept_without_a_word():
    class Cache:
        pass

    def remembers(self, x):
        cache = Cache()
        cache.value = self.a(x)
        return cache

    with pytest.raises(RuntimeError, match=r"abreast\.gather"):
        Ensemble(agents(asks_critics, critic(remembers), SEEDS), fuse=False)(torch.randn(5, 4))


def test_every_critic_of_every_seed_has_its_own_draws():
    ensemble = Ensemble(agents(lambda self, x: self.critics(x), critic(lambda self, x: torch.rand(3) + 0 * x)))
    result, explained, _ = watched(ensemble, torch.zeros(3))
    assert len(result.unique()) == SEEDS * CRITICS * 3
    assert not explained.fallbacks


@every_way
def test_three_levels(fuse):
    seeds = [Model(lambda self, x: self.team(x).sum(0), team=Ensemble(agents(asks_critics, keeper))) for _ in range(2)]
    ensemble = check(seeds, torch.randn(5, 4), fuse=fuse)
    assert_same(ensemble.member(1).team.member(2).critics.last, seeds[1].team.member(2).critics.last)


def test_a_subset_of_the_seeds():
    seeds, x = agents(lambda self, x: self.critics.subset([2, 0])(x)), torch.randn(5, 4)
    ensemble = Ensemble(seeds)
    assert_same(ensemble.subset([2, 1])(x), loop([seeds[2], seeds[1]], x))
    assert_members_match(ensemble, seeds)


def test_members_copies_and_checkpoints():
    seeds, x = agents(asks_critics, keeper), torch.randn(5, 4)
    ensemble = Ensemble(seeds)
    with torch.no_grad():
        assert_same(ensemble(x), loop(seeds, x))
    assert_same(ensemble.critics.last, torch.stack([seed.critics.last for seed in seeds]))
    torch.save(ensemble, file := io.BytesIO())
    file.seek(0)
    copies = [copy.deepcopy(ensemble), torch.load(file, weights_only=False), Ensemble(agents(asks_critics, keeper))]
    members = [ensemble.member(i) for i in range(SEEDS)]
    assert [member.critics.calls for member in members] == [1] * SEEDS
    assert_same(members[1].critics.log, seeds[1].critics.log)
    expected = loop(seeds, x)
    for actual in (copies[0](x), copies[1](x), loop(members, x)):
        assert_same(actual, expected)
    copies[2].load_state_dict(copies[0].state_dict())
    assert_members_match(copies[2], seeds)
    ensemble.load_member(0, seeds[2])
    assert_same(ensemble.member(0).state_dict(), seeds[2].state_dict())


def test_attributes_calls_and_modes_from_outside():
    seeds, x = agents(asks_critics), torch.randn(5, 4)
    ensemble = Ensemble(seeds).eval()
    ensemble.critics.temperature = each([1.0, 1.0, 1.0])
    ensemble.apply(lambda module: nn.init.ones_(module.bias) if isinstance(module, nn.Linear) else None)
    for seed in seeds:
        seed.eval().critics.temperature = 1.0
        seed.apply(lambda module: nn.init.ones_(module.bias) if isinstance(module, nn.Linear) else None)
    assert_same(ensemble.critics(x), loop([seed.critics for seed in seeds], x))
    assert_same(ensemble.critics.encoder(x), loop([seed.critics.encoder for seed in seeds], x))
    with pytest.raises(TypeError, match="an Ensemble that is inside the members"):
        ensemble.critics.subset([0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda seed: setattr(seed, "pair", seed.critics.subset([0, 1])), "take the subset in forward"),
        (lambda seed: seed.critics.register_forward_hook(print), "register them after stacking"),
        (lambda seed: setattr(seed, "critics", Ensemble([Net()] * 1)), r"an Ensemble \(members: 4\)"),
        (lambda seed: setattr(seed, "first", DataParallel(seed.first, ["cpu"])), "wrap the whole Ensemble"),
    ],
)
def test_what_cannot_be_stacked(change, message):
    seeds = agents(asks_critics)
    change(seeds[1])
    with pytest.raises((ValueError, TypeError), match=message):
        Ensemble(seeds)


def test_over_split_and_over_place():
    seeds = [Agent(3) for _ in range(SEEDS)]
    composition.check(DataParallel(Ensemble(seeds), sim(4)), seeds, rows(4), spread=sim(4))
    seeds = [Agent(3) for _ in range(SEEDS)]
    composition.check(ModelParallel(Ensemble(seeds), {"": 0, "critics.2": 1, "targets": 2}), seeds, rows(4))


@every_way
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("chosen", [[0, 1, 2], [2, 0]])
def test_inner_members_that_checkpoint(fuse, reentrant, chosen):
    seeds = agents(asks_critics, critic(lambda self, x: checkpoint(self.a, x, use_reentrant=reentrant).tanh()))
    ensemble, x = Ensemble(seeds, fuse=fuse), torch.randn(5, 4)
    (ensemble if len(chosen) == SEEDS else ensemble.subset(chosen))(x).square().sum().backward()
    loop([seeds[index] for index in chosen], x).square().sum().backward()
    for index in chosen:
        for name, parameter in seeds[index].named_parameters():
            assert_same(ensemble.get_parameter(name).grad[index], parameter.grad)


def test_a_subset_of_a_compiled_ensemble_runs_only_its_own_members():
    ensemble, x = Ensemble(mlp(4, 2) for _ in range(3)), torch.randn(5, 4)
    expected = ensemble(x)[[2, 0]]
    ensemble.compile(backend="eager")
    assert_same(ensemble.subset([2, 0])(x), expected)


NAMES = {}


@every_way
def test_hooks_of_inner_members_see_one_member(fuse):
    def make():
        layer = nn.Linear(4, 4)
        layer.register_forward_pre_hook(lambda module, args: args[0] * module.bias)
        return nn.Sequential(layer)

    seeds, x = agents(asks_critics, make), torch.randn(CRITICS, 4)
    ensemble = check(seeds, x, fuse=fuse)
    layer = ensemble.get_submodule("critics.0")
    NAMES[layer], hooks = 2, dict(layer._forward_pre_hooks)
    layer.register_forward_hook(lambda module, args, result: result * NAMES[module])
    assert_same(ensemble(x), 2 * loop(seeds, x))
    assert layer._forward_pre_hooks == hooks
    NAMES.clear()


def test_backward_hooks_of_inner_members():
    def make():
        layer = nn.Linear(4, 4)
        layer.register_full_backward_hook(lambda module, into, out: (into[0] * module.bias.detach(),))
        return layer

    seeds, x = agents(asks_critics, make), torch.randn(CRITICS, 4)
    ensemble = Ensemble(seeds)
    for model in (ensemble, *seeds):
        watched(model, x)[0].square().sum().backward()
    assert_members_match(ensemble, seeds)


@pytest.mark.parametrize("kind", [float, torch.clone])
def test_inner_members_with_hooks_of_their_own_are_refused(kind):
    def make():
        layer, gain = nn.Linear(4, 4), kind(torch.rand(()))
        layer.register_forward_hook(lambda module, args, result: result * gain)
        return layer

    with pytest.raises(ValueError, match="whose members differ in theirs"):
        Ensemble(agents(asks_critics, make))


def test_a_gradient_that_inner_members_retain():
    def forward(self, x):
        self.hidden = self.a(x)
        self.hidden.retain_grad()
        return self.hidden.sin()

    seeds, x = agents(asks_critics, critic(forward)), torch.randn(5, 4)
    ensemble = Ensemble(seeds)
    watched(ensemble, x)[0].sum().backward()
    assert_same(ensemble.critics.hidden.grad, ensemble.critics.hidden.cos())


@every_way
@pytest.mark.parametrize("kind", [abreast.optim.SGD, torch.optim.SGD])
def test_a_step_warns_if_it_would_move_inner_members_that_took_no_part(fuse, kind):
    ensemble = Ensemble(agents(lambda self, x, chosen: self.critics.subset(chosen)(x), lambda: mlp(4, 1)), fuse=fuse)
    optimizer, x = kind(ensemble.parameters(), 0.1, momentum=0.9), torch.randn(5, 4)
    ensemble(x, [0, 1]).sum().backward()
    kind(ensemble.parameters(), 0.1).step()
    ensemble(x, [2, 3]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    ensemble(x, [0, 1]).sum().backward()
    report._warned.clear()
    with pytest.warns(UserWarning, match="inside a member seem to have taken no part"):
        optimizer.step()


def test_inner_weights_that_are_added_on_a_device_have_gradients_of_their_own():
    make = critic(adds_leaves, b=nn.Parameter(torch.randn(4)), c=nn.Parameter(torch.randn(4)))
    seeds = agents(lambda self, x: self.critics(x, x), make)
    composition.check(ModelParallel(Ensemble(seeds), {"": 0}), seeds, rows(4))


def test_batched_gradients():
    seeds, x = agents(asks_critics, lambda: nn.Linear(4, 1)), torch.randn(2, 4)
    ensemble, directions = Ensemble(seeds), torch.randn(5, SEEDS, CRITICS, 2, 1)
    weight, result = ensemble.get_parameter("critics.weight"), ensemble(x)
    expected = [torch.autograd.grad(result, weight, own, retain_graph=True)[0] for own in directions]
    assert_same(torch.autograd.grad(result, weight, directions, is_grads_batched=True)[0], torch.stack(expected))


def test_a_write_of_inner_members_to_one_of_two_split_views_warns():
    seeds = agents(lambda self, x, y: self.critics(x, y), critic(lambda self, x, y: self.a(x.relu_()) + y))
    model = DataParallel(Model(lambda self, x: self.seeds(x, x[...]), seeds=Ensemble(seeds)), sim(2))
    report._warned.clear()
    with pytest.warns(abreast.SlowPathWarning), pytest.warns(UserWarning, match="Pass a clone"):
        model(torch.randn(8, 4))


def adds_leaves(self, x, y):
    return self.a(x + y) * (self.b + self.c).sin()


@every_way
@pytest.mark.parametrize("is_nested", [True, False])
def test_leaves_that_are_added_accumulate_gradients_of_their_own(fuse, is_nested):
    make = critic(adds_leaves, b=nn.Parameter(torch.randn(4)), c=nn.Parameter(torch.randn(4)))
    members = agents(lambda self, x, y: self.critics(x, y), make) if is_nested else [make() for _ in range(SEEDS)]
    ensemble, x, y = Ensemble(members, fuse=fuse), rows(4), rows(4)
    (expected,) = torch.autograd.grad(loop(members, x, y).square().sum(), x)
    for _ in range(2):
        ensemble(x, y).square().sum().backward()
    assert_same([x.grad, y.grad], [2 * expected] * 2)
    for member in 2 * members:
        member(x, y).square().sum().backward()
    assert_members_match(ensemble, members)
