"""An Ensemble whose members' layers are on several devices."""

import copy

import pytest
import torch
from programs.parts import DoubleInPlace, Product, Rerun
from torch import nn

import abreast
from abreast import Ensemble, ModelParallel, each

from helpers.composition import MEMBERS, B, N, check, checkpoints, members_of, rows, with_layers
from helpers.members import Model, loop, mlp, nets
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


def dealt(module, devices=3):
    """A plan that gives each device as many layers, in the order in which the module has them."""
    layers = [name for name, child in module.named_modules() if name and list(child.parameters(recurse=False))]
    return {"": 0} | {name: index * devices // len(layers) for index, name in enumerate(layers)}


def deep():
    return [mlp(*[64] * 9) for _ in range(N)]


@pytest.mark.parametrize("name", MEMBERS)
def test_a_plan_cuts_the_members_layers(name):
    members, args = members_of(name)
    model = ModelParallel(Ensemble(members), dealt(members[0], 2))
    trace = check(model, members, *args)
    assert {str(p.device) for p in model.parameters()} == set(sim(2))
    assert min(trace.flops[device] for device in sim(2)) > 0


@pytest.mark.parametrize("name", ["cnn", "lstm", "writes", "checkpoint", "narrow", "tied"])
@pytest.mark.parametrize("way", ["recomputed", "measured", "loop"])
def test_other_ways(name, way):
    members, args = members_of(name)
    plan = {"recomputed": abreast.Plan(dealt(members[0]), recompute=[""]), "loop": dealt(members[0])}.get(way)
    check(ModelParallel(Ensemble(members, fuse=way != "loop"), plan, devices=sim(3)), members, *args)


@pytest.mark.parametrize("name", ["wide", "narrow", "lstm", "checkpoint", "tied"])
@pytest.mark.parametrize("statistics", ["batch", "microbatch"])
def test_microbatches(name, statistics):
    members, args = members_of(name)
    model = ModelParallel(Ensemble(members), dealt(members[0]), microbatches=3, statistics=statistics)
    check(model, members, *args)


def keeps_and_writes(self, x):
    x += self.a.bias
    self.kept = self.a(x)
    return self.c(self.b(self.kept))


def test_what_members_keep_in_exact_microbatches_has_all_rows():
    members, x = [with_layers(keeps_and_writes)() for _ in range(N)], rows(4)
    model = ModelParallel(Ensemble(members), dealt(members[0]), microbatches=3)
    check(model, members, x)
    assert_same(model.kept, torch.stack([member.kept for member in members]))


def test_a_member_axis_that_could_be_the_batch_warns():
    model = Model(lambda self, x: self.heads(x), heads=Ensemble(mlp(4, 3) for _ in range(4)))
    with pytest.warns(RuntimeWarning, match="counts an Ensemble's members"):
        ModelParallel(model, {"": 0}, microbatches=2, statistics="microbatch")(torch.randn(4, 4))


@pytest.mark.parametrize("plan", [None, {str(2 * layer): layer // 2 for layer in range(8)}], ids=["measured", "given"])
def test_the_work_is_even_and_no_weight_crosses_a_link(plan):
    members, x = deep(), torch.randn(2, 64, requires_grad=True)
    model = ModelParallel(Ensemble(members), plan, devices=sim(4))
    with torch.no_grad():
        model(x)
    trace = check(model, members, x, spread=sim(4))
    assert max(event.nbytes for event in trace.events if event.op == "copy") < model.get_parameter("0.weight")[0].nbytes


def test_a_tied_weight_is_used_where_its_layer_is():
    members, args = members_of("tied")
    check(ModelParallel(Ensemble(members), {"a": 0, "b": 1, "c": 2}), members, *args, spread=sim(3))


def test_an_operator_with_no_rule_follows_its_weight():
    make = with_layers(lambda self, x: self.b(torch.cdist(self.a(x), self.c.weight)))
    members = [make() for _ in range(N)]
    check(ModelParallel(Ensemble(members), {"a": 0, "b": 2, "c": 1}), members, rows(4), slow=["cdist"])


def test_subsets_and_children():
    members, x = nets(), rows(4)
    model = ModelParallel(Ensemble(members), dealt(members[0]))
    assert_same(model.subset([2, 0])(x), loop([members[2], members[0]], x))
    assert_same(model.encoder(x), loop([member.encoder for member in members], x))
    assert_same(model.member(2).state_dict(), members[2].state_dict())


def test_training_with_a_rate_for_each_member():
    members, x, rates = [mlp(4, 4, 4, 2) for _ in range(N)], rows(4), [0.1, 0.02, 0.003]
    model = ModelParallel(Ensemble(members), dealt(members[0]))
    optimizers = [torch.optim.AdamW(m.parameters(), lr) for m, lr in zip(members, rates, strict=True)]
    optimizers.append(abreast.optim.AdamW(model.parameters(), rates))
    for _ in range(3):
        check(model, members, x)
        norms = [nn.utils.clip_grad_norm_(member.parameters(), 0.5) for member in members]
        assert_same(abreast.optim.clip_grad_norm_(model.parameters(), 0.5), torch.stack(norms))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_an_ensemble_and_call_each_as_layers():
    def forward(self, x):
        weights = {"0.weight": self.maker(x).view(B, 4, 4)}
        return self.heads(abreast.call_each(self.target, weights, each(x))).mean(0)

    module = Model(forward, maker=nn.Linear(4, 16), target=mlp(4, 4, 4), heads=Ensemble(nets()))
    twin, x = copy.deepcopy(module), rows(4)
    model = ModelParallel(module, dealt(module, 4))
    with abreast.explain() as report:
        actual = model(x)
    assert_same(actual, expected := twin(x))
    probe([actual, expected]).backward()
    assert_same_state(model, twin)
    assert not report.fallbacks
    assert len({p.device for p in model.heads.parameters()}) > 1


def test_recomputation_of_a_square_layer_when_forward_mode_begins_or_ends():
    members, x = [mlp(4, 4) for _ in range(N)], rows(4)
    model = ModelParallel(Ensemble(members), abreast.Plan({"": 0}, recompute=["0"]))
    with torch.autograd.forward_ad.dual_level():
        result = model(x)
    assert_same(*(torch.autograd.grad(probe(y), x) for y in (result, loop(members, x))))
    result = model(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="saved other tensors"):
        probe(result).backward()


def in_place(self, x):
    return self.c(DoubleInPlace.apply(self.b(self.a(x))))


def runs_a_layer_in_backward(self, x):
    hidden = self.a(x)
    return self.c(Rerun.apply(lambda z: self.b(z + hidden).sin(), x + 1, hidden, *self.b.parameters()))


@pytest.mark.parametrize("forward", [in_place, runs_a_layer_in_backward])
def test_functions_that_make_members_loop(forward):
    members = [with_layers(forward)() for _ in range(N)]
    check(ModelParallel(Ensemble(members), dealt(members[0])), members, rows(4), slow=None)


def test_a_function_of_an_inner_members_weight_without_gradients():
    make = with_layers(lambda self, x: Product.apply(self.b(x), self.a.bias))
    seeds, x = [Model(lambda self, x: self.inner(x), inner=Ensemble([make(), make()])) for _ in range(N)], rows(4)
    model = ModelParallel(Ensemble(seeds), {"": 0, "inner.b": 1})
    with torch.no_grad():
        assert_same(model(x), loop(seeds, x))


def test_a_mode_of_the_users_is_not_taken_for_a_transform():
    members, x = [with_layers(checkpoints(False))() for _ in range(N)], rows(4)
    ensemble = Ensemble(members)
    with torch.device("cpu"):
        result = ensemble(x)
    assert_same(*(torch.autograd.grad(probe(y), x) for y in (result, loop(members, x))))
